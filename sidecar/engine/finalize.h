/* What checkpoint-dir needs of a job's finalize. The trainers wait in that call meanwhile. */
#pragma once

#include "engine/dispatch.h"

/* Before the `next` call runs. If that is finalize, or a full checkpoint of the final state,
 * it has the newest checkpoint written, and sets *ready only when that is over.
 * FAILED if the job has resumed from a finished run, and has gone no further than that did. */
REKNIT_MUST_USE reknit_status rk_finalize_save(rk_dispatcher *dispatcher, const rk_request *next,
                                               bool *ready, rk_error *error);

/* Before finalize returns. It has the checkpoint marked as that of a finished run, and returns
 * whether that is over. */
bool rk_finalize_mark(rk_dispatcher *dispatcher);
