/* A vote of the world's, with a mesh that only records what it is given to send. */
#include <criterion/criterion.h>

#include "world/world_call.h"

static rk_payload sent;

bool rk_mesh_send_zero_copy(rk_mesh *mesh, uint32_t to, const rk_frame *frame, rk_payload payload) {
    (void)mesh, (void)to, (void)frame;
    sent = payload;
    return false;
}

bool rk_mesh_send(rk_mesh *mesh, uint32_t to, const rk_frame *frame, const void *payload) {
    return rk_mesh_send_zero_copy(mesh, to, frame, (rk_payload){.bytes = payload, .file = -1});
}

const rk_frame *rk_mesh_peek(rk_mesh *mesh, uint32_t from) {
    (void)mesh, (void)from;
    return NULL;
}

/* NOLINTNEXTLINE(readability-non-const-parameter) */
bool rk_mesh_receive(rk_mesh *mesh, uint32_t from, void *payload) {
    (void)mesh, (void)from, (void)payload;
    return false;
}

Test(vote, is_never_sent_from_the_input_file_of_an_earlier_call) {
    static rk_recovery recovery;
    static rk_journal journal;
    static rk_roster roster;
    static rk_world_call call;
    static const uint8_t input[8];
    static const uint8_t vote[1 << 20];
    rk_error error;
    rk_recovery_init(&recovery, 1);
    rk_roster_resize(&roster, 2);
    recovery.workers = 2;
    recovery.slot = recovery.seat = 0;
    recovery.mode = RK_LIVE;
    recovery.contributors = rk_slot_set_first(2);
    cr_assert_eq(rk_journal_open(&journal, &recovery, 64 << 20, &error), REKNIT_OK);
    rk_world_call_init(&call, &journal, &recovery, NULL, &roster);
    rk_world_call_enter_epoch(&call);

    rk_request request = {
        .signature = {.kind = RK_CALL_ALLREDUCE, .type = REKNIT_UINT8, .count = sizeof input},
        .input.length = sizeof input};
    rk_local_input earlier = {.request = &request, .input = input, .input_file = 1000};
    cr_assert_eq(rk_world_call_start(&call, &earlier, 0, (rk_message_count){0}, &error), REKNIT_OK);
    rk_world_call_abandon(&call);
    rk_world_call_unpin(&call);

    bool counted;
    bool moved;
    cr_assert_eq(rk_world_call_start_vote(&call, &request.signature, 0, vote, sizeof vote, &error),
                 REKNIT_OK);
    cr_assert_eq(rk_world_call_drive_vote(&call, NULL, &counted, &moved, &error), REKNIT_OK);
    cr_assert_not_null(sent.bytes);
    cr_assert_neq(sent.file, earlier.input_file);
}
