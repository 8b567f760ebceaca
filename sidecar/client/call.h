/* Puts one call in the queue: the rules of order, its inputs, and the wait for it. */
#pragma once

#include "client/arguments.h"

/* Starts the call, and waits for it unless the options ask for a ticket. */
REKNIT_MUST_USE reknit_status rk_call_run(reknit_world *world, rk_call *call,
                                          const reknit_options *options);
