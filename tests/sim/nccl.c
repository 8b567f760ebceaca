/* Members of one process each make one program's calls, and everything moves in a random order.
 *
 * NCCL is as harsh as the real one. A kernel ends once all ranks have launched theirs on that
 * communicator, and compares no counts. If a peer has aborted, it may end with no error and
 * rubbish. Membership is left out: an epoch stops every member at once, and brings all to the
 * furthest. */
#include "sim/nccl.h"

#include "protocol/nccl_vote.h"
#include "sim/coverage.h"
#include "sim/world.h"

enum {
    MOST_MEMBERS = 4,
    MOST_CALLS = 24,
    MOST_COMMUNICATORS = 64,
    MOST_TURNS = 200000,
    PATIENCE = 1000000, /* turns, so that a hang shows */
    RUBBISH = -1
};

typedef struct {
    uint32_t made; /* calls */
    uint32_t awaited;
    uint32_t communicator; /* that it is in, or 0 */
    uint32_t launched;
    uint32_t finished;
    bool failed;
    bool replays;
    int results[MOST_CALLS]; /* the communicator that made each, or RUBBISH */
} trainer;

typedef struct {
    rk_nccl_voter voter;
    trainer trainer;
    bool trainer_is_lost; /* the one that made the call */
    uint32_t done;
    uint32_t communicator;
    bool runs;     /* its command is RUN */
    bool is_taken; /* the trainer has taken up its command */
    uint32_t round;
    bool voting;
    uint32_t cast; /* rounds */
    rk_nccl_vote votes[2];
    uint32_t subjects[2];
} member;

static struct {
    uint32_t size;
    uint32_t calls;
    bool resident[MOST_CALLS];
    bool waits[MOST_CALLS];
    uint32_t odd_call; /* member 0 gives it another count; or `calls` */
    uint32_t faults;
    bool is_calm;
    bool has_mismatch;
    int64_t now;
    member members[MOST_MEMBERS];
    uint32_t ids;
    uint32_t launched[MOST_COMMUNICATORS][MOST_MEMBERS]; /* calls, unless it aborted first */
    bool has_abort[MOST_COMMUNICATORS];
    int history[MOST_CALLS];
} job;

static uint32_t rank_of(const member *self) {
    return (uint32_t)(self - job.members);
}

static uint32_t signature_of(const member *self, uint32_t call) {
    return 2 * call + (call == job.odd_call && rank_of(self) == 0);
}

static void abort_communicator(member *self) {
    trainer *own = &self->trainer;
    if (own->communicator) {
        job.has_abort[own->communicator] = true;
        job.launched[own->communicator][rank_of(self)] = own->finished;
    }
    own->communicator = 0;
    own->failed = self->runs = false;
}

static void make_call(member *self) {
    trainer *own = &self->trainer;
    bool may_load = !own->replays || self->voter.phase == RK_NCCL_IDLE;
    if (may_load && own->made < job.calls && own->awaited <= self->done) {
        own->made++;
        own->awaited = job.waits[own->made - 1] ? own->made : own->awaited;
    }
    own->replays &= own->made <= self->done;
}

static void end_kernel(member *self) {
    trainer *own = &self->trainer;
    bool all_came = true;
    for (uint32_t rank = 0; rank < job.size; rank++) {
        all_came &= job.launched[own->communicator][rank] > own->finished;
    }
    if (all_came) {
        bool fits = own->finished != job.odd_call;
        own->results[own->finished++] = fits ? (int)own->communicator : RUBBISH;
    } else if (job.has_abort[own->communicator] && sim_one_in(2)) {
        sim_cover("NCCL: rank fooled");
        own->results[own->finished++] = RUBBISH;
    }
}

static void run_nccl(member *self) {
    trainer *own = &self->trainer;
    if (self->trainer_is_lost || own->failed) {
        return;
    }
    if (self->runs && own->communicator != self->communicator) {
        own->communicator = self->communicator;
        own->launched = own->finished = self->done;
    }
    self->is_taken = true;
    bool follows =
        own->launched == self->done ||
        (own->launched < own->made && job.resident[own->launched] && self->voter.resident);
    if (self->runs && follows && sim_one_in(2)) {
        job.launched[own->communicator][rank_of(self)] = ++own->launched;
    } else if (own->communicator && own->finished < own->launched) {
        end_kernel(self);
    }
}

static rk_nccl_report report_of(const member *self) {
    const trainer *own = &self->trainer;
    rk_nccl_report report = {.lost = self->trainer_is_lost, .finished = 1, .awaited = 1};
    if (self->voter.phase == RK_NCCL_MAKING_ID && rank_of(self) == 0) {
        report.finished = self->is_taken;
    } else if (self->voter.phase == RK_NCCL_RUNNING && !report.lost) {
        bool counts = self->is_taken && own->communicator == self->communicator;
        report.failed = own->failed;
        report.finished = counts ? own->finished - self->done : 0;
        if (self->voter.resident) {
            report.awaited = own->awaited - RK_MIN(own->awaited, self->done);
        }
    }
    return report;
}

static void cast(member *self) {
    rk_nccl_voter *voter = &self->voter;
    rk_nccl_report report = report_of(self);
    report.failed |= report.finished == 0 && rk_nccl_vote_is_overdue(voter, job.now);
    if (!rk_nccl_vote_fill(voter, &report, 1, job.now)) {
        return;
    }
    if (voter->phase == RK_NCCL_MAKING_ID && rank_of(self) == 0 && self->is_taken) {
        SIM_CHECK(++job.ids < MOST_COMMUNICATORS, "communicators are made without end");
        voter->vote.id[0] = (uint8_t)job.ids;
    }
    uint64_t hash = 0;
    for (uint32_t i = 0; i < voter->offered; i++) {
        hash = sim_mix(hash, signature_of(self, self->done + i));
    }
    rk_nccl_vote_sign(voter, hash);
    self->votes[self->round % 2] = voter->vote;
    self->subjects[self->round % 2] = signature_of(self, self->done);
    self->cast = self->round + 1;
    self->voting = true;
}

static void take_results(member *self, uint32_t end) {
    for (; self->done < end; self->done++) {
        int result = self->trainer.results[self->done];
        int *agreed = &job.history[self->done];
        if (!self->trainer.replays) {
            SIM_CHECK(result > 0, "rank %u takes rubbish for call %u", rank_of(self), self->done);
            SIM_CHECK(!*agreed || *agreed == result, "call %u has two results", self->done);
            *agreed = result;
        }
    }
}

static void leave_call(member *self) {
    self->voter.phase = RK_NCCL_IDLE;
    self->runs = self->voting = false;
}

static void follow(member *self, rk_nccl_verdict verdict, const rk_nccl_vote *all) {
    if (verdict == RK_VERDICT_NONE) {
        return;
    }
    self->is_taken = false;
    if (verdict == RK_VERDICT_COMPLETE) {
        if (self->voter.offered > 1) {
            sim_cover("NCCL: calls completed together");
        }
        take_results(self, self->done + self->voter.offered);
        leave_call(self);
    } else if (verdict == RK_VERDICT_RUN || verdict == RK_VERDICT_RUN_ANEW) {
        self->communicator = verdict == RK_VERDICT_RUN ? self->communicator : all->id[0];
        SIM_CHECK(self->communicator > 0, "rank %u runs without a communicator", rank_of(self));
        self->runs = true;
    } else {
        abort_communicator(self);
    }
}

static void count(member *self) {
    rk_nccl_vote all = {0};
    for (const member *other = job.members; other < job.members + job.size; other++) {
        if (other->cast <= self->round) {
            return;
        }
        const uint8_t *bytes = (const uint8_t *)&other->votes[self->round % 2];
        for (size_t i = 0; i < sizeof all; i++) {
            ((uint8_t *)&all)[i] |= bytes[i];
        }
        uint32_t theirs = other->subjects[self->round % 2];
        uint32_t own = self->subjects[self->round % 2];
        SIM_CHECK(theirs / 2 == own / 2, "the members vote on different calls");
        job.has_mismatch |= theirs != own;
    }
    self->round++;
    self->voting = false;
    if (!job.has_mismatch) {
        follow(self, rk_nccl_vote_count(&self->voter, &all, job.now), &all);
    }
}

static void run_sidecar(member *self) {
    if (self->voting) {
        count(self);
    } else if (self->voter.phase != RK_NCCL_IDLE) {
        cast(self);
    } else if (self->trainer.made > self->done) {
        self->voter.has_communicator &= !self->trainer_is_lost;
        self->trainer_is_lost = false;
        follow(self, rk_nccl_vote_begin(&self->voter, job.resident[self->done], job.now),
               &(rk_nccl_vote){0});
    }
}

/* Its successor waits until the call has been left, and then replays what is complete. */
static void lose_trainer(member *self) {
    bool runs = self->runs;
    if (sim_one_in(2)) {
        abort_communicator(self); /* as it exits */
    } else if (self->trainer.communicator) {
        job.launched[self->trainer.communicator][rank_of(self)] = self->trainer.finished;
    }
    self->runs = runs;
    self->trainer = (trainer){.replays = true};
    self->trainer_is_lost = true;
}

static void begin_epoch(void) {
    uint32_t cut = 0;
    for (const member *each = job.members; each < job.members + job.size; each++) {
        cut = RK_MAX(cut, each->done);
    }
    for (member *each = job.members; each < job.members + job.size; each++) {
        if (each->done < cut) {
            SIM_CHECK(cut <= each->done + each->voter.offered, "calls completed without a vote");
            sim_cover(cut > each->done + 1 ? "NCCL: member several calls behind"
                                           : "NCCL: member one call behind");
        }
        take_results(each, cut);
        abort_communicator(each);
        leave_call(each);
        each->voter.has_communicator = false;
        each->round = each->cast = 0;
    }
}

static void strike(member *victim) {
    job.faults--;
    switch (sim_below(4)) {
    case 0:
        lose_trainer(victim);
        break;
    case 1:
        victim->trainer.failed =
            victim->trainer.finished < victim->trainer.launched && victim->trainer.communicator > 0;
        break;
    case 2: /* as when it lends to a borrower */
        abort_communicator(victim);
        victim->voter.has_communicator = false;
        break;
    default:
        begin_epoch();
    }
}

static uint32_t draw_job(void) {
    job = (__typeof__(job)){.size = 1 + sim_below(MOST_MEMBERS), .is_calm = sim_one_in(5)};
    job.calls = job.odd_call = 1 + sim_below(MOST_CALLS);
    job.faults = job.is_calm ? 0 : sim_below(6);
    if (!job.is_calm && job.size > 1 && sim_one_in(5)) {
        job.odd_call = sim_below(job.calls);
    }
    /* Two votes make the first communicator. A journalled call has one before it, and one after. */
    uint32_t votes = 1;
    for (uint32_t call = 0; call < job.calls; call++) {
        bool must_go_on = call > 0 && !job.waits[call - 1];
        job.resident[call] = must_go_on || !sim_one_in(4);
        job.waits[call] = !job.resident[call] || call == job.calls - 1 || sim_one_in(4);
        votes += (uint32_t)job.waits[call] + (call == 0 || !job.resident[call]);
    }
    for (member *each = job.members; each < job.members + job.size; each++) {
        each->voter = (rk_nccl_voter){.patience_ms = PATIENCE,
                                      .quiet_ms = job.is_calm ? PATIENCE : sim_between(1, 300)};
    }
    return votes;
}

static bool has_ended(void) {
    bool ended = true;
    for (const member *each = job.members; each < job.members + job.size; each++) {
        ended &= each->done == job.calls;
    }
    return ended || job.has_mismatch;
}

void sim_nccl_run(void) {
    uint32_t votes = draw_job();
    for (uint32_t turn = 0; !has_ended(); turn++) {
        SIM_CHECK(turn < MOST_TURNS, "the calls by NCCL hang");
        job.now += !job.is_calm; /* no timer runs out in a calm job */
        member *each = &job.members[sim_below(job.size)];
        if (job.faults > 0 && sim_one_in(40 * job.size)) {
            strike(each);
        }
        static void (*const moves[])(member *) = {make_call, run_nccl, run_nccl, run_sidecar};
        moves[sim_below(RK_COUNT(moves))](each);
    }
    SIM_CHECK(job.has_mismatch == (job.odd_call < job.calls), "calls that differ have completed");
    SIM_CHECK(!job.is_calm || job.members[0].round == votes, "%u votes, where %u would do",
              job.members[0].round, votes);
}
