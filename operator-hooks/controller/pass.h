/* What one pass over a Ring knows, and how it tells people what it did. */
#pragma once

#include "base/log.h"
#include "common/api.h"

typedef struct {
    const rk_api *api;
    cJSON *ring;
    cJSON *pods;
    int64_t quiet_ms; /* since the Ring or its pods last gave cause to look */
    bool again;       /* something is left to do once more time has passed */
} rk_pass;

/* Logs "VERB the KIND NAME". */
void rk_pass_log(const rk_pass *pass, rk_log_level level, const char *event, const char *verb,
                 const rk_kind *kind, const cJSON *object);

/* Records a Warning Event on the Ring, once for each `reason` and `subject`, if it can. */
void rk_pass_warn(const rk_pass *pass, const char *reason, const char *subject, const char *format,
                  ...) RK_PRINTF(4, 5);

/* Takes `object` over. One that exists is left as it is, and gives MISMATCH. */
REKNIT_MUST_USE reknit_status rk_pass_create(const rk_pass *pass, const rk_kind *kind,
                                             cJSON *object, rk_error *error);

bool rk_pass_has_live_pods(const rk_pass *pass);
bool rk_pass_has_pods_in(const rk_pass *pass, const char *phase);
