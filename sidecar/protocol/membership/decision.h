/* The roster that a leader wants. It is worked out afresh before each write, so that one write
 * carries every change, and a member that was heard again during an outage stays.
 *
 * Each function that decides changes member->proposal, which starts as a copy of the roster.
 * member->peers.seats go by the roster. */
#pragma once

#include "protocol/membership/member_state.h"

enum {
    /* With less than this left of a notice, nothing more is waited for. */
    RK_LAST_CHANCE_MS = 6000
};

/* decision.c */

/* Returns true if the proposal differs from the roster. */
bool rk_decide(rk_member *member);

/* notices.c */

/* Sets each peer's `rescue`. */
void rk_hint_at_rescue(rk_member *member);

/* Lets the pods of a deleted job end, once it has a last checkpoint in any checkpoint-dir. It may
 * add to each `rescue`. */
void rk_hint_at_deletion(rk_member *member, rk_leader_hints *hints);

/* Returns whether a slot changes hands. */
bool rk_rescue_by_spare(rk_member *member);

/* stall.c */

void rk_hint_at_stall(rk_member *member, rk_leader_hints *hints);

/* setbacks.c */

/* Clears the counts once the job has got further. */
void rk_forget_old_setbacks(rk_member *member);

/* The slot's member has died. Ends the job if that keeps happening. */
void rk_count_loss(rk_member *member, uint32_t slot);

/* Answers a member whose trainer keeps dying. Returns whether a slot changes hands. */
bool rk_handle_crashes(rk_member *member);

/* copies.c */

/* The members in touch hold the job's state, leaving out the seats that are `going`. */
bool rk_can_recover_without(const rk_member *member, const bool *going);
bool rk_can_recover_without_seat(const rk_member *member, uint32_t seat);

/* False only where that is sure, as what was last heard of a member may be out of date. */
bool rk_may_hold_state(const rk_member *member, const rk_peer *peer);

/* failure_detector.c */

/* Of the members that train. */
typedef struct {
    uint32_t alive; /* not known to be dead, nor refusing dials */
    uint32_t in_touch;
    uint32_t silent;
    bool history_in_touch; /* a retiring member's too */
} rk_seat_counts;

rk_seat_counts rk_count_seats(rk_member *member);
bool rk_may_evict_the_silent(rk_member *member, rk_seat_counts count);

/* These return whether the members that train are concerned, and not just hand-over seats. */
bool rk_evict_the_lost(rk_member *member, bool silent_too);
bool rk_mend_links(rk_member *member);

/* slot_assignment.c */

/* Those that have no member and are not dropped. */
rk_slot_set rk_empty_slots(const rk_roster *roster);

/* Has no seat and no notice, and could be given a seat now. */
bool rk_is_candidate(const rk_member *member, const rk_peer *peer);

/* Has no seat, but will be a candidate once its trainer has started. */
bool rk_candidate_is_coming(const rk_member *member);

/* Adds to `chosen` a candidate for each wanted slot: the one with that index, else the longest
 * waiting. None is chosen twice. Returns how many it added. */
uint32_t rk_choose_candidates(const rk_member *member, const rk_slot_set *wanted,
                              const rk_peer **chosen);

/* The same, but falls back on those whose notice names no deadline. */
uint32_t rk_choose_anybody(const rk_member *member, const rk_slot_set *wanted,
                           const rk_peer **chosen);

/* Fills or drops every empty slot, or does nothing. Returns which. */
bool rk_make_whole(rk_member *member, rk_seat_counts count);

/* handover.c */

/* Assigns understudies, and dismisses those in hand-over seats that are not needed. */
void rk_manage_handover_seats(rk_member *member);

/* The slot's understudy, or else a candidate, or NULL. */
const rk_peer *rk_spare_for(const rk_member *member, uint32_t slot);

/* Between checkpoints, gives the slot to that spare, which replays. The old member stays in the
 * hand-over seat until it has passed its state on. False if there is no spare. */
bool rk_retire_for_spare(rk_member *member, uint32_t slot, rk_loss loss);

/* Once the whole ring holds at a checkpoint, makes the changes that it holds for and returns true.
 */
bool rk_end_hold(rk_member *member);

/* A paused ring reaches no checkpoint. Returns true if it lets members go that it can spare. */
bool rk_release_from_pause(rk_member *member);

void rk_hint_at_handover(rk_member *member, rk_leader_hints *hints);

/* rollback.c */

/* Begins a new job's first generation, from checkpoint-dir if that has a checkpoint. False if the
 * ring must not form: the answer is awaited, or the job has been ended. */
bool rk_begin_history(rk_member *member);

/* Rolls back, or fails the job, if this epoch has no plan. Returns whether a new epoch is wanted.
 */
bool rk_roll_back_or_fail(rk_member *member);

/* job_end.c */

bool rk_decide_end(rk_member *member, rk_seat_counts count);

/* Names the slots that keep the ring from forming or going on. */
void rk_hint_at_wait(rk_member *member, rk_leader_hints *hints);

/* Says who or what the job is waiting for. */
void rk_describe_wait(rk_member *member, char *text, size_t size);
