#include "collectives/kernels.h"

#include "collectives/loops.h"

static void combine_portable(reknit_type type, reknit_op op, void *into, const void *from,
                             size_t count) {
    combine_any(type, op, into, from, count);
}

static void divide_portable(reknit_type type, void *values, size_t count, uint32_t divisor) {
    divide_any(type, values, count, divisor);
}

rk_kernels rk_kernels_portable(void) {
    return (rk_kernels){combine_portable, divide_portable};
}

#ifdef __x86_64__

#include <cpuid.h>
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,f16c")))

enum {
    LANES = 8
};

AVX2 RK_INLINE __m256 load_float16(const uint16_t *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
}

/* Sets the lanes that `nan` marks to NaN. */
AVX2 RK_INLINE void store_float16(uint16_t *to, __m256 values, __m256 nan) {
    values = _mm256_blendv_ps(values, _mm256_set1_ps(NAN), nan);
    _mm_storeu_si128((void *)to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

AVX2 RK_INLINE __m256 either_is_nan(__m256 a, __m256 b) {
    return _mm256_cmp_ps(a, b, _CMP_UNORD_Q);
}

/* Compilers do not find F16C by themselves. */
AVX2 static void combine_f16c(reknit_op op, uint16_t *into, const uint16_t *from, size_t count) {
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        __m256 a = load_float16(into + i);
        __m256 b = load_float16(from + i);
        if (op == REKNIT_MIN || op == REKNIT_MAX) {
            __m256 chosen = op == REKNIT_MIN ? _mm256_min_ps(a, b) : _mm256_max_ps(a, b);
            store_float16(into + i, chosen, either_is_nan(a, b));
        } else {
            __m256 result = op == REKNIT_PROD ? _mm256_mul_ps(a, b) : _mm256_add_ps(a, b);
            store_float16(into + i, result, either_is_nan(result, result));
        }
    }
    combine_portable(REKNIT_FLOAT16, op, into + i, from + i, count - i);
}

AVX2 static void divide_f16c(uint16_t *values, size_t count, uint32_t divisor) {
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        __m256 result = _mm256_div_ps(load_float16(values + i), _mm256_set1_ps((float)divisor));
        store_float16(values + i, result, either_is_nan(result, result));
    }
    divide_portable(REKNIT_FLOAT16, values + i, count - i, divisor);
}

AVX2 static void combine_avx2(reknit_type type, reknit_op op, void *into, const void *from,
                              size_t count) {
    if (type == REKNIT_FLOAT16) {
        combine_f16c(op, into, from, count);
    } else {
        combine_any(type, op, into, from, count);
    }
}

AVX2 static void divide_avx2(reknit_type type, void *values, size_t count, uint32_t divisor) {
    if (type == REKNIT_FLOAT16) {
        divide_f16c(values, count, divisor);
    } else {
        divide_any(type, values, count, divisor);
    }
}

/* Older versions of clang do not know this feature by name. */
static bool has_f16c(void) {
    unsigned eax = 0;
    unsigned ebx = 0;
    unsigned ecx = 0;
    unsigned edx = 0;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

#endif

rk_kernels rk_kernels_fastest(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && has_f16c()) {
        return (rk_kernels){combine_avx2, divide_avx2};
    }
#endif
    return rk_kernels_portable();
}
