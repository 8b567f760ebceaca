#include <stdio.h>

#include "unit/disk/support.h"

DISK_SUITE(prune);

static bool exists(rk_saved_id id) {
    return access(path_of(id, "").text, F_OK) == 0;
}

Test(prune, the_newest_two_stay) {
    for (uint64_t step = 1; step <= 4; step++) {
        save(id_of(0, step));
    }
    cr_assert_str_eq(listing(DISK), "checkpoint-g0-p30-e4-s3 checkpoint-g0-p40-e4-s4");
    assert_reads_as_sample(id_of(0, 3));
}

Test(prune, nothing_goes_until_the_new_one_is_whole) {
    save(id_of(0, 1));
    save(id_of(0, 2));
    write_uncommitted(id_of(0, 3));
    cr_assert_eq(unlink(path_of(id_of(0, 3), "slot-2.done").text), 0);
    cr_assert_not(commit(id_of(0, 3)));
    assert_reads_as_sample(id_of(0, 1));
}

Test(prune, an_unfinished_one_goes_once_two_newer_ones_are_committed) {
    save(id_of(0, 1));
    write_uncommitted(id_of(0, 2));
    write_file(path_of(id_of(0, 2), rk_disk_temporary_name().text).text, "torn", 4);
    write_uncommitted(id_of(0, 4));
    save(id_of(0, 3));
    cr_assert(exists(id_of(0, 1)) && exists(id_of(0, 2)));
    cr_assert(commit(id_of(0, 4)));
    cr_assert_str_eq(listing(DISK), "checkpoint-g0-p30-e4-s3 checkpoint-g0-p40-e4-s4");
    cr_assert_not(commit(id_of(0, 2)));
}

Test(prune, a_pod_that_commits_late_harms_no_newer_one) {
    save(id_of(0, 2));
    save(id_of(0, 3));
    save(id_of(0, 1));
    assert_reads_as_sample(id_of(0, 2));
    assert_reads_as_sample(id_of(0, 3));
}

Test(prune, a_torn_one_does_not_count_as_the_one_before) {
    save(id_of(0, 1));
    save(id_of(0, 2));
    cr_assert_eq(truncate(path_of(id_of(0, 2), "slot-2.rk").text, 120), 0);
    save(id_of(0, 3));
    assert_reads_as_sample(id_of(0, 1));
    save(id_of(0, 4));
    cr_assert_str_eq(listing(DISK), "checkpoint-g0-p30-e4-s3 checkpoint-g0-p40-e4-s4");
}

Test(prune, the_one_that_a_job_fell_back_on_stays) {
    save(id_of(0, 1));
    save(id_of(0, 2));
    flip_bit(path_of(id_of(0, 2), "slot-2.rk").text, -10);
    save(id_of(1, 3));
    assert_reads_as_sample(id_of(0, 1));
}

Test(prune, a_void_one_does_not_count_as_the_one_before) {
    save(id_of(0, 1));
    save(id_of(0, 5));
    save(id_of(1, 2));
    assert_reads_as_sample(id_of(0, 1));
    save(id_of(1, 3));
    cr_assert_str_eq(listing(DISK), "checkpoint-g1-p20-e5-s2 checkpoint-g1-p30-e5-s3");
}

Test(prune, a_later_format_stays) {
    save(id_of(0, 1));
    edit_manifest(id_of(0, 1), "\"format\": 2", "\"format\": 3");
    for (uint64_t step = 2; step <= 5; step++) {
        save(id_of(0, step));
    }
    cr_assert_not(exists(id_of(0, 2)));
    cr_assert_str_eq(files_of(id_of(0, 1)), "common.rk manifest.json slot-0.rk slot-2.rk");
}

Test(prune, files_that_are_not_ours_stay) {
    save(id_of(0, 1));
    path notes = path_of(id_of(0, 1), "notes.txt");
    path copy = path_of(id_of(0, 1), "slot-0.rk.bak");
    cr_assert(mkdir(DISK "/checkpoint-500", 0755) == 0 &&
              mkdir(DISK "/checkpoint-g0-p010-e4-s1", 0755) == 0 &&
              mkdir(DISK "/checkpoint-g0-p10-e4-s1.keep", 0755) == 0);
    const char *const theirs[] = {notes.text,
                                  copy.text,
                                  DISK "/common.rk",
                                  DISK "/.reknit-notes.tmp",
                                  DISK "/checkpoint-g0-p5-e4-s0",
                                  DISK "/checkpoint-500/manifest.json",
                                  DISK "/checkpoint-g0-p010-e4-s1/common.rk",
                                  DISK "/checkpoint-g0-p10-e4-s1.keep/common.rk"};
    for (size_t i = 0; i < RK_COUNT(theirs); i++) {
        write_file(theirs[i], "mine", 4);
        age(theirs[i]);
    }
    for (uint64_t step = 2; step <= 4; step++) {
        save(id_of(0, step));
    }
    ASSERT_OK(claim(1));
    for (size_t i = 0; i < RK_COUNT(theirs); i++) {
        cr_assert_eq(access(theirs[i], F_OK), 0, "%s is gone", theirs[i]);
    }
    cr_assert_str_eq(files_of(id_of(0, 1)), "notes.txt slot-0.rk.bak");
    assert_newest(id_of(0, 4));
}

Test(prune, a_linked_checkpoint_is_read_but_not_removed) {
    save(id_of(0, 1));
    cr_assert(rename(DISK "/checkpoint-g0-p10-e4-s1", "archive") == 0 &&
              symlink("../archive", DISK "/checkpoint-g0-p10-e4-s1") == 0);
    assert_newest(id_of(0, 1));
    for (uint64_t step = 2; step <= 5; step++) {
        save(id_of(0, step));
    }
    cr_assert_not(exists(id_of(0, 2)));
    assert_reads_as_sample(id_of(0, 1));
}
