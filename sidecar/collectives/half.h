/* float16 and bfloat16 to and from float. Narrowing rounds to nearest even, and gives one NaN for
 * all. Every case is computed and then one is chosen, so that loops over these vectorise. */
#pragma once

#include <stdint.h>

/* Inlined for certain, so that it is compiled for each caller's instruction set. */
#define RK_INLINE static inline __attribute__((always_inline))

typedef union {
    float value;
    uint32_t bits;
} rk_float_bits;

enum {
    RK_FLOAT_INFINITY = 0x7f800000,
    RK_FLOAT16_INFINITY = 0x7c00,
    RK_FLOAT16_SMALLEST_NORMAL = 0x0400,
    RK_FLOAT16_NAN = 0x7e00,
    RK_BFLOAT16_NAN = 0x7fc0,
    RK_FLOAT16_SHIFT = 13,               /* how many more bits a float's fraction has */
    RK_FLOAT16_REBIAS = (127 - 15) << 23 /* the difference between the exponents' biases */
};

RK_INLINE uint32_t rk_bits_of(float value) {
    return (rk_float_bits){.value = value}.bits;
}

RK_INLINE float rk_float_of(uint32_t bits) {
    return (rk_float_bits){.bits = bits}.value;
}

RK_INLINE uint32_t rk_shift_to_nearest_even(uint32_t bits, unsigned shift) {
    return (bits + (1U << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

RK_INLINE float rk_float16_widen(uint16_t half) {
    uint32_t magnitude = half & 0x7fffU;
    uint32_t subnormal = rk_bits_of((float)(int32_t)magnitude * 0x1p-24F);
    uint32_t bits = (magnitude << RK_FLOAT16_SHIFT) + RK_FLOAT16_REBIAS;
    bits = magnitude >= RK_FLOAT16_INFINITY ? bits | RK_FLOAT_INFINITY : bits;
    bits = magnitude < RK_FLOAT16_SMALLEST_NORMAL ? subnormal : bits;
    return rk_float_of(bits | (half & 0x8000U) << 16);
}

RK_INLINE uint16_t rk_float16_narrow(float value) {
    uint32_t magnitude = rk_bits_of(value) & 0x7fffffffU;
    /* Floats above 0.5 lie 2^-24 apart, as subnormals do, so the addition does the rounding. */
    uint32_t subnormal = rk_bits_of(rk_float_of(magnitude) + 0.5F) - rk_bits_of(0.5F);
    uint32_t half = rk_shift_to_nearest_even(magnitude - RK_FLOAT16_REBIAS, RK_FLOAT16_SHIFT);
    half = half > RK_FLOAT16_INFINITY ? RK_FLOAT16_INFINITY : half;
    half = magnitude < rk_bits_of(0x1p-14F) ? subnormal : half;
    half |= rk_bits_of(value) >> 16 & 0x8000U;
    return (uint16_t)(magnitude > RK_FLOAT_INFINITY ? RK_FLOAT16_NAN : half);
}

RK_INLINE float rk_bfloat16_widen(uint16_t half) {
    return rk_float_of((uint32_t)half << 16);
}

RK_INLINE uint16_t rk_bfloat16_narrow(float value) {
    uint32_t half = rk_shift_to_nearest_even(rk_bits_of(value), 16);
    return (uint16_t)(value != value ? RK_BFLOAT16_NAN : half);
}
