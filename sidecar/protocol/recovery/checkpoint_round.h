/* The stages in which the members run one of the world's calls. The caller moves the bytes.
 *
 *   a checkpoint     PREPARE -> REPLICATION -> LAST, or PREPARE alone if it has no local parts
 *   a finalize       PREPARE
 *   any other call   LAST; under verify-replay, PREPARE -> LAST
 *
 * A member enters a checkpoint's barrier only once it has all that it should hold, so whoever
 * passes it knows that every replica exists. */
#pragma once

#include "protocol/recovery/lent_comparison.h"
#include "protocol/recovery/recovery.h"

typedef enum {
    RK_ROUND_PREPARE,     /* an allgather of reports */
    RK_ROUND_REPLICATION, /* the transfers of `replication` */
    RK_ROUND_LAST,        /* the call's own collective, which for a checkpoint is a barrier */
    RK_ROUND_COMPLETE,
} rk_round_stage;

/* What a member tells the others in PREPARE. Only as many hashes are sent as it has processes. */
typedef struct {
    uint32_t has_local;
    uint32_t replayed_setup;  /* a rank has, and the balance covers set-up */
    rk_message_count balance; /* the messages sent, less those received */
    rk_stream_id unreceived;  /* a stream with an unfetched one, if its channel is not 0 */
    rk_lent_comparison lent;
    uint64_t hashes[RK_MAX_PROCESSES]; /* of the inputs; of a checkpoint, only its shared part */
} rk_round_report;

/* {0} is ready for use. */
typedef struct {
    rk_call_kind kind;
    rk_round_stage stage;
    rk_plan replication; /* this member's share */

    /* The sums of the reports. */
    rk_slot_set local_owners;
    rk_message_count balance;
    rk_stream_id unreceived;
    bool replayed_setup;
    rk_lent_comparison lent;
    uint64_t hashes[RK_MAX_RANKS];
} rk_round;

/* What the member's own clocks and memory ask for, and what its trainers allow. */
typedef struct {
    bool checkpoint;
    bool save;
    bool image;
    /* Of a boundary. Trainers compare their lent state when they are told that a checkpoint is due,
     * and a copy made at another time could hide that it has drifted apart. */
    bool is_uncompared;
    bool has_partial_regions; /* which only some ranks have, so no member could copy them all */
} rk_round_requests;

/* The lowest contributor writes a checkpoint's common part to disk, and decides when. */
bool rk_round_is_chief(const rk_recovery *recovery);

/* The flags that this member puts on its next call. */
uint8_t rk_round_flags(const rk_recovery *recovery, const rk_roster *roster,
                       const rk_signature *signature, rk_round_requests requests);

/* The call that every process was told to run begins. A checkpoint's parts are staged by then. */
void rk_round_begin(rk_round *round, rk_recovery *recovery, const rk_roster *roster,
                    const rk_signature *signature);

/* For each contributor, before PREPARE is left. */
void rk_round_add_report(rk_round *round, const rk_recovery *recovery, uint32_t slot,
                         const rk_round_report *report);

/* The stage is done, and `stage` becomes the next. MISMATCH if a checkpoint would leave a message
 * unreceived. RESTART, for a rollback, if the members of a group did not all take the same
 * messages, and so may have different results, if a restarted rank may have skipped some in its
 * set-up, or if the ranks' lent regions differ. */
REKNIT_MUST_USE reknit_status rk_round_advance(rk_round *round, rk_recovery *recovery,
                                               const rk_roster *roster, rk_error *error);

/* Where the last PREPARE had a hash that is not the majority's or, with none, the first rank's. A
 * rank that gave 0 is left out. */
typedef struct {
    rk_slot_set slots;
    uint64_t locals; /* a bit for each local rank */
} rk_diverged_ranks;

rk_diverged_ranks rk_round_diverged(const rk_round *round, const rk_recovery *recovery);
