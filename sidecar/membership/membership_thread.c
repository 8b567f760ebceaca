#include "membership/membership_thread.h"

#include "base/clock.h"
#include "base/thread.h"
#include "telemetry/roster_events.h"

static void on_message(void *context, uint64_t link, const uint8_t *bytes, size_t length) {
    rk_membership *membership = context;
    rk_member_message(membership->member, rk_now_ms(), link, bytes, length);
}

static void on_closed(void *context, uint64_t link) {
    rk_membership *membership = context;
    rk_member_link_closed(membership->member, rk_now_ms(), link);
}

static uint64_t dial(void *context, const rk_identity *leader) {
    rk_membership *membership = context;
    return rk_control_dial(membership->control, leader->host, leader->control_port);
}

static void send_message(void *context, uint64_t link, const void *bytes, size_t length) {
    rk_membership *membership = context;
    rk_control_send(membership->control, link, bytes, length);
}

static void hang_up(void *context, uint64_t link) {
    rk_membership *membership = context;
    rk_control_hang_up(membership->control, link);
}

static void read_roster(void *context) {
    rk_membership *membership = context;
    rk_roster_io_read(membership->roster_io);
}

static void write_roster(void *context, const rk_roster *roster) {
    rk_membership *membership = context;
    rk_roster_io_write(membership->roster_io, roster);
}

static void watch_pods(void *context, bool wanted) {
    rk_membership *membership = context;
    rk_roster_io_watch_pods(membership->roster_io, wanted);
}

static void scan_disk(void *context, const rk_rollback *rollback) {
    rk_membership *membership = context;
    rk_scanner_ask(membership->scanner, rollback);
}

/* The events come first, so that they are in the log before a trainer can end its pod. */
static void view_changed(void *context, const rk_view *view) {
    rk_membership *membership = context;
    rk_emit_roster_events(membership->events, &membership->last_view, view, membership->processes);
    rk_view_copy(&membership->last_view, view);
    rk_mailbox_post_view(membership->mailbox, view);
}

static void *run(void *argument) {
    rk_membership *membership = argument;
    rk_member *member = membership->member;
    for (;;) {
        rk_member_status status;
        bool is_new = rk_mailbox_take_status(membership->mailbox, &status);
        rk_progress progress = rk_mailbox_take_progress(membership->mailbox);
        rk_member_progress(member, &progress);
        if (is_new) {
            rk_member_set_status(member, &status);
        }
        int64_t now = rk_now_ms();
        rk_notice notice;
        if (rk_mailbox_take_notice(membership->mailbox, now, &notice)) {
            rk_member_notice(member, &notice);
        }
        rk_scanner_service(membership->scanner, member, &membership->last_view);
        rk_roster_io_deliver(membership->roster_io, member, now);
        rk_control_service(membership->control, rk_member_advance(member, now) - now);
    }
    return NULL;
}

reknit_status rk_membership_start(rk_membership *membership, rk_member_config config,
                                  const rk_credentials *credentials, rk_store *store,
                                  rk_error *error) {
    rk_control_options options = {.host = config.identity.host,
                                  .port = config.identity.control_port,
                                  .workers = config.workers,
                                  .credentials = credentials,
                                  .context = membership,
                                  .message = on_message,
                                  .closed = on_closed};
    RK_TRY(rk_control_open(&options, &membership->control, error));
    config.identity.control_port = rk_control_port(membership->control);
    membership->mailbox->control = membership->control;
    membership->last_view.incarnation = config.identity.incarnation;
    RK_TRY(rk_roster_io_start(store, membership->control, &membership->roster_io, error));
    rk_scanner_options scanner = {membership->disk, membership->job_name, &config,
                                  membership->control, membership->events};
    RK_TRY(rk_scanner_start(&scanner, &membership->scanner, error));
    rk_member_actions actions = {.context = membership,
                                 .dial = dial,
                                 .send = send_message,
                                 .hang_up = hang_up,
                                 .read_roster = read_roster,
                                 .write_roster = write_roster,
                                 .watch_pods = watch_pods,
                                 .scan_disk = scan_disk,
                                 .view_changed = view_changed};
    membership->member = rk_member_create(&config, &actions, rk_now_ms());
    return rk_thread_start("membership", run, membership, error);
}
