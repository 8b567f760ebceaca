/* Many pods at once, each a process. */
#include <grp.h>
#include <signal.h>
#include <sys/wait.h>

#include "unit/disk/support.h"

DISK_SUITE(pods);

enum {
    PODS = 4,
    STEPS = 25,
    KILLS = 15,
    FIRST_USER = 61000,
    SHARED_GROUP = 61999
};

static void write_and_commit(uint32_t slot, uint64_t step) {
    rk_saved_id id = id_of(0, step);
    rk_saved_common common = sample_common(step);
    common.workers = PODS;
    common.local_owners = (rk_slot_set){{(1 << PODS) - 1}};
    bool committed;
    MUST(slot == 0 ? write_common(id, &common) : REKNIT_OK);
    MUST(write_local(id, slot, sample_local(step, slot)));
    MUST(rk_disk_commit(own_disk(), &id, &(rk_rollback){0}, &committed, &error));
}

static void run_pod(uint32_t slot) {
    MUST(rk_disk_check(directory, &error));
    uint64_t seen = 0;
    for (uint64_t step = 1; step <= STEPS; step++) {
        write_and_commit(slot, step);
        MUST(scan_afresh());
        RK_ASSERT(scan_log[0] == '\0');
        RK_ASSERT(scan.newest.step >= seen);
        seen = scan.newest.step;
    }
}

static void run_job(void (*pod)(uint32_t)) {
    directory = DISK "/runs/first";
    pid_t pods[PODS];
    for (uint32_t slot = 0; slot < PODS; slot++) {
        pods[slot] = spawn(pod, slot);
    }
    for (uint32_t slot = 0; slot < PODS; slot++) {
        assert_succeeds(pods[slot]);
    }
    assert_newest(id_of(0, STEPS));
    cr_assert_str_eq(listing(directory), "checkpoint-g0-p240-e4-s24 checkpoint-g0-p250-e4-s25");
    cr_assert_str_eq(files_of(id_of(0, STEPS)),
                     "common.rk manifest.json slot-0.rk slot-1.rk slot-2.rk slot-3.rk");
}

Test(pods, write_commit_prune_and_scan_at_once) {
    run_job(run_pod);
}

static void run_pod_as_its_own_user(uint32_t slot) {
    RK_ASSERT(setgroups(1, &(gid_t){SHARED_GROUP}) == 0 && setgid(FIRST_USER + slot) == 0 &&
              setuid(FIRST_USER + slot) == 0);
    umask(077);
    run_pod(slot);
}

static void run_job_as_many_users(gid_t group, mode_t mode) {
    if (geteuid() != 0 || chown(DISK, 0, group) != 0) {
        cr_skip_test("only root can act as other users");
    }
    cr_assert_eq(chmod(DISK, mode), 0);
    run_job(run_pod_as_its_own_user);
    struct stat found;
    cr_assert_eq(stat(path_of(id_of(0, STEPS), "slot-3.rk").text, &found), 0);
    cr_assert_eq(found.st_uid, FIRST_USER + 3);
    cr_assert_eq(found.st_mode & S_IRWXO, mode & S_IROTH);
}

Test(pods, of_differing_users_on_a_volume_open_to_all) {
    run_job_as_many_users(0, 0777);
}

Test(pods, of_differing_users_on_a_volume_with_an_fs_group) {
    run_job_as_many_users(SHARED_GROUP, 02770);
}

Test(pods, of_differing_users_with_only_a_supplemental_group) {
    run_job_as_many_users(SHARED_GROUP, 0770);
}

static int progress[2];

static void save_for_ever(uint32_t generation) {
    for (uint64_t step = scan.newest.step + 1;; step++) {
        rk_saved_id id = id_of(generation, step);
        rk_saved_common common = sample_common(step);
        bool committed = false;
        MUST(write_common(id, &common));
        MUST(write_local(id, 0, sample_local(step, 0)));
        MUST(write_local(id, 2, sample_local(step, 2)));
        MUST(rk_disk_commit(own_disk(), &id, &(rk_rollback){0}, &committed, &error));
        RK_ASSERT(committed && write(progress[1], &step, sizeof step) == sizeof step);
    }
}

Test(pods, a_kill_at_any_moment_loses_nothing_that_was_committed) {
    for (uint32_t generation = 0; generation < KILLS; generation++) {
        cr_assert_eq(pipe(progress), 0);
        pid_t pod = spawn(save_for_ever, generation);
        close(progress[1]);
        uint64_t committed = 0;
        cr_assert_eq(read(progress[0], &committed, sizeof committed), sizeof committed);
        usleep(generation * 300);
        int status = 0;
        cr_assert(kill(pod, SIGKILL) == 0 && waitpid(pod, &status, 0) == pod);
        cr_assert(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
        while (read(progress[0], &committed, sizeof committed) > 0) {
        }
        close(progress[0]);

        ASSERT_OK(scan_afresh());
        cr_assert_str_empty(scan_log);
        cr_assert_geq(scan.newest.step, committed);
        assert_reads_as_sample(scan.newest);
    }
    save(id_of(KILLS, 100000));
    save(id_of(KILLS, 100001));
    cr_assert_str_eq(listing(DISK),
                     "checkpoint-g15-p1000000-e19-s100000 checkpoint-g15-p1000010-e19-s100001");
}
