#include "fixed_ring.h"

static reknit_status assign_ring(rk_kube *kube, const rk_new_pod *new_pod, cJSON **ring,
                                 int64_t *index, rk_error *error) {
    *index = RK_OWN_INDEX;
    (void)kube;
    (void)new_pod;
    (void)error;
    *ring = cJSON_Parse("{\"metadata\":{\"name\":\"train-1\"},\"spec\":{\"workers\":4,"
                        "\"image\":\"pinned:1\",\"secretName\":\"train-1\"}}");
    return REKNIT_OK;
}

const rk_admission ADMISSION = {
    .image = "newer:2", .image_pull_policy = "IfNotPresent", .assign_ring = assign_ring};
