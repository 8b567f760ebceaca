#include "base/copy.h"

#include <stdint.h>
#include <string.h>

#include "base/status.h"

/* ThreadSanitizer would not see these stores. */
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)

#include <immintrin.h>

enum {
    LINE = 64,
    PAGE = 4096,
    AHEAD = 2048, /* the processor's own prefetching stops at the end of each page */
    VECTORS = 8
};

static size_t copy_up_to_line(uint8_t *to, const uint8_t *from, size_t length) {
    size_t done = RK_MIN(-(uintptr_t)to % LINE, length);
    memcpy(to, from, done);
    return done;
}

static void copy_lines(uint8_t *to, const uint8_t *from, size_t length) {
    size_t done = copy_up_to_line(to, from, length);
    for (; length - done >= LINE; done += LINE) {
        __builtin_prefetch(from + RK_MIN(done + AHEAD, length));
#pragma GCC unroll 4
        for (size_t at = done; at < done + LINE; at += sizeof(__m128i)) {
            _mm_store_si128((void *)(to + at), _mm_loadu_si128((const void *)(from + at)));
        }
    }
    memcpy(to + done, from + done, length - done);
}

/* Several lines are loaded before any is stored, so that their cache misses overlap. */
__attribute__((target("avx"))) static void stream(uint8_t *to, const uint8_t *from, size_t length) {
    size_t done = copy_up_to_line(to, from, length);
    __m256i block[VECTORS];
    for (; length - done >= sizeof block; done += sizeof block) {
#pragma GCC unroll 8
        for (size_t i = 0; i < VECTORS; i++) {
            block[i] = _mm256_loadu_si256((const void *)(from + done + i * sizeof *block));
        }
#pragma GCC unroll 8
        for (size_t i = 0; i < VECTORS; i++) {
            _mm256_stream_si256((void *)(to + done + i * sizeof *block), block[i]);
        }
    }
    memcpy(to + done, from + done, length - done);
    _mm_sfence(); /* or a release would not order those stores */
}

void rk_copy_cold(void *to, const void *from, size_t length) {
    (__builtin_cpu_supports("avx") ? stream : copy_lines)(to, from, length);
}

/* On AMD's Zen 3 and 4, memcpy is over ten times slower if `to` lies just after `from` within their
 * pages. That is the usual case here: malloc's large blocks begin 16 bytes into a page. */
static bool trips_memcpy(const void *to, const void *from) {
    size_t distance = ((uintptr_t)to - (uintptr_t)from) % PAGE;
    return distance > 0 && distance < LINE;
}

void rk_copy(void *to, const void *from, size_t length) {
    if (length >= RK_COLD_BYTES) {
        rk_copy_cold(to, from, length);
    } else if (trips_memcpy(to, from)) {
        copy_lines(to, from, length);
    } else {
        memcpy(to, from, length);
    }
}

#else

void rk_copy_cold(void *to, const void *from, size_t length) {
    memcpy(to, from, length);
}

void rk_copy(void *to, const void *from, size_t length) {
    memcpy(to, from, length);
}

#endif
