#include <criterion/criterion.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/gathered.h"
#include "base/memory.h"
#include "collectives/algorithm.h"
#include "serial.h"
#include "team.h"

enum {
    POOL_BYTES = 24 << 20,
    PERIOD = 251, /* of the pool, in elements; a prime, so that a misplaced chunk shows */
    STRIDE = 17   /* between two ranks' inputs in the pool */
};

static const uint32_t sizes[] = {1, 2, 3, 4, 7, 10, 13};

/* Every input is a window on it. It is read-only, so a write to an input would crash the test. */
static uint8_t *pool;

/* Unless `rough`, floats are such that no order of operations rounds. */
static uint64_t pool_element(rk_signature signature, bool rough, uint64_t random) {
    if (signature.type == REKNIT_BOOL) {
        bool conjunction =
            signature.op == REKNIT_PROD || signature.op == REKNIT_MIN || signature.op == REKNIT_AND;
        return (random % 8 == 0) != conjunction;
    }
    if (signature.type < REKNIT_FLOAT16) {
        return signature.op == REKNIT_PROD ? random | 1 : random;
    }
    double magnitude =
        signature.op == REKNIT_PROD ? ldexp(1, (int)(random % 3) - 1) : (double)(random % 15 + 1);
    magnitude = rough ? 1000.0 / (double)(random % 9973 + 1) : magnitude;
    return serial_encode(signature.type, random >> 63 ? -magnitude : magnitude);
}

static void fill_pool(rk_signature signature, bool rough, size_t length) {
    if (!pool) {
        pool = mmap(NULL, POOL_BYTES, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    }
    size_t filled = PERIOD * rk_type_size(signature.type);
    length += filled;
    cr_assert(length <= POOL_BYTES && mprotect(pool, POOL_BYTES, PROT_READ | PROT_WRITE) == 0);
    uint64_t random = length;
    for (size_t i = 0; i < PERIOD; i++) {
        set_element(signature.type, pool, i, pool_element(signature, rough, next_random(&random)));
    }
    for (; filled < length; filled *= 2) {
        memcpy(pool + filled, pool, RK_MIN(filled, length - filled));
    }
    cr_assert(mprotect(pool, POOL_BYTES, PROT_READ) == 0);
}

/* In an ALLGATHERV the ranks take turns through `rows`, which ends with SIZE_MAX. */
static size_t rows_of(rk_signature signature, const size_t *rows, uint32_t rank) {
    if (signature.kind == RK_CALL_ALLGATHERV) {
        size_t turns = 1;
        while (rows[turns] != SIZE_MAX) {
            turns++;
        }
        return rows[rank % turns];
    }
    return signature.kind == RK_CALL_BROADCAST ? rank == signature.root
                                               : signature.kind < RK_CALL_BARRIER;
}

static void give_inputs(team *ranks, rk_signature signature, const size_t *rows, bool rough) {
    size_t element = rk_type_size(signature.type);
    size_t longest = 0;
    for (uint32_t rank = 0; rank < ranks->size; rank++) {
        ranks->members[rank].input_length =
            rows_of(signature, rows, rank) * signature.count * element;
        longest = RK_MAX(longest, ranks->members[rank].input_length);
    }
    fill_pool(signature, rough, longest);
    for (uint32_t rank = 0; rank < ranks->size; rank++) {
        member *self = &ranks->members[rank];
        self->input = self->input_length ? pool + (size_t)rank * STRIDE % PERIOD * element : NULL;
        self->flags = (uint8_t)(rank + 7 >= ranks->size ? 1U << rank % 7 : 0);
    }
}

static bool is_reduced(const team *ranks, rk_signature signature) {
    const member *first = &ranks->members[0];
    reknit_type type = signature.type;
    if (first->result_length != first->input_length) {
        return false;
    }
    for (size_t i = 0; i < RK_MIN(signature.count, (size_t)PERIOD); i++) {
        uint64_t due = element_at(type, first->input, i);
        for (uint32_t rank = 1; rank < ranks->size; rank++) {
            due = serial_combine(type, signature.op, due,
                                 element_at(type, ranks->members[rank].input, i));
        }
        due = signature.op == REKNIT_AVG ? serial_divide(type, due, ranks->size) : due;
        if (element_at(type, first->result, i) != due) {
            return false;
        }
    }
    /* The inputs repeat, so the result must. */
    size_t period = PERIOD * rk_type_size(type);
    return signature.count <= PERIOD ||
           memcmp(first->result, first->result + period, first->result_length - period) == 0;
}

/* Whether the result is the inputs in rank order, after the lengths if it `has_lengths`. */
static bool is_joined(const team *ranks, bool has_lengths) {
    const member *first = &ranks->members[0];
    rk_buffer due = {0};
    for (uint32_t rank = 0; has_lengths && rank < rk_gathered_blocks_offset(ranks->size) / 8;
         rank++) {
        rk_put_u64(&due, rank < ranks->size ? ranks->members[rank].input_length : 0);
    }
    for (uint32_t rank = 0; rank < ranks->size; rank++) {
        rk_put_bytes(&due, ranks->members[rank].input, ranks->members[rank].input_length);
    }
    bool same = first->result_length == due.length &&
                (!due.data || memcmp(first->result, due.data, due.length) == 0);
    rk_buffer_free(&due);
    return same;
}

static void check(team *ranks, rk_signature signature, const size_t *rows) {
    static uint64_t seed;
    give_inputs(ranks, signature, rows, false);
    team_run(ranks, signature, ++seed);
    bool gathers = signature.kind == RK_CALL_ALLGATHER || signature.kind == RK_CALL_ALLGATHERV;
    bool right = signature.kind == RK_CALL_ALLREDUCE ? is_reduced(ranks, signature)
                                                     : is_joined(ranks, gathers);
    cr_assert(right, "%s is wrong on %u ranks, seed %llu", rk_signature_describe(&signature).text,
              ranks->size, (unsigned long long)seed);
}

static void for_each_size(void (*test)(team *)) {
    for (size_t i = 0; i < RK_COUNT(sizes); i++) {
        team ranks = team_create(sizes[i]);
        test(&ranks);
        team_destroy(&ranks);
    }
}

static void assert_log_depth(const team *ranks) {
    for (uint32_t rank = 0; rank < ranks->size; rank++) {
        cr_assert_eq(ranks->members[rank].pieces_sent, (size_t)ceil(log2(ranks->size)));
    }
}

static void assert_ring(const team *ranks, size_t most_bytes) {
    bool ring = true;
    for (uint32_t rank = 0; rank < ranks->size; rank++) {
        const member *self = &ranks->members[rank];
        ring &= !self->left_the_ring && self->pieces_sent >= ranks->size - 1 &&
                self->longest_piece <= RK_CHUNK_BYTES && self->bytes_sent <= most_bytes;
    }
    cr_assert(ring);
}

static size_t small_count(const team *ranks, reknit_type type) {
    return RK_SMALL_TOTAL_BYTES / ranks->size / rk_type_size(type);
}

static rk_signature call_of(rk_call_kind kind, reknit_type type, size_t count) {
    return (rk_signature){.kind = (uint8_t)kind, .type = (uint8_t)type, .count = count};
}

static void every_type_and_operator(team *ranks) {
    for (reknit_type type = REKNIT_BOOL; type <= REKNIT_FLOAT64; type++) {
        const size_t counts[] = {0, 1, 37, small_count(ranks, type) + 1};
        for (reknit_op op = REKNIT_SUM; op <= REKNIT_XOR; op++) {
            for (size_t i = 0; is_defined(type, op) && i < RK_COUNT(counts); i++) {
                rk_signature signature = call_of(RK_CALL_ALLREDUCE, type, counts[i]);
                signature.op = (uint8_t)op;
                check(ranks, signature, NULL);
            }
        }
    }
}

Test(allreduce, every_type_and_operator) {
    for_each_size(every_type_and_operator);
}

static void allreduce_around_thresholds(team *ranks) {
    size_t small = small_count(ranks, REKNIT_INT64);
    check(ranks, call_of(RK_CALL_ALLREDUCE, REKNIT_INT64, small), NULL);
    assert_log_depth(ranks);
    size_t lap = (size_t)ranks->size * RK_CHUNK_BYTES / 8; /* one chunk for each rank */
    const size_t counts[] = {small + 1, lap, lap + 1, 2 * lap + 1,
                             ranks->size < 5 ? 7 * lap - 3 : lap - 1};
    for (size_t i = 0; i < RK_COUNT(counts); i++) {
        rk_signature signature = call_of(RK_CALL_ALLREDUCE, REKNIT_INT64, counts[i]);
        signature.op = REKNIT_AVG;
        check(ranks, signature, NULL);
        assert_ring(ranks, 2 * counts[i] * 8);
    }
}

Test(allreduce, is_log_depth_when_small_and_a_ring_when_large) {
    for_each_size(allreduce_around_thresholds);
}

static void same_bits(team *ranks) {
    const size_t counts[] = {999, small_count(ranks, REKNIT_FLOAT32) + 999};
    for (size_t i = 0; i < RK_COUNT(counts); i++) {
        rk_signature signature = call_of(RK_CALL_ALLREDUCE, REKNIT_FLOAT32, counts[i]);
        give_inputs(ranks, signature, NULL, true);
        team_run(ranks, signature, 0);
        /* Only a small call adds in rank order, which shows that the order matters here. */
        cr_assert(ranks->size < 3 || is_reduced(ranks, signature) == (i == 0));
        uint8_t *first = memcpy(rk_allocate(counts[i], 4), ranks->members[0].result, counts[i] * 4);
        for (uint64_t seed = 1; seed < 20; seed++) {
            team_run(ranks, signature, seed);
            cr_assert(memcmp(ranks->members[0].result, first, counts[i] * 4) == 0);
        }
        free(first);
    }
}

Test(allreduce, bits_do_not_depend_on_the_interleaving) {
    for_each_size(same_bits);
}

static void broadcast_from_every_root(team *ranks) {
    static const size_t counts[] = {0,
                                    1,
                                    1001,
                                    RK_SMALL_BROADCAST_BYTES,
                                    RK_SMALL_BROADCAST_BYTES + 1,
                                    RK_CHUNK_BYTES,
                                    2 * RK_CHUNK_BYTES + 5};
    for (size_t i = 0; i < RK_COUNT(counts); i++) {
        rk_signature signature = call_of(RK_CALL_BROADCAST, REKNIT_UINT8, counts[i]);
        for (; signature.root < ranks->size; signature.root++) {
            check(ranks, signature, NULL);
        }
        if (counts[i] <= RK_SMALL_BROADCAST_BYTES) {
            assert_log_depth(ranks);
        } else {
            assert_ring(ranks, counts[i]);
        }
    }
}

Test(broadcast, from_every_root) {
    for_each_size(broadcast_from_every_root);
}

static void allgather_around_thresholds(team *ranks) {
    size_t small = small_count(ranks, REKNIT_UINT8);
    const size_t counts[] = {0, 1, 13, small, small + 1, RK_CHUNK_BYTES + 3};
    for (size_t i = 0; i < RK_COUNT(counts); i++) {
        check(ranks, call_of(RK_CALL_ALLGATHER, REKNIT_UINT8, counts[i]), NULL);
        if (counts[i] <= small) {
            assert_log_depth(ranks);
        } else {
            assert_ring(ranks, counts[i] * (ranks->size - 1));
        }
    }
}

Test(allgather, equal_lengths) {
    for_each_size(allgather_around_thresholds);
}

static void uneven_lengths(team *ranks) {
    size_t small = small_count(ranks, REKNIT_UINT8);
    rk_signature bytes = call_of(RK_CALL_ALLGATHERV, REKNIT_UINT8, 1);
    check(ranks, bytes, (size_t[]){0, SIZE_MAX});
    check(ranks, bytes, (size_t[]){small, SIZE_MAX});
    assert_log_depth(ranks);
    check(ranks, bytes, (size_t[]){5, 0, small, 1, SIZE_MAX});
    assert_log_depth(ranks);
    check(ranks, bytes, (size_t[]){small + 1, SIZE_MAX});
    check(ranks, call_of(RK_CALL_ALLGATHERV, REKNIT_INT16, 0), (size_t[]){4, SIZE_MAX});
    for (int repeat = 0; repeat < 4; repeat++) {
        check(ranks, bytes, (size_t[]){3, 2 * RK_CHUNK_BYTES + 1, 0, small + 1, small, SIZE_MAX});
    }
}

Test(allgather, uneven_lengths) {
    for_each_size(uneven_lengths);
}

Test(collective, moves_every_type) {
    team ranks = team_create(3);
    for (reknit_type type = REKNIT_BOOL; type <= REKNIT_FLOAT64; type++) {
        for (rk_call_kind kind = RK_CALL_BROADCAST; kind <= RK_CALL_ALLGATHERV; kind++) {
            check(&ranks, call_of(kind, type, 3), (size_t[]){2, 40001, 0, SIZE_MAX});
            check(&ranks, call_of(kind, type, 90001), (size_t[]){1, 0, SIZE_MAX});
        }
    }
    team_destroy(&ranks);
}

static void barriers(team *ranks) {
    for (rk_call_kind kind = RK_CALL_BARRIER; kind < RK_CALL_KINDS; kind++) {
        check(ranks, call_of(kind, REKNIT_BOOL, kind == RK_CALL_CHECKPOINT ? UINT64_MAX : 0), NULL);
        assert_log_depth(ranks);
    }
}

Test(collective, calls_without_data_are_barriers) {
    for_each_size(barriers);
}

static void missing_rank(team *ranks) {
    const size_t counts[] = {0, 3,
                             small_count(ranks, REKNIT_INT64) + RK_SMALL_BROADCAST_BYTES / 8 + 1};
    const size_t rows[] = {1, 0, SIZE_MAX};
    for (rk_call_kind kind = RK_CALL_ALLREDUCE; kind <= RK_CALL_BARRIER; kind++) {
        for (size_t i = 0; i < RK_COUNT(counts); i++) {
            rk_signature signature = call_of(kind, REKNIT_INT64, counts[i]);
            give_inputs(ranks, signature, rows, false);
            for (uint32_t absent = 0; absent < ranks->size; absent++) {
                cr_assert_eq(team_run_without(ranks, signature, absent), 0);
            }
            check(ranks, signature, rows);
        }
    }
}

Test(collective, none_is_done_without_all_and_the_call_can_run_again) {
    for_each_size(missing_rank);
}

Test(collective, the_largest_world) {
    team ranks = team_create(RK_MAX_WORKERS);
    size_t small = small_count(&ranks, REKNIT_UINT8);
    check(&ranks, call_of(RK_CALL_ALLREDUCE, REKNIT_UINT8, small), NULL);
    assert_log_depth(&ranks);
    team_destroy(&ranks);
}

Test(allreduce, a_ring_with_fewer_elements_than_ranks) {
    team ranks = team_create(200);
    size_t count = small_count(&ranks, REKNIT_INT64) + 1;
    cr_assert_lt(count, ranks.size);
    check(&ranks, call_of(RK_CALL_ALLREDUCE, REKNIT_INT64, count), NULL);
    assert_ring(&ranks, 2 * count * 8);
    team_destroy(&ranks);
}
