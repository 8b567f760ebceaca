#include "http/prometheus.h"

#include <criterion/criterion.h>
#include <string.h>

static rk_buffer output;

Test(prometheus, a_bucket_includes_its_bound_and_those_below) {
    static rk_histogram histogram;
    rk_histogram_add(&histogram, 25);
    rk_histogram_add(&histogram, 26);
    rk_histogram_add(&histogram, 61000000);
    rk_metric metric = rk_metric_begin(&output, "histogram", "t", "k", "Time.");
    rk_metric_put_histogram(&metric, "v", &histogram);
    const char *text = rk_buffer_text(&output);
    cr_expect(strstr(text, "le=\"2.5e-05\"} 1\nt_bucket{k=\"v\",le=\"0.0001\"} 2\n"), "%s", text);
    cr_expect(strstr(text, "le=\"+Inf\"} 3\nt_sum{k=\"v\"} 61.000051\nt_count{k=\"v\"} 3\n"));
}
