/* Resumes from an image that was saved inside a step (step_image.h). Every rank runs that step
 * again from the boundary, with live calls, and borrows from the image as a restarted rank would
 * from the others. */
#pragma once

#include "client/world.h"

static inline bool rk_saved_step_is_repeated(const rk_live *live) {
    return live->source == RK_FROM_IMAGE && live->saved_step.ranks != 0;
}

/* It was saved at a message, which may come at any point from now on. */
static inline bool rk_saved_step_may_be_past(const rk_live *live) {
    return live->saved_step.at_message && live->changes == REKNIT_CHANGES_COMPLETE &&
           live->calls_to_replay == 0;
}

/* After the regions are filled from an image. */
REKNIT_MUST_USE reknit_status rk_saved_step_begin(reknit_world *world);

/* Notes a call that has completed. Returns whether it says that a checkpoint is due: in a step that
 * is repeated, only if it did so at first, or the trainer would make other calls. */
bool rk_saved_step_note_call(rk_live *live, const rk_destination *to, bool is_due);

/* These two do nothing unless such a step is repeated. The first is for the world's calls. */
REKNIT_MUST_USE reknit_status rk_saved_step_before_call(reknit_world *world,
                                                        const rk_destination *to);
REKNIT_MUST_USE reknit_status rk_saved_step_after_wait(reknit_world *world, reknit_ticket ticket);

/* Sends the job to the checkpoint before, as the step cannot be repeated. */
REKNIT_MUST_USE reknit_status rk_saved_step_refuse(reknit_world *world, const char *cause);
