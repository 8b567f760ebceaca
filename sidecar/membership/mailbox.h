/* Between the membership thread, which must never block, and the data thread, which may. Each side
 * sees only the other's newest state. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "net/control/control.h"
#include "protocol/recovery/view.h"

/* Nothing withdraws a hook's or a signal's notice, so it lapses once the pod has outlived it. */
enum {
    RK_NOTICE_LAPSE_MS = 30000
};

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
    _Atomic uint64_t done;
    _Atomic uint64_t step;
    _Atomic bool in_call;
    rk_notice notices[RK_NOTICE_ORIGINS];
    bool new_notice;
    int data_bell; /* an eventfd */
    rk_control *control;
} rk_mailbox;

/* `control` must be set before the first standing is posted. */
REKNIT_MUST_USE reknit_status rk_mailbox_open(rk_mailbox *mailbox, rk_error *error);

void rk_mailbox_post_view(rk_mailbox *mailbox, const rk_view *view);
bool rk_mailbox_take_view(rk_mailbox *mailbox, rk_view *view);

/* Does nothing if the standing is unchanged. */
void rk_mailbox_post_status(rk_mailbox *mailbox, const rk_member_status *status);
bool rk_mailbox_take_status(rk_mailbox *mailbox, rk_member_status *status);

/* Progress wakes nobody. */
void rk_mailbox_post_progress(rk_mailbox *mailbox, rk_progress progress);
rk_progress rk_mailbox_take_progress(rk_mailbox *mailbox);

/* From any thread. It replaces that origin's last one. */
void rk_mailbox_post_notice(rk_mailbox *mailbox, rk_notice_origin origin, const rk_notice *notice);

/* The most pressing one, if any has come or lapsed. */
bool rk_mailbox_take_notice(rk_mailbox *mailbox, int64_t now, rk_notice *notice);
