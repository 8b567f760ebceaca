#include "kube/watch.h"

#include <string.h>

#include "base/clock.h"
#include "kube/pause.h"

#define ACCEPT_AS(kind) "application/json;as=" kind ";g=meta.k8s.io;v=v1,application/json"

enum {
    PAGE_SIZE = 250,
    PAGE_TIMEOUT_MS = 20000,
    LIST_ATTEMPTS = 3,
    RENEW_SECONDS = 50,
    MAX_GRACE_SECONDS = 5,
    FIRST_PAUSE_MS = 200,
    MAX_PAUSE_MS = 8000,
    LASTING_WATCH_MS = 10000,
};

typedef struct {
    rk_kube *kube;
    const rk_kube_query *query;
    const rk_kube_watcher *watcher; /* NULL for a plain list */
    rk_buffer version;              /* what is known up to here; empty when a list is needed */
    rk_kube_reply reply;            /* the latest, without its body */
    int renew_seconds;
    reknit_status stream_status;
    rk_error *error;
} session;

static bool keep_going(void *context) {
    const rk_kube_watcher *watcher = ((session *)context)->watcher;
    return !watcher || watcher->keep_going(watcher->context);
}

static void replace_text(rk_buffer *buffer, const char *text) {
    rk_buffer_clear(buffer);
    rk_put_bytes(buffer, text, strlen(text));
}

static void put_parameter(rk_buffer *path, const char *key, const char *value) {
    if (value && value[0]) {
        rk_put_format(path, "&%s=", key);
        rk_kube_put_escaped(path, value);
    }
}

/* Adds the selectors to `path`, sends the request, and frees the path. */
static reknit_status send_query(session *self, rk_buffer *path, rk_kube_request request) {
    put_parameter(path, "labelSelector", self->query->labels);
    put_parameter(path, "fieldSelector", self->query->fields);
    request.path = rk_buffer_text(path);
    request.accept = self->query->metadata_only ? request.accept : NULL;
    request.keep_going = keep_going;
    request.context = self;
    reknit_status status = rk_kube_send(self->kube, &request, &self->reply, self->error);
    rk_buffer_free(path);
    return status;
}

static bool is_kept(const char *const *paths, const char *part, const char *key) {
    size_t length = strlen(part);
    for (; *paths; paths++) {
        if (strncmp(*paths, part, length) == 0 && (*paths)[length] == '.' &&
            strcmp(*paths + length + 1, key) == 0) {
            return true;
        }
    }
    return false;
}

static void trim(cJSON *object, const char *const *paths) {
    for (cJSON *part = paths && cJSON_IsObject(object) ? object->child : NULL; part;
         part = part->next) {
        cJSON *member = cJSON_IsObject(part) ? part->child : NULL;
        for (cJSON *next = NULL; member; member = next) {
            next = member->next;
            if (!is_kept(paths, part->string, member->string)) {
                cJSON_Delete(cJSON_DetachItemViaPointer(part, member));
            }
        }
    }
}

/* Appends one page to `objects`, and replaces `next` with the token of the page after it. */
static reknit_status list_page(session *self, rk_buffer *next, cJSON *objects) {
    rk_buffer path = {0};
    rk_put_format(&path, "%s?limit=%d", self->query->path, PAGE_SIZE);
    put_parameter(&path, "continue", rk_buffer_text(next));
    RK_TRY(send_query(self, &path,
                      (rk_kube_request){.accept = ACCEPT_AS("PartialObjectMetadataList"),
                                        .timeout_ms = PAGE_TIMEOUT_MS}));
    cJSON *page = self->reply.body;
    self->reply.body = NULL;
    replace_text(next, rk_json_text(page, "metadata.continue"));
    replace_text(&self->version, rk_json_text(page, "metadata.resourceVersion"));
    cJSON *items = cJSON_GetObjectItemCaseSensitive(page, "items");
    /* An empty list of metadata has null for its items. */
    bool is_list = self->version.length > 0 && (cJSON_IsArray(items) || cJSON_IsNull(items));
    while (is_list && items->child) {
        trim(items->child, self->query->keep);
        rk_json_put(objects, NULL, cJSON_DetachItemViaPointer(items, items->child));
    }
    cJSON_Delete(page);
    return is_list ? REKNIT_OK
                   : RK_FAIL(self->error, REKNIT_SYSTEM, "the Kubernetes API sent no list");
}

static reknit_status list_pages(session *self, cJSON **objects) {
    cJSON *all = rk_json_new_array();
    rk_buffer next = {0};
    reknit_status status;
    do {
        status = list_page(self, &next, all);
    } while (status == REKNIT_OK && next.length > 0);
    rk_buffer_free(&next);
    if (status != REKNIT_OK) {
        rk_buffer_clear(&self->version);
        cJSON_Delete(all);
        all = NULL;
    }
    *objects = all;
    return status;
}

static reknit_status list_all(session *self, cJSON **objects) {
    for (int attempt = 1;; attempt++) {
        reknit_status status = list_pages(self, objects);
        if (self->reply.code != RK_HTTP_GONE || attempt == LIST_ATTEMPTS) {
            return status;
        }
    }
}

reknit_status rk_kube_list(rk_kube *kube, const rk_kube_query *query, cJSON **objects,
                           rk_error *error) {
    session self = {.kube = kube, .query = query, .error = error};
    reknit_status status = list_all(&self, objects);
    rk_buffer_free(&self.version);
    return status;
}

static bool apply_event(session *self, const cJSON *event) {
    static const char *const types[] = {
        [RK_KUBE_ADDED] = "ADDED", [RK_KUBE_MODIFIED] = "MODIFIED", [RK_KUBE_DELETED] = "DELETED"};
    const cJSON *object = rk_json_member(event, "object");
    replace_text(&self->version, rk_json_text(object, "metadata.resourceVersion"));
    if (self->version.length == 0) {
        return false;
    }
    for (size_t change = 0; change < RK_COUNT(types); change++) {
        if (rk_json_is(event, "type", types[change])) {
            self->watcher->changed(self->watcher->context, (rk_kube_change)change, object);
            return true;
        }
    }
    return rk_json_is(event, "type", "BOOKMARK");
}

static bool receive_event(void *context, const cJSON *event) {
    session *self = context;
    if (rk_json_is(event, "type", "ERROR")) {
        int64_t code = rk_json_integer(event, "object.code", 0);
        if (code != RK_HTTP_GONE) {
            self->stream_status =
                RK_FAIL(self->error, REKNIT_SYSTEM, "the Kubernetes API ended a watch with %d: %s",
                        (int)code, rk_json_text(event, "object.message"));
        }
    } else if (apply_event(self, event)) {
        return true;
    } else {
        self->stream_status =
            RK_FAIL(self->error, REKNIT_SYSTEM, "the Kubernetes API sent a malformed event");
    }
    rk_buffer_clear(&self->version);
    return false;
}

/* Follows one stream. A version that has expired is routine, and no failure. */
static reknit_status follow(session *self) {
    int seconds = self->renew_seconds;
    rk_buffer path = {0};
    rk_put_format(&path, "%s?watch=1&allowWatchBookmarks=true&timeoutSeconds=%d", self->query->path,
                  seconds);
    put_parameter(&path, "resourceVersion", rk_buffer_text(&self->version));
    self->stream_status = REKNIT_OK;
    /* A stream that outlasts the time that the server was given is on a dead connection. */
    int64_t timeout_ms = ((int64_t)seconds + RK_MIN(seconds, MAX_GRACE_SECONDS)) * 1000;
    reknit_status status =
        send_query(self, &path,
                   (rk_kube_request){.accept = ACCEPT_AS("PartialObjectMetadata"),
                                     .timeout_ms = timeout_ms,
                                     .receive = receive_event});
    if (status == REKNIT_OK) {
        return self->stream_status;
    }
    /* Any refusal but overload may be about the version. */
    if (self->reply.code != 0 && self->reply.code != RK_HTTP_TOO_MANY_REQUESTS) {
        rk_buffer_clear(&self->version);
    }
    return self->reply.code == RK_HTTP_GONE ? REKNIT_OK : status;
}

static reknit_status list_if_needed(session *self) {
    if (self->version.length == 0) {
        cJSON *objects;
        RK_TRY(list_all(self, &objects));
        self->watcher->listed(self->watcher->context, objects);
        cJSON_Delete(objects);
    }
    return REKNIT_OK;
}

void rk_kube_watch(rk_kube *kube, const rk_kube_query *query, const rk_kube_watcher *watcher) {
    rk_error error;
    session self = {.kube = kube, .query = query, .watcher = watcher, .error = &error};
    self.renew_seconds = watcher->renew_seconds > 0 ? watcher->renew_seconds : RENEW_SECONDS;
    int64_t pause_ms = 0;
    while (keep_going(&self)) {
        reknit_status status = list_if_needed(&self);
        int64_t started = rk_now_ms();
        if (status == REKNIT_OK) {
            status = follow(&self);
        }
        if (status != REKNIT_OK && watcher->failed && keep_going(&self)) {
            watcher->failed(watcher->context, &error);
        }
        /* However a stream ended, only one that lasted is opened again at once. */
        bool lasted = rk_now_ms() - started >= RK_MIN(LASTING_WATCH_MS, self.renew_seconds * 500);
        pause_ms = lasted ? 0 : RK_MIN(RK_MAX(pause_ms * 2, FIRST_PAUSE_MS), MAX_PAUSE_MS);
        rk_kube_pause(RK_MAX(pause_ms, self.reply.retry_after_ms), keep_going, &self);
    }
    rk_buffer_free(&self.version);
}
