#include "common/edit.h"

#include <openssl/evp.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

enum {
    /* What lies deeper is replaced whole, as each of its parts would repeat the path. */
    LONGEST_PARENT_PATH = 128
};

static const char *entry_of(const cJSON *object, const char *map, const char *key) {
    const char *text = cJSON_GetStringValue(rk_json_member(rk_json_get(object, map), key));
    return text ? text : "";
}

const char *rk_label_of(const cJSON *object, const char *key) {
    return entry_of(object, "metadata.labels", key);
}

const char *rk_annotation_of(const cJSON *object, const char *key) {
    return entry_of(object, "metadata.annotations", key);
}

cJSON *rk_edit_object(cJSON *parent, const char *key) {
    cJSON *member = cJSON_GetObjectItemCaseSensitive(parent, key);
    return cJSON_IsObject(member) ? member : rk_json_put_object(parent, key);
}

cJSON *rk_edit_array(cJSON *parent, const char *key) {
    cJSON *member = cJSON_GetObjectItemCaseSensitive(parent, key);
    return cJSON_IsArray(member) ? member : rk_json_put_array(parent, key);
}

cJSON *rk_find_named(const cJSON *array, const char *name) {
    cJSON *element = NULL;
    cJSON_ArrayForEach(element, array) {
        if (cJSON_IsObject(element) && rk_json_is(element, "name", name)) {
            return element;
        }
    }
    return NULL;
}

bool rk_has_text(const cJSON *array, const char *text) {
    const cJSON *element = NULL;
    cJSON_ArrayForEach(element, array) {
        if (cJSON_IsString(element) && strcmp(element->valuestring, text) == 0) {
            return true;
        }
    }
    return false;
}

cJSON *rk_edit_named(cJSON *parent, const char *key, const char *name) {
    cJSON *array = rk_edit_array(parent, key);
    cJSON *element = rk_find_named(array, name);
    if (!element) {
        element = rk_json_put_object(array, NULL);
        rk_json_put_text(element, "name", name);
    }
    return element;
}

cJSON *rk_put_texts(cJSON *parent, const char *key, const char *const *texts) {
    cJSON *array = rk_json_put_array(parent, key);
    for (; *texts; texts++) {
        rk_json_put_text(array, NULL, *texts);
    }
    return array;
}

static rk_buffer path_to_member(const char *parent, const char *key) {
    rk_buffer path = {0};
    rk_put_format(&path, "%s/", parent);
    for (; *key; key++) {
        if (*key == '~' || *key == '/') {
            rk_put_bytes(&path, *key == '~' ? "~0" : "~1", 2);
        } else {
            rk_put_bytes(&path, key, 1);
        }
    }
    return path;
}

static void compare(cJSON *patch, const char *path, const cJSON *before, const cJSON *after);

static void compare_member(cJSON *patch, const char *parent, const char *key, const cJSON *before,
                           const cJSON *after) {
    rk_buffer path = path_to_member(parent, key);
    compare(patch, rk_buffer_text(&path), before, after);
    rk_buffer_free(&path);
}

static void compare_objects(cJSON *patch, const char *path, const cJSON *before,
                            const cJSON *after) {
    const cJSON *member = NULL;
    cJSON_ArrayForEach(member, before) {
        const char *key = member->string;
        /* A repeated key would bring another copy of the first one's value each time. */
        if (member == rk_json_member(before, key)) {
            compare_member(patch, path, key, member, rk_json_member(after, key));
        }
    }
    cJSON_ArrayForEach(member, after) {
        if (!rk_json_member(before, member->string)) {
            compare_member(patch, path, member->string, NULL, member);
        }
    }
}

static void compare_arrays(cJSON *patch, const char *path, const cJSON *before,
                           const cJSON *after) {
    const cJSON *old = before->child;
    const cJSON *new = after->child;
    rk_buffer element = {0};
    for (size_t index = 0; old || new;) {
        rk_buffer_clear(&element);
        rk_put_format(&element, "%s/%zu", path, index);
        compare(patch, rk_buffer_text(&element), old, new);
        index += new != NULL; /* a removal brings the next element to the same index */
        old = old ? old->next : NULL;
        new = new ? new->next : NULL;
    }
    rk_buffer_free(&element);
}

/* NULL stands for a value that is absent. */
static void compare(cJSON *patch, const char *path, const cJSON *before, const cJSON *after) {
    bool both = before && after;
    bool by_parts = both && strlen(path) <= LONGEST_PARENT_PATH;
    if (by_parts && cJSON_IsObject(before) && cJSON_IsObject(after)) {
        compare_objects(patch, path, before, after);
    } else if (by_parts && cJSON_IsArray(before) && cJSON_IsArray(after)) {
        compare_arrays(patch, path, before, after);
    } else if (!rk_json_equal(before, after)) {
        cJSON *operation = rk_json_put_object(patch, NULL);
        rk_json_put_text(operation, "op", both ? "replace" : after ? "add" : "remove");
        rk_json_put_text(operation, "path", path);
        if (after) {
            rk_json_put(operation, "value", rk_json_copy(after));
        }
    }
}

cJSON *rk_patch_between(const cJSON *before, const cJSON *after) {
    cJSON *patch = rk_json_new_array();
    compare(patch, "", before, after);
    return patch;
}

void rk_put_base64(cJSON *parent, const char *key, const void *bytes, size_t length) {
    char *text = rk_allocate((length + 2) / 3 * 4 + 1, 1);
    EVP_EncodeBlock((unsigned char *)text, bytes, (int)length);
    rk_json_put_text(parent, key, text);
    free(text);
}
