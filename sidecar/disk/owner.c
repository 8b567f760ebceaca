#include "disk/owner.h"

#include <errno.h>
#include <fcntl.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"
#include "disk/input.h"
#include "disk/output.h"

enum {
    POLL_MS = 200,
    /* More than the clocks of a pod and a file server differ by. */
    CLOCK_SKEW_SECONDS = 600,
    DESCRIPTION_SIZE = 400
};

uint64_t rk_disk_job_identity(const void *secret, size_t length) {
    return XXH3_64bits(secret, length) | 1;
}

static bool lists(const rk_disk_listing *listing, const char *name) {
    for (size_t i = 0; i < listing->count; i++) {
        if (strcmp(listing->names[i], name) == 0) {
            return true;
        }
    }
    return false;
}

/* 0 if there is none. */
static uint64_t find_other_owner(const rk_disk_listing *listing, uint64_t own) {
    for (size_t i = 0; i < listing->count; i++) {
        uint64_t job;
        if (rk_disk_parse_owner_name(listing->names[i], &job) && job != own) {
            return job;
        }
    }
    return 0;
}

static reknit_status refuse(int root, uint64_t owner, const char *what, rk_error *error) {
    char description[DESCRIPTION_SIZE] = "";
    rk_disk_name name = rk_disk_owner_name(owner);
    rk_disk_input input;
    if (rk_disk_input_open(&input, root, name.text, error) != REKNIT_OK ||
        rk_disk_input_get(&input, description, RK_MIN(input.size, sizeof description - 1), error) !=
            REKNIT_OK) {
        description[0] = '\0';
    }
    rk_disk_input_close(&input);
    description[strcspn(description, "\n")] = '\0';
    rk_text_mend(description);
    return RK_FAIL(error, REKNIT_FAILED, "%s %s. Give each job a directory of its own", what,
                   description[0] ? description : name.text);
}

static bool has_long_run_out(int root, const char *name, const rk_lease_name *lease) {
    struct stat found;
    return fstatat(root, name, &found, AT_SYMLINK_NOFOLLOW) == 0 &&
           found.st_mtime < time(NULL) - CLOCK_SKEW_SECONDS - lease->duration_ms / 1000;
}

/* Lease files are empty, so that a job can resume from a full disk. */
static int put_lease(int root, uint64_t job, const rk_disk_lease *lease) {
    rk_lease_name name = {job, lease->holder, (uint64_t)rk_now_us(), lease->duration_ms,
                          lease->may_end};
    rk_disk_output output;
    rk_disk_output_start(&output, root, rk_disk_lease_name(&name).text, &(rk_buffer){0});
    rk_disk_close(output.file);
    return output.failure;
}

/* Those of one holder or of all, and any that a killed pod has left. */
static void remove_leases(int root, const rk_disk_listing *listing, uint64_t job,
                          const rk_disk_lease *only) {
    for (size_t i = 0; i < listing->count; i++) {
        const char *name = listing->names[i];
        rk_lease_name found;
        if (rk_disk_parse_lease_name(name, &found) && found.job == job &&
            (!only || found.holder == only->holder || has_long_run_out(root, name, &found))) {
            unlinkat(root, name, 0);
        }
    }
}

void rk_disk_renew_lease(const rk_disk *disk, const rk_disk_lease *lease) {
    int root = rk_disk_open_directory(disk->directory);
    rk_disk_listing listing = rk_disk_list_quietly(root);
    if (root >= 0 &&
        (find_other_owner(&listing, disk->job) || put_lease(root, disk->job, lease) == 0)) {
        remove_leases(root, &listing, disk->job, lease);
    }
    rk_disk_listing_free(&listing);
    rk_disk_close(root);
}

void rk_disk_drop_lease(const rk_disk *disk, const rk_disk_lease *lease) {
    int root = rk_disk_open_directory(disk->directory);
    rk_disk_listing listing = rk_disk_list_quietly(root);
    remove_leases(root, &listing, disk->job, lease);
    rk_disk_listing_free(&listing);
    rk_disk_close(root);
}

typedef struct {
    const rk_disk *disk;
    const rk_disk_lease *lease;
    int root;
    rk_disk_listing first; /* as the watch began */
    int64_t began_at;
} claim;

typedef enum {
    NO_RIVAL,
    RIVAL_MAY_LIVE,  /* its lease has yet to run out */
    RIVAL_UNSETTLED, /* it has made a lease since the watch began, but may end or is not the owner
                      */
    RIVAL_LIVES
} rival_state;

static rival_state judge_lease(const claim *self, const rk_disk_listing *listing, const char *name,
                               uint64_t *job) {
    rk_lease_name found;
    if (!rk_disk_parse_lease_name(name, &found) || found.job == self->disk->job) {
        return NO_RIVAL;
    }
    *job = found.job;
    if (!lists(&self->first, name)) {
        return !found.may_end && lists(listing, rk_disk_owner_name(found.job).text)
                   ? RIVAL_LIVES
                   : RIVAL_UNSETTLED;
    }
    bool has_run_out = rk_now_ms() - self->began_at >= found.duration_ms ||
                       has_long_run_out(self->root, name, &found);
    return has_run_out ? NO_RIVAL : RIVAL_MAY_LIVE;
}

static reknit_status look_for_rivals(claim *self, rival_state *worst, rk_error *error) {
    rk_disk_listing listing;
    RK_TRY(rk_disk_list(self->root, &listing, error));
    *worst = NO_RIVAL;
    uint64_t job = 0;
    for (size_t i = 0; i < listing.count && *worst != RIVAL_LIVES; i++) {
        rival_state state = judge_lease(self, &listing, listing.names[i], &job);
        *worst = RK_MAX(*worst, state);
    }
    if (*worst == RIVAL_UNSETTLED) {
        rk_disk_listing_free(&self->first);
        self->first = listing;
        self->began_at = rk_now_ms();
    } else {
        rk_disk_listing_free(&listing);
    }
    return *worst == RIVAL_LIVES ? refuse(self->root, job, "it is in use by", error) : REKNIT_OK;
}

/* Two jobs that claim at once each make a lease and then look, so at least one sees the other. */
static reknit_status outlast_rivals(claim *self, rk_error *error) {
    for (bool logged = false;; logged = true) {
        rival_state rivals;
        RK_TRY(look_for_rivals(self, &rivals, error));
        if (rivals == NO_RIVAL) {
            errno = put_lease(self->root, self->disk->job, self->lease);
            if (errno != 0) {
                return RK_FAIL_ERRNO(error, "cannot write in it");
            }
            RK_TRY(look_for_rivals(self, &rivals, error));
            if (rivals == NO_RIVAL) {
                return REKNIT_OK;
            }
            rk_disk_drop_lease(self->disk, self->lease);
        }
        if (!logged) {
            rk_log(RK_INFO, "checkpoint_dir_busy",
                   RK_FIELDS(RK_TEXT("directory", self->disk->directory)),
                   "Another job has used checkpoint-dir lately. Waiting to see if it still runs.");
        }
        rk_sleep_ms(POLL_MS / 2 + (int64_t)(((uint64_t)rk_now_us() ^ self->disk->job) % POLL_MS));
    }
}

/* The new owner file comes first, so that an earlier owner that wakes always finds another's. */
static reknit_status take_over(const claim *self, const char *description, rk_error *error) {
    uint64_t own = self->disk->job;
    rk_buffer text = {0};
    rk_put_format(&text, "%s\n", description);
    int failure = rk_disk_put_file(self->root, rk_disk_owner_name(own).text, &text);
    rk_buffer_free(&text);
    if (rk_disk_means_no_room(failure)) {
        failure = rk_disk_put_file(self->root, rk_disk_owner_name(own).text, &(rk_buffer){0});
    }
    if (failure != 0 && failure != EEXIST) {
        errno = failure;
        return RK_FAIL_ERRNO(error, "cannot write in it");
    }
    rk_disk_listing listing = rk_disk_list_quietly(self->root);
    reknit_status status = REKNIT_OK;
    for (size_t i = 0; i < listing.count; i++) {
        const char *name = listing.names[i];
        uint64_t job;
        rk_lease_name lease;
        if (rk_disk_parse_owner_name(name, &job) && job != own) {
            if (unlinkat(self->root, name, 0) != 0 && errno != ENOENT) {
                status = RK_FAIL_ERRNO(error, "cannot remove %s, which an earlier job left", name);
            }
        } else if ((rk_disk_parse_lease_name(name, &lease) && lease.job != own) ||
                   (rk_disk_is_temporary(name) && !rk_disk_is_fresh(self->root, name))) {
            unlinkat(self->root, name, 0);
        }
    }
    rk_disk_listing_free(&listing);
    return status;
}

reknit_status rk_disk_claim(const rk_disk *disk, const rk_disk_lease *lease,
                            const char *description, rk_error *error) {
    claim self = {.disk = disk, .lease = lease, .root = rk_disk_open_directory(disk->directory)};
    if (self.root < 0) {
        return RK_FAIL_ERRNO(error, "cannot open checkpoint-dir %s", disk->directory);
    }
    reknit_status status = rk_disk_list(self.root, &self.first, error);
    self.began_at = rk_now_ms();
    if (status == REKNIT_OK) {
        status = outlast_rivals(&self, error);
    }
    if (status == REKNIT_OK) {
        status = take_over(&self, description, error);
    }
    if (status != REKNIT_OK) {
        rk_disk_drop_lease(disk, lease);
    }
    rk_disk_listing_free(&self.first);
    rk_disk_close(self.root);
    return rk_disk_prefix_error(status, disk->directory, NULL, error);
}

reknit_status rk_disk_find_owner(const rk_disk *disk, rk_error *error) {
    rk_disk_name name = rk_disk_owner_name(disk->job);
    int root = rk_disk_open_directory(disk->directory);
    reknit_status status = REKNIT_OK;
    if (root < 0 || faccessat(root, name.text, F_OK, 0) != 0) {
        status = errno == ENOENT ? RK_FAIL(error, REKNIT_FAILED,
                                           "this pod does not see %s, which another wrote there; "
                                           "it must be on a volume that all pods share",
                                           name.text)
                                 : RK_FAIL_ERRNO(error, "cannot look in it");
    }
    rk_disk_close(root);
    return rk_disk_prefix_error(status, disk->directory, NULL, error);
}

reknit_status rk_disk_check_owner(const rk_disk *disk, rk_error *error) {
    int root = rk_disk_open_directory(disk->directory);
    rk_disk_listing listing = rk_disk_list_quietly(root);
    uint64_t other = find_other_owner(&listing, disk->job);
    reknit_status status = other ? refuse(root, other, "it now belongs to", error) : REKNIT_OK;
    rk_disk_listing_free(&listing);
    rk_disk_close(root);
    return rk_disk_prefix_error(status, disk->directory, NULL, error);
}
