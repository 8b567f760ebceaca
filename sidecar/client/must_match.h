#pragma once

#include "base/environment.h"
#include "base/status.h"

/* Writes the pairs and Reknit's version as base/environment.h says. */
REKNIT_MUST_USE reknit_status rk_must_match_write(const reknit_pair *pairs, size_t count,
                                                  char text[RK_ENVIRONMENT_SIZE], rk_error *error);
