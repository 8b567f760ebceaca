/* Reknit: collectives and checkpoints that outlive a lost worker.
 *
 * A trainer runs reknit_init, any set-up collectives, reknit_load_checkpoint, a loop of collectives
 * and reknit_checkpoint, and then reknit_finalize. When a worker is lost, the others wait inside
 * their current call. Its replacement runs from the top, and is given the recorded result of each
 * call until it has caught up.
 *
 * The trainer's one duty: the calls after loading a checkpoint equal the calls after making it.
 *
 * Every rank makes the same calls in the same order. Calls that disagree fail the job, and every
 * rank gets REKNIT_MISMATCH with a text that names both.
 *
 * An elastic job goes on without a lost worker. Ranks and the size never change: a rank is merely
 * absent until a newcomer takes it, at a checkpoint. See reknit_contributors.
 *
 * Errors. A function that refuses its arguments (REKNIT_INVALID), or finds no shared memory for its
 * input (REKNIT_NO_MEMORY), has done nothing, and the world is still usable. Any other error is
 * final: each later call repeats it, and the outputs of unfinished calls may be partly written.
 * Print reknit_error, and exit with reknit_exit_code.
 *
 * Threads. All functions but reknit_close may run in several threads at once. Calls take their
 * order from the order in which they start, so start them from one thread; any thread may wait.
 * None is safe in a signal handler. A forked child can only close the world that it inherits, and
 * holds no connection to the sidecar. */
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
    REKNIT_INTERRUPTED = 9, /* no error: see `interruptible` in reknit_init_options */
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

/* AVG is not defined for BOOL, nor AND, OR and XOR for floating-point types. */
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

/* This process's place in the job. */
typedef struct reknit_world reknit_world;

/* Some of the world's ranks. It belongs to the world, and lasts until reknit_close. */
typedef struct reknit_group reknit_group;

/* Names an asynchronous call. Tickets count up from 1, and need no freeing. */
typedef uint64_t reknit_ticket;

typedef struct reknit_pair {
    const char *key; /* not empty, and without '=' */
    const char *value;
} reknit_pair;

/* Structs that start with `struct_size` may grow in later releases. Zero them and set that field:
 *     reknit_options options = {.struct_size = sizeof options, .name = "scale"};
 * NULL for options means the defaults. */
typedef struct reknit_init_options {
    size_t struct_size;

    /* What all workers must share, such as a data set's version; about 4000 bytes in all. Reknit
     * adds its own version under the key "reknit". If the first workers differ, all of them get
     * REKNIT_MISMATCH. A replacement that differs gets it alone, and the job waits on. */
    const reknit_pair *must_match;
    size_t must_match_count;

    /* For languages that run signal handlers between calls. A function that is waiting returns
     * REKNIT_INTERRUPTED after a signal, and four times a second in case it missed one. It has
     * then done nothing: repeat it, or after reknit_init call reknit_init_resume. A blocking call
     * cannot be interrupted once it has started, so use tickets and reknit_wait. */
    bool interruptible;
} reknit_init_options;

typedef struct reknit_options {
    size_t struct_size;

    /* A collective's name, which all ranks must give alike. In set-up, a restarted rank's named
     * calls are matched by name and not by position, and each name may be used once in the world
     * and once in each group. For reknit_send and reknit_recv it is a tag, and may be repeated. */
    const char *name;

    /* Makes the call asynchronous: it starts, and stores its ticket here. The input has been
     * copied by then, unless it lies in memory from reknit_alloc, which must stay unchanged until
     * the call is complete. Keep every output valid and unread until then. At most 256 calls are
     * in flight; one more waits for room. */
    reknit_ticket *ticket;

    /* For reknit_allreduce, reknit_broadcast and reknit_allgather: saves the copy out. `recv` is
     * ignored, and the address of the result is stored here. That memory is read-only, and holds
     * the result until the next reknit_checkpoint starts. An allgather's view holds the
     * contributors' blocks alone, in the order of the ranks and with no gaps. Calls in a group have
     * no view. */
    const void **view;

    /* Where the call is made, such as "train.c:40", for the log of a traced job. The default is the
     * caller's module and offset, which addr2line takes. */
    const char *site;

    /* Makes the call among this group's members alone. Roots, peers, and all that is in the order
     * of the ranks then count within the group. */
    reknit_group *group;

    /* With a ticket: a promise that no other call will start before this one is complete. The
     * sidecars can then tell ranks that wait for each other for good from slow ones. */
    bool waits;

    /* With `on_device`, `send` and `recv` are memory of this process's one GPU, and `stream` is the
     * cudaStream_t whose earlier work makes the input; NULL is the default stream. Keep the input
     * unchanged until the call is complete. Any stream may read the output from then on. Calls with
     * rows, views, splits and checkpoints take only host memory. */
    void *stream;
    bool on_device;

    uint64_t flags; /* 0, or one of those below */
} reknit_options;

/* For the world's reknit_allreduce and reknit_broadcast, with live state: `recv` stays valid until
 * the next boundary. If the journal has no room for the result, a restarted rank borrows it from
 * another's `recv`, or the job rolls back if that has changed. In set-up it says that the
 * checkpoint makes the result needless: once there is one, a restarted rank's `recv` is left
 * unspecified. */
#define REKNIT_LENT_RESULT 1U
/* For reknit_boundary: no other is to follow, so checkpoint-dir gets this one. */
#define REKNIT_LAST_BOUNDARY 2U
/* For reknit_load_checkpoint: checkpoint-dir's may be of a job with another number of workers,
 * which otherwise fails the job. A worker that that job lacked gets the first worker's local parts.
 */
#define REKNIT_ANY_SIZE 4U
/* For the world's reknit_allreduce on the device, where reknit_can_be_resident allows it. NCCL
 * starts at once, and the result is never copied to the host: a restarted rank borrows it from
 * another's `recv`. Start several and then wait, alike on all ranks, and one vote completes them
 * all. `recv` must not overlap `send`. Never write to it, or free it before two more boundaries
 * have passed. It holds the result from the wait until the next boundary, and the library uses it
 * at other times.
 */
#define REKNIT_RESIDENT_RESULT 8U

/* A checkpoint. A part whose size is 0 is absent. */
typedef struct reknit_state {
    size_t struct_size;
    uint64_t step;      /* where to go on; the same on every rank */
    const void *shared; /* the same bytes on every rank, such as the model */
    size_t shared_size;
    const void *local; /* this rank's own, such as a random generator */
    size_t local_size;
} reknit_state;

/* Memory that several ranks have alike. See "Live state" below. */
typedef struct reknit_region {
    const char *name; /* the same on each of them, and no other region's */
    void *address;
    size_t size;
    unsigned flags;
    void *stream; /* with REKNIT_REGION_ON_DEVICE: the cudaStream_t whose work changes it */
    /* The ranks that replicate it, this one among them, or NULL for all. A boundary with a region
     * that some rank lacks is never copied or saved, so make a reknit_checkpoint in its place
     * whenever one is due. Every rank must have such a region if any has. */
    const int *ranks;
    size_t rank_count;
} reknit_region;

/* A step both reads and changes it, as it does weights. It is copied at each boundary, if it fits.
 */
#define REKNIT_REGION_PREVIOUS 1U
/* It never changes. It is borrowed only if it differs, and checkpoint-dir holds it once. */
#define REKNIT_REGION_FROZEN 2U
#define REKNIT_REGION_ON_DEVICE 4U
/* It is no part of the state, and only reknit_borrow reads it. */
#define REKNIT_REGION_ON_REQUEST 8U
/* With any of those: the caller compares it between ranks itself, as by reknit_digest. */
#define REKNIT_REGION_UNCOMPARED 16U

/* ---- Joining and leaving ---- */

/* Joins the job through the sidecar in $REKNIT_DIR, waits until this worker has a rank, and sets
 * RANK in the environment. A sidecar that is restarting is given 30 seconds. REKNIT_FINISHED means
 * that the job ended without needing this worker. A process can be in one world at a time.
 *
 * Stores a handle even on failure, for reknit_error. Always pass it to reknit_close. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_init(reknit_world **world,
                                                     const reknit_init_options *options);

/* Goes on with a reknit_init that returned REKNIT_INTERRUPTED. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_init_resume(reknit_world *world);

/* Completes earlier calls, waits for every rank, and ends the job as a success. Save outputs
 * before it: a worker that is lost afterwards is not run again. No call may follow. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_finalize(reknit_world *world,
                                                         const reknit_options *options);

/* Disconnects. Before reknit_finalize, the job takes that for a crash. Waits in other threads
 * return, no output is written any more, and shared memory stays mapped. It waits, for 30 seconds
 * at most, until NCCL has ended: a process that has used a GPU must do so before it exits. */
REKNIT_API void reknit_abort(reknit_world *world);

/* Disconnects as reknit_abort does, and frees the handle. Views, loaded checkpoints and memory from
 * reknit_alloc go with it. Accepts NULL. */
REKNIT_API void reknit_close(reknit_world *world);

/* ---- Collectives ----
 * Counts are in elements, and may be 0. `send` and `recv` may overlap. */

/* Combines the ranks' arrays element by element. Every rank gets the same bits. REKNIT_AVG divides
 * by the number of contributors. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_allreduce(const void *send, void *recv,
                                                          size_t count, reknit_type type,
                                                          reknit_op op, reknit_world *world,
                                                          const reknit_options *options);

/* Copies the root's `send` to every rank's `recv`, the root's too. In an elastic job the lowest
 * contributor stands in for an absent root, with what its `recv` holds, or with a view its `send`.
 * Otherwise only the root's `send` is read. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_broadcast(const void *send, void *recv,
                                                          size_t count, reknit_type type, int root,
                                                          reknit_world *world,
                                                          const reknit_options *options);

/* `recv` gets `count` elements from each rank, in the order of the ranks; zeros from an absent one.
 */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_allgather(const void *send, void *recv,
                                                          size_t count, reknit_type type,
                                                          reknit_world *world,
                                                          const reknit_options *options);

/* An allgather to which each rank brings its own number of rows. `columns`, the elements in a row,
 * is the same on all, and at least 1. `*recv` gets all rows in the order of the ranks, in memory to
 * release with free(). `recv_rows`, with room for reknit_size numbers, gets each rank's rows: 0
 * for an absent one. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_allgatherv(const void *send, void **recv,
                                                           size_t *recv_rows, size_t rows,
                                                           size_t columns, reknit_type type,
                                                           reknit_world *world,
                                                           const reknit_options *options);

REKNIT_API REKNIT_MUST_USE reknit_status reknit_barrier(reknit_world *world,
                                                        const reknit_options *options);

/* ---- Addressed calls ----
 * An elastic job refuses these, and groups and relays too, as a rank that they name may be absent.
 * Only those that all ranks of the world make can turn reknit_checkpoint_due true. */

/* Completes once this rank's sidecar has the message, whether or not it has been received. The
 * sends and recvs between two ranks pair up in order, separately for each group and name, and agree
 * in count and type. Every message must be received before the next checkpoint. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_send(const void *send, size_t count,
                                                     reknit_type type, int to, reknit_world *world,
                                                     const reknit_options *options);

/* With a ticket, it holds up no send that starts later. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_recv(void *recv, size_t count, reknit_type type,
                                                     int source, reknit_world *world,
                                                     const reknit_options *options);

/* An allreduce whose result only the root gets. The others' `recv` is ignored. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_reduce(const void *send, void *recv, size_t count,
                                                       reknit_type type, reknit_op op, int root,
                                                       reknit_world *world,
                                                       const reknit_options *options);

/* `send` has a block of `count` elements for each rank. `recv` gets this rank's, combined. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_reduce_scatter(const void *send, void *recv,
                                                               size_t count, reknit_type type,
                                                               reknit_op op, reknit_world *world,
                                                               const reknit_options *options);

/* The same, with `counts[r]` elements in rank r's block. All ranks give the same `counts`. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_reduce_scatterv(const void *send, void *recv,
                                                                const size_t *counts,
                                                                reknit_type type, reknit_op op,
                                                                reknit_world *world,
                                                                const reknit_options *options);

/* `send` has `count` elements for each rank, and `recv` gets `count` from each. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_alltoall(const void *send, void *recv, size_t count,
                                                         reknit_type type, reknit_world *world,
                                                         const reknit_options *options);

/* `send` has `send_rows[r]` rows for rank r, with no gaps. The rest is as in reknit_allgatherv. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_alltoallv(const void *send, const size_t *send_rows,
                                                          void **recv, size_t *recv_rows,
                                                          size_t columns, reknit_type type,
                                                          reknit_world *world,
                                                          const reknit_options *options);

/* reknit_allgather and reknit_allgatherv, for the root alone. The others' outputs are ignored. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_gather(const void *send, void *recv, size_t count,
                                                       reknit_type type, int root,
                                                       reknit_world *world,
                                                       const reknit_options *options);
REKNIT_API REKNIT_MUST_USE reknit_status reknit_gatherv(const void *send, void **recv,
                                                        size_t *recv_rows, size_t rows,
                                                        size_t columns, reknit_type type, int root,
                                                        reknit_world *world,
                                                        const reknit_options *options);

/* The root's `send` has `count` elements for each rank's `recv`. The others' `send` is ignored. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_scatter(const void *send, void *recv, size_t count,
                                                        reknit_type type, int root,
                                                        reknit_world *world,
                                                        const reknit_options *options);

/* ---- Groups and relays ---- */

/* A collective that divides the world, or the options' group. Ranks of one color get one new group,
 * ordered by key and then by rank. A negative color gives NULL. It belongs in set-up, as a
 * restarted rank must repeat it. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_split(int color, int key, reknit_group **group,
                                                      reknit_world *world,
                                                      const reknit_options *options);

/* The group of these ranks of the world, in this order; NULL if this rank is not among them. It
 * needs no communication, so it may be called at any time. The same ranks and `name`, which may be
 * NULL, are the same group. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_group_of(const int *ranks, size_t count,
                                                         const char *name, reknit_group **group,
                                                         reknit_world *world);

/* All three are -1 for NULL. The last is the size too, and lists the members' ranks in the world.
 */
REKNIT_API int reknit_group_rank(const reknit_group *group);
REKNIT_API int reknit_group_size(const reknit_group *group);
REKNIT_API int reknit_group_ranks(int *ranks, const reknit_group *group);

/* For libraries that speak over their own sockets. Gives the sidecar a copy of `fd`, a connected
 * stream socket; close your own. `peer` does likewise, once, and the sidecars carry the bytes both
 * ways. A restarted rank reads the same bytes again, and what it writes again is dropped. At
 * reknit_load_checkpoint and reknit_checkpoint, all that was written must have reached `fd`, and at
 * a checkpoint the peer must have read it. No end of file is passed on. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_relay(int fd, int peer, reknit_world *world);

/* ---- Asynchronous calls ---- */

/* Waits until the call is complete and its outputs are written. Calls complete in order, so all
 * earlier ones are then complete too. Wait in any order, and as often as you like. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_wait(reknit_ticket ticket, reknit_world *world);

/* Says whether the call is complete and its outputs are written, without waiting. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_test(reknit_ticket ticket, bool *complete,
                                                     reknit_world *world);

/* ---- Checkpoints ----
 * Both are made by every rank, and first complete all earlier calls. Of the options they take only
 * `ticket`, `waits` and `site`, as does reknit_finalize. */

/* Ends set-up, and fills `state` with the newest checkpoint: step 0 and no parts on a fresh start.
 * The parts are read-only, and last until the next reknit_checkpoint starts. Call it once. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_load_checkpoint(reknit_state *state,
                                                                reknit_world *world,
                                                                const reknit_options *options);

/* Keeps `state` in the sidecars' memory, and frees the results recorded before it. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_checkpoint(const reknit_state *state,
                                                           reknit_world *world,
                                                           const reknit_options *options);

/* True when it is time for a checkpoint, as when the journal is half full. Only a blocking call or
 * reknit_wait sets it, and never reknit_test, so ranks that wait alike see the same value. */
REKNIT_API bool reknit_checkpoint_due(reknit_world *world);

/* ---- Live state ----
 * Where all ranks hold the same large state, they need not copy it into a checkpoint. They lend it,
 * and make a cheap boundary at every step. A restarted rank loads the boundary, borrows the state
 * from the others, and runs that one step again:
 *
 *     reknit_load_checkpoint(&state, ...);
 *     reknit_lend(regions, count, world);
 *     for (; state.step < steps; state.step++) {
 *         reknit_boundary(&state, ...);      (not in the step that was loaded)
 *         ... gradients, and their allreduce ...
 *         if (reknit_borrowing(world)) reknit_borrow(regions, count, world); else update();
 *     }
 *
 * A rank lends while it has one of the world's calls in flight, from a thread of the library's. So
 * change the regions only while it has none. If no trainer is left to lend, the job rolls back to a
 * copy that the sidecars make now and then, if it fits in their memory, or to checkpoint-dir.
 *
 * The ranks compare their regions at the first boundary, at one that is due or is the last, and in
 * reknit_finalize. A difference rolls the job back, or else fails it. To change them on one rank
 * after the loop, give the last boundary REKNIT_LAST_BOUNDARY, or first lend an empty table. */

/* Replaces the table of regions. They must stay valid until the next table, or reknit_finalize.
 * After reknit_load_checkpoint has returned a boundary, this must come before any other call, and
 * fills them: the PREVIOUS ones as they were at the boundary, and the rest as they are by now. To
 * have them filled once more before the next call, lend an empty table in between. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_lend(const reknit_region *regions, size_t count,
                                                     reknit_world *world);

/* A reknit_checkpoint that leaves the regions where they are. Change none before it has returned,
 * or been waited for. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_boundary(const reknit_state *state,
                                                         reknit_world *world,
                                                         const reknit_options *options);

/* What has become of the regions since the boundary. A worker that has a notice, and cannot reach
 * the next boundary, writes them to checkpoint-dir accordingly. */
typedef enum reknit_changes {
    /* A job that resumes runs the step again, with all ranks borrowing from checkpoint-dir. If the
     * PREVIOUS regions do not fit in memory, only an older copy is saved. */
    REKNIT_CHANGES_REPEATABLE = 0,
    /* They are saved as the boundary's, which any number of workers can resume from. */
    REKNIT_CHANGES_NONE = 1,
    /* A rank that borrows would call reknit_roll_back, so only an older copy is saved. */
    REKNIT_CHANGES_UNREPEATABLE = 2,
    /* As REPEATABLE, and the step has made its last update. Only with this or NONE are they also
     * saved while this rank waits for a message, or in a group's call. */
    REKNIT_CHANGES_COMPLETE = 3,
} reknit_changes;

/* Each boundary sets it back to REKNIT_CHANGES_REPEATABLE. */
REKNIT_API void reknit_set_changes(reknit_changes changes, reknit_world *world);

/* For a caller that cannot see every change. Until the next reknit_set_changes or boundary, what it
 * has said holds only while the 64-bit words of these regions add up to the one in `sum`, modulo
 * 2^64. Each region's last word is filled up with zeros. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_add_sum(const reknit_region *regions, size_t count,
                                                        const reknit_region *sum,
                                                        reknit_world *world);

/* Whether the PREVIOUS regions are kept as they were at the boundary, or were filled so. */
REKNIT_API bool reknit_has_previous(reknit_world *world);

/* True from the load of a boundary until this rank starts the call that the others wait in. They
 * have made every change that it comes to meanwhile. Before that call, the library borrows whatever
 * differs, so a change that is made a second time does not last. */
REKNIT_API bool reknit_borrowing(reknit_world *world);

/* Whether a call may now have REKNIT_RESIDENT_RESULT: regions are lent, the last checkpoint was a
 * boundary, no such call since then has used these bytes, and every worker is known to have NCCL.
 * That is known if it was loaded before reknit_init, or if the transport setting is nccl. */
REKNIT_API bool reknit_can_be_resident(const void *recv, size_t size, reknit_world *world);

/* Only while reknit_borrowing. Fills these regions with what the others lend by their names now. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_borrow(const reknit_region *regions, size_t count,
                                                       reknit_world *world);

/* At each checkpoint, the ranks compare a hash of the shared part. Where equal states can differ in
 * their bytes, give a hash of your own for the next one. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_compare_by(uint64_t digest, reknit_world *world);

/* Stores a hash of each region's bytes, for ranks to compare. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_digest(const reknit_region *regions, size_t count,
                                                       uint64_t *digests, reknit_world *world);

/* For a rank that finds that it cannot repeat its step. It returns REKNIT_RESTART once the job has
 * rolled back. If that is impossible, or has not helped before, the job fails for this reason. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_roll_back(const char *reason, reknit_world *world);

/* Has the sidecar log why this job makes full checkpoints, and has no live state. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_explain_checkpoints(const char *reason,
                                                                    reknit_world *world);

/* The bytes of its memory setting that the sidecar has for calls and checkpoints. */
REKNIT_API size_t reknit_memory(reknit_world *world);

/* ---- Shared memory ---- */

/* Uninitialized memory, aligned to 64 bytes, that the sidecar reads in place: an input that lies in
 * it saves the copy in. It counts against the sidecar's memory. A size of 0 gives NULL. */
REKNIT_API REKNIT_MUST_USE reknit_status reknit_alloc(void **memory, size_t size,
                                                      reknit_world *world);

/* The memory is used again once the calls in flight are complete. Accepts NULL. */
REKNIT_API void reknit_free(void *memory, reknit_world *world);

/* ---- Questions ---- */

/* All are -1 unless reknit_init succeeded. The local ones count the processes of this worker, whose
 * ranks are consecutive. */
REKNIT_API int reknit_rank(reknit_world *world);
REKNIT_API int reknit_size(reknit_world *world);
REKNIT_API int reknit_local_rank(reknit_world *world);
REKNIT_API int reknit_local_size(reknit_world *world);

/* After reknit_load_checkpoint: the size of the earlier job that left the checkpoint in
 * checkpoint-dir, or 0 if this job made it or there is none. */
REKNIT_API int reknit_inherited_size(reknit_world *world);
/* Whether that job ran to its end. */
REKNIT_API bool reknit_inherited_finished(reknit_world *world);

/* These two return a number of ranks, and list them in rising order in `ranks`, which is NULL or
 * has room for reknit_size. They return -1 unless reknit_init succeeded. As with
 * reknit_checkpoint_due, only a blocking call or reknit_wait changes the answers.
 *
 * The active ranks are those that went on from the last checkpoint, made or loaded. Before
 * reknit_load_checkpoint they are the contributors. */
REKNIT_API int reknit_active(int *ranks, reknit_world *world);

/* The ranks that took part in the call with this ticket; -1 if it is not complete. Ticket 0 means
 * the latest call that was waited for, or all ranks if there is none. For a checkpoint or a load
 * they are the active ranks. Between checkpoints they can only become fewer. */
REKNIT_API int reknit_contributors(int *ranks, reknit_ticket ticket, reknit_world *world);

/* True on the lowest active rank. */
REKNIT_API bool reknit_is_chief(reknit_world *world);

/* Whether the job may run with fewer workers than its size, and whether it logs every call. */
REKNIT_API bool reknit_is_elastic(reknit_world *world);
REKNIT_API bool reknit_is_traced(reknit_world *world);

/* True while calls are answered from the journal: a reason to skip logging them again. It differs
 * between ranks, so it must not decide which calls are made. */
REKNIT_API bool reknit_replaying(reknit_world *world);

/* Why the latest function that failed did so. The next failure, in any thread, replaces it. */
REKNIT_API const char *reknit_error(reknit_world *world);

/* What a trainer should exit with: 0 for OK and FINISHED; REKNIT_EXIT_RESTART for RESTART and
 * UNAVAILABLE; REKNIT_EXIT_FAILED for FAILED, MISMATCH and NO_MEMORY; otherwise 1. */
REKNIT_API int reknit_exit_code(reknit_status status);

/* The library's REKNIT_VERSION. */
REKNIT_API const char *reknit_version(void);

#ifdef __cplusplus
}
#endif

#endif
