#include "protocol/membership/peers.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

/* Two of the trees hold pointers to a field of each peer, so that a number is enough to ask with.
 */
static int compare_fields(const void *a, const void *b) {
    uint64_t left = *(const uint64_t *)a;
    uint64_t right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

static rk_peer *find_by_field(void *const *tree, uint64_t value, size_t offset) {
    char **field = (char **)tfind(&value, tree, compare_fields);
    return field ? (rk_peer *)(*field - offset) : NULL;
}

static int compare_pods(const void *a, const void *b) {
    return strcmp(((const rk_peer *)a)->last.identity.pod_uid,
                  ((const rk_peer *)b)->last.identity.pod_uid);
}

/* Returns the key that the tree has by then, which may be an equal one from before. */
static void *insert(void **tree, const void *key, int (*compare)(const void *, const void *)) {
    void **kept = (void **)tsearch(key, tree, compare);
    RK_ASSERT(kept);
    return *kept;
}

/* Returns the first peer of its pod. */
static rk_peer *add_to_trees(rk_peers *peers, rk_peer *peer) {
    insert(&peers->by_incarnation, &peer->last.identity.incarnation, compare_fields);
    rk_peer *first = insert(&peers->by_pod, peer, compare_pods);
    peer->next_in_pod = NULL;
    rk_peer *last = first;
    while (last->next_in_pod) {
        last = last->next_in_pod;
    }
    last->next_in_pod = last == peer ? NULL : peer;
    return first;
}

static void keep_key(void *key) {
    (void)key;
}

static void clear_tree(void **tree) {
    tdestroy(*tree, keep_key);
    *tree = NULL;
}

void rk_peers_clear(rk_peers *peers) {
    for (size_t i = 0; i < peers->count; i++) {
        free(peers->all[i]);
    }
    clear_tree(&peers->by_incarnation);
    clear_tree(&peers->by_link);
    clear_tree(&peers->by_pod);
    free(peers->all);
    free(peers->pods);
    *peers = (rk_peers){0};
}

rk_peer *rk_peers_find(const rk_peers *peers, uint64_t incarnation) {
    return find_by_field(&peers->by_incarnation, incarnation,
                         offsetof(rk_peer, last.identity.incarnation));
}

rk_peer *rk_peers_on_link(const rk_peers *peers, uint64_t link) {
    return find_by_field(&peers->by_link, link, offsetof(rk_peer, link));
}

void rk_peers_set_link(rk_peers *peers, rk_peer *peer, uint64_t link) {
    tdelete(&peer->link, &peers->by_link, compare_fields);
    peer->link = link;
    if (link != 0) {
        insert(&peers->by_link, &peer->link, compare_fields);
    }
}

void rk_peers_dial_closed(rk_peers *peers, uint64_t link) {
    for (size_t i = 0; i < peers->count; i++) {
        rk_peer *peer = peers->all[i];
        if (peer->call == link) {
            peer->call = 0;
        } else if (peer->probe == link) {
            peer->probe = 0;
            peer->refused = peer->closed;
        }
    }
}

/* A pod runs one member at a time, so of two that share a pod, one is dead. A member that has been
 * heard outlives one that is only known from the roster, and the later heard outlives the earlier.
 */
static void settle_pod(rk_peer *known, rk_peer *added, bool added_speaks) {
    added->listed |= known->listed;
    if (known->loss == RK_LOSS_POD_GONE) {
        added->loss = RK_LOSS_POD_GONE;
    } else if (added_speaks) {
        known->loss = RK_LOSS_RESTARTED;
    } else if (known->heard && known->link != 0 && known->loss == RK_LOSS_NONE) {
        added->loss = RK_LOSS_RESTARTED;
    }
}

static int compare_uids(const void *uid, const void *pod) {
    return strcmp(uid, ((const rk_pod *)pod)->uid);
}

static const rk_pod *find_pod(const rk_peers *peers, const char *uid) {
    size_t count = peers->pod_count;
    return count > 0 ? bsearch(uid, peers->pods, count, sizeof(rk_pod), compare_uids) : NULL;
}

static rk_peer *add(rk_peers *peers, int64_t now, const rk_identity *identity, bool speaks) {
    rk_peer *added = rk_allocate(1, sizeof *added);
    added->last.identity = *identity;
    added->heard_at = now;
    added->seat = RK_NO_SLOT;
    const rk_pod *pod = find_pod(peers, identity->pod_uid);
    if (pod) {
        added->listed = true;
        added->pod_notice = pod->notice;
    }
    for (rk_peer *known = add_to_trees(peers, added); known != added; known = known->next_in_pod) {
        settle_pod(known, added, speaks);
    }
    peers->all = rk_grow(peers->all, &peers->capacity, peers->count + 1, sizeof(rk_peer *));
    peers->all[peers->count++] = added;
    return added;
}

static bool has_moved(const rk_heartbeat *before, const rk_heartbeat *after) {
    return before->progress.done != after->progress.done ||
           before->progress.answered != after->progress.answered ||
           before->progress.late != after->progress.late ||
           before->progress.hangs != after->progress.hangs ||
           before->status.has_trainer != after->status.has_trainer;
}

void rk_peers_hear(rk_peers *peers, int64_t now, uint64_t link, const rk_heartbeat *heartbeat) {
    rk_peer *peer = rk_peers_find(peers, heartbeat->identity.incarnation);
    if (!peer) {
        peer = add(peers, now, &heartbeat->identity, true);
    }
    if (link < peer->link) {
        return; /* overtaken by its newer link */
    }
    if (link != peer->link) {
        rk_peer *former = rk_peers_on_link(peers, link);
        if (former) {
            rk_peers_set_link(peers, former, 0);
        }
        rk_peers_set_link(peers, peer, link);
        peer->sent_revision = peer->sent_whole = peer->sent_plan_epoch = 0;
    }
    if (!heartbeat->status.link_broken) {
        peer->broken_epoch = 0;
    } else if (peer->broken_epoch != heartbeat->status.epoch) {
        peer->broken_epoch = heartbeat->status.epoch;
        peer->broken_at = now;
    }
    if (heartbeat->pod_gone) {
        peer->loss = RK_LOSS_POD_GONE;
    }
    if (!peer->heard || has_moved(&peer->last, heartbeat)) {
        peer->progress_at = now;
    }
    peer->last = *heartbeat;
    peer->heard = peer->owed_answer = true;
    peer->heard_at = now;
    peer->closed = peer->refused = false;
}

void rk_peers_seat(rk_peers *peers, int64_t now, const rk_roster *roster) {
    for (size_t i = 0; i < peers->count; i++) {
        peers->all[i]->seat = RK_NO_SLOT;
    }
    for (uint32_t seat = 0; seat < rk_roster_seats(roster); seat++) {
        const rk_identity *member = &roster->slots[seat].member;
        rk_peer *peer = peers->seats[seat];
        if (!peer || peer->last.identity.incarnation != member->incarnation) {
            peer = rk_peers_find(peers, member->incarnation);
        }
        if (!peer && member->incarnation != 0) {
            peer = add(peers, now, member, false);
        }
        peers->seats[seat] = peer;
        if (peer) {
            peer->seat = (int)seat;
        }
    }
}

void rk_peers_list(rk_peers *peers, const rk_pod *pods, size_t count) {
    peers->pods = rk_grow(peers->pods, &peers->pod_capacity, count, sizeof *pods);
    peers->pod_count = count;
    for (size_t i = 0; i < count; i++) {
        peers->pods[i] = pods[i];
    }
    for (size_t i = 0; i < peers->count; i++) {
        rk_peer *peer = peers->all[i];
        const rk_pod *pod = find_pod(peers, peer->last.identity.pod_uid);
        if (pod) {
            peer->listed = true;
            peer->owed_answer |= strcmp(peer->pod_notice.source, pod->notice.source) != 0;
            peer->pod_notice = pod->notice;
        } else if (peer->listed) {
            peer->loss = RK_LOSS_POD_GONE;
        }
    }
}

void rk_peers_prune(rk_peers *peers, int64_t time) {
    size_t kept = 0;
    for (size_t i = 0; i < peers->count; i++) {
        rk_peer *peer = peers->all[i];
        if (peer->seat == RK_NO_SLOT && peer->link == 0 && peer->heard_at < time) {
            free(peer);
        } else {
            peers->all[kept++] = peer;
        }
    }
    if (kept < peers->count) {
        clear_tree(&peers->by_incarnation);
        clear_tree(&peers->by_pod);
        for (size_t i = 0; i < kept; i++) {
            add_to_trees(peers, peers->all[i]);
        }
    }
    peers->count = kept;
}
