/* Spot interruptions, through IMDSv2. */
#include <stdio.h>

#include "base/text.h"
#include "kube/client.h"
#include "notices/metadata.h"

#define ACTION_PATH "/latest/meta-data/spot/instance-action"

static reknit_status ask_for_action(rk_metadata *service, rk_error *error) {
    const rk_metadata_request token = {.method = "PUT",
                                       .path = "/latest/api/token",
                                       .header = "X-aws-ec2-metadata-token-ttl-seconds: 21600"};
    RK_TRY(rk_metadata_learn(service, token, error));
    char header[32 + RK_METADATA_WORD_SIZE];
    snprintf(header, sizeof header, "X-aws-ec2-metadata-token: %s", service->word);
    reknit_status status = rk_metadata_ask(
        service, (rk_metadata_request){.path = ACTION_PATH, .header = header}, error);
    if (service->code == RK_HTTP_UNAUTHORIZED) {
        service->word[0] = '\0';
    }
    return service->code == RK_HTTP_NOT_FOUND ? REKNIT_OK : status;
}

reknit_status rk_read_aws(rk_metadata *service, rk_warning *warning, rk_error *error) {
    reknit_status status = ask_for_action(service, error);
    if (service->code == RK_HTTP_UNAUTHORIZED) {
        status = ask_for_action(service, error);
    }
    if (status != REKNIT_OK || service->code == RK_HTTP_NOT_FOUND) {
        return status;
    }
    cJSON *action = rk_json_parse(service->body.data, service->body.length);
    rk_text_copy(warning->id, sizeof warning->id, rk_json_text(action, "time"));
    cJSON_Delete(action);
    struct tm utc = {0};
    if (!strptime(warning->id, "%Y-%m-%dT%H:%M:%S", &utc)) {
        return RK_FAIL(error, REKNIT_SYSTEM, ACTION_PATH ": the reply is malformed");
    }
    warning->left_ms = rk_metadata_ms_until(service, timegm(&utc));
    return REKNIT_OK;
}
