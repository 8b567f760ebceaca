/* Metrics in Prometheus's text format. Names and labels are the program's own, and not escaped. */
#pragma once

#include <stdatomic.h>

#include "base/buffer.h"

/* A figure that any thread may change or read. Relaxed, as it orders nothing else. */
typedef _Atomic uint64_t rk_figure;

static inline void rk_figure_add(rk_figure *figure, uint64_t amount) {
    atomic_fetch_add_explicit(figure, amount, memory_order_relaxed);
}

static inline void rk_figure_set(rk_figure *figure, uint64_t value) {
    atomic_store_explicit(figure, value, memory_order_relaxed);
}

static inline double rk_figure_get(rk_figure *figure) {
    return (double)atomic_load_explicit(figure, memory_order_relaxed);
}

enum {
    RK_HISTOGRAM_BOUNDS = 14
};

/* Of durations, from 25 us to a minute. {0} is an empty one. */
typedef struct {
    rk_figure buckets[RK_HISTOGRAM_BOUNDS + 1];
    rk_figure sum_us;
} rk_histogram;

void rk_histogram_add(rk_histogram *histogram, int64_t microseconds);

/* Samples with one name, which differ in at most one label. */
typedef struct {
    rk_buffer *text;
    const char *name;
    const char *label; /* or NULL, and then a sample's `value` is ignored */
} rk_metric;

/* Appends the heading. `type` is "counter", "gauge" or "histogram". */
rk_metric rk_metric_begin(rk_buffer *text, const char *type, const char *name, const char *label,
                          const char *help);

void rk_metric_put(const rk_metric *metric, const char *value, double number);
void rk_metric_put_histogram(const rk_metric *metric, const char *value, rk_histogram *histogram);

/* A whole metric of one sample. */
void rk_put_metric(rk_buffer *text, const char *type, const char *name, double number,
                   const char *help);
