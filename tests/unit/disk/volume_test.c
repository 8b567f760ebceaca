/* The volume: missing, not shared, full or closed to us. */
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/resource.h>

#include "unit/disk/support.h"

static void clean_up(void) {
    umount2(DISK, MNT_DETACH);
    chmod(DISK, 0755);
    leave_scratch();
}

TestSuite(volume, .init = enter_scratch, .fini = clean_up, .timeout = 120);

static void mount_small_disk(void) {
    if (unshare(CLONE_NEWNS) != 0 || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) != 0 ||
        mount("tmpfs", DISK, "tmpfs", 0, "size=2m") != 0) {
        cr_skip_test("cannot mount a small disk: %s", strerror(errno));
    }
}

static void fill_small_disk(void) {
    FILE *filler = fopen(DISK "/filler", "w");
    cr_assert(filler && fwrite(pattern(1, 2 << 20).bytes, 2 << 20, 1, filler) == 0);
    (void)fclose(filler);
}

static reknit_status write_large(rk_saved_id id, size_t length) {
    return write_local(id, 0, pattern(1, length));
}

static void assert_only_the_third_is_lost(void) {
    cr_assert_str_empty(files_of(id_of(0, 3)));
    cr_assert_not(commit(id_of(0, 3)));
    assert_newest(id_of(0, 2));
    assert_reads_as_sample(id_of(0, 1));
    assert_reads_as_sample(id_of(0, 2));
    save(id_of(0, 4));
    save(id_of(0, 5));
    cr_assert_str_eq(listing(DISK), "checkpoint-g0-p40-e4-s4 checkpoint-g0-p50-e4-s5");
}

Test(volume, a_check_makes_the_directory_and_leaves_it_empty) {
    ASSERT_OK(rk_disk_check("a/b/c", &error));
    ASSERT_OK(rk_disk_check("a/b/c", &error));
    cr_assert_str_empty(listing("a/b/c"));
    cr_assert_eq(symlink("a/b", "link"), 0);
    ASSERT_OK(rk_disk_check("/proc/self/cwd/link/d", &error));
    cr_assert_str_eq(listing("a/b"), "c d");
}

Test(volume, a_file_in_the_way_is_named) {
    write_file("model", "", 0);
    ASSERT_FAILS(rk_disk_check("model/runs", &error), REKNIT_SYSTEM,
                 "checkpoint-dir model/runs: cannot make model: Not a directory");
}

Test(volume, an_owner_file_shows_whether_the_directory_is_shared) {
    ASSERT_OK(rk_disk_check("private", &error));
    ASSERT_OK(claim(1));
    ASSERT_OK(rk_disk_find_owner(&(rk_disk){DISK, 1}, &error));
    ASSERT_FAILS(rk_disk_find_owner(&(rk_disk){"private", 1}, &error), REKNIT_FAILED,
                 "that all pods share");
}

Test(volume, a_directory_that_was_removed_is_made_again) {
    cr_assert_eq(rmdir(DISK), 0);
    save(id_of(0, 1));
    assert_newest(id_of(0, 1));
}

Test(volume, a_file_size_limit_costs_one_checkpoint) {
    save(id_of(0, 1));
    save(id_of(0, 2));
    cr_assert_neq(signal(SIGXFSZ, SIG_IGN), SIG_ERR);
    cr_assert_eq(setrlimit(RLIMIT_FSIZE, &(struct rlimit){1 << 20, 1 << 20}), 0);
    ASSERT_FAILS(write_large(id_of(0, 3), 2 << 20), REKNIT_SYSTEM, "slot-0.rk: File too large");
    assert_only_the_third_is_lost();
}

Test(volume, a_full_disk_costs_one_checkpoint) {
    mount_small_disk();
    save(id_of(0, 1));
    save(id_of(0, 2));
    age(DISK);
    ASSERT_FAILS(write_large(id_of(0, 3), 3 << 20), REKNIT_SYSTEM, "No space left on device");
    assert_only_the_third_is_lost();
}

Test(volume, an_abandoned_checkpoint_does_not_keep_the_disk_full) {
    mount_small_disk();
    save(id_of(0, 1));
    ASSERT_OK(write_large(id_of(0, 2), 1 << 20));
    ASSERT_FAILS(write_large(id_of(0, 3), 1 << 20), REKNIT_UNAVAILABLE, "No space left on device");
    age(DISK);
    ASSERT_FAILS(write_large(id_of(0, 4), 1 << 20), REKNIT_UNAVAILABLE, "No space left on device");
    ASSERT_OK(write_large(id_of(0, 5), 1 << 20));
    cr_assert_str_eq(listing(DISK),
                     "checkpoint-g0-p10-e4-s1 checkpoint-g0-p40-e4-s4 checkpoint-g0-p50-e4-s5");
    assert_reads_as_sample(id_of(0, 1));
}

Test(volume, a_job_resumes_from_a_disk_with_no_room_for_a_manifest) {
    mount_small_disk();
    save(id_of(0, 1));
    write_uncommitted(id_of(0, 2));
    fill_small_disk();
    rk_saved_id id = id_of(0, 2);
    bool committed = true;
    ASSERT_FAILS(rk_disk_commit(own_disk(), &id, &(rk_rollback){0}, &committed, &error),
                 REKNIT_SYSTEM, "No space left");
    cr_assert_not(committed);
    cr_assert_str_eq(files_of(id), "common.rk slot-0.rk slot-2.rk");

    ASSERT_OK(rk_disk_check(DISK, &error));
    ASSERT_OK(claim(1));
    assert_newest(id_of(0, 1));
}

Test(volume, a_full_disk_does_not_hide_that_another_writer_has_committed) {
    mount_small_disk();
    save(id_of(0, 1));
    fill_small_disk();
    cr_assert(commit(id_of(0, 1)));
    assert_reads_as_sample(id_of(0, 1));
}

static bool is_denied(reknit_status status) {
    return status == REKNIT_SYSTEM && strstr(error.text, DISK) &&
           strstr(error.text, "Permission denied");
}

static void stop_being_root(void) {
    RK_ASSERT(geteuid() != 0 || (setgid(65534) == 0 && setuid(65534) == 0));
}

static void try_each_write(uint32_t unused) {
    (void)unused;
    stop_being_root();
    RK_ASSERT(is_denied(rk_disk_check(DISK, &error)));
    RK_ASSERT(is_denied(rk_disk_check(DISK "/below", &error)));
    RK_ASSERT(is_denied(claim(1)));
    RK_ASSERT(is_denied(write_large(id_of(0, 1), 1)));
}

Test(volume, an_unwritable_directory_is_named) {
    cr_assert_eq(chmod(DISK, 0555), 0);
    assert_succeeds(spawn(try_each_write, 0));
}

static void try_scan(uint32_t unused) {
    (void)unused;
    stop_being_root();
    RK_ASSERT(is_denied(scan_afresh()));
}

Test(volume, a_checkpoint_that_we_may_not_read_is_not_taken_for_damaged) {
    save(id_of(0, 1));
    save(id_of(0, 2));
    cr_assert_eq(chmod(path_of(id_of(0, 2), "slot-0.rk").text, 0), 0);
    assert_succeeds(spawn(try_scan, 0));
}

Test(volume, a_directory_made_under_a_sticky_one_is_not_opened_to_all) {
    cr_assert_eq(chmod(DISK, 01777), 0);
    umask(077);
    ASSERT_OK(rk_disk_check(DISK "/mine", &error));
    struct stat found;
    cr_assert_eq(stat(DISK "/mine", &found), 0);
    cr_assert_eq(found.st_mode & 07777, 0700);
}
