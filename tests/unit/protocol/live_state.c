/* Lending by a worker of several processes, which the simulator does not have. */
#include "protocol/recovery/live_state.h"

#include <criterion/criterion.h>

enum {
    END = 9 /* of the journal */
};

/* Local rank 0 has restarted, 1 waits at the journal's end, and 2 is still in its step. */
static rk_recovery worker(void) {
    return (rk_recovery){
        .role = RK_ROLE_ACTIVE,
        .processes = 3,
        .held = {.has_history = true, .boundary = true, .checkpoint = 5, .done = END},
        .cursors = {[1] = {.position = END, .waited_at = END},
                    [2] = {.position = END, .waited_at = END - 1}}};
}

static rk_lending lending_of(const rk_recovery *recovery, uint32_t local) {
    return rk_recovery_lending(recovery, END, &local);
}

Test(live_state, only_a_process_that_waits_at_the_end_lends) {
    rk_recovery recovery = worker();
    cr_assert_eq(lending_of(&recovery, 0), RK_LENDS_NEVER);
    cr_assert_eq(lending_of(&recovery, 1), RK_LENDS_NOW);
    cr_assert_eq(lending_of(&recovery, 2), RK_LENDS_LATER);
    cr_assert_eq(lending_of(&recovery, 3), RK_LENDS_NEVER);
    uint32_t local = RK_ANY_LOCAL_RANK;
    cr_assert_eq(rk_recovery_lending(&recovery, END, &local), RK_LENDS_NOW);
    cr_assert_eq(local, 1);
}

Test(live_state, a_worker_has_the_state_until_its_last_process_ends) {
    rk_recovery recovery = worker();
    recovery.cursors[1] = (rk_cursor){0};
    cr_assert(rk_recovery_has_state(&recovery));
    cr_assert_eq(lending_of(&recovery, RK_ANY_LOCAL_RANK), RK_LENDS_LATER);
    recovery.cursors[2] = (rk_cursor){0};
    cr_assert_not(rk_recovery_has_state(&recovery));
    cr_assert_eq(lending_of(&recovery, RK_ANY_LOCAL_RANK), RK_LENDS_NEVER);
}
