/* Scheduled Events. They are only read: approving one would start it early. */
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/json.h"
#include "base/text.h"
#include "notices/metadata.h"

#define NAME_PATH "/metadata/instance/compute/name?api-version=2020-09-01&format=text"
#define EVENTS_PATH "/metadata/scheduledevents?api-version=2020-07-01"
#define HEADER "Metadata: true"

enum {
    /* The first request turns the feature on, which can take two minutes. */
    FIRST_TIMEOUT_MS = 130000
};

/* The events of neighbouring machines come too, and a Freeze loses nothing. */
static bool ends_machine(const cJSON *event, const char *name) {
    const cJSON *resources = rk_json_member(event, "Resources");
    const cJSON *resource;
    cJSON_ArrayForEach(resource, resources) {
        if (cJSON_IsString(resource) && strcasecmp(resource->valuestring, name) == 0) {
            return !rk_json_is(event, "EventType", "Freeze");
        }
    }
    return false;
}

/* An event stays listed after the reboot that it made, and a pod that came since is not at risk. */
static bool began_before_polling(rk_metadata *service, const cJSON *event) {
    char id[RK_METADATA_WORD_SIZE];
    snprintf(id, sizeof id, "<%s>", rk_json_text(event, "EventId"));
    if (!service->answered && rk_json_is(event, "NotBefore", "")) {
        rk_text_append(service->begun, sizeof service->begun, "%s", id);
    }
    return strstr(service->begun, id) != NULL;
}

static void take_soonest(rk_metadata *service, const cJSON *events, rk_warning *warning) {
    const cJSON *event;
    cJSON_ArrayForEach(event, events) {
        if (!ends_machine(event, service->word)) {
            continue;
        }
        /* Empty once the event has started, which leaves no time. */
        const char *start = rk_json_text(event, "NotBefore");
        int64_t left_ms = began_before_polling(service, event)
                              ? INT64_MAX
                              : rk_metadata_ms_until(service, curl_getdate(start, NULL));
        if (!warning->id[0] || left_ms < warning->left_ms) {
            snprintf(warning->id, sizeof warning->id, "%s at %s", rk_json_text(event, "EventId"),
                     start);
            warning->left_ms = left_ms;
        }
    }
}

reknit_status rk_read_azure(rk_metadata *service, rk_warning *warning, rk_error *error) {
    RK_TRY(rk_metadata_learn(service, (rk_metadata_request){.path = NAME_PATH, .header = HEADER},
                             error));
    const rk_metadata_request request = {.path = EVENTS_PATH,
                                         .header = HEADER,
                                         .timeout_ms = service->answered ? 0 : FIRST_TIMEOUT_MS};
    RK_TRY(rk_metadata_ask(service, request, error));
    cJSON *document = rk_json_parse(service->body.data, service->body.length);
    const cJSON *events = rk_json_member(document, "Events");
    bool valid = cJSON_IsArray(events);
    if (valid) {
        take_soonest(service, events, warning);
    }
    cJSON_Delete(document);
    return valid ? REKNIT_OK
                 : RK_FAIL(error, REKNIT_SYSTEM, EVENTS_PATH ": the reply is malformed");
}
