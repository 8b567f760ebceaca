#include "sim/store.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "sim/checks.h"
#include "sim/coverage.h"
#include "sim/faults.h"
#include "sim/notices.h"
#include "sim/pod.h"
#include "sim/sidecar.h"

typedef struct past_roster {
    rk_roster roster;
    const struct past_roster *older;
} past_roster;

static struct {
    rk_roster roster;
    const past_roster *newest;
    uint64_t version;
    int64_t down_until;
    int64_t unreliable_until;
} store;

typedef struct {
    sim_process *client;
    bool writes;
    rk_roster roster;
    reknit_status status;
} request;

void sim_store_touch(void) {
    snprintf(store.roster.version, RK_VERSION_SIZE, "%" PRIu64, ++store.version);
}

void sim_store_begin(void) {
    memset(&store, 0, sizeof store);
    sim_store_touch();
}

void sim_store_end(void) {
    rk_roster_free(&store.roster);
}

const rk_roster *sim_store_roster(void) {
    return &store.roster;
}

const rk_roster *sim_store_revision(uint64_t revision) {
    const past_roster *past = store.newest;
    while (past && past->roster.revision != revision) {
        past = past->older;
    }
    return past ? &past->roster : NULL;
}

void sim_store_down_until(int64_t time) {
    store.down_until = time;
}

void sim_store_unreliable_until(int64_t time) {
    store.unreliable_until = time;
}

static bool down_for(const sim_process *process) {
    return sim_now < RK_MAX(store.down_until, process->pod->store_down_until);
}

static int64_t latency(void) {
    return sim_now < store.unreliable_until ? sim_delay(50, sim_job.timeout) : sim_delay(8, 40);
}

static void snapshot(rk_roster *to, const rk_roster *from) {
    *to = *from;
    to->slots = sim_allocate(rk_roster_seats(from) * sizeof(rk_slot));
    for (uint32_t slot = 0; slot < rk_roster_seats(from); slot++) {
        to->slots[slot] = from->slots[slot];
    }
}

static reknit_status compare_and_swap(request *write) {
    if (strcmp(write->roster.version, store.roster.version) != 0) {
        return REKNIT_MISMATCH;
    }
    sim_check_write(&store.roster, &write->roster, write->client);
    rk_roster_copy(&store.roster, &write->roster);
    past_roster *past = sim_allocate(sizeof *past);
    *past = (past_roster){write->roster, store.newest};
    store.newest = past;
    sim_store_touch();
    memcpy(write->roster.version, store.roster.version, RK_VERSION_SIZE);
    sim_faults_moment(write->client, SIM_AT_WRITE);
    return REKNIT_OK;
}

static void apply_late(const sim_event *event) {
    if (compare_and_swap(event->item) == REKNIT_OK) {
        sim_cover("write applied late");
    }
}

static void answer(const sim_event *event) {
    static const rk_error unavailable = {"the store is unavailable"};
    const request *done = event->item;
    rk_member *member = done->client->control.member;
    done->client->store.busy = false;
    if (done->writes) {
        rk_member_roster_written(member, sim_now, done->status, done->roster.version);
    } else {
        rk_member_roster_read(member, sim_now, done->status, &done->roster, &unavailable);
    }
    sim_sidecar_wake(done->client);
}

static void spoil_write(request *write) {
    if (sim_one_in(2)) {
        sim_after(sim_between(0, 2 * sim_job.timeout),
                  (sim_event){.run = apply_late, .item = write});
    } else if (compare_and_swap(write) == REKNIT_OK) {
        sim_cover("write applied, reported failed");
    }
}

/* A request that has left its process is served whatever becomes of that. */
static void serve(const sim_event *event) {
    request *asked = event->item;
    int64_t delay = latency();
    asked->status = REKNIT_SYSTEM;
    if (down_for(asked->client)) {
        delay += sim_delay(5, sim_job.timeout);
    } else if (sim_now < store.unreliable_until && sim_one_in(2)) {
        if (asked->writes) {
            spoil_write(asked);
        }
    } else if (asked->writes) {
        asked->status = compare_and_swap(asked);
    } else {
        asked->status = REKNIT_OK;
        snapshot(&asked->roster, &store.roster);
    }
    sim_after(delay, (sim_event){.run = answer, .process = asked->client, .item = asked});
}

static request *submit(sim_process *process) {
    SIM_CHECK(!process->store.busy, "%s has two requests at the store", process->name);
    process->store.busy = true;
    request *asked = sim_allocate(sizeof *asked);
    asked->client = process;
    sim_after(latency(), (sim_event){.run = serve, .item = asked});
    return asked;
}

void sim_store_read(sim_process *process) {
    submit(process);
}

void sim_store_write(sim_process *process, const rk_roster *roster) {
    SIM_CHECK(roster->version[0], "%s writes without a version to compare", process->name);
    request *asked = submit(process);
    asked->writes = true;
    snapshot(&asked->roster, roster);
}

/* The event's number is the time that the list describes. */
static void list_pods(const sim_event *event) {
    sim_process *process = event->process;
    int64_t as_of = (int64_t)event->number;
    if (!process->store.watching || as_of < process->store.listed_as_of) {
        return;
    }
    if (down_for(process)) {
        sim_after(sim_job.timeout, *event);
        return;
    }
    process->store.listed_as_of = as_of;
    rk_pod pods[SIM_MAX_PODS];
    size_t count = 0;
    for (uint32_t i = 0; i < sim_cluster.pod_count; i++) {
        const sim_pod *pod = &sim_cluster.pods[i];
        if (pod->created_at <= as_of && as_of < pod->unlisted_at) {
            pods[count] = (rk_pod){.notice = sim_notice_listed(pod, as_of)};
            sim_pod_uid(pod, pods[count++].uid);
        }
    }
    rk_member_pods(process->control.member, pods, count);
    sim_sidecar_wake(process);
}

static void list_soon(sim_process *process) {
    sim_after(sim_delay(30, 2 * sim_job.timeout),
              (sim_event){.run = list_pods, .process = process, .number = (uint64_t)sim_now});
}

void sim_store_watch(sim_process *process, bool wanted) {
    process->store.watching = wanted;
    process->store.listed_as_of = sim_now;
    list_soon(process);
}

void sim_store_pods_changed(void) {
    for (uint32_t i = 0; i < sim_cluster.process_count; i++) {
        if (sim_cluster.processes[i]->store.watching) {
            list_soon(sim_cluster.processes[i]);
        }
    }
}
