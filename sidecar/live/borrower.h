/* Fetches lent state for one trainer that has loaded a boundary: the chunks that it asks for, and
 * the results that the journal has dropped. */
#pragma once

#include "live/image.h"

typedef struct {
    enum {
        RK_LANE_IDLE,
        RK_LANE_WAITING, /* until `ask_at` */
        RK_LANE_ASKING,
        RK_LANE_READING, /* an image */
        RK_LANE_DONE,    /* the fetch has the answer */
    } state;
    rk_fetch fetch;
    uint32_t lender; /* these two are as in rk_state_message */
    bool is_last_lender;
    rk_read read;
    bool has_search;
    rk_lender_search search;
    int64_t ask_at;
    int64_t blocked_since; /* 0 unless the lenders wait for messages */
} rk_lane;

/* {0}, with the first three fields set, is that of a trainer that needs nothing. */
typedef struct {
    rk_live_context *context;
    rk_images *images;
    int64_t patience_ms; /* with lenders that wait for messages */

    rk_state_source source;
    rk_lane lanes[RK_BORROW_LANES];
    rk_lane result;

    uint64_t chunks;           /* that its trainer has been given */
    int64_t began_at;          /* these are for the log */
    int64_t transfer_began_at; /* 0 between the trainer's passes over its regions */
    int64_t transfer_ms;
    uint64_t bytes;
    rk_slot_set lenders;
} rk_borrower;

/* Fills in what a load's reply says of live state. */
void rk_borrower_begin(rk_borrower *borrower, rk_reply *reply);

/* Only while messages are carried. The failure is RESTART, for a rollback, or INVALID if the
 * trainer has sent nonsense. */
REKNIT_MUST_USE reknit_status rk_borrower_drive(rk_borrower *borrower, rk_session *session,
                                                bool *moved, rk_error *error);

/* For a dropped result that the trainer is about to be served. Ask again until *ready. */
REKNIT_MUST_USE reknit_status rk_borrower_fetch_result(rk_borrower *borrower, uint64_t position,
                                                       const rk_session *session, bool *ready,
                                                       rk_error *error);

/* The span is then the caller's. */
rk_span rk_borrower_take_result(rk_borrower *borrower);

/* Shortens a poll's timeout to when it asks again. */
int64_t rk_borrower_timeout(const rk_borrower *borrower, int64_t timeout_ms);

/* Before the transport enters it, as the seats that it was asking may be empty now. */
void rk_borrower_enter_epoch(rk_borrower *borrower);

/* Its trainer has ended. */
void rk_borrower_reset(rk_borrower *borrower);
