#include <signal.h>
#include <stdio.h>

#include "unit/disk/support.h"

DISK_SUITE(scan);

#define OLDER id_of(0, 1)
#define NEWER id_of(0, 2)

static const char *const files[] = {"common.rk", "slot-0.rk", "slot-2.rk", "manifest.json"};
static const rk_slot_set everyone = {{0x07}};

static void save_both(void) {
    save(OLDER);
    save(NEWER);
}

static void assert_falls_back(const char *named) {
    assert_newest(OLDER);
    cr_assert(strstr(scan_log, "checkpoint_damaged") && strstr(scan_log, named) &&
                  strstr(scan_log, " step=2"),
              "expected %s, but the log has: %s", named, scan_log);
    ASSERT_FAILS(try_read(NEWER, &everyone), REKNIT_FAILED, named);
}

Test(scan, an_empty_or_missing_directory_is_a_fresh_start) {
    assert_newest((rk_saved_id){0});
    directory = "missing";
    assert_newest((rk_saved_id){0});
}

Test(scan, the_newest_is_by_generation_and_then_position_as_numbers) {
    save(id_of(9, 10));
    save(id_of(9, 9));
    assert_newest(id_of(9, 10));
    save(id_of(10, 2));
    assert_newest(id_of(10, 2));
    cr_assert_str_empty(scan_log);
}

Test(scan, one_with_no_manifest_is_passed_over_but_its_generation_counts) {
    write_uncommitted(id_of(3, 2));
    assert_newest((rk_saved_id){0});
    cr_assert_eq(scan.last_generation, 3);
    save(OLDER);
    assert_newest(OLDER);
    cr_assert_eq(scan.last_generation, 3);
    cr_assert_str_empty(scan_log);
}

Test(scan, an_empty_manifest_is_one_that_is_being_written) {
    save_both();
    cr_assert_eq(truncate(path_of(NEWER, "manifest.json").text, 0), 0);
    assert_newest(OLDER);
    cr_assert_str_empty(scan_log);
}

Test(scan, a_missing_file_falls_back) {
    save_both();
    for (size_t i = 0; i < RK_COUNT(files) - 1; i++) {
        cr_assert_eq(rename(path_of(NEWER, files[i]).text, "aside"), 0);
        assert_falls_back(files[i]);
        cr_assert_eq(rename("aside", path_of(NEWER, files[i]).text), 0);
    }
    assert_newest(NEWER);
}

Test(scan, a_file_cut_short_or_grown_falls_back) {
    save_both();
    for (size_t i = 0; i < RK_COUNT(files); i++) {
        path name = path_of(NEWER, files[i]);
        rk_buffer whole = read_file(name.text);
        write_file(name.text, whole.data, whole.length + 1);
        assert_falls_back(files[i]);
        for (size_t length = whole.length; length > 1;) {
            length -= RK_MIN(length - 1, 1 + (whole.length - length) / 4);
            cr_assert_eq(truncate(name.text, (off_t)length), 0);
            assert_falls_back(files[i]);
        }
        write_file(name.text, whole.data, whole.length);
        rk_buffer_free(&whole);
    }
    assert_newest(NEWER);
}

Test(scan, a_flipped_bit_in_any_byte_falls_back) {
    save_both();
    for (size_t i = 0; i < RK_COUNT(files); i++) {
        path name = path_of(NEWER, files[i]);
        struct stat found;
        cr_assert(stat(name.text, &found) == 0 && found.st_size > 0);
        for (off_t offset = 0; offset < found.st_size; offset++) {
            flip_bit(name.text, offset);
            assert_falls_back(files[i]);
            flip_bit(name.text, offset);
        }
    }
    assert_newest(NEWER);
    assert_reads_as_sample(OLDER);
}

Test(scan, a_sound_file_in_the_wrong_place_falls_back) {
    save_both();
    path name = path_of(NEWER, "slot-2.rk");
    cr_assert(unlink(name.text) == 0 && link(path_of(OLDER, "slot-2.rk").text, name.text) == 0);
    assert_falls_back("slot-2.rk is misplaced");
    cr_assert(unlink(name.text) == 0 && link(path_of(NEWER, "slot-0.rk").text, name.text) == 0);
    assert_falls_back("slot-2.rk is misplaced");
    cr_assert_eq(unlink(name.text), 0);
    rk_saved_id id = NEWER;
    ASSERT_OK(write_local(id, 2, pattern(9, 9)));
    assert_falls_back("slot-2.rk is not the file that the manifest lists");
    cr_assert_eq(unlink(name.text), 0);
    job++;
    ASSERT_OK(write_local(id, 2, sample_local(2, 2)));
    job--;
    assert_falls_back("slot-2.rk belongs to another job");
    cr_assert(unlink(name.text) == 0 && mkfifo(name.text, 0600) == 0);
    assert_falls_back("slot-2.rk is not a file");
}

Test(scan, a_renamed_folder_falls_back) {
    save(OLDER);
    save(id_of(0, 3));
    cr_assert_eq(rename(path_of(id_of(0, 3), "").text, path_of(NEWER, "").text), 0);
    assert_falls_back("manifest.json is misplaced");
}

Test(scan, a_manifest_that_lists_the_wrong_files_falls_back) {
    save_both();
    edit_manifest(NEWER, "slot-2.rk", "slot-1.rk");
    assert_falls_back("lists the wrong files");
    edit_manifest(NEWER, "slot-1.rk", "slot-1024.rk");
    assert_falls_back("malformed");
    edit_manifest(NEWER, "slot-1024.rk", "../slot-2.rk");
    assert_falls_back("malformed");
    edit_manifest(NEWER, "../slot-2.rk", "slot-2.rk");
    assert_newest(NEWER);
}

Test(scan, damage_to_all_is_never_a_fresh_start) {
    save_both();
    write_uncommitted(id_of(0, 3));
    flip_bit(path_of(NEWER, "slot-0.rk").text, -10);
    cr_assert_eq(truncate(path_of(OLDER, "manifest.json").text, 1), 0);
    ASSERT_FAILS(scan_afresh(), REKNIT_FAILED, "none is valid");
    cr_assert(strstr(error.text, "-s2, slot-0.rk") && strstr(error.text, "-s1, manifest.json"),
              "%s", error.text);
}

Test(scan, a_later_format_is_refused_though_an_older_checkpoint_is_valid) {
    save_both();
    edit_manifest(NEWER, "\"format\": 2", "\"format\": 3");
    ASSERT_FAILS(scan_afresh(), REKNIT_FAILED, "format 3, from a later release");
    ASSERT_FAILS(try_read(NEWER, &everyone), REKNIT_FAILED, "format 3, from a later release");
}

Test(scan, a_rollback_voids_what_earlier_generations_made_after_it) {
    save_both();
    ASSERT_OK(scan_after((rk_rollback){.generation = 1, .to = NEWER}));
    cr_assert_eq(scan.newest.step, 2);
    rk_rollback rollback = {.generation = 1, .to = OLDER};
    ASSERT_OK(scan_after(rollback));
    cr_assert_eq(scan.newest.step, 1);
    cr_assert_str_empty(scan_log);
    save(id_of(1, 2));
    ASSERT_OK(scan_after(rollback));
    cr_assert(scan.newest.generation == 1 && scan.newest.step == 2);
}

Test(scan, a_void_checkpoint_is_no_fallback) {
    save_both();
    flip_bit(path_of(OLDER, "slot-0.rk").text, -10);
    ASSERT_FAILS(scan_after((rk_rollback){.generation = 1, .to = OLDER}), REKNIT_FAILED,
                 "none is valid");
}

Test(scan, attempts_at_one_position_in_two_epochs_do_not_mix) {
    rk_saved_id first = NEWER;
    rk_saved_id second = NEWER;
    second.epoch++;
    rk_saved_common common = sample_common(2);
    ASSERT_OK(write_local(first, 0, sample_local(9, 0)));
    ASSERT_OK(write_common(second, &common));
    ASSERT_OK(write_local(second, 2, sample_local(2, 2)));
    cr_assert(!commit(first) && !commit(second));
    ASSERT_OK(write_local(second, 0, sample_local(2, 0)));
    cr_assert(commit(second));
    assert_newest(second);
    assert_reads_as_sample(second);
}

static path manifest_to_come, manifest_to_go;

static void move_on(int signal_number) {
    (void)signal_number;
    rename("aside", manifest_to_come.text);
    unlink(manifest_to_go.text);
}

/* The log line about the damaged one raises SIGPIPE, between the looks at the other two. */
static void scan_as_others_move_on(uint32_t unused) {
    (void)unused;
    int ends[2];
    RK_ASSERT(pipe(ends) == 0 && close(ends[0]) == 0 && dup2(ends[1], STDERR_FILENO) >= 0);
    RK_ASSERT(signal(SIGPIPE, move_on) != SIG_ERR);
    MUST(rk_disk_find_newest(own_disk(), &(rk_rollback){0}, &scan, &error));
    RK_ASSERT(scan.newest.step == 3);
}

Test(scan, one_that_is_committed_behind_its_back_is_found) {
    save(id_of(0, 3));
    save(NEWER);
    save(OLDER);
    manifest_to_come = path_of(id_of(0, 3), "manifest.json");
    manifest_to_go = path_of(OLDER, "manifest.json");
    cr_assert_eq(rename(manifest_to_come.text, "aside"), 0);
    flip_bit(path_of(NEWER, "slot-0.rk").text, -10);
    assert_succeeds(spawn(scan_as_others_move_on, 0));
}

Test(scan, a_rollback_does_not_void_the_inherited_checkpoint) {
    save(id_of(1, 9));
    job++;
    rk_rollback rollback = {.generation = 3, .to = id_of(2, 1), .inherited = id_of(1, 9)};
    ASSERT_OK(scan_after(rollback));
    cr_assert(scan.newest.step == 9 && !scan.of_this_job);
    save(id_of(2, 1));
    ASSERT_OK(scan_after(rollback));
    cr_assert(scan.newest.step == 1 && scan.of_this_job);
    assert_reads_as_sample(id_of(1, 9));
}

Test(scan, what_is_newer_than_the_inherited_checkpoint_is_void) {
    save(id_of(1, 8));
    save(id_of(1, 9));
    job++;
    rk_rollback rollback = {.generation = 2, .inherited = id_of(1, 9)};
    rollback.inherited.position--;
    ASSERT_OK(scan_after(rollback));
    cr_assert_eq(scan.newest.step, 8);
}

Test(scan, a_running_job_never_takes_up_what_another_has_written_since) {
    save(id_of(1, 1));
    job++;
    save(id_of(2, 9));
    job--;
    ASSERT_FAILS(scan_after((rk_rollback){.generation = 1}), REKNIT_FAILED, "used by another job");
    ASSERT_OK(scan_after((rk_rollback){.generation = 3, .to = id_of(1, 10)}));
    cr_assert(scan.newest.step == 1 && strstr(scan_log, "another job's"), "%s", scan_log);
}

static reknit_status find_start(void) {
    return rk_disk_find_start(own_disk(), &scan, &error);
}

Test(scan, a_start_commits_the_newest_whole_checkpoint_if_none_has_a_manifest) {
    save_both();
    write_uncommitted(id_of(0, 3));
    flip_bit(path_of(id_of(0, 3), "slot-2.rk").text, -10);
    cr_assert(unlink(path_of(OLDER, "manifest.json").text) == 0 &&
              truncate(path_of(NEWER, "manifest.json").text, 0) == 0);
    ASSERT_OK(find_start());
    cr_assert_eq(scan.newest.step, 2);
    assert_reads_as_sample(NEWER);
}

Test(scan, only_a_first_checkpoint_that_is_unfinished_allows_a_start_from_zero) {
    ASSERT_OK(find_start());
    ASSERT_OK(write_local(OLDER, 0, sample_local(1, 0)));
    ASSERT_OK(find_start());
    cr_assert_eq(scan.newest.position, 0);
    save(NEWER);
    cr_assert(unlink(path_of(NEWER, "manifest.json").text) == 0 &&
              unlink(path_of(NEWER, "slot-2.rk").text) == 0);
    ASSERT_FAILS(find_start(), REKNIT_FAILED, "-s2, slot-2.rk is missing");
}

Test(scan, the_folder_of_one_checkpoint_is_no_directory_to_start_in) {
    save(OLDER);
    ASSERT_FAILS(rk_disk_check(path_of(OLDER, "").text, &error), REKNIT_FAILED,
                 "the folder of one checkpoint");
}
