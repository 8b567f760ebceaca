#include "sim/live_state.h"

#include <inttypes.h>

#include "sim/checks.h"
#include "sim/coverage.h"
#include "sim/data.h"
#include "sim/epoch.h"
#include "sim/faults.h"
#include "sim/store.h"
#include "sim/trainer.h"

static bool has_image_of_now(const sim_journal *journal) {
    return journal->image.end == journal->committed.end &&
           journal->done == RK_MAX(journal->image.end, journal->setup_count);
}

bool sim_live_state_is_here(const sim_process *process) {
    SIM_EACH_TRAINER (trainer, process) {
        if (trainer->program.loaded && trainer->has_state) {
            return true;
        }
    }
    return has_image_of_now(&process->data.journal) &&
           process->data.recovery.role == RK_ROLE_ACTIVE;
}

/* A step is too seldom repeated for a fault at a random time to hit it. */
static void strike(const sim_event *event) {
    if (sim_trainer_of(event) && !rk_roster_ended(sim_store_roster())) {
        sim_faults_inject(sim_one_in(2) ? "trainer crash" : "pod deleted", event->process);
    }
}

static void refuse_saved_step(sim_process *process) {
    process->data.cannot_replay = true;
    sim_truth.refused_in_generation = process->data.recovery.generation;
    rk_recovery_refuse_checkpoint(&process->data.recovery, "it cannot repeat the saved step");
}

void sim_live_state_load(sim_trainer *trainer) {
    const sim_process *process = trainer->process;
    const sim_journal *journal = &process->data.journal;
    trainer->has_state = rk_recovery_loads_image(&process->data.recovery);
    trainer->program.shared = trainer->program.previous = 0;
    trainer->lenders_at = journal->done;
    if (trainer->has_state) {
        SIM_CHECK(has_image_of_now(journal), "%s loads an image that it lacks", process->name);
        sim_cover("image loaded");
        trainer->program.shared = trainer->program.previous = journal->image.shared;
    }
    if (trainer->has_state && journal->image.steps_made > 0) {
        sim_cover("saved step repeated");
        trainer->has_state = false;
        trainer->repeats_until = trainer->program.step + journal->image.steps_made;
        if (sim_job.refuses_saved_steps) {
            refuse_saved_step(trainer->process);
        } else if (sim_truth.faults < 3 && sim_one_in(sim_ranks())) {
            sim_trainer_later(trainer, sim_between(0, 2 * sim_job.compute_ms), strike);
        }
    }
}

/* It has no state to lend until it comes to the call in which the image was saved. */
static bool repeats_saved_step(sim_trainer *trainer) {
    if (trainer->repeats_until == trainer->program.step && trainer->repeats_until > 0) {
        trainer->repeats_until = 0;
        trainer->has_state = true;
    }
    bool repeats = trainer->repeats_until > 0;
    trainer->process->data.recovery.cursors[trainer->local].repeats_saved_step = repeats;
    trainer->program.due &= !repeats;
    return repeats;
}

static bool lacks_a_worker(const sim_data *data) {
    bool lacks = data->view.roster.phase == RK_PHASE_PAUSED;
    for (uint32_t slot = 0; data->recovery.mode == RK_LIVE && slot < sim_job.workers; slot++) {
        const sim_process *member = data->epoch->members[slot];
        lacks |= member && member->dead;
    }
    return lacks && !data->recovery.job_finished;
}

bool sim_live_state_await_message(sim_trainer *trainer) {
    sim_data *data = &trainer->process->data;
    rk_cursor *cursor = &data->recovery.cursors[trainer->local];
    bool waited = cursor->waits_for_message;
    cursor->waits_for_message = sim_job.awaits_messages && trainer->program.loaded &&
                                !trainer->dead && lacks_a_worker(data);
    if (cursor->waits_for_message != waited) {
        sim_data_stir(trainer->process);
    }
    return cursor->waits_for_message;
}

bool sim_live_state_can_be_read(const sim_trainer *trainer) {
    const rk_cursor *cursor = &trainer->process->data.recovery.cursors[trainer->local];
    return trainer->has_state && (trainer->state == SIM_IN_CALL || cursor->waits_for_message);
}

void sim_live_state_keep_image(sim_data *data) {
    data->journal.image = data->journal.committed;
    rk_recovery_add_image(&data->recovery, data->journal.image.step);
}

void sim_live_state_make_image(sim_process *process) {
    sim_data *data = &process->data;
    uint32_t local;
    if (!sim_job.images_fit) {
        data->journal.image = (sim_checkpoint){0};
        rk_recovery_drop_image(&data->recovery);
    } else if (rk_processes_find_at_boundary(&data->recovery, &local)) {
        const sim_trainer *source = &process->trainers[local];
        SIM_CHECK(source->state == SIM_IN_CALL && source->called == data->journal.done,
                  "%s takes an image from a process that is not at the boundary", process->name);
        sim_live_state_keep_image(data);
    }
}

/* Each of a worker's processes keeps one share of the state as it was at the boundary. */
static bool has_previous(const sim_trainer *trainer) {
    return trainer->previous_shares == sim_job.processes;
}

static void take_from(sim_trainer *trainer, const sim_trainer *source) {
    const sim_process *borrower = trainer->process;
    const sim_process *lender = source->process;
    const sim_program *lent = &source->program;
    SIM_CHECK(source->state == SIM_IN_CALL && source->has_state,
              "%s lends while it computes, or what it has yet to borrow", lender->name);
    SIM_CHECK(borrower->data.journal.done == trainer->lenders_at,
              "a call has completed while %s borrows", borrower->name);
    SIM_CHECK(lent->saved_step == trainer->program.saved_step &&
                  lender->data.journal.done == borrower->data.journal.done,
              "%s lends the state of another step", lender->name);
    if (lender->data.recovery.role == RK_ROLE_RETIRING) {
        sim_cover("retiring member lends");
    }
    if (lender == borrower) {
        sim_cover("neighbour lends");
    }
    if (has_previous(trainer)) {
        SIM_CHECK(lent->step == trainer->program.step && lent->shared == trainer->program.shared,
                  "%s has replayed to another state than %s has", borrower->name, lender->name);
        trainer->has_state = true;
    } else {
        SIM_CHECK(trainer->lacks_share || source->local == trainer->previous_shares,
                  "%s lends a share that another process keeps", lender->name);
        trainer->program.shared = trainer->program.previous = lent->previous;
        trainer->previous_shares++;
        trainer->lacks_share = false;
    }
    SIM_TRACE(borrower->name, "trainer %" PRIu32 " borrows from %s", trainer->local, lender->name);
    sim_cover("state borrowed");
}

/* NULL while no answer would come. */
static sim_process *answering_member(sim_trainer *trainer) {
    sim_data *data = &trainer->process->data;
    if (data->recovery.mode != RK_LIVE) {
        return NULL;
    }
    if (trainer->search_epoch != data->epoch->number) {
        trainer->search_epoch = data->epoch->number;
        trainer->search = rk_lender_search_begin(&data->recovery, &data->view.roster, sim_below(4));
    }
    sim_process *member = data->epoch->members[trainer->search.seat];
    bool answers = sim_epoch_flows(trainer->process, trainer->search.seat) && sim_running(member) &&
                   member->data.epoch == data->epoch && member->data.recovery.mode == RK_LIVE;
    return answers ? member : NULL;
}

/* For a share that nobody has, the library makes do with the state of any process. */
static void ask(const sim_event *event) {
    sim_trainer *trainer = sim_trainer_of(event);
    sim_data *data = &event->process->data;
    if (!trainer) {
        return;
    }
    sim_process *member = answering_member(trainer);
    bool wants_share = sim_job.processes > 1 && !has_previous(trainer) && !trainer->lacks_share;
    uint32_t local = wants_share ? trainer->previous_shares : RK_ANY_LOCAL_RANK;
    rk_lending answer =
        member ? rk_recovery_lending(&member->data.recovery, data->recovery.held.done, &local)
               : RK_LENDS_LATER;
    bool refused =
        member && !rk_lender_search_advance(&trainer->search, &data->view.roster, answer);
    if (refused && wants_share) {
        sim_cover("share of the boundary lost");
        trainer->lacks_share = true;
        trainer->search.refusals = 0;
    } else if (refused) {
        sim_cover("no lender found");
        rk_recovery_found_no_lender(&data->recovery);
    }
    if (answer != RK_LENDS_NOW) {
        sim_after(1 + (answer == RK_LENDS_NEVER ? sim_below(3) : sim_job.timeout / 20), *event);
    } else if (sim_one_in(2)) {
        sim_after(sim_delay(3, 30), *event); /* it was one chunk of several */
        sim_faults_moment(member, SIM_AT_LENDING);
    } else {
        take_from(trainer, &member->trainers[local]);
        trainer->state = SIM_IN_CALL;
    }
    sim_data_stir(event->process);
}

bool sim_live_state_borrow(sim_trainer *trainer) {
    const sim_data *data = &trainer->process->data;
    bool at_the_end = data->recovery.cursors[trainer->local].position == trainer->lenders_at;
    if (repeats_saved_step(trainer) || !trainer->program.loaded || trainer->has_state ||
        data->cannot_replay || (has_previous(trainer) && !at_the_end)) {
        return false;
    }
    trainer->state = SIM_BORROWING;
    sim_trainer_later(trainer, 0, ask);
    return true;
}
