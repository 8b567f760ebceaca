/* The names in checkpoint-dir, and its folders. Any name that is not spelt exactly as here is
 * somebody else's. docs/checkpoint-format.md describes the format. */
#pragma once

#include <dirent.h>
#include <sys/stat.h>

#include "disk/disk.h"

#define RK_DISK_MANIFEST "manifest.json"
/* Stands for the common file where a slot is wanted. */
#define RK_DISK_COMMON UINT32_MAX

/* Within the vault, these tell a checkpoint that cannot be used from a system that refuses. */
#define RK_DISK_DAMAGED REKNIT_FAILED
#define RK_DISK_TOO_NEW REKNIT_MISMATCH

enum {
    RK_DISK_FORMAT = 1
};

typedef struct {
    char text[104];
} rk_disk_name;

rk_disk_name rk_disk_folder_name(const rk_saved_id *id);
rk_disk_name rk_disk_part_name(uint32_t slot);
rk_disk_name rk_disk_mark_name(uint64_t mark);
/* Random, because pods share process ids. */
rk_disk_name rk_disk_temporary_name(void);

bool rk_disk_parse_part_name(const char *name, uint32_t *slot);
bool rk_disk_is_mark(const char *name);
bool rk_disk_is_temporary(const char *name);

/* Negative if `a` is the older. */
int rk_disk_compare(const rk_saved_id *a, const rk_saved_id *b);

/* These return a descriptor, or -1 with errno. Opening makes NFS look afresh at a directory. */
int rk_disk_open_directory(const char *directory);
int rk_disk_open_folder(int root, const rk_saved_id *id);
/* Follows no link. */
int rk_disk_open_real_folder(int root, const rk_saved_id *id);
/* Makes the folder if need be, durably. */
int rk_disk_make_folder(int root, const rk_saved_id *id);

/* Makes a directory unless the name is taken, and returns 0, or -1 with errno. Whoever may write in
 * `parent` may write in it, whatever the umask, as pods may differ in their user ids. That opens
 * nothing new, except under a sticky parent such as /tmp. */
int rk_disk_make_shared(int parent, const char *name, bool even_if_sticky);

/* Leaves `directory` open. NULL with errno on failure. */
DIR *rk_disk_entries(int directory);

typedef struct {
    rk_saved_id *ids; /* newest first; owned */
    size_t count;
} rk_disk_list;

/* Every checkpoint, sealed or not. */
REKNIT_MUST_USE reknit_status rk_disk_list_folders(int root, rk_disk_list *list, rk_error *error);

/* False only if it is certain that there is no manifest. */
bool rk_disk_is_committed(int folder);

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
