#include "sim/live_state.h"

#include "sim/checks.h"
#include "sim/coverage.h"
#include "sim/data.h"
#include "sim/epoch.h"
#include "sim/faults.h"

static bool has_image_of_now(const sim_journal *journal) {
    return journal->image.end == journal->committed.end &&
           journal->done == RK_MAX(journal->image.end, journal->setup_count);
}

bool sim_live_state_is_here(const sim_process *process) {
    const sim_trainer *trainer = &process->trainer;
    bool in_trainer = trainer->state != SIM_EXITED && trainer->program.loaded && trainer->has_state;
    return in_trainer || (has_image_of_now(&process->data.journal) &&
                          process->data.recovery.role == RK_ROLE_ACTIVE);
}

void sim_live_state_load(sim_process *process) {
    sim_trainer *trainer = &process->trainer;
    const sim_journal *journal = &process->data.journal;
    trainer->has_state = trainer->has_previous = rk_recovery_loads_image(&process->data.recovery);
    trainer->program.shared = trainer->program.previous = 0;
    trainer->lenders_at = journal->done;
    if (trainer->has_state) {
        SIM_CHECK(has_image_of_now(journal), "%s loads an image that it lacks", process->name);
        sim_cover("image loaded");
        trainer->program.shared = trainer->program.previous = journal->image.shared;
    }
}

void sim_live_state_keep_image(sim_data *data) {
    data->journal.image = data->journal.committed;
    rk_recovery_add_image(&data->recovery, data->journal.image.step);
}

void sim_live_state_make_image(sim_process *process) {
    sim_data *data = &process->data;
    if (!sim_job.images_fit) {
        data->journal.image = (sim_checkpoint){0};
        rk_recovery_drop_image(&data->recovery);
    } else if (process->trainer.state == SIM_IN_CALL && process->trainer.program.loaded) {
        sim_live_state_keep_image(data);
    }
}

static void take_from(sim_process *borrower, const sim_process *lender) {
    sim_trainer *trainer = &borrower->trainer;
    const sim_program *lent = &lender->trainer.program;
    SIM_CHECK(lender->trainer.state == SIM_IN_CALL && lender->trainer.has_state,
              "%s lends while it computes, or what it has yet to borrow", lender->name);
    SIM_CHECK(borrower->data.journal.done == trainer->lenders_at,
              "a call has completed while %s borrows", borrower->name);
    SIM_CHECK(lent->saved_step == trainer->program.saved_step &&
                  lender->data.journal.done == borrower->data.journal.done,
              "%s lends the state of another step", lender->name);
    if (lender->data.recovery.role == RK_ROLE_RETIRING) {
        sim_cover("retiring member lends");
    }
    if (trainer->has_previous) {
        SIM_CHECK(lent->step == trainer->program.step && lent->shared == trainer->program.shared,
                  "%s has replayed to another state than %s has", borrower->name, lender->name);
        trainer->has_state = true;
    } else {
        trainer->program.shared = trainer->program.previous = lent->previous;
        trainer->has_previous = true;
    }
    SIM_TRACE(borrower->name, "borrows from %s", lender->name);
    sim_cover("state borrowed");
}

/* NULL while no answer would come. */
static sim_process *answering_member(sim_process *borrower) {
    sim_data *data = &borrower->data;
    sim_trainer *trainer = &borrower->trainer;
    if (data->recovery.mode != RK_LIVE) {
        return NULL;
    }
    if (trainer->search_epoch != data->epoch->number) {
        trainer->search_epoch = data->epoch->number;
        trainer->search = rk_lender_search_begin(&data->recovery, &data->view.roster, sim_below(4));
    }
    sim_process *member = data->epoch->members[trainer->search.seat];
    bool answers = sim_epoch_flows(borrower, trainer->search.seat) && sim_running(member) &&
                   member->data.epoch == data->epoch && member->data.recovery.mode == RK_LIVE;
    return answers ? member : NULL;
}

static void ask(const sim_event *event) {
    sim_process *borrower = event->process;
    sim_trainer *trainer = &borrower->trainer;
    sim_data *data = &borrower->data;
    if (event->number != trainer->session) {
        return;
    }
    sim_process *member = answering_member(borrower);
    uint32_t local = RK_ANY_LOCAL_RANK;
    rk_lending answer =
        member ? rk_recovery_lending(&member->data.recovery, data->recovery.held.done, &local)
               : RK_LENDS_LATER;
    if (member && !rk_lender_search_advance(&trainer->search, &data->view.roster, answer)) {
        sim_cover("no lender found");
        rk_recovery_found_no_lender(&data->recovery);
    }
    if (answer != RK_LENDS_NOW) {
        sim_after(1 + (answer == RK_LENDS_NEVER ? sim_below(3) : sim_job.timeout / 20), *event);
    } else if (sim_one_in(2)) {
        sim_after(sim_delay(3, 30), *event); /* it was one chunk of several */
        sim_faults_moment(member, SIM_AT_LENDING);
    } else {
        take_from(borrower, member);
        trainer->state = SIM_IN_CALL;
    }
    sim_data_stir(borrower);
}

bool sim_live_state_borrow(sim_process *process) {
    sim_trainer *trainer = &process->trainer;
    const rk_recovery *recovery = &process->data.recovery;
    bool at_the_end = recovery->cursors[0].position == trainer->lenders_at;
    if (!trainer->program.loaded || trainer->has_state || process->data.cannot_replay ||
        (trainer->has_previous && !at_the_end)) {
        return false;
    }
    trainer->state = SIM_BORROWING;
    sim_after(0, (sim_event){.run = ask, .process = process, .number = trainer->session});
    return true;
}
