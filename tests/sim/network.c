#include "sim/network.h"

#include <string.h>

#include "protocol/membership/control_codec.h"
#include "sim/coverage.h"
#include "sim/pod.h"
#include "sim/sidecar.h"
#include "sim/store.h"

enum {
    CONNECT_TIMEOUTS = 3,
    SPOILT_DELTA_ODDS = 16
};

/* One with no bytes closes the link. */
typedef struct packet {
    struct packet *next;
    size_t length;
    uint8_t bytes[];
} packet;

typedef struct link_end {
    struct link_end *older;
    struct link_end *peer;
    sim_pod *pod;
    sim_process *process; /* NULL until the link is accepted */
    uint64_t number;
    bool closed;
    bool receiving; /* an event is to deliver `first` */
    packet *first;  /* on their way to this end */
    packet *last;
} link_end;

static struct {
    link_end *newest[SIM_MAX_PODS];
    int64_t cut_until[SIM_MAX_PODS][SIM_MAX_PODS];
    int64_t refusing_until;
    int64_t dropping_until;
} network;

void sim_network_begin(void) {
    memset(&network, 0, sizeof network);
}

int64_t sim_network_delay(void) {
    return sim_delay(2, 12);
}

void sim_network_cut(uint32_t from_pod, uint32_t to_pod, int64_t duration) {
    int64_t *until = &network.cut_until[from_pod][to_pod];
    *until = RK_MAX(*until, sim_now + duration);
}

void sim_network_refuse(int64_t duration) {
    network.refusing_until = RK_MAX(network.refusing_until, sim_now + duration);
}

void sim_network_drop_dials(int64_t duration) {
    network.dropping_until = RK_MAX(network.dropping_until, sim_now + duration);
}

static int64_t stall(const sim_pod *from, const sim_pod *to) {
    return RK_MAX(network.cut_until[from->number][to->number] - sim_now, 0);
}

bool sim_network_passes(const sim_pod *from, const sim_pod *to) {
    return stall(from, to) == 0;
}

static void deliver(const sim_event *event);

static void expect(link_end *end) {
    if (end->process && end->first && !end->receiving) {
        end->receiving = true;
        sim_after(stall(end->peer->pod, end->pod) + sim_network_delay(),
                  (sim_event){.run = deliver, .process = end->process, .item = end});
    }
}

static void deliver(const sim_event *event) {
    link_end *end = event->item;
    end->receiving = false;
    while (end->first && !end->closed && sim_network_passes(end->peer->pod, end->pod)) {
        const packet *arrived = end->first;
        end->first = arrived->next;
        rk_member *member = end->process->control.member;
        if (arrived->length > 0) {
            rk_member_message(member, sim_now, end->number, arrived->bytes, arrived->length);
        } else {
            end->closed = true;
            rk_member_link_closed(member, sim_now, end->number);
        }
        sim_sidecar_wake(end->process);
        if (sim_one_in(2)) {
            break;
        }
    }
    if (!end->closed) {
        expect(end);
    }
}

static void post(link_end *to, const void *bytes, size_t length) {
    packet *sent = sim_allocate(sizeof *sent + length);
    sent->length = length;
    memcpy(sent->bytes, bytes, length);
    *(to->first ? &to->last->next : &to->first) = sent;
    to->last = sent;
    expect(to);
}

static void attach(link_end *end, sim_process *process) {
    end->process = process;
    end->number = ++process->control.link_count;
    end->older = network.newest[process->pod->number];
    network.newest[process->pod->number] = end;
}

static void give_up_dialling(const sim_event *event) {
    link_end *caller = event->item;
    if (!caller->closed && !caller->peer->process) {
        caller->closed = true;
        rk_member_link_closed(caller->process->control.member, sim_now, caller->number);
        sim_sidecar_wake(caller->process);
    }
}

/* The handshake needs both directions, and both processes. */
static void knock(const sim_event *event) {
    link_end *caller = event->item;
    sim_pod *pod = caller->peer->pod;
    sim_process *called = pod->process && !pod->process->dead ? pod->process : NULL;
    int64_t wait = RK_MAX(stall(caller->pod, pod), stall(pod, caller->pod));
    wait = RK_MAX(wait, called ? called->frozen_until - sim_now : 0);
    wait = RK_MAX(wait, network.dropping_until - sim_now);
    if (caller->closed || pod->silent) {
        return;
    }
    if (wait > 0) {
        sim_after(wait + sim_network_delay(), *event);
    } else if (called && sim_now >= network.refusing_until) {
        attach(caller->peer, called);
        expect(caller->peer);
    } else {
        post(caller, "", 0);
    }
}

uint64_t sim_network_dial(sim_process *process, const char *host) {
    link_end *ends = sim_allocate(2 * sizeof *ends);
    ends[0] = (link_end){.peer = &ends[1], .pod = process->pod};
    ends[1] = (link_end){.peer = &ends[0], .pod = sim_pod_at(host)};
    attach(ends, process);
    sim_after(2 * sim_network_delay(), (sim_event){.run = knock, .process = process, .item = ends});
    sim_after(CONNECT_TIMEOUTS * sim_job.timeout,
              (sim_event){.run = give_up_dialling, .process = process, .item = ends});
    return ends->number;
}

static link_end *find(const sim_process *process, uint64_t link) {
    link_end *end = network.newest[process->pod->number];
    while (end && (end->process != process || end->number != link)) {
        end = end->older;
    }
    SIM_CHECK(end, "%s uses a link that it never had", process->name);
    return end;
}

/* As from a leader that did not see a seat change. False if the message has no delta. */
static bool post_without_seats(link_end *to, const void *bytes, size_t length) {
    rk_leader_update update;
    rk_roster roster = {0};
    rk_plan plan = {0};
    bool has_delta =
        rk_update_decode(&update, sim_store_roster(), &roster, &plan, sim_now, bytes, length) &&
        update.roster && update.delta.known;
    if (has_delta) {
        rk_buffer spoilt = {0};
        rk_update_encode(&update, sim_now, &spoilt);
        post(to, spoilt.data, spoilt.length);
        sim_cover(spoilt.length < length ? "delta lacks its seats" : "delta needs no seat");
        rk_buffer_free(&spoilt);
    }
    rk_roster_free(&roster);
    rk_plan_free(&plan);
    return has_delta;
}

void sim_network_send(sim_process *process, uint64_t link, const void *bytes, size_t length) {
    link_end *end = find(process, link);
    if (!end->closed && !end->peer->closed &&
        !(sim_one_in(SPOILT_DELTA_ODDS) && post_without_seats(end->peer, bytes, length))) {
        post(end->peer, bytes, length);
    }
}

static void close_end(link_end *end) {
    if (!end->closed) {
        end->closed = true;
        post(end->peer, "", 0);
    }
}

void sim_network_hang_up(sim_process *process, uint64_t link) {
    close_end(find(process, link));
}

void sim_network_close_all(sim_process *process) {
    for (link_end *end = network.newest[process->pod->number]; end; end = end->older) {
        if (sim_one_in(2)) {
            end->peer->first = NULL; /* it had not yet left the process */
        }
        close_end(end);
    }
}

void sim_network_reset(sim_process *process) {
    for (link_end *end = network.newest[process->pod->number]; end; end = end->older) {
        if (!end->closed && end->peer->process) {
            end->first = end->peer->first = NULL;
            post(end, "", 0);
            post(end->peer, "", 0);
        }
    }
}
