/* What a reduction must give, worked out one element at a time, with none of the kernels' code. An
 * element is its bits, in the low end of a uint64_t. */
#pragma once

#include "base/signature.h"

uint64_t next_random(uint64_t *state);

/* Whether rk_signature_check allows the pair. */
bool is_defined(reknit_type type, reknit_op op);

uint64_t element_at(reknit_type type, const uint8_t *array, size_t index);
void set_element(reknit_type type, uint8_t *array, size_t index, uint64_t bits);

/* For the floating types. */
double serial_decode(reknit_type type, uint64_t bits);
uint64_t serial_encode(reknit_type type, double value);

uint64_t serial_combine(reknit_type type, reknit_op op, uint64_t a, uint64_t b);
uint64_t serial_divide(reknit_type type, uint64_t a, uint32_t divisor);
