/* What the library remembers of a call in flight: among whom it runs, and where its result goes. */
#pragma once

#include "shm/queue.h"

struct reknit_group {
    uint64_t id;       /* 0 for the world itself, whose `members` is NULL */
    uint32_t *members; /* their ranks in the world */
    uint32_t size;
    uint32_t rank;
    uint64_t unnamed_splits;
    reknit_group *next;
};

typedef struct {
    rk_signature signature;
    reknit_group *among; /* the options' group, or the world's `everyone` */
    void *recv;
    size_t length; /* of the result, unless it has rows */
    const void **view;
    void **gathered; /* for a result with rows */
    size_t *gathered_rows;
    reknit_group **split;
    reknit_state *state;     /* a load's */
    rk_inherited *inherited; /* likewise */
    void *lent_result;       /* the user's `recv`, with REKNIT_LENT_RESULT; and its stream */
    void *stream;
    bool on_device;    /* then the GPU's thread delivers it */
    bool resident;     /* with REKNIT_RESIDENT_RESULT; `lent_result` is then set too */
    bool copies_early; /* see partial_result.h */
    uint8_t by_nccl;   /* an rk_nccl_mode */
} rk_destination;

/* One of the two files that the sidecar shares. */
typedef struct {
    uint8_t *bytes;
    size_t size;
} rk_mapping;
