#include "config/values.h"

#include <criterion/criterion.h>
#include <string.h>

typedef struct {
    const char *text;
    uint64_t value;
} spelling;

static rk_error error;

static const char *const NO_AMOUNT[] = {"",    " ",    "-1",  "-0",  "inf",  "nan", "0x10", "1e999",
                                        "1 2", "five", "1,5", "1..", "1.5x", ".",   "+-1"};

Test(values, booleans) {
    const spelling cases[] = {{"true", 1},  {"True", 1}, {" YES\n", 1}, {"on", 1}, {"1", 1},
                              {"false", 0}, {"No", 0},   {"OFF", 0},    {" 0 ", 0}};
    bool value = false;
    for (size_t i = 0; i < RK_COUNT(cases); i++) {
        value = !cases[i].value;
        cr_assert_eq(rk_parse_bool(cases[i].text, &value, &error), REKNIT_OK, "%s", cases[i].text);
        cr_assert_eq(value, cases[i].value, "%s", cases[i].text);
    }
    const char *const refused[] = {"", "2", "tru", "true t", "a very long way to say yes"};
    for (size_t i = 0; i < RK_COUNT(refused); i++) {
        cr_assert_eq(rk_parse_bool(refused[i], &value, &error), REKNIT_INVALID, "%s", refused[i]);
    }
}

Test(values, counts) {
    const spelling cases[] = {{"1", 1}, {" 8 ", 8}, {"+4", 4}, {"010", 10}, {"4.0", 4}};
    uint32_t count = 0;
    for (size_t i = 0; i < RK_COUNT(cases); i++) {
        cr_assert_eq(rk_parse_count(cases[i].text, 1, 10, &count, &error), REKNIT_OK);
        cr_assert_eq(count, cases[i].value, "%s", cases[i].text);
    }
    const char *const refused[] = {"0", "11", "2.5", "4k", "4294967300"};
    for (size_t i = 0; i < RK_COUNT(refused); i++) {
        cr_assert_eq(rk_parse_count(refused[i], 1, 10, &count, &error), REKNIT_INVALID);
        cr_assert_str_eq(error.text, "use a whole number from 1 to 10");
    }
}

Test(values, durations) {
    const spelling cases[] = {
        {"0", 0},
        {"0s", 0},
        {"90", 90000},
        {"1m30s", 90000},
        {"1.5s", 1500},
        {"1.1", 1100},
        {"500ms", 500},
        {"2 min", 120000},
        {".5S", 500},
        {" 1h 1m ", 3660000},
        {"1 day", 86400000},
        {"365d", 31536000000},
    };
    int64_t milliseconds = 0;
    for (size_t i = 0; i < RK_COUNT(cases); i++) {
        cr_assert_eq(rk_parse_duration(cases[i].text, &milliseconds, &error), REKNIT_OK);
        cr_assert_eq((uint64_t)milliseconds, cases[i].value, "%s", cases[i].text);
    }
    const char *const refused[] = {"1m30", "s", "1m-1s", "366d", "5 weeks"};
    for (size_t i = 0; i < RK_COUNT(refused); i++) {
        cr_assert_eq(rk_parse_duration(refused[i], &milliseconds, &error), REKNIT_INVALID);
    }
}

Test(values, sizes_survive_being_printed) {
    const spelling cases[] = {
        {"0", 0},
        {"1025", 1025},
        {"512Mi", 512 << 20},
        {"512M", 512000000},
        {"2G", 2000000000},
        {"2 gb", 2000000000},
        {"1.5GiB", 3U << 29},
        {"129e6", 129000000},
        {"64Ti", 1ULL << 46},
    };
    for (size_t i = 0; i < RK_COUNT(cases); i++) {
        uint64_t bytes = 1;
        cr_assert_eq(rk_parse_size(cases[i].text, &bytes, &error), REKNIT_OK);
        cr_assert_eq(bytes, cases[i].value, "%s", cases[i].text);
        cr_assert_eq(rk_parse_size(rk_size_quantity(bytes).text, &bytes, &error), REKNIT_OK);
        cr_assert_eq(bytes, cases[i].value, "%s", cases[i].text);
    }
}

Test(values, millibytes_are_named_as_a_mistake) {
    uint64_t bytes = 0;
    cr_assert_eq(rk_parse_size("512m", &bytes, &error), REKNIT_INVALID);
    cr_assert(strstr(error.text, "thousandths of a byte; use 512Mi"), "%s", error.text);
}

Test(values, cpu) {
    const spelling cases[] = {{"0", 0}, {"0.5", 500}, {"500m", 500}, {"2", 2000}, {"1.001", 1001}};
    for (size_t i = 0; i < RK_COUNT(cases); i++) {
        uint64_t millicores = 1;
        cr_assert_eq(rk_parse_cpu(cases[i].text, &millicores, &error), REKNIT_OK);
        cr_assert_eq(millicores, cases[i].value, "%s", cases[i].text);
    }
}

Test(values, what_is_no_amount_is_refused_everywhere) {
    for (size_t i = 0; i < RK_COUNT(NO_AMOUNT); i++) {
        const char *text = NO_AMOUNT[i];
        uint32_t count = 0;
        int64_t milliseconds = 0;
        uint64_t amount = 0;
        cr_assert_eq(rk_parse_count(text, 0, 99, &count, &error), REKNIT_INVALID, "%s", text);
        cr_assert_eq(rk_parse_duration(text, &milliseconds, &error), REKNIT_INVALID, "%s", text);
        cr_assert_eq(rk_parse_size(text, &amount, &error), REKNIT_INVALID, "%s", text);
        cr_assert_eq(rk_parse_cpu(text, &amount, &error), REKNIT_INVALID, "%s", text);
    }
}
