#include "base/slot_set.h"

#include <criterion/criterion.h>

Test(slot_set, is_described_in_ranges_of_ranks) {
    rk_slot_set set = rk_slot_set_first(3);
    rk_slot_set_add(&set, 5);
    rk_slot_set_add(&set, 8);
    rk_slot_set_add(&set, 9);
    cr_expect_str_eq(rk_slot_set_describe(&set, 1).text, "0-2,5,8,9");
    cr_expect_str_eq(rk_slot_set_describe(&set, 4).text, "0-11,20-23,32-39");
}

Test(slot_set, a_long_description_says_that_it_is_cut) {
    rk_slot_set set = {0};
    for (uint32_t slot = 1; slot < RK_MAX_WORKERS; slot += 2) {
        rk_slot_set_add(&set, slot);
    }
    rk_slot_set_text made = rk_slot_set_describe(&set, 1);
    cr_expect_str_eq(strrchr(made.text, ','), ",...");
    cr_expect_eq(rk_slot_set_lowest(&set), 1);
}

Test(slot_set, the_first_slots_are_counted_right) {
    for (uint32_t count = 0; count <= RK_MAX_WORKERS; count++) {
        rk_slot_set set = rk_slot_set_first(count);
        cr_assert_eq(rk_slot_set_count(&set), count);
        cr_assert(count == 0 || rk_slot_set_has(&set, count - 1));
    }
}
