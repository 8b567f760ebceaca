/* Where a call was made, for the trace. */
#pragma once

#include "shm/queue.h"

/* Writes the end of `given`, or if that is NULL, the module and offset of `return_address`. */
void rk_call_site_describe(char site[RK_SITE_SIZE], const char *given, const void *return_address);
