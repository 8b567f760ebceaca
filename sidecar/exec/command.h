#pragma once

#include <stdbool.h>

/* Whether the command names a launcher, or a shell script that does. */
bool rk_names_launcher(char *const *command);

/* Whether it, or such a script, sets PYTHONPATH. */
bool rk_sets_pythonpath(char *const *command);

/* For a shell line that prepares and then starts Python, as `sh -c "git clone URL && python x.py"`
 * does. Changes it to delegate that Python, so that the rest can run once, and returns true. */
bool rk_delegate_python(char **command);
