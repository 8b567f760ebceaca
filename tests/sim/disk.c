#include "sim/disk.h"

#include <inttypes.h>
#include <string.h>

#include "base/text.h"
#include "sim/calls.h"
#include "sim/checks.h"
#include "sim/coverage.h"
#include "sim/data.h"
#include "sim/epoch.h"
#include "sim/faults.h"
#include "sim/live_state.h"
#include "sim/sidecar.h"
#include "sim/store.h"

/* A checkpoint's files, or those that one member is about to write. */
typedef struct files {
    struct files *next;
    rk_saved_id id;
    bool has_common;
    sim_entry setup[SIM_MAX_SETUP];
    uint64_t setup_count;
    sim_checkpoint checkpoint; /* `held` says which local files there are */
    bool committed;
    bool damaged;
    bool of_earlier_job;
} files;

static struct {
    files *first; /* the newest */
    int64_t full_until;
} disk;

static int64_t latency(void) {
    return sim_delay(sim_job.timeout / 10, 2 * sim_job.timeout);
}

static bool is_older(const rk_saved_id *a, const rk_saved_id *b) {
    if (a->generation != b->generation) {
        return a->generation < b->generation;
    }
    return a->position != b->position ? a->position < b->position : a->epoch < b->epoch;
}

/* Where the checkpoint is, or belongs. */
static files **place_of(const rk_saved_id *id) {
    files **place = &disk.first;
    while (*place && is_older(id, &(*place)->id)) {
        place = &(*place)->next;
    }
    return place;
}

static files *find(const rk_saved_id *id) {
    files *found = *place_of(id);
    return found && !is_older(&found->id, id) ? found : NULL;
}

static void commit_if_complete(files *saved) {
    if (!saved->has_common || saved->checkpoint.held != saved->checkpoint.owners) {
        return;
    }
    SIM_TRACE("disk", "commits call %" PRIu64 " of generation %" PRIu64, saved->id.position,
              saved->id.generation);
    saved->committed = true;
    while (saved->next && (!saved->next->committed || saved->next->damaged)) {
        saved->next = saved->next->next;
    }
    if (saved->next) {
        /* Nothing fences a replaced ring off the disk, so it may prune what its successors need. */
        bool replaced = saved->id.generation < sim_store_roster()->rollback.generation;
        sim_truth.disk_pruned |= saved->next->next && replaced;
        saved->next->next = NULL;
    }
}

static void store_files(files *written) {
    files *saved = find(&written->id);
    if (!saved) {
        files **place = place_of(&written->id);
        written->next = *place;
        *place = saved = written;
    }
    SIM_CHECK(saved->checkpoint.shared == written->checkpoint.shared,
              "two checkpoints share a name on disk");
    if (written->has_common) {
        saved->has_common = true;
        saved->checkpoint.steps_made = written->checkpoint.steps_made;
    }
    for (uint32_t slot = 0; slot < sim_job.workers; slot++) {
        if (written->checkpoint.held & sim_bit(slot)) {
            sim_checkpoint_keep(&saved->checkpoint, slot, written->checkpoint.local[slot]);
        }
    }
    commit_if_complete(saved);
}

static files *files_of(const sim_journal *journal, const sim_checkpoint *checkpoint,
                       uint64_t generation) {
    files *made = sim_allocate(sizeof *made);
    made->id = (rk_saved_id){generation, checkpoint->end, checkpoint->epoch, checkpoint->step};
    made->checkpoint = *checkpoint;
    made->setup_count = journal->setup_count;
    memcpy(made->setup, journal->entries, sizeof made->setup);
    return made;
}

/* The event's number is the writer's incarnation. An evicted member leaves its files unwritten. */
static void finish_write(const sim_event *event) {
    rk_recovery *recovery = &event->process->data.recovery;
    files *written = event->item;
    bool has_room = sim_now >= disk.full_until;
    if (recovery->status.incarnation != event->number) {
        return;
    }
    if (has_room) {
        store_files(written);
    } else {
        sim_cover("write to disk failed");
    }
    rk_recovery_saved(recovery, written->id.position, has_room);
    sim_sidecar_publish(event->process);
    sim_faults_moment(event->process, SIM_AT_SAVED);
}

void sim_disk_save(sim_process *process) {
    sim_data *data = &process->data;
    uint32_t own = sim_bit((uint32_t)data->recovery.slot);
    files *written = files_of(&data->journal, &data->journal.committed, data->recovery.generation);
    written->has_common = rk_round_is_chief(&data->recovery);
    written->checkpoint.held &= own;
    if (!written->has_common && !written->checkpoint.held) {
        rk_recovery_saved(&data->recovery, written->id.position, true);
        return;
    }
    sim_after(latency(), (sim_event){.run = finish_write,
                                     .process = process,
                                     .item = written,
                                     .number = data->recovery.status.incarnation});
    sim_faults_moment(process, SIM_AT_SAVE);
}

/* What the trainers give as the boundary's lent state, and how far they have come from there. */
static uint64_t export_boundary(const sim_process *process, uint32_t *steps_made) {
    const sim_program *first = &process->trainers[0].program;
    SIM_EACH_TRAINER (trainer, process) {
        SIM_CHECK(sim_live_state_can_be_read(trainer),
                  "%s is to save the state of a trainer that computes, or has none", process->name);
        SIM_CHECK(trainer->program.step == first->step,
                  "%s is to save the state of trainers that wait in different calls",
                  process->name);
    }
    *steps_made = first->step - process->data.journal.committed.step;
    return *steps_made > 0 ? first->previous : first->shared;
}

void sim_disk_rescue(sim_process *process) {
    sim_data *data = &process->data;
    const sim_journal *journal = &data->journal;
    rk_rescue wanted;
    if (!rk_recovery_take_rescue(&data->recovery, &wanted)) {
        return;
    }
    bool of_image = sim_job.live_state && wanted.checkpoint == journal->image.end;
    const sim_checkpoint *checkpoint = of_image ? &journal->image : &journal->committed;
    SIM_CHECK(checkpoint->end == wanted.checkpoint, "%s lacks what it is to save", process->name);
    uint32_t steps_made = checkpoint->steps_made;
    if (sim_job.live_state && wanted.common) {
        uint64_t lent = of_image ? checkpoint->shared : export_boundary(process, &steps_made);
        if (steps_made > 0 && !of_image && !sim_job.steps_repeatable) {
            rk_recovery_cannot_save_boundary(&data->recovery, wanted.checkpoint);
            return;
        }
        if (rk_processes_wait_for_message(&data->recovery) && !of_image) {
            sim_cover("saved at a message");
        }
        if (journal->staged.end > 0 && !of_image) {
            sim_cover("saved from inside a boundary");
        }
        SIM_CHECK(lent == checkpoint->shared, "%s saves the state of another step", process->name);
        sim_cover(of_image ? "image saved at a notice" : "trainer's state saved at a notice");
    }
    files *written = files_of(journal, checkpoint, data->recovery.generation);
    written->id.epoch = data->recovery.status.epoch;
    written->has_common = wanted.common;
    written->checkpoint.steps_made = steps_made;
    written->checkpoint.held &= sim_bits(&wanted.parts);
    sim_after(latency(), (sim_event){.run = finish_write,
                                     .process = process,
                                     .item = written,
                                     .number = data->recovery.status.incarnation});
}

/* Why a scan passes over this checkpoint, or NULL. */
static const char *flaw_of(const files *saved, const rk_rollback *rollback) {
    if (!saved->committed) {
        return "torn checkpoint passed over";
    }
    if (saved->id.generation > rollback->inherited.generation &&
        saved->id.generation < rollback->generation && saved->id.position > rollback->to.position) {
        return "void checkpoint passed over";
    }
    return saved->damaged ? "damaged checkpoint passed over" : NULL;
}

static files *newest_valid(const rk_rollback *rollback) {
    files *saved = disk.first;
    while (saved && flaw_of(saved, rollback)) {
        saved = saved->next;
    }
    return saved;
}

rk_saved_id sim_disk_newest(void) {
    const files *saved = newest_valid(&sim_store_roster()->rollback);
    return saved ? saved->id : (rk_saved_id){0};
}

static void finish_scan(const sim_event *event) {
    static const rk_error all_damaged = {"every checkpoint on disk is damaged"};
    const files *valid = newest_valid(event->item);
    rk_disk_scan scan = {.last_generation = disk.first ? disk.first->id.generation : 0};
    bool any_damaged = false;
    for (const files *saved = disk.first; saved && saved != valid; saved = saved->next) {
        sim_cover(flaw_of(saved, event->item));
        any_damaged |= saved->damaged;
    }
    if (valid) {
        scan.newest = valid->id;
        /* Jobs that are given the same credentials have one identity. */
        scan.of_this_job = !valid->of_earlier_job || sim_job.workers % 2 == 0;
        rk_text_copy(scan.environment, sizeof scan.environment,
                     sim_environment(sim_job.earlier_job == SIM_OTHER_MODEL));
    }
    sim_truth.disk_was_empty |= !valid;
    event->process->control.scanning = false;
    rk_member_scanned(event->process->control.member,
                      !valid && any_damaged ? REKNIT_FAILED : REKNIT_OK, &scan, &all_damaged);
    sim_sidecar_wake(event->process);
}

static void after_wait(int64_t delay, sim_event event) {
    sim_truth_disturb(delay);
    sim_after(delay, event);
}

void sim_disk_scan(sim_process *process, const rk_rollback *rollback) {
    SIM_CHECK(!process->control.scanning, "%s has two scans under way", process->name);
    process->control.scanning = true;
    rk_rollback *copy = sim_allocate(sizeof *copy);
    *copy = *rollback;
    after_wait(latency(), (sim_event){.run = finish_scan, .process = process, .item = copy});
}

static void fill_journal(sim_data *data, const files *saved) {
    SIM_CHECK(!saved->of_earlier_job, "a job is given the set-up results of an earlier one");
    for (uint64_t position = 0; position < saved->setup_count; position++) {
        sim_data_add_entry(data, position, saved->setup[position]);
    }
    sim_data_add_shared(data, &saved->checkpoint);
    uint32_t slot = (uint32_t)data->recovery.slot;
    uint32_t wanted = sim_bit(slot) | sim_replicas_held_by(&data->view.roster, slot);
    for (uint32_t owner = 0; owner < sim_job.workers; owner++) {
        if (wanted & saved->checkpoint.owners & sim_bit(owner)) {
            sim_data_add_local(data, owner, saved->checkpoint.local[owner]);
        }
    }
}

static void finish_load(const sim_event *event) {
    sim_process *process = event->process;
    sim_data *data = &process->data;
    if (data->epoch != event->item) {
        return;
    }
    const rk_rollback *rollback = &data->view.roster.rollback;
    bool inherited = rk_recovery_needs_inherited(&data->recovery, &data->view);
    const files *saved = find(inherited ? &rollback->inherited : &rollback->to);
    if (saved && saved->committed && !saved->damaged) {
        if (inherited) {
            data->journal.inherited = saved->checkpoint;
            sim_cover(data->epoch->number == 1 ? "resumed from an earlier job"
                                               : "inherited checkpoint read again");
        } else {
            fill_journal(data, saved);
        }
        if (!inherited && sim_job.live_state) {
            rk_recovery_restored_boundary(&data->recovery);
            sim_live_state_keep_image(data);
            data->journal.image.steps_made = saved->checkpoint.steps_made;
        }
        sim_data_go_live(process);
        sim_faults_moment(process, SIM_AT_ROLLBACK);
    } else {
        rk_recovery_fail(&data->recovery, REKNIT_FAILED,
                         "the checkpoint on disk is damaged or gone");
    }
    sim_data_stir(process);
}

void sim_disk_load(sim_process *process) {
    int64_t delay = latency();
    if (sim_job.scenario == SIM_ROUGH && sim_one_in(10)) {
        sim_cover("read from disk hangs");
        delay += 3 * RK_STALL_TIMEOUTS * sim_job.timeout;
    }
    after_wait(delay,
               (sim_event){.run = finish_load, .process = process, .item = process->data.epoch});
}

void sim_disk_full_until(int64_t time) {
    disk.full_until = time;
}

void sim_disk_damage_newest(void) {
    files *saved = newest_valid(&sim_store_roster()->rollback);
    if (saved) {
        saved->damaged = sim_truth.disk_damaged = true;
    }
}

void sim_disk_begin(void) {
    memset(&disk, 0, sizeof disk);
    if (sim_job.earlier_job != SIM_NO_JOB) {
        sim_journal journal = sim_journal_of_earlier_job();
        disk.first = files_of(&journal, &journal.committed, 1 + sim_below(3));
        disk.first->has_common = disk.first->committed = disk.first->of_earlier_job = true;
    }
}
