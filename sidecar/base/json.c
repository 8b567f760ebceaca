#include "base/json.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

static void *allocated(void *memory) {
    if (!memory) {
        rk_panic(__FILE__, __LINE__, "out of memory");
    }
    return memory;
}

cJSON *rk_json_parse(const void *bytes, size_t length) {
    /* Older releases of cJSON can read one byte past the length that they are given. */
    rk_buffer text = {0};
    rk_put_bytes(&text, bytes, length);
    bool has_nul = strlen(rk_buffer_text(&text)) != length;
    cJSON *value = has_nul ? NULL : cJSON_ParseWithOpts(rk_buffer_text(&text), NULL, true);
    rk_buffer_free(&text);
    return value;
}

/* Of the quote that ends the string which starts at `at`, or beyond the text. */
static size_t end_of_string(const char *text, size_t length, size_t at) {
    for (at++; at < length && text[at] != '"'; at++) {
        at += text[at] == '\\';
    }
    return at;
}

reknit_status rk_json_check_limits(const void *bytes, size_t length, rk_json_limits limits,
                                   rk_error *error) {
    RK_ASSERT(limits.depth <= RK_JSON_MAX_DEPTH);
    const char *text = bytes;
    uint32_t members[RK_JSON_MAX_DEPTH + 1] = {0}; /* by depth */
    uint32_t depth = 0;
    uint32_t values = 1;
    for (size_t at = 0; at < length; at++) {
        char next = text[at];
        bool opens = next == '[' || next == '{';
        if (opens && depth == limits.depth) {
            return RK_FAIL(error, REKNIT_INVALID, "it is nested over %u deep", limits.depth);
        }
        if ((opens || next == ',') && ++values > limits.values) {
            return RK_FAIL(error, REKNIT_INVALID, "it has over %u values", limits.values);
        }
        if (next == ':' && ++members[depth] > limits.members) {
            return RK_FAIL(error, REKNIT_INVALID, "an object has over %u members", limits.members);
        }
        if (opens) {
            members[++depth] = 0;
        } else if ((next == ']' || next == '}') && depth > 0) {
            depth--;
        } else if (next == '"') {
            at = end_of_string(text, length, at);
        }
    }
    return REKNIT_OK;
}

bool rk_json_equal(const cJSON *a, const cJSON *b) {
    if (!a || !b || (uint8_t)a->type != (uint8_t)b->type) { /* the higher bits are flags */
        return false;
    }
    if (!cJSON_IsObject(a) && !cJSON_IsArray(a)) {
        return cJSON_Compare(a, b, true);
    }
    const cJSON *left = a->child;
    const cJSON *right = b->child;
    for (; left && right; left = left->next, right = right->next) {
        bool in_step = cJSON_IsArray(a) || strcmp(left->string, right->string) == 0;
        if (!rk_json_equal(left, in_step ? right : rk_json_member(b, left->string))) {
            return false;
        }
    }
    return !left && !right;
}

void rk_json_print(rk_buffer *buffer, const cJSON *value) {
    char *text = allocated(cJSON_PrintUnformatted(value));
    rk_put_bytes(buffer, text, strlen(text));
    cJSON_free(text);
}

static const cJSON *find_member(const cJSON *object, const char *key, size_t length) {
    const cJSON *member = object && cJSON_IsObject(object) ? object->child : NULL;
    while (member && (strncmp(member->string, key, length) != 0 || member->string[length])) {
        member = member->next;
    }
    return member;
}

const cJSON *rk_json_member(const cJSON *object, const char *key) {
    return find_member(object, key, strlen(key));
}

const cJSON *rk_json_get(const cJSON *object, const char *path) {
    for (const char *dot = strchr(path, '.'); dot; dot = strchr(path, '.')) {
        object = find_member(object, path, (size_t)(dot - path));
        path = dot + 1;
    }
    return rk_json_member(object, path);
}

const char *rk_json_text(const cJSON *object, const char *path) {
    const char *text = cJSON_GetStringValue(rk_json_get(object, path));
    return text ? text : "";
}

bool rk_json_is(const cJSON *object, const char *path, const char *text) {
    return strcmp(rk_json_text(object, path), text) == 0;
}

int64_t rk_json_integer(const cJSON *object, const char *path, int64_t fallback) {
    /* What is not a number comes as NaN, which fails every comparison. */
    double number = cJSON_GetNumberValue(rk_json_get(object, path));
    bool exact = number > -0x1p53 && number < 0x1p53 && number == (double)(int64_t)number;
    return exact ? (int64_t)number : fallback;
}

bool rk_json_true(const cJSON *object, const char *path) {
    return cJSON_IsTrue(rk_json_get(object, path));
}

cJSON *rk_json_new_object(void) {
    return allocated(cJSON_CreateObject());
}

cJSON *rk_json_new_array(void) {
    return allocated(cJSON_CreateArray());
}

cJSON *rk_json_copy(const cJSON *value) {
    RK_ASSERT(value);
    return allocated(cJSON_Duplicate(value, true));
}

cJSON *rk_json_put(cJSON *parent, const char *key, cJSON *value) {
    RK_ASSERT(key ? cJSON_IsObject(parent) : cJSON_IsArray(parent));
    if (key) {
        cJSON_DeleteItemFromObjectCaseSensitive(parent, key);
    }
    bool added =
        key ? cJSON_AddItemToObject(parent, key, value) : cJSON_AddItemToArray(parent, value);
    return allocated(added ? value : NULL);
}

cJSON *rk_json_put_object(cJSON *parent, const char *key) {
    return rk_json_put(parent, key, cJSON_CreateObject());
}

cJSON *rk_json_put_array(cJSON *parent, const char *key) {
    return rk_json_put(parent, key, cJSON_CreateArray());
}

void rk_json_put_integer(cJSON *parent, const char *key, int64_t number) {
    rk_json_put(parent, key, cJSON_CreateNumber((double)number));
}

void rk_json_put_bool(cJSON *parent, const char *key, bool value) {
    rk_json_put(parent, key, cJSON_CreateBool(value));
}

void rk_json_put_text(cJSON *parent, const char *key, const char *text) {
    rk_text_mend(rk_json_put(parent, key, cJSON_CreateString(text))->valuestring);
}

void rk_json_put_format(cJSON *parent, const char *key, const char *format, ...) {
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    rk_json_put_text(parent, key, allocated(length < 0 ? NULL : text));
    free(text);
}
