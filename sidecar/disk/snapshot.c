#include "disk/snapshot.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/text.h"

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
        .rollback = roster->rollback,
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
                                  .rollback = roster->rollback,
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
