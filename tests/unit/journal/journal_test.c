/* The journal beside a real recovery state, driven as the engine drives the two. */
#include "journal/journal.h"

#include <criterion/criterion.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/memory.h"

#define MIB ((uint64_t)1 << 20)
#define MEMORY (64 * MIB) /* the least that the setting allows; 31 MiB are the journal's */
#define ASSERT_OK(call) cr_assert_eq(call, REKNIT_OK, "%s", error.text)
#define ASSERT_HAS(text, part) cr_assert(strstr(text, part), "no \"%s\" in: %s", part, text)

enum {
    SLOT = 1
};

static rk_journal journal;
static rk_recovery recovery;
static rk_error error;
static int log_file;

static void open_journal(uint64_t memory) {
    rk_recovery_init(&recovery, 1);
    recovery.slot = SLOT;
    recovery.workers = RK_MAX_WORKERS;
    recovery.mode = RK_LIVE;
    recovery.held.has_history = true;
    ASSERT_OK(rk_journal_open(&journal, &recovery, memory, &error));
    journal.needed_from = journal.wanted_from = RK_NO_POSITION;
}

static void set_up(void) {
    log_file = memfd_create("log", 0);
    open_journal(MEMORY);
}

static void clean_up(void) {
    rk_journal_close(&journal);
}

TestSuite(journal, .init = set_up, .fini = clean_up, .timeout = 60);

/* Standard error is ours only during the call, so that a sanitizer's report can still be seen. */
static reknit_status take(uint64_t length, rk_span *span) {
    int saved = dup(STDERR_FILENO);
    dup2(log_file, STDERR_FILENO);
    reknit_status status = rk_journal_alloc(&journal, length, span, &error);
    dup2(saved, STDERR_FILENO);
    close(saved);
    return status;
}

static unsigned warnings(void) {
    char text[4096] = "";
    cr_assert_geq(pread(log_file, text, sizeof text - 1, 0), 0);
    unsigned count = 0;
    for (const char *at = text; (at = strstr(at, " unprotected ")); at++) {
        count++;
    }
    return count;
}

static bool holds(rk_span span, uint64_t length, uint8_t byte) {
    const uint8_t *bytes = rk_journal_bytes(&journal, span);
    return span.length == length && bytes[0] == byte && memcmp(bytes, bytes + 1, length - 1) == 0;
}

/* Its count is its position, and so is each byte of its result. */
static void add_call(rk_call_kind kind, const char *name, uint64_t length) {
    rk_entry entry = {.signature = {.kind = (uint8_t)kind, .count = recovery.held.done}};
    rk_signature_set_name(&entry.signature, name);
    ASSERT_OK(take(length, &entry.span));
    memset(rk_journal_bytes(&journal, entry.span), (uint8_t)recovery.held.done, length);
    rk_journal_append(&journal, &entry);
    rk_recovery_add_entry(&recovery, kind);
}

/* Takes the positions 0 and 1. */
static void add_setup(uint64_t length) {
    add_call(RK_CALL_BROADCAST, NULL, length);
    add_call(RK_CALL_LOAD, NULL, 0);
}

static void add_results(unsigned count, uint64_t length) {
    for (unsigned i = 0; i < count; i++) {
        add_call(RK_CALL_ALLREDUCE, NULL, length);
    }
}

static bool has_entry(uint64_t position, uint64_t length) {
    const rk_entry *entry = rk_journal_entry(&journal, position);
    return entry && entry->signature.count == position &&
           (length == 0 || holds(entry->span, length, (uint8_t)position));
}

/* Each byte of the shared part is the step, and of the local part one more. */
static reknit_status stage(uint8_t step, uint64_t shared, uint64_t local) {
    uint8_t *input = rk_allocate(local + shared + 1, 1);
    memset(input, step + 1, local);
    memset(input + local, step, shared);
    reknit_status status = rk_journal_stage(&journal, step, input, (rk_span){local, shared},
                                            (rk_span){0, local}, &error);
    free(input);
    if (status == REKNIT_OK) {
        rk_recovery_begin(&recovery, RK_CALL_CHECKPOINT);
        rk_recovery_stage_owners(&recovery, &(rk_slot_set){{local > 0 ? 1 << SLOT : 0}});
    }
    return status;
}

static void commit(void) {
    rk_journal_commit(&journal);
    rk_recovery_complete(&recovery, RK_CALL_CHECKPOINT, 0);
}

static void checkpoint(uint8_t step, uint64_t shared, uint64_t local) {
    ASSERT_OK(stage(step, shared, local));
    commit();
}

static bool is_checkpoint(const rk_checkpoint *kept, uint8_t step, uint64_t shared,
                          uint64_t local) {
    return kept->step == step && holds(rk_checkpoint_shared(kept), shared, step) &&
           holds(kept->locals[SLOT], local, (uint8_t)(step + 1));
}

static uint64_t used(void) {
    return rk_arena_used(&journal.arena);
}

static void roll_back(bool from_disk) {
    rk_roster roster = {.rollback = {.generation = 1,
                                     .from_disk = from_disk,
                                     .to.position = recovery.held.checkpoint}};
    rk_roster_resize(&roster, SLOT + 1);
    roster.slots[SLOT].member.incarnation = 1;
    cr_assert_eq(rk_recovery_follow(&recovery, &(rk_view){.incarnation = 1, .roster = roster}),
                 RK_STEP_ROLL_BACK);
    rk_roster_free(&roster);
    rk_journal_trim(&journal);
}

Test(journal, the_oldest_results_go_first_and_no_more_than_needed) {
    add_setup(MIB);
    checkpoint(1, 2 * MIB, MIB);
    add_results(6, 4 * MIB);
    cr_assert(has_entry(3, 4 * MIB));
    cr_assert_eq(warnings(), 0);

    add_results(2, 4 * MIB);
    for (uint64_t position = 2; position <= 11; position++) {
        cr_assert_eq(has_entry(position, 4 * MIB), position >= 5 && position <= 10);
    }
    cr_assert(has_entry(0, MIB));
    cr_assert(is_checkpoint(&journal.committed, 1, 2 * MIB, MIB));
}

Test(journal, eviction_is_reported_once_between_checkpoints) {
    add_setup(0);
    add_results(5, 8 * MIB);
    cr_assert_eq(warnings(), 1);
    checkpoint(1, 100, 0);
    add_results(5, 8 * MIB);
    cr_assert_eq(warnings(), 2);
}

Test(journal, results_that_someone_may_need_are_not_evicted) {
    add_setup(0);
    add_results(3, 8 * MIB);
    rk_span span;
    journal.needed_from = 2;
    cr_assert_eq(take(8 * MIB, &span), REKNIT_NO_MEMORY);
    journal.needed_from = RK_NO_POSITION;
    recovery.mode = RK_SYNCING;
    cr_assert_eq(take(8 * MIB, &span), REKNIT_NO_MEMORY);
    cr_assert(has_entry(2, 8 * MIB));
    recovery.mode = RK_LIVE;
    cr_assert_eq(take(25 * MIB, &span), REKNIT_NO_MEMORY);
    cr_assert(has_entry(4, 8 * MIB), "the newest stays");
}

Test(journal, results_that_a_replay_wants_go_only_for_what_cannot_wait) {
    add_setup(0);
    add_results(3, 8 * MIB);
    journal.wanted_from = 0;
    cr_assert_eq(rk_journal_charge(&journal, 8 * MIB, &error), REKNIT_NO_MEMORY);
    cr_assert(has_entry(2, 8 * MIB));
    add_results(1, 8 * MIB);
    cr_assert(!has_entry(2, 8 * MIB) && has_entry(3, 8 * MIB));
}

Test(journal, message_log_go_in_the_order_of_their_fetching_and_never_before) {
    add_setup(0);
    rk_message_stream *streams[3];
    for (uint32_t to = 0; to < RK_COUNT(streams); to++) {
        streams[to] = rk_message_log_stream(&journal.message_log, (rk_stream_id){1, SLOT, to});
    }
    for (uint64_t number = 0; number < 40; number++) {
        for (uint32_t to = 0; to < (number == 0 ? 3 : 2); to++) {
            rk_message message = {.cost = MIB};
            ASSERT_OK(take(MIB, &message.span));
            rk_message_log_add(&journal.message_log, streams[to], message);
            if (to < 2) {
                rk_message_log_mark_fetched(&journal.message_log, streams[to], number);
            }
        }
    }
    for (uint32_t to = 0; to < 2; to++) {
        cr_assert(!rk_message_stream_find(streams[to], 20) &&
                  rk_message_stream_find(streams[to], 30));
    }
    cr_assert(rk_message_stream_find(streams[2], 0));
    checkpoint(1, 0, 0);
    cr_assert_eq(used(), sizeof(rk_slot_set));
}

Test(journal, what_could_never_fit_costs_no_result) {
    add_setup(10 * MIB);
    add_results(3, MIB);
    rk_span span;
    cr_assert_eq(take(22 * MIB, &span), REKNIT_NO_MEMORY);
    ASSERT_HAS(error.text, "22.0 MiB does not fit beside the 10.0 MiB");
    ASSERT_HAS(error.text, "and has 64.0 MiB");
    cr_assert_eq(take(UINT64_MAX, &span), REKNIT_NO_MEMORY);
    cr_assert_eq(rk_journal_charge(&journal, UINT64_MAX, &error), REKNIT_NO_MEMORY);
    cr_assert(has_entry(2, MIB));
    cr_assert_eq(used(), 13 * MIB);
}

Test(journal, the_setting_that_a_refusal_names_is_enough) {
    add_setup(10 * MIB);
    cr_assert_eq(rk_journal_charge(&journal, 22 * MIB, &error), REKNIT_NO_MEMORY);
    ASSERT_HAS(error.text, "at least ");
    char *unit;
    double named = strtod(strstr(error.text, "at least ") + strlen("at least "), &unit);
    cr_assert_eq(strncmp(unit, " MiB", 4), 0, "%s", error.text);

    rk_journal_close(&journal);
    open_journal((uint64_t)(named * (double)MIB));
    add_setup(10 * MIB);
    ASSERT_OK(rk_journal_charge(&journal, 22 * MIB, &error));
    add_results(4, 22 * MIB);
}

Test(journal, a_refusal_in_setup_says_that_setup_is_kept) {
    add_call(RK_CALL_BROADCAST, NULL, 20 * MIB);
    rk_span span;
    cr_assert_eq(take(20 * MIB, &span), REKNIT_NO_MEMORY);
    ASSERT_HAS(error.text, "before load_checkpoint is kept for good");
}

Test(journal, endless_empty_results_stay_within_the_budget) {
    add_setup(0);
    uint64_t room = MIB / 16;
    ASSERT_OK(rk_journal_charge(&journal, journal.arena.budget - room, &error));
    add_results(3000, 0);
    cr_assert_leq(journal.results.capacity * sizeof(rk_entry), room);
    cr_assert_gt(recovery.held.done - recovery.held.oldest_result, 100);
    for (uint64_t position = 2; position < recovery.held.done; position++) {
        cr_assert_eq(has_entry(position, 0), position >= recovery.held.oldest_result);
    }
}

static bool give_back(void *context) {
    rk_span *span = context;
    bool had_any = span->length > 0;
    rk_arena_unref(&journal.arena, span);
    return had_any;
}

Test(journal, a_checkpoint_that_is_being_saved_stays_until_it_is_reclaimed) {
    add_setup(0);
    checkpoint(1, 12 * MIB, 0);
    rk_span saving = journal.committed.common;
    rk_span shared = rk_checkpoint_shared(&journal.committed);
    rk_arena_ref(&journal.arena, saving);
    journal.reclaim = give_back;
    journal.reclaim_context = &saving;
    checkpoint(2, 12 * MIB, 0);
    add_results(1, MIB);
    cr_assert(saving.length > 0 && holds(shared, 12 * MIB, 1));

    checkpoint(3, 12 * MIB, 0);
    cr_assert_eq(saving.length, 0);
    cr_assert_eq(stage(4, 20 * MIB, 0), REKNIT_NO_MEMORY);
}

Test(journal, a_staged_checkpoint_replaces_nothing_until_it_is_committed) {
    add_setup(100);
    checkpoint(1, 1000, 500);
    uint64_t after_the_first = used();
    add_results(2, 300);
    ASSERT_OK(stage(2, 1000, 500));
    cr_assert(is_checkpoint(&journal.committed, 1, 1000, 500) && has_entry(3, 300));
    cr_assert_eq(rk_slot_set_count(rk_journal_owners(&journal, &journal.staged)), 0);

    commit();
    cr_assert(is_checkpoint(&journal.committed, 2, 1000, 500) && has_entry(0, 100));
    cr_assert_null(rk_journal_entry(&journal, 4));
    cr_assert_eq(used(), after_the_first);
    add_results(1, 300);
    cr_assert(has_entry(6, 300));
}

Test(journal, a_checkpoint_that_does_not_fit_leaves_the_one_before) {
    add_setup(0);
    checkpoint(1, 8 * MIB, 8 * MIB);
    uint64_t before = used();
    cr_assert_eq(stage(2, 8 * MIB, 8 * MIB), REKNIT_NO_MEMORY);
    rk_journal_trim(&journal);
    cr_assert_eq(used(), before);
    cr_assert(is_checkpoint(&journal.committed, 1, 8 * MIB, 8 * MIB));
}

Test(journal, conforming_keeps_all_that_the_recovery_holds) {
    add_setup(100);
    checkpoint(1, 1000, 500);
    add_results(2, 300);
    ASSERT_OK(stage(2, 900, 400));
    rk_journal_trim(&journal);
    cr_assert(has_entry(0, 100) && has_entry(3, 300) && has_entry(4, 300));
    cr_assert(is_checkpoint(&journal.committed, 1, 1000, 500));
    cr_assert(is_checkpoint(&journal.staged, 2, 900, 400));
}

Test(journal, a_rollback_in_memory_leaves_the_setup_and_the_checkpoint) {
    add_setup(100);
    checkpoint(1, 1000, 500);
    uint64_t at_the_checkpoint = used();
    add_results(2, 300);
    ASSERT_OK(stage(2, 900, 400));
    roll_back(false);
    cr_assert_eq(used(), at_the_checkpoint);
    cr_assert(has_entry(0, 100) && is_checkpoint(&journal.committed, 1, 1000, 500));
    cr_assert_null(rk_journal_entry(&journal, 3));
    add_results(1, 200);
    cr_assert(has_entry(3, 200));
}

Test(journal, a_rollback_from_disk_leaves_nothing) {
    add_setup(100);
    checkpoint(1, 1000, 500);
    ASSERT_OK(take(700, &journal.committed.locals[RK_MAX_WORKERS - 1]));
    add_results(2, 300);
    ASSERT_OK(stage(2, 900, 400));
    roll_back(true);
    cr_assert_eq(used(), 0);
    cr_assert_null(rk_journal_entry(&journal, 0));
    add_setup(50);
    cr_assert(has_entry(0, 50));
}

static uint64_t find(const char *name, uint64_t from) {
    rk_signature signature = {0};
    rk_signature_set_name(&signature, name);
    return rk_journal_find_setup(&journal, &signature, from);
}

Test(journal, setup_is_found_by_name_anywhere_and_otherwise_in_order) {
    add_call(RK_CALL_BROADCAST, "seed", 8);
    add_call(RK_CALL_BROADCAST, NULL, 8);
    add_call(RK_CALL_ALLREDUCE, "scale", 8);
    add_call(RK_CALL_LOAD, NULL, 0);
    add_call(RK_CALL_ALLREDUCE, "loss", 8);
    cr_assert_eq(find("seed", 3), 0);
    cr_assert_eq(find("scale", 0), 2);
    cr_assert_eq(find("loss", 0), RK_NO_POSITION);
    cr_assert_eq(find(NULL, 0), 1);
    cr_assert_eq(find(NULL, 2), 3);
    cr_assert_eq(find(NULL, 4), RK_NO_POSITION);
}

Test(journal, half_full_leaves_room_for_the_next_checkpoint) {
    add_setup(0);
    checkpoint(1, 10 * MIB, 0);
    add_results(5, MIB);
    cr_assert_not(rk_journal_half_full(&journal));
    add_results(1, MIB);
    cr_assert(rk_journal_half_full(&journal));
    checkpoint(2, 10 * MIB, 0);
    cr_assert_not(rk_journal_half_full(&journal));
}

Test(journal, half_full_leaves_room_for_the_next_local_part) {
    add_setup(0);
    checkpoint(1, 100, 12 * MIB);
    while (!rk_journal_half_full(&journal)) {
        add_results(1, MIB);
    }
    ASSERT_OK(stage(2, 100, 12 * MIB));
    cr_assert(has_entry(3, MIB), "the checkpoint was due too late to spare the results");
}

Test(journal, an_unread_result_stays_while_lent_ones_ahead_of_it_make_room) {
    add_setup(0);
    recovery.held.boundary = true;
    for (int i = 0; i < 7; i++) {
        rk_entry entry = {.signature = {.kind = RK_CALL_ALLREDUCE, .count = recovery.held.done},
                          .flags = RK_FLAG_LENT_RESULT};
        ASSERT_OK(take(4 * MIB, &entry.span));
        memset(rk_journal_bytes(&journal, entry.span), (uint8_t)recovery.held.done, 4 * MIB);
        rk_journal_append(&journal, &entry);
        rk_recovery_add_entry(&recovery, RK_CALL_ALLREDUCE);
    }
    journal.needed_from = 2;
    journal.needed_until = 3;
    rk_span borrowed;
    ASSERT_OK(take(4 * MIB, &borrowed));
    cr_assert(has_entry(2, 4 * MIB));
    cr_assert(rk_journal_entry(&journal, 3)->flags & RK_ENTRY_DROPPED);
    cr_assert_eq(warnings(), 0);
    rk_arena_unref(&journal.arena, &borrowed);
}
