/* What the Kubernetes API has said of a job's pods, and the notices that follow from it. */
#pragma once

#include "kube/watch.h"
#include "roster/pod_set.h"

/* Set `handler` and `context`, and leave the rest zero. One thread at a time may use a view. */
typedef struct {
    rk_pods_handler *handler;
    void *context;
    bool listed;
    bool job_deleted;
    rk_pod_set pods;    /* with the notices that a pod's own object gives */
    cJSON *terminating; /* the Ring's spec.doomedNodes: a taint's key for each node's name */
    rk_pod_set reported;
} rk_pod_view;

void rk_pod_view_free(rk_pod_view *view);

/* Each calls the handler if the pods or their notices have changed, once the pods have been listed.
 */
void rk_pod_view_list(rk_pod_view *view, const cJSON *pods, int64_t now);
void rk_pod_view_change(rk_pod_view *view, rk_kube_change change, const cJSON *pod, int64_t now);

/* Takes the Ring's spec, or NULL if it is not known. */
void rk_pod_view_spec(rk_pod_view *view, const cJSON *spec);

/* The Ring is gone, or is being deleted, as it is with its workload. That is final. */
void rk_pod_view_ring_deleted(rk_pod_view *view);
