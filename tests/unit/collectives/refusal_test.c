/* Rank 0 of two, given what no sound peer or caller would give it. */
#include <criterion/criterion.h>
#include <string.h>

#include "team.h"

static team one;
static rk_collective *collective;
static rk_error error;

static void set_up(void) {
    one = team_create(1);
    collective = one.members[0].collective;
}

static void tear_down(void) {
    team_destroy(&one);
}

TestSuite(refusal, .init = set_up, .fini = tear_down);

static reknit_status start(rk_call_kind kind, uint64_t count, size_t input_length, uint32_t root) {
    static const uint32_t input[1 << 18];
    rk_collective_call call = {
        .signature = {.kind = (uint8_t)kind, .type = REKNIT_INT32, .count = count, .root = root},
        .size = 2,
        .input = (const uint8_t *)input,
        .input_length = input_length,
        .allocate = member_allocate,
        .context = one.members,
    };
    return rk_collective_start(collective, &call, &error);
}

/* A dissemination's piece of `length` bytes, whose record says that the block has `claimed`. */
static reknit_status receive(size_t length, uint64_t claimed) {
    uint8_t *place = NULL;
    RK_TRY(rk_collective_place(collective, length, &place, &error));
    memset(place, 0, length);
    memcpy(place, &claimed, sizeof claimed);
    return rk_collective_received(collective, 0, &error);
}

Test(refusal, an_input_that_does_not_fit_the_signature) {
    cr_assert_eq(start(RK_CALL_ALLREDUCE, 3, 8, 0), REKNIT_INVALID);
    cr_assert_str_eq(error.text,
                     "rank 0 cannot have an input of 8 bytes in allreduce(int32[3], op=sum)");
    cr_assert_eq(start(RK_CALL_BROADCAST, 3, 12, 1), REKNIT_INVALID);
    cr_assert_eq(start(RK_CALL_ALLGATHERV, 3, 16, 0), REKNIT_INVALID);
    cr_assert_eq(start(RK_CALL_ALLGATHERV, 0, 4, 0), REKNIT_INVALID);
    cr_assert_not(rk_collective_done(collective));
}

Test(refusal, a_ring_piece_of_the_wrong_length) {
    cr_assert_eq(start(RK_CALL_ALLREDUCE, 1 << 18, 1 << 20, 0), REKNIT_OK);
    cr_assert_eq(receive(16, 0), REKNIT_INVALID);
    cr_assert_str_eq(error.text, "rank 1 sent 16 bytes where 262144 were due");
    cr_assert_eq(start(RK_CALL_BROADCAST, 1 << 18, 1 << 20, 0), REKNIT_OK);
    cr_assert_eq(receive(16, 0), REKNIT_INVALID);
}

Test(refusal, records_that_cannot_be_right) {
    static const struct {
        size_t length;
        uint64_t claimed;
        rk_call_kind kind;
        reknit_status status;
    } cases[] = {
        {24, 12, RK_CALL_ALLREDUCE, REKNIT_OK},
        {24, 16, RK_CALL_ALLREDUCE, REKNIT_INVALID},
        {32, 24, RK_CALL_ALLGATHERV, REKNIT_OK},
        {0, 0, RK_CALL_ALLGATHERV, REKNIT_INVALID},
        {20, 12, RK_CALL_ALLGATHERV, REKNIT_INVALID},
        {24, 24, RK_CALL_ALLGATHERV, REKNIT_INVALID},
        {40, 24, RK_CALL_ALLGATHERV, REKNIT_INVALID},
        {24, 16, RK_CALL_ALLGATHERV, REKNIT_INVALID},
        {SIZE_MAX - 7, 12, RK_CALL_ALLGATHERV, REKNIT_INVALID},
        {8, UINT64_MAX - 3, RK_CALL_ALLGATHERV, REKNIT_INVALID},
        {8, UINT64_C(12) << 40, RK_CALL_ALLGATHERV, REKNIT_NO_MEMORY},
    };
    for (size_t i = 0; i < RK_COUNT(cases); i++) {
        cr_assert_eq(start(cases[i].kind, 3, 12, 0), REKNIT_OK);
        rk_piece piece;
        cr_assert(rk_collective_next_send(collective, &piece));
        rk_collective_sent(collective);
        cr_assert_eq(receive(cases[i].length, cases[i].claimed), cases[i].status, "case %zu", i);
        cr_assert_eq(rk_collective_done(collective), cases[i].status == REKNIT_OK, "case %zu", i);
    }
}

Test(refusal, a_result_that_does_not_fit) {
    cr_assert_eq(start(RK_CALL_BROADCAST, UINT64_C(1) << 40, 0, 1), REKNIT_NO_MEMORY);
    cr_assert_str_eq(error.text, "no room for 4398046511104 bytes");
    rk_piece piece;
    uint32_t peer = 0;
    cr_assert_not(rk_collective_next_send(collective, &piece));
    cr_assert_not(rk_collective_next_receive(collective, &peer));
    cr_assert_not(rk_collective_done(collective));
}
