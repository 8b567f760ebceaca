/* What sidecars send each other on data links. */
#pragma once

typedef enum {
    RK_FRAME_PIECE,  /* of the running world call at `position` */
    RK_FRAME_ENTRY,  /* the journal's entry at `position` */
    RK_FRAME_COMMON, /* a checkpoint's common part; `position` is its step */
    RK_FRAME_LOCAL,  /* the local part of slot `position` */
    /* On side links. `position` is the fetch's id. */
    RK_FRAME_FETCH,
    RK_FRAME_MESSAGE,
    RK_FRAME_PROBE,  /* `position` is the id of the fetch at which it began */
    RK_FRAME_BORROW, /* a fetch of lent state; its answer is a MESSAGE */
} rk_frame_kind;
