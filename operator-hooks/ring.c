#include "ring.h"

#include <ctype.h>
#include <openssl/sha.h>
#include <string.h>

#include "base/text.h"
#include "edit.h"
#include "net/credentials.h"
#include "owners.h"
#include "protocol/roster.h"

#define LIVE_ANNOTATION "reknit.dev/live"

enum {
    HASH_BYTES = 4
};

rk_name rk_name_of(const char *readable, const char *seed) {
    rk_name name = {""};
    size_t length = 0;
    for (const char *next = readable; *next && length < sizeof name.text - 2 * HASH_BYTES - 2;
         next++) {
        if (isalnum((unsigned char)*next)) {
            name.text[length++] = (char)tolower((unsigned char)*next);
        } else if (length > 0) {
            name.text[length++] = '-';
        }
    }
    if (length > 0) {
        name.text[length] = '-';
    }
    rk_buffer both = {0};
    rk_put_format(&both, "%s/%s", readable, seed);
    unsigned char hash[SHA256_DIGEST_LENGTH];
    SHA256(both.data, both.length, hash);
    rk_buffer_free(&both);
    for (size_t i = 0; i < HASH_BYTES; i++) {
        rk_text_append(name.text, sizeof name.text, "%02x", hash[i]);
    }
    return name;
}

uint32_t rk_ring_min_workers(const cJSON *ring) {
    return (uint32_t)rk_json_integer(ring, "spec.minWorkers",
                                     rk_json_integer(ring, "spec.workers", 0));
}

bool rk_ring_failed(const cJSON *ring) {
    return rk_json_is(ring, "status.phase", rk_phase_name(RK_PHASE_FAILED));
}

bool rk_ring_ended(const cJSON *ring) {
    return rk_ring_failed(ring) ||
           rk_json_is(ring, "status.phase", rk_phase_name(RK_PHASE_FINISHED));
}

bool rk_ring_marked(const cJSON *ring, bool live) {
    const cJSON *mark = rk_json_member(rk_json_get(ring, "metadata.annotations"), LIVE_ANNOTATION);
    return cJSON_IsString(mark) && strcmp(mark->valuestring, live ? "yes" : "no") == 0;
}

void rk_ring_mark(cJSON *ring, bool live) {
    cJSON *annotations = rk_edit_object(rk_edit_object(ring, "metadata"), "annotations");
    rk_json_put_text(annotations, LIVE_ANNOTATION, live ? "yes" : "no");
}

/* It belongs to the Ring's workload. Where owners come and go, it belongs to the Ring itself. */
static cJSON *new_companion(const cJSON *ring, const rk_kind *kind, const char *name) {
    cJSON *object = rk_new_object(kind, name);
    cJSON *metadata = rk_edit_object(object, "metadata");
    rk_json_put_text(rk_json_put_object(metadata, "labels"), RK_RING_LABEL,
                     rk_json_text(ring, "metadata.name"));
    cJSON *owners = rk_json_put_array(metadata, "ownerReferences");
    const cJSON *workload = cJSON_GetArrayItem(rk_json_get(ring, "metadata.ownerReferences"), 0);
    if (workload && !rk_json_get(ring, "spec.job") && !rk_json_get(ring, "spec.revision")) {
        rk_owners_add(owners, workload);
    } else {
        rk_owners_add_object(owners, &RK_RING, ring);
    }
    return object;
}

reknit_status rk_ring_secret(const cJSON *ring, cJSON **secret, rk_error *error) {
    rk_credentials credentials;
    RK_TRY(rk_credentials_create(&credentials, error));
    *secret = new_companion(ring, &RK_SECRET, rk_json_text(ring, "spec.secretName"));
    rk_json_put_bool(*secret, "immutable", true);
    cJSON *data = rk_json_put_object(*secret, "data");
    rk_put_base64(data, RK_CERTIFICATE_FILE, credentials.certificate.data,
                  credentials.certificate.length);
    rk_put_base64(data, RK_PRIVATE_KEY_FILE, credentials.private_key.data,
                  credentials.private_key.length);
    rk_put_base64(data, RK_LINK_KEY_FILE, credentials.link_key, sizeof credentials.link_key);
    rk_credentials_free(&credentials);
    return REKNIT_OK;
}

static cJSON *allow(cJSON *role, const char *group, const char *resource,
                    const char *const *verbs) {
    cJSON *rule = rk_json_put_object(rk_edit_array(role, "rules"), NULL);
    rk_put_texts(rule, "apiGroups", RK_TEXTS(group));
    rk_put_texts(rule, "resources", RK_TEXTS(resource));
    rk_put_texts(rule, "verbs", verbs);
    return rule;
}

cJSON *rk_ring_role(const cJSON *ring) {
    cJSON *role = new_companion(ring, &RK_ROLE, rk_json_text(ring, "spec.secretName"));
    const char *const *own = RK_TEXTS(rk_json_text(ring, "metadata.name"));
    rk_put_texts(allow(role, "reknit.dev", "rings", RK_TEXTS("get", "list", "watch")),
                 "resourceNames", own);
    rk_put_texts(allow(role, "reknit.dev", "rings/status", RK_TEXTS("update")), "resourceNames",
                 own);
    /* RBAC cannot confine a listing to a label, nor a creation to a name. */
    allow(role, "", "pods", RK_TEXTS("list", "watch"));
    allow(role, "", "events", RK_TEXTS("create"));
    return role;
}

/* One for each account, so that none is ever changed, and two operators cannot undo each other. */
cJSON *rk_ring_role_binding(const cJSON *ring, const char *service_account) {
    const char *role_name = rk_json_text(ring, "spec.secretName");
    rk_buffer name = {0};
    rk_put_format(&name, "%s-%s", role_name, rk_name_of("", service_account).text);
    cJSON *binding = new_companion(ring, &RK_ROLE_BINDING, rk_buffer_text(&name));
    rk_buffer_free(&name);

    cJSON *role = rk_json_put_object(binding, "roleRef");
    rk_json_put_text(role, "apiGroup", "rbac.authorization.k8s.io");
    rk_json_put_text(role, "kind", RK_ROLE.kind);
    rk_json_put_text(role, "name", role_name);

    cJSON *subject = rk_edit_named(binding, "subjects", service_account);
    rk_json_put_text(subject, "kind", "ServiceAccount");
    rk_json_put_text(subject, "namespace", rk_json_text(ring, "metadata.namespace"));
    return binding;
}
