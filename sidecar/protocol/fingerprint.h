/* Comparing the environments of base/environment.h. */
#pragma once

#include "base/status.h"

/* MISMATCH unless all are equal, with the first key that differs, and which ranks have what. An
 * absent rank has NULL. */
REKNIT_MUST_USE reknit_status rk_fingerprints_compare(const char *const *by_rank, uint32_t count,
                                                      rk_error *error);

/* MISMATCH, with the key and both values, unless a newcomer's is the job's. */
REKNIT_MUST_USE reknit_status rk_fingerprint_admit(const char *job, const char *newcomer,
                                                   rk_error *error);

/* The same for a checkpoint that an earlier job saved, but that versions may differ. */
REKNIT_MUST_USE reknit_status rk_fingerprint_resume(const char *saved, const char *job,
                                                    rk_error *error);
