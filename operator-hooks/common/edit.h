/* Editing Kubernetes objects in place, and turning the edits into a JSON Patch. */
#pragma once

#include "base/json.h"

/* "" if the object has none with this key. */
const char *rk_label_of(const cJSON *object, const char *key);
const char *rk_annotation_of(const cJSON *object, const char *key);

/* The member, made empty first if it is missing or of another type. */
cJSON *rk_edit_object(cJSON *parent, const char *key);
cJSON *rk_edit_array(cJSON *parent, const char *key);

/* The element of `array` whose `name` is `name`, or NULL. */
cJSON *rk_find_named(const cJSON *array, const char *name);

bool rk_has_text(const cJSON *array, const char *text);

/* The element called `name` of the array under `key`, which is appended if it is missing. */
cJSON *rk_edit_named(cJSON *parent, const char *key, const char *name);

/* Puts an array of the strings under `key`, and returns it. */
cJSON *rk_put_texts(cJSON *parent, const char *key, const char *const *texts);
#define RK_TEXTS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* The JSON Patch that turns `before` into `after`, touching nothing that is the same in both. */
cJSON *rk_patch_between(const cJSON *before, const cJSON *after);

/* Puts the bytes under `key` in base64, as Kubernetes carries them. */
void rk_put_base64(cJSON *parent, const char *key, const void *bytes, size_t length);
