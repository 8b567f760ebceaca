/* The part of Python's reknit.lightgbm that runs for each split. All of it is for one thread.
 *
 * It is exported for that package alone, and is no part of the public API. */
#pragma once

#include "reknit.h"

typedef struct reknit_lightgbm {
    size_t struct_size;
    const char *site; /* as in reknit_options */

    /* Gets each status but REKNIT_OK. LightGBM cannot be told of a failure, so this must end the
     * process, unless the status is REKNIT_INTERRUPTED. */
    void (*on_status)(reknit_status status);

    /* While it is set, no call is made: this answers allgathers, and reduce-scatters give zeros. */
    void (*answer)(const char *send, int32_t length, char *recv, int32_t size, bool after_scatter);

    /* Written by the library. The log has for each allgather its size, as 4 bytes in little-endian
     * order; a byte each for whether it followed a reduce-scatter and was in place; and its result.
     * Set `log_size` to 0 to empty it. */
    uint64_t calls;
    const void *log;
    size_t log_size;
} reknit_lightgbm;

/* Makes the next two functions work in this world, until it is called with NULL for `hooks`, which
 * must stay valid that long. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_lightgbm_attach(reknit_lightgbm *hooks,
                                                                reknit_world *world);

/* For LGBM_NetworkInitWithFunctions. Sums have the bits that LightGBM's own sockets give. */
typedef void (*reknit_lightgbm_reducer)(const char *from, char *to, int type_size, int32_t length);
REKNIT_API void reknit_lightgbm_reduce_scatter(char *send, int32_t size, int type_size,
                                               const int32_t *starts, const int32_t *lengths,
                                               int ranks, char *recv, int32_t capacity,
                                               const reknit_lightgbm_reducer *reducer);
REKNIT_API void reknit_lightgbm_allgather(char *send, int32_t length, const int32_t *starts,
                                          const int32_t *lengths, int ranks, char *recv,
                                          int32_t size);
