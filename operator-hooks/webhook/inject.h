/* What the webhook does to a pod. No I/O. */
#pragma once

#include "webhook/ring_assignment.h"
#include "webhook/template.h"

typedef struct {
    const rk_settings *settings; /* from rk_template_read, with the job's workers */
    const cJSON *ring;
    const char *image_pull_policy;
    int64_t index; /* the slot that the pod prefers, RK_NO_INDEX or RK_OWN_INDEX */
} rk_injection;

/* Adds whatever the pod lacks, so a second call changes nothing. */
void rk_inject(cJSON *pod, const rk_injection *injection);

bool rk_is_injected(const cJSON *pod);

/* Takes the sidecar and the job's Secrets out of a copy of an injected pod. */
void rk_uninject(cJSON *pod);
