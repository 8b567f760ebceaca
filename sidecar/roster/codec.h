/* A roster as JSON: the status of a Ring, and the contents of roster.json.
 *
 * This is a stored format. Readers ignore members that they do not know, so one may be added within
 * a version if older releases can do without it and may drop it. Any other change needs a new
 * `formatVersion`. The store's own token, rk_roster.version, is not a part of it. */
#pragma once

#include "base/json.h"
#include "protocol/roster.h"

/* Text that is not UTF-8 is mended, and a step of more than 15 digits is stored as 15 nines. */
cJSON *rk_roster_to_json(const rk_roster *roster);

/* Gives `roster`, which must be at least {0}, the contents of `json` and the token `version`. NULL
 * and {} are the roster of a job that nobody has led. FAILED means an unknown format, and INVALID a
 * damaged roster. A failure leaves `roster` as it was. */
REKNIT_MUST_USE reknit_status rk_roster_from_json(const cJSON *json, const char *version,
                                                  rk_roster *roster, rk_error *error);
