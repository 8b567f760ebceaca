/* Getters and builders over cJSON, whose own lookups ignore case.
 *
 * A path is keys joined by dots, such as "metadata.name". For a key that has a dot in it, as most
 * labels do, use rk_json_member. A getter accepts NULL, and takes a value of another type for a
 * missing one. As in base/memory.h, running out of memory ends the process. */
#pragma once

#include <cjson/cJSON.h>

#include "base/buffer.h"

/* NULL unless the bytes are exactly one JSON value. Free it with cJSON_Delete. */
cJSON *rk_json_parse(const void *bytes, size_t length);

typedef struct {
    uint32_t depth;   /* of arrays and objects; at most RK_JSON_MAX_DEPTH */
    uint32_t values;  /* in all */
    uint32_t members; /* of one object */
} rk_json_limits;

enum {
    RK_JSON_MAX_DEPTH = 64
};

/* For untrusted text, before it is parsed: a parsed value takes some 40 times the memory of
 * its shortest text, and finding a member takes a walk through the object. INVALID names the limit.
 * Text that is not JSON may pass. */
REKNIT_MUST_USE reknit_status rk_json_check_limits(const void *bytes, size_t length,
                                                   rk_json_limits limits, rk_error *error);

/* Members may come in any order, and NULL equals nothing. Unlike cJSON_Compare, it does not take
 * twice as long for each level of nesting. */
bool rk_json_equal(const cJSON *a, const cJSON *b);

/* Appends the value's text, on one line. */
void rk_json_print(rk_buffer *buffer, const cJSON *value);

/* NULL if missing. cJSON_ArrayForEach takes that for an empty array. */
const cJSON *rk_json_member(const cJSON *object, const char *key);
const cJSON *rk_json_get(const cJSON *object, const char *path);

/* "" if missing. */
const char *rk_json_text(const cJSON *object, const char *path);

/* Whether rk_json_text gives `text`. */
bool rk_json_is(const cJSON *object, const char *path, const char *text);

/* `fallback` if missing, not whole, or beyond the 2^53 up to which JSON numbers are exact. */
int64_t rk_json_integer(const cJSON *object, const char *path, int64_t fallback);

bool rk_json_true(const cJSON *object, const char *path);

cJSON *rk_json_new_object(void);
cJSON *rk_json_new_array(void);
cJSON *rk_json_copy(const cJSON *value);

/* These add to an object, in place of any member with that key, or append to an array if `key` is
 * NULL. The key is not a path. rk_json_put takes `value` over, and returns it. */
cJSON *rk_json_put(cJSON *parent, const char *key, cJSON *value);
cJSON *rk_json_put_object(cJSON *parent, const char *key);
cJSON *rk_json_put_array(cJSON *parent, const char *key);
void rk_json_put_integer(cJSON *parent, const char *key, int64_t number);
void rk_json_put_bool(cJSON *parent, const char *key, bool value);

/* Bytes that are not UTF-8 become '?'. */
void rk_json_put_text(cJSON *parent, const char *key, const char *text);
void rk_json_put_format(cJSON *parent, const char *key, const char *format, ...) RK_PRINTF(3, 4);
