#include "journal/journal.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/copy.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/text.h"
#include "protocol/recovery/live_state.h"

#define MIB ((uint64_t)1 << 20)

/* An entry's share of its array, which doubles as it grows and keeps evicted items for a while. */
#define ENTRY_COST (4 * sizeof(rk_entry))

struct rk_journal_owner {
    rk_recovery *recovery;
};

/* Code, TLS, socket buffers and page tables. */
static uint64_t reserve_for(uint64_t memory) {
    return 32 * MIB + memory / 64;
}

uint64_t rk_journal_setting_for(uint64_t budget) {
    return budget + reserve_for(budget + budget / 32 + 32 * MIB);
}

reknit_status rk_journal_open(rk_journal *journal, rk_recovery *recovery, uint64_t memory,
                              rk_error *error) {
    RK_ASSERT(memory > reserve_for(memory));
    *journal = (rk_journal){.held = &recovery->held, .memory_setting = memory};
    RK_TRY(rk_arena_open(&journal->arena, memory - reserve_for(memory), error));
    journal->owner = rk_allocate(1, sizeof *journal->owner);
    journal->owner->recovery = recovery;
    return REKNIT_OK;
}

static uint64_t entry_count(const rk_entries *entries) {
    return entries->end - entries->first;
}

/* A small one would free nothing. */
static bool is_lent(const rk_entry *entry) {
    return (entry->flags & (RK_FLAG_LENT_RESULT | RK_ENTRY_DROPPED)) == RK_FLAG_LENT_RESULT &&
           entry->span.length >= MIB / 16;
}

static void drop_first(rk_journal *journal, rk_entries *entries) {
    rk_entry *entry = &entries->items[entries->first++];
    entries->lent_bytes -= is_lent(entry) ? entry->span.length : 0;
    if (entries == &journal->results) {
        journal->result_bytes -= entry->span.length + ENTRY_COST;
    }
    rk_arena_unref(&journal->arena, &entry->span);
}

static void drop_all(rk_journal *journal, rk_entries *entries) {
    while (entry_count(entries) > 0) {
        drop_first(journal, entries);
    }
    entries->first = entries->end = entries->lent_from = 0;
}

static void drop_checkpoint(rk_journal *journal, rk_checkpoint *checkpoint) {
    rk_arena_unref(&journal->arena, &checkpoint->common);
    for (size_t slot = 0; slot < RK_MAX_WORKERS; slot++) {
        if (checkpoint->locals[slot].length > 0) {
            rk_arena_unref(&journal->arena, &checkpoint->locals[slot]);
        }
    }
    checkpoint->step = 0;
    checkpoint->inherited = (rk_inherited){0};
}

static void copy_checkpoint(rk_journal *journal, rk_checkpoint *to, const rk_checkpoint *from) {
    drop_checkpoint(journal, to);
    *to = *from;
    rk_arena_ref(&journal->arena, to->common);
    for (size_t slot = 0; slot < RK_MAX_WORKERS; slot++) {
        rk_arena_ref(&journal->arena, to->locals[slot]);
    }
}

static void drop_image(rk_journal *journal) {
    if (journal->at_image.common.length > 0) {
        drop_checkpoint(journal, &journal->at_image);
        rk_arena_unref(&journal->arena, &journal->image);
    }
}

void rk_journal_keep_image(rk_journal *journal, rk_span *image) {
    drop_image(journal);
    copy_checkpoint(journal, &journal->at_image, &journal->committed);
    journal->image = *image;
    *image = (rk_span){0};
}

/* The recovery state gives up each of these whole, or not at all. */
void rk_journal_trim(rk_journal *journal) {
    const rk_journal_state *held = journal->held;
    if (held->setup_count == 0) {
        drop_all(journal, &journal->setup);
    }
    if (held->oldest_result == held->done) {
        drop_all(journal, &journal->results);
    }
    if (held->image == 0) {
        drop_image(journal);
    }
    /* A history with no checkpoint may begin with an inherited one. */
    if (held->checkpoint == 0 && !held->has_history) {
        drop_checkpoint(journal, &journal->committed);
    } else if (held->image > 0 && held->checkpoint == held->image &&
               journal->committed.common.offset != journal->at_image.common.offset) {
        copy_checkpoint(journal, &journal->committed, &journal->at_image); /* a rollback */
    }
    if (!held->staged) {
        drop_checkpoint(journal, &journal->staged);
    }
}

uint64_t rk_journal_segment(const rk_journal *journal) {
    const rk_journal_state *held = journal->held;
    return held->has_history && held->setup_ended ? rk_resume_position(held) : 0;
}

rk_message_log *rk_journal_message_log(rk_journal *journal, uint64_t segment) {
    if (segment == 0) {
        return &journal->setup_message_log;
    }
    return segment == rk_journal_segment(journal) ? &journal->message_log : NULL;
}

void rk_journal_drop_message_log(rk_journal *journal) {
    rk_message_log_clear(&journal->setup_message_log, &journal->arena);
    rk_message_log_clear(&journal->message_log, &journal->arena);
}

void rk_journal_close(rk_journal *journal) {
    rk_journal_drop_message_log(journal);
    free(journal->owner);
    free(journal->setup.items);
    free(journal->results.items);
    rk_arena_close(&journal->arena);
}

static bool evict_one(rk_journal *journal) {
    const rk_journal_state *held = journal->held;
    bool was_whole =
        held->oldest_result == rk_resume_position(held) && !journal->message_log.has_evicted;
    if (rk_recovery_evict(journal->owner->recovery,
                          RK_MIN(journal->needed_from, journal->wanted_from))) {
        drop_first(journal, &journal->results);
    } else if (!rk_message_log_evict(&journal->message_log, &journal->arena)) {
        return false;
    }
    if (was_whole) {
        rk_log(RK_WARN, "unprotected",
               RK_FIELDS(RK_NUMBER("slot", journal->owner->recovery->slot),
                         RK_NUMBER("journal_limit_bytes", journal->arena.budget)),
               "The journal is full, so until the next checkpoint a loss rolls every rank back. "
               "Checkpoint when checkpoint_due is set, or raise the memory setting.");
    }
    return true;
}

static uint64_t hash_of(const rk_journal *journal, rk_span bytes) {
    return XXH3_64bits(rk_journal_bytes(journal, bytes), bytes.length);
}

bool rk_journal_is_dropped_result(const rk_journal *journal, const rk_entry *entry, rk_span bytes) {
    uint64_t hash = hash_of(journal, bytes);
    return memcmp(&hash, rk_journal_bytes(journal, entry->span), sizeof hash) == 0;
}

static bool replace_by_hash(rk_journal *journal, rk_entries *entries, rk_entry *entry) {
    rk_span result = rk_entry_result(entry, journal->owner->recovery);
    uint64_t trailer = entry->span.length - result.length;
    uint64_t hash;
    rk_span span;
    if (!rk_arena_alloc(&journal->arena, sizeof hash + trailer, &span)) {
        return false;
    }
    hash = hash_of(journal, result);
    memcpy(rk_journal_bytes(journal, span), &hash, sizeof hash);
    memcpy(rk_journal_bytes(journal, span) + sizeof hash,
           rk_journal_bytes(journal, result) + result.length, trailer);
    entries->lent_bytes -= entry->span.length;
    journal->result_bytes -= entries == &journal->results ? entry->span.length - span.length : 0;
    rk_arena_unref(&journal->arena, &entry->span);
    entry->span = span;
    entry->flags |= RK_ENTRY_DROPPED;
    return true;
}

/* `first` is the position of the first entry. Those from needed_from to `unread_end` stay, as a
 * trainer has yet to read them. So does the newest, as another member may have been paused just
 * short of it. */
static bool drop_lent_among(rk_journal *journal, rk_entries *entries, uint64_t first,
                            uint64_t unread_end) {
    uint64_t end = RK_MIN(first + entry_count(entries), journal->held->done - 1);
    entries->lent_from = RK_MAX(entries->lent_from, first);
    for (uint64_t at = entries->lent_from; entries->lent_bytes > 0 && at < end; at++) {
        rk_entry *entry = &entries->items[entries->first + at - first];
        if (!is_lent(entry)) {
            entries->lent_from += at == entries->lent_from;
        } else if (at < journal->needed_from || at >= unread_end) {
            return replace_by_hash(journal, entries, entry);
        }
    }
    return false;
}

static bool drop_lent_setup(rk_journal *journal) {
    return drop_lent_among(journal, &journal->setup, 0, RK_NO_POSITION);
}

/* Between a pause and the end of its transfers, a member keeps what it has reported. */
static bool drop_lent(rk_journal *journal) {
    const rk_journal_state *held = journal->held;
    rk_recovery *recovery = journal->owner->recovery;
    if (recovery->mode != RK_LIVE && held->has_history) {
        return false;
    }
    /* A newcomer's journal may be full of results that its trainer has yet to come to, while that
     * needs room to borrow earlier ones. It can borrow those too. */
    if (drop_lent_setup(journal) ||
        (held->boundary &&
         drop_lent_among(journal, &journal->results, held->oldest_result, journal->needed_until))) {
        return true;
    }
    if (journal->image.length == 0 || rk_recovery_loads_image(recovery)) {
        return false;
    }
    rk_recovery_drop_image(recovery);
    drop_image(journal);
    return true;
}

static uint64_t bookkeeping(const rk_journal *journal) {
    return (entry_count(&journal->setup) + entry_count(&journal->results) + 1) * ENTRY_COST +
           rk_message_log_overhead(&journal->setup_message_log) +
           rk_message_log_overhead(&journal->message_log);
}

/* What the next checkpoint frees, and may be evicted before. */
static uint64_t evictable_bytes(const rk_journal *journal) {
    return journal->result_bytes + journal->message_log.bytes +
           rk_message_log_overhead(&journal->message_log);
}

static uint64_t kept_bytes(const rk_journal *journal) {
    return rk_arena_used(&journal->arena) + bookkeeping(journal) - evictable_bytes(journal);
}

bool rk_journal_could_fit(const rk_journal *journal, uint64_t bytes) {
    uint64_t kept = kept_bytes(journal);
    return kept <= journal->arena.budget && bytes <= journal->arena.budget - kept;
}

static uint64_t committed_bytes(const rk_journal *journal) {
    uint64_t bytes = journal->committed.common.length;
    const rk_slot_set *held = &journal->held->local_held;
    /* Every call asks, so this skips the slots that are not held eight at a time. */
    for (size_t slot = 0; slot < journal->owner->recovery->workers;
         slot += held->bits[slot / 8] ? 1 : 8) {
        bytes += journal->committed.locals[slot].length;
    }
    return bytes;
}

/* So that the size which a refusal names does not fail at a later call. The next checkpoint is
 * staged beside the last. Before the first, a call's input and result each stand for the model, and
 * two checkpoints with their local parts and replicas may take eight times that. */
static uint64_t room_for_checkpoints(const rk_journal *journal, uint64_t in_use) {
    bool is_known = journal->committed.common.length > 0 || journal->staged.step > 0;
    return is_known ? committed_bytes(journal) : 4 * in_use;
}

/* A result or checkpoint is made while the one before it is kept, and an input leads to both. An
 * input's `length` is only what it takes beyond the room that earlier inputs have left. */
static reknit_status refuse(const rk_journal *journal, uint64_t length, bool is_input,
                            uint64_t held, rk_error *error) {
    uint64_t bounded = RK_MIN(length, UINT64_MAX / 8);
    uint64_t needed = is_input ? 3 * (bounded + held) : 2 * bounded + held;
    needed += is_input ? 0 : room_for_checkpoints(journal, bounded + held);
    needed = rk_journal_setting_for(needed + 4 * MIB);
    bool setup_grew = !journal->held->setup_ended && entry_count(&journal->setup) > 0;
    return RK_FAIL(error, REKNIT_NO_MEMORY,
                   "%s does not fit beside the %s that the sidecar must keep: with room for "
                   "checkpoints it needs a memory setting of at least %s, and has %s%s",
                   rk_text_bytes(length).text, rk_text_bytes(held).text, rk_text_bytes(needed).text,
                   rk_text_bytes(journal->memory_setting).text,
                   setup_grew ? ". Every result before load_checkpoint is kept for good" : "");
}

/* Takes a span, or with none charges the length. Either way the entries must still fit as well. */
static bool try_to_obtain(rk_journal *journal, uint64_t length, rk_span *span) {
    rk_arena *arena = &journal->arena;
    uint64_t entries = bookkeeping(journal);
    if (!rk_arena_charge(arena, entries)) {
        return false;
    }
    bool obtained = span ? rk_arena_alloc(arena, length, span) : rk_arena_charge(arena, length);
    rk_arena_refund(arena, entries);
    return obtained;
}

static reknit_status obtain_by_evicting(rk_journal *journal, uint64_t length, rk_span *span,
                                        rk_error *error) {
    do {
        if (try_to_obtain(journal, length, span)) {
            return REKNIT_OK;
        }
    } while (length <= journal->arena.budget && drop_lent(journal));
    uint64_t kept = kept_bytes(journal);
    /* Results are not given up for something that could never fit. */
    if (!rk_journal_could_fit(journal, length)) {
        return refuse(journal, length, !span, kept, error);
    }
    while (!try_to_obtain(journal, length, span)) {
        if (!evict_one(journal)) {
            return refuse(journal, length, !span, kept + evictable_bytes(journal), error);
        }
    }
    return REKNIT_OK;
}

static reknit_status obtain(rk_journal *journal, uint64_t length, rk_span *span, rk_error *error) {
    reknit_status status;
    do {
        status = obtain_by_evicting(journal, length, span, error);
    } while (status != REKNIT_OK && journal->reclaim && journal->reclaim(journal->reclaim_context));
    return status;
}

reknit_status rk_journal_alloc(rk_journal *journal, uint64_t length, rk_span *span,
                               rk_error *error) {
    if (obtain(journal, length, span, error) == REKNIT_OK) {
        return REKNIT_OK;
    }
    journal->wanted_from = RK_NO_POSITION;
    return obtain(journal, length, span, error);
}

reknit_status rk_journal_charge(rk_journal *journal, uint64_t bytes, rk_error *error) {
    return obtain(journal, bytes, NULL, error);
}

void rk_journal_append(rk_journal *journal, const rk_entry *entry) {
    rk_entries *entries = &journal->setup;
    if (journal->held->setup_ended) {
        entries = &journal->results;
        journal->result_bytes += entry->span.length + ENTRY_COST;
    }
    if (entries->first > entry_count(entries)) {
        memmove(entries->items, entries->items + entries->first,
                entry_count(entries) * sizeof *entry);
        entries->end -= entries->first;
        entries->first = 0;
    }
    entries->items = rk_grow(entries->items, &entries->capacity, entries->end + 1, sizeof *entry);
    entries->items[entries->end++] = *entry;
    entries->lent_bytes += is_lent(entry) ? entry->span.length : 0;
}

const rk_entry *rk_journal_entry(const rk_journal *journal, uint64_t position) {
    const rk_journal_state *held = journal->held;
    RK_ASSERT(entry_count(&journal->setup) == held->setup_count);
    RK_ASSERT(entry_count(&journal->results) == held->done - held->oldest_result);
    if (position < held->setup_count) {
        return &journal->setup.items[position];
    }
    if (position < held->oldest_result || position >= held->done) {
        return NULL;
    }
    return &journal->results.items[journal->results.first + position - held->oldest_result];
}

uint64_t rk_journal_find_setup(const rk_journal *journal, const rk_signature *signature,
                               uint64_t from) {
    for (uint64_t position = signature->key ? 0 : from; position < journal->setup.end; position++) {
        if (journal->setup.items[position].signature.key == signature->key) {
            return position;
        }
    }
    return RK_NO_POSITION;
}

rk_slot_set *rk_journal_owners(const rk_journal *journal, const rk_checkpoint *checkpoint) {
    RK_ASSERT(checkpoint->common.length >= sizeof(rk_slot_set));
    return (rk_slot_set *)rk_journal_bytes(journal, checkpoint->common);
}

rk_span rk_checkpoint_shared(const rk_checkpoint *checkpoint) {
    if (checkpoint->common.length == 0) {
        return (rk_span){0};
    }
    return (rk_span){checkpoint->common.offset + sizeof(rk_slot_set),
                     checkpoint->common.length - sizeof(rk_slot_set)};
}

reknit_status rk_journal_stage(rk_journal *journal, uint64_t step, const uint8_t *input,
                               rk_span shared, rk_span local, rk_error *error) {
    rk_checkpoint *staged = &journal->staged;
    rk_span *own = &staged->locals[journal->owner->recovery->slot];
    RK_ASSERT(staged->common.length == 0);
    staged->step = step;
    RK_TRY(rk_journal_alloc(journal, sizeof(rk_slot_set) + shared.length, &staged->common, error));
    RK_TRY(rk_journal_alloc(journal, local.length, own, error));
    *rk_journal_owners(journal, staged) = (rk_slot_set){0};
    rk_copy(rk_journal_bytes(journal, rk_checkpoint_shared(staged)), input + shared.offset,
            shared.length);
    rk_copy(rk_journal_bytes(journal, *own), input + local.offset, local.length);
    return REKNIT_OK;
}

void rk_journal_commit(rk_journal *journal) {
    drop_all(journal, &journal->results);
    rk_message_log_clear(&journal->message_log, &journal->arena);
    drop_checkpoint(journal, &journal->committed);
    journal->committed = journal->staged;
    journal->staged = (rk_checkpoint){0};
    while (drop_lent_setup(journal)) {
    }
}

uint64_t rk_journal_fixed_bytes(const rk_journal *journal) {
    uint64_t bytes = journal->setup_message_log.bytes + 3 * committed_bytes(journal);
    for (size_t i = 0; i < journal->setup.end; i++) {
        bytes += journal->setup.items[i].span.length + ENTRY_COST;
    }
    return bytes - journal->setup.lent_bytes;
}

bool rk_journal_half_full(const rk_journal *journal) {
    uint64_t lent = journal->held->boundary ? journal->results.lent_bytes : 0;
    /* The next checkpoint is staged beside this one, and will be about as large. */
    uint64_t others = kept_bytes(journal) + committed_bytes(journal);
    return others + 2 * (evictable_bytes(journal) - lent) >= journal->arena.budget;
}
