#include "engine/socket_requests.h"

#include <inttypes.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/text.h"
#include "engine/reports.h"
#include "engine/trainer_lifecycle.h"

static void disconnect_client(rk_local_ranks *ranks, rk_socket_client *client) {
    rk_local_rank *trainer = rk_local_ranks_find(ranks, client);
    if (trainer) {
        rk_lifecycle_on_death(ranks, trainer);
        rk_local_ranks_disconnect(ranks, trainer, REKNIT_OK, "");
    } else {
        rk_socket_client_close(client);
    }
}

static bool refuse(rk_packet *packet, reknit_status status, const char *text) {
    packet->status = status;
    rk_text_copy(packet->text, sizeof packet->text, text);
    return true;
}

/* NULL, with the request refused, if there is no such process. */
static rk_local_rank *trainer_named_in(rk_local_ranks *ranks, rk_packet *packet) {
    uint32_t processes = ranks->recovery->processes;
    if (processes > 1 && packet->rank >= processes) {
        rk_error error;
        rk_error_set(&error, "LOCAL_RANK must be below the processes setting, which is %" PRIu32,
                     processes);
        refuse(packet, REKNIT_INVALID, error.text);
        return NULL;
    }
    return &ranks->all[processes > 1 ? packet->rank : 0];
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

static bool answer_join(const rk_requests *requests, rk_socket_client *client) {
    rk_local_ranks *ranks = requests->ranks;
    rk_packet *packet = &client->packet;
    rk_local_rank *trainer =
        client->is_trainer ? rk_local_ranks_find(ranks, client) : trainer_named_in(ranks, packet);
    if (!trainer) {
        return true;
    }
    if (trainer->client && (trainer->client != client || trainer->session)) {
        ranks->shared_a_local_rank |= trainer->client != client && ranks->recovery->processes > 1;
        return refuse(packet, REKNIT_INVALID,
                      ranks->recovery->processes > 1
                          ? "this worker has a trainer with this LOCAL_RANK already"
                          : "this worker has a trainer already: init may be called once, by one "
                            "process, unless the processes setting says otherwise");
    }
    if (!trainer->client) {
        if (!add_settings(packet->text, ranks->recovery->processes, ranks->settings->transport)) {
            return refuse(packet, REKNIT_INVALID, "must_match is too long");
        }
        rk_drain_on_trainer_join(requests->drain);
        trainer->client = client;
        client->is_trainer = true;
    }
    return rk_lifecycle_on_join(ranks, trainer, packet);
}

/* For a trainer that can wait for its calls in flight, and then reuse their memory. The input file
 * seldom shrinks, so it must leave room for a result for each of its inputs.
 */
static bool grow_if_there_is_room(rk_local_ranks *ranks, rk_session *session, rk_packet *packet) {
    uint64_t size = RK_MIN(packet->value, session->size);
    uint64_t more = size - RK_MIN(size, session->granted);
    rk_error error;
    if (rk_journal_could_fit(ranks->journal, size + more) &&
        rk_session_grow(session, ranks->journal, packet->value, &error) == REKNIT_OK) {
        return true;
    }
    return refuse(packet, REKNIT_NO_MEMORY, "the calls in flight take the sidecar's memory");
}

static bool answer_grow(const rk_requests *requests, rk_local_rank *trainer, rk_packet *packet) {
    rk_local_ranks *ranks = requests->ranks;
    rk_error error;
    if (rk_world_call_has_abandoned(requests->call) && !ranks->recovery->job_finished) {
        return false; /* the plan frees that memory, where growing now might evict messages */
    }
    rk_local_ranks_poll_queues(ranks);
    if (packet->size > 0) {
        return grow_if_there_is_room(ranks, trainer->session, packet);
    }
    if (rk_session_grow(trainer->session, ranks->journal, packet->value, &error) == REKNIT_OK) {
        return true;
    }
    /* Room may come when a pause ends, or with the end of a dead trainer's call. */
    bool orphan = ranks->caller && ranks->caller != trainer->session;
    if ((ranks->recovery->mode != RK_LIVE || orphan) && !ranks->recovery->job_finished) {
        return false;
    }
    ranks->journal->wanted_from = RK_NO_POSITION;
    reknit_status status = rk_session_grow(trainer->session, ranks->journal, packet->value, &error);
    if (status == REKNIT_OK) {
        return true;
    }
    trainer->state = RK_TRAINER_OUT_OF_MEMORY;
    trainer->refusal = error;
    rk_log(RK_ERROR, "out_of_memory", RK_FIELDS(RK_NUMBER("slot", ranks->recovery->slot)),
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

static bool answer_roll_back(rk_local_ranks *ranks, rk_packet *packet) {
    if (ranks->recovery->job_finished) {
        return refuse(packet, REKNIT_FINISHED, "the job has finished");
    }
    rk_text_mend(packet->text);
    if (packet->value == RK_ROLLBACK_FURTHER) {
        rk_recovery_refuse_checkpoint(ranks->recovery, packet->text);
    } else {
        rk_recovery_diverge(ranks->recovery, packet->text);
    }
    return false;
}

static bool answer_explain(const rk_local_ranks *ranks, const rk_local_rank *trainer,
                           const rk_packet *packet) {
    if (trainer->local == 0) {
        rk_emit(ranks->events, RK_INFO, "state_kept",
                RK_FIELDS(RK_NUMBER("slot", ranks->recovery->slot), RK_TEXT("mode", "full")),
                "The job makes full checkpoints, and has no live state, because %.400s.",
                packet->text);
    }
    return true;
}

static bool answer_trainer(const rk_requests *requests, rk_socket_client *client) {
    rk_local_rank *trainer = rk_local_ranks_find(requests->ranks, client);
    rk_packet *packet = &client->packet;
    if (!trainer || !trainer->session) {
        return refuse(packet, REKNIT_INVALID, "only a trainer can ask for that");
    }
    switch (packet->kind) {
    case RK_PACKET_GROW:
        return answer_grow(requests, trainer, packet);
    case RK_PACKET_SHRINK:
        rk_session_shrink(trainer->session, requests->ranks->journal, packet->value);
        return true;
    case RK_PACKET_ROLL_BACK:
        return trainer->session->cursor->loaded
                   ? answer_roll_back(requests->ranks, packet)
                   : refuse(packet, REKNIT_INVALID, "call load_checkpoint first");
    case RK_PACKET_EXPLAIN:
        return answer_explain(requests->ranks, trainer, packet);
    default:
        return answer_relay(trainer, packet);
    }
}

static bool answer_exit(const rk_requests *requests, rk_socket_client *client) {
    rk_local_ranks *ranks = requests->ranks;
    rk_local_rank *trainer = trainer_named_in(ranks, &client->packet);
    if (!trainer) {
        return true;
    }
    /* A wrapper may have died and left the real trainer behind. */
    if (trainer->client && trainer->client != client) {
        rk_lifecycle_on_death(ranks, trainer);
        rk_local_ranks_disconnect(ranks, trainer, REKNIT_RESTART,
                                  "this trainer's parent has ended");
    }
    return rk_lifecycle_on_exit(ranks, requests->drain, trainer, &client->packet);
}

static bool answer_report(const rk_requests *requests, rk_packet *packet) {
    rk_local_rank *trainer = trainer_named_in(requests->ranks, packet);
    if (trainer) {
        rk_report_answer(requests, trainer, packet);
    }
    return true;
}

static bool answer_status(const rk_requests *requests, rk_packet *packet) {
    rk_buffer text = {0};
    rk_status_describe(requests->status, &text);
    packet->value = rk_drain_expects_sigterm(requests->drain);
    int fd = memfd_create("reknit-status", MFD_CLOEXEC);
    bool written = fd >= 0 && pwrite(fd, text.data, text.length, 0) == (ssize_t)text.length;
    rk_buffer_free(&text);
    if (fd >= 0) {
        packet->fds[packet->fd_count++] = fd;
    }
    return written || refuse(packet, REKNIT_SYSTEM, "the sidecar cannot write its status");
}

static bool make_answer(const rk_requests *requests, rk_socket_client *client) {
    switch (client->packet.kind) {
    case RK_PACKET_JOIN:
        return answer_join(requests, client);
    case RK_PACKET_GROW:
    case RK_PACKET_SHRINK:
    case RK_PACKET_RELAY:
    case RK_PACKET_ROLL_BACK:
    case RK_PACKET_EXPLAIN:
        return answer_trainer(requests, client);
    case RK_PACKET_EXITED:
        return answer_exit(requests, client);
    case RK_PACKET_WATCH:
        return rk_lifecycle_on_watch(requests->ranks, requests->drain, &client->packet);
    case RK_PACKET_REPORT:
        return answer_report(requests, &client->packet);
    case RK_PACKET_NOTICE:
        return rk_drain_answer(requests->drain);
    default:
        return answer_status(requests, &client->packet);
    }
}

static void answer(const rk_requests *requests, rk_socket_client *client) {
    if (!make_answer(requests, client)) {
        return;
    }
    bool sent = rk_socket_client_reply(client);
    rk_local_rank *trainer = rk_local_ranks_find(requests->ranks, client);
    if (trainer && !trainer->session) {
        rk_local_ranks_disconnect(requests->ranks, trainer, REKNIT_OK,
                                  ""); /* its init was refused */
    } else if (!sent) {
        disconnect_client(requests->ranks, client);
    }
}

static void receive(const rk_requests *requests, rk_socket_client *client) {
    if (!rk_socket_client_receive(client)) {
        disconnect_client(requests->ranks, client);
    } else if (client->packet.kind == RK_PACKET_NOTICE) {
        rk_drain_begin(requests->drain, &client->packet);
    }
}

int64_t rk_requests_timeout(const rk_requests *requests, int64_t timeout_ms) {
    for (size_t i = 0; i < requests->server->client_count; i++) {
        const rk_socket_client *client = &requests->server->clients[i];
        if (client->waiting && client->packet.kind == RK_PACKET_NOTICE) {
            int64_t left = RK_MAX(requests->drain->notice.deadline_ms - rk_now_ms(), 0);
            timeout_ms = rk_shorten_timeout(timeout_ms, left);
        } else if (client->waiting && client->packet.kind == RK_PACKET_WATCH) {
            timeout_ms = rk_lifecycle_watch_timeout(requests->ranks, timeout_ms);
        }
    }
    return timeout_ms;
}

void rk_requests_service(const rk_requests *requests, const struct pollfd *fds) {
    rk_socket_server *server = requests->server;
    /* All are read before any is answered, so that a death is known before the next init. */
    for (size_t i = 0; i < server->client_count; i++) {
        if (fds[1 + i].revents) {
            receive(requests, &server->clients[i]);
        }
    }
    for (size_t i = 0; i < server->client_count; i++) {
        if (server->clients[i].waiting) {
            answer(requests, &server->clients[i]);
        }
    }
    if (fds[0].revents) {
        rk_socket_server_accept(server);
    }
}
