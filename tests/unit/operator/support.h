#pragma once

#include "fixed_ring.h"

/* A Job's reference, to go inside a pod's metadata. */
#define OWNED                                                                                      \
    "'ownerReferences':[{'apiVersion':'batch/v1','kind':'Job','name':'train','uid':'u1',"          \
    "'controller':true}]"

/* Steps of a scripted API server. */
#define FOUND(text)                                                                                \
    { .code = 200, .body = (text) }
#define MISSING                                                                                    \
    { .code = 404, .body = "{}" }
#define LIST(items) FOUND("{'metadata':{'resourceVersion':'1'},'items':[" items "]}")
#define EMPTY_LIST LIST("")

/* Parses JSON that is written with ' for ". The result lasts until the test ends. */
cJSON *json(const char *format, ...) RK_PRINTF(1, 2);

/* Takes `value`, and keeps it until the test ends. */
cJSON *kept(cJSON *value);

void expect_json(const cJSON *actual, const cJSON *expected);

cJSON *review_of(const char *kind, const cJSON *object);
