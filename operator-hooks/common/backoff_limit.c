#include "common/backoff_limit.h"

#include <inttypes.h>

#include "common/edit.h"
#include "config/values.h"

#define WANTED_LIMIT "reknit.dev/backoff-limit"
#define PER_INDEX "backoffLimitPerIndex"

enum {
    /* An index's count starts again at each preemption, so a limit such as this can stay. */
    AMPLE_PER_INDEX = 10
};

static void keep_wanted(cJSON *job, int64_t limit) {
    cJSON *annotations = rk_edit_object(rk_edit_object(job, "metadata"), "annotations");
    rk_json_put_format(annotations, WANTED_LIMIT, "%" PRId64, limit);
}

/* With a limit for each index, the Job controller reads its delay from the lost pod, so releasing
 * that pod cancels the delay. Otherwise it remembers each failure that it sees before the release.
 */
static void lift_per_index(cJSON *job, cJSON *spec) {
    int64_t limit = rk_json_integer(spec, PER_INDEX, -1);
    if (limit >= AMPLE_PER_INDEX || !rk_json_is(spec, "completionMode", "Indexed") ||
        !rk_json_is(spec, "template.spec.restartPolicy", "Never")) {
        return;
    }
    if (limit >= 0) {
        int64_t in_all = limit * rk_json_integer(spec, "completions", 1);
        keep_wanted(job, RK_MIN(in_all, rk_backoff_limit_wanted(job)));
    }
    rk_json_put_integer(spec, PER_INDEX, INT32_MAX);
}

void rk_backoff_limit_lift(cJSON *job, const cJSON *stored) {
    cJSON *spec = rk_edit_object(job, "spec");
    int64_t limit = rk_json_integer(spec, "backoffLimit", INT32_MAX);
    if (limit < INT32_MAX) {
        keep_wanted(job, limit);
        rk_json_put_integer(spec, "backoffLimit", INT32_MAX);
    }
    if (!stored) {
        lift_per_index(job, spec);
    } else if (rk_json_integer(stored, "spec." PER_INDEX, -1) == INT32_MAX) {
        /* The field is immutable, and the same manifest may be applied again. */
        rk_json_put_integer(spec, PER_INDEX, INT32_MAX);
    }
}

int64_t rk_backoff_limit_wanted(const cJSON *job) {
    uint32_t limit = 0;
    rk_error ignored;
    reknit_status status =
        rk_parse_count(rk_annotation_of(job, WANTED_LIMIT), 0, INT32_MAX, &limit, &ignored);
    return status == REKNIT_OK ? (int64_t)limit : INT32_MAX;
}
