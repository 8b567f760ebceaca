/* Reknit: collectives and checkpoints that outlive a lost worker. */
#ifndef REKNIT_H
#define REKNIT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define REKNIT_VERSION "0.1.0"

#define REKNIT_API __attribute__((visibility("default")))
#define REKNIT_MUST_USE __attribute__((warn_unused_result))

typedef enum reknit_status {
    REKNIT_OK = 0,
    REKNIT_INVALID = 1,     /* a bad argument, or a call out of order */
    REKNIT_MISMATCH = 2,    /* calls, environments or versions disagree */
    REKNIT_NO_MEMORY = 3,   /* it does not fit; the message names the size needed */
    REKNIT_FAILED = 4,      /* the job has failed */
    REKNIT_RESTART = 5,     /* this process has lost its place, and must start again */
    REKNIT_FINISHED = 6,    /* the job finished without needing this process */
    REKNIT_UNAVAILABLE = 7, /* the other side cannot be reached */
    REKNIT_SYSTEM = 8,      /* the operating system refused */
} reknit_status;

typedef enum reknit_type {
    REKNIT_BOOL = 0,
    REKNIT_INT8 = 1,
    REKNIT_UINT8 = 2,
    REKNIT_INT16 = 3,
    REKNIT_UINT16 = 4,
    REKNIT_INT32 = 5,
    REKNIT_UINT32 = 6,
    REKNIT_INT64 = 7,
    REKNIT_UINT64 = 8,
    REKNIT_FLOAT16 = 9,
    REKNIT_BFLOAT16 = 10,
    REKNIT_FLOAT32 = 11,
    REKNIT_FLOAT64 = 12,
} reknit_type;

typedef enum reknit_op {
    REKNIT_SUM = 0,
    REKNIT_AVG = 1,
    REKNIT_PROD = 2,
    REKNIT_MIN = 3,
    REKNIT_MAX = 4,
    REKNIT_AND = 5,
    REKNIT_OR = 6,
    REKNIT_XOR = 7,
} reknit_op;

/* A trainer's exit codes. */
#define REKNIT_EXIT_FAILED 70
#define REKNIT_EXIT_RESTART 75

#ifdef __cplusplus
}
#endif

#endif
