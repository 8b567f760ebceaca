#include "protocol/recovery/lent_comparison.h"

#include <inttypes.h>

#define CURE "To change a lent array on one rank, first stop lending it"

rk_lent_comparison rk_lent_comparison_of(uint32_t rank, rk_lent_digests digests) {
    return (rk_lent_comparison){digests, rank, rank, digests.common != 0};
}

void rk_lent_comparison_add(rk_lent_comparison *all, rk_lent_comparison more) {
    if (all->count == 0 || more.count == 0) {
        *all = all->count == 0 ? more : *all;
        return;
    }
    if (more.digests.common != all->digests.common) {
        all->other_rank = more.rank;
    } else if (more.other_rank != more.rank) {
        all->other_rank = more.other_rank;
    }
    all->digests.partial += more.digests.partial;
    all->digests.on_difference = RK_MAX(all->digests.on_difference, more.digests.on_difference);
    all->count += more.count;
}

reknit_status rk_lent_comparison_check(const rk_lent_comparison *all, uint32_t ranks,
                                       rk_error *error) {
    if (all->digests.on_difference == RK_DIFFERENCE_IS_ALLOWED) {
        return REKNIT_OK;
    }
    reknit_status status =
        all->digests.on_difference == RK_DIFFERENCE_FAILS ? REKNIT_MISMATCH : REKNIT_RESTART;
    if (all->other_rank != all->rank) {
        return RK_FAIL(error, status,
                       "the arrays that ranks %" PRIu32 " and %" PRIu32 " lend differ. " CURE,
                       all->rank, all->other_rank);
    }
    if (all->count == ranks && all->digests.partial != 0) {
        return RK_FAIL(error, status,
                       "the copies of an array that only some ranks lend differ. " CURE);
    }
    return REKNIT_OK;
}
