#include "disk/snapshot.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/text.h"
#include "protocol/placement.h"

static rk_bytes bytes_of(const rk_journal *journal, rk_span span) {
    return (rk_bytes){rk_journal_bytes(journal, span), span.length};
}

static void hold(rk_snapshot *snapshot, rk_journal *journal, rk_span span) {
    rk_arena_ref(&journal->arena, span);
    snapshot->held[snapshot->held_count++] = span;
}

static void take_common(rk_snapshot *snapshot, rk_journal *journal, const rk_recovery *recovery,
                        const rk_roster *roster, const rk_checkpoint *checkpoint) {
    size_t count = recovery->held.setup_count;
    uint32_t workers = roster->slot_count;
    snapshot->setup = rk_allocate(count, sizeof *snapshot->setup);
    for (size_t i = 0; i < count; i++) {
        const rk_entry *entry = rk_journal_entry(journal, i);
        hold(snapshot, journal, entry->span);
        snapshot->setup[i] = (rk_saved_entry){
            .signature = entry->signature,
            .contributors = rk_entry_contributors(entry, journal->arena.base, recovery),
            .result = bytes_of(journal, rk_entry_result(entry, recovery))};
    }
    hold(snapshot, journal, checkpoint->common);
    rk_text_copy(snapshot->environment, sizeof snapshot->environment, roster->environment);
    snapshot->contribution.common = &snapshot->common;
    snapshot->common =
        (rk_saved_common){.workers = workers,
                          .environment = snapshot->environment,
                          .local_owners = *rk_journal_owners(journal, checkpoint),
                          .shared = bytes_of(journal, rk_checkpoint_shared(checkpoint)),
                          .setup = snapshot->setup,
                          .setup_count = count};
}

/* The workers that contribute to this epoch's calls share the image, in the order of their slots.
 */
static void take_share(rk_disk_contribution *own, const rk_slot_set *contributors) {
    own->shares = rk_slot_set_count(contributors);
    for (uint32_t slot = 0; slot < own->slot; slot++) {
        own->share += rk_slot_set_has(contributors, slot);
    }
}

static rk_saved_id id_of(const rk_recovery *recovery, uint64_t position,
                         const rk_checkpoint *checkpoint) {
    return (rk_saved_id){.generation = recovery->generation,
                         .position = position,
                         .epoch = recovery->status.epoch,
                         .step = checkpoint->step};
}

static void take_image(rk_snapshot *snapshot, const rk_image_layout *layout,
                       const rk_image_source *source) {
    snapshot->contribution.image = layout ? *layout : (rk_image_layout){0};
    rk_write_guard_init(&snapshot->guard, source);
    if (snapshot->contribution.image.length == 0) {
        rk_write_guard_end_source(&snapshot->guard);
    }
}

rk_snapshot *rk_snapshot_take(rk_journal *journal, const rk_recovery *recovery,
                              const rk_roster *roster, bool is_chief, const rk_image_layout *layout,
                              const rk_image_source *source) {
    rk_span local = journal->committed.locals[recovery->slot];
    rk_snapshot *snapshot = rk_allocate(1, sizeof *snapshot);
    rk_disk_contribution *own = &snapshot->contribution;
    *own = (rk_disk_contribution){
        .id = id_of(recovery, recovery->held.checkpoint, &journal->committed),
        .slot = (uint32_t)recovery->slot,
        .local = local.length > 0 ? &snapshot->local : NULL};
    take_share(own, &recovery->contributors);
    take_image(snapshot, layout, source);
    if (!is_chief && !own->local && own->image.length == 0) {
        free(snapshot);
        return NULL;
    }
    snapshot->held = rk_allocate(recovery->held.setup_count + 2, sizeof(rk_span));
    snapshot->local = bytes_of(journal, local);
    hold(snapshot, journal, local);
    if (is_chief) {
        take_common(snapshot, journal, recovery, roster, &journal->committed);
    }
    return snapshot;
}

rk_snapshot *rk_snapshot_take_files(rk_journal *journal, const rk_recovery *recovery,
                                    const rk_roster *roster, const rk_rescue *files,
                                    const rk_image_layout *layout, const rk_image_source *source) {
    const rk_checkpoint *checkpoint =
        files->checkpoint == recovery->held.checkpoint ? &journal->committed : &journal->at_image;
    rk_snapshot *snapshot = rk_allocate(1, sizeof *snapshot);
    rk_disk_contribution *own = &snapshot->contribution;
    snapshot->replicas = rk_allocate(roster->slot_count, sizeof *snapshot->replicas);
    snapshot->held =
        rk_allocate(recovery->held.setup_count + 1 + roster->slot_count, sizeof(rk_span));
    *own = (rk_disk_contribution){.id = id_of(recovery, files->checkpoint, checkpoint),
                                  .slot = (uint32_t)recovery->slot,
                                  .replicas = snapshot->replicas,
                                  .shares = 1};
    take_image(snapshot, layout, source);
    for (uint32_t slot = 0; slot < roster->slot_count; slot++) {
        rk_span part = checkpoint->locals[slot];
        if (rk_slot_set_has(&files->parts, slot) && part.length > 0) {
            hold(snapshot, journal, part);
            snapshot->replicas[own->replica_count++] =
                (rk_saved_local){slot, bytes_of(journal, part)};
        }
    }
    if (files->common) {
        take_common(snapshot, journal, recovery, roster, checkpoint);
    }
    return snapshot;
}

void rk_snapshot_cancel(rk_snapshot *snapshot, rk_journal *journal) {
    rk_write_guard_cancel(&snapshot->guard);
    while (snapshot->held_count > 0) {
        rk_arena_unref(&journal->arena, &snapshot->held[--snapshot->held_count]);
    }
}

void rk_snapshot_release(rk_snapshot *snapshot, rk_journal *journal) {
    rk_snapshot_cancel(snapshot, journal);
    free(snapshot->held);
    free(snapshot->setup);
    free(snapshot->replicas);
    free(snapshot);
}

typedef struct {
    rk_journal *journal;
    rk_recovery *recovery;
    const rk_roster *roster;
    const rk_plan *plan;
    const rk_saved_id *id;
    bool inherited; /* so it is no part of the history that the recovery state counts */
} restorer;

static reknit_status place_entry(void *context, const rk_saved_entry *saved, uint8_t **place,
                                 rk_error *error) {
    const restorer *self = context;
    rk_journal *journal = self->journal;
    uint32_t workers = self->roster->slot_count;
    bool partial = rk_slot_set_count(&saved->contributors) != workers;
    rk_entry entry = {.signature = saved->signature, .flags = partial ? RK_ENTRY_PARTIAL : 0};
    rk_call_kind kind = saved->signature.kind;
    if ((kind == RK_CALL_ALLREDUCE || kind == RK_CALL_BROADCAST) &&
        saved->result.length < rk_signature_bytes(&saved->signature)) {
        entry.flags |= RK_FLAG_LENT_RESULT | RK_ENTRY_DROPPED; /* only its hash was saved */
    }
    RK_TRY(rk_journal_alloc(
        journal, saved->result.length + rk_entry_trailer_length(entry.flags, self->recovery),
        &entry.span, error));
    rk_entry_write_trailer(&entry, journal->arena.base, self->recovery, NULL, &saved->contributors);
    rk_journal_append(journal, &entry);
    rk_recovery_add_entry(self->recovery, entry.signature.kind);
    *place = rk_journal_bytes(journal, entry.span);
    return REKNIT_OK;
}

static reknit_status place_shared(void *context, const rk_slot_set *owners, uint64_t length,
                                  uint8_t **place, rk_error *error) {
    const restorer *self = context;
    rk_journal *journal = self->journal;
    rk_checkpoint *checkpoint = &journal->committed;
    RK_TRY(rk_journal_alloc(journal, sizeof *owners + length, &checkpoint->common, error));
    checkpoint->step = self->id->step;
    *rk_journal_owners(journal, checkpoint) = *owners;
    if (!self->inherited) {
        rk_recovery_add_checkpoint(self->recovery, self->plan, owners);
    }
    *place = rk_journal_bytes(journal, rk_checkpoint_shared(checkpoint));
    return REKNIT_OK;
}

static reknit_status place_local(void *context, uint32_t slot, uint64_t length, uint8_t **place,
                                 rk_error *error) {
    const restorer *self = context;
    rk_journal *journal = self->journal;
    RK_TRY(rk_journal_alloc(journal, length, &journal->committed.locals[slot], error));
    if (!self->inherited) {
        rk_recovery_add_local(self->recovery, slot);
    }
    *place = rk_journal_bytes(journal, journal->committed.locals[slot]);
    return REKNIT_OK;
}

/* The local parts of which this slot keeps a replica. */
static void add_replicas(const rk_roster *roster, uint32_t slot, rk_slot_set *parts) {
    for (uint32_t owner = 0; owner < roster->slot_count; owner++) {
        uint32_t holders[RK_MAX_WORKERS];
        for (uint32_t i = rk_placement_holders(roster, owner, holders); i > 0; i--) {
            if (holders[i - 1] == slot && !roster->slots[owner].dropped) {
                rk_slot_set_add(parts, owner);
            }
        }
    }
}

reknit_status rk_snapshot_restore(rk_journal *journal, rk_recovery *recovery, const char *directory,
                                  const rk_roster *roster, const rk_plan *plan,
                                  rk_image_layout *layout, rk_disk_image **image, rk_error *error) {
    bool inherited = plan->checkpoint == 0;
    const rk_saved_id *id = inherited ? &roster->rollback.inherited : &roster->rollback.to;
    restorer self = {journal, recovery, roster, plan, id, inherited};
    rk_disk_reader reader = {&self, inherited ? NULL : place_entry, place_shared, place_local};
    rk_slot_set parts = {0};
    rk_slot_set_add(&parts, (uint32_t)recovery->slot);
    if (!inherited) {
        add_replicas(roster, (uint32_t)recovery->slot, &parts);
    }
    RK_TRY(rk_disk_read(directory, id, &parts, &reader, error));
    return image ? rk_disk_image_open(directory, id, layout, image, error) : REKNIT_OK;
}
