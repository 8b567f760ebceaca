#include <limits.h>
#include <stdlib.h>

#include "base/text.h"
#include "unit/disk/support.h"

static char tests[PATH_MAX];

static void set_up(void) {
    cr_assert(realpath("tests/unit/disk", tests));
    enter_scratch();
}

TestSuite(round_trip, .init = set_up, .fini = leave_scratch, .timeout = 120);

static uint32_t workers_of(rk_saved_id id) {
    uint32_t workers = 0;
    ASSERT_OK(rk_disk_read_workers(directory, &id, &workers, &error));
    return workers;
}

static void round_trip(rk_saved_id id, const rk_saved_common *common, const rk_bytes *locals) {
    ASSERT_OK(write_common(id, common));
    for (uint32_t slot = 0; slot < common->workers; slot++) {
        if (rk_slot_set_has(&common->local_owners, slot)) {
            cr_assert_not(commit(id), "committed without slot %u", slot);
            ASSERT_OK(write_local(id, slot, locals[slot]));
        }
    }
    cr_assert(commit(id));
    assert_newest(id);
    cr_assert_eq(workers_of(id), common->workers);
    cr_assert_str_eq(scan.environment, common->environment);
    assert_reads_as(id, &common->local_owners, common, locals);
}

static void use_golden(int format) {
    static path golden;
    golden = (path){""};
    rk_text_append(golden.text, sizeof golden.text, "%s/format-%d", tests, format);
    directory = golden.text;
}

/* Users' checkpoints must open in every later release, so these files never change. */
Test(round_trip, a_stored_checkpoint_of_each_format_opens) {
    for (int format = 1; format <= RK_DISK_FORMAT; format++) {
        use_golden(format);
        rk_saved_id id = id_of(1, 7);
        assert_newest(id);
        cr_assert_eq(workers_of(id), 3);
        cr_assert_eq(scan.last_generation, 1);
        cr_assert_str_eq(scan.environment, sample_common(7).environment);
        assert_reads_as_sample(id);
        assert_has_image(id, format == 1 ? (image){0} : sample_image(7));
    }
}

Test(round_trip, format_2_is_still_what_is_written) {
    rk_saved_id id = id_of(1, 7);
    save_with_image(id, sample_image(7), 2);
    const char *files[] = {"common.rk",
                           "manifest.json",
                           "slot-0.rk",
                           "slot-2.rk",
                           "image-0-of-2.rk",
                           "image-1-of-2.rk",
                           "../frozen-00000000000000f0-n30/frozen-0-of-2.rk",
                           "../frozen-00000000000000f0-n30/frozen-1-of-2.rk"};
    for (size_t i = 0; i < RK_COUNT(files); i++) {
        directory = DISK;
        rk_buffer written = read_file(path_of(id, files[i]).text);
        use_golden(2);
        rk_buffer stored = read_file(path_of(id, files[i]).text);
        cr_assert_eq(written.length, stored.length, "%s", files[i]);
        cr_assert_arr_eq(written.data, stored.data, stored.length, "%s", files[i]);
        rk_buffer_free(&written);
        rk_buffer_free(&stored);
    }
}

static void copy_format_1(rk_saved_id id) {
    const char *files[] = {"common.rk", "manifest.json", "slot-0.rk", "slot-2.rk"};
    cr_assert_eq(mkdir(path_of(id, "").text, 0755), 0);
    for (size_t i = 0; i < RK_COUNT(files); i++) {
        use_golden(1);
        rk_buffer stored = read_file(path_of(id, files[i]).text);
        directory = DISK;
        write_file(path_of(id, files[i]).text, stored.data, stored.length);
        rk_buffer_free(&stored);
    }
}

Test(round_trip, format_1_with_no_manifest_is_given_one) {
    copy_format_1(id_of(1, 7));
    cr_assert_eq(unlink(path_of(id_of(1, 7), "manifest.json").text), 0);
    ASSERT_OK(rk_disk_find_start(own_disk(), &scan, &error));
    assert_reads_as_sample(scan.newest);
}

Test(round_trip, damage_to_format_1_is_found) {
    copy_format_1(id_of(1, 7));
    flip_bit(path_of(id_of(1, 7), "slot-2.rk").text, -1);
    ASSERT_FAILS(scan_afresh(), REKNIT_FAILED, "slot-2.rk fails its checksum");
}

Test(round_trip, format_1_is_kept_and_then_pruned_like_any_other) {
    copy_format_1(id_of(1, 7));
    save(id_of(2, 1));
    assert_reads_as_sample(id_of(1, 7));
    save(id_of(2, 2));
    cr_assert_str_eq(listing(DISK), "checkpoint-g2-p10-e6-s1 checkpoint-g2-p20-e6-s2");
}

Test(round_trip, nothing_but_empty_parts) {
    round_trip(id_of(0, 1), &(rk_saved_common){.workers = 1, .environment = ""}, (rk_bytes[1]){0});
    round_trip(id_of(0, 2),
               &(rk_saved_common){.workers = 2, .environment = "", .local_owners = {{0x03}}},
               (rk_bytes[2]){0});
}

Test(round_trip, the_largest_job_and_numbers) {
    static char environment[RK_ENVIRONMENT_SIZE];
    static rk_bytes locals[RK_MAX_WORKERS];
    memset(environment, 'x', sizeof environment - 1);
    rk_saved_entry entry = {.signature = {.kind = RK_CALL_ALLGATHERV,
                                          .type = REKNIT_FLOAT64,
                                          .op = REKNIT_XOR,
                                          .root = RK_MAX_WORKERS - 1,
                                          .count = UINT64_MAX}};
    rk_signature_set_name(&entry.signature, environment);
    memset(&entry.contributors, 0xff, sizeof entry.contributors);
    rk_saved_common common = {
        .workers = RK_MAX_WORKERS, .environment = environment, .setup = &entry, .setup_count = 1};
    for (uint32_t slot = 0; slot < RK_MAX_WORKERS; slot += 11) {
        rk_slot_set_add(&common.local_owners, slot);
        locals[slot] = pattern(slot, slot);
    }
    cr_assert(rk_slot_set_has(&common.local_owners, RK_MAX_WORKERS - 1));
    round_trip((rk_saved_id){UINT64_MAX, UINT64_MAX, UINT64_MAX, UINT64_MAX}, &common, locals);
}

Test(round_trip, parts_on_either_side_of_each_buffer_size) {
    const size_t lengths[] = {1, (1 << 20) - 1, 1 << 20, (1 << 20) + 1, 0, 2 << 20, 3};
    rk_saved_entry setup[RK_COUNT(lengths)] = {0};
    rk_bytes locals[RK_COUNT(lengths)];
    rk_saved_common common = {.workers = RK_COUNT(lengths),
                              .environment = "",
                              .shared = pattern(99, (17 << 20) + 5),
                              .setup = setup,
                              .setup_count = RK_COUNT(lengths)};
    for (uint32_t i = 0; i < RK_COUNT(lengths); i++) {
        setup[i].signature.kind = (uint8_t)(i % RK_CALL_KINDS);
        setup[i].result = locals[i] = pattern(i, lengths[i]);
        rk_slot_set_add(&common.local_owners, i);
    }
    round_trip(id_of(0, 1), &common, locals);

    flip_bit(path_of(id_of(0, 1), "common.rk").text, 17 << 20);
    ASSERT_FAILS(scan_afresh(), REKNIT_FAILED, "common.rk fails its checksum");
}

Test(round_trip, only_the_slots_asked_for_are_read) {
    save(id_of(0, 1));
    cr_assert_eq(unlink(path_of(id_of(0, 1), "slot-0.rk").text), 0);
    rk_saved_common common = sample_common(1);
    assert_reads_as(id_of(0, 1), &(rk_slot_set){{0x06}}, &common,
                    (rk_bytes[]){{0}, {0}, sample_local(1, 2)});
}

static reknit_status refuse(void *context, const rk_saved_entry *entry, uint8_t **place,
                            rk_error *refusal) {
    (void)context, (void)entry;
    *place = NULL;
    return RK_FAIL(refusal, REKNIT_NO_MEMORY, "over the budget");
}

Test(round_trip, a_reader_can_refuse) {
    rk_saved_id id = id_of(0, 1);
    save(id);
    ASSERT_FAILS(
        rk_disk_read(DISK, &id, &(rk_slot_set){0}, &(rk_disk_reader){.entry = refuse}, &error),
        REKNIT_NO_MEMORY, "over the budget");
}

Test(round_trip, a_path_with_spaces_and_other_scripts) {
    directory = "my runs/\xe8\xae\xad\xe7\xbb\x83 100%s/./\"\xc3\xa9t\xc3\xa9\"//";
    ASSERT_OK(rk_disk_check(directory, &error));
    save(id_of(0, 1));
    assert_newest(id_of(0, 1));
    assert_reads_as_sample(id_of(0, 1));
}

Test(round_trip, a_file_is_never_replaced) {
    rk_saved_id id = id_of(0, 1);
    save(id);
    ASSERT_FAILS(write_local(id, 2, sample_local(2, 2)), REKNIT_SYSTEM, "slot-2.rk: File exists");
    cr_assert_str_eq(files_of(id), "common.rk manifest.json slot-0.rk slot-2.rk");
    assert_reads_as_sample(id);
}

Test(round_trip, what_would_not_read_back_is_not_written) {
    rk_saved_id id = id_of(0, 1);
    rk_saved_common common = sample_common(1);
    ASSERT_FAILS(write_common((rk_saved_id){0}, &common), REKNIT_INVALID, "position 0");
    common.workers = 2;
    ASSERT_FAILS(write_common(id, &common), REKNIT_INVALID, "2 workers");
    common.local_owners = (rk_slot_set){0};
    ASSERT_FAILS(write_common(id, &common), REKNIT_INVALID, "entry 1");
    cr_assert_str_empty(listing(DISK));
}
