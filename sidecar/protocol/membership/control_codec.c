#include "protocol/membership/control_codec.h"

/* The wire's version is that of the control link's subprotocol. */
enum {
    HEARTBEAT = 1,
    UPDATE = 2
};

#define GET_TEXT(reader, array) rk_get_string(reader, array, sizeof(array))

static reknit_status get_status(rk_reader *reader) {
    return (reknit_status)rk_get_below(reader, REKNIT_SYSTEM + 1);
}

static void put_identity(rk_buffer *buffer, const rk_identity *identity) {
    rk_put_u64(buffer, identity->incarnation);
    rk_put_string(buffer, identity->pod_uid);
    rk_put_string(buffer, identity->pod);
    rk_put_string(buffer, identity->node);
    rk_put_string(buffer, identity->host);
    rk_put_u16(buffer, identity->control_port);
    rk_put_u16(buffer, identity->data_port);
}

static void get_identity(rk_reader *reader, rk_identity *identity) {
    identity->incarnation = rk_get_u64(reader);
    GET_TEXT(reader, identity->pod_uid);
    GET_TEXT(reader, identity->pod);
    GET_TEXT(reader, identity->node);
    GET_TEXT(reader, identity->host);
    identity->control_port = rk_get_u16(reader);
    identity->data_port = rk_get_u16(reader);
}

/* As the ends of its runs of slots, since most sets have nearly all slots or nearly none. */
static void put_set(rk_buffer *buffer, const rk_slot_set *set) {
    for (uint32_t first, end = 0; (first = rk_slot_set_next(set, end, true)) < RK_MAX_WORKERS;) {
        end = rk_slot_set_next(set, first, false);
        rk_put_u16(buffer, (uint16_t)end);
        rk_put_u16(buffer, (uint16_t)first);
    }
    rk_put_u16(buffer, 0);
}

static void get_set(rk_reader *reader, rk_slot_set *set) {
    *set = (rk_slot_set){0};
    for (uint32_t end, least = 0; !reader->failed && (end = rk_get_u16(reader)) != 0;) {
        uint32_t first = rk_get_u16(reader);
        reader->failed |= first < least || first >= end || end > RK_MAX_WORKERS;
        if (!reader->failed) {
            rk_slot_set_add_range(set, first, end);
        }
        least = end + 1;
    }
}

static void put_notice(rk_buffer *buffer, const rk_notice *notice, int64_t now) {
    int64_t left = RK_MIN(RK_MAX(notice->deadline_ms - now, 1), INT32_MAX);
    rk_put_string(buffer, notice->source);
    rk_put_u32(buffer, notice->deadline_ms == 0 ? 0 : (uint32_t)left);
}

static void get_notice(rk_reader *reader, rk_notice *notice, int64_t now) {
    GET_TEXT(reader, notice->source);
    uint32_t left = rk_get_u32(reader);
    notice->deadline_ms = left == 0 ? 0 : now + left;
}

static void put_journal_state(rk_buffer *buffer, const rk_journal_state *held) {
    rk_put_u8(buffer, held->has_history);
    rk_put_u8(buffer, held->setup_ended);
    rk_put_u8(buffer, held->staged);
    rk_put_u8(buffer, held->has_setup);
    rk_put_u8(buffer, held->holding);
    rk_put_u8(buffer, held->diverged);
    rk_put_u8(buffer, held->setup_differs);
    rk_put_u8(buffer, held->knows_progress);
    rk_put_u8(buffer, held->boundary);
    rk_put_u8(buffer, held->has_state);
    rk_put_u64(buffer, held->image);
    rk_put_u64(buffer, held->image_step);
    put_set(buffer, &held->active);
    rk_put_u64(buffer, held->setup_count);
    rk_put_u64(buffer, held->checkpoint);
    rk_put_u64(buffer, held->oldest_result);
    rk_put_u64(buffer, held->done);
    rk_put_u64(buffer, held->voted_until);
    put_set(buffer, &held->local_owners);
    put_set(buffer, &held->local_held);
    put_set(buffer, &held->staged_held);
}

static void get_journal_state(rk_reader *reader, rk_journal_state *held) {
    held->has_history = rk_get_u8(reader);
    held->setup_ended = rk_get_u8(reader);
    held->staged = rk_get_u8(reader);
    held->has_setup = rk_get_u8(reader);
    held->holding = rk_get_u8(reader);
    held->diverged = rk_get_u8(reader);
    held->setup_differs = rk_get_u8(reader);
    held->knows_progress = rk_get_u8(reader);
    held->boundary = rk_get_u8(reader);
    held->has_state = rk_get_u8(reader);
    held->image = rk_get_u64(reader);
    held->image_step = rk_get_u64(reader);
    get_set(reader, &held->active);
    held->setup_count = rk_get_u64(reader);
    held->checkpoint = rk_get_u64(reader);
    held->oldest_result = rk_get_u64(reader);
    held->done = rk_get_u64(reader);
    held->voted_until = rk_get_u64(reader);
    get_set(reader, &held->local_owners);
    get_set(reader, &held->local_held);
    get_set(reader, &held->staged_held);
}

static void put_member_status(rk_buffer *buffer, const rk_member_status *status) {
    rk_put_u8(buffer, status->has_trainer);
    rk_put_string(buffer, status->environment);
    rk_put_u8(buffer, status->has_history);
    rk_put_u64(buffer, status->epoch);
    rk_put_u32(buffer, status->amendment);
    rk_put_u64(buffer, status->setup_count);
    put_journal_state(buffer, &status->report);
    rk_put_u64(buffer, status->synced_epoch);
    rk_put_u8(buffer, status->setup_ended);
    rk_put_u8(buffer, status->ready);
    rk_put_u64(buffer, status->held_epoch);
    rk_put_u32(buffer, status->saving);
    rk_put_u8(buffer, status->has_local);
    put_set(buffer, &status->local_owners);
    put_set(buffer, &status->local_held);
    rk_put_u8(buffer, status->diverged);
    rk_put_u8(buffer, status->refuses_checkpoint);
    rk_put_u8(buffer, status->has_state);
    rk_put_u8(buffer, status->found_no_lender);
    rk_put_u8(buffer, status->may_start_over);
    rk_put_u8(buffer, status->link_broken);
    rk_put_u32(buffer, status->broken_seat);
    rk_put_u8(buffer, status->finalized);
    rk_put_u32(buffer, status->crash_loop);
    rk_put_u64(buffer, status->crash_call);
    rk_put_string(buffer, status->crash_loop ? status->crash_reason : "");
    rk_put_u32(buffer, status->failure);
    rk_put_string(buffer, status->reason);
}

static void get_member_status(rk_reader *reader, rk_member_status *status) {
    status->has_trainer = rk_get_u8(reader);
    GET_TEXT(reader, status->environment);
    status->has_history = rk_get_u8(reader);
    status->epoch = rk_get_u64(reader);
    status->amendment = rk_get_u32(reader);
    status->setup_count = rk_get_u64(reader);
    get_journal_state(reader, &status->report);
    status->synced_epoch = rk_get_u64(reader);
    status->setup_ended = rk_get_u8(reader);
    status->ready = rk_get_u8(reader);
    status->held_epoch = rk_get_u64(reader);
    status->saving = (rk_saving)rk_get_below(reader, RK_SAVED + 1);
    status->has_local = rk_get_u8(reader);
    get_set(reader, &status->local_owners);
    get_set(reader, &status->local_held);
    status->diverged = rk_get_u8(reader);
    status->refuses_checkpoint = rk_get_u8(reader);
    status->has_state = rk_get_u8(reader);
    status->found_no_lender = rk_get_u8(reader);
    status->may_start_over = rk_get_u8(reader);
    status->link_broken = rk_get_u8(reader);
    status->broken_seat = rk_get_below(reader, RK_MAX_SEATS);
    status->finalized = rk_get_u8(reader);
    status->failed_after_finalize = false;
    status->crash_loop = rk_get_u32(reader);
    status->crash_call = rk_get_u64(reader);
    GET_TEXT(reader, status->crash_reason);
    status->failure = get_status(reader);
    GET_TEXT(reader, status->reason);
}

void rk_heartbeat_encode(const rk_heartbeat *heartbeat, int64_t now, rk_buffer *buffer) {
    rk_put_u8(buffer, HEARTBEAT);
    put_identity(buffer, &heartbeat->identity);
    rk_put_u32(buffer, (uint32_t)heartbeat->index + 1);
    rk_put_u64(buffer, heartbeat->revision);
    rk_put_u64(buffer, heartbeat->missed_revision);
    rk_put_u64(buffer, heartbeat->epoch);
    rk_put_u8(buffer, heartbeat->overdue);
    rk_put_u8(buffer, heartbeat->pod_gone);
    put_notice(buffer, &heartbeat->notice, now);
    rk_put_u64(buffer, heartbeat->progress.done);
    rk_put_u64(buffer, heartbeat->progress.step);
    rk_put_u64(buffer, heartbeat->progress.checkpoint);
    rk_put_u64(buffer, heartbeat->progress.savable);
    rk_put_u64(buffer, heartbeat->progress.answered);
    rk_put_u8(buffer, heartbeat->progress.waiting);
    rk_put_u64(buffer, heartbeat->progress.late);
    rk_put_u8(buffer, heartbeat->progress.catching_up);
    rk_put_u32(buffer, heartbeat->progress.hangs);
    put_member_status(buffer, &heartbeat->status);
}

bool rk_heartbeat_decode(rk_heartbeat *heartbeat, int64_t now, const void *bytes, size_t length) {
    rk_reader reader = rk_reader_of(bytes, length);
    bool expected = rk_get_u8(&reader) == HEARTBEAT;
    get_identity(&reader, &heartbeat->identity);
    heartbeat->index = (int)rk_get_below(&reader, INT32_MAX) - 1;
    heartbeat->revision = rk_get_u64(&reader);
    heartbeat->missed_revision = rk_get_u64(&reader);
    heartbeat->epoch = rk_get_u64(&reader);
    heartbeat->overdue = rk_get_u8(&reader);
    heartbeat->pod_gone = rk_get_u8(&reader);
    get_notice(&reader, &heartbeat->notice, now);
    heartbeat->progress.done = rk_get_u64(&reader);
    heartbeat->progress.step = rk_get_u64(&reader);
    heartbeat->progress.checkpoint = rk_get_u64(&reader);
    heartbeat->progress.savable = rk_get_u64(&reader);
    heartbeat->progress.answered = rk_get_u64(&reader);
    heartbeat->progress.waiting = rk_get_u8(&reader);
    heartbeat->progress.late = rk_get_u64(&reader);
    heartbeat->progress.catching_up = rk_get_u8(&reader);
    heartbeat->progress.hangs = rk_get_u32(&reader);
    get_member_status(&reader, &heartbeat->status);
    heartbeat->status.incarnation = heartbeat->identity.incarnation;
    return expected && heartbeat->identity.incarnation != 0 && rk_reader_done(&reader);
}

static void put_saved_id(rk_buffer *buffer, const rk_saved_id *id) {
    rk_put_u64(buffer, id->generation);
    rk_put_u64(buffer, id->position);
    rk_put_u64(buffer, id->epoch);
    rk_put_u64(buffer, id->step);
}

static void get_saved_id(rk_reader *reader, rk_saved_id *id) {
    id->generation = rk_get_u64(reader);
    id->position = rk_get_u64(reader);
    id->epoch = rk_get_u64(reader);
    id->step = rk_get_u64(reader);
}

static void put_seat(rk_buffer *buffer, const rk_slot *seat) {
    put_identity(buffer, &seat->member);
    rk_put_u64(buffer, seat->since_epoch);
    rk_put_u32(buffer, seat->last_loss);
    rk_put_u32(buffer, seat->losses);
    rk_put_u8(buffer, seat->dropped);
    rk_put_u8(buffer, seat->retiring);
}

static void get_seat(rk_reader *reader, rk_slot *seat) {
    get_identity(reader, &seat->member);
    seat->since_epoch = rk_get_u64(reader);
    seat->last_loss = (rk_loss)rk_get_below(reader, RK_LOSSES);
    seat->losses = rk_get_u32(reader);
    seat->dropped = rk_get_u8(reader);
    seat->retiring = rk_get_u8(reader);
}

/* Without its seats, and without the store's version: whoever would write reads the store first. */
static void put_roster(rk_buffer *buffer, const rk_roster *roster) {
    rk_put_u64(buffer, roster->revision);
    rk_put_u64(buffer, roster->epoch);
    rk_put_u32(buffer, roster->amendment);
    rk_put_u32(buffer, roster->phase);
    put_identity(buffer, &roster->leader);
    rk_put_u32(buffer, roster->minority);
    rk_put_u32(buffer, roster->policy.replicas);
    rk_put_u32(buffer, roster->policy.min_workers);
    rk_put_u8(buffer, roster->policy.has_checkpoint_dir);
    rk_put_u8(buffer, roster->policy.verify_replay);
    rk_put_u64(buffer, roster->disturbed_epoch);
    rk_put_u8(buffer, roster->held_on_disk);
    rk_put_u8(buffer, roster->may_start_over);
    rk_put_u64(buffer, roster->rollback.generation);
    rk_put_u64(buffer, roster->rollback.epoch);
    rk_put_u8(buffer, roster->rollback.from_disk);
    rk_put_u8(buffer, roster->rollback.new_setup);
    put_saved_id(buffer, &roster->rollback.to);
    put_saved_id(buffer, &roster->rollback.inherited);
    rk_put_u64(buffer, roster->rollback.furthest);
    rk_put_u64(buffer, roster->rollback.furthest_step);
    rk_put_u32(buffer, roster->rollback.count);
    rk_put_u32(buffer, roster->rollback.repeats);
    rk_put_u64(buffer, roster->setbacks.call);
    rk_put_u32(buffer, roster->setbacks.crash_loops);
    put_identity(buffer, &roster->setbacks.crashed);
    rk_put_string(buffer, roster->setbacks.reason);
    rk_put_string(buffer, roster->stalled.text);
    rk_put_u32(buffer, roster->spares);
    rk_put_u32(buffer, roster->recoveries);
    rk_put_u64(buffer, roster->step);
    rk_put_u32(buffer, roster->failure);
    rk_put_string(buffer, roster->reason);
    rk_put_string(buffer, roster->environment);
}

static void put_seats(rk_buffer *buffer, const rk_roster *roster, const rk_roster_delta *delta) {
    rk_put_u32(buffer, roster->slot_count);
    rk_put_u8(buffer, delta->known);
    if (!delta->known) {
        for (uint32_t seat = 0; seat < rk_roster_seats(roster); seat++) {
            put_seat(buffer, &roster->slots[seat]);
        }
        return;
    }
    rk_put_u64(buffer, delta->hash);
    rk_put_u32(buffer, (uint32_t)delta->count);
    for (size_t i = 0; i < delta->count; i++) {
        rk_put_u32(buffer, delta->seats[i].seat);
        put_seat(buffer, &roster->slots[delta->seats[i].seat]);
    }
}

static void get_roster(rk_reader *reader, rk_roster *roster) {
    roster->version[0] = '\0';
    roster->revision = rk_get_u64(reader);
    roster->epoch = rk_get_u64(reader);
    roster->amendment = rk_get_u32(reader);
    roster->phase = (rk_phase)rk_get_below(reader, RK_PHASES);
    get_identity(reader, &roster->leader);
    roster->minority = rk_get_u32(reader);
    roster->policy.replicas = rk_get_u32(reader);
    roster->policy.min_workers = rk_get_u32(reader);
    roster->policy.has_checkpoint_dir = rk_get_u8(reader);
    roster->policy.verify_replay = rk_get_u8(reader);
    roster->disturbed_epoch = rk_get_u64(reader);
    roster->held_on_disk = rk_get_u8(reader);
    roster->may_start_over = rk_get_u8(reader);
    roster->rollback.generation = rk_get_u64(reader);
    roster->rollback.epoch = rk_get_u64(reader);
    roster->rollback.from_disk = rk_get_u8(reader);
    roster->rollback.new_setup = rk_get_u8(reader);
    get_saved_id(reader, &roster->rollback.to);
    get_saved_id(reader, &roster->rollback.inherited);
    roster->rollback.furthest = rk_get_u64(reader);
    roster->rollback.furthest_step = rk_get_u64(reader);
    roster->rollback.count = rk_get_u32(reader);
    roster->rollback.repeats = rk_get_u32(reader);
    roster->setbacks.call = rk_get_u64(reader);
    roster->setbacks.crash_loops = rk_get_u32(reader);
    get_identity(reader, &roster->setbacks.crashed);
    GET_TEXT(reader, roster->setbacks.reason);
    GET_TEXT(reader, roster->stalled.text);
    roster->spares = rk_get_u32(reader);
    roster->recoveries = rk_get_u32(reader);
    roster->step = rk_get_u64(reader);
    roster->failure = get_status(reader);
    GET_TEXT(reader, roster->reason);
    GET_TEXT(reader, roster->environment);
}

/* False if only some seats came, and they do not make the sender's roster from `held`. */
static bool get_seats(rk_reader *reader, const rk_roster *held, rk_roster *roster,
                      rk_roster_delta *delta) {
    rk_roster_resize(roster, rk_get_below(reader, RK_MAX_WORKERS + 1));
    uint32_t seats = rk_roster_seats(roster);
    delta->known = rk_get_u8(reader);
    if (!delta->known) {
        for (uint32_t seat = 0; seat < seats; seat++) {
            get_seat(reader, &roster->slots[seat]);
        }
        return true;
    }
    if (seats > 0 && held->slot_count == roster->slot_count) {
        memcpy(roster->slots, held->slots, seats * sizeof(rk_slot));
    }
    delta->hash = rk_get_u64(reader);
    for (uint32_t left = rk_get_u32(reader); left > 0 && !reader->failed; left--) {
        uint32_t seat = rk_get_below(reader, seats);
        if (!reader->failed) {
            get_seat(reader, &roster->slots[seat]);
        }
    }
    return rk_roster_hash_seats(roster) == delta->hash;
}

static void put_plan(rk_buffer *buffer, const rk_plan *plan) {
    rk_put_u64(buffer, plan->epoch);
    rk_put_u32(buffer, plan->amendment);
    rk_put_u64(buffer, plan->checkpoint);
    rk_put_u64(buffer, plan->cut);
    put_set(buffer, &plan->active);
    put_set(buffer, &plan->know_progress);
    rk_put_u8(buffer, plan->from_disk);
    rk_put_u8(buffer, plan->boundary);
    rk_put_u8(buffer, plan->retiring_lends);
    rk_put_u32(buffer, (uint32_t)plan->transfer_count);
    for (size_t i = 0; i < plan->transfer_count; i++) {
        const rk_transfer *transfer = &plan->transfers[i];
        rk_put_u32(buffer, transfer->kind);
        rk_put_u32(buffer, transfer->from);
        rk_put_u32(buffer, transfer->to);
        rk_put_u64(buffer, transfer->first);
        rk_put_u64(buffer, transfer->end);
    }
}

static void get_plan(rk_reader *reader, rk_plan *plan) {
    plan->epoch = rk_get_u64(reader);
    plan->amendment = rk_get_u32(reader);
    plan->checkpoint = rk_get_u64(reader);
    plan->cut = rk_get_u64(reader);
    get_set(reader, &plan->active);
    get_set(reader, &plan->know_progress);
    plan->from_disk = rk_get_u8(reader);
    plan->boundary = rk_get_u8(reader);
    plan->retiring_lends = rk_get_u8(reader);
    plan->transfer_count = 0;
    for (uint32_t left = rk_get_u32(reader); left > 0 && !reader->failed; left--) {
        rk_transfer transfer;
        transfer.kind = (rk_transfer_kind)rk_get_below(reader, RK_TRANSFER_KINDS);
        transfer.from = rk_get_below(reader, RK_MAX_SEATS);
        transfer.to = rk_get_below(reader, RK_MAX_SEATS);
        transfer.first = rk_get_u64(reader);
        transfer.end = rk_get_u64(reader);
        rk_plan_add(plan, transfer);
    }
}

static void put_hints(rk_buffer *buffer, const rk_leader_hints *hints) {
    rk_put_u64(buffer, hints->epoch);
    rk_put_u8(buffer, hints->hold);
    rk_put_u8(buffer, hints->save);
    rk_put_u8(buffer, hints->all_may_leave);
    put_set(buffer, &hints->awaited);
    rk_put_u64(buffer, hints->stalled_call);
    put_set(buffer, &hints->stalled);
    rk_put_u64(buffer, hints->stalled_locals);
    rk_put_u64(buffer, hints->hang);
    rk_put_u8(buffer, hints->rescue.may_leave);
    rk_put_u64(buffer, hints->rescue.checkpoint);
    rk_put_u8(buffer, hints->rescue.common);
    put_set(buffer, &hints->rescue.parts);
}

static void get_hints(rk_reader *reader, rk_leader_hints *hints) {
    hints->epoch = rk_get_u64(reader);
    hints->hold = rk_get_u8(reader);
    hints->save = rk_get_u8(reader);
    hints->all_may_leave = rk_get_u8(reader);
    get_set(reader, &hints->awaited);
    hints->stalled_call = rk_get_u64(reader);
    get_set(reader, &hints->stalled);
    hints->stalled_locals = rk_get_u64(reader);
    hints->hang = rk_get_u64(reader);
    hints->rescue.may_leave = rk_get_u8(reader);
    hints->rescue.checkpoint = rk_get_u64(reader);
    hints->rescue.common = rk_get_u8(reader);
    get_set(reader, &hints->rescue.parts);
}

void rk_update_encode(const rk_leader_update *update, int64_t now, rk_buffer *buffer) {
    rk_put_u8(buffer, UPDATE);
    rk_put_u64(buffer, update->leader);
    rk_put_u32(buffer, update->minority);
    rk_put_u8(buffer, update->degraded);
    put_hints(buffer, &update->hints);
    rk_put_u8(buffer, update->pod_listed);
    put_notice(buffer, &update->notice, now);
    rk_put_u8(buffer, update->roster != NULL);
    if (update->roster) {
        put_roster(buffer, update->roster);
        put_seats(buffer, update->roster, &update->delta);
    }
    rk_put_u8(buffer, update->plan != NULL);
    if (update->plan) {
        put_plan(buffer, update->plan);
    }
}

bool rk_update_decode(rk_leader_update *update, const rk_roster *held, rk_roster *roster,
                      rk_plan *plan, int64_t now, const void *bytes, size_t length) {
    rk_reader reader = rk_reader_of(bytes, length);
    if (rk_get_u8(&reader) != UPDATE) {
        return false;
    }
    update->leader = rk_get_u64(&reader);
    update->minority = rk_get_u32(&reader);
    update->degraded = rk_get_u8(&reader);
    get_hints(&reader, &update->hints);
    update->pod_listed = rk_get_u8(&reader);
    get_notice(&reader, &update->notice, now);
    update->roster = NULL;
    update->delta = (rk_roster_delta){0};
    if (rk_get_u8(&reader)) {
        get_roster(&reader, roster);
        update->roster = get_seats(&reader, held, roster, &update->delta) ? roster : NULL;
    }
    update->plan = rk_get_u8(&reader) ? plan : NULL;
    if (update->plan) {
        get_plan(&reader, plan);
    }
    return rk_reader_done(&reader);
}
