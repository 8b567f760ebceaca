#include "protocol/placement.h"

#include <criterion/criterion.h>

#include "unit/protocol/fixtures.h"

/* A '-' in `nodes` is a dropped slot. */
static void expect_holders(const char *nodes, uint32_t replicas, uint32_t owner,
                           const char *expected) {
    rk_roster roster = roster_on(nodes, replicas);
    for (uint32_t slot = 0; nodes[slot]; slot++) {
        roster.slots[slot].dropped = nodes[slot] == '-';
    }
    uint32_t holders[10];
    char digits[11] = "";
    uint32_t count = rk_placement_holders(&roster, owner, holders);
    for (uint32_t i = 0; i < count; i++) {
        digits[i] = (char)('0' + holders[i]);
    }
    cr_expect_str_eq(digits, expected, "on %s: got %s, not %s", nodes, digits, expected);
    rk_roster_free(&roster);
}

Test(placement, takes_the_next_slots_around_the_ring) {
    expect_holders("abcd", 2, 0, "12");
    expect_holders("abcd", 2, 3, "01");
}

Test(placement, prefers_other_nodes) {
    expect_holders("aabb", 1, 0, "2");
    expect_holders("aaab", 2, 0, "31");
    expect_holders("aaaa", 2, 1, "23");
}

Test(placement, passes_over_dropped_slots) {
    expect_holders("a-c-", 2, 0, "2");
}

Test(placement, never_exceeds_the_setting_or_the_ring) {
    expect_holders("abc", 0, 0, "");
    expect_holders("a", 3, 0, "");
    expect_holders("abc", 5, 1, "20");
}
