/* Which nodes have a taint that announces their termination, as this operator has last seen them.
 * Thread-safe. */
#pragma once

#include "base/json.h"

typedef struct rk_taints rk_taints;

/* `extra_keys` ends with NULL, and must outlive the result. They count besides the known ones. */
rk_taints *rk_taints_new(const char *const *extra_keys);
void rk_taints_free(rk_taints *taints);

/* The key of the taint that marks this node, or "". The same taints always give the same key. */
const char *rk_taints_match(const rk_taints *taints, const cJSON *node);

/* What was last recorded for the node of this name, or "". */
const char *rk_taints_lookup(rk_taints *taints, const char *node);

/* `key` is from rk_taints_match, or "". Returns whether that is news. */
bool rk_taints_record(rk_taints *taints, const char *node, const char *key);

/* An object with a member for each tainted node, for the caller to delete. */
cJSON *rk_taints_nodes(rk_taints *taints);
