/* Notices from a cloud's metadata service. Off unless the cloud-notices setting names one. */
#pragma once

#include "base/notice.h"
#include "config/settings.h"

/* Replaces the service's address, as in http://127.0.0.1:8080. */
#define RK_METADATA_URL_VARIABLE "REKNIT_METADATA_URL"

/* Called at each change. A notice with no source withdraws the last one. */
typedef void rk_notice_handler(void *context, const rk_notice *notice);

/* Polls for ever, so give it a thread. It outlasts every failure of the service. */
_Noreturn void rk_cloud_watch(rk_cloud cloud, rk_notice_handler *handler, void *context);
