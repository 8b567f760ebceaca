/* The preemption of a Spot VM on Compute Engine. */
#include <string.h>

#include "base/notice.h"
#include "config/values.h"
#include "notices/metadata.h"

#define PREEMPTED_PATH "/computeMetadata/v1/instance/preempted"

reknit_status rk_read_gcp(rk_metadata *service, rk_warning *warning, rk_error *error) {
    const rk_metadata_request request = {.path = PREEMPTED_PATH,
                                         .header = "Metadata-Flavor: Google"};
    RK_TRY(rk_metadata_ask(service, request, error));
    char answer[8];
    bool fits = rk_trim(answer, sizeof answer, rk_buffer_text(&service->body));
    if (fits && strcmp(answer, "TRUE") == 0) {
        /* The service names no time, and GKE gives a pod only half of the machine's 30 s. */
        *warning = (rk_warning){"preempted", RK_PLANNED_NOTICE_MS};
    } else if (!fits || strcmp(answer, "FALSE") != 0) {
        return RK_FAIL(error, REKNIT_SYSTEM, PREEMPTED_PATH ": the reply is malformed");
    }
    return REKNIT_OK;
}
