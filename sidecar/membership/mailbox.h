/* Passes state between the membership thread, which must never block, and the data thread, which
 * may. The first posts its view of the job; the second posts its status and progress. Nothing is
 * queued: each side sees only the other's newest. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "net/control/control.h"
#include "protocol/recovery/view.h"

typedef enum {
    RK_NOTICE_FROM_POD,
    RK_NOTICE_FROM_CLOUD,
    RK_NOTICE_ORIGINS
} rk_notice_origin;

typedef struct {
    pthread_mutex_t lock;
    rk_view view;
    rk_member_status status;
    _Atomic bool new_view;
    bool new_status;
    _Atomic uint64_t progress[sizeof(rk_progress) / sizeof(uint64_t)];
    rk_notice notices[RK_NOTICE_ORIGINS];
    int64_t notice_lapses_at[RK_NOTICE_ORIGINS];
    bool new_notice;
    int data_wake_fd; /* an eventfd that wakes the data thread */
    rk_control *control;
} rk_mailbox;

/* `control` must be set before the first status is posted. */
REKNIT_MUST_USE reknit_status rk_mailbox_open(rk_mailbox *mailbox, rk_error *error);

void rk_mailbox_post_view(rk_mailbox *mailbox, const rk_view *view);
bool rk_mailbox_take_view(rk_mailbox *mailbox, rk_view *view);

/* Does nothing if the status is unchanged. */
void rk_mailbox_post_status(rk_mailbox *mailbox, const rk_member_status *status);
bool rk_mailbox_take_status(rk_mailbox *mailbox, rk_member_status *status);

/* Progress wakes nobody. */
void rk_mailbox_post_progress(rk_mailbox *mailbox, rk_progress progress);
rk_progress rk_mailbox_take_progress(rk_mailbox *mailbox);

/* From any thread. It replaces that origin's last one, and is withdrawn at `lapses_at`. */
void rk_mailbox_post_notice(rk_mailbox *mailbox, rk_notice_origin origin, const rk_notice *notice,
                            int64_t lapses_at);

/* Gives the notice with the soonest deadline. True if any has come or lapsed since the last call.
 */
bool rk_mailbox_take_notice(rk_mailbox *mailbox, int64_t now, rk_notice *notice);
