#include "client/live/comparison.h"

#include "client/completion.h"
#include "client/live/borrower.h"
#include "client/live/memory.h"
#include "shm/checksum.h"

static bool is_compared(const rk_region *region) {
    return !(region->flags & (REKNIT_REGION_ON_REQUEST | REKNIT_REGION_UNCOMPARED));
}

reknit_status rk_comparison_digests(reknit_world *world, rk_lent_digests *digests) {
    const rk_regions *table = &world->live.table;
    uint64_t common = 0;
    for (const rk_region *region = table->items; region < table->items + table->count; region++) {
        uint64_t digest = 0;
        if (!is_compared(region)) {
            continue;
        }
        RK_TRY(rk_region_digest(world, region, &digest));
        digest = rk_checksum_term(digest, region->key);
        if (!region->lenders) {
            common += digest;
        } else if (region->lenders[0] > (uint32_t)world->rank) {
            digests->partial -= digest * region->lender_count; /* the lowest cancels the others' */
        } else {
            digests->partial += digest;
        }
        digests->common = common | 1;
    }
    return REKNIT_OK;
}

static reknit_status is_as_replaced(reknit_world *world, const rk_region *region, bool *is) {
    uint64_t digest = 0;
    RK_TRY(region->replaced ? rk_region_digest(world, region, &digest) : REKNIT_OK);
    *is = region->replaced && digest == region->replaced;
    return REKNIT_OK;
}

reknit_status rk_comparison_catch_up(reknit_world *world) {
    rk_regions *table = &world->live.table;
    RK_TRY(rk_world_await(world, world->calls.started, world->interruptible));
    for (rk_region *region = table->items; region < table->items + table->count; region++) {
        uint64_t digest = region->replaced; /* unless a signal has cut this short before */
        if (digest == 0 && is_compared(region)) {
            RK_TRY(rk_region_digest(world, region, &digest));
        }
        region->replaced = digest;
    }
    RK_TRY(rk_borrow_current(world, table, false));
    for (rk_region *region = table->items; region < table->items + table->count; region++) {
        bool is_unchanged = false;
        RK_TRY(is_as_replaced(world, region, &is_unchanged));
        region->replaced = is_unchanged ? 0 : region->replaced;
    }
    return REKNIT_OK;
}

reknit_status rk_comparison_find_exchange(reknit_world *world, bool *found) {
    rk_regions *table = &world->live.table;
    for (rk_region *region = table->items; region < table->items + table->count; region++) {
        RK_TRY(is_as_replaced(world, region, found));
        if (*found) {
            break;
        }
        region->replaced = 0;
    }
    return REKNIT_OK;
}
