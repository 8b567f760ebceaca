/* The names in checkpoint-dir. Any name that is not spelt exactly as here is somebody else's. */
#pragma once

#include "disk/disk.h"

#define RK_DISK_MANIFEST "manifest.json"
#define RK_DISK_FINISHED "finished"
/* Is there from a start from zero until the first commit. */
#define RK_DISK_NO_CHECKPOINT_YET ".reknit-no-checkpoint-yet"

/* These values are stored. */
typedef enum {
    RK_PART_COMMON,
    RK_PART_SLOT,
    RK_PART_IMAGE, /* a share of the image's bytes that change */
    RK_PART_FROZEN /* a share of the rest, in a folder that checkpoints have in common */
} rk_part_kind;

/* One of a checkpoint's .rk files. {0} is the common file. */
typedef struct {
    rk_part_kind kind;
    uint32_t index;  /* the slot or the share */
    uint32_t shares; /* 0 unless it is a share */
} rk_disk_part;

static inline bool rk_disk_same_part(rk_disk_part a, rk_disk_part b) {
    return a.kind == b.kind && a.index == b.index && a.shares == b.shares;
}

typedef struct {
    char text[104];
} rk_disk_name;

rk_disk_name rk_disk_folder_name(const rk_saved_id *id);
bool rk_disk_parse_folder_name(const char *name, rk_saved_id *id);

rk_disk_name rk_disk_frozen_folder_name(const rk_image_layout *layout);
bool rk_disk_is_frozen_folder(const char *name);

rk_disk_name rk_disk_part_name(rk_disk_part part);
bool rk_disk_parse_part_name(const char *name, rk_disk_part *part);

/* An empty file that says that the part is whole and durable, as buckets have no rename. */
rk_disk_name rk_disk_done_name(rk_disk_part part);
bool rk_disk_parse_done_name(const char *name, rk_disk_part *part);

rk_disk_name rk_disk_owner_name(uint64_t job);
bool rk_disk_parse_owner_name(const char *name, uint64_t *job);

typedef struct {
    uint64_t job;
    uint64_t holder;
    uint64_t serial;
    int64_t duration_ms;
    bool may_end;
} rk_lease_name;

rk_disk_name rk_disk_lease_name(const rk_lease_name *lease);
bool rk_disk_parse_lease_name(const char *name, rk_lease_name *lease);

/* Random, because pods share process ids. */
rk_disk_name rk_disk_temporary_name(void);
bool rk_disk_is_temporary(const char *name);
