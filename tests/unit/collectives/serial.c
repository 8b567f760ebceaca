#include "serial.h"

#include <math.h>
#include <string.h>

uint64_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return *state ^ *state >> 32;
}

bool is_defined(reknit_type type, reknit_op op) {
    rk_signature signature = {.type = (uint8_t)type, .op = (uint8_t)op};
    rk_error error;
    return rk_signature_check(&signature, 1, &error) == REKNIT_OK;
}

uint64_t element_at(reknit_type type, const uint8_t *array, size_t index) {
    uint64_t bits = 0;
    size_t size = rk_type_size(type);
    memcpy(&bits, array + index * size, size);
    return bits;
}

void set_element(reknit_type type, uint8_t *array, size_t index, uint64_t bits) {
    size_t size = rk_type_size(type);
    memcpy(array + index * size, &bits, size);
}

typedef struct {
    int fraction_bits;
    int bias;
    uint64_t infinity;
    uint64_t sign;
} float_format;

static float_format format_of(reknit_type type) {
    static const float_format formats[] = {
        [REKNIT_FLOAT16] = {10, 15, 0x7c00, 0x8000},
        [REKNIT_BFLOAT16] = {7, 127, 0x7f80, 0x8000},
        [REKNIT_FLOAT32] = {23, 127, 0x7f800000, 0x80000000},
        [REKNIT_FLOAT64] = {52, 1023, 0x7ff0000000000000, 0x8000000000000000},
    };
    RK_ASSERT(formats[type].fraction_bits > 0);
    return formats[type];
}

double serial_decode(reknit_type type, uint64_t bits) {
    float_format format = format_of(type);
    uint64_t magnitude = bits & (format.sign - 1);
    double value = magnitude == format.infinity ? INFINITY : NAN;
    if (magnitude < format.infinity) {
        int exponent = RK_MAX((int)(magnitude >> format.fraction_bits), 1);
        uint64_t digits = magnitude - ((uint64_t)(exponent - 1) << format.fraction_bits);
        value = ldexp((double)digits, exponent - format.bias - format.fraction_bits);
    }
    return bits & format.sign ? -value : value;
}

uint64_t serial_encode(reknit_type type, double value) {
    float_format format = format_of(type);
    uint64_t sign = signbit(value) ? format.sign : 0;
    if (isnan(value)) {
        return format.infinity | UINT64_C(1) << (format.fraction_bits - 1);
    }
    if (isinf(value) || value == 0) {
        return sign | (value == 0 ? 0 : format.infinity);
    }
    int exponent = RK_MAX(ilogb(value) + format.bias, 1);
    double digits = rint(ldexp(fabs(value), format.fraction_bits + format.bias - exponent));
    uint64_t magnitude = ((uint64_t)(exponent - 1) << format.fraction_bits) + (uint64_t)digits;
    return sign | RK_MIN(magnitude, format.infinity);
}

static uint64_t round_result(reknit_type type, double value) {
    return serial_encode(type, type == REKNIT_FLOAT64 ? value : (float)value);
}

static double combine_floats(reknit_op op, double a, double b) {
    if (isnan(a) || isnan(b)) {
        return NAN;
    }
    switch (op) {
    case REKNIT_PROD:
        return a * b;
    case REKNIT_MIN:
        return a < b ? a : b;
    case REKNIT_MAX:
        return a > b ? a : b;
    default:
        return a + b;
    }
}

static uint64_t mask_of(reknit_type type) {
    return UINT64_MAX >> (64 - 8 * rk_type_size(type));
}

static uint64_t sign_of(reknit_type type) {
    bool is_signed =
        type == REKNIT_INT8 || type == REKNIT_INT16 || type == REKNIT_INT32 || type == REKNIT_INT64;
    return is_signed ? mask_of(type) / 2 + 1 : 0;
}

static uint64_t combine_integers(reknit_op op, uint64_t a, uint64_t b, uint64_t sign) {
    switch (op) {
    case REKNIT_PROD:
        return a * b;
    case REKNIT_MIN:
        return (a ^ sign) < (b ^ sign) ? a : b;
    case REKNIT_MAX:
        return (a ^ sign) > (b ^ sign) ? a : b;
    case REKNIT_AND:
        return a & b;
    case REKNIT_OR:
        return a | b;
    case REKNIT_XOR:
        return a ^ b;
    default:
        return a + b;
    }
}

uint64_t serial_combine(reknit_type type, reknit_op op, uint64_t a, uint64_t b) {
    if (type >= REKNIT_FLOAT16) {
        return round_result(type,
                            combine_floats(op, serial_decode(type, a), serial_decode(type, b)));
    }
    if (type == REKNIT_BOOL) {
        return combine_integers(op, a != 0, b != 0, 0) != 0;
    }
    return combine_integers(op, a, b, sign_of(type)) & mask_of(type);
}

uint64_t serial_divide(reknit_type type, uint64_t a, uint32_t divisor) {
    if (type >= REKNIT_FLOAT16) {
        return round_result(type, serial_decode(type, a) / divisor);
    }
    return a & sign_of(type) ? -((-a & mask_of(type)) / divisor) & mask_of(type) : a / divisor;
}
