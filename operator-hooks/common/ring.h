/* The names and the state of a Ring. No I/O. */
#pragma once

#include "base/json.h"

#define RK_RING_LABEL "reknit.dev/ring"
#define RK_JOB_LABEL "reknit.dev/job" /* on the Rings and pods of one reknit.dev/job */

/* Valid as the name of an object and as the value of a label. */
typedef struct {
    char text[64];
} rk_name;

/* As much of `readable` as fits, then a hash of all of it and of `seed`. */
rk_name rk_name_of(const char *readable, const char *seed);

/* The fewest workers that may train. */
uint32_t rk_ring_min_workers(const cJSON *ring);

/* Whether its Secret and the like belong to the Ring itself, as where owners or revisions come and
 * go, and not to its workload. */
bool rk_ring_owns_dependents(const cJSON *ring);

/* The Secret in which Kubernetes keeps the token of the Ring's service account. */
typedef struct {
    char text[sizeof(rk_name) + 8];
} rk_token_name;
rk_token_name rk_ring_token_name(const cJSON *ring);

bool rk_ring_failed(const cJSON *ring);

/* Finished or Failed. */
bool rk_ring_ended(const cJSON *ring);

/* Whether one of its pods runs is kept in an annotation, for `kubectl get rings`. The status cannot
 * say so: sidecars write all of it, and its phase tells a job with no survivor from a new one. */
bool rk_ring_marked(const cJSON *ring, bool live);
void rk_ring_mark(cJSON *ring, bool live);
