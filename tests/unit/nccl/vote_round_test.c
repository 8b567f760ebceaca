/* All the members are ranks of one sidecar, so their fetches need no link. */
#include "nccl/vote_round.h"

#include <criterion/criterion.h>

#define ASSERT_OK(call) cr_assert_eq(call, REKNIT_OK, "%s", error.text)

enum {
    MOST_MEMBERS = 13,
    ROUNDS = 20,
    MOST_TURNS = 100000,
    WORLD = 0,
    GROUP = 7
};

static rk_journal journal;
static rk_recovery recovery;
static rk_message_transport *transport;
static rk_vote_round rounds[MOST_MEMBERS];
static rk_error error;

static void set_up(void) {
    rk_recovery_init(&recovery, 1);
    recovery.slot = recovery.seat = 0;
    recovery.workers = 1;
    recovery.processes = MOST_MEMBERS;
    ASSERT_OK(rk_journal_open(&journal, &recovery, 256 << 20, &error));
    transport = rk_transport_create(&journal, &recovery, NULL);
}

TestSuite(vote_round, .init = set_up, .timeout = 60);

static void create(uint64_t group, uint32_t size) {
    uint32_t ranks[MOST_MEMBERS];
    for (uint32_t member = 0; member < size; member++) {
        ranks[member] = size - 1 - member;
    }
    for (uint32_t own = 0; own < size; own++) {
        rounds[own] =
            rk_vote_round_create(transport, &journal, (rk_voters){group, ranks, size, own});
    }
}

static void destroy(uint32_t size) {
    for (uint32_t own = 0; own < size; own++) {
        rk_vote_round_destroy(&rounds[own]);
    }
}

/* Each vote has a bit for its member, and one for its round. */
static void take_turn(rk_vote_round *round) {
    const rk_voters *voters = &round->voters;
    uint64_t this_round = 1U << round->counted;
    bool moved = false;
    if (!round->is_open) {
        rk_vote_round_open(round, &(rk_signature){0}, 0);
    } else if (!round->has_cast) {
        rk_vote_round_cast(
            round, &(rk_nccl_vote){.offer = 1U << voters->own, .offer_inverted = this_round});
    } else {
        ASSERT_OK(rk_vote_round_drive(round, &moved, &error));
        cr_assert(round->is_open || (round->all.offer == (1U << voters->size) - 1 &&
                                     round->all.offer_inverted == this_round));
    }
}

static void vote_in_random_order(uint64_t group, uint32_t size) {
    uint64_t taken = journal.arena.taken_bytes;
    uint32_t chance = size;
    create(group, size);
    for (uint32_t turn = 0, finished = 0; finished < size; turn++) {
        cr_assert_lt(turn, MOST_TURNS, "%u members hang", size);
        chance = chance * 1664525 + 1013904223;
        rk_vote_round *round = &rounds[(chance >> 16) % size];
        if (round->counted < ROUNDS) {
            take_turn(round);
            finished += round->counted == ROUNDS;
        }
    }
    size_t pending;
    rk_transport_pending_fetches(transport, &pending);
    cr_assert(pending == 0 && journal.arena.taken_bytes == taken);
    destroy(size);
}

Test(vote_round, every_member_counts_all_votes_of_a_round_and_none_of_another) {
    for (uint32_t size = 1; size <= MOST_MEMBERS; size++) {
        vote_in_random_order(WORLD, size);
        vote_in_random_order(GROUP, size);
    }
}

Test(vote_round, the_worlds_members_have_few_peers) {
    create(WORLD, 9);
    cr_assert_eq(rounds[0].peers, 4);
    destroy(9);
}

Test(vote_round, every_member_of_a_group_knows_who_is_missing) {
    create(GROUP, 6);
    for (uint32_t turn = 0; turn < 5 * 10; turn++) {
        take_turn(&rounds[turn % 5]);
    }
    for (uint32_t own = 0; own < 5; own++) {
        uint32_t member;
        cr_assert(rk_vote_round_missing(&rounds[own], &member) && member == 5);
    }
    destroy(6);
}

Test(vote_round, nobody_counts_a_round_in_which_one_votes_on_another_call) {
    create(WORLD, 5);
    for (uint32_t own = 0; own < 5; own++) {
        rk_vote_round_open(&rounds[own], &(rk_signature){.count = own == 2}, 0);
        rk_vote_round_cast(&rounds[own], &(rk_nccl_vote){0});
    }
    bool failed[5] = {false};
    for (uint32_t turn = 0; turn < 5 * 10; turn++) {
        uint32_t own = turn % 5;
        bool moved = false;
        failed[own] =
            failed[own] || rk_vote_round_drive(&rounds[own], &moved, &error) == REKNIT_MISMATCH;
        cr_assert(rounds[own].is_open);
    }
    cr_assert(failed[2] && failed[3]);
    destroy(5);
}
