/* Usage: swarm WORKERS LOSS [STORE_MS]
 * The real members and ledgers on the simulator's clock, in numbers that its own jobs cannot reach.
 * Starts a ring with spares from a written roster, makes a checkpoint, suffers the loss, and prints
 * what the recovery cost. Nothing else goes wrong, and transfers take no time. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/memory.h"
#include "protocol/membership/member_state.h"
#include "protocol/placement.h"
#include "protocol/recovery/processes.h"
#include "protocol/recovery/recovery.h"
#include "sim/world.h"

enum {
    LINK_MS = 1,
    STORE_MS = 5,
    TIMEOUT_MS = 5000,
    PATIENCE_MS = 60000,
    MOST_REVISIONS = 16
};

typedef enum {
    LIVES,
    KILLED,  /* its links close, and dials are refused */
    VANISHES /* with its node, so nothing is heard of it again */
} state;

/* The leader has slot 0 and shares a node with slot 1, so slot 2 is its heir. */
typedef struct {
    const char *name;
    state of_slot[3];
    int64_t spare_lag_ms; /* of all that a spare sends from then on */
} loss;

static const loss losses[] = {
    {"follower", {LIVES, KILLED, LIVES}, 0},
    {"leader", {KILLED, LIVES, LIVES}, 0},
    {"leader-with-a-slow-spare", {KILLED, LIVES, LIVES}, 300},
    {"leader-and-next", {KILLED, LIVES, KILLED}, 0},
    {"leader-and-silent-next", {KILLED, LIVES, VANISHES}, 0},
    {"leaders-node", {VANISHES, VANISHES, LIVES}, 0},
};

typedef struct node node;

typedef struct {
    node *peer;
    uint64_t number; /* at the peer */
    bool closed;
} link_end;

struct node {
    rk_member *member;
    rk_recovery recovery;
    link_end *links; /* by number, less 1 */
    size_t link_count;
    size_t link_capacity;
    int64_t wake_at;
    int64_t cpu_ns;
    int64_t lag_ms;
    state dead;
};

typedef struct {
    node *to;
    uint64_t link;
    size_t length; /* 0 closes the link */
    uint8_t bytes[];
} packet;

typedef struct {
    node *client;
    rk_roster roster;
} write_request;

static node *nodes;
static uint32_t workers;
static uint32_t spares;
static int64_t store_ms = STORE_MS;
static rk_roster revisions[MOST_REVISIONS];
static rk_roster stored; /* the newest of them */
static rk_slot_set everyone;
static node *acting; /* whose processor the current event uses */

static struct { uint64_t messages, bytes, reads, writes; } cost;

/* The linker puts this in the place of rk_roster_copy. The rosters of 10,000 members would not fit
 * in one machine, so a member that adopts one is checked against the store, and shares its seats.
 */
void copy_or_share(rk_roster *to, const rk_roster *from) __asm__("__wrap_rk_roster_copy");
void copy_roster(rk_roster *to, const rk_roster *from) __asm__("__real_rk_roster_copy");

void copy_or_share(rk_roster *to, const rk_roster *from) {
    if (!acting || to != &acting->member->view.roster) {
        copy_roster(to, from);
        return;
    }
    rk_slot *written = revisions[from->revision].slots;
    SIM_CHECK(from->slots == written || memcmp((const char *)from->slots, (const char *)written,
                                               rk_roster_seats(from) * sizeof *written) == 0,
              "a member has another roster than was written");
    *to = *from;
    to->slots = written;
}

static void store(const rk_roster *roster) {
    RK_ASSERT(roster->revision < MOST_REVISIONS);
    copy_roster(&revisions[roster->revision], roster);
    stored = revisions[roster->revision];
    snprintf(stored.version, sizeof stored.version, "%" PRIu64, stored.revision);
}

static void advance(const sim_event *event);

static void wake(node *self, int64_t time) {
    if (time < self->wake_at) {
        self->wake_at = time;
        sim_after(time - sim_now, (sim_event){.run = advance, .item = self});
    }
}

/* False if it is dead. Otherwise it advances after whatever it is told now. */
static bool rouse(node *self) {
    if (!self->dead) {
        acting = self;
        wake(self, sim_now);
    }
    return !self->dead;
}

static void advance(const sim_event *event) {
    node *self = event->item;
    if (!self->dead && self->wake_at == sim_now) {
        acting = self;
        self->wake_at = INT64_MAX;
        wake(self, rk_member_advance(self->member, sim_now));
    }
}

static void deliver(const sim_event *event) {
    packet *arrived = event->item;
    node *self = arrived->to;
    link_end *end = &self->links[arrived->link - 1];
    if (!end->closed && rouse(self)) {
        if (arrived->length > 0) {
            rk_member_message(self->member, sim_now, arrived->link, arrived->bytes,
                              arrived->length);
        } else {
            end->closed = true;
            rk_member_link_closed(self->member, sim_now, arrived->link);
        }
    }
    free(arrived);
}

static void send_bytes(void *context, uint64_t link, const void *bytes, size_t length) {
    const node *self = context;
    const link_end *end = &self->links[link - 1];
    packet *sent = rk_allocate(1, sizeof *sent + length);
    *sent = (packet){end->peer, end->number, length};
    memcpy(sent->bytes, bytes, length);
    cost.messages += length > 0;
    cost.bytes += length;
    sim_after(LINK_MS + self->lag_ms, (sim_event){.run = deliver, .item = sent});
}

static void hang_up(void *context, uint64_t link) {
    send_bytes(context, link, "", 0);
    ((node *)context)->links[link - 1].closed = true;
}

static void add_link(node *self, link_end end) {
    self->links = rk_grow(self->links, &self->link_capacity, self->link_count + 1, sizeof end);
    self->links[self->link_count++] = end;
}

static uint64_t dial(void *context, const rk_identity *member) {
    node *self = context;
    node *peer = &nodes[member->control_port - 1];
    add_link(self, (link_end){.peer = peer, .number = peer->link_count + 1});
    add_link(peer, (link_end){.peer = self, .number = self->link_count});
    if (peer->dead == KILLED) {
        hang_up(peer, peer->link_count);
    }
    return self->link_count;
}

static void serve_read(const sim_event *event) {
    node *self = event->item;
    if (rouse(self)) {
        rk_member_roster_read(self->member, sim_now, REKNIT_OK, &stored, &(rk_error){""});
    }
}

static void read_roster(void *context) {
    cost.reads++;
    sim_after(store_ms, (sim_event){.run = serve_read, .item = context});
}

static void serve_write(const sim_event *event) {
    write_request *request = event->item;
    bool current = strcmp(request->roster.version, stored.version) == 0;
    if (current) {
        store(&request->roster);
    }
    if (rouse(request->client)) {
        rk_member_roster_written(request->client->member, sim_now,
                                 current ? REKNIT_OK : REKNIT_MISMATCH, stored.version);
    }
    rk_roster_free(&request->roster);
    free(request);
}

static void write_roster(void *context, const rk_roster *roster) {
    write_request *request = rk_allocate(1, sizeof *request);
    request->client = context;
    rk_roster_copy(&request->roster, roster);
    cost.writes++;
    sim_after(store_ms, (sim_event){.run = serve_write, .item = request});
}

/* No list of pods comes, so closed links alone show the loss. */
static void watch_pods(void *context, bool wanted) {
    (void)context;
    (void)wanted;
}

static void tell_status(const sim_event *event) {
    node *self = event->item;
    if (rouse(self)) {
        rk_member_set_status(self->member, &self->recovery.status);
    }
}

static void publish(node *self) {
    sim_after(0, (sim_event){.run = tell_status, .item = self});
}

static void take_transfers(rk_recovery *recovery, const rk_plan *plan) {
    for (size_t i = 0; i < plan->transfer_count; i++) {
        const rk_transfer *transfer = &plan->transfers[i];
        if (transfer->to != (uint32_t)recovery->seat) {
            continue;
        }
        if (transfer->kind == RK_TRANSFER_ENTRIES) {
            rk_recovery_add_entry(recovery, RK_CALL_LOAD); /* the only entry that there is */
        } else if (transfer->kind == RK_TRANSFER_SHARED) {
            rk_recovery_add_checkpoint(recovery, plan, &everyone);
        } else {
            rk_recovery_add_local(recovery, (uint32_t)transfer->first);
        }
    }
    rk_recovery_synced(recovery, plan);
}

static void view_changed(void *context, const rk_view *view) {
    node *self = context;
    SIM_CHECK(view->failure == REKNIT_OK, "the job failed: %s", view->reason);
    for (rk_recovery_step step;
         (step = rk_recovery_follow(&self->recovery, view)) != RK_STEP_NONE;) {
        SIM_CHECK(step == RK_STEP_PAUSE || step == RK_STEP_SYNC, "an eviction, or a rollback");
        if (step == RK_STEP_SYNC) {
            take_transfers(&self->recovery, &view->plan);
        }
        publish(self);
    }
}

/* Its padding is zero, as rosters are compared by their bytes. */
static void identify(rk_identity *identity, unsigned number) {
    memset(identity, 0, sizeof *identity);
    identity->incarnation = sim_mix(1, number) | 1;
    identity->control_port = (uint16_t)number;
    snprintf(identity->pod_uid, sizeof identity->pod_uid, "%036u", number);
    snprintf(identity->pod, sizeof identity->pod, "worker-%05u", number);
    snprintf(identity->node, sizeof identity->node, "node-%05u", (number + 1) / 2);
    snprintf(identity->host, sizeof identity->host, "2001:db8::%04x", number);
}

static void start(const sim_event *event) {
    node *self = event->item;
    rk_member_config config = {
        .index = RK_NO_SLOT, .heartbeat_timeout_ms = TIMEOUT_MS, .rejoin_timeout_ms = PATIENCE_MS};
    rk_identity *identity = &config.identity;
    identify(identity, (unsigned)(self - nodes) + 1);
    rk_member_actions actions = {.context = self,
                                 .dial = dial,
                                 .send = send_bytes,
                                 .hang_up = hang_up,
                                 .read_roster = read_roster,
                                 .write_roster = write_roster,
                                 .watch_pods = watch_pods,
                                 .view_changed = view_changed};
    self->member = rk_member_create(&config, &actions, sim_now);
    self->wake_at = INT64_MAX;
    rk_recovery_init(&self->recovery, identity->incarnation);
    rk_recovery_trainer_came(&self->recovery, 0, "model=a\n");
    publish(self);
}

static int64_t cpu_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void run_event(void) {
    sim_event event;
    SIM_CHECK(sim_next_event(&event) && sim_now < PATIENCE_MS, "the ring is stuck");
    int64_t began = cpu_ns();
    acting = NULL;
    event.run(&event);
    if (acting) {
        acting->cpu_ns += cpu_ns() - began;
    }
}

static bool all_live(void) {
    uint32_t live = 0;
    for (const node *one = nodes; one < nodes + workers + spares; one++) {
        const rk_recovery *recovery = &one->recovery;
        live += !one->dead && recovery->mode == RK_LIVE && recovery->role == RK_ROLE_ACTIVE &&
                recovery->status.epoch == stored.epoch;
    }
    return live == workers;
}

static void run_until_live(void) {
    while (!all_live()) {
        for (int64_t moment = sim_now; sim_now == moment;) {
            run_event();
        }
    }
}

static node *holder_of(uint32_t slot) {
    RK_ASSERT(stored.slots);
    return &nodes[stored.slots[slot].member.control_port - 1];
}

static void make_checkpoint(void) {
    for (uint32_t slot = 0; slot < workers; slot++) {
        rk_recovery *recovery = &holder_of(slot)->recovery;
        rk_recovery_begin(recovery, RK_CALL_LOAD);
        rk_recovery_complete(recovery, RK_CALL_LOAD, 0);
        rk_recovery_begin(recovery, RK_CALL_CHECKPOINT);
        rk_recovery_stage_owners(recovery, &everyone);
    }
    for (uint32_t slot = 0; slot < workers; slot++) {
        uint32_t holders[RK_MAX_WORKERS];
        for (uint32_t i = rk_placement_holders(&stored, slot, holders); i-- > 0;) {
            rk_recovery_add_local(&holder_of(holders[i])->recovery, slot);
        }
    }
    for (uint32_t slot = 0; slot < workers; slot++) {
        rk_recovery_complete(&holder_of(slot)->recovery, RK_CALL_CHECKPOINT, 0);
        publish(holder_of(slot));
    }
}

/* The first roster is n² bytes to send in any case, as each member must learn of all. */
static void write_first_roster(void) {
    rk_roster first = {.revision = 1,
                       .epoch = 1,
                       .disturbed_epoch = 1,
                       .phase = RK_PHASE_RUNNING,
                       .policy = {.replicas = 2, .min_workers = workers},
                       .spares = spares,
                       .environment = "model=a\n"};
    rk_roster_resize(&first, workers);
    for (uint32_t slot = 0; slot < workers; slot++) {
        identify(&first.slots[slot].member, slot + 1);
        first.slots[slot].since_epoch = 1;
    }
    identify(&first.leader, 1);
    store(&first);
    rk_roster_free(&first);
}

static void form_ring(void) {
    write_first_roster();
    nodes = rk_allocate(workers + spares, sizeof *nodes);
    for (uint32_t i = 0; i < workers + spares; i++) {
        sim_after(0, (sim_event){.run = start, .item = &nodes[i]});
    }
    for (uint32_t slot = 0; slot < workers; slot++) {
        rk_slot_set_add(&everyone, slot);
    }
    run_until_live();
    make_checkpoint();
    for (int64_t calm = sim_now + TIMEOUT_MS / 2; sim_now < calm;) {
        run_event();
    }
    SIM_CHECK(stored.revision == 1, "the roster changed before the loss");
}

static void recover_from(const loss *suffered) {
    for (node *one = nodes; one < nodes + workers + spares; one++) {
        one->lag_ms = one->recovery.slot == RK_NO_SLOT ? suffered->spare_lag_ms : 0;
    }
    for (uint32_t slot = 0; slot < RK_COUNT(suffered->of_slot); slot++) {
        node *holder = holder_of(slot);
        holder->dead = suffered->of_slot[slot];
        for (uint64_t link = 1; holder->dead == KILLED && link <= holder->link_count; link++) {
            hang_up(holder, link);
        }
    }
    run_until_live();
    for (uint32_t slot = 0; slot < RK_COUNT(suffered->of_slot); slot++) {
        SIM_CHECK(!holder_of(slot)->dead && holder_of(slot)->recovery.status.has_local,
                  "a slot's part was not restored");
    }
}

static const loss *loss_named(const char *name) {
    for (size_t i = 0; i < RK_COUNT(losses); i++) {
        if (strcmp(losses[i].name, name) == 0) {
            return &losses[i];
        }
    }
    return NULL;
}

int main(int argc, char **argv) {
    const loss *suffered = argc == 3 || argc == 4 ? loss_named(argv[2]) : NULL;
    workers = suffered ? (uint32_t)strtoul(argv[1], NULL, 10) : 0;
    if (workers < 4 || workers > RK_MAX_WORKERS) {
        fprintf(stderr, "usage: swarm WORKERS LOSS [STORE_MS], with 4 to %d workers, and one of:",
                RK_MAX_WORKERS);
        for (size_t i = 0; i < RK_COUNT(losses); i++) {
            fprintf(stderr, " %s", losses[i].name);
        }
        fprintf(stderr, "\n");
        return 2;
    }
    for (size_t slot = 0; slot < RK_COUNT(suffered->of_slot); slot++) {
        spares += suffered->of_slot[slot] != LIVES;
    }
    sim_world_begin(1);
    form_ring();
    store_ms = argc == 4 ? (uint16_t)strtoul(argv[3], NULL, 10) : STORE_MS;
    memset(&cost, 0, sizeof cost);
    for (uint32_t i = 0; i < workers + spares; i++) {
        nodes[i].cpu_ns = 0;
    }
    int64_t began = sim_now;
    recover_from(suffered);
    int64_t busiest = 0;
    for (uint32_t i = 0; i < workers + spares; i++) {
        busiest = RK_MAX(busiest, nodes[i].cpu_ns);
    }
    printf("{\"messages\": %" PRIu64 ", \"bytes\": %" PRIu64 ", \"bytes_per_member\": %" PRIu64
           ", \"reads\": %" PRIu64 ", \"writes\": %" PRIu64 ", \"simulated_ms\": %" PRId64
           ", \"busiest_ms\": %g}\n",
           cost.messages, cost.bytes, cost.bytes / workers, cost.reads, cost.writes,
           sim_now - began, (double)busiest / 1e6);
    return 0;
}
