/* The steps of rk_cloud_watch. Private to notices/. */
#pragma once

#include "notices/cloud.h"
#include "notices/metadata.h"

typedef struct {
    rk_cloud cloud;
    rk_metadata service;
    rk_warning reported;
    int muted_polls; /* this many must succeed in a row before a failure is logged again */
} rk_poller;

/* Makes no request. `cloud` is not RK_CLOUD_OFF. */
rk_poller rk_poller_new(rk_cloud cloud);
void rk_poller_free(rk_poller *poller);

/* Asks once, and calls the handler if the notice has changed. After a failure, the last notice
 * stands. */
void rk_poller_poll(rk_poller *poller, rk_notice_handler *handler, void *context);
