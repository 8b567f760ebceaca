/* Which nodes have one of some taints, as this operator has last seen them.
 * Thread-safe. */
#pragma once

#include "base/json.h"

typedef struct rk_taints rk_taints;

/* The taints that announce a node's end. `extra_keys` count besides the known ones; the array ends
 * with NULL, and must outlive the result. */
rk_taints *rk_taints_new_terminating(const char *const *extra_keys);

/* The taint of a node whose kubelet has fallen silent. */
rk_taints *rk_taints_new_unreachable(void);

void rk_taints_free(rk_taints *taints);

/* The key of the taint that marks this node, or "". The same taints always give the same key. */
const char *rk_taints_match(const rk_taints *taints, const cJSON *node);

/* What was last recorded for the node of this name, or "". */
const char *rk_taints_lookup(rk_taints *taints, const char *node);

/* `key` is from rk_taints_match, or "". Returns whether that is news. */
bool rk_taints_record(rk_taints *taints, const char *node, const char *key);

/* An object with a member for each tainted node, for the caller to delete. */
cJSON *rk_taints_nodes(rk_taints *taints);
