/* One call's way into the queue: the rules of order, its inputs, and the wait for it. */
#pragma once

#include "client/result.h"

typedef struct {
    const void *bytes;
    size_t length;
} rk_input;

typedef struct {
    rk_destination destination; /* without what the options add: the name and the view */
    rk_input input;
    rk_input local;
    const void *return_address; /* into the user's code */
    const char *site;           /* from the options */
} rk_call;

/* Starts the call, and waits for it unless the options ask for a ticket. */
REKNIT_MUST_USE reknit_status rk_call_run(reknit_world *world, rk_call *call,
                                          const reknit_options *options);
