#include "collectives/kernels.h"

#include <criterion/criterion.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "collectives/half.h"
#include "serial.h"

enum {
    HALVES = 1 << 16
};

typedef struct {
    reknit_type type;
    size_t count;
    uint8_t *a;
    uint8_t *b;
} operands;

/* One element past malloc's alignment, and ending where the sanitizer's guard begins. */
static uint8_t *new_array(reknit_type type, size_t count) {
    return (uint8_t *)rk_allocate(count + 1, rk_type_size(type)) + rk_type_size(type);
}

static void free_array(reknit_type type, uint8_t *array) {
    free(array - rk_type_size(type));
}

static uint64_t awkward_element(reknit_type type, uint64_t *random) {
    static const double floats[] = {0.0, -0.0, INFINITY, -INFINITY, NAN, 1, -1, 65504, 0x1p-24};
    uint64_t top = UINT64_C(1) << (8 * rk_type_size(type) - 1);
    const uint64_t patterns[] = {0, 1, 2, top, top + 1, top - 1, UINT64_MAX};
    uint64_t choice = next_random(random) % 32;
    if (choice < RK_COUNT(patterns)) {
        return patterns[choice];
    }
    choice -= RK_COUNT(patterns);
    if (type >= REKNIT_FLOAT16 && choice < RK_COUNT(floats)) {
        return serial_encode(type, floats[choice]);
    }
    return next_random(random);
}

static operands awkward_operands(reknit_type type, size_t count) {
    operands made = {type, count, new_array(type, count), new_array(type, count)};
    uint64_t random = count;
    for (size_t i = 0; i < count; i++) {
        set_element(type, made.a, i, awkward_element(type, &random));
        set_element(type, made.b, i, awkward_element(type, &random));
    }
    return made;
}

static operands every_16_bit_value(reknit_type type) {
    operands made = awkward_operands(type, HALVES);
    for (size_t i = 0; i < HALVES; i++) {
        set_element(type, made.a, i, i);
    }
    return made;
}

static void free_operands(operands given) {
    free_array(given.type, given.a);
    free_array(given.type, given.b);
}

/* Combines, or divides if there is a divisor. Both sets of kernels must give the serial bits. */
static void check(operands given, reknit_op op, uint32_t divisor) {
    reknit_type type = given.type;
    size_t length = given.count * rk_type_size(type);
    const rk_kernels sets[] = {rk_kernels_portable(), rk_kernels_fastest()};
    uint8_t *results[RK_COUNT(sets)];
    for (size_t set = 0; set < RK_COUNT(sets); set++) {
        results[set] = memcpy(new_array(type, given.count), given.a, length);
        if (divisor) {
            sets[set].divide(type, results[set], given.count, divisor);
        } else {
            sets[set].combine(type, op, results[set], given.b, given.count);
        }
    }
    for (size_t i = 0; i < given.count; i++) {
        uint64_t a = element_at(type, given.a, i);
        uint64_t b = divisor ? divisor : element_at(type, given.b, i);
        uint64_t due = divisor ? serial_divide(type, a, divisor) : serial_combine(type, op, a, b);
        uint64_t portable = element_at(type, results[0], i);
        uint64_t fastest = element_at(type, results[1], i);
        if (portable != due || fastest != due) {
            cr_assert_fail("type %d, op %d of %" PRIx64 " and %" PRIx64 " is %" PRIx64
                           ", but portable gave %" PRIx64 " and fastest %" PRIx64,
                           type, op, a, b, due, portable, fastest);
        }
    }
    free_array(type, results[0]);
    free_array(type, results[1]);
}

static void check_every_operator(operands given) {
    static const uint32_t divisors[] = {1, 2, 3, 7, 128, 255, 256, 1023, 1024};
    for (reknit_op op = REKNIT_SUM; op <= REKNIT_XOR; op++) {
        if (is_defined(given.type, op)) {
            check(given, op, 0);
        }
    }
    for (size_t i = 0; given.type != REKNIT_BOOL && i < RK_COUNT(divisors); i++) {
        check(given, REKNIT_AVG, divisors[i]);
    }
    free_operands(given);
}

Test(kernels, every_type_and_operator_gives_the_serial_bits) {
    static const size_t counts[] = {0, 1, 7, 8, 33, 255, 256, 257, 4099};
    for (reknit_type type = REKNIT_BOOL; type <= REKNIT_FLOAT64; type++) {
        for (size_t i = 0; i < RK_COUNT(counts); i++) {
            check_every_operator(awkward_operands(type, counts[i]));
        }
    }
}

Test(kernels, every_16_bit_value_gives_the_serial_bits) {
    check_every_operator(every_16_bit_value(REKNIT_INT16));
    check_every_operator(every_16_bit_value(REKNIT_UINT16));
    check_every_operator(every_16_bit_value(REKNIT_FLOAT16));
    check_every_operator(every_16_bit_value(REKNIT_BFLOAT16));
}

Test(kernels, known_answers) {
    rk_kernels kernels = rk_kernels_fastest();
    int8_t bytes[] = {127, -128, -7};
    kernels.combine(REKNIT_INT8, REKNIT_SUM, bytes, (int8_t[]){1, -1, 0}, 3);
    cr_assert_arr_eq(bytes, ((int8_t[]){-128, 127, -7}), sizeof bytes);
    kernels.divide(REKNIT_INT8, bytes, 3, 2);
    cr_assert_arr_eq(bytes, ((int8_t[]){-64, 63, -3}), sizeof bytes);
    kernels.divide(REKNIT_INT8, bytes, 3, 256);
    cr_assert_arr_eq(bytes, ((int8_t[]){0, 0, 0}), sizeof bytes);

    /* 2048 + 1 and 2050 + 1 are ties; 65504 + 16 overflows; infinity - infinity is NaN. */
    uint16_t halves[] = {0x6800, 0x6801, 0x7bff, 0x7c00};
    kernels.combine(REKNIT_FLOAT16, REKNIT_SUM, halves,
                    (uint16_t[]){0x3c00, 0x3c00, 0x4c00, 0xfc00}, 4);
    cr_assert_arr_eq(halves, ((uint16_t[]){0x6800, 0x6802, 0x7c00, 0x7e00}), sizeof halves);
}

/* Narrowing is monotonic, so it is pinned down by each value and the floats around each tie. */
static void check_conversions(reknit_type type, float (*widen)(uint16_t),
                              uint16_t (*narrow)(float)) {
    for (uint32_t bits = 0; bits < HALVES; bits++) {
        double value = serial_decode(type, bits);
        if (serial_encode(REKNIT_FLOAT32, widen((uint16_t)bits)) !=
            serial_encode(REKNIT_FLOAT32, value)) {
            cr_assert_fail("%" PRIx32 " widens to %a", bits, widen((uint16_t)bits));
        }
        double next = serial_decode(type, bits + 1);
        double gap = isinf(next) ? value - serial_decode(type, bits - 1) : next - value;
        float tie = (float)(value + gap / 2);
        const float probes[] = {(float)value,
                                nextafterf(tie, -INFINITY),
                                tie,
                                nextafterf(tie, INFINITY),
                                rk_float_of(bits << 16 | 1),
                                rk_float_of(bits << 16 | 0xffff)};
        for (size_t i = 0; i < RK_COUNT(probes); i++) {
            if (narrow(probes[i]) != serial_encode(type, probes[i])) {
                cr_assert_fail("%a narrows to %x", probes[i], narrow(probes[i]));
            }
        }
    }
}

static float widen_float16(uint16_t half) {
    return rk_float16_widen(half);
}

static uint16_t narrow_float16(float value) {
    return rk_float16_narrow(value);
}

static float widen_bfloat16(uint16_t half) {
    return rk_bfloat16_widen(half);
}

static uint16_t narrow_bfloat16(float value) {
    return rk_bfloat16_narrow(value);
}

Test(half, float16_converts_every_value_and_tie) {
    check_conversions(REKNIT_FLOAT16, widen_float16, narrow_float16);
}

Test(half, bfloat16_converts_every_value_and_tie) {
    check_conversions(REKNIT_BFLOAT16, widen_bfloat16, narrow_bfloat16);
}
