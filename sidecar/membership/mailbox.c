#include "membership/mailbox.h"

#include <string.h>
#include <sys/eventfd.h>

reknit_status rk_mailbox_open(rk_mailbox *mailbox, rk_error *error) {
    *mailbox = (rk_mailbox){.lock = PTHREAD_MUTEX_INITIALIZER,
                            .data_wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    return mailbox->data_wake_fd < 0 ? RK_FAIL_ERRNO(error, "cannot create an eventfd") : REKNIT_OK;
}

/* Every atomic here is relaxed. The lock orders the view, `new_view` only saves taking it, and the
 * eventfd ends any sleep that began on a stale reading. Progress is only a hint. */

void rk_mailbox_post_view(rk_mailbox *mailbox, const rk_view *view) {
    pthread_mutex_lock(&mailbox->lock);
    rk_view_copy(&mailbox->view, view);
    atomic_store_explicit(&mailbox->new_view, true, memory_order_relaxed);
    pthread_mutex_unlock(&mailbox->lock);
    eventfd_write(mailbox->data_wake_fd, 1);
}

bool rk_mailbox_take_view(rk_mailbox *mailbox, rk_view *view) {
    if (!atomic_load_explicit(&mailbox->new_view, memory_order_relaxed)) {
        return false;
    }
    pthread_mutex_lock(&mailbox->lock);
    rk_view taken = mailbox->view;
    mailbox->view = *view;
    *view = taken;
    atomic_store_explicit(&mailbox->new_view, false, memory_order_relaxed);
    pthread_mutex_unlock(&mailbox->lock);
    return true;
}

void rk_mailbox_post_status(rk_mailbox *mailbox, const rk_member_status *status) {
    /* Only this thread writes the copy, so it may read it unlocked. As the copy is bytewise,
     * padding can at worst cause one needless wake-up. */
    if (memcmp((const char *)&mailbox->status, (const char *)status, sizeof *status) == 0) {
        return;
    }
    pthread_mutex_lock(&mailbox->lock);
    memcpy(&mailbox->status, status, sizeof *status);
    mailbox->new_status = true;
    pthread_mutex_unlock(&mailbox->lock);
    rk_control_wake(mailbox->control);
}

bool rk_mailbox_take_status(rk_mailbox *mailbox, rk_member_status *status) {
    pthread_mutex_lock(&mailbox->lock);
    bool is_new = mailbox->new_status;
    if (is_new) {
        *status = mailbox->status;
    }
    mailbox->new_status = false;
    pthread_mutex_unlock(&mailbox->lock);
    return is_new;
}

/* Word by word, so a sample may mix two. The next one then differs, which counts as movement. */
void rk_mailbox_post_progress(rk_mailbox *mailbox, rk_progress progress) {
    uint64_t words[RK_COUNT(mailbox->progress)];
    memcpy(words, &progress, sizeof words);
    for (size_t i = 0; i < RK_COUNT(words); i++) {
        atomic_store_explicit(&mailbox->progress[i], words[i], memory_order_relaxed);
    }
}

rk_progress rk_mailbox_take_progress(rk_mailbox *mailbox) {
    uint64_t words[RK_COUNT(mailbox->progress)];
    for (size_t i = 0; i < RK_COUNT(words); i++) {
        words[i] = atomic_load_explicit(&mailbox->progress[i], memory_order_relaxed);
    }
    rk_progress progress;
    memcpy(&progress, words, sizeof progress);
    return progress;
}

void rk_mailbox_post_notice(rk_mailbox *mailbox, rk_notice_origin origin, const rk_notice *notice,
                            int64_t lapses_at) {
    pthread_mutex_lock(&mailbox->lock);
    mailbox->notices[origin] = *notice;
    mailbox->notice_lapses_at[origin] = lapses_at;
    mailbox->new_notice = true;
    pthread_mutex_unlock(&mailbox->lock);
    rk_control_wake(mailbox->control);
}

bool rk_mailbox_take_notice(rk_mailbox *mailbox, int64_t now, rk_notice *notice) {
    pthread_mutex_lock(&mailbox->lock);
    rk_notice *notices = mailbox->notices;
    bool is_new = mailbox->new_notice;
    for (size_t origin = 0; origin < RK_NOTICE_ORIGINS; origin++) {
        if (rk_notice_given(&notices[origin]) && now > mailbox->notice_lapses_at[origin]) {
            notices[origin] = (rk_notice){0};
            is_new = true;
        }
    }
    *notice = *rk_notice_sooner(&notices[RK_NOTICE_FROM_POD], &notices[RK_NOTICE_FROM_CLOUD]);
    mailbox->new_notice = false;
    pthread_mutex_unlock(&mailbox->lock);
    return is_new;
}
