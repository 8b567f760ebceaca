/* A call of a group, or a reduce-scatter, whose input is still on the device.
 *
 * A pilot runs it by NCCL. Each member then logs the whole result, and an empty receipt in the
 * place of each letter of the first round. So the member before this one, round the ring, tells
 * what has become of the call, and this one watches for that while it votes:
 *
 *   WATCHING --> the pilot lands --------------------------------> complete
 *       +------> a receipt: it was run already --> FETCHING -----> complete
 *       +------> a letter, or there is no NCCL --> STAGING ------> an ordinary exchange
 *
 * NCCL starts only with the vote of every member, and one that has logged a call never votes on it
 * again. So a call has one result for as long as any member holds it. A member that replays looks
 * at its own log first, and so does each in turn, which passes a result on round the ring. */
#include <xxhash.h>

#include "base/clock.h"
#include "daemon/exchange_rounds.h"
#include "daemon/pilot.h"

enum {
    RESULTS = 2 /* as a round: they have a line of their own, to the next member */
};

static rk_line_id line_to_next(const rk_party *party, uint32_t round, uint32_t from) {
    return rk_party_line(party, round, from, (from + 1) % party->routing.size);
}

/* The one that this life is to send or take next. All members count results alike. */
static rk_message_id next_message(const rk_party *party, const rk_life *life, uint32_t round,
                                  uint32_t from) {
    uint32_t own = party->routing.own;
    bool takes = from != own && round != RESULTS;
    rk_line *line = rk_letters_line(party->letters, line_to_next(party, round, takes ? from : own));
    return (rk_message_id){
        party->stretch, line_to_next(party, round, from),
        *rk_bookmark_of(takes ? &line->receiving : &line->sending, life->serial)};
}

/* The same on every member. In a group each call sends the next member one letter. The world's have
 * a position, but named ones may come in any order in set-up. */
static uint64_t name_call(const rk_party *party, const rk_life *life, const rk_journal *journal) {
    rk_message_id name = next_message(party, life, 0, party->routing.own);
    name.line.from = name.line.to = 0;
    if (!party->routing.in_group) {
        uint64_t in_set_up = party->routing.signature.key ? 0 : life->next_unkeyed;
        name.number = party->stretch ? rk_life_cursor(life, journal)->position : in_set_up;
    }
    return XXH3_64bits(&name, sizeof name);
}

static void ask_source(rk_exchange *exchange, const rk_party *party, const rk_life *life,
                       uint32_t round) {
    rk_detour *detour = &exchange->detour;
    rk_post_cancel(exchange->desk->post, &detour->order);
    detour->order = (rk_order){.message = next_message(party, life, round, detour->source),
                               .call = party->routing.signature,
                               .position = rk_life_cursor(life, exchange->desk->journal)->position};
    rk_post_order(exchange->desk->post, &detour->order);
    detour->awaited = detour->order;
    exchange->ordered_at = rk_now_ms();
}

static void watch(rk_exchange *exchange, const rk_party *party, const rk_life *life) {
    const rk_routing *routing = &party->routing;
    rk_message_id own = next_message(party, life, 0, routing->own);
    bool is_logged = own.number < rk_letters_line(party->letters, own.line)->end;
    rk_detour *detour = &exchange->detour;
    detour->phase = RK_DETOUR_WATCHING;
    detour->source = (routing->own + (is_logged ? 0 : routing->size - 1)) % routing->size;
    ask_source(exchange, party, life, 0);
}

void rk_detour_end(rk_exchange *exchange) {
    rk_post_cancel(exchange->desk->post, &exchange->detour.order);
    exchange->detour = (rk_detour){0};
}

/* Whoever held the result may be lost, and then all must vote again. An order for the result must
 * not be repeated: if the call is now staged, it would wait for good, and pass for a mismatch. */
void rk_exchange_pause(rk_exchange *exchange) {
    if (exchange->detour.phase != RK_DETOUR_STAGING) {
        rk_detour_end(exchange);
    }
}

/* Nobody need ever fetch it, so it may be evicted from the start. */
static void log_letter(const rk_party *party, rk_journal *journal, const rk_life *life,
                       rk_line_id id, rk_span span) {
    rk_line *line = rk_letters_line(party->letters, id);
    uint64_t number = (*rk_bookmark_of(&line->sending, life->serial))++;
    if (number >= line->end) {
        rk_arena_share(&journal->arena, span);
        rk_letters_add(party->letters, line,
                       (rk_letter){.signature = party->routing.signature,
                                   .span = span,
                                   .cost = span.length,
                                   .is_receipt = span.length == 0});
        rk_letters_mark_fetched(party->letters, line, number);
    }
}

static void log_result(const rk_party *party, rk_exchange_desk *desk, const rk_life *life,
                       rk_span whole) {
    const rk_routing *routing = &party->routing;
    log_letter(party, desk->journal, life, line_to_next(party, RESULTS, routing->own), whole);
    for (uint32_t other = 0; other < routing->size; other++) {
        if (rk_routes_between(routing, 0, routing->own, other) != RK_SENDS_NOTHING) {
            log_letter(party, desk->journal, life, rk_party_line(party, 0, routing->own, other),
                       (rk_span){0});
        }
        if (rk_routes_between(routing, 0, other, routing->own) != RK_SENDS_NOTHING) {
            rk_line *line =
                rk_letters_line(party->letters, rk_party_line(party, 0, other, routing->own));
            ++*rk_bookmark_of(&line->receiving, life->serial);
        }
    }
    rk_post_review(desk->post);
}

/* A reduce-scatter has run as an allreduce, or a lost member's block would exist nowhere. */
static rk_span own_part(const rk_routing *routing, rk_span whole) {
    if (routing->signature.kind != RK_CALL_REDUCE_SCATTER) {
        return whole;
    }
    rk_span part = {whole.offset, routing->lengths[routing->own]};
    for (uint32_t member = 0; member < routing->own; member++) {
        part.offset += routing->lengths[member];
    }
    return part;
}

/* Takes `whole` over. */
static reknit_status complete(rk_exchange *exchange, const rk_party *party, rk_life *life,
                              rk_span whole, rk_span *table, rk_error *error) {
    const rk_routing *routing = &party->routing;
    rk_detour_end(exchange);
    rk_life_lend(life, whole);
    if (whole.length == 0 ||
        whole.length != rk_steered_length(&routing->signature, routing->size)) {
        return RK_FAIL(error, REKNIT_FAILED, "the result of %s is malformed",
                       rk_signature_describe(&routing->signature).text);
    }
    log_result(party, exchange->desk, life, whole);
    return rk_exchange_lend_row(exchange->desk->journal, life, own_part(routing, whole), table,
                                error);
}

/* Nobody orders an understudy's ballots, but for its own pod. */
static bool has_a_vote(const rk_party *party, const rk_ledger *ledger) {
    bool heard = true;
    for (uint32_t i = 0; ledger->role != RK_ROLE_ACTIVE && i < party->routing.size; i++) {
        heard &= (int)(party->members[i] / ledger->processes) == ledger->slot;
    }
    return heard;
}

static rk_pilot *find_pilot(const rk_exchange *exchange, const rk_party *party,
                            const rk_life *life) {
    rk_exchange_desk *desk = exchange->desk;
    return rk_pilot_of_group(desk->pilot, life->local,
                             &(rk_caucus){.post = desk->post,
                                          .journal = desk->journal,
                                          .group = party->request->group,
                                          .members = desk->members,
                                          .size = party->routing.size,
                                          .own = party->routing.own,
                                          .subject = name_call(party, life, desk->journal)});
}

/* Until all have made the call, it waits for one that has not logged it, and then for nobody. The
 * world's ranks have made it once they are past its barrier. */
static void note_awaited(rk_detour *detour, const rk_party *party, const rk_pilot *pilot) {
    uint32_t missing = rk_caucus_missing(&pilot->caucus);
    bool waits = party->routing.in_group && pilot->phase == RK_PILOT_GATHERING &&
                 missing != party->routing.own;
    detour->awaited.state = waits ? RK_ORDER_OPEN : RK_ORDER_NONE;
    detour->awaited.message.line = line_to_next(party, 0, missing);
    detour->awaited.ticket = pilot->caucus.orders[missing].ticket;
}

static reknit_status follow_source(rk_exchange *exchange, const rk_party *party,
                                   const rk_life *life, rk_error *error) {
    rk_detour *detour = &exchange->detour;
    if (detour->source == party->routing.own && detour->order.state == RK_ORDER_FILLED) {
        RK_TRY(rk_party_check_repeat(party, &detour->order.signature, true, error));
    }
    RK_TRY(rk_order_check(&detour->order, error));
    detour->awaited.state = RK_ORDER_NONE;
    detour->phase = detour->order.is_receipt ? RK_DETOUR_FETCHING : RK_DETOUR_STAGING;
    if (detour->phase == RK_DETOUR_FETCHING) {
        ask_source(exchange, party, life, RESULTS);
    }
    return REKNIT_OK;
}

/* A replay may lack a berth for a call that NCCL ran in an earlier epoch, and to stage that would
 * cost a rollback. So it gives the member before it time to tell. Silence shows the call is new. */
static bool may_be_told(rk_exchange *exchange) {
    exchange->has_run_live |= rk_now_ms() - exchange->ordered_at >= exchange->desk->patience_ms;
    return !exchange->has_run_live;
}

/* Sets *whole if the pilot has landed. */
static reknit_status vote(rk_exchange *exchange, const rk_party *party, const rk_life *life,
                          rk_span *whole, rk_error *error) {
    rk_detour *detour = &exchange->detour;
    bool told = detour->order.state != RK_ORDER_OPEN;
    if (detour->source == party->routing.own ||
        !has_a_vote(party, exchange->desk->journal->ledger)) {
        return told ? follow_source(exchange, party, life, error) : REKNIT_OK;
    }
    rk_pilot *pilot = find_pilot(exchange, party, life);
    if (pilot && pilot->phase == RK_PILOT_LANDED) {
        *whole = rk_pilot_take_result(pilot);
        exchange->has_run_live = true;
        return REKNIT_OK;
    }
    /* That member has only counted the last vote sooner. */
    bool is_landing = pilot && pilot->phase == RK_PILOT_RUNNING && detour->order.is_receipt;
    if (told && !is_landing) {
        rk_pilot_give_up(pilot);
        return follow_source(exchange, party, life, error);
    }
    if (!pilot || pilot->staging) {
        detour->phase = !pilot && may_be_told(exchange) ? RK_DETOUR_WATCHING : RK_DETOUR_STAGING;
        detour->awaited.state = RK_ORDER_NONE;
        return REKNIT_OK;
    }
    rk_pilot_gather(pilot);
    note_awaited(detour, party, pilot);
    return REKNIT_OK;
}

reknit_status rk_detour_advance(rk_exchange *exchange, const rk_party *party, rk_life *life,
                                rk_span *table, bool *staged, rk_error *error) {
    rk_detour *detour = &exchange->detour;
    rk_span whole = {0};
    if (detour->phase == RK_DETOUR_NONE) {
        watch(exchange, party, life);
    }
    if (detour->phase == RK_DETOUR_WATCHING) {
        RK_TRY(vote(exchange, party, life, &whole, error));
    }
    bool fetched = detour->phase == RK_DETOUR_FETCHING && detour->order.state != RK_ORDER_OPEN;
    if (fetched) {
        RK_TRY(rk_order_check(&detour->order, error));
        whole = detour->order.held;
        detour->order.held = (rk_span){0};
    }
    *staged = detour->phase == RK_DETOUR_STAGING && rk_crew_stage(&detour->crew, life);
    return fetched || whole.length > 0 ? complete(exchange, party, life, whole, table, error)
                                       : REKNIT_OK;
}
