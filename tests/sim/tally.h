/* How often each fault struck and each rare path ran, over all seeds. */
#pragma once

#include <stdbool.h>

/* `name` must be in the table in tally.c. */
void sim_tally(const char *name);

/* Returns false if any count is zero. */
bool sim_tally_print(void);
