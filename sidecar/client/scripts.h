/* What the sidecar learns of how a process ends, and what the Python package needs to serve scripts
 * that never name Reknit. */
#pragma once

#include "reknit.h"

/* A flag for reknit_checkpoint and reknit_boundary: the state that a trainer finishes with, and
 * that ranks may have changed in ways of their own. checkpoint-dir gets the chief's copy of it, and
 * the full checkpoint before it. */
#define REKNIT_FINAL_STATE 16U

/* Tells the sidecar `text` in an RK_PACKET_REPORT of this kind, and copies the reply's text into
 * `answer`, or else the error. */
REKNIT_API reknit_status reknit_report(int kind, const char *text, char *answer, size_t size);

/* Finalizes when this process exits with 0, which Python's own atexit cannot tell. No call may be
 * in flight by then. It first saves `last`, unless that is NULL, whose parts must stay. Afterwards
 * it removes both folders, which may be "", with the files in them. Returns false if that cannot be
 * arranged. */
REKNIT_API bool reknit_finalize_at_exit(reknit_world *world, const reknit_state *last,
                                        bool is_boundary, const char *folder, const char *other);

REKNIT_API bool reknit_has_checkpoint_dir(reknit_world *world);

/* A reknit_roll_back to the checkpoint in checkpoint-dir before the one that was loaded. */
REKNIT_API reknit_status reknit_pass_over_checkpoint(const char *reason, reknit_world *world);

/* Tells the sidecar if this process exits with an error or crashes, as a shell may hide that. */
void rk_report_exit_code_later(void);
