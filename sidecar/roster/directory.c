/* A roster in a directory. No process ever waits for another, so any may stop or die at any time.
 *
 * roster.json    the roster, replaced by rename
 * drafts/ID      a write that is under way
 * pods/ID-UID    locked for as long as the pod's process lives
 *
 * A writer makes its draft, deletes all other drafts, checks the version, and renames its draft to
 * roster.json. Of two writers, the one whose draft came second either deletes the other's, whose
 * rename then fails, or comes too late for that and sees the new version. So at most one wins. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/text.h"
#include "kube/file.h"
#include "roster/codec.h"
#include "roster/pod_set.h"

#define ROSTER_FILE "roster.json"

enum {
    ID_DIGITS = 16,
    FILE_NAME_SIZE = 16 + ID_DIGITS + RK_UID_SIZE,
    MAX_FILE_BYTES = 8 << 20,
    WRITE_ATTEMPTS = 50,
    MAX_WRITE_PAUSE_MS = 10,
    POLL_MS = 200,
};

typedef struct {
    rk_store store;
    char *path;
    char pod_uid[RK_UID_SIZE]; /* "" for a process that only reads */
    int pod_lock;              /* -1 until the pod has its file */
} directory_store;

static uint64_t random_id(void) {
    uint64_t id = 0;
    ssize_t got = getrandom(&id, sizeof id, 0);
    RK_ASSERT(got == sizeof id);
    return id;
}

/* Each operation opens the directory anew, so that one that was moved away is noticed. */
static reknit_status open_root(const directory_store *self, int *root, rk_error *error) {
    *root = open(self->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (*root < 0) {
        return RK_FAIL_ERRNO(error, "cannot open it");
    }
    /* A failure shows when they are used. */
    mkdirat(*root, "drafts", 0777);
    mkdirat(*root, "pods", 0777);
    return REKNIT_OK;
}

typedef bool entry_client(int folder, const char *name, void *context);

/* Passes over hidden files. Returns false, with errno set, unless all others were visited. */
static bool visit_entries(int root, const char *name, entry_client *visit, void *context) {
    int folder = openat(root, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    struct dirent **entries = NULL;
    int count = folder < 0 ? -1 : scandirat(folder, ".", &entries, NULL, NULL);
    bool complete = count >= 0;
    for (int i = 0; i < count; i++) {
        const char *entry = entries[i]->d_name;
        complete = complete && (entry[0] == '.' || visit(folder, entry, context));
        free(entries[i]);
    }
    free((void *)entries);
    if (folder >= 0) {
        close(folder);
    }
    return complete;
}

/* The file is hidden until it is locked, and its name is never used again. So a file that is seen
 * unlocked is safe to delete. */
static reknit_status create_pod_file(directory_store *self, int root, rk_error *error) {
    if (!self->pod_uid[0] || self->pod_lock >= 0) {
        return REKNIT_OK;
    }
    uint64_t id = random_id();
    char hidden[FILE_NAME_SIZE];
    char name[FILE_NAME_SIZE];
    snprintf(hidden, sizeof hidden, "pods/.%016" PRIx64, id);
    snprintf(name, sizeof name, "pods/%016" PRIx64 "-%s", id, self->pod_uid);
    int file = openat(root, hidden, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (file < 0) {
        return RK_FAIL_ERRNO(error, "cannot create %s", hidden);
    }
    if (flock(file, LOCK_EX | LOCK_NB) != 0 || renameat(root, hidden, root, name) != 0) {
        rk_error_set_errno(error, "cannot lock %s", name);
        unlinkat(root, hidden, 0);
        close(file);
        return REKNIT_SYSTEM;
    }
    self->pod_lock = file;
    return REKNIT_OK;
}

static reknit_status load(int root, rk_roster *roster, rk_error *error) {
    /* Once there, the file is only ever replaced. */
    if (faccessat(root, ROSTER_FILE, F_OK, 0) != 0 && errno == ENOENT) {
        return rk_roster_from_json(NULL, "0", roster, error);
    }
    rk_buffer text = {0};
    reknit_status status = rk_file_read_at(root, ROSTER_FILE, MAX_FILE_BYTES, &text, error);
    if (status == REKNIT_OK) {
        cJSON *json = rk_json_parse(text.data, text.length);
        const char *version = rk_json_text(json, "resourceVersion");
        if (json) {
            status = rk_roster_from_json(json, version, roster, error);
        } else {
            status = RK_FAIL(error, REKNIT_INVALID, ROSTER_FILE " is not JSON");
        }
        cJSON_Delete(json);
    }
    rk_buffer_free(&text);
    return status;
}

static reknit_status check_version(int root, const char *version, rk_error *error) {
    rk_roster stored = {0};
    RK_TRY(load(root, &stored, error));
    bool same = strcmp(stored.version, version) == 0;
    rk_roster_free(&stored);
    return same ? REKNIT_OK : RK_FAIL(error, REKNIT_MISMATCH, "another write came first");
}

static reknit_status write_draft(int root, const char *draft, const char *text, rk_error *error) {
    int file = openat(root, draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (file < 0) {
        return RK_FAIL_ERRNO(error, "cannot create %s", draft);
    }
    bool written = dprintf(file, "%s\n", text) >= 0;
    bool closed = close(file) == 0;
    return written && closed ? REKNIT_OK : RK_FAIL_ERRNO(error, "cannot write %s", draft);
}

static bool delete_unless_own(int folder, const char *name, void *own_name) {
    return strcmp(name, own_name) == 0 || unlinkat(folder, name, 0) == 0 || errno == ENOENT;
}

/* UNAVAILABLE if another writer deleted the draft. */
static reknit_status commit_draft(int root, char *draft, const char *version, rk_error *error) {
    if (!visit_entries(root, "drafts", delete_unless_own, basename(draft))) {
        return RK_FAIL_ERRNO(error, "cannot clear the drafts");
    }
    RK_TRY(check_version(root, version, error));
    if (renameat(root, draft, root, ROSTER_FILE) == 0) {
        return REKNIT_OK;
    }
    return errno == ENOENT ? RK_FAIL(error, REKNIT_UNAVAILABLE, "other writers keep interrupting")
                           : RK_FAIL_ERRNO(error, "cannot replace " ROSTER_FILE);
}

static reknit_status swap(int root, const char *version, const char *text, rk_error *error) {
    for (int attempt = 1;; attempt++) {
        /* A writer that has already lost does not disturb the others. */
        RK_TRY(check_version(root, version, error));
        char draft[FILE_NAME_SIZE];
        snprintf(draft, sizeof draft, "drafts/%016" PRIx64, random_id());
        reknit_status status = write_draft(root, draft, text, error);
        if (status == REKNIT_OK) {
            status = commit_draft(root, draft, version, error);
        }
        unlinkat(root, draft, 0);
        if (status != REKNIT_UNAVAILABLE || attempt == WRITE_ATTEMPTS) {
            return status;
        }
        rk_sleep_ms((int64_t)(random_id() % MAX_WRITE_PAUSE_MS));
    }
}

static reknit_status save(int root, rk_roster *roster, rk_error *error) {
    char next[RK_VERSION_SIZE];
    snprintf(next, sizeof next, "%llu", strtoull(roster->version, NULL, 10) + 1);
    cJSON *json = rk_roster_to_json(roster);
    rk_json_put_text(json, "resourceVersion", next);
    rk_buffer text = {0};
    rk_json_print(&text, json);
    cJSON_Delete(json);
    reknit_status status = swap(root, roster->version, rk_buffer_text(&text), error);
    rk_buffer_free(&text);
    if (status == REKNIT_OK) {
        rk_text_copy(roster->version, sizeof roster->version, next);
    }
    return status;
}

typedef reknit_status roster_operation(int root, rk_roster *roster, rk_error *error);

/* Makes the pod's file if need be, and then does the operation, unless that is NULL. */
static reknit_status operate(directory_store *self, roster_operation *operation, rk_roster *roster,
                             rk_error *error) {
    int root;
    reknit_status status = open_root(self, &root, error);
    if (status == REKNIT_OK) {
        status = create_pod_file(self, root, error);
        if (status == REKNIT_OK && operation) {
            status = operation(root, roster, error);
        }
        close(root);
    }
    if (status != REKNIT_OK) {
        rk_error_prefix(error, "roster directory %s", self->path);
    }
    return status;
}

static reknit_status read_roster(rk_store *store, rk_roster *roster, rk_error *error) {
    return operate((directory_store *)store, load, roster, error);
}

static reknit_status write_roster(rk_store *store, rk_roster *roster, rk_error *error) {
    return operate((directory_store *)store, save, roster, error);
}

static bool add_if_alive(int folder, const char *name, void *pods) {
    if (strlen(name) <= ID_DIGITS || name[ID_DIGITS] != '-') {
        return true;
    }
    int file = openat(folder, name, O_RDONLY | O_CLOEXEC);
    if (file < 0) {
        return errno == ENOENT;
    }
    /* Shared, so that watchers do not take each other for the pod. */
    bool unlocked = flock(file, LOCK_SH | LOCK_NB) == 0;
    bool alive = !unlocked && errno == EWOULDBLOCK;
    close(file);
    if (alive) {
        rk_pod_set_add(pods, name + ID_DIGITS + 1);
    } else if (unlocked) {
        unlinkat(folder, name, 0);
    }
    return alive || unlocked;
}

static bool list_pods(const directory_store *self, rk_pod_set *pods) {
    int root;
    rk_error ignored;
    if (open_root(self, &root, &ignored) != REKNIT_OK) {
        return false;
    }
    bool complete = visit_entries(root, "pods", add_if_alive, pods);
    close(root);
    return complete;
}

static void watch_pods(rk_store *store, rk_pods_handler *handler, rk_keep_going *keep_going,
                       void *context) {
    rk_pod_set reported = {0};
    bool first = true;
    while (keep_going(context)) {
        rk_pod_set pods = {0};
        if (list_pods((directory_store *)store, &pods) &&
            (first || !rk_pod_set_equal(&pods, &reported))) {
            rk_pod_set_free(&reported);
            reported = pods;
            first = false;
            rk_pod_set_report(&reported, handler, context);
        } else {
            rk_pod_set_free(&pods);
        }
        rk_sleep_ms(POLL_MS);
    }
    rk_pod_set_free(&reported);
}

static void close_store(rk_store *store) {
    directory_store *self = (directory_store *)store;
    if (self->pod_lock >= 0) {
        close(self->pod_lock);
    }
    free(self->path);
    free(self);
}

reknit_status rk_store_open_directory(const char *directory, const char *pod_uid, rk_store **store,
                                      rk_error *error) {
    if (pod_uid && (!pod_uid[0] || strlen(pod_uid) >= RK_UID_SIZE || strchr(pod_uid, '/'))) {
        return RK_FAIL(error, REKNIT_INVALID,
                       "the pod's UID \"%s\" must have 1 to %d characters and no slash", pod_uid,
                       RK_UID_SIZE - 1);
    }
    directory_store *self = rk_allocate(1, sizeof *self);
    self->store = (rk_store){
        .read = read_roster, .write = write_roster, .watch_pods = watch_pods, .close = close_store};
    self->path = rk_duplicate(directory);
    self->pod_lock = -1;
    rk_text_copy(self->pod_uid, sizeof self->pod_uid, pod_uid ? pod_uid : "");
    /* If the directory is away now, the next read says so and tries again. */
    rk_error ignored;
    operate(self, NULL, NULL, &ignored);
    *store = &self->store;
    return REKNIT_OK;
}
