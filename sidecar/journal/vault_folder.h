/* The names in checkpoint-dir, and its folders. Any name that is not spelt exactly as here is
 * somebody else's. docs/checkpoint-format.md describes the format. */
#pragma once

#include <dirent.h>
#include <sys/stat.h>

#include "journal/vault.h"

#define RK_VAULT_MANIFEST "manifest.json"
/* Stands for the common file where a slot is wanted. */
#define RK_VAULT_COMMON UINT32_MAX

/* Within the vault, these tell a checkpoint that cannot be used from a system that refuses. */
#define RK_VAULT_DAMAGED REKNIT_FAILED
#define RK_VAULT_TOO_NEW REKNIT_MISMATCH

enum {
    RK_VAULT_FORMAT = 1
};

typedef struct {
    char text[104];
} rk_vault_name;

rk_vault_name rk_vault_folder_name(const rk_saved_id *id);
rk_vault_name rk_vault_part_name(uint32_t slot);
rk_vault_name rk_vault_mark_name(uint64_t mark);
/* Random, because pods share process ids. */
rk_vault_name rk_vault_temporary_name(void);

bool rk_vault_parse_part_name(const char *name, uint32_t *slot);
bool rk_vault_is_mark(const char *name);
bool rk_vault_is_temporary(const char *name);

/* Negative if `a` is the older. */
int rk_vault_compare(const rk_saved_id *a, const rk_saved_id *b);

/* These return a descriptor, or -1 with errno. Opening makes NFS look afresh at a directory. */
int rk_vault_open_directory(const char *directory);
int rk_vault_open_folder(int root, const rk_saved_id *id);
/* Follows no link. */
int rk_vault_open_real_folder(int root, const rk_saved_id *id);
/* Makes the folder if need be, durably. */
int rk_vault_make_folder(int root, const rk_saved_id *id);

/* Makes a directory unless the name is taken, and returns 0, or -1 with errno. Whoever may write in
 * `parent` may write in it, whatever the umask, as pods may differ in their user ids. That opens
 * nothing new, except under a sticky parent such as /tmp. */
int rk_vault_make_shared(int parent, const char *name, bool even_if_sticky);

/* Leaves `directory` open. NULL with errno on failure. */
DIR *rk_vault_entries(int directory);

typedef struct {
    rk_saved_id *ids; /* newest first; owned */
    size_t count;
} rk_vault_list;

/* Every checkpoint, sealed or not. */
REKNIT_MUST_USE reknit_status rk_vault_list_folders(int root, rk_vault_list *list, rk_error *error);

/* False only if it is certain that there is no manifest. */
bool rk_vault_is_sealed(int folder);

/* Whether a file was written so lately that its writer may still be at work. */
bool rk_vault_is_fresh(int directory, const char *name);

/* fsync, but a file system that has none for directories is no failure. */
int rk_vault_sync_directory(int directory);

/* Whether an errno is that of a full disk or quota. */
bool rk_vault_means_no_room(int failure);

/* Ignores -1. */
void rk_vault_close(int descriptor);

/* Returns `status`. If that is a failure, the error then names the directory, or with an `id` the
 * checkpoint's folder. */
REKNIT_MUST_USE reknit_status rk_vault_blame(reknit_status status, const char *directory,
                                             const rk_saved_id *id, rk_error *error);
