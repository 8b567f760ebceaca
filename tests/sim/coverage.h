/* How often each fault was injected and each rare path ran, over all seeds. */
#pragma once

#include <stdbool.h>

/* `name` must be in the table in coverage.c. */
void sim_cover(const char *name);

/* Returns false if any count is zero. */
bool sim_coverage_print(void);
