#include <inttypes.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/copy.h"
#include "daemon/exchange_rounds.h"

enum {
    STUCK_MS = 250
};

static bool read_members(rk_party *party, rk_exchange_desk *desk, const rk_life *life) {
    const rk_request *request = party->request;
    rk_routing *routing = &party->routing;
    uint32_t ranks = rk_journal_ranks(desk->journal);
    if (!routing->in_group) {
        routing->size = ranks;
        routing->own = life->rank;
        for (uint32_t rank = 0; rank < ranks; rank++) {
            desk->members[rank] = rank;
        }
        return true;
    }
    if (request->members.length > ranks * sizeof(uint32_t)) {
        return false;
    }
    routing->own = routing->size = (uint32_t)(request->members.length / sizeof(uint32_t));
    memcpy(desk->members, life->input + request->members.offset, request->members.length);
    for (uint32_t member = 0; member < routing->size; member++) {
        if (desk->members[member] >= ranks) {
            return false;
        }
        routing->own = desk->members[member] == life->rank ? member : routing->own;
    }
    return routing->own < routing->size;
}

static bool read_lengths(rk_party *party, rk_exchange_desk *desk, const rk_life *life) {
    const rk_request *request = party->request;
    unsigned kind = request->signature.kind;
    if (kind != RK_CALL_REDUCE_SCATTER && kind != RK_CALL_ALLTOALLV) {
        return true;
    }
    if (request->lengths.length != party->routing.size * sizeof(uint64_t)) {
        return false;
    }
    memcpy(desk->lengths, life->input + request->lengths.offset, request->lengths.length);
    return true;
}

reknit_status rk_party_read(rk_party *party, rk_exchange_desk *desk, const rk_life *life,
                            const rk_request *request, rk_error *error) {
    rk_journal *journal = desk->journal;
    uint64_t stretch = rk_life_cursor(life, journal)->loaded ? rk_journal_stretch(journal) : 0;
    *party = (rk_party){.request = request,
                        .routing = {.signature = request->signature,
                                    .in_group = request->group != 0,
                                    .input_length = request->input.length,
                                    .lengths = desk->lengths},
                        .members = desk->members,
                        .stretch = stretch,
                        .letters = rk_journal_letters(journal, stretch)};
    if (!read_members(party, desk, life) || !read_lengths(party, desk, life) ||
        request->signature.root >= party->routing.size || !rk_routes_input_fits(&party->routing)) {
        return RK_FAIL(error, REKNIT_INVALID, "the members or blocks of %s make no sense",
                       rk_signature_describe(&request->signature).text);
    }
    return REKNIT_OK;
}

/* A group's collectives share a channel whatever their names, so that the members find it out if
 * those differ. The world's have passed a barrier, and in set-up may come in another order. */
rk_line_id rk_party_line(const rk_party *party, uint32_t round, uint32_t from, uint32_t to) {
    const rk_request *request = party->request;
    bool paired = rk_call_is_paired(request->signature.kind);
    uint64_t words[] = {request->group, paired ? 0 : 1 + round,
                        paired || !request->group ? request->signature.key : 0};
    uint64_t channel = XXH3_64bits(words, sizeof words) | 1; /* never a stream's */
    return (rk_line_id){channel, party->members[from], party->members[to]};
}

bool rk_party_shares_result(const rk_party *party) {
    return !rk_call_is_addressed(party->request->signature.kind);
}

void rk_tally_add(rk_tally *tally, const rk_line_id *line, uint64_t number, uint64_t content) {
    uint64_t words[] = {line->channel, line->from, line->to, number, content};
    tally->count++;
    tally->hash += content ? XXH3_64bits(words, sizeof words) : 0;
}

/* Bytes of the source, and their copy in the journal once a letter has needed it. */
typedef struct {
    const uint8_t *bytes;
    uint64_t length;
    uint32_t receivers;
    bool copied;
    rk_span copy;
    uint64_t hash;
} parcel;

reknit_status rk_party_check_repeat(const rk_party *party, const rk_signature *sent,
                                    bool same_content, rk_error *error) {
    const rk_signature *signature = &party->request->signature;
    if (same_content && rk_signature_equal(signature, sent)) {
        return REKNIT_OK;
    }
    return RK_FAIL(error, party->stretch != 0 ? REKNIT_RESTART : REKNIT_MISMATCH,
                   "rank %" PRIu32 " does not repeat itself after a restart: what it sends in %s "
                   "differs from what it sent in %s",
                   party->members[party->routing.own], rk_signature_describe(signature).text,
                   rk_signature_describe(sent).text);
}

/* A predecessor sent it, and what it sent stands. In set-up it may differ on purpose, in its rows
 * too, as a host's name does. */
static bool is_as_sent(const rk_party *party, const rk_exchange_desk *desk, const rk_letter *letter,
                       const parcel *content) {
    if (party->stretch == 0 || letter->is_receipt) {
        return true;
    }
    return letter->span.length == content->length &&
           (!desk->verify || content->length == 0 ||
            memcmp(rk_journal_bytes(desk->journal, letter->span), content->bytes,
                   content->length) == 0);
}

static reknit_status send_one(const rk_party *party, rk_exchange_desk *desk, const rk_life *life,
                              rk_line_id id, parcel *content, rk_error *error) {
    rk_journal *journal = desk->journal;
    rk_line *line = rk_letters_line(party->letters, id);
    uint64_t number = (*rk_bookmark_of(&line->sending, life->serial))++;
    if (number < line->end) {
        const rk_letter *letter = rk_line_find(line, number);
        return letter ? rk_party_check_repeat(party, &letter->signature,
                                              is_as_sent(party, desk, letter, content), error)
                      : REKNIT_OK;
    }
    if (!content->copied) {
        RK_TRY(rk_journal_take(journal, content->length, &content->copy, error));
        rk_copy(rk_journal_bytes(journal, content->copy), content->bytes, content->length);
        content->copied = true;
        content->hash =
            rk_party_shares_result(party) ? XXH3_64bits(content->bytes, content->length) : 0;
    }
    rk_arena_share(&journal->arena, content->copy);
    rk_letters_add(party->letters, line,
                   (rk_letter){.signature = party->request->signature,
                               .span = content->copy,
                               .cost = content->length / content->receivers});
    rk_tally_add(&party->letters->sent, &id, number, content->hash);
    /* What others had from a lost pod they will not fetch again, and it must not fill the journal.
     * Any trainer is behind for a moment, between its call's end and its answer. */
    if (life->catching_up && rk_ledger_replaying(journal->ledger, life->local)) {
        rk_letters_mark_fetched(party->letters, line, number);
    }
    return REKNIT_OK;
}

reknit_status rk_party_send(const rk_party *party, rk_exchange_desk *desk, const rk_life *life,
                            uint32_t round, const uint8_t *source, uint64_t length,
                            rk_error *error) {
    const rk_routing *routing = &party->routing;
    if (routing->signature.kind == RK_CALL_RECV) {
        return REKNIT_OK; /* not even to itself */
    }
    parcel whole = {.bytes = source, .length = length};
    for (uint32_t to = 0; to < routing->size; to++) {
        whole.receivers += rk_routes_between(routing, round, routing->own, to) == RK_SENDS_WHOLE;
    }
    reknit_status status = REKNIT_OK;
    const uint8_t *next_block = source;
    for (uint32_t to = 0; to < routing->size && status == REKNIT_OK; to++) {
        rk_sending sending = rk_routes_between(routing, round, routing->own, to);
        if (sending == RK_SENDS_NOTHING) {
            continue;
        }
        parcel block = {.bytes = next_block, .receivers = 1};
        block.length = sending == RK_SENDS_BLOCK ? rk_routes_block_length(routing, to) : 0;
        next_block += block.length;
        status = send_one(party, desk, life, rk_party_line(party, round, routing->own, to),
                          sending == RK_SENDS_WHOLE ? &whole : &block, error);
        rk_arena_give(&desk->journal->arena, &block.copy);
    }
    rk_arena_give(&desk->journal->arena, &whole.copy);
    rk_post_review(desk->post);
    return status;
}

static uint64_t longest_lead(const rk_exchange_desk *desk) {
    return desk->journal->arena.budget / 4;
}

bool rk_exchange_has_outrun(const rk_exchange_desk *desk) {
    return desk->lost_patience && desk->journal->letters.unfetched_bytes > longest_lead(desk);
}

/* Unfetched letters cannot be evicted, so a sender that is far ahead waits for its receivers. Only
 * while they make progress: they may as well be waiting to send. */
bool rk_exchange_must_hold_back(rk_exchange_desk *desk, uint64_t stretch, uint32_t rank,
                                uint64_t length) {
    const rk_letters *letters = rk_journal_letters(desk->journal, stretch);
    uint64_t unfetched = letters->unfetched_bytes;
    if (unfetched == 0 || stretch == 0 || unfetched + length <= longest_lead(desk)) {
        desk->lost_patience = false;
        desk->unfetched_was = UINT64_MAX;
        return false;
    }
    if (!rk_letters_await_fetching(letters, rank)) {
        return false; /* it is not ahead, and may be the receiver that its neighbours wait for */
    }
    if (unfetched < desk->unfetched_was) {
        desk->unfetched_at = rk_now_ms();
    }
    desk->unfetched_was = unfetched;
    desk->lost_patience = rk_now_ms() >= desk->unfetched_at + desk->patience_ms;
    return !desk->lost_patience;
}

void rk_exchange_undefer(rk_exchange *exchange, uint64_t call) {
    exchange->deferred_count -= rk_exchange_defers(exchange, call);
    exchange->deferred[call % RK_QUEUE_SLOTS] = 0;
}

/* A group's collectives share their lines, so none can be sent before an earlier one. */
static bool follows_deferred(const rk_exchange *exchange, const rk_life *life, uint64_t call,
                             const rk_request *request) {
    bool follows = false;
    for (uint64_t earlier = life->completed; exchange->deferred_count && earlier < call;
         earlier++) {
        follows |= exchange->deferred[earlier % RK_QUEUE_SLOTS] == request->group;
    }
    return follows && !rk_call_is_paired(request->signature.kind);
}

/* NCCL runs only a rank's next call. If that one waits long, it may be for a rank that needs a
 * later one first, so those go as messages after all. A replay is more patient: NCCL may have run
 * them, and then that costs a rollback. */
static reknit_status send_deferred(rk_exchange *exchange, rk_life *life, bool *moved,
                                   rk_error *error) {
    rk_exchange_desk *desk = exchange->desk;
    int64_t now = rk_now_ms();
    if (exchange->head != life->completed || exchange->head_at == 0) {
        exchange->head = life->completed;
        exchange->head_at = now;
    }
    if (now - exchange->head_at < (exchange->has_run_live ? STUCK_MS : desk->patience_ms)) {
        return REKNIT_OK;
    }
    exchange->head_at = now;
    for (uint64_t call = life->completed + 1; call < exchange->sent_calls; call++) {
        rk_request request;
        rk_party party;
        RK_TRY(rk_life_read(life, call, desk->journal, &request, error));
        if (!rk_exchange_defers(exchange, call) ||
            rk_crew_steered(life, call, &request.signature) == RK_STEERED ||
            follows_deferred(exchange, life, call, &request)) {
            continue;
        }
        RK_TRY(rk_party_read(&party, desk, life, &request, error));
        RK_TRY(rk_party_send(&party, desk, life, 0, life->input + request.input.offset,
                             request.input.length, error));
        rk_exchange_undefer(exchange, call);
        *moved = true;
    }
    return REKNIT_OK;
}

reknit_status rk_exchange_send_ahead(rk_exchange *exchange, rk_life *life, bool *moved,
                                     rk_error *error) {
    rk_exchange_desk *desk = exchange->desk;
    exchange->has_run_live |= life->ran_live;
    exchange->sent_calls = RK_MAX(exchange->sent_calls, life->completed);
    for (; rk_life_has_published(life, exchange->sent_calls); exchange->sent_calls++) {
        rk_request request;
        RK_TRY(rk_life_read(life, exchange->sent_calls, desk->journal, &request, error));
        if (rk_call_is_boundary(request.signature.kind)) {
            break;
        }
        if (rk_request_is_worlds(&request)) {
            continue;
        }
        if (rk_crew_steered(life, exchange->sent_calls, &request.signature) ||
            follows_deferred(exchange, life, exchange->sent_calls, &request)) {
            exchange->deferred[exchange->sent_calls % RK_QUEUE_SLOTS] = request.group;
            exchange->deferred_count++;
            *moved = true;
            continue;
        }
        rk_party party;
        RK_TRY(rk_party_read(&party, desk, life, &request, error));
        if (request.input.length > 0 &&
            rk_exchange_must_hold_back(desk, party.stretch, life->rank, request.input.length)) {
            break;
        }
        RK_TRY(rk_party_send(&party, desk, life, 0, life->input + request.input.offset,
                             request.input.length, error));
        *moved = true;
    }
    return rk_exchange_keeps_back(exchange, life) ? send_deferred(exchange, life, moved, error)
                                                  : REKNIT_OK;
}
