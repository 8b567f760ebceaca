#include "nccl/group_vote.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/text.h"

void rk_group_vote_open(rk_group_vote *group_vote) {
    uint32_t *members = rk_allocate(group_vote->size, sizeof *members);
    group_vote->members = memcpy(members, group_vote->members, group_vote->size * sizeof *members);
    group_vote->fetches = rk_allocate(group_vote->size, sizeof *group_vote->fetches);
}

void rk_group_vote_close(rk_group_vote *group_vote) {
    rk_group_vote_cancel(group_vote);
    free(group_vote->members);
    free(group_vote->fetches);
}

void rk_group_vote_cancel(rk_group_vote *group_vote) {
    if (group_vote->vote.message.span.length == 0) {
        return;
    }
    for (uint32_t member = 0; member < group_vote->size; member++) {
        rk_transport_cancel(group_vote->transport, &group_vote->fetches[member]);
    }
    rk_transport_unpublish(group_vote->transport, &group_vote->vote);
    rk_arena_unref(&group_vote->journal->arena, &group_vote->vote.message.span);
}

reknit_status rk_group_vote_cast(rk_group_vote *group_vote, const rk_signature *signature,
                                 const void *vote, size_t size, rk_error *error) {
    rk_message message = {.number = group_vote->subject + group_vote->round,
                          .signature = *signature};
    uint32_t rank = group_vote->members[group_vote->own];
    RK_TRY(rk_journal_alloc(group_vote->journal, size, &message.span, error));
    memcpy(rk_journal_bytes(group_vote->journal, message.span), vote, size);
    for (uint32_t member = 0; member < group_vote->size; member++) {
        rk_stream_id stream = {group_vote->group, group_vote->members[member], rank};
        group_vote->fetches[member] = (rk_fetch){
            .message = {RK_EPHEMERAL_SEGMENT, stream, message.number}, .call = *signature};
        rk_transport_fetch(group_vote->transport, &group_vote->fetches[member]);
    }
    group_vote->vote =
        (rk_ephemeral_message){.channel = group_vote->group, .from = rank, .message = message};
    rk_transport_publish(group_vote->transport, &group_vote->vote);
    return REKNIT_OK;
}

uint32_t rk_group_vote_missing(const rk_group_vote *group_vote) {
    uint32_t member = group_vote->own;
    do {
        member = (member + group_vote->size - 1) % group_vote->size;
    } while (member != group_vote->own && group_vote->fetches[member].state != RK_FETCH_OPEN);
    return member;
}

reknit_status rk_group_vote_count(rk_group_vote *group_vote, void *all, bool *counted,
                                  rk_error *error) {
    *counted = rk_group_vote_missing(group_vote) == group_vote->own;
    if (!*counted) {
        return REKNIT_OK;
    }
    for (uint32_t member = 0; member < group_vote->size; member++) {
        const rk_fetch *fetch = &group_vote->fetches[member];
        RK_TRY(rk_fetch_check(fetch, error));
        if (fetch->bytes.length != group_vote->vote.message.span.length) {
            return RK_FAIL(error, REKNIT_FAILED, "a member's vote is malformed");
        }
        const uint8_t *vote = rk_journal_bytes(group_vote->journal, fetch->bytes);
        for (size_t i = 0; i < fetch->bytes.length; i++) {
            ((uint8_t *)all)[i] |= vote[i];
        }
    }
    rk_group_vote_cancel(group_vote);
    group_vote->round++;
    return REKNIT_OK;
}

rk_slot_set_text rk_group_vote_describe(const rk_group_vote *group_vote) {
    rk_slot_set_text ranks = {"world"};
    for (uint32_t member = 0; group_vote->group && member < group_vote->size; member++) {
        ranks.text[0] = member ? ranks.text[0] : '\0';
        rk_text_append(ranks.text, sizeof ranks.text, "%s%" PRIu32, member ? "," : "",
                       group_vote->members[member]);
    }
    return ranks;
}
