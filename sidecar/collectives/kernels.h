/* The arithmetic of a reduction. Every set of kernels gives the same bits on every processor.
 *
 * - Integers wrap, and their division truncates toward zero.
 * - For bool, sum and max mean or, while prod and min mean and. The result is 0 or 1.
 * - The min or max of a NaN and anything is NaN. Each NaN that comes out is the positive quiet one.
 * - float16 and bfloat16 are computed as float, and rounded to nearest even after each operation.
 *
 * Type and operator have passed rk_signature_check. Arrays are aligned to their element's size. */
#pragma once

#include "reknit.h"

typedef struct {
    /* into[i] = into[i] op from[i], where avg adds. The arrays do not overlap. */
    void (*combine)(reknit_type type, reknit_op op, void *into, const void *from, size_t count);

    /* Ends an avg. The divisor is from 1 to RK_MAX_RANKS. */
    void (*divide)(reknit_type type, void *values, size_t count, uint32_t divisor);
} rk_kernels;

/* Uses only the vector instructions that every processor of the architecture has. */
rk_kernels rk_kernels_portable(void);

/* Asks the processor, which is slow in a virtual machine: keep the answer. */
rk_kernels rk_kernels_fastest(void);
