/* The sidecar's end of the queue, for one life of its trainer. */
#pragma once

#include "journal/journal.h"
#include "shm/channel.h"

typedef struct {
    int input_fd;
    int wake_sidecar;
    int wake_trainer;
    uint8_t *input;
    rk_queue *queue; /* at the start of `input` */
    uint64_t size;
    uint64_t granted;
    uint64_t completed; /* the trainer could overwrite the queue's own count */

    /* The next call, copied out so that it cannot change after it was checked. */
    bool has_request;
    rk_request request;
    bool ran_live;

    uint64_t positions[RK_QUEUE_SLOTS]; /* of the results served, or RK_NO_POSITION */
    uint64_t oldest_view;
    uint64_t next_unkeyed; /* where the search for an unnamed set-up call begins */
    bool catching_up;      /* it is a successor, and has yet to reach the journal's end */
    uint64_t replayed;
    int64_t born_at_ms;
} rk_life;

REKNIT_MUST_USE reknit_status rk_life_create(rk_journal *journal, rk_life **life, rk_error *error);
void rk_life_destroy(rk_life *life, rk_journal *journal);

/* Backs the first `bytes` of the input file. */
REKNIT_MUST_USE reknit_status rk_life_grow(rk_life *life, rk_journal *journal, uint64_t bytes,
                                           rk_error *error);

/* Fills life->request if a call is published. INVALID if the queue holds nonsense. */
REKNIT_MUST_USE reknit_status rk_life_fetch(rk_life *life, uint32_t rank, const rk_roster *roster,
                                            rk_error *error);

/* Answers the request. `position` is that of the result, if one is read from the journal. */
void rk_life_answer(rk_life *life, const rk_reply *reply, uint64_t position);

/* The oldest result that the trainer may still be reading, or RK_NO_POSITION. */
uint64_t rk_life_oldest_in_use(const rk_life *life);

/* The trainer has taken every answer. */
bool rk_life_all_consumed(const rk_life *life);

void rk_life_end(rk_life *life, reknit_status status, const char *reason);

/* Asks to be woken for the next call. False if one is there already. */
bool rk_life_doze(rk_life *life);
void rk_life_rouse(rk_life *life);
