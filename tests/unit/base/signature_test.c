#include "base/signature.h"

#include <criterion/criterion.h>
#include <string.h>

static void assert_refused(rk_signature signature, const char *reason) {
    rk_error error;
    cr_assert_eq(rk_signature_check(&signature, 4, &error), REKNIT_INVALID);
    cr_assert_not_null(strstr(error.text, reason), "%s", error.text);
}

static void assert_described(rk_signature signature, const char *due) {
    rk_signature_text described = rk_signature_describe(&signature);
    cr_assert_str_eq(described.text, due);
}

Test(signature, refuses_what_cannot_run) {
    assert_refused((rk_signature){.kind = RK_CALL_KINDS}, "unknown");
    assert_refused((rk_signature){.type = REKNIT_FLOAT64 + 1}, "unknown");
    assert_refused((rk_signature){.op = REKNIT_XOR + 1}, "unknown");
    assert_refused((rk_signature){.kind = RK_CALL_BROADCAST, .root = 4},
                   "root 4 is not a rank from 0 to 3");
    assert_refused((rk_signature){.type = REKNIT_INT64, .count = UINT64_C(1) << 61}, "more than");
    assert_refused((rk_signature){.type = REKNIT_FLOAT16, .op = REKNIT_AND},
                   "and is not defined for float16");
    assert_refused((rk_signature){.type = REKNIT_BOOL, .op = REKNIT_AVG},
                   "avg is not defined for bool");
}

Test(signature, allows_every_other_type_and_operator_and_any_step) {
    rk_error error;
    int allowed = 0;
    for (unsigned pair = 0; pair <= UINT16_MAX; pair++) {
        rk_signature signature = {.type = (uint8_t)(pair >> 8), .op = (uint8_t)pair};
        allowed += rk_signature_check(&signature, 1, &error) == REKNIT_OK;
    }
    cr_assert_eq(allowed, 7 + 8 * 8 + 4 * 5); /* bool, integers, floats */
    rk_signature checkpoint = {.kind = RK_CALL_CHECKPOINT, .count = UINT64_MAX};
    cr_assert_eq(rk_signature_check(&checkpoint, 1, &error), REKNIT_OK);
}

Test(signature, every_field_tells_calls_apart) {
    const rk_signature calls[] = {{0},         {.kind = 1},  {.type = 1}, {.op = 1},
                                  {.root = 1}, {.count = 1}, {.key = 1}};
    for (size_t i = 0; i < RK_COUNT(calls); i++) {
        cr_assert_eq(rk_signature_equal(&calls[0], &calls[i]), i == 0);
    }
}

Test(signature, long_names_that_differ_have_different_labels) {
    rk_signature a = {0};
    rk_signature b = {0};
    rk_signature_set_name(&a, NULL);
    rk_signature_set_name(&b, "");
    cr_assert(a.key == 0 && b.key != 0);
    rk_signature_set_name(&a, "a name that is much longer than any label could be: 1");
    rk_signature_set_name(&b, "a name that is much longer than any label could be: 2");
    cr_assert_str_neq(a.key_label, b.key_label);
    cr_assert_not(rk_signature_equal(&a, &b));
}

Test(signature, descriptions) {
    rk_signature named = {.type = REKNIT_FLOAT32, .count = 650};
    rk_signature_set_name(&named, "scale");
    assert_described(named, "allreduce(float32[650], op=sum, name=\"scale\")");
    assert_described((rk_signature){.kind = RK_CALL_BROADCAST, .root = 2, .count = 1},
                     "broadcast(bool[1], root=2)");
    assert_described((rk_signature){.kind = RK_CALL_ALLGATHERV, .count = 3},
                     "allgather(bool[*, 3])");
    assert_described((rk_signature){.kind = RK_CALL_CHECKPOINT, .count = 9}, "checkpoint(step=9)");
    assert_described((rk_signature){.kind = 200}, "an unknown call");
}

Test(signature, an_unterminated_label_is_described_safely) {
    rk_signature signature = {.kind = RK_CALL_BARRIER, .key = 1};
    memset(signature.key_label, 'x', sizeof signature.key_label);
    signature.key_label[0] = '\xff';
    assert_described(signature, "barrier(name=\"?xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx\")");
}

Test(signature, survives_the_wire) {
    rk_signature sent = {.kind = 1, .type = 2, .op = 3, .root = 4, .count = UINT64_C(5) << 32};
    rk_signature_set_name(&sent, "weights");
    rk_buffer buffer = {0};
    rk_put_signature(&buffer, &sent);
    cr_assert_eq(buffer.length, RK_SIGNATURE_WIRE_SIZE);
    rk_signature received;
    rk_reader reader = rk_reader_of(buffer.data, buffer.length);
    rk_get_signature(&reader, &received);
    cr_assert(rk_reader_done(&reader) && rk_signature_equal(&sent, &received));
    cr_assert_str_eq(received.key_label, "weights");
    rk_buffer_free(&buffer);
}
