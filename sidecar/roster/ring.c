/* A roster in the status of a Ring. */
#include <ctype.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/memory.h"
#include "base/text.h"
#include "roster/codec.h"
#include "roster/ring_watch.h"

enum {
    MAX_RING_NAME = 63, /* as for any label's value */
    MAX_REASON = 128,
};

typedef struct {
    char text[RK_UID_SIZE];
} ring_uid;

typedef struct {
    rk_store store;
    char name[MAX_RING_NAME + 1];
    rk_kube *roster_client; /* one client for each thread */
    rk_kube *pod_client;
    rk_kube *ring_client;
    rk_kube *event_client;
    pthread_mutex_t lock; /* for the rest */
    ring_uid uid;         /* of the Ring that was read first */
    cJSON *spec;          /* of the Ring that was read last, or NULL */
} ring_store;

static ring_uid pinned_uid(ring_store *self) {
    pthread_mutex_lock(&self->lock);
    ring_uid uid = self->uid;
    pthread_mutex_unlock(&self->lock);
    return uid;
}

static reknit_status pin_uid(ring_store *self, const char *found, rk_error *error) {
    ring_uid uid = pinned_uid(self);
    if (!found[0] || strlen(found) >= sizeof uid.text) {
        return RK_FAIL(error, REKNIT_SYSTEM, "it has no valid UID");
    }
    if (uid.text[0] && strcmp(uid.text, found) != 0) {
        return RK_FAIL(error, REKNIT_FAILED,
                       "it was deleted and made again (its UID was %s and is now %s), so this "
                       "pod's job is gone",
                       uid.text, found);
    }
    pthread_mutex_lock(&self->lock);
    rk_text_copy(self->uid.text, sizeof self->uid.text, found);
    pthread_mutex_unlock(&self->lock);
    return REKNIT_OK;
}

static reknit_status explain(const ring_store *self, const char *verb, reknit_status status,
                             int code, rk_error *error) {
    if (status == REKNIT_OK) {
        return status;
    }
    rk_error_prefix(error, "cannot %s the Ring %s/%s", verb, rk_kube_namespace(self->roster_client),
                    self->name);
    if (code == RK_HTTP_FORBIDDEN || code == RK_HTTP_NOT_FOUND) {
        rk_text_append(error->text, sizeof error->text,
                       "; the Reknit operator makes the Ring and its RoleBinding, so see the "
                       "operator's log if this lasts");
    }
    return status;
}

/* Gets the Ring if `body` is NULL, and else puts its status. */
static reknit_status send_ring(const ring_store *self, const cJSON *body, rk_kube_reply *reply,
                               rk_error *error) {
    rk_buffer path = {0};
    rk_kube_put_path(&path, "/apis/" RK_RING_API, rk_kube_namespace(self->roster_client), "rings",
                     self->name);
    rk_put_format(&path, "%s", body ? "/status" : "");
    rk_kube_request request = {
        .method = body ? "PUT" : "GET", .path = rk_buffer_text(&path), .body = body};
    reknit_status status = rk_kube_send(self->roster_client, &request, reply, error);
    rk_buffer_free(&path);
    return status;
}

static void keep_spec(ring_store *self, cJSON *ring) {
    pthread_mutex_lock(&self->lock);
    cJSON_Delete(self->spec);
    self->spec = cJSON_DetachItemFromObjectCaseSensitive(ring, "spec");
    pthread_mutex_unlock(&self->lock);
}

static reknit_status read_roster(rk_store *store, rk_roster *roster, rk_error *error) {
    ring_store *self = (ring_store *)store;
    rk_kube_reply reply;
    reknit_status status = send_ring(self, NULL, &reply, error);
    if (status == REKNIT_OK) {
        status = pin_uid(self, rk_json_text(reply.body, "metadata.uid"), error);
    }
    if (status == REKNIT_OK) {
        keep_spec(self, reply.body);
        const char *version = rk_json_text(reply.body, "metadata.resourceVersion");
        status = rk_roster_from_json(rk_json_member(reply.body, "status"), version, roster, error);
    }
    cJSON_Delete(reply.body);
    return explain(self, "read", status, reply.code, error);
}

static void put_kind(cJSON *object, const char *api_version, const char *kind) {
    rk_json_put_text(object, "apiVersion", api_version);
    rk_json_put_text(object, "kind", kind);
}

static void put_ring_identity(cJSON *object, ring_store *self) {
    rk_json_put_text(object, "namespace", rk_kube_namespace(self->roster_client));
    rk_json_put_text(object, "name", self->name);
    rk_json_put_text(object, "uid", pinned_uid(self).text);
}

static reknit_status write_roster(rk_store *store, rk_roster *roster, rk_error *error) {
    ring_store *self = (ring_store *)store;
    if (!roster->version[0]) {
        return RK_FAIL(error, REKNIT_MISMATCH, "the roster must be read before it is written");
    }
    /* The API takes only the status from this. The UID and the version are preconditions. */
    cJSON *ring = rk_json_new_object();
    put_kind(ring, RK_RING_API, "Ring");
    cJSON *metadata = rk_json_put_object(ring, "metadata");
    put_ring_identity(metadata, self);
    rk_json_put_text(metadata, "resourceVersion", roster->version);
    rk_json_put(ring, "status", rk_roster_to_json(roster));

    rk_kube_reply reply;
    reknit_status status = send_ring(self, ring, &reply, error);
    const char *version = rk_json_text(reply.body, "metadata.resourceVersion");
    if (status == REKNIT_OK && (!version[0] || strlen(version) >= sizeof roster->version)) {
        status = RK_FAIL(error, REKNIT_SYSTEM, "the reply has no valid resourceVersion");
    }
    if (status == REKNIT_OK) {
        rk_text_copy(roster->version, sizeof roster->version, version);
    }
    cJSON_Delete(reply.body);
    cJSON_Delete(ring);
    return explain(self, "write", status, reply.code, error);
}

static void watch_pods(rk_store *store, rk_pods_handler *handler, rk_keep_going *keep_going,
                       void *context) {
    ring_store *self = (ring_store *)store;
    pthread_mutex_lock(&self->lock);
    cJSON *spec = self->spec ? rk_json_copy(self->spec) : NULL;
    pthread_mutex_unlock(&self->lock);
    rk_ring_watch_run(&(rk_ring_watch){.ring = self->name,
                                       .pod_client = self->pod_client,
                                       .ring_client = self->ring_client,
                                       .spec = spec,
                                       .handler = handler,
                                       .keep_going = keep_going,
                                       .context = context});
    cJSON_Delete(spec);
}

/* "peer_lost" becomes "PeerLost". */
static void put_reason(cJSON *object, const char *event) {
    char reason[MAX_REASON] = "";
    for (size_t i = 0; event[i]; i++) {
        if (event[i] != '_') {
            bool starts_word = i == 0 || event[i - 1] == '_';
            rk_text_append(reason, sizeof reason, "%c",
                           starts_word ? toupper((unsigned char)event[i]) : event[i]);
        }
    }
    rk_json_put_text(object, "reason", reason);
}

/* Timestamps count whole seconds, so it is the name that keeps events in order. */
static void put_name_and_times(cJSON *object, const char *ring) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    rk_json_put_format(rk_json_put_object(object, "metadata"), "name", "%s.%llx%08lx", ring,
                       (unsigned long long)now.tv_sec, (unsigned long)now.tv_nsec);
    struct tm utc;
    char stamp[32];
    strftime(stamp, sizeof stamp, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&now.tv_sec, &utc));
    rk_json_put_text(object, "firstTimestamp", stamp);
    rk_json_put_text(object, "lastTimestamp", stamp);
}

static void record_event(rk_store *store, rk_log_level level, const char *event,
                         const char *sentence) {
    ring_store *self = (ring_store *)store;
    cJSON *body = rk_json_new_object();
    put_kind(body, "v1", "Event");
    put_name_and_times(body, self->name);
    cJSON *ring = rk_json_put_object(body, "involvedObject");
    put_kind(ring, RK_RING_API, "Ring");
    put_ring_identity(ring, self);
    rk_json_put_text(body, "type", level == RK_INFO ? "Normal" : "Warning");
    put_reason(body, event);
    rk_json_put_text(body, "message", sentence);
    rk_json_put_text(rk_json_put_object(body, "source"), "component", "reknit");
    rk_json_put_integer(body, "count", 1);

    rk_buffer path = {0};
    rk_kube_put_path(&path, "/api/v1", rk_kube_namespace(self->event_client), "events", NULL);
    rk_kube_request request = {.method = "POST", .path = rk_buffer_text(&path), .body = body};
    rk_kube_reply reply;
    rk_error ignored;
    if (rk_kube_send(self->event_client, &request, &reply, &ignored) == REKNIT_OK) {
        cJSON_Delete(reply.body);
    }
    rk_buffer_free(&path);
    cJSON_Delete(body);
}

static void close_store(rk_store *store) {
    ring_store *self = (ring_store *)store;
    rk_kube_close(self->roster_client);
    rk_kube_close(self->pod_client);
    rk_kube_close(self->ring_client);
    rk_kube_close(self->event_client);
    cJSON_Delete(self->spec);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

static reknit_status open_clients(ring_store *self, const char *account, rk_error *error) {
    RK_TRY(rk_kube_open(account, &self->roster_client, error));
    RK_TRY(rk_kube_open(account, &self->pod_client, error));
    RK_TRY(rk_kube_open(account, &self->ring_client, error));
    return rk_kube_open(account, &self->event_client, error);
}

reknit_status rk_store_open_ring(const char *account, const char *ring, rk_store **store,
                                 rk_error *error) {
    size_t length = strspn(ring, "abcdefghijklmnopqrstuvwxyz0123456789-.");
    if (ring[length] || length > MAX_RING_NAME || !isalnum((unsigned char)ring[0])) {
        return RK_FAIL(error, REKNIT_INVALID,
                       "the Ring's name \"%s\" must be 1 to %d lower-case letters, digits, '-' and "
                       "'.', and start with a letter or digit",
                       ring, MAX_RING_NAME);
    }
    ring_store *self = rk_allocate(1, sizeof *self);
    self->store = (rk_store){.read = read_roster,
                             .write = write_roster,
                             .watch_pods = watch_pods,
                             .record_event = record_event,
                             .close = close_store};
    rk_text_copy(self->name, sizeof self->name, ring);
    pthread_mutex_init(&self->lock, NULL);
    reknit_status status = open_clients(self, account, error);
    if (status != REKNIT_OK) {
        close_store(&self->store);
        return status;
    }
    *store = &self->store;
    return REKNIT_OK;
}
