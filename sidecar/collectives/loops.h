/* The loops behind kernels.h, in plain C for the compiler to vectorise. Each set of kernels inlines
 * them, and so compiles them for its own instruction set. */
#pragma once

#include <math.h>

#include "base/status.h"
#include "collectives/half.h"

/* NOLINTBEGIN(bugprone-macro-parentheses): a type cannot stand in parentheses. */

/* Sets each of `into` to an expression of itself, `a`, and of its partner in `from`, `b`. */
#define RK_EACH_PAIR(Type, expression)                                                             \
    do {                                                                                           \
        for (size_t i = 0; i < count; i++) {                                                       \
            Type a = into[i];                                                                      \
            Type b = from[i];                                                                      \
            into[i] = (Type)(expression);                                                          \
        }                                                                                          \
    } while (0)

/* `Wrapping` is unsigned and never promoted to int. `Quotient` divides exactly enough to truncate
 * rightly; it is a floating type where it can be, since only those have vector division. */
#define RK_INTEGER_LOOPS(name, Type, Wrapping, Quotient)                                           \
    RK_INLINE void combine_##name(reknit_op op, Type *restrict into, const Type *restrict from,    \
                                  size_t count) {                                                  \
        switch (op) {                                                                              \
        case REKNIT_SUM:                                                                           \
        case REKNIT_AVG:                                                                           \
            RK_EACH_PAIR(Type, (Wrapping)a + (Wrapping)b);                                         \
            break;                                                                                 \
        case REKNIT_PROD:                                                                          \
            RK_EACH_PAIR(Type, (Wrapping)a *(Wrapping)b);                                          \
            break;                                                                                 \
        case REKNIT_MIN:                                                                           \
            RK_EACH_PAIR(Type, RK_MIN(a, b));                                                      \
            break;                                                                                 \
        case REKNIT_MAX:                                                                           \
            RK_EACH_PAIR(Type, RK_MAX(a, b));                                                      \
            break;                                                                                 \
        case REKNIT_AND:                                                                           \
            RK_EACH_PAIR(Type, (a & b));                                                           \
            break;                                                                                 \
        case REKNIT_OR:                                                                            \
            RK_EACH_PAIR(Type, (a | b));                                                           \
            break;                                                                                 \
        case REKNIT_XOR:                                                                           \
            RK_EACH_PAIR(Type, (a ^ b));                                                           \
            break;                                                                                 \
        }                                                                                          \
    }                                                                                              \
    RK_INLINE void divide_##name(Type *values, size_t count, uint32_t divisor) {                   \
        for (size_t i = 0; i < count; i++) {                                                       \
            values[i] = (Type)((Quotient)values[i] / (Quotient)divisor);                           \
        }                                                                                          \
    }

/* Processors differ in which NaN an operation gives, so each is replaced by the same one. */
#define RK_FLOAT_LOOPS(name, Type)                                                                 \
    RK_INLINE Type canonical_##name(Type value) {                                                  \
        return value != value ? (Type)NAN : value;                                                 \
    }                                                                                              \
    RK_INLINE void combine_##name(reknit_op op, Type *restrict into, const Type *restrict from,    \
                                  size_t count) {                                                  \
        switch (op) {                                                                              \
        case REKNIT_PROD:                                                                          \
            RK_EACH_PAIR(Type, canonical_##name((a) * (b)));                                       \
            break;                                                                                 \
        case REKNIT_MIN:                                                                           \
            RK_EACH_PAIR(Type, isunordered(a, b) ? (Type)NAN : RK_MIN(a, b));                      \
            break;                                                                                 \
        case REKNIT_MAX:                                                                           \
            RK_EACH_PAIR(Type, isunordered(a, b) ? (Type)NAN : RK_MAX(a, b));                      \
            break;                                                                                 \
        default:                                                                                   \
            RK_EACH_PAIR(Type, canonical_##name(a + b));                                           \
            break;                                                                                 \
        }                                                                                          \
    }                                                                                              \
    RK_INLINE void divide_##name(Type *values, size_t count, uint32_t divisor) {                   \
        for (size_t i = 0; i < count; i++) {                                                       \
            values[i] = canonical_##name(values[i] / (Type)divisor);                               \
        }                                                                                          \
    }

/* NOLINTEND(bugprone-macro-parentheses) */

RK_INTEGER_LOOPS(int8, int8_t, uint32_t, float)
RK_INTEGER_LOOPS(uint8, uint8_t, uint32_t, float)
RK_INTEGER_LOOPS(int16, int16_t, uint32_t, float)
RK_INTEGER_LOOPS(uint16, uint16_t, uint32_t, float)
RK_INTEGER_LOOPS(int32, int32_t, uint32_t, double)
RK_INTEGER_LOOPS(uint32, uint32_t, uint32_t, double)
RK_INTEGER_LOOPS(int64, int64_t, uint64_t, int64_t)
RK_INTEGER_LOOPS(uint64, uint64_t, uint64_t, uint64_t)
RK_FLOAT_LOOPS(float32, float)
RK_FLOAT_LOOPS(float64, double)

RK_INLINE void combine_bool(reknit_op op, uint8_t *restrict into, const uint8_t *restrict from,
                            size_t count) {
    if (op == REKNIT_XOR) {
        RK_EACH_PAIR(uint8_t, (a != 0) ^ (b != 0));
    } else if (op == REKNIT_PROD || op == REKNIT_MIN || op == REKNIT_AND) {
        RK_EACH_PAIR(uint8_t, (a != 0) & (b != 0));
    } else {
        RK_EACH_PAIR(uint8_t, (a | b) != 0);
    }
}

RK_INLINE float widen_half(reknit_type type, uint16_t half) {
    return type == REKNIT_FLOAT16 ? rk_float16_widen(half) : rk_bfloat16_widen(half);
}

RK_INLINE uint16_t narrow_half(reknit_type type, float value) {
    return type == REKNIT_FLOAT16 ? rk_float16_narrow(value) : rk_bfloat16_narrow(value);
}

/* The 16-bit floats go through the float32 loops, in batches that stay in the nearest cache. */
enum {
    RK_HALF_BATCH = 256
};

RK_INLINE void combine_half(reknit_type type, reknit_op op, uint16_t *restrict into,
                            const uint16_t *restrict from, size_t count) {
    _Alignas(64) float a[RK_HALF_BATCH];
    _Alignas(64) float b[RK_HALF_BATCH];
    for (size_t done = 0; done < count; done += RK_HALF_BATCH) {
        size_t batch = RK_MIN(count - done, (size_t)RK_HALF_BATCH);
        for (size_t i = 0; i < batch; i++) {
            a[i] = widen_half(type, into[done + i]);
            b[i] = widen_half(type, from[done + i]);
        }
        combine_float32(op, a, b, batch);
        for (size_t i = 0; i < batch; i++) {
            into[done + i] = narrow_half(type, a[i]);
        }
    }
}

RK_INLINE void divide_half(reknit_type type, uint16_t *values, size_t count, uint32_t divisor) {
    for (size_t i = 0; i < count; i++) {
        values[i] = narrow_half(type, widen_half(type, values[i]) / (float)divisor);
    }
}

RK_INLINE void combine_any(reknit_type type, reknit_op op, void *into, const void *from,
                           size_t count) {
    switch (type) {
    case REKNIT_BOOL:
        combine_bool(op, into, from, count);
        break;
    case REKNIT_INT8:
        combine_int8(op, into, from, count);
        break;
    case REKNIT_UINT8:
        combine_uint8(op, into, from, count);
        break;
    case REKNIT_INT16:
        combine_int16(op, into, from, count);
        break;
    case REKNIT_UINT16:
        combine_uint16(op, into, from, count);
        break;
    case REKNIT_INT32:
        combine_int32(op, into, from, count);
        break;
    case REKNIT_UINT32:
        combine_uint32(op, into, from, count);
        break;
    case REKNIT_INT64:
        combine_int64(op, into, from, count);
        break;
    case REKNIT_UINT64:
        combine_uint64(op, into, from, count);
        break;
    case REKNIT_FLOAT16:
        combine_half(REKNIT_FLOAT16, op, into, from, count);
        break;
    case REKNIT_BFLOAT16:
        combine_half(REKNIT_BFLOAT16, op, into, from, count);
        break;
    case REKNIT_FLOAT32:
        combine_float32(op, into, from, count);
        break;
    case REKNIT_FLOAT64:
        combine_float64(op, into, from, count);
        break;
    }
}

RK_INLINE void divide_any(reknit_type type, void *values, size_t count, uint32_t divisor) {
    RK_ASSERT(type != REKNIT_BOOL);
    switch (type) {
    case REKNIT_INT8:
        divide_int8(values, count, divisor);
        break;
    case REKNIT_UINT8:
        divide_uint8(values, count, divisor);
        break;
    case REKNIT_INT16:
        divide_int16(values, count, divisor);
        break;
    case REKNIT_UINT16:
        divide_uint16(values, count, divisor);
        break;
    case REKNIT_INT32:
        divide_int32(values, count, divisor);
        break;
    case REKNIT_UINT32:
        divide_uint32(values, count, divisor);
        break;
    case REKNIT_INT64:
        divide_int64(values, count, divisor);
        break;
    case REKNIT_UINT64:
        divide_uint64(values, count, divisor);
        break;
    case REKNIT_FLOAT16:
        divide_half(REKNIT_FLOAT16, values, count, divisor);
        break;
    case REKNIT_BFLOAT16:
        divide_half(REKNIT_BFLOAT16, values, count, divisor);
        break;
    case REKNIT_FLOAT32:
        divide_float32(values, count, divisor);
        break;
    case REKNIT_FLOAT64:
        divide_float64(values, count, divisor);
        break;
    default:
        break;
    }
}
