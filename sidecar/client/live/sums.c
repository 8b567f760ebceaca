#include "client/live/sums.h"

#include "base/memory.h"
#include "client/live/memory.h"

static reknit_status add_term(reknit_world *world, const reknit_region *given, bool is_sum) {
    rk_sums *sums = &world->live.sums;
    rk_sum_term term = {.is_sum = is_sum};
    RK_TRY(rk_region_read(given, &term.region, &world->error));
    RK_TRY(rk_live_reserve_buffer(world, term.region.size));
    sums->items = rk_grow(sums->items, &sums->capacity, sums->count + 1, sizeof term);
    sums->items[sums->count++] = term;
    return REKNIT_OK;
}

reknit_status rk_sums_add(reknit_world *world, const reknit_region *regions, size_t count,
                          const reknit_region *sum) {
    if (!sum || (count > 0 && !regions)) {
        return RK_FAIL(&world->error, REKNIT_INVALID, "`regions` or `sum` is NULL");
    }
    for (size_t i = 0; i < count; i++) {
        RK_TRY(add_term(world, &regions[i], false));
    }
    return add_term(world, sum, true);
}

reknit_status rk_sums_are_current(reknit_world *world, bool *equal) {
    const rk_sums *sums = &world->live.sums;
    uint64_t total = 0;
    *equal = true;
    for (size_t i = 0; *equal && i < sums->count; i++) {
        uint64_t sum = 0;
        RK_TRY(rk_region_sum(world, &sums->items[i].region, &sum));
        *equal = !sums->items[i].is_sum || sum == total;
        total = sums->items[i].is_sum ? 0 : total + sum;
    }
    return REKNIT_OK;
}
