/* The sidecar's Unix socket (SOCK_SEQPACKET), for all that is not a call. Each request gets one
 * reply of the same kind. A trainer keeps its connection open: the other side takes its closing
 * for a death. */
#pragma once

#include "base/environment.h"
#include "base/status.h"

#define RK_DIRECTORY_VARIABLE "REKNIT_DIR" /* the directory that holds the socket */
#define RK_DEFAULT_DIRECTORY "/reknit"
#define RK_SOCKET_NAME "sidecar.sock"

/* Covers this file, queue.h, checksum.h, live_state.h and nccl_control.h. Raise it in each release
 * that changes any of them: the two sides work together only if theirs are equal. */
enum {
    RK_SHM_VERSION = 2
};

typedef enum {
    /* A trainer's init. `text` is its environment, and `rank` its $LOCAL_RANK, which a worker of
     * one process ignores. The reply waits until the worker has a slot and the journal. If OK, it
     * has `rank`, `size`, `processes`, `value` = the flags below, and the descriptors below. Map
     * each file whole: fstat gives its size. */
    RK_PACKET_JOIN,
    /* Asks that the first `value` bytes of the input file be backed by memory. A trainer touches
     * only what was granted, which at first is RK_INPUT_START. `size` is how many calls it has in
     * flight: with any, it takes NO_MEMORY as a reason to wait for them, and asks again. */
    RK_PACKET_GROW,
    /* From reknit-exec: the trainer of local rank `rank` ended with `value`, its exit code or 128 +
     * the signal. The reply's status is RESTART to start it again in `value` ms. With any other,
     * reknit-exec prints `text`, if there is any, and exits with `value`. A request with a `text`
     * fails the job for that reason, and may come from the trainer itself. `processes` is 1 if the
     * command is known to be the trainer itself, and no shell that could hide a crash. A reply
     * with a descriptor, a pidfd of the real trainer, asks for the request again with its code. */
    RK_PACKET_EXITED,
    /* The reply has one descriptor: a file that holds the sidecar's state as JSON. Its `value` is 1
     * if the kubelet is about to send the trainer's container SIGTERM. */
    RK_PACKET_STATUS,
    /* The pod is to end, in `value` milliseconds at most; `text` is the notice's source. The reply
     * waits until the member has left the job, or that time has passed. */
    RK_PACKET_NOTICE,
    /* From a trainer, with one descriptor: a stream socket to relay to the rank `rank`. */
    RK_PACKET_RELAY,
    /* From reknit-exec, with `value` 1 on a new connection. The reply waits until there are
     * trainers to kill, and its `value` has a bit for each of their local ranks, or until there is
     * a `text` for their log. */
    RK_PACKET_WATCH,
    /* From a trainer: the job must roll back, for the reason in `text`, and past the checkpoint
     * that it has loaded if `value` is RK_ROLLBACK_FURTHER. No reply comes before the session has
     * ended. */
    RK_PACKET_ROLL_BACK,
    /* From a trainer: `text` says why the job makes full checkpoints. */
    RK_PACKET_EXPLAIN,
    /* From the trainer of local rank `rank`, on another connection: `value` is a kind below. */
    RK_PACKET_REPORT,
    /* From a trainer with no call in flight: it gives up what was granted beyond `value`. */
    RK_PACKET_SHRINK,
    RK_PACKET_KINDS
} rk_packet_kind;

enum {
    RK_ROLLBACK_FURTHER = 1
};

/* What the Python package reports. `text` is the reason. */
enum {
    /* What carries the script's collectives. The reply's text is the pod's address and its UID. */
    RK_REPORT_ON_REKNIT,
    RK_REPORT_OWN_BACKEND,
    RK_REPORT_UNCHANGED_SCRIPT, /* it was written to be restarted from its own files */
    RK_REPORT_RESTART_ALL,
    RK_REPORT_SCRIPT_ENDS, /* the reply is OK if exit code 0 may finish the job */
    RK_REPORT_FAILURE,     /* sent as RK_PACKET_EXITED */
    /* From reknit-exec, which has restarted the trainer from a template, or from its command. */
    RK_REPORT_WARM_RESTART,
    RK_REPORT_COLD_RESTART,
    /* From the library: `text` is the exit code, not 0, of a process that has called finalize. */
    RK_REPORT_EXIT_CODE
};

/* The flags in the reply to a join. */
enum {
    RK_JOIN_REPLAYING = 1,
    RK_JOIN_ELASTIC = 2,
    RK_JOIN_TRACED = 4,
    RK_JOIN_USES_NCCL = 8, /* device calls go through NCCL: see nccl_control.h */
    RK_JOIN_NEEDS_NCCL = 16,
    RK_JOIN_HAS_CHECKPOINT_DIR = 32,
};

/* The descriptors in the reply to a join. */
enum {
    RK_FD_INPUT,
    RK_FD_JOURNAL,
    RK_FD_WAKE_SIDECAR,
    RK_FD_WAKE_TRAINER,
    RK_FD_STATE, /* see live_state.h */
    RK_MAX_FDS
};

typedef struct {
    uint32_t kind;
    uint32_t status; /* a reply's reknit_status; if it is not OK, `text` says why */
    uint32_t rank;
    uint32_t size; /* in a request to join, or of an exit: the process's PID */
    uint32_t processes;
    uint64_t value;
    char text[RK_ENVIRONMENT_SIZE];
    int fds[RK_MAX_FDS]; /* the receiver owns them */
    uint32_t fd_count;
} rk_packet;

/* Replaces any socket left in `directory`. Every UID may connect, as a trainer's can differ from
 * its sidecar's. The descriptor does not block. */
REKNIT_MUST_USE reknit_status rk_channel_listen(const char *directory, int *fd, rk_error *error);

/* UNAVAILABLE if no sidecar listens there. The descriptor blocks. */
REKNIT_MUST_USE reknit_status rk_channel_connect(const char *directory, int *fd, rk_error *error);

/* Never raises SIGPIPE. UNAVAILABLE if the other side has gone. */
REKNIT_MUST_USE reknit_status rk_channel_send(int fd, const rk_packet *packet, rk_error *error);

/* UNAVAILABLE if the other side has gone, MISMATCH naming both versions if it has another
 * RK_SHM_VERSION, and INVALID for a malformed packet. */
REKNIT_MUST_USE reknit_status rk_channel_receive(int fd, rk_packet *packet, rk_error *error);
