/* A checkpoint-dir belongs to one job at a time. The owner file names that job, and stays after its
 * end. Lease files show that it is alive: its pods keep making new ones, and a job that wants the
 * directory watches whether they do. That needs no lock, rename or common clock. */
#pragma once

#include "disk/disk.h"

/* One pod's hold on the directory. */
typedef struct {
    uint64_t holder;     /* tells it from the job's other pods */
    int64_t duration_ms; /* for which a lease counts unless it is renewed */
    bool may_end;        /* the job is paused or the pod has a notice, as in a rollout */
} rk_disk_lease;

/* The identity of the job that has this secret. */
uint64_t rk_disk_job_identity(const void *secret, size_t length);

/* Makes the job the owner, and takes a lease. It waits for another job's leases to run out, and is
 * FAILED, naming that job, if one is renewed by a job that is not about to end. `description` names
 * this job to others. */
REKNIT_MUST_USE reknit_status rk_disk_claim(const rk_disk *disk, const rk_disk_lease *lease,
                                            const char *description, rk_error *error);

/* FAILED unless this pod sees the job's owner file, so a directory that is not shared fails at the
 * start, and not when it is needed. */
REKNIT_MUST_USE reknit_status rk_disk_find_owner(const rk_disk *disk, rk_error *error);

/* FAILED, naming it, if another job has claimed the directory. */
REKNIT_MUST_USE reknit_status rk_disk_check_owner(const rk_disk *disk, rk_error *error);

/* These ignore failures, after which a lease only runs out. Nothing is renewed once another job has
 * claimed the directory. */
void rk_disk_renew_lease(const rk_disk *disk, const rk_disk_lease *lease);

/* With no `lease`, it drops those of all of the job's pods. */
void rk_disk_drop_lease(const rk_disk *disk, const rk_disk_lease *lease);
