#include <criterion/criterion.h>
#include <string.h>

#include "base/json.h"

static cJSON *parse(const char *text) {
    return rk_json_parse(text, strlen(text));
}

Test(json, parses_exactly_one_value) {
    static const char *const bad[] = {"", "{", "{} x", "{}{}", "Too many requests"};
    for (size_t i = 0; i < RK_COUNT(bad); i++) {
        cr_assert_null(parse(bad[i]), "%s", bad[i]);
    }
    cr_assert_null(rk_json_parse("{}\0x", 4));
    cr_assert_null(rk_json_parse(NULL, 0));
    cJSON *spaced = parse(" {}\r\n");
    cr_assert_not_null(spaced);
    cJSON_Delete(spaced);
}

Test(json, paths_heed_case_and_type) {
    cJSON *json = parse("{\"A\":{\"b\":\"upper\"},\"ab\":1,\"a\":{\"b\":\"lower\",\"on\":true},"
                        "\"x.y\":2,\"list\":[3],\"half\":1.5,\"huge\":1e300}");
    cr_assert_str_eq(rk_json_text(json, "a.b"), "lower");
    cr_assert(rk_json_is(json, "A.b", "upper"));
    cr_assert(rk_json_true(json, "a.on") && !rk_json_true(json, "a.b"));
    cr_assert_str_empty(rk_json_text(json, "ab"));
    cr_assert_str_empty(rk_json_text(NULL, "a.b"));
    cr_assert_null(rk_json_get(json, "list.a"));
    cr_assert(rk_json_member(json, "x.y") && !rk_json_get(json, "x.y"));
    cr_assert_eq(rk_json_integer(json, "ab", -1), 1);
    static const char *const not_integers[] = {"half", "huge", "a.b", "missing"};
    for (size_t i = 0; i < RK_COUNT(not_integers); i++) {
        cr_assert_eq(rk_json_integer(json, not_integers[i], -1), -1, "%s", not_integers[i]);
    }
    cJSON_Delete(json);
}

Test(json, builders_replace_append_and_keep_text_as_text) {
    cJSON *json = rk_json_new_object();
    rk_json_put_bool(json, "a", false);
    rk_json_put_bool(json, "A", true);
    rk_json_put_format(json, "a", "%s", "\"\n\xff");
    rk_json_put_integer(rk_json_put_array(json, "list"), NULL, 4000000000);
    rk_buffer text = {0};
    rk_json_print(&text, json);
    cr_assert_str_eq(rk_buffer_text(&text),
                     "{\"A\":true,\"a\":\"\\\"\\n?\",\"list\":[4000000000]}");
    rk_buffer_free(&text);
    cJSON_Delete(json);
}

static bool is_within(const char *text, rk_json_limits limits) {
    rk_error error;
    return rk_json_check_limits(text, strlen(text), limits, &error) == REKNIT_OK;
}

Test(json, limits_are_exact_and_ignore_what_strings_hold) {
    const char *text = "{\"a\":[1,\"[[,:\\\",\"],\"b\":{\"c\":2}}";
    cr_assert(is_within(text, (rk_json_limits){.depth = 2, .values = 6, .members = 2}));
    cr_assert_not(is_within(text, (rk_json_limits){.depth = 1, .values = 6, .members = 2}));
    cr_assert_not(is_within(text, (rk_json_limits){.depth = 2, .values = 5, .members = 2}));
    cr_assert_not(is_within(text, (rk_json_limits){.depth = 2, .values = 6, .members = 1}));
}

Test(json, equality_ignores_the_order_of_members_only) {
    cJSON *all = cJSON_Parse("[{\"a\":[1,2],\"b\":true}, {\"b\":true,\"a\":[1,2]},"
                             "{\"a\":[2,1],\"b\":true}, {\"a\":[1,2],\"b\":false}, {\"a\":[1,2]},"
                             "{\"a\":[1,2],\"c\":true}, [[1,2],true]]");
    for (int i = 0; i <= cJSON_GetArraySize(all); i++) {
        cr_assert_eq(rk_json_equal(all->child, cJSON_GetArrayItem(all, i)), i < 2, "%d", i);
        cr_assert_eq(rk_json_equal(cJSON_GetArrayItem(all, i), all->child), i < 2, "%d", i);
    }
    cJSON_Delete(all);
}
