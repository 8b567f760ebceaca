/* Prints a hash of what the kernels give for each type and operator, to compare two processors. */
#include <inttypes.h>
#include <stdalign.h>
#include <stdio.h>

#include "base/signature.h"
#include "collectives/kernels.h"

enum {
    COUNT = 65537, /* odd, so that each loop has a scalar tail */
    WIDEST = 8
};

/* Half are all zeros or ones but for a sign, which makes zeros, subnormals, infinities and NaNs. */
static void fill(uint8_t *bytes, size_t length, uint64_t *state) {
    static const uint8_t edges[] = {0, 0, 0, 0x80, 0x7f, 0xff, 0xf0, 0x7c};
    for (size_t i = 0; i < length; i++) {
        *state = *state * 6364136223846793005U + 1442695040888963407U;
        uint8_t drawn = (uint8_t)(*state >> 48);
        bytes[i] = *state >> 63 ? drawn : edges[drawn % sizeof edges];
    }
}

static uint64_t hash(const uint8_t *bytes, size_t length) {
    uint64_t sum = 0;
    for (size_t i = 0; i < length; i++) {
        sum = (sum ^ bytes[i]) * 1099511628211U;
    }
    return sum;
}

static void print_digest(rk_kernels kernels, const rk_signature *signature) {
    alignas(WIDEST) static uint8_t into[COUNT * WIDEST];
    alignas(WIDEST) static uint8_t from[COUNT * WIDEST];
    size_t length = COUNT * rk_type_size(signature->type);
    uint64_t state = 1;
    fill(into, length, &state);
    fill(from, length, &state);
    kernels.combine(signature->type, signature->op, into, from, COUNT);
    if (signature->op == REKNIT_AVG) {
        kernels.divide(signature->type, into, COUNT, 7);
    }
    printf("%s %016" PRIx64 "\n", rk_signature_describe(signature).text, hash(into, length));
}

int main(void) {
    rk_kernels kernels = rk_kernels_fastest();
    for (unsigned type = REKNIT_BOOL; type <= REKNIT_FLOAT64; type++) {
        for (unsigned op = REKNIT_SUM; op <= REKNIT_XOR; op++) {
            rk_signature signature = {.kind = RK_CALL_ALLREDUCE,
                                      .type = (uint8_t)type,
                                      .op = (uint8_t)op,
                                      .count = COUNT};
            rk_error error;
            if (rk_signature_check(&signature, 1, &error) == REKNIT_OK) {
                print_digest(kernels, &signature);
            }
        }
    }
    return 0;
}
