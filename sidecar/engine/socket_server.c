/* The socket: the trainers' connections, and those of reknit-exec and `reknit status`. */
#include <inttypes.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/text.h"
#include "engine/engine.h"

static void close_descriptors(rk_packet *packet) {
    for (; packet->fd_count > 0; packet->fd_count--) {
        close(packet->fds[packet->fd_count - 1]);
    }
}

static void close_client(rk_socket_client *client) {
    if (client->waiting) {
        close_descriptors(&client->packet);
    }
    client->trainer = NULL;
    close(client->fd);
    client->fd = -1;
    client->waiting = false;
}

void rk_disconnect_trainer(rk_engine *engine, rk_local_rank *trainer, reknit_status status,
                           const char *reason) {
    rk_session *session = trainer->session;
    if (session && status != REKNIT_OK) {
        rk_session_end(session, status, reason);
    }
    rk_message_call_reset(&trainer->message_call);
    rk_relays_close(&trainer->relays);
    if (session && session != engine->caller) {
        rk_session_destroy(session, &engine->journal);
    }
    close_client(trainer->client);
    trainer->client = NULL;
    trainer->session = NULL;
    rk_recovery_trainer_left(&engine->recovery, trainer->local);
}

static void disconnect_client(rk_engine *engine, rk_socket_client *client) {
    if (client->trainer) {
        rk_lifecycle_on_death(engine, client->trainer);
        rk_disconnect_trainer(engine, client->trainer, REKNIT_OK, "");
    } else {
        close_client(client);
    }
}

static bool refuse(rk_packet *packet, reknit_status status, const char *text) {
    packet->status = status;
    rk_text_copy(packet->text, sizeof packet->text, text);
    return true;
}

/* NULL, with the request refused, if there is no such process. */
static rk_local_rank *trainer_named_in(rk_engine *engine, rk_packet *packet) {
    uint32_t processes = engine->recovery.processes;
    if (processes > 1 && packet->rank >= processes) {
        rk_error error;
        rk_error_set(&error, "LOCAL_RANK must be below the processes setting, which is %" PRIu32,
                     processes);
        refuse(packet, REKNIT_INVALID, error.text);
        return NULL;
    }
    return &engine->trainers[processes > 1 ? packet->rank : 0];
}

/* So that workers that differ in these settings differ in their environments. */
static bool add_settings(char *environment, uint32_t processes, rk_transport transport) {
    char whole[RK_ENVIRONMENT_SIZE + 32] = "";
    if (processes > 1) {
        rk_text_append(whole, sizeof whole, RK_ANNOTATION_PREFIX "processes=%" PRIu32 "\n",
                       processes);
    }
    if (transport != RK_TRANSPORT_AUTO) {
        rk_text_append(whole, sizeof whole, RK_ANNOTATION_PREFIX "transport=%s\n",
                       rk_transport_name(transport));
    }
    rk_text_append(whole, sizeof whole, "%s", environment);
    rk_text_mend(whole); /* as the store would, which must not make it differ */
    return rk_text_copy(environment, RK_ENVIRONMENT_SIZE, whole);
}

static bool answer_join(rk_engine *engine, rk_socket_client *client) {
    rk_packet *packet = &client->packet;
    rk_local_rank *trainer = client->trainer ? client->trainer : trainer_named_in(engine, packet);
    if (!trainer) {
        return true;
    }
    if (trainer->client && (trainer->client != client || trainer->session)) {
        return refuse(packet, REKNIT_INVALID,
                      engine->recovery.processes > 1
                          ? "this worker has a trainer with this LOCAL_RANK already"
                          : "this worker has a trainer already: init may be called once, by one "
                            "process, unless the processes setting says otherwise");
    }
    if (!trainer->client) {
        if (!add_settings(packet->text, engine->recovery.processes, engine->settings->transport)) {
            return refuse(packet, REKNIT_INVALID, "must_match is too long");
        }
        rk_drain_on_trainer_join(engine);
        trainer->client = client;
        client->trainer = trainer;
    }
    return rk_lifecycle_on_join(engine, trainer, packet);
}

static bool answer_grow(rk_engine *engine, rk_local_rank *trainer, rk_packet *packet) {
    rk_error error;
    if (rk_world_call_has_abandoned(&engine->call) && !engine->recovery.job_finished) {
        return false; /* the plan frees that memory, where growing now might evict messages */
    }
    rk_dispatch_poll_queues(engine);
    if (rk_session_grow(trainer->session, &engine->journal, packet->value, &error) == REKNIT_OK) {
        return true;
    }
    /* Room may come when a pause ends, or with the end of a dead trainer's call. */
    bool orphan = engine->caller && engine->caller != trainer->session;
    if ((engine->recovery.mode != RK_LIVE || orphan) && !engine->recovery.job_finished) {
        return false;
    }
    engine->journal.wanted_from = RK_NO_POSITION;
    reknit_status status =
        rk_session_grow(trainer->session, &engine->journal, packet->value, &error);
    if (status == REKNIT_OK) {
        return true;
    }
    trainer->state = RK_TRAINER_OUT_OF_MEMORY;
    trainer->refusal = error;
    rk_log(RK_ERROR, "out_of_memory", RK_FIELDS(RK_NUMBER("slot", engine->recovery.slot)),
           "The trainer was refused memory: %s.", error.text);
    return refuse(packet, status, error.text);
}

static bool answer_relay(rk_local_rank *trainer, rk_packet *packet) {
    if (packet->fd_count != 1 || trainer->session->elastic) {
        return refuse(packet, REKNIT_INVALID,
                      "a relay takes one socket, in a job that is not elastic");
    }
    rk_error error;
    reknit_status status =
        rk_relays_add(&trainer->relays, trainer->session, packet->fds[0], packet->rank, &error);
    if (status != REKNIT_OK) {
        return refuse(packet, status, error.text);
    }
    packet->fd_count = 0;
    return true;
}

static bool answer_trainer(rk_engine *engine, rk_socket_client *client) {
    rk_local_rank *trainer = client->trainer;
    rk_packet *packet = &client->packet;
    if (!trainer || !trainer->session) {
        return refuse(packet, REKNIT_INVALID, "only a trainer can ask for that");
    }
    return packet->kind == RK_PACKET_GROW ? answer_grow(engine, trainer, packet)
                                          : answer_relay(trainer, packet);
}

static bool answer_exit(rk_engine *engine, rk_socket_client *client) {
    rk_local_rank *trainer = trainer_named_in(engine, &client->packet);
    if (!trainer) {
        return true;
    }
    /* A wrapper may have died and left the real trainer behind. */
    if (trainer->client && trainer->client != client) {
        rk_lifecycle_on_death(engine, trainer);
        rk_disconnect_trainer(engine, trainer, REKNIT_RESTART, "this trainer's parent has ended");
    }
    return rk_lifecycle_on_exit(engine, trainer, &client->packet);
}

static bool answer_status(const rk_engine *engine, rk_packet *packet) {
    rk_buffer text = {0};
    rk_status_describe(engine, &text);
    int fd = memfd_create("reknit-status", MFD_CLOEXEC);
    bool written = fd >= 0 && pwrite(fd, text.data, text.length, 0) == (ssize_t)text.length;
    rk_buffer_free(&text);
    if (fd >= 0) {
        packet->fds[packet->fd_count++] = fd;
    }
    return written || refuse(packet, REKNIT_SYSTEM, "the sidecar cannot write its status");
}

static bool make_answer(rk_engine *engine, rk_socket_client *client) {
    switch (client->packet.kind) {
    case RK_PACKET_JOIN:
        return answer_join(engine, client);
    case RK_PACKET_GROW:
    case RK_PACKET_RELAY:
        return answer_trainer(engine, client);
    case RK_PACKET_EXITED:
        return answer_exit(engine, client);
    case RK_PACKET_NOTICE:
        return rk_drain_answer(engine);
    default:
        return answer_status(engine, &client->packet);
    }
}

static void answer(rk_engine *engine, rk_socket_client *client) {
    rk_packet *packet = &client->packet;
    if (!make_answer(engine, client)) {
        return;
    }
    client->waiting = false;
    if (packet->kind == RK_PACKET_RELAY) {
        close_descriptors(packet);
    }
    rk_error error;
    bool sent = rk_channel_send(client->fd, packet, &error) == REKNIT_OK;
    if (packet->kind == RK_PACKET_STATUS) {
        close_descriptors(packet);
    }
    if (client->trainer && !client->trainer->session) {
        rk_disconnect_trainer(engine, client->trainer, REKNIT_OK, "");
    } else if (!sent) {
        disconnect_client(engine, client);
    }
}

static void receive_from(rk_engine *engine, rk_socket_client *client) {
    rk_packet *packet = &client->packet;
    rk_error error;
    bool out_of_turn = client->waiting;
    reknit_status status = rk_channel_receive(client->fd, packet, &error);
    if (status == REKNIT_OK) {
        if (packet->kind != RK_PACKET_RELAY) {
            close_descriptors(packet);
        }
        packet->status = REKNIT_OK;
        client->waiting = true;
        if (packet->kind == RK_PACKET_NOTICE) {
            rk_drain_begin(engine, packet);
        }
    } else if (status == REKNIT_MISMATCH) {
        /* Our version, in any packet, lets the other side name both. */
        *packet = (rk_packet){.kind = RK_PACKET_JOIN, .status = status};
        rk_log(RK_ERROR, "peer_refused", NULL, "A trainer was refused: %s.", error.text);
        status = rk_channel_send(client->fd, packet, &error) == REKNIT_OK ? status : REKNIT_SYSTEM;
    }
    if (status != REKNIT_OK || out_of_turn) {
        disconnect_client(engine, client);
    }
}

/* With every place taken, connections that have asked nothing make way in turn. */
static rk_socket_client *free_client(rk_engine *engine) {
    for (size_t i = 0; i < engine->client_count; i++) {
        if (engine->clients[i].fd < 0) {
            return &engine->clients[i];
        }
    }
    for (size_t tries = 0; tries < engine->client_count; tries++) {
        rk_socket_client *client = &engine->clients[engine->next_to_drop++ % engine->client_count];
        if (!client->trainer && !client->waiting) {
            close_client(client);
            return client;
        }
    }
    return NULL;
}

static void accept_client(rk_engine *engine) {
    int fd = accept4(engine->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd < 0) {
        return;
    }
    rk_socket_client *client = free_client(engine);
    if (client) {
        client->fd = fd;
    } else {
        close(fd);
    }
}

void rk_socket_server_descriptors(const rk_engine *engine, struct pollfd *fds) {
    fds[0] = (struct pollfd){engine->listener, POLLIN, 0};
    for (size_t i = 0; i < engine->client_count; i++) {
        fds[1 + i] = (struct pollfd){engine->clients[i].fd, POLLIN, 0};
    }
}

int64_t rk_socket_server_timeout(const rk_engine *engine, int64_t timeout_ms) {
    for (size_t i = 0; i < engine->client_count; i++) {
        const rk_socket_client *client = &engine->clients[i];
        if (client->waiting && client->packet.kind == RK_PACKET_NOTICE) {
            int64_t left = RK_MAX(engine->drain.notice.deadline_ms - rk_now_ms(), 0);
            timeout_ms = rk_shorten_timeout(timeout_ms, left);
        }
    }
    return timeout_ms;
}

void rk_socket_server_service(rk_engine *engine, const struct pollfd *fds) {
    /* All are read before any is answered, so that a death is known before the next init. */
    for (size_t i = 0; i < engine->client_count; i++) {
        if (fds[1 + i].revents) {
            receive_from(engine, &engine->clients[i]);
        }
    }
    for (size_t i = 0; i < engine->client_count; i++) {
        if (engine->clients[i].waiting) {
            answer(engine, &engine->clients[i]);
        }
    }
    if (fds[0].revents) {
        accept_client(engine);
    }
}
