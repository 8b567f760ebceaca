/* The webhook stores nothing. It writes the Ring that a pod needs into an annotation of the pod,
 * and the controller makes the Ring once such a pod is stored. No I/O. */
#pragma once

#include "common/ring.h"

/* A Ring that is not stored yet, for the caller to delete. `owner` is a reference, or NULL. Its
 * Secret's name depends on `spec`, so a pod that was admitted with another spec cannot start. */
cJSON *rk_proposal_new(const char *name, const cJSON *spec, const cJSON *owner);

/* Also labels the pod as the Ring's. */
void rk_proposal_attach(cJSON *pod, const cJSON *ring);
void rk_proposal_detach(cJSON *pod);

/* The Ring that a pod is waiting for, for the caller to delete. NULL once the pod has started or is
 * being deleted, as the Ring of such a pod must not come back. */
cJSON *rk_proposal_read(const cJSON *pod);
