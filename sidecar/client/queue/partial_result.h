/* Copies a large result out while the ring still works on it, and its parts are in the cache. */
#pragma once

#include "client/queue/result.h"

/* How far the oldest call in flight has been copied. */
typedef struct {
    uint64_t attempt; /* as in rk_partial_result; 0 if nothing has */
    uint64_t copied;
} rk_partial_copy;

/* Whether the call's result may be written before the call is complete. */
bool rk_partial_result_suits(const reknit_world *world, const rk_destination *to);

/* Copies what has become final of the oldest call in flight. */
void rk_partial_result_follow(reknit_world *world);

/* For that call, once it is complete: how many bytes of its result are in place already. */
uint64_t rk_partial_result_finish(reknit_world *world);
