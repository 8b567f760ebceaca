#include "nccl/vote_round.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/text.h"

static uint32_t distance_to(const rk_voters *voters, uint32_t peer) {
    return voters->group ? peer + 1 : 1U << peer;
}

static uint32_t peers_in_a_step(const rk_vote_round *round) {
    return round->voters.group ? round->peers : 1;
}

static uint32_t member_before(const rk_voters *voters, uint32_t peer) {
    return (voters->own + voters->size - distance_to(voters, peer)) % voters->size;
}

rk_vote_round rk_vote_round_create(rk_message_transport *transport, const rk_journal *journal,
                                   rk_voters voters) {
    rk_vote_round round = {.transport = transport, .journal = journal, .voters = voters};
    round.voters.ranks = rk_allocate(voters.size, sizeof *voters.ranks);
    memcpy(round.voters.ranks, voters.ranks, voters.size * sizeof *voters.ranks);
    while (distance_to(&voters, round.peers) < voters.size) {
        round.peers++;
    }
    round.fetches = rk_allocate(round.peers, sizeof *round.fetches);
    return round;
}

void rk_vote_round_destroy(rk_vote_round *round) {
    rk_vote_round_close(round);
    free(round->voters.ranks);
    free(round->fetches);
}

void rk_vote_round_close(rk_vote_round *round) {
    for (uint32_t peer = 0; round->is_open && peer < round->peers; peer++) {
        rk_transport_cancel(round->transport, &round->fetches[peer]);
    }
    round->is_open = round->has_cast = false;
}

void rk_vote_round_open(rk_vote_round *round, const rk_signature *signature, uint64_t position) {
    const rk_voters *voters = &round->voters;
    round->is_open = true;
    for (uint32_t peer = 0; peer < round->peers; peer++) {
        rk_stream_id stream = {voters->group, voters->ranks[member_before(voters, peer)],
                               voters->ranks[voters->own]};
        uint64_t number =
            round->subject + round->counted * round->peers + peer / peers_in_a_step(round);
        round->fetches[peer] = (rk_fetch){
            .message = {RK_VOTE_SEGMENT, stream, number}, .call = *signature, .position = position};
        rk_transport_fetch(round->transport, &round->fetches[peer]);
    }
}

void rk_vote_round_cast(rk_vote_round *round, const rk_nccl_vote *vote) {
    round->all = *vote;
    round->heard = round->told = 0;
    round->has_cast = true;
}

static const rk_fetch *first_open(const rk_vote_round *round, uint32_t from, uint32_t until) {
    for (const rk_fetch *fetch = round->fetches + from; fetch < round->fetches + until; fetch++) {
        if (fetch->state == RK_FETCH_OPEN) {
            return fetch;
        }
    }
    return NULL;
}

const rk_fetch *rk_vote_round_missing(const rk_vote_round *round, uint32_t *member) {
    const rk_fetch *fetch = round->has_cast ? first_open(round, 0, round->peers) : NULL;
    *member = fetch ? member_before(&round->voters, (uint32_t)(fetch - round->fetches)) : 0;
    return fetch;
}

static reknit_status add_vote(rk_vote_round *round, const rk_fetch *fetch, rk_error *error) {
    RK_TRY(rk_fetch_check(fetch, error));
    if (fetch->bytes.length != sizeof round->all) {
        return RK_FAIL(error, REKNIT_FAILED, "a member's vote is malformed");
    }
    const uint8_t *vote = rk_journal_bytes(round->journal, fetch->bytes);
    for (size_t i = 0; i < sizeof round->all; i++) {
        ((uint8_t *)&round->all)[i] |= vote[i];
    }
    return REKNIT_OK;
}

/* A step ends only once its peers have been given this member's vote, so none is kept for later. */
reknit_status rk_vote_round_drive(rk_vote_round *round, bool *moved, rk_error *error) {
    while (round->heard < round->peers) {
        uint32_t end = round->heard + peers_in_a_step(round);
        uint32_t given = 0;
        RK_TRY(rk_transport_give_vote(round->transport, &round->fetches[round->heard], &round->all,
                                      sizeof round->all, &given, error));
        round->told += given;
        *moved |= given > 0;
        if (round->told < end || first_open(round, round->heard, end)) {
            return REKNIT_OK;
        }
        for (; round->heard < end; round->heard++) {
            RK_TRY(add_vote(round, &round->fetches[round->heard], error));
        }
    }
    rk_vote_round_close(round);
    round->counted++;
    *moved = true;
    return REKNIT_OK;
}

rk_slot_set_text rk_voters_describe(const rk_voters *voters) {
    rk_slot_set_text ranks = {"world"};
    for (uint32_t member = 0; voters->group && member < voters->size; member++) {
        ranks.text[0] = member ? ranks.text[0] : '\0';
        rk_text_append(ranks.text, sizeof ranks.text, "%s%" PRIu32, member ? "," : "",
                       voters->ranks[member]);
    }
    return ranks;
}
