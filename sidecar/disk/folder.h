/* The folders of checkpoint-dir. */
#pragma once

#include <dirent.h>
#include <sys/stat.h>

#include "disk/names.h"

/* Within disk/, these tell a checkpoint that cannot be used from a system that refuses. */
#define RK_DISK_DAMAGED REKNIT_FAILED
#define RK_DISK_TOO_NEW REKNIT_MISMATCH

enum {
    RK_DISK_FORMAT = 2
};

/* Negative if `a` is the older. */
int rk_disk_compare(const rk_saved_id *a, const rk_saved_id *b);

/* These return a descriptor, or -1 with errno. Opening makes NFS look afresh at a directory. */
int rk_disk_open_directory(const char *directory);
int rk_disk_open_folder(int root, rk_disk_name name);
/* Follows no link. */
int rk_disk_open_real_folder(int root, rk_disk_name name);
/* Makes the folder if need be. It is durable once `root` is synced. */
int rk_disk_make_folder(int root, rk_disk_name name);

/* Makes a directory unless the name is taken, and returns 0, or -1 with errno. Whoever may write in
 * `parent` may write in it, whatever the umask, as pods may differ in their user ids. That opens
 * nothing new, except under a sticky parent such as /tmp. */
int rk_disk_make_shared(int parent, const char *name, bool even_if_sticky);

/* The names in a directory but for "." and "..", in no order. */
typedef struct {
    char **names; /* owned */
    size_t count;
} rk_disk_listing;

/* A failure leaves it empty. */
REKNIT_MUST_USE reknit_status rk_disk_list(int directory, rk_disk_listing *listing,
                                           rk_error *error);
/* For work that can wait for the next time: a directory that cannot be listed seems empty. */
rk_disk_listing rk_disk_list_quietly(int directory);
void rk_disk_listing_free(rk_disk_listing *listing);

typedef struct {
    rk_saved_id *ids; /* newest first; owned */
    size_t count;
} rk_checkpoint_list;

/* Every checkpoint's folder, committed or not. */
REKNIT_MUST_USE reknit_status rk_disk_list_checkpoints(int root, rk_checkpoint_list *list,
                                                       rk_error *error);

/* False only if it is certain that there is no manifest. An empty one is yet to be written. */
bool rk_disk_is_committed(int folder);

/* The least number of shares in which the folder has all of the frozen bytes, or 0. */
uint32_t rk_disk_frozen_shares(int frozen_folder);

/* Whether a file was written so lately that its writer may still be at work. */
bool rk_disk_is_fresh(int directory, const char *name);

/* fsync, but a file system that has none for directories is no failure. */
int rk_disk_sync_directory(int directory);

/* Whether an errno is that of a full disk or quota. */
bool rk_disk_means_no_room(int failure);

/* Ignores -1. */
void rk_disk_close(int descriptor);

/* Returns `status`. If that is a failure, the error then names the directory, or with an `id` the
 * checkpoint's folder. */
REKNIT_MUST_USE reknit_status rk_disk_prefix_error(reknit_status status, const char *directory,
                                                   const rk_saved_id *id, rk_error *error);
