/* Compares the ranks' digests of their lent regions: a worker's processes', and then all workers'.
 */
#pragma once

#include "base/lent_digests.h"
#include "base/status.h"

/* {0} is that of no ranks. */
typedef struct {
    rk_lent_digests digests; /* `common` is that of `rank` */
    uint32_t rank;
    uint32_t other_rank; /* with another `common`, unless it is `rank` */
    uint64_t count;      /* of the ranks that have given digests */
} rk_lent_comparison;

rk_lent_comparison rk_lent_comparison_of(uint32_t rank, rk_lent_digests digests);

void rk_lent_comparison_add(rk_lent_comparison *all, rk_lent_comparison more);

/* MISMATCH, or RESTART for a rollback, if the ranks' copies differ. `ranks` is the job's size. */
REKNIT_MUST_USE reknit_status rk_lent_comparison_check(const rk_lent_comparison *all,
                                                       uint32_t ranks, rk_error *error);
