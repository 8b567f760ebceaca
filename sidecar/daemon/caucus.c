#include "daemon/caucus.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/text.h"

void rk_caucus_open(rk_caucus *caucus) {
    uint32_t *members = rk_allocate(caucus->size, sizeof *members);
    caucus->members = memcpy(members, caucus->members, caucus->size * sizeof *members);
    caucus->orders = rk_allocate(caucus->size, sizeof *caucus->orders);
}

void rk_caucus_close(rk_caucus *caucus) {
    rk_caucus_cancel(caucus);
    free(caucus->members);
    free(caucus->orders);
}

void rk_caucus_cancel(rk_caucus *caucus) {
    if (caucus->ballot.letter.span.length == 0) {
        return;
    }
    for (uint32_t member = 0; member < caucus->size; member++) {
        rk_post_cancel(caucus->post, &caucus->orders[member]);
    }
    rk_post_take_down(caucus->post, &caucus->ballot);
    rk_arena_give(&caucus->journal->arena, &caucus->ballot.letter.span);
}

reknit_status rk_caucus_cast(rk_caucus *caucus, const rk_signature *signature, const void *ballot,
                             size_t size, rk_error *error) {
    rk_letter letter = {.number = caucus->subject + caucus->round, .signature = *signature};
    uint32_t rank = caucus->members[caucus->own];
    RK_TRY(rk_journal_take(caucus->journal, size, &letter.span, error));
    memcpy(rk_journal_bytes(caucus->journal, letter.span), ballot, size);
    for (uint32_t member = 0; member < caucus->size; member++) {
        rk_line_id line = {caucus->group, caucus->members[member], rank};
        caucus->orders[member] =
            (rk_order){.message = {RK_POSTER_STRETCH, line, letter.number}, .call = *signature};
        rk_post_order(caucus->post, &caucus->orders[member]);
    }
    caucus->ballot = (rk_poster){.channel = caucus->group, .from = rank, .letter = letter};
    rk_post_show(caucus->post, &caucus->ballot);
    return REKNIT_OK;
}

uint32_t rk_caucus_missing(const rk_caucus *caucus) {
    uint32_t member = caucus->own;
    do {
        member = (member + caucus->size - 1) % caucus->size;
    } while (member != caucus->own && caucus->orders[member].state != RK_ORDER_OPEN);
    return member;
}

reknit_status rk_caucus_count(rk_caucus *caucus, void *all, bool *counted, rk_error *error) {
    *counted = rk_caucus_missing(caucus) == caucus->own;
    if (!*counted) {
        return REKNIT_OK;
    }
    for (uint32_t member = 0; member < caucus->size; member++) {
        const rk_order *order = &caucus->orders[member];
        RK_TRY(rk_order_check(order, error));
        if (order->bytes.length != caucus->ballot.letter.span.length) {
            return RK_FAIL(error, REKNIT_FAILED, "a member's vote is malformed");
        }
        const uint8_t *ballot = rk_journal_bytes(caucus->journal, order->bytes);
        for (size_t i = 0; i < order->bytes.length; i++) {
            ((uint8_t *)all)[i] |= ballot[i];
        }
    }
    rk_caucus_cancel(caucus);
    caucus->round++;
    return REKNIT_OK;
}

rk_slot_set_text rk_caucus_describe(const rk_caucus *caucus) {
    rk_slot_set_text ranks = {"world"};
    for (uint32_t member = 0; caucus->group && member < caucus->size; member++) {
        ranks.text[0] = member ? ranks.text[0] : '\0';
        rk_text_append(ranks.text, sizeof ranks.text, "%s%" PRIu32, member ? "," : "",
                       caucus->members[member]);
    }
    return ranks;
}
