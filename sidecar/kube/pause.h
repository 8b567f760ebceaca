/* Private to kube/. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Sleeps for `milliseconds` and up to a quarter more, so that clients spread out. Returns false as
 * soon as `keep_going`, unless NULL, does. */
bool rk_kube_pause(int64_t milliseconds, bool (*keep_going)(void *context), void *context);
