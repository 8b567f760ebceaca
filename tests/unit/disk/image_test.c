/* State images. */
#include <stdio.h>

#include "unit/disk/support.h"

DISK_SUITE(image);

enum {
    MIB = 1 << 20
};

#define FROZEN DISK "/frozen-00000000000000f0-n30"

Test(image, of_any_size_in_any_number_of_shares) {
    const size_t sizes[][3] = {
        {1, 0, 1}, {0, 1, 3}, {MIB, MIB, 2}, {3 * MIB + 5, 2 * MIB - 1, 3}, {MIB + 1, 0, 5}};
    for (size_t i = 0; i < RK_COUNT(sizes); i++) {
        image whole = make_image(i, sizes[i][0], sizes[i][1], 100 + i);
        cr_assert_eq(save_with_image(id_of(0, i + 1), whole, (uint32_t)sizes[i][2]),
                     whole.layout.length);
        assert_newest(id_of(0, i + 1));
        assert_reads_as_sample(id_of(0, i + 1));
        assert_has_image(id_of(0, i + 1), whole);
    }
}

static rk_disk_image *open_image(rk_saved_id id) {
    rk_image_layout layout;
    rk_disk_image *stored;
    ASSERT_OK(rk_disk_image_open(directory, &id, &layout, &stored, &error));
    return stored;
}

Test(image, any_range_is_read_in_any_order) {
    image whole = make_image(1, 3 * MIB + 5, 2 * MIB + 7, 2);
    uint64_t end = whole.layout.length;
    save_with_image(id_of(0, 1), whole, 3);
    rk_disk_image *stored = open_image(id_of(0, 1));
    static uint8_t place[3 * MIB];
    const uint64_t ranges[][2] = {{end - 1, 1}, {MIB - 1, 2},      {3 * MIB, 10}, {0, 0},
                                  {end, 0},     {5, sizeof place}, {7, 1}};
    for (size_t i = 0; i < RK_COUNT(ranges); i++) {
        ASSERT_OK(rk_disk_image_read(stored, ranges[i][0], ranges[i][1], place, &error));
        cr_assert_eq(memcmp(place, whole.bytes.bytes + ranges[i][0], ranges[i][1]), 0, "%zu", i);
    }
    ASSERT_FAILS(rk_disk_image_read(stored, end - 1, 2, place, &error), REKNIT_INVALID, "outside");
    rk_disk_image_close(stored);
}

Test(image, a_damaged_block_is_never_delivered) {
    save_with_image(id_of(0, 1), make_image(1, MIB + 100, 0, 0), 1);
    rk_disk_image *stored = open_image(id_of(0, 1));
    flip_bit(path_of(id_of(0, 1), "image-0-of-1.rk").text, -20);
    uint8_t byte = 0;
    ASSERT_FAILS(rk_disk_image_read(stored, MIB, 1, &byte, &error), REKNIT_FAILED,
                 "image-0-of-1.rk fails its checksum");
    cr_assert_eq(byte, 0);
    ASSERT_OK(rk_disk_image_read(stored, MIB - 1, 1, &byte, &error));
    rk_disk_image_close(stored);
    ASSERT_FAILS(scan_afresh(), REKNIT_FAILED, "image-0-of-1.rk fails its checksum");
}

Test(image, frozen_bytes_are_stored_once_for_any_workers_and_jobs) {
    cr_assert_eq(save_with_image(id_of(0, 1), sample_image(1), 3), 80);
    cr_assert_eq(save_with_image(id_of(0, 2), sample_image(2), 2), 50);
    job++;
    cr_assert_eq(save_with_image(id_of(1, 3), make_image(3, 9, 30, 0xf0), 4), 9);
    cr_assert_str_eq(listing(DISK),
                     "checkpoint-g0-p20-e4-s2 checkpoint-g1-p30-e5-s3 frozen-00000000000000f0-n30");
    assert_has_image(id_of(0, 2), sample_image(2));
    assert_has_image(id_of(1, 3), make_image(3, 9, 30, 0xf0));
}

Test(image, frozen_bytes_go_with_the_last_checkpoint_that_needs_them) {
    save_with_image(id_of(0, 1), sample_image(1), 2);
    save_with_image(id_of(0, 2), make_image(2, 50, 30, 0xf1), 2);
    assert_has_image(id_of(0, 1), sample_image(1));
    save(id_of(0, 3));
    cr_assert_str_eq(listing(DISK),
                     "checkpoint-g0-p20-e4-s2 checkpoint-g0-p30-e4-s3 frozen-00000000000000f1-n30");
}

Test(image, frozen_bytes_of_a_newer_checkpoint_that_is_being_written_stay) {
    write_share(id_of(0, 2), sample_image(2), 1, 2);
    save(id_of(0, 1));
    write_share(id_of(0, 2), sample_image(2), 0, 2);
    cr_assert(commit(id_of(0, 2)));
    assert_has_image(id_of(0, 2), sample_image(2));
}

Test(image, frozen_shares_of_an_attempt_that_was_cut_short_do_no_harm) {
    write_share(id_of(0, 1), sample_image(1), 0, 3);
    write_file(FROZEN "/frozen-1-of-2.rk", "torn", 4);
    save_with_image(id_of(0, 2), sample_image(2), 2);
    assert_has_image(id_of(0, 2), sample_image(2));
    cr_assert_str_eq(listing(FROZEN),
                     "frozen-0-of-2.done frozen-0-of-2.rk frozen-1-of-2.done frozen-1-of-2.rk");
}

Test(image, a_frozen_share_that_is_found_damaged_is_written_again) {
    save_with_image(id_of(0, 1), sample_image(1), 2);
    flip_bit(FROZEN "/frozen-1-of-2.rk", -10);
    ASSERT_FAILS(scan_afresh(), REKNIT_FAILED, "frozen-1-of-2.rk fails its checksum");
    cr_assert_eq(save_with_image(id_of(0, 2), sample_image(2), 2), 80);
    assert_newest(id_of(0, 2));
}

Test(image, a_missing_frozen_folder_is_named) {
    save_with_image(id_of(0, 1), sample_image(1), 1);
    cr_assert_eq(rename(FROZEN, "aside"), 0);
    ASSERT_FAILS(scan_afresh(), REKNIT_FAILED, "-n30, with its frozen tensors, is missing");
}

static reknit_status write_alone(image_source *state) {
    rk_saved_common common = {.workers = 1, .environment = ""};
    rk_image_source source = source_of(state);
    rk_disk_contribution own = {
        .id = id_of(0, 1), .common = &common, .image = state->image.layout, .shares = 1};
    return write_contribution(&own, &source);
}

Test(image, a_source_that_fails_is_ended_and_nothing_is_committed) {
    for (uint64_t fails_from = 1; fails_from < 80; fails_from += 60) {
        image_source state = {.image = sample_image(1), .fails_from = fails_from};
        ASSERT_FAILS(write_alone(&state), REKNIT_UNAVAILABLE, "the trainer is gone");
        cr_assert_eq(state.done, 1);
        cr_assert_not(commit(id_of(0, 1)));
        cr_assert_str_empty(listing(FROZEN));
    }
}

Test(image, the_source_is_ended_if_the_disk_fails) {
    write_file("file", "", 0);
    directory = "file/below";
    image_source state = {.image = sample_image(1)};
    ASSERT_FAILS(write_alone(&state), REKNIT_SYSTEM, "Not a directory");
    cr_assert(state.done == 1 && state.given == 0);
}

static void check_that_nothing_is_synced(void *context) {
    ((image_source *)context)->done++;
    cr_assert_str_eq(listing(path_of(id_of(0, 1), "").text), "image-0-of-1.rk");
    cr_assert_str_eq(listing(FROZEN), "frozen-0-of-1.rk");
}

Test(image, the_source_is_ended_before_anything_else_is_written) {
    image_source state = {.image = sample_image(1)};
    rk_image_source source = source_of(&state);
    source.done = check_that_nothing_is_synced;
    rk_saved_common common = sample_common(1);
    ASSERT_OK(write_contribution(
        &(rk_disk_contribution){
            .id = id_of(0, 1), .common = &common, .image = state.image.layout, .shares = 1},
        &source));
    cr_assert(state.done == 1 && state.given == 80);
}

static rk_write_guard guard;

static reknit_status cancel_while_reading(void *context, uint64_t offset, uint64_t length,
                                          uint8_t *place, rk_error *failure) {
    rk_write_guard_cancel(&guard);
    return source_of(context).read(context, offset, length, place, failure);
}

Test(image, a_cancelled_write_ends_its_source_once_and_after_the_read) {
    image_source state = {.image = sample_image(1)};
    rk_image_source source = source_of(&state);
    source.read = cancel_while_reading;
    rk_write_guard_init(&guard, &source);
    rk_disk_contribution own = {.id = id_of(0, 1), .image = state.image.layout, .shares = 1};
    ASSERT_FAILS(rk_disk_write(own_disk(), &own, &guard, &error), REKNIT_UNAVAILABLE, "given up");
    rk_write_guard_cancel(&guard);
    cr_assert(state.done == 1 && state.given == 50);
    cr_assert_str_empty(listing(path_of(id_of(0, 1), "").text));
}
