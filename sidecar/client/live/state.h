/* A trainer's side of live state. A file here uses only those below it:
 *
 *   live.c       the public functions, and what happens around a call
 *   lender.c     the thread that answers the sidecar's exports
 *   saved_step.c repeats a step whose image was saved from inside it
 *   comparison.c hashes the regions, to find ranks that differ
 *   borrower.c   fills regions from other trainers, or from an image
 *   step_image.c makes such an image
 *   sums.c       shows whether the weights have been changed by hand
 *   previous.c   copies the PREVIOUS regions at each boundary
 *   resident_results.c  lists the results that stay on the device
 *   memory.c     reads and writes a region, on the host or the device
 *   regions.c    the table */
#pragma once

#include <pthread.h>

#include "client/live/regions.h"

/* A chunk of a PREVIOUS region, as it was at the boundary. */
typedef struct {
    uint64_t key;
    uint64_t size; /* of the region */
    uint64_t offset;
    rk_span copy;
} rk_previous_chunk;

typedef struct {
    rk_previous_chunk *chunks; /* by key and offset */
    size_t count;
    size_t capacity;
    bool is_laid_out;
    bool is_kept;  /* they fit */
    uint64_t hash; /* the table's previous_hash, when it was */
} rk_previous;

typedef struct {
    rk_region region;
    bool is_sum; /* of the terms since the last sum */
} rk_sum_term;

typedef struct {
    rk_sum_term *items;
    size_t count;
    size_t capacity;
} rk_sums;

typedef struct {
    void *address;
    size_t size;
} rk_resident_buffer;

typedef struct {
    rk_resident_buffer *items;
    size_t count;
    size_t capacity;
} rk_resident_buffers;

typedef struct {
    bool follow_boundary;        /* the last checkpoint or load left lent state out */
    rk_resident_buffers current; /* since then */
    rk_resident_buffers spent;   /* before it, and so free for the library's own use */
} rk_resident_results;

/* The world's calls that have completed since the boundary. */
typedef struct {
    uint64_t count;
    uint64_t hash;
    uint64_t first_due; /* the first to say that a checkpoint is due, from 1; or 0 */
} rk_step_calls;

/* Where a trainer was when its image was saved. Checkpoint directories hold it. */
typedef struct {
    rk_step_calls calls; /* with the hash of rk_step_hash_end */
    uint32_t ranks;
    /* Not 0: the step will make the PREVIOUS regions again exactly, on each rank in its own way. */
    uint16_t weights_repeat;
    /* Not 0: its call was not one of the world's, so the other ranks have no such point. */
    uint16_t at_message;
} rk_step_record;

/* One pass over a table. It is kept, so that a call that a signal has cut short can go on. */
typedef struct {
    uint64_t identity; /* 0 while there is none */
    size_t region;     /* the next chunk to ask for */
    uint64_t offset;
    struct {
        bool busy;
        size_t region;
        uint64_t offset;
        uint32_t refusals; /* by the region's lenders, if it names them */
    } lanes[RK_BORROW_LANES];
} rk_borrowing;

typedef struct {
    int socket;      /* -1 before init */
    uint64_t budget; /* these two are as the sidecar has said */
    uint64_t spare;

    rk_regions table;
    rk_span buffer; /* in the input file; for exports, and for what passes to or from the device */
    rk_previous previous;
    bool previous_is_due; /* a boundary has completed */
    uint8_t at_finalize;  /* what a difference between the ranks' regions is to lead to there */
    reknit_changes changes;
    rk_sums sums; /* on which `changes` depends */
    rk_step_calls step_calls;
    rk_buffer step_index; /* while an image is saved from inside the step: its index and record */
    rk_region *results;   /* lent since the boundary; a key is the call's position */
    size_t result_count;
    size_t result_capacity;
    rk_resident_results resident;

    /* After the load of a boundary. */
    rk_state_source source;
    bool filled;
    bool was_emptied; /* the table, since the last call */
    bool lacked_previous;
    uint64_t calls_to_replay;
    uint64_t replay_end; /* the position of the call that the others wait in */
    rk_borrowing borrowing;
    rk_buffer image_index;
    rk_step_record saved_step; /* {0} unless the image was saved inside the step */
    reknit_ticket saved_call;  /* the one that its trainer waited in, once it is reached */

    pthread_t lender;
    bool has_lender;
} rk_live;
