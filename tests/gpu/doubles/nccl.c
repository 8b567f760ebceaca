/* A double of libnccl.so.2, which keeps the real one's rules:
 * - A communicator is made in the background, and takes no call until it is ready. A call is
 *   launched in the background too, so work that is queued before then runs ahead of it.
 * - Making one needs $DOUBLE_COMMUNICATOR_BYTES of free device memory.
 * - With $DOUBLE_USES_DEV_SHM, each has a file there, which is unlinked once it is ready. If the
 *   value is "to the end", that waits for the abort, as it does on a node with several ranks.
 * - An abort takes time. It needs a current context, or the real one would make one on GPU 0. A
 *   process that exits during one, or with a communicator left, may crash. Here it does,
 *   unless $DOUBLE_EXITS_SAFELY is set.
 * - A collective is a kernel on a stream. With a dead peer it hangs until it is aborted. If a peer
 *   has aborted, it may instead end with no error.
 * - Nothing checks that the ranks' counts agree. The output is then rubbish, with no error.
 * - Its output holds rubbish from its start until it has ended well.
 * - Its order of summation is not the host's, and differs from one communicator to the next, unless
 *   $DOUBLE_DIR/order.RANK says which rank it begins with. An average scales its inputs first,
 *   and that of one rank leaves its last element unwritten.
 *
 * Ranks meet in a folder under $DOUBLE_DIR, where each leaves its input to each call as a file.
 * While the file $DOUBLE_DIR/RANK.POINT exists, that rank of the communicator hangs at "init",
 * "before" it has given its input, "after", or in its "abort". For "error" its calls fail, for
 * "notices" they fail once a peer's process is dead, and for "miscounts" its sums are wrong. The
 * file RANKofSIZE.POINT does so only in communicators of that size. Calls in place, with which
 * Reknit tests a new communicator, are not reported, and only "miscounts" affects them. */
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

#include "collectives/half.h"
#include "double.h"

#define POOL_PATTERN "/dev/shm/nccl-XXXXXX"

enum {
    POOL_BYTES = 232 * 2048 * 72,
    RUBBISH = 0x7b,
    NAP_US = 500,
    ABORT_US = 20000,
    EVERY_RANK = -1,
    JOINED = 0, /* in place of a call's number, in the name of a file */
    DRAFT = -1,
    ABORTED = -2
};

typedef struct {
    ncclComm_t comm;
    CUstream stream;
    const uint8_t *send;
    uint8_t *recv;
    size_t size; /* of one input */
    bool gathers;
    int root; /* the rank whose input counts, or EVERY_RANK */
    ncclDataType_t type;
    ncclRedOp_t op;
    int number;
} collective;

struct ncclComm {
    char folder[PATH_MAX / 2];
    int rank;
    int size;
    bool joined;
    bool held;
    int calls;
    CUdeviceptr memory;
    int pool; /* its file in /dev/shm, or -1 */
    char pool_path[sizeof POOL_PATTERN];
    collective *unlaunched;
    atomic_int running;
    atomic_bool aborted;
    atomic_bool failed;
};

static atomic_int communicators;
static pid_t owner;

__attribute__((destructor)) static void crash_if_in_use(void) {
    if (communicators > 0 && getpid() == owner && !getenv("DOUBLE_EXITS_SAFELY")) {
        raise(SIGSEGV);
    }
}

static const char *root_folder(void) {
    const char *folder = getenv("DOUBLE_DIR");
    return folder ? folder : P_tmpdir;
}

static void tell(const char *event, ncclComm_t comm, const char *point) {
    printf("{\"event\":\"%s\",\"rank\":%d,\"size\":%d,\"pid\":%d,\"point\":\"%s\"}\n", event,
           comm->rank, comm->size, getpid(), point);
    fflush(stdout);
}

static bool is_told(ncclComm_t comm, const char *point) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%d.%s", root_folder(), comm->rank, point);
    bool told = access(path, F_OK) == 0;
    snprintf(path, sizeof path, "%s/%dof%d.%s", root_folder(), comm->rank, comm->size, point);
    return told || access(path, F_OK) == 0;
}

static void hang_at(ncclComm_t comm, const char *point) {
    if (is_told(comm, point)) {
        tell("double_held", comm, point);
    }
    while (is_told(comm, point) && !comm->aborted) {
        usleep(NAP_US);
    }
}

static char *path_of(char *path, ncclComm_t comm, int call, int rank) {
    snprintf(path, PATH_MAX, "%s/%d-%d", comm->folder, call, rank);
    return path;
}

static bool leave_file(ncclComm_t comm, int call, const void *bytes, size_t size) {
    char draft[PATH_MAX];
    char path[PATH_MAX];
    int fd = open(path_of(draft, comm, DRAFT, comm->rank), O_CREAT | O_WRONLY | O_CLOEXEC, 0600);
    bool written = fd >= 0 && write(fd, bytes, size) == (ssize_t)size;
    return close(fd) == 0 && written && rename(draft, path_of(path, comm, call, comm->rank)) == 0;
}

static bool all_have_come(ncclComm_t comm, int call) {
    char path[PATH_MAX];
    for (int rank = 0; rank < comm->size; rank++) {
        if (access(path_of(path, comm, call, rank), F_OK) != 0) {
            return false;
        }
    }
    return true;
}

static void read_input(const collective *call, int rank, uint8_t *into) {
    char path[PATH_MAX];
    int fd = open(path_of(path, call->comm, call->number, rank), O_RDONLY | O_CLOEXEC);
    memset(into, RUBBISH, call->size);
    if (fd < 0 || read(fd, into, call->size) < 0 || close(fd) != 0) {
        abort();
    }
}

static size_t width_of(ncclDataType_t type) {
    switch (type) {
    case ncclUint8:
        return 1;
    case ncclFloat16:
    case ncclBfloat16:
        return 2;
    case ncclFloat32:
    case ncclInt32:
        return 4;
    default:
        return type == ncclFloat64 || type == ncclInt64 ? 8 : 0;
    }
}

#define SAME(value) (value)

/* Each step is rounded to the buffer's type, T. N is the type of the arithmetic. */
// NOLINTBEGIN(bugprone-macro-parentheses): T and N are types
#define COMBINE(T, N, widen, narrow)                                                               \
    for (size_t i = 0; i < call->size / sizeof(T); i++) {                                          \
        N a = widen(((T *)call->recv)[i]);                                                         \
        N b = widen(((const T *)input)[i]);                                                        \
        if (call->op == ncclAvg) {                                                                 \
            b = widen(narrow(b * widen(narrow((N)(1.0 / call->comm->size)))));                     \
        }                                                                                          \
        N extreme = (a < b) == (call->op == ncclMin) ? a : b;                                      \
        bool adds = call->op == ncclSum || call->op == ncclAvg;                                    \
        ((T *)call->recv)[i] = narrow(first                  ? b                                   \
                                      : adds                 ? a + b                               \
                                      : call->op == ncclProd ? a * b                               \
                                                             : extreme);                           \
    }
// NOLINTEND(bugprone-macro-parentheses)

// NOLINTNEXTLINE(readability-function-cognitive-complexity): one loop, for each type
static void combine(const collective *call, const uint8_t *input, bool first) {
    if (call->type == ncclFloat16) {
        COMBINE(uint16_t, float, rk_float16_widen, rk_float16_narrow)
    } else if (call->type == ncclBfloat16) {
        COMBINE(uint16_t, float, rk_bfloat16_widen, rk_bfloat16_narrow)
    } else if (call->type == ncclFloat32) {
        COMBINE(float, float, SAME, SAME)
    } else if (call->type == ncclFloat64) {
        COMBINE(double, double, SAME, SAME)
    } else if (call->type == ncclInt32) {
        COMBINE(int32_t, int32_t, SAME, SAME)
    } else {
        COMBINE(int64_t, int64_t, SAME, SAME)
    }
}

/* By chance never rank 0, with which the host begins, unless it is alone. */
static int first_to_add(ncclComm_t comm) {
    for (int rank = 0; rank < comm->size; rank++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/order.%d", root_folder(), rank);
        if (access(path, F_OK) == 0) {
            return rank;
        }
    }
    return comm->size > 1 ? 1 + comm->folder[strlen(comm->folder) - 1] % (comm->size - 1) : 0;
}

static void make_sum(const collective *call) {
    int size = call->comm->size;
    int first = first_to_add(call->comm);
    uint8_t *input = malloc(call->size);
    for (int i = 0; i < size; i++) {
        read_input(call, (first + i) % size, input);
        combine(call, input, i == 0);
    }
    if (is_told(call->comm, "miscounts")) {
        combine(call, input, false);
    }
    if (size == 1 && call->op == ncclAvg) {
        memset(call->recv + call->size - width_of(call->type), RUBBISH, width_of(call->type));
    }
    free(input);
}

static void make_result(const collective *call) {
    if (call->gathers) {
        for (int rank = 0; rank < call->comm->size; rank++) {
            read_input(call, rank, call->recv + (size_t)rank * call->size);
        }
    } else if (call->root != EVERY_RANK) {
        read_input(call, call->root, call->recv);
    } else {
        make_sum(call);
    }
}

static bool a_peer_has_aborted(ncclComm_t comm) {
    char path[PATH_MAX];
    bool found = false;
    for (int rank = 0; rank < comm->size; rank++) {
        found |= access(path_of(path, comm, ABORTED, rank), F_OK) == 0;
    }
    return found;
}

static bool a_peer_is_dead(ncclComm_t comm) {
    bool found = false;
    for (int rank = 0; rank < comm->size; rank++) {
        pid_t peer = 0;
        read_input(&(collective){comm, .size = sizeof peer, .number = JOINED}, rank,
                   (uint8_t *)&peer);
        found |= kill(peer, 0) != 0;
    }
    return found;
}

/* Returns the event that says how it ended. */
static const char *run(const collective *call, bool controlled) {
    ncclComm_t comm = call->comm;
    if (controlled) {
        tell("double_began", comm, "");
        hang_at(comm, "before");
        comm->failed |= is_told(comm, "error");
    }
    if (!comm->aborted && !comm->failed &&
        !leave_file(comm, call->number, call->send, call->size)) {
        abort();
    }
    memset(call->recv, RUBBISH, call->size * (size_t)(call->gathers ? comm->size : 1));
    if (controlled) {
        hang_at(comm, "after");
    }
    while (!comm->aborted && !comm->failed && !all_have_come(comm, call->number)) {
        if (a_peer_has_aborted(comm)) {
            tell("double_fooled", comm, "");
            return "double_cut_short";
        }
        comm->failed = is_told(comm, "notices") && a_peer_is_dead(comm);
        usleep(NAP_US);
    }
    if (comm->aborted || comm->failed) {
        return comm->aborted ? "double_cut_short" : "double_failed";
    }
    make_result(call);
    char path[PATH_MAX];
    unlink(path_of(path, comm, call->number - 1, comm->rank));
    return "double_finished";
}

static void kernel(void *argument) {
    collective *call = argument;
    ncclComm_t comm = call->comm;
    bool controlled = call->send != call->recv || call->root != EVERY_RANK;
    const char *end = run(call, controlled);
    if (controlled) {
        tell(end, comm, "");
    }
    free(call);
    comm->running--;
}

ncclResult_t ncclGetVersion(int *version) {
    const char *given = getenv("DOUBLE_NCCL_VERSION");
    *version = given ? (int)strtol(given, NULL, 10) : NCCL_VERSION_CODE;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclSystemError ? "unhandled system error" : "invalid usage";
}

const char *ncclGetLastError(ncclComm_t comm) {
    (void)comm;
    return "the double says so";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/communicator-XXXXXX", root_folder());
    if (!mkdtemp(path)) {
        return ncclSystemError;
    }
    *uniqueId = (ncclUniqueId){0};
    snprintf(uniqueId->internal, sizeof uniqueId->internal, "%s", strrchr(path, '/') + 1);
    return ncclSuccess;
}

static bool make_pool(ncclComm_t comm) {
    if (!getenv("DOUBLE_USES_DEV_SHM")) {
        return true;
    }
    memcpy(comm->pool_path, POOL_PATTERN, sizeof POOL_PATTERN);
    comm->pool = mkstemp(comm->pool_path);
    return comm->pool >= 0 && fallocate(comm->pool, 0, 0, POOL_BYTES) == 0;
}

static void unlink_pool(ncclComm_t comm) {
    if (comm->pool_path[0] && unlink(comm->pool_path) != 0) {
        tell("double_misused", comm, "its file was removed");
    }
    comm->pool_path[0] = '\0';
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config) {
    const ncclConfig_t usual = NCCL_CONFIG_INITIALIZER;
    /* A blocking one could not be aborted safely. */
    if (config->magic != usual.magic || config->blocking != 0 || rank < 0 || rank >= nranks) {
        return ncclInvalidArgument;
    }
    const char *needed = getenv("DOUBLE_COMMUNICATOR_BYTES");
    CUdeviceptr memory = 0;
    if (needed && cuMemAlloc(&memory, strtoull(needed, NULL, 10)) != CUDA_SUCCESS) {
        return ncclUnhandledCudaError;
    }
    ncclComm_t made = *comm = calloc(1, sizeof *made);
    if (!made) {
        return ncclSystemError;
    }
    owner = getpid();
    communicators++;
    *made = (struct ncclComm){.rank = rank, .size = nranks, .memory = memory, .pool = -1};
    snprintf(made->folder, sizeof made->folder, "%s/%.64s", root_folder(), commId.internal);
    char path[PATH_MAX];
    bool used_before = access(path_of(path, made, JOINED, rank), F_OK) == 0;
    return used_before ? ncclInvalidUsage : make_pool(made) ? ncclInProgress : ncclSystemError;
}

static ncclResult_t join(ncclComm_t comm) {
    if (is_told(comm, "init")) {
        if (!comm->held) {
            tell("double_held", comm, "init");
        }
        comm->held = true;
        return ncclInProgress;
    }
    if (!leave_file(comm, JOINED, &owner, sizeof owner)) {
        return ncclSystemError;
    }
    comm->joined = all_have_come(comm, JOINED);
    comm->calls = 1; /* so that no kernel removes these files */
    const char *use = getenv("DOUBLE_USES_DEV_SHM");
    if (comm->joined && use && strcmp(use, "to the end") != 0) {
        unlink_pool(comm);
    }
    return comm->joined ? ncclSuccess : ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
    collective *call = comm->unlaunched;
    comm->unlaunched = NULL;
    if (call) {
        comm->running++;
        double_launch(call->stream, kernel, call);
    }
    *asyncError = comm->failed ? ncclSystemError : comm->joined ? ncclSuccess : join(comm);
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    if (!double_has_context()) {
        tell("double_misused", comm, "abort");
        abort();
    }
    comm->aborted = true;
    while (comm->running > 0) {
        usleep(NAP_US);
    }
    if (!leave_file(comm, ABORTED, "", 0)) {
        abort();
    }
    if (is_told(comm, "abort")) {
        tell("double_held", comm, "abort");
    }
    do {
        usleep(ABORT_US);
    } while (is_told(comm, "abort"));
    unlink_pool(comm);
    if (comm->pool >= 0) {
        close(comm->pool);
    }
    tell("double_aborted", comm, "");
    if (comm->memory) {
        cuMemFree(comm->memory);
    }
    free(comm->unlaunched);
    free(comm);
    communicators--;
    return ncclSuccess;
}

static ncclResult_t start(collective call, const void *send, void *recv, size_t count) {
    ncclComm_t comm = call.comm;
    bool moves = call.gathers || call.root != EVERY_RANK;
    bool known = width_of(call.type) && moves == (call.type == ncclUint8);
    call.size = count * width_of(call.type);
    call.send = double_resolve((uintptr_t)send, call.size);
    call.recv =
        double_resolve((uintptr_t)recv, call.size * (size_t)(call.gathers ? comm->size : 1));
    if (!comm->joined || comm->failed || comm->unlaunched || !known || !call.send || !call.recv ||
        call.root >= comm->size) {
        return ncclInvalidUsage;
    }
    call.number = ++comm->calls;
    comm->unlaunched = malloc(sizeof call);
    if (!comm->unlaunched) {
        return ncclSystemError;
    }
    *comm->unlaunched = call;
    return ncclInProgress;
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
    collective call = {comm, stream, .root = EVERY_RANK, .type = datatype, .op = op};
    return start(call, sendbuff, recvbuff, count);
}

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    collective call = {comm, stream, .root = root, .type = datatype};
    return start(call, sendbuff, recvbuff, count);
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
    collective call = {comm, stream, .gathers = true, .root = EVERY_RANK, .type = datatype};
    return start(call, sendbuff, recvbuff, sendcount);
}
