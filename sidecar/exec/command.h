#pragma once

#include <stdbool.h>

/* Whether the command names a launcher, or a shell script that does. */
bool rk_names_launcher(char *const *command);
