/* What a rank says, at a boundary or at finalize, of the regions that it lends. */
#pragma once

#include <stdint.h>

/* What a difference leads to. The highest that any rank asks for counts. */
enum {
    RK_DIFFERENCE_IS_ALLOWED,
    RK_DIFFERENCE_FAILS,
    RK_DIFFERENCE_ROLLS_BACK
};

/* {0} if it has not hashed them. */
typedef struct {
    uint64_t common; /* of the regions that all ranks have; never 0 */
    /* Of the others, each weighed so that all ranks' values sum to 0 if their copies are equal. */
    uint64_t partial;
    uint64_t on_difference;
} rk_lent_digests;
