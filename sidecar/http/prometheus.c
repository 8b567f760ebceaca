#include "http/prometheus.h"

#include <stdio.h>

static const int64_t BOUNDS_US[RK_HISTOGRAM_BOUNDS] = {25,      100,     250,      1000,    2500,
                                                       10000,   25000,   50000,    100000,  250000,
                                                       1000000, 2500000, 10000000, 60000000};

void rk_histogram_add(rk_histogram *histogram, int64_t microseconds) {
    size_t bucket = 0;
    while (bucket < RK_HISTOGRAM_BOUNDS && microseconds > BOUNDS_US[bucket]) {
        bucket++;
    }
    rk_figure_add(&histogram->buckets[bucket], 1);
    rk_figure_add(&histogram->sum_us, (uint64_t)microseconds);
}

rk_metric rk_metric_begin(rk_buffer *text, const char *type, const char *name, const char *label,
                          const char *help) {
    rk_put_format(text, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
    return (rk_metric){text, name, label};
}

/* `bound` is a bucket's, or NULL. */
static void put_sample(const rk_metric *metric, const char *suffix, const char *value,
                       const char *bound, double number) {
    rk_put_format(metric->text, "%s%s", metric->name, suffix);
    if (metric->label) {
        rk_put_format(metric->text, "{%s=\"%s\"", metric->label, value);
    }
    if (bound) {
        rk_put_format(metric->text, "%cle=\"%s\"", metric->label ? ',' : '{', bound);
    }
    rk_put_format(metric->text, "%s %.15g\n", metric->label || bound ? "}" : "", number);
}

void rk_metric_put(const rk_metric *metric, const char *value, double number) {
    put_sample(metric, "", value, NULL, number);
}

/* The count is the buckets' sum, so that they agree even while a duration is being added. */
void rk_metric_put_histogram(const rk_metric *metric, const char *value, rk_histogram *histogram) {
    double count = 0;
    for (size_t bucket = 0; bucket <= RK_HISTOGRAM_BOUNDS; bucket++) {
        char bound[24] = "+Inf";
        if (bucket < RK_HISTOGRAM_BOUNDS) {
            snprintf(bound, sizeof bound, "%g", (double)BOUNDS_US[bucket] / 1e6);
        }
        count += rk_figure_get(&histogram->buckets[bucket]);
        put_sample(metric, "_bucket", value, bound, count);
    }
    put_sample(metric, "_sum", value, NULL, rk_figure_get(&histogram->sum_us) / 1e6);
    put_sample(metric, "_count", value, NULL, count);
}

void rk_put_metric(rk_buffer *text, const char *type, const char *name, double number,
                   const char *help) {
    rk_metric metric = rk_metric_begin(text, type, name, NULL, help);
    rk_metric_put(&metric, NULL, number);
}
