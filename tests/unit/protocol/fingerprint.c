#include "protocol/fingerprint.h"

#include <criterion/criterion.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"

static rk_error error;

Test(environment, equal_ones_pass) {
    const char *by_rank[] = {"a=1\n", "a=1\n"};
    cr_expect_eq(rk_fingerprints_compare(by_rank, 2, &error), REKNIT_OK);
    cr_expect_eq(rk_fingerprints_compare(by_rank, 1, &error), REKNIT_OK);
    cr_expect_eq(rk_fingerprint_admit("", "", &error), REKNIT_OK);
}

Test(environment, names_the_key_the_ranks_and_the_values) {
    const char *by_rank[] = {"a=1\nlr=0.1\n", "a=1\nlr=0.2\n", "a=1\nlr=0.1\n", "a=1\n"};
    cr_assert_eq(rk_fingerprints_compare(by_rank, 4, &error), REKNIT_MISMATCH);
    cr_expect_str_eq(error.text, "the workers' environments differ in \"lr\": ranks 0, 2 have "
                                 "\"0.1\"; rank 1 has \"0.2\"; rank 3 has no value");
}

Test(environment, tells_an_empty_value_from_none_and_a_key_from_its_prefix) {
    cr_assert_eq(rk_fingerprint_admit("ab=1\n", "a=\nab=1\n", &error), REKNIT_MISMATCH);
    cr_expect_str_eq(error.text, "this worker's environment differs from the job's in \"a\": it "
                                 "has \"\", and the job has no value");
}

Test(environment, shortens_a_long_list_of_ranks) {
    const char *by_rank[13];
    for (size_t rank = 0; rank < RK_COUNT(by_rank); rank++) {
        by_rank[rank] = rank < 12 ? "a=x=y\n" : "a=z\n";
    }
    cr_assert_eq(rk_fingerprints_compare(by_rank, 13, &error), REKNIT_MISMATCH);
    cr_expect(strstr(error.text, "8, 9 and more have \"x=y\"; rank 12 has \"z\""), "%s",
              error.text);
}

Test(environment, long_values_are_cut_to_valid_text) {
    static char texts[40][400];
    const char *by_rank[40];
    for (size_t rank = 0; rank < RK_COUNT(by_rank); rank++) {
        snprintf(texts[rank], sizeof texts[rank], "a=%03zu", rank);
        for (int i = 0; i < 100; i++) {
            rk_text_append(texts[rank], sizeof texts[rank], "\xc3\xa9");
        }
        by_rank[rank] = texts[rank];
    }
    cr_assert_eq(rk_fingerprints_compare(by_rank, 40, &error), REKNIT_MISMATCH);
    cr_expect(strstr(error.text, "...\"; rank 1 has \"001"));
    for (const char *at = error.text; *at; at += rk_text_character_length(at)) {
        cr_assert_gt(rk_text_character_length(at), 0);
    }
}
