#include "base/buffer.h"

#include <criterion/criterion.h>

Test(buffer, integers_are_little_endian_and_come_back) {
    rk_buffer buffer = {0};
    rk_put_u8(&buffer, 0x01);
    rk_put_u16(&buffer, 0x0302);
    rk_put_u32(&buffer, 0x07060504);
    rk_put_u64(&buffer, 0xff0e0d0c0b0a0908);
    rk_put_string(&buffer, "hi");
    cr_assert_eq(buffer.length, 21);
    cr_assert_arr_eq(buffer.data, "\1\2\3\4\5\6\7\10\11\12\13\14\15\16\377\2\0\0\0hi", 22);

    rk_reader reader = rk_reader_of(buffer.data, buffer.length);
    cr_assert_eq(rk_get_u8(&reader), 0x01);
    cr_assert_eq(rk_get_u16(&reader), 0x0302);
    cr_assert_eq(rk_get_u32(&reader), 0x07060504);
    cr_assert_eq(rk_get_u64(&reader), 0xff0e0d0c0b0a0908);
    cr_assert_not(rk_reader_done(&reader));
    char text[3];
    rk_get_string(&reader, text, sizeof text);
    cr_assert_str_eq(text, "hi");
    cr_assert(rk_reader_done(&reader));
    rk_buffer_free(&buffer);
}

Test(buffer, stays_terminated_as_it_grows_and_shrinks) {
    rk_buffer buffer = {0};
    rk_buffer_clear(&buffer);
    rk_put_bytes(&buffer, NULL, 0);
    cr_assert_str_empty(rk_buffer_text(&buffer));
    for (int i = 0; i < 1000; i++) {
        rk_put_format(&buffer, "%03d,", i);
    }
    cr_assert_eq(buffer.length, 4000);
    rk_buffer_drop(&buffer, 3992);
    cr_assert_str_eq(rk_buffer_text(&buffer), "998,999,");
    rk_buffer_clear(&buffer);
    cr_assert_str_empty(rk_buffer_text(&buffer));
    rk_buffer_free(&buffer);
    cr_assert(!buffer.data && buffer.length == 0 && buffer.capacity == 0);
}

Test(reader, gives_zeros_from_the_first_read_past_the_end) {
    rk_reader reader = rk_reader_of("\1\2\3", 3);
    cr_assert_eq(rk_get_u32(&reader), 0);
    cr_assert_eq(rk_get_u8(&reader), 0);
    cr_assert(reader.failed && !rk_reader_done(&reader));
}

Test(reader, refuses_a_number_at_its_limit) {
    rk_reader reader = rk_reader_of("\4\0\0\0\5\0\0\0", 8);
    cr_assert_eq(rk_get_below(&reader, 5), 4);
    cr_assert_eq(rk_get_below(&reader, 5), 0);
    cr_assert_not(rk_reader_done(&reader));
}

Test(reader, refuses_a_string_that_is_too_long_or_cut_short) {
    static const char *const encodings[] = {"\4\0\0\0ab", "\377\377\377\377ab", "\3\0\0\0ab"};
    for (size_t i = 0; i < RK_COUNT(encodings); i++) {
        char text[4] = "old";
        rk_reader reader = rk_reader_of(encodings[i], 6);
        rk_get_string(&reader, text, sizeof text);
        cr_assert(reader.failed);
        cr_assert_str_empty(text);
    }
}
