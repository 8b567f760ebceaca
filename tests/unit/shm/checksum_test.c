#include "shm/checksum.h"

#include <criterion/criterion.h>

#include "client/live/chunk_checksum.h"

static uint64_t checksum_of(const void *bytes, size_t length) {
    return rk_chunk_checksum(0, bytes, length);
}

/* A borrower skips a chunk whose checksum it has, and the terms of a weak sum would cancel. */
Test(checksum, two_changed_signs_do_not_cancel) {
    double values[64] = {0};
    uint64_t before = checksum_of(values, sizeof values);
    values[0] = -0.0;
    for (size_t i = 1; i < 64; i++) {
        values[i] = -0.0;
        cr_expect_neq(checksum_of(values, sizeof values), before);
        values[i] = 0;
    }
}

Test(checksum, every_byte_of_a_chunk_counts_and_so_does_its_place) {
    uint8_t bytes[3 * 64 + 13] = {0};
    uint64_t seen[sizeof bytes + 1] = {checksum_of(bytes, sizeof bytes)};
    for (size_t i = 0; i < sizeof bytes; i++) {
        bytes[i] = 1;
        seen[i + 1] = checksum_of(bytes, sizeof bytes);
        for (size_t earlier = 0; earlier <= i; earlier++) {
            cr_assert_neq(seen[earlier], seen[i + 1]);
        }
        bytes[i] = 0;
    }
}
