/* The files that ship beside this program: bin/reknit-exec, lib/libreknit.so, and the Python
 * package in lib/reknit-python. */
#pragma once

#include <limits.h>

#include "base/status.h"

#define RK_PYTHON_NAME "reknit-python" /* always beside the library */

typedef struct {
    char reknit[PATH_MAX];
    char exec[PATH_MAX];
    char library[PATH_MAX];
    char python[PATH_MAX];
} rk_installation;

REKNIT_MUST_USE reknit_status rk_installation_find(rk_installation *found, rk_error *error);

/* Gives a trainer of any UID what it needs in `directory`. Files in use there stay intact. */
REKNIT_MUST_USE reknit_status rk_installation_copy(const char *directory, rk_error *error);

REKNIT_MUST_USE reknit_status rk_path_join(char path[PATH_MAX], const char *directory,
                                           const char *name, rk_error *error);
