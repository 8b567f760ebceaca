/* One job at a time. */
#include <signal.h>
#include <sys/wait.h>

#include "base/clock.h"
#include "unit/disk/support.h"

DISK_SUITE(owner);

enum {
    RIVALS = 4
};

/* So long that no load on the machine lets it run out. */
static const rk_disk_lease long_lease = {.holder = 1, .duration_ms = 100000};

static int verdicts[2];

static void claim_and_renew(uint32_t claimant) {
    rk_disk disk = {DISK, claimant};
    bool won = rk_disk_claim(&disk, &long_lease, "the first job", &error) == REKNIT_OK;
    RK_ASSERT(won || strstr(error.text, "in use by the first job"));
    RK_ASSERT(write(verdicts[1], &won, sizeof won) == sizeof won);
    for (;;) {
        rk_sleep_ms(20);
        if (won) {
            rk_disk_renew_lease(&disk, &long_lease);
        }
    }
}

Test(owner, of_jobs_that_claim_at_once_one_wins_and_the_others_are_told_which) {
    cr_assert_eq(pipe(verdicts), 0);
    pid_t jobs[RIVALS];
    for (uint32_t i = 0; i < RIVALS; i++) {
        jobs[i] = spawn(claim_and_renew, i + 1);
    }
    int winners = 0;
    for (uint32_t i = 0; i < RIVALS; i++) {
        bool won = false;
        cr_assert_eq(read(verdicts[0], &won, sizeof won), sizeof won);
        winners += won;
    }
    for (uint32_t i = 0; i < RIVALS; i++) {
        cr_assert(kill(jobs[i], SIGKILL) == 0 && waitpid(jobs[i], NULL, 0) == jobs[i]);
    }
    cr_assert_eq(winners, 1);
}

Test(owner, a_successor_waits_for_the_lease_and_then_the_earlier_job_is_shut_out) {
    ASSERT_OK(claim(1));
    int64_t began_at = rk_now_ms();
    ASSERT_OK(claim(2));
    cr_assert_geq(rk_now_ms() - began_at, LEASE->duration_ms);
    ASSERT_OK(rk_disk_check_owner(&(rk_disk){DISK, 2}, &error));
    ASSERT_FAILS(rk_disk_check_owner(&(rk_disk){DISK, 1}, &error), REKNIT_FAILED,
                 "now belongs to job 2");
    rk_disk_renew_lease(&(rk_disk){DISK, 1}, LEASE);
    rk_disk_drop_lease(&(rk_disk){DISK, 2}, NULL);
    cr_assert_str_eq(listing(DISK), ".reknit-0000000000000002.mark");
}

Test(owner, nobody_waits_for_a_lease_that_was_dropped_or_is_old) {
    rk_disk_lease lease = {.holder = 1, .duration_ms = 1000000};
    ASSERT_OK(rk_disk_claim(&(rk_disk){DISK, 1}, &lease, "", &error));
    rk_disk_drop_lease(&(rk_disk){DISK, 1}, &lease);
    ASSERT_OK(rk_disk_claim(&(rk_disk){DISK, 2}, &lease, "", &error));
    age(DISK);
    ASSERT_OK(claim(3));
}

Test(owner, a_pod_that_leaves_drops_only_its_own_lease) {
    rk_disk_lease other = {.holder = 2, .duration_ms = 500};
    ASSERT_OK(claim(job));
    rk_disk_renew_lease(own_disk(), &other);
    rk_disk_renew_lease(own_disk(), LEASE);
    rk_disk_drop_lease(own_disk(), LEASE);
    cr_assert(strstr(listing(DISK), "-h2-") && !strstr(listing(DISK), "-h1-"), "%s", listing(DISK));
}
