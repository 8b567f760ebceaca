#include "controller/pass.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

#include "common/owners.h"
#include "common/ring.h"

enum {
    MESSAGE_SIZE = 8192 /* holds a container's termination message, which has at most 4096 bytes */
};

void rk_pass_log(const rk_pass *pass, rk_log_level level, const char *event, const char *verb,
                 const rk_kind *kind, const cJSON *object) {
    rk_log(level, event,
           RK_FIELDS(RK_TEXT("namespace", pass->api->namespace_name),
                     RK_TEXT("ring", rk_json_text(pass->ring, "metadata.name"))),
           "%s the %s %s", verb, kind->kind, rk_json_text(object, "metadata.name"));
}

void rk_pass_warn(const rk_pass *pass, const char *reason, const char *subject, const char *format,
                  ...) {
    const char *ring = rk_json_text(pass->ring, "metadata.name");
    const char *uid = rk_json_text(pass->ring, "metadata.uid");
    char text[MESSAGE_SIZE];
    /* Every operator and every pass gives the Event the same name, so only one is stored. */
    snprintf(text, sizeof text, "%s %s %s", uid, reason, subject);
    cJSON *event = rk_new_object(&RK_EVENT, rk_name_of(ring, text).text);

    cJSON *involved = rk_json_put_object(event, "involvedObject");
    rk_json_put_text(involved, "apiVersion", RK_RING.version);
    rk_json_put_text(involved, "kind", RK_RING.kind);
    rk_json_put_text(involved, "namespace", pass->api->namespace_name);
    rk_json_put_text(involved, "name", ring);
    rk_json_put_text(involved, "uid", uid);
    rk_json_put_text(event, "type", "Warning");
    rk_json_put_text(event, "reason", reason);
    rk_json_put_text(rk_json_put_object(event, "source"), "component", "reknit-operator");

    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    rk_json_put_text(event, "message", text);

    time_t now = time(NULL);
    strftime(text, sizeof text, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&now, &(struct tm){0}));
    rk_json_put_text(event, "firstTimestamp", text);
    rk_json_put_text(event, "lastTimestamp", text);
    rk_error error;
    reknit_status status = rk_api_create(pass->api, &RK_EVENT, event, &error);
    if (status != REKNIT_OK && status != REKNIT_MISMATCH) {
        rk_pass_log(pass, RK_WARN, "reconcile_failed", "could not record", &RK_EVENT, event);
    }
    cJSON_Delete(event);
}

reknit_status rk_pass_create(const rk_pass *pass, const rk_kind *kind, cJSON *object,
                             rk_error *error) {
    reknit_status status = rk_api_create(pass->api, kind, object, error);
    if (status == REKNIT_OK) {
        rk_pass_log(pass, RK_INFO, "object_created", "created", kind, object);
    }
    cJSON_Delete(object);
    return status;
}

bool rk_pass_has_live_pods(const rk_pass *pass) {
    const cJSON *pod = NULL;
    cJSON_ArrayForEach(pod, pass->pods) {
        if (!rk_has_ended(pod)) {
            return true;
        }
    }
    return false;
}

bool rk_pass_has_pods_in(const rk_pass *pass, const char *phase) {
    const cJSON *pod = NULL;
    cJSON_ArrayForEach(pod, pass->pods) {
        if (rk_json_is(pod, "status.phase", phase)) {
            return true;
        }
    }
    return false;
}
