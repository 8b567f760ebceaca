/* Live state: the large part of a job's state stays in the trainers, which all have the same.
 *
 * A boundary is a checkpoint that holds only the small part. A trainer that loads one borrows the
 * rest from the others. No call completes without it, so they all come to wait in the call at the
 * journal's end, and lend from there.
 *
 * An image is a copy of the lent state at a boundary, in a member's memory or on disk. If no
 * trainer is left to lend, the job rolls back to the newest one. An image never crosses the
 * network: its member's trainers load it, and then lend.
 *
 * When notices run out, an image may go to disk from inside the step, after the update. Every rank
 * that loads it repeats that step, and borrows from the disk. Until one has caught up, nobody can
 * lend, and a loss sends all to the disk again. */
#pragma once

#include "protocol/recovery/recovery.h"

/* In place of a local rank: whichever has the state. */
#define RK_ANY_LOCAL_RANK UINT32_MAX

/* A trainer here has the job's state, or can load it without borrowing. */
bool rk_recovery_has_state(const rk_recovery *recovery);

/* A trainer that loads now reads this member's image, and need not borrow. */
bool rk_recovery_loads_image(const rk_recovery *recovery);

/* The member has an image of its newest checkpoint. It replaces the older one. */
void rk_recovery_add_image(rk_recovery *recovery, uint64_t step);
void rk_recovery_drop_image(rk_recovery *recovery);

/* The checkpoint that was just read from disk has an image there, and so is a boundary. */
void rk_recovery_restored_boundary(rk_recovery *recovery);

typedef enum {
    RK_LENDS_NOW,
    RK_LENDS_LATER, /* once its trainer has come to that call */
    RK_LENDS_NEVER,
} rk_lending;

/* Answers a borrower whose journal ends at `position`. *local is the local rank that it wants, and
 * becomes the one that lends. */
rk_lending rk_recovery_lending(const rk_recovery *recovery, uint64_t position, uint32_t *local);

/* Goes round the seats for one that lends, and stays with it for as long as it does. */
typedef struct {
    uint32_t seat;
    uint32_t refusals; /* in a row */
    bool asks_retiring;
} rk_lender_search;

/* Searches that differ in `lane` begin at different members, so that several lend at once. */
rk_lender_search rk_lender_search_begin(const rk_recovery *recovery, const rk_roster *roster,
                                        uint32_t lane);

/* Takes the seat's answer. False once every seat has refused. */
bool rk_lender_search_advance(rk_lender_search *search, const rk_roster *roster, rk_lending answer);

/* Asks for a new epoch. Refusals come one by one while trainers end and catch up, so only the
 * reports of a pause can show that no trainer has the state. */
void rk_recovery_found_no_lender(rk_recovery *recovery);
