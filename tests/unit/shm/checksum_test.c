#include "shm/checksum.h"

#include <criterion/criterion.h>

/* A borrower skips a chunk whose checksum it has, and the terms of a weak sum would cancel. */
Test(checksum, two_changed_signs_do_not_cancel) {
    double values[64] = {0};
    uint64_t before = rk_checksum_bytes(0, values, sizeof values);
    values[0] = -0.0;
    for (size_t i = 1; i < 64; i++) {
        values[i] = -0.0;
        cr_expect_neq(rk_checksum_bytes(0, values, sizeof values), before);
        values[i] = 0;
    }
}
