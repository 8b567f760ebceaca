/* What a leader knows of the job's members, itself among them. */
#pragma once

#include "protocol/membership/control_codec.h"

typedef struct rk_peer {
    rk_heartbeat last; /* only its identity, until `heard` */
    bool heard;
    int64_t heard_at; /* or when the leader began to listen for it */
    uint64_t link;    /* 0 if there is none; see rk_peers_set_link */
    struct rk_peer *next_in_pod;
    bool closed;
    bool listed;  /* its pod has existed, so a list without it is news */
    rk_loss loss; /* known for certain */
    int seat;
    rk_notice pod_notice; /* from the list of pods */
    int64_t progress_at;  /* since when its progress has been the same */

    uint64_t call; /* a link that the leader has dialled to make itself known; 0 if there is none */
    int64_t called_at;
    bool was_called;
    uint64_t probe; /* one that it has dialled to see whether a `closed` peer lives; or 0 */
    bool refused;   /* its link closed, and then a dial to it failed */

    rk_rescue rescue;
    rk_rescue sent_rescue;

    bool owed_answer;
    uint64_t sent_revision;
    uint64_t sent_whole; /* the newest revision that was not sent as a delta */
    uint64_t sent_plan_epoch;
    uint32_t sent_amendment;

    /* Failed data links that it was an end of. */
    uint32_t link_failures;
    uint64_t link_failed_epoch;
    int64_t link_failed_at;
    uint32_t link_failures_in_a_row; /* in successive epochs, and close together */
    int64_t links_failing_since;
    uint64_t broken_epoch;
    int64_t broken_at; /* when it first reported a link of broken_epoch */
} rk_peer;

typedef struct {
    rk_peer **all;
    size_t count;
    size_t capacity;
    /* Trees of <search.h>, so that a heartbeat costs no walk through all. */
    void *by_incarnation;
    void *by_link;
    void *by_pod; /* the first of each */
    rk_pod *pods; /* the newest list, for members yet to be heard */
    size_t pod_count;
    size_t pod_capacity;
    rk_peer *seats[RK_MAX_SEATS]; /* NULL for an empty one */
} rk_peers;

void rk_peers_clear(rk_peers *peers);
rk_peer *rk_peers_find(const rk_peers *peers, uint64_t incarnation);

/* Link 0 is for the leader's own heartbeat. */
void rk_peers_hear(rk_peers *peers, int64_t now, uint64_t link, const rk_heartbeat *heartbeat);
rk_peer *rk_peers_on_link(const rk_peers *peers, uint64_t link);

/* To 0, or to a link that no other peer has. */
void rk_peers_set_link(rk_peers *peers, rk_peer *peer, uint64_t link);

/* Ignores a link that is neither a call nor a probe. */
void rk_peers_dial_closed(rk_peers *peers, uint64_t link);

/* Fills `seats`, and begins to listen for members that have not been heard. */
void rk_peers_seat(rk_peers *peers, int64_t now, const rk_roster *roster);

/* Notes whose pods are gone, and whose have a notice. `pods` is sorted by UID. */
void rk_peers_list(rk_peers *peers, const rk_pod *pods, size_t count);

static inline const rk_notice *rk_peer_notice(const rk_peer *peer) {
    return rk_notice_sooner(&peer->last.notice, &peer->pod_notice);
}

static inline bool rk_peer_has_notice(const rk_peer *peer) {
    return peer && rk_notice_given(rk_peer_notice(peer));
}

/* Forgets those that have no seat and no link, and were last heard before `time`. */
void rk_peers_prune(rk_peers *peers, int64_t time);
