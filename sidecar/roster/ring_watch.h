/* watch_pods for a Ring: follows the job's pods and, on a second thread, the Ring itself. */
#pragma once

#include "kube/client.h"
#include "roster/store.h"

#define RK_RING_API "reknit.dev/v1alpha1"

typedef struct {
    const char *ring;
    rk_kube *pod_client;
    rk_kube *ring_client;
    /* The Ring's spec as last read, or NULL. Without it, the first report could withdraw a notice
     * that still stands. */
    const cJSON *spec;
    rk_pods_handler *handler;
    rk_keep_going *keep_going;
    void *context;
} rk_ring_watch;

void rk_ring_watch_run(const rk_ring_watch *options);
