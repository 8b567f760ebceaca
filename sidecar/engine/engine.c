#include "engine/engine.h"

#include <inttypes.h>
#include <sched.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "engine/deadlock.h"
#include "engine/dispatch.h"
#include "engine/socket_requests.h"
#include "engine/trainer_lifecycle.h"

/* However busy the data path is, the socket gets a turn this often. */
enum {
    POLL_EVERY_US = 2000
};

struct rk_engine {
    const rk_settings *settings;
    const rk_disk *disk;
    rk_mailbox *mailbox;
    rk_events *events;
    rk_mesh *mesh;

    rk_view view;
    rk_recovery recovery;
    rk_journal journal;
    rk_transfers catch_up;
    bool sending_setup; /* `catch_up` runs beside the calls, for an understudy */
    rk_world_call call;
    rk_coordinators coordinators;
    rk_message_transport *transport;
    rk_checkpoint_writer *checkpoint_writer;
    rk_checkpoint_reader *checkpoint_reader;
    rk_live_state live;
    rk_pause_timer pause;
    bool logged_divergence;

    rk_socket_server server;
    rk_local_ranks ranks;
    rk_drain drain;
    rk_status_sources status;
    rk_deadlock_detector deadlock;
    rk_dispatcher dispatcher;
    rk_requests requests;
};

static void init_data_path(rk_engine *engine) {
    rk_journal *journal = &engine->journal;
    rk_recovery *recovery = &engine->recovery;
    engine->catch_up =
        (rk_transfers){.journal = journal, .recovery = recovery, .mesh = engine->mesh};
    rk_world_call_init(&engine->call, journal, recovery, engine->mesh, &engine->view.roster);
    engine->transport = rk_transport_create(journal, recovery, engine->mesh);
    engine->coordinators = (rk_coordinators){.journal = journal,
                                             .recovery = recovery,
                                             .roster = &engine->view.roster,
                                             .transport = engine->transport,
                                             .settings = engine->settings,
                                             .events = engine->events};
    engine->live.context = (rk_live_context){.journal = journal,
                                             .recovery = recovery,
                                             .roster = &engine->view.roster,
                                             .transport = engine->transport};
    engine->live.images = (rk_images){.writer = engine->checkpoint_writer,
                                      .reader = engine->checkpoint_reader,
                                      .events = engine->events,
                                      .wake_fd = engine->mailbox->data_wake_fd};
    rk_checkpoint_writer_serve_with(engine->checkpoint_writer, rk_images_serve_writer,
                                    &engine->live.images);
    rk_live_state_init(&engine->live, engine->settings->heartbeat_timeout_ms);
}

static void init_ranks(rk_engine *engine, const char *pod) {
    rk_local_ranks *ranks = &engine->ranks;
    ranks->pod = pod;
    ranks->settings = engine->settings;
    ranks->view = &engine->view;
    ranks->recovery = &engine->recovery;
    ranks->journal = &engine->journal;
    ranks->nccl =
        (rk_nccl_world_call){.coordinators = &engine->coordinators, .call = &engine->call};
    ranks->live = &engine->live;
    ranks->events = engine->events;
    ranks->messages = (rk_message_context){.journal = &engine->journal,
                                           .recovery = &engine->recovery,
                                           .transport = engine->transport,
                                           .kernels = engine->call.kernels,
                                           .verify = engine->settings->verify_replay,
                                           .patience_ms = engine->settings->heartbeat_timeout_ms};
    rk_local_ranks_init(ranks);
}

static void init_services(rk_engine *engine) {
    rk_local_ranks *ranks = &engine->ranks;
    engine->drain = (rk_drain){.view = &engine->view,
                               .images = &engine->live.images,
                               .recovery = &engine->recovery,
                               .mailbox = engine->mailbox,
                               .checkpoint_writer = engine->checkpoint_writer};
    engine->status = (rk_status_sources){ranks, &engine->call, &engine->pause};
    engine->deadlock =
        (rk_deadlock_detector){.ranks = ranks, .pause = &engine->pause, .events = engine->events};
    engine->dispatcher = (rk_dispatcher){.ranks = ranks,
                                         .call = &engine->call,
                                         .checkpoint_writer = engine->checkpoint_writer,
                                         .checkpoint_reader = engine->checkpoint_reader,
                                         .timing.pause = &engine->pause};
    engine->requests = (rk_requests){&engine->server, ranks,           &engine->drain,
                                     &engine->call,   &engine->status, engine->events};
}

reknit_status rk_engine_open(const rk_engine_options *options, rk_engine **opened,
                             rk_error *error) {
    rk_engine *engine = *opened = rk_allocate(1, sizeof *engine);
    engine->settings = options->settings;
    engine->disk = options->disk;
    engine->mailbox = options->mailbox;
    engine->events = options->events;
    engine->mesh = options->mesh;
    engine->view.incarnation = options->incarnation;
    rk_recovery *recovery = &engine->recovery;
    rk_recovery_init(recovery, options->incarnation);
    recovery->processes = RK_MAX(engine->settings->processes, 1);
    RK_TRY(rk_journal_open(&engine->journal, recovery, engine->settings->memory_bytes, error));
    RK_TRY(rk_checkpoint_writer_start(engine->settings, engine->disk, &engine->journal, recovery,
                                      engine->events, engine->mailbox->data_wake_fd,
                                      &engine->checkpoint_writer, error));
    rk_checkpoint_reader_options reader = {.settings = engine->settings,
                                           .disk = engine->disk,
                                           .view = &engine->view,
                                           .journal = &engine->journal,
                                           .recovery = recovery,
                                           .events = engine->events,
                                           .wake_fd = engine->mailbox->data_wake_fd};
    RK_TRY(rk_checkpoint_reader_start(&reader, &engine->checkpoint_reader, error));
    init_data_path(engine);
    init_ranks(engine, options->pod);
    init_services(engine);
    engine->drain.in_cluster = options->in_cluster;
    return rk_socket_server_open(&engine->server, options->directory, recovery->processes, error);
}

static void restart_trainers(rk_engine *engine, const char *reason) {
    rk_local_ranks_disconnect_all(&engine->ranks, RK_TRAINER_RESTARTING, REKNIT_RESTART, reason);
    rk_journal_drop_message_log(&engine->journal);
}

static void pause_for_epoch(rk_engine *engine) {
    const rk_roster *roster = &engine->view.roster;
    rk_mesh_enter(engine->mesh, roster, engine->recovery.seat);
    rk_world_call_enter_epoch(&engine->call);
    engine->recovery.status.report.knows_progress = engine->journal.message_log.progress != NULL;
    if (!rk_recovery_keeps_trainer(&engine->recovery)) {
        restart_trainers(engine, "this worker has handed its slot over");
    }
    for (uint32_t local = 0; local < engine->recovery.processes; local++) {
        rk_nccl_group_call_pause(&engine->ranks.all[local].group_call);
    }
    rk_live_state_enter_epoch(&engine->live);
    rk_transport_enter_epoch(engine->transport);
    rk_pause_timer_enter_epoch(&engine->pause, roster, engine->recovery.role == RK_ROLE_ACTIVE);
}

static void take_step(rk_engine *engine, rk_recovery_step step) {
    rk_nccl_world_call_abandon(&engine->ranks.nccl);
    rk_world_call_abandon(&engine->call);
    for (uint32_t local = 0; local < engine->recovery.processes; local++) {
        if (engine->ranks.all[local].session) {
            rk_session_withdraw_partial_result(engine->ranks.all[local].session);
        }
    }
    rk_local_ranks_release_caller(&engine->ranks);
    rk_transfers_abandon(&engine->catch_up);
    rk_checkpoint_reader_abandon(engine->checkpoint_reader);
    engine->sending_setup = false;
    rk_progress_query_cancel(&engine->ranks.progress);
    switch (step) {
    case RK_STEP_FORGET:
        restart_trainers(engine, "this worker is no longer in the ring");
        rk_mesh_enter(engine->mesh, &engine->view.roster, RK_NO_SLOT);
        engine->pause.active = false;
        rk_live_state_enter_epoch(&engine->live);
        rk_transport_enter_epoch(engine->transport);
        rk_restart_forget_deaths(&engine->ranks.restarts);
        break;
    case RK_STEP_ROLL_BACK:
        restart_trainers(engine, "the job rolls back to a checkpoint, so every trainer restarts");
        break;
    case RK_STEP_PAUSE:
        pause_for_epoch(engine);
        break;
    case RK_STEP_COMMIT:
        rk_journal_commit(&engine->journal);
        return;
    default:
        rk_world_call_unpin(&engine->call);
        rk_transfers_start(&engine->catch_up, &engine->view.plan, &engine->journal.committed);
        engine->pause.planned_at = rk_now_ms();
    }
    rk_journal_trim(&engine->journal);
}

static bool follow_view(rk_engine *engine) {
    if (!rk_mailbox_take_view(engine->mailbox, &engine->view)) {
        return false;
    }
    rk_recovery_step step;
    while ((step = rk_recovery_follow(&engine->recovery, &engine->view)) != RK_STEP_NONE) {
        if (step == RK_STEP_AMEND) {
            rk_mesh_amend(engine->mesh, &engine->view.roster);
        } else if (step == RK_STEP_SEND) {
            rk_transfers_abandon(&engine->catch_up);
            rk_transfers_start(&engine->catch_up, &engine->view.plan, &engine->journal.committed);
            engine->sending_setup = true;
        } else {
            take_step(engine, step);
        }
    }
    rk_lifecycle_end_hung(&engine->ranks, engine->events);
    if (engine->view.failure != REKNIT_OK) {
        rk_local_ranks_disconnect_all(&engine->ranks, RK_TRAINER_JOINED, engine->view.failure,
                                      engine->view.reason);
    }
    return true;
}

static reknit_status catch_up(rk_engine *engine, bool *moved, rk_error *error) {
    RK_TRY(rk_transfers_drive(&engine->catch_up, moved, error));
    if (!rk_transfers_done(&engine->catch_up)) {
        return REKNIT_OK;
    }
    bool done;
    rk_image_layout layout;
    rk_disk_image *image;
    RK_TRY(rk_checkpoint_reader_restore(engine->checkpoint_reader, &done, &layout, &image, error));
    if (image) {
        rk_images_restored(&engine->live.images, &layout, image);
    }
    if (done) {
        rk_recovery_synced(&engine->recovery, &engine->view.plan);
        rk_progress_query_start(&engine->ranks.progress, &engine->view.plan.know_progress);
        engine->pause.synced_at = rk_now_ms();
        *moved = true;
    }
    return REKNIT_OK;
}

/* Once, as replicas that have drifted apart stay so. */
static void log_divergence(rk_engine *engine) {
    rk_diverged_ranks diverged = rk_round_diverged(&engine->call.round, &engine->recovery);
    uint64_t step = engine->journal.committed.step;
    if (engine->logged_divergence || rk_slot_set_count(&diverged.slots) == 0) {
        return;
    }
    engine->logged_divergence = true;
    rk_slot_set_text ranks =
        rk_slot_set_describe_ranks(&diverged.slots, engine->recovery.processes, diverged.locals);
    rk_emit(engine->events, RK_WARN, "replicas_diverged",
            RK_FIELDS(RK_TEXT("ranks", ranks.text), RK_NUMBER("step", step)),
            "At step %" PRIu64 ", the shared checkpoint of rank %s differs from the others'. "
            "A recovery would copy any one of them, so put what differs in the local part.",
            step, ranks.text);
}

static void after_checkpoint(rk_engine *engine, uint8_t flags) {
    log_divergence(engine);
    bool is_chief = rk_round_is_chief(&engine->recovery);
    if (engine->recovery.held.boundary && (is_chief || !engine->live.sizes.may_differ)) {
        rk_images_after_boundary(&engine->live.images, &engine->live.sizes, flags, is_chief);
    } else if (flags & RK_FLAG_SAVE) {
        rk_snapshot *snapshot = rk_snapshot_take(&engine->journal, &engine->recovery,
                                                 &engine->view.roster, is_chief, NULL, NULL);
        if (snapshot) {
            rk_checkpoint_writer_submit(engine->checkpoint_writer, snapshot);
        } else {
            rk_recovery_saved(&engine->recovery, engine->recovery.held.checkpoint, true);
        }
    }
    if (flags & RK_FLAG_HOLD) {
        rk_pause_timer_begin(&engine->pause);
    }
}

/* A trainer that has restarted since it made the call may be elsewhere in the history. */
static void show_partial_result(rk_engine *engine) {
    rk_span settled = rk_world_call_final_prefix(&engine->call);
    for (uint32_t local = 0; settled.length > 0 && local < engine->recovery.processes; local++) {
        rk_session *session = engine->ranks.all[local].session;
        if (session && session->ran_live) {
            rk_session_show_partial_result(session, settled);
        }
    }
}

/* Over TCP or by NCCL, it ends in the same journal. */
static reknit_status drive_world_call(rk_engine *engine, bool *moved, rk_error *error) {
    const rk_recovery *recovery = &engine->recovery;
    const rk_entry *entry = &engine->call.entry;
    uint64_t done = recovery->held.done;
    bool over_tcp = recovery->in_flight;
    RK_TRY(over_tcp ? rk_world_call_drive(&engine->call, moved, error)
                    : rk_nccl_world_call_journal(&engine->ranks.nccl, moved, error));
    if (recovery->in_flight) {
        show_partial_result(engine);
        return REKNIT_OK;
    }
    if (!over_tcp && recovery->held.done == done) {
        return REKNIT_OK;
    }
    rk_local_ranks_release_caller(&engine->ranks);
    rk_status_time_call(&engine->status, engine->dispatcher.timing.call_began_us);
    rk_pause_timer_end(&engine->pause, engine->events, engine->journal.committed.step);
    if (entry->signature.kind == RK_CALL_CHECKPOINT) {
        after_checkpoint(engine, entry->flags);
    }
    return REKNIT_OK;
}

static bool move_data(rk_engine *engine) {
    const rk_recovery *recovery = &engine->recovery;
    if (recovery->status.failure != REKNIT_OK || rk_roster_ended(&engine->view.roster)) {
        return false;
    }
    bool moved = false;
    rk_error error;
    reknit_status status = REKNIT_OK;
    if (recovery->mode == RK_SYNCING) {
        status = catch_up(engine, &moved, &error);
    } else if (rk_local_ranks_carry_messages(&engine->ranks)) {
        status = rk_transport_drive(engine->transport, &moved, &error);
    }
    if (status == REKNIT_OK && engine->sending_setup) {
        status = rk_transfers_drive(&engine->catch_up, &moved, &error);
        engine->sending_setup = !rk_transfers_done(&engine->catch_up);
    }
    if (status == REKNIT_OK && rk_local_ranks_are_in_call(&engine->ranks) &&
        !recovery->held.diverged) {
        status = drive_world_call(engine, &moved, &error);
    }
    if (status != REKNIT_OK) {
        rk_local_ranks_fail(&engine->ranks, status, &error);
    }
    return moved;
}

/* Writes the files that the leader asks for, as notices are about to run out. */
static bool rescue(rk_engine *engine) {
    rk_recovery *recovery = &engine->recovery;
    rk_rescue files;
    if (engine->live.images.holds_trainers || !rk_recovery_take_rescue(recovery, &files)) {
        return false;
    }
    if (recovery->held.boundary && files.common) {
        rk_images_rescue(&engine->live.images, &engine->live.sizes, &files);
    } else {
        rk_checkpoint_writer_submit(engine->checkpoint_writer,
                                    rk_snapshot_take_files(&engine->journal, recovery,
                                                           &engine->view.roster, &files, NULL,
                                                           NULL));
    }
    return true;
}

static void publish_status(rk_engine *engine) {
    int broken = rk_mesh_broken(engine->mesh, NULL);
    if (broken != RK_NO_SLOT) {
        rk_recovery_link_broke(&engine->recovery, (uint32_t)broken);
    }
    rk_mailbox_post_progress(engine->mailbox, rk_status_progress(&engine->status));
    rk_mailbox_post_status(engine->mailbox, &engine->recovery.status);
    rk_status_post(&engine->status);
}

enum {
    MAILBOX,
    MESH,
    TRAINERS, /* each one's wake-up, relays and lent state, and then the socket server's */
    PER_TRAINER = 3,
    MOST_DESCRIPTORS = TRAINERS + PER_TRAINER * RK_MAX_PROCESSES + 1 + RK_MAX_CLIENTS
};

static void clear_wakeup(const struct pollfd *wake_fd) {
    eventfd_t count;
    if (wake_fd->revents) {
        eventfd_read(wake_fd->fd, &count);
    }
}

static void check_for_deadlock(rk_engine *engine) {
    rk_error error;
    reknit_status status = rk_local_ranks_carry_messages(&engine->ranks)
                               ? rk_deadlock_check(&engine->deadlock, &error)
                               : REKNIT_OK;
    if (status != REKNIT_OK) {
        rk_local_ranks_fail(&engine->ranks, status, &error);
    }
}

/* Looks at everything but the data path, after waiting for at most `timeout_ms`, or -1. */
static void poll_descriptors(rk_engine *engine, int64_t timeout_ms) {
    uint32_t processes = engine->recovery.processes;
    bool is_live = rk_local_ranks_carry_messages(&engine->ranks);
    struct pollfd fds[MOST_DESCRIPTORS];
    struct pollfd *server = &fds[TRAINERS + PER_TRAINER * processes];
    fds[MAILBOX] = (struct pollfd){engine->mailbox->data_wake_fd, POLLIN, 0};
    fds[MESH] = (struct pollfd){rk_mesh_fd(engine->mesh), POLLIN, 0};
    for (uint32_t local = 0; local < processes; local++) {
        rk_local_rank *trainer = &engine->ranks.all[local];
        rk_session *session = trainer->session;
        int relays = is_live ? rk_relays_fd(&trainer->relays) : -1;
        fds[TRAINERS + PER_TRAINER * local] =
            (struct pollfd){session ? session->wake_fd : -1, POLLIN, 0};
        fds[TRAINERS + PER_TRAINER * local + 1] = (struct pollfd){relays, POLLIN, 0};
        fds[TRAINERS + PER_TRAINER * local + 2] =
            (struct pollfd){rk_live_state_fd(&engine->live, local, is_live), POLLIN, 0};
        if (timeout_ms != 0 && session && !rk_session_arm_wakeup(session)) {
            timeout_ms = 0;
        }
    }
    size_t server_count = rk_socket_server_descriptors(&engine->server, server);
    timeout_ms = is_live ? rk_live_state_timeout(&engine->live, timeout_ms) : timeout_ms;
    timeout_ms = rk_coordinators_timeout(&engine->coordinators, timeout_ms);
    timeout_ms = rk_checkpoint_writer_timeout(engine->checkpoint_writer, timeout_ms);
    timeout_ms = rk_checkpoint_reader_timeout(engine->checkpoint_reader, timeout_ms);
    poll(fds, (nfds_t)(server - fds) + server_count,
         (int)rk_requests_timeout(&engine->requests,
                                  rk_deadlock_timeout(&engine->ranks, timeout_ms)));
    clear_wakeup(&fds[MAILBOX]);
    for (uint32_t local = 0; local < processes; local++) {
        if (engine->ranks.all[local].session) {
            rk_session_disarm_wakeup(engine->ranks.all[local].session);
        }
        clear_wakeup(&fds[TRAINERS + PER_TRAINER * local]);
    }
    rk_checkpoint_writer_collect(engine->checkpoint_writer);
    rk_requests_service(&engine->requests, server);
    check_for_deadlock(engine);
    publish_status(engine);
}

/* The trainer has its answer and no further call, and may share this processor. */
static bool awaits_trainer(const rk_engine *engine) {
    const rk_session *session = engine->ranks.all[0].session;
    return session && session->published <= session->completed;
}

void *rk_engine_run(void *argument) {
    rk_engine *engine = argument;
    int64_t worked_at = 0;
    int64_t polled_at = 0;
    bool may_sleep = false; /* nothing has happened since the last poll and status */
    for (;;) {
        int64_t timeout_ms = rk_mesh_service(engine->mesh);
        bool worked = follow_view(engine);
        worked |= rk_checkpoint_reader_drive(engine->checkpoint_reader);
        worked |= rk_dispatch(&engine->dispatcher);
        bool was_in_call = engine->recovery.in_flight;
        worked |= move_data(engine);
        worked |=
            rk_lender_drive(&engine->live.lender, rk_local_ranks_carry_messages(&engine->ranks));
        worked |= rescue(engine);
        worked |= rk_images_drive(&engine->live.images);
        worked |= rk_dispatch(&engine->dispatcher);
        int64_t now = rk_now_us();
        if (worked) {
            worked_at = now;
            may_sleep = false;
        }
        /* A recovery waits for the status, which should not wait for the spinning to end. */
        if (worked && (engine->pause.active || engine->recovery.mode != RK_LIVE)) {
            publish_status(engine);
        }
        if (now - worked_at >= RK_SPIN_US || now - polled_at >= POLL_EVERY_US) {
            if (may_sleep) {
                publish_status(engine);
            }
            poll_descriptors(engine, may_sleep ? timeout_ms : 0);
            polled_at = rk_now_us();
            may_sleep = now - worked_at >= RK_SPIN_US;
        } else if (!worked || (was_in_call && awaits_trainer(engine))) {
            sched_yield();
        }
    }
    return NULL;
}
