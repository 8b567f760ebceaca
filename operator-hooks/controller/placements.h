/* Where each Ring's pods are, as a watch has reported them. With this, a node's taint costs no
 * request: a mass reclaim would otherwise list the cluster's pods once for each node. Thread-safe.
 */
#pragma once

#include "controller/workqueue.h"
#include "kube/watch.h"

typedef struct rk_placements rk_placements;

rk_placements *rk_placements_new(void);
void rk_placements_free(rk_placements *placements);

/* Returns whether the pod is new, or has been given a node. */
bool rk_placements_record(rk_placements *placements, rk_kube_change change, const cJSON *pod);

/* Takes the place of all that was recorded. */
void rk_placements_replace(rk_placements *placements, const cJSON *pods);

/* Adds the Rings of the pods whose `field`, "spec.nodeName" or "metadata.namespace", has `value`.
 */
void rk_placements_enqueue(rk_placements *placements, const char *field, const char *value,
                           rk_workqueue *queue);
