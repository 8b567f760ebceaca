#include "protocol/nccl_vote.h"

enum {
    VOTE_EVERY_MS = 100
};

static void postpone(rk_nccl_voter *voter, int64_t now) {
    bool is_quiet = voter->resident && voter->phase == RK_NCCL_RUNNING;
    voter->vote_at = now + (is_quiet ? voter->quiet_ms : VOTE_EVERY_MS);
}

static void enter(rk_nccl_voter *voter, rk_nccl_phase phase, int64_t now) {
    voter->phase = phase;
    voter->began_at = now;
    postpone(voter, now);
}

rk_nccl_verdict rk_nccl_vote_begin(rk_nccl_voter *voter, bool resident, int64_t now) {
    bool at_once = resident && voter->has_communicator;
    voter->resident = resident;
    voter->all_came = false;
    enter(voter, at_once ? RK_NCCL_RUNNING : RK_NCCL_GATHERING, now);
    return at_once ? RK_VERDICT_RUN : RK_VERDICT_NONE;
}

/* A rank that comes late to a call, after an evaluation say, is no failure of NCCL's. */
bool rk_nccl_vote_is_overdue(const rk_nccl_voter *voter, int64_t now) {
    return voter->all_came && now - voter->began_at > voter->patience_ms;
}

bool rk_nccl_vote_fill(rk_nccl_voter *voter, const rk_nccl_report *reports, uint32_t processes,
                       int64_t now) {
    rk_nccl_vote *vote = &voter->vote;
    *vote = (rk_nccl_vote){.needs_communicator =
                               !voter->has_communicator && voter->phase != RK_NCCL_MAKING_ID,
                           .resident = voter->resident,
                           .journalled = !voter->resident};
    bool all_wait = true;
    voter->offered = UINT32_MAX;
    for (const rk_nccl_report *report = reports; report < reports + processes; report++) {
        vote->trainer_lost |= report->lost;
        vote->nccl_failed |= report->failed;
        all_wait &= report->awaited > 0 && report->finished >= report->awaited;
        /* Ranks that wait alike then offer alike, however far each has got beyond that. */
        uint32_t wanted = report->awaited > 0 ? report->awaited : UINT32_MAX;
        voter->offered = RK_MIN(voter->offered, RK_MIN(report->finished, wanted));
    }
    vote->not_yet = voter->offered == 0;
    bool urgent = vote->trainer_lost || vote->nccl_failed || vote->needs_communicator;
    return all_wait || urgent || now >= voter->vote_at;
}

void rk_nccl_vote_sign(rk_nccl_voter *voter, uint64_t hash) {
    voter->vote.offer |= hash;
    voter->vote.offer_inverted |= ~hash;
}

static rk_nccl_verdict start_over(rk_nccl_voter *voter, const rk_nccl_vote *all) {
    voter->failures = all->trainer_lost ? 0 : voter->failures + 1;
    voter->has_communicator = false;
    voter->phase = RK_NCCL_IDLE;
    return RK_VERDICT_START_OVER;
}

/* The round itself compares the first call's signature, and every member has finished that call. */
static rk_nccl_verdict complete(rk_nccl_voter *voter, const rk_nccl_vote *all) {
    if ((all->offer & all->offer_inverted) != 0) {
        voter->offered = 1;
    }
    voter->failures = 0;
    voter->communicator_is_new = false;
    voter->phase = RK_NCCL_DONE;
    return RK_VERDICT_COMPLETE;
}

static rk_nccl_verdict run(rk_nccl_voter *voter, int64_t now) {
    bool anew = voter->phase == RK_NCCL_MAKING_ID;
    voter->has_communicator |= anew;
    voter->communicator_is_new |= anew;
    enter(voter, RK_NCCL_RUNNING, now);
    return anew ? RK_VERDICT_RUN_ANEW : RK_VERDICT_RUN;
}

rk_nccl_verdict rk_nccl_vote_count(rk_nccl_voter *voter, const rk_nccl_vote *all, int64_t now) {
    voter->began_at = voter->all_came ? voter->began_at : now;
    voter->all_came = true;
    if (all->resident && all->journalled) {
        return RK_VERDICT_MISMATCH;
    }
    if (all->trainer_lost || all->nccl_failed) {
        return start_over(voter, all);
    }
    if (rk_slot_set_count(&all->without_nccl) > 0) {
        voter->phase = RK_NCCL_IDLE;
        return RK_VERDICT_STAGE;
    }
    /* Before "not yet": those who have launched already would wait for ever. */
    if (all->needs_communicator) {
        voter->has_communicator = false;
        enter(voter, RK_NCCL_MAKING_ID, now);
        return RK_VERDICT_MAKE_ID;
    }
    if (all->not_yet) {
        postpone(voter, now);
        return RK_VERDICT_NONE;
    }
    return voter->phase == RK_NCCL_RUNNING ? complete(voter, all) : run(voter, now);
}
