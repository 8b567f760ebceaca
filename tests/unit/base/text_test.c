#include "base/text.h"

#include <criterion/criterion.h>
#include <errno.h>
#include <string.h>

/* The structure that a function returns lives only to the end of its expression. */
#define ASSERT_TEXT(call, due)                                                                     \
    cr_assert(strcmp((call).text, due) == 0, "%s is %s", #call, (call).text)

Test(text, copy_and_append_cut_to_fit) {
    char text[6];
    cr_assert(rk_text_copy(text, sizeof text, "12345"));
    cr_assert_not(rk_text_copy(text, sizeof text, "abcdef"));
    cr_assert_str_eq(text, "abcde");
    cr_assert(rk_text_copy(text, sizeof text, "ab"));
    rk_text_append(text, sizeof text, "%d", 12345);
    rk_text_append(text, sizeof text, "more");
    cr_assert_str_eq(text, "ab123");
}

Test(text, sizes) {
    ASSERT_TEXT(rk_text_bytes(0), "0 B");
    ASSERT_TEXT(rk_text_bytes(1023), "1023 B");
    ASSERT_TEXT(rk_text_bytes(1024), "1.0 KiB");
    ASSERT_TEXT(rk_text_bytes(UINT64_C(3) << 29), "1.5 GiB");
    ASSERT_TEXT(rk_text_bytes(UINT64_MAX), "16.0 EiB");
}

Test(text, durations) {
    ASSERT_TEXT(rk_text_duration(0), "0s");
    ASSERT_TEXT(rk_text_duration(250), "250ms");
    ASSERT_TEXT(rk_text_duration(90000), "1m30s");
    ASSERT_TEXT(rk_text_duration(3600001), "1h1ms");
}

Test(text, only_well_formed_characters_have_a_length) {
    static const struct {
        const char *text;
        size_t length;
    } cases[] = {
        {"a", 1},
        {"\xc2\x80", 2},
        {"\xe2\x82\xac", 3},
        {"\xf4\x8f\xbf\xbf", 4},
        {"\x80", 0},             /* a continuation alone */
        {"\xe2\x82", 0},         /* cut short */
        {"\xc0\xaf", 0},         /* overlong */
        {"\xe0\x9f\xbf", 0},     /* overlong */
        {"\xed\xa0\x80", 0},     /* a surrogate */
        {"\xf4\x90\x80\x80", 0}, /* past U+10FFFF */
        {"\xff", 0},
    };
    for (size_t i = 0; i < RK_COUNT(cases); i++) {
        cr_assert_eq(rk_text_character_length(cases[i].text), cases[i].length, "case %zu", i);
    }
}

Test(text, mending_keeps_what_is_well_formed) {
    char text[] = "\xff-\xe2\x82\xac-\xe2\x82";
    rk_text_mend(text);
    cr_assert_str_eq(text, "?-\xe2\x82\xac-?\?");
}

Test(error, gathers_context_and_cause) {
    rk_error error;
    errno = ENOENT;
    cr_assert_eq(RK_FAIL_ERRNO(&error, "cannot open %s", "x"), REKNIT_SYSTEM);
    rk_error_prefix(&error, "rank %d", 3);
    cr_assert_str_eq(error.text, "rank 3: cannot open x: No such file or directory");
}
