#include "team.h"

#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "serial.h"

/* Criterion reports even an assertion that holds to its runner, which is too slow for each move. */
#define REQUIRE(condition) ((condition) ? (void)0 : fail(#condition))

static void fail(const char *what) {
    cr_assert_fail("%s", what);
}

team team_create(uint32_t size) {
    team ranks = {.size = size, .members = rk_allocate(size, sizeof(member))};
    for (uint32_t rank = 0; rank < size; rank++) {
        ranks.members[rank].collective = rk_collective_create();
    }
    return ranks;
}

void team_destroy(team *ranks) {
    for (uint32_t rank = 0; rank < ranks->size; rank++) {
        rk_collective_destroy(ranks->members[rank].collective);
        free(ranks->members[rank].result);
    }
    free(ranks->members);
}

reknit_status member_allocate(void *context, size_t length, uint8_t **result, rk_error *error) {
    member *self = context;
    void *memory = NULL;
    if (length > 1U << 30 || (length > 0 && posix_memalign(&memory, 64, length) != 0)) {
        return RK_FAIL(error, REKNIT_NO_MEMORY, "no room for %zu bytes", length);
    }
    free(self->result);
    *result = self->result = memory ? memset(memory, 0xa5, length) : NULL;
    self->result_length = length;
    self->allocations++;
    return REKNIT_OK;
}

static void start(team *ranks, uint32_t rank, rk_signature signature) {
    member *self = &ranks->members[rank];
    rk_collective_call call = {.signature = signature,
                               .rank = rank,
                               .size = ranks->size,
                               .input = self->input,
                               .input_length = self->input_length,
                               .flags = self->flags,
                               .allocate = member_allocate,
                               .context = self};
    rk_error error;
    REQUIRE(rk_collective_start(self->collective, &call, &error) == REKNIT_OK);
    self->started = true;
    REQUIRE(rk_collective_done(self->collective) == (ranks->size == 1));
    if (ranks->size > 1) {
        uint32_t peer = 0;
        self->offering = rk_collective_next_send(self->collective, &self->offer);
        REQUIRE(self->offering && self->offer.peer == (rank + 1) % ranks->size);
        REQUIRE(rk_collective_next_receive(self->collective, &peer));
        REQUIRE((peer + 1) % ranks->size == rank);
    }
}

static bool move_sender(team *ranks, uint32_t rank) {
    member *self = &ranks->members[rank];
    rk_piece piece;
    bool offering = rk_collective_next_send(self->collective, &piece);
    if (!self->offering) {
        self->offering = offering;
        self->offer = piece;
        return offering;
    }
    REQUIRE(offering && piece.peer == self->offer.peer && piece.flags == self->offer.flags);
    REQUIRE(piece.bytes == self->offer.bytes && piece.length == self->offer.length);
    REQUIRE(!rk_collective_done(self->collective));
    if (!self->offer_taken && ranks->zero_copy && piece.zero_copy &&
        self->unread_count < MAX_UNREAD) {
        self->unread[self->unread_count++] = piece;
    } else if (!self->offer_taken) {
        return false;
    }
    rk_collective_sent(self->collective);
    self->offering = self->offer_taken = false;
    self->pieces_sent++;
    self->bytes_sent += piece.length;
    self->longest_piece = RK_MAX(self->longest_piece, piece.length);
    self->left_the_ring |= piece.peer != (rank + 1) % ranks->size;
    return true;
}

static bool take_piece(member *sender, uint32_t receiver, rk_piece *piece) {
    if (sender->unread_count > 0 && sender->unread[0].peer == receiver) {
        *piece = sender->unread[0];
        memmove(sender->unread, sender->unread + 1, --sender->unread_count * sizeof *piece);
        /* A rank that is done may have changed its input. */
        bool in_input = (uintptr_t)piece->bytes - (uintptr_t)sender->input < sender->input_length;
        REQUIRE(!in_input || !rk_collective_done(sender->collective));
        return true;
    }
    if (!sender->offering || sender->offer_taken || sender->offer.peer != receiver) {
        return false;
    }
    *piece = sender->offer;
    sender->offer_taken = true;
    return true;
}

static bool move_receiver(team *ranks, uint32_t rank) {
    member *self = &ranks->members[rank];
    rk_error error;
    if (self->arriving) {
        self->arriving = false;
        REQUIRE(rk_collective_received(self->collective, self->arriving_flags, &error) ==
                REKNIT_OK);
        return true;
    }
    uint32_t peer = 0;
    rk_piece piece;
    if (!rk_collective_next_receive(self->collective, &peer) ||
        !take_piece(&ranks->members[peer], rank, &piece)) {
        return false;
    }
    uint8_t *place = NULL;
    uint8_t *again = NULL;
    REQUIRE(rk_collective_place(self->collective, piece.length, &place, &error) == REKNIT_OK);
    REQUIRE(rk_collective_place(self->collective, piece.length, &again, &error) == REKNIT_OK);
    REQUIRE(place == again);
    memcpy(place, piece.bytes, piece.length);
    self->arriving = true;
    self->arriving_flags = piece.flags;
    return true;
}

static void reset(team *ranks) {
    for (uint32_t rank = 0; rank < ranks->size; rank++) {
        member *self = &ranks->members[rank];
        *self = (member){.collective = self->collective,
                         .input = self->input,
                         .input_length = self->input_length,
                         .flags = self->flags,
                         .result = self->result};
    }
}

static uint32_t run(team *ranks, rk_signature signature, uint64_t seed, uint32_t absent) {
    reset(ranks);
    uint32_t halves = 2 * ranks->size; /* a sender and a receiver for each rank */
    RK_ASSERT(halves > 0);
    /* The first half that can move does, searching from a random one or from a favourite. */
    uint32_t favourite = (uint32_t)(next_random(&seed) % halves);
    bool biased = next_random(&seed) % 2;
    ranks->zero_copy = next_random(&seed) % 2;
    for (bool moved = true; moved;) {
        uint64_t first = biased && next_random(&seed) % 8 ? favourite : next_random(&seed) % halves;
        moved = false;
        for (uint32_t i = 0; i < halves && !moved; i++) {
            uint32_t half = (uint32_t)((first + i) % halves);
            uint32_t rank = half / 2;
            if (ranks->members[rank].started) {
                moved = half % 2 ? move_sender(ranks, rank) : move_receiver(ranks, rank);
            } else if (rank != absent) {
                start(ranks, rank, signature);
                moved = true;
            }
        }
    }
    uint32_t done = 0;
    for (uint32_t rank = 0; rank < ranks->size; rank++) {
        done += rank != absent && rk_collective_done(ranks->members[rank].collective);
    }
    return done;
}

void team_run(team *ranks, rk_signature signature, uint64_t seed) {
    cr_assert_eq(run(ranks, signature, seed, UINT32_MAX), ranks->size,
                 "%s hangs on %u ranks, seed %llu", rk_signature_describe(&signature).text,
                 ranks->size, (unsigned long long)seed);
    uint8_t flags = 0;
    for (uint32_t rank = 0; rank < ranks->size; rank++) {
        flags |= ranks->members[rank].flags;
    }
    const member *first = &ranks->members[0];
    for (uint32_t rank = 0; rank < ranks->size; rank++) {
        const member *self = &ranks->members[rank];
        REQUIRE(self->allocations == 1 && rk_collective_flags(self->collective) == flags);
        REQUIRE(self->result_length == first->result_length);
        REQUIRE(!first->result || memcmp(self->result, first->result, first->result_length) == 0);
    }
}

uint32_t team_run_without(team *ranks, rk_signature signature, uint32_t absent) {
    return run(ranks, signature, absent, absent);
}
