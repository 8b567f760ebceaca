/* What the webhook does to a pod. No I/O. */
#pragma once

#include "template.h"

#define RK_CREDENTIALS_VOLUME "reknit-credentials"

typedef struct {
    const rk_settings *settings; /* from rk_template_read, with the job's workers */
    const char *ring;
    const char *secret;
    const char *image;
    const char *image_pull_policy;
    bool use_index; /* whether the pod's index within its owner names a slot of the job */
} rk_injection;

/* Adds whatever the pod lacks, so a second call changes nothing. */
void rk_inject(cJSON *pod, const rk_injection *injection);
