/* Copies a large result out while the ring still works on it, and its parts are in the cache. */
#pragma once

#include "client/queue/destination.h"

/* How far the oldest call in flight has been copied. */
typedef struct {
    uint64_t attempt; /* as in rk_partial_result; 0 if nothing has */
    uint64_t copied;
} rk_partial_copy;

/* Whether the call's result may be written before the call is complete. */
bool rk_partial_result_suits(const rk_destination *to, rk_mapping input);

/* Copies what has become final of that call's result. */
void rk_partial_result_follow(rk_partial_copy *copy, const rk_partial_result *partial,
                              rk_mapping journal, const rk_destination *to);

/* Once the call is complete: how many bytes of its result are in place already. */
uint64_t rk_partial_result_finish(rk_partial_copy *copy, const rk_partial_result *partial);
