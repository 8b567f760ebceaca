/* Jobs whose pods come from several templates or several direct owners: a JobSet, which is also
 * what a TrainJob makes, a PyTorchJob, and a group of a LeaderWorkerSet. */
#pragma once

#include "common/api.h"
#include "config/settings.h"

typedef struct {
    cJSON *workload;   /* a reference to it, for the caller to delete; NULL if none */
    char name[256];    /* of the job */
    char revision[64]; /* tells the job from the workload's earlier ones of that name; or "" */
    int64_t pod_count; /* its pods */
    int64_t index;     /* this pod's place among them, or -1 */
    int64_t group;     /* of a LeaderWorkerSet; else 0 */
} rk_multi_template;

/* `owner` is the pod's controller, or NULL if that cannot be read. Only templates that enable
 * Reknit with the pod's own reknit.dev/job count. */
REKNIT_MUST_USE reknit_status rk_multi_template_find(const rk_api *api, const cJSON *pod,
                                                     const rk_settings *settings,
                                                     const cJSON *owner, rk_multi_template *multi,
                                                     rk_error *error);

/* Whether a Job or StatefulSet may run only some of its job's pods. */
bool rk_multi_template_includes(const cJSON *workload);
