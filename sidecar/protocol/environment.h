/* Comparing the environments of base/environment.h. */
#pragma once

#include "base/status.h"

/* MISMATCH unless all are equal, with the first key that differs, and which ranks have what. */
REKNIT_MUST_USE reknit_status rk_environments_compare(const char *const *by_rank, uint32_t count,
                                                      rk_error *error);

/* MISMATCH, with the key and both values, unless a newcomer's is the job's. */
REKNIT_MUST_USE reknit_status rk_environment_admit(const char *job, const char *newcomer,
                                                   rk_error *error);
