/* Admission requests. */
#include <openssl/evp.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "common/edit.h"
#include "common/pod.h"
#include "fuzz.h"
#include "unit/operator/fixed_ring.h"
#include "webhook/server.h"

/* The API server sends no repeated key, and no text that is not UTF-8. */
static bool is_well_formed(const cJSON *value) {
    bool good = !value->valuestring || is_utf8(value->valuestring);
    for (const cJSON *child = value->child; good && child; child = child->next) {
        good = is_well_formed(child) &&
               (!cJSON_IsObject(value) ||
                (is_utf8(child->string) && rk_json_member(value, child->string) == child));
    }
    return good;
}

static char *unescaped(char *token) {
    char *to = token;
    for (const char *from = token; *from; from++) {
        *to++ = (char)(*from != '~' ? *from : *++from == '0' ? '~' : '/');
    }
    *to = '\0';
    return token;
}

static int index_in(const char *token) {
    RK_ASSERT(token[0] && !token[strspn(token, "0123456789")]);
    return (int)strtol(token, NULL, 10);
}

static cJSON *child_of(cJSON *parent, const char *token) {
    RK_ASSERT(cJSON_IsArray(parent) || cJSON_IsObject(parent));
    return cJSON_IsArray(parent) ? cJSON_GetArrayItem(parent, index_in(token))
                                 : cJSON_GetObjectItemCaseSensitive(parent, token);
}

/* As RFC 6902 has it, but for additions that would overwrite or shift, which are not expected. */
static void apply(cJSON *parent, const cJSON *operation) {
    char *path = rk_duplicate(rk_json_text(operation, "path"));
    RK_ASSERT(path[0] == '/');
    char *rest = path + 1;
    const char *token = unescaped(strsep(&rest, "/"));
    for (; rest; token = unescaped(strsep(&rest, "/"))) {
        parent = child_of(parent, token);
    }
    cJSON *old = child_of(parent, token);
    const cJSON *value = rk_json_member(operation, "value");
    RK_ASSERT(rk_json_is(operation, "op", !old ? "add" : value ? "replace" : "remove"));
    if (!value) {
        RK_ASSERT(old);
        cJSON_Delete(cJSON_DetachItemViaPointer(parent, old));
    } else if (cJSON_IsObject(parent)) {
        rk_json_put(parent, token, rk_json_copy(value));
    } else if (old) {
        cJSON_ReplaceItemViaPointer(parent, old, rk_json_copy(value));
    } else {
        RK_ASSERT(index_in(token) == cJSON_GetArraySize(parent));
        rk_json_put(parent, NULL, rk_json_copy(value));
    }
    free(path);
}

static void apply_patch(cJSON *pod, const char *encoded) {
    unsigned char *text = rk_allocate(strlen(encoded) + 1, 1);
    RK_ASSERT(EVP_DecodeBlock(text, (const unsigned char *)encoded, (int)strlen(encoded)) > 0);
    cJSON *patch = cJSON_Parse((const char *)text);
    RK_ASSERT(cJSON_IsArray(patch));
    for (const cJSON *operation = patch->child; operation; operation = operation->next) {
        apply(pod, operation);
    }
    cJSON_Delete(patch);
    free(text);
}

/* The API server asks again if another webhook changes the pod. */
static void check_patch(cJSON *review, const char *patch) {
    cJSON *pod = rk_edit_object(rk_edit_object(review, "request"), "object");
    apply_patch(pod, patch);
    const cJSON *sidecar = rk_find_named(rk_json_get(pod, "spec.initContainers"), "reknit");
    bool joins = rk_json_is(review, "request.kind.kind", "Pod") && rk_annotation(pod, "enabled");
    RK_ASSERT(!joins || rk_json_is(sidecar, "restartPolicy", "Always"));
    cJSON *again = rk_admit(&ADMISSION, review);
    RK_ASSERT(!rk_json_get(again, "response.patch"));
    cJSON_Delete(again);
}

/* A refusal says why. A patch applies, brings an enabled pod the sidecar, and leaves nothing more
 * to patch. */
void fuzz_admission(const uint8_t *bytes, size_t length) {
    rk_error error;
    if (rk_json_check_limits(bytes, length, RK_REVIEW_LIMITS, &error) != REKNIT_OK) {
        return;
    }
    cJSON *review = rk_json_parse(bytes, length);
    cJSON *reply = rk_admit(&ADMISSION, review);
    if (reply) {
        const char *patch = rk_json_text(reply, "response.patch");
        RK_ASSERT(is_well_formed(reply));
        RK_ASSERT(rk_json_true(reply, "response.allowed") ||
                  (!patch[0] && rk_json_text(reply, "response.status.message")[0]));
        if (patch[0] && is_well_formed(review)) {
            check_patch(review, patch);
        }
    }
    cJSON_Delete(reply);
    cJSON_Delete(review);
}
