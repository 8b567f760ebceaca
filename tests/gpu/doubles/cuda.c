/* A double of libcuda.so.1, which keeps the real one's rules:
 * - Work is asynchronous: each stream is a thread.
 * - The host cannot touch device memory, which begins as rubbish.
 * - An asynchronous copy needs host memory that lies in one registration.
 * - Nearly every call needs a current context, and a lock that is the whole driver's.
 * - Freeing or unpinning waits for every stream, and holds that lock meanwhile.
 * - While a stream is being captured, only a thread in the relaxed mode may query or wait for a
 *   stream, or query an event. Another's call spoils the capture.
 *
 * DOUBLE_DEVICE_BYTES is the memory of each of its two devices. DOUBLE_CUDA_FAILS=NAME:N makes the
 * Nth call of that function fail, and each one after it. With DOUBLE_COPY_US, a large copy to the
 * host takes that long on a stream with a priority, as Reknit's are. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#pragma GCC visibility push(default)
#include "double.h"
#pragma GCC visibility pop

enum {
    DEVICES = 2,
    DEEPEST = 8,
    RUBBISH = 0xdb,
    LARGE_COPY = 64 << 10,
    MOST_RUBBISH = 64 << 20 /* so that a large allocation that is never used costs nothing */
};

typedef struct task {
    void (*run)(void *);
    void *argument;
    struct task *next;
} task;

struct CUstream_st {
    task *first;
    task *last;
    uint64_t queued;
    uint64_t finished;
    bool has_priority;
    useconds_t copy_us;
    CUstream next;
};

/* A place in a stream. */
struct CUevent_st {
    CUstream stream;
    uint64_t after;
};

struct CUctx_st {
    size_t used;
};

typedef struct region {
    uintptr_t start;
    size_t size;
    uint8_t *bytes;    /* behind a device's addresses */
    CUcontext context; /* NULL for pinned host memory */
    struct region *next;
    bool is_librarys; /* the tests pin their own memory as portable */
} region;

double_tally double_counted;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct CUctx_st contexts[DEVICES];
static _Thread_local CUcontext stack[DEEPEST];
static _Thread_local int depth;
static CUstream streams;
static CUstream default_stream;
static region *regions;
static _Atomic CUstream captured;
static atomic_bool capture_spoilt;
static _Thread_local CUstreamCaptureMode capture_mode;

static bool is_made_to_fail(const char *name) {
    static atomic_long calls;
    const char *rule = getenv("DOUBLE_CUDA_FAILS");
    size_t length = strlen(name);
    return rule && strncmp(rule, name, length) == 0 && rule[length] == ':' &&
           ++calls >= strtol(rule + length + 1, NULL, 10);
}

static void await_driver(void) {
    pthread_mutex_lock(&driver_lock);
    pthread_mutex_unlock(&driver_lock);
}

#define ENTER()                                                                                    \
    await_driver();                                                                                \
    if (depth == 0 || is_made_to_fail(__func__)) {                                                 \
        return depth == 0 ? CUDA_ERROR_INVALID_CONTEXT : CUDA_ERROR_LAUNCH_FAILED;                 \
    }

static void *copy_of(const void *bytes, size_t size) {
    void *copy = malloc(size);
    if (!copy) {
        abort();
    }
    return memcpy(copy, bytes, size);
}

CUresult cuInit(unsigned Flags) {
    return Flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **pStr) {
    *pStr = error == CUDA_ERROR_LAUNCH_FAILED ? "unspecified launch failure" : "refused";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return ordinal >= 0 && ordinal < DEVICES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev) {
    *pctx = &contexts[dev];
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev) {
    return dev < DEVICES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuCtxPushCurrent(CUcontext ctx) {
    await_driver();
    if (!ctx || depth == DEEPEST) {
        return CUDA_ERROR_INVALID_CONTEXT;
    }
    stack[depth++] = ctx;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *pctx) {
    ENTER();
    *pctx = stack[--depth];
    return CUDA_SUCCESS;
}

bool double_has_context(void) {
    return depth > 0;
}

/* ---- Streams and events ---- */

static void *work(void *argument) {
    CUstream stream = argument;
    pthread_mutex_lock(&lock);
    for (;;) {
        while (!stream->first) {
            pthread_cond_wait(&changed, &lock);
        }
        task *next = stream->first;
        stream->first = next->next;
        pthread_mutex_unlock(&lock);
        next->run(next->argument);
        free(next);
        pthread_mutex_lock(&lock);
        stream->finished++;
        pthread_cond_broadcast(&changed);
    }
    return NULL;
}

static CUstream make_stream(void) {
    pthread_mutex_lock(&lock);
    CUstream stream = streams = copy_of(&(struct CUstream_st){.next = streams}, sizeof *stream);
    pthread_mutex_unlock(&lock);
    pthread_t thread;
    if (pthread_create(&thread, NULL, work, stream) != 0 || pthread_detach(thread) != 0) {
        abort();
    }
    return stream;
}

static void make_default_stream(void) {
    default_stream = make_stream();
}

static CUstream named(CUstream stream) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_default_stream);
    return (uintptr_t)stream <= 2 ? default_stream : stream;
}

CUresult cuStreamCreate(CUstream *phStream, unsigned Flags) {
    ENTER();
    *phStream = make_stream();
    return Flags == CU_STREAM_NON_BLOCKING ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuStreamCreateWithPriority(CUstream *phStream, unsigned flags, int priority) {
    (void)priority;
    const char *delay = getenv("DOUBLE_COPY_US");
    CUresult result = cuStreamCreate(phStream, flags);
    if (result == CUDA_SUCCESS) {
        (*phStream)->has_priority = true;
        (*phStream)->copy_us = delay ? (useconds_t)strtoul(delay, NULL, 10) : 0;
    }
    return result;
}

static bool spoils_capture(void) {
    bool spoils = captured && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    if (spoils) {
        capture_spoilt = true;
    }
    return spoils;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode) {
    ENTER();
    captured = hStream;
    capture_spoilt = false;
    return mode == CU_STREAM_CAPTURE_MODE_GLOBAL ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph *phGraph) {
    ENTER();
    *phGraph = NULL;
    bool whole = atomic_exchange(&captured, NULL) == hStream && !capture_spoilt;
    return whole ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus *captureStatus) {
    ENTER();
    bool active = hStream && hStream == captured;
    *captureStatus = active ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

/* Its thread stays, as events may still name it. */
CUresult cuStreamDestroy(CUstream hStream) {
    return hStream ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult double_launch(CUstream stream, void (*kernel)(void *), void *argument) {
    stream = named(stream);
    task *added = copy_of(&(task){kernel, argument, NULL}, sizeof *added);
    pthread_mutex_lock(&lock);
    *(stream->first ? &stream->last->next : &stream->first) = added;
    stream->last = added;
    stream->queued++;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream hStream, CUhostFn fn, void *userData) {
    ENTER();
    return double_launch(hStream, fn, userData);
}

static struct CUevent_st end_of(CUstream stream) {
    stream = named(stream);
    pthread_mutex_lock(&lock);
    struct CUevent_st place = {stream, stream->queued};
    pthread_mutex_unlock(&lock);
    return place;
}

static CUresult reach(struct CUevent_st place, bool wait) {
    pthread_mutex_lock(&lock);
    while (wait && place.stream && place.stream->finished < place.after) {
        pthread_cond_wait(&changed, &lock);
    }
    bool reached = !place.stream || place.stream->finished >= place.after;
    pthread_mutex_unlock(&lock);
    return reached ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

static CUresult query(struct CUevent_st place) {
    if (spoils_capture()) {
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    }
    return reach(place, false);
}

CUresult cuStreamQuery(CUstream hStream) {
    ENTER();
    return query(end_of(hStream));
}

CUresult cuStreamSynchronize(CUstream hStream) {
    ENTER();
    double_counted.waits += gettid() == getpid();
    return spoils_capture() ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : reach(end_of(hStream), true);
}

CUresult cuEventCreate(CUevent *phEvent, unsigned Flags) {
    ENTER();
    (void)Flags;
    *phEvent = copy_of(&(struct CUevent_st){0}, sizeof **phEvent);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent) {
    free(hEvent);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
    ENTER();
    *hEvent = end_of(hStream);
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent hEvent) {
    ENTER();
    return query(*hEvent);
}

static void await_event(void *event) {
    reach(*(CUevent)event, true);
    free(event);
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned Flags) {
    ENTER();
    (void)Flags;
    return double_launch(hStream, await_event, copy_of(hEvent, sizeof *hEvent));
}

/* ---- Memory ---- */

static void add_region(region added) {
    pthread_mutex_lock(&lock);
    added.next = regions;
    regions = copy_of(&added, sizeof added);
    pthread_mutex_unlock(&lock);
}

/* The one that holds all of these bytes. Its size is 0 if there is none. */
static region find_region(uintptr_t start, size_t size, bool remove) {
    region found = {0};
    pthread_mutex_lock(&lock);
    region **link = &regions;
    while (*link && (start < (*link)->start || start + size > (*link)->start + (*link)->size)) {
        link = &(*link)->next;
    }
    if (*link) {
        found = **link;
    }
    if (*link && remove) {
        free(*link);
        *link = found.next;
    }
    pthread_mutex_unlock(&lock);
    return found;
}

static bool overlaps_a_region(uintptr_t start, size_t size) {
    bool overlaps = false;
    pthread_mutex_lock(&lock);
    for (const region *each = regions; each; each = each->next) {
        overlaps |= start < each->start + each->size && each->start < start + size;
    }
    pthread_mutex_unlock(&lock);
    return overlaps;
}

void *double_resolve(CUdeviceptr address, size_t size) {
    region found = find_region(address, size, false);
    return found.context ? found.bytes + (address - found.start) : NULL;
}

CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize) {
    ENTER();
    CUcontext context = stack[depth - 1];
    const char *limit = getenv("DOUBLE_DEVICE_BYTES");
    if (limit && context->used + bytesize > strtoull(limit, NULL, 10)) {
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    void *addresses = mmap(NULL, bytesize, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    uint8_t *bytes = addresses == MAP_FAILED ? NULL : malloc(bytesize);
    if (!bytes) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    context->used += bytesize;
    double_counted.allocated += bytesize;
    *dptr = (uintptr_t)addresses;
    memset(bytes, RUBBISH, bytesize <= MOST_RUBBISH ? bytesize : 0);
    add_region((region){.start = *dptr, .size = bytesize, .bytes = bytes, .context = context});
    return CUDA_SUCCESS;
}

static void await_all_streams(void) {
    pthread_mutex_lock(&driver_lock);
    for (CUstream stream = streams; stream; stream = stream->next) {
        if (reach(end_of(stream), false) != CUDA_SUCCESS) {
            /* One write, so that the lines of several processes do not mix. */
            dprintf(STDOUT_FILENO, "{\"event\":\"double_free_waits\"}\n");
        }
        reach(end_of(stream), true);
    }
    pthread_mutex_unlock(&driver_lock);
}

CUresult cuMemFree(CUdeviceptr dptr) {
    ENTER();
    await_all_streams();
    region freed = find_region(dptr, 1, true);
    if (!freed.context || freed.start != dptr) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    freed.context->used -= freed.size;
    double_counted.allocated -= freed.size;
    free(freed.bytes);
    munmap((void *)freed.start, freed.size);
    return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *p, size_t bytesize, unsigned Flags) {
    ENTER();
    if (overlaps_a_region((uintptr_t)p, bytesize)) {
        return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    }
    bool is_librarys = !(Flags & CU_MEMHOSTREGISTER_PORTABLE);
    double_counted.pinned += is_librarys ? bytesize : 0;
    double_counted.pinnings += is_librarys;
    add_region((region){.start = (uintptr_t)p, .size = bytesize, .is_librarys = is_librarys});
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *p) {
    ENTER();
    if (find_region((uintptr_t)p, 1, false).is_librarys) {
        await_all_streams();
    }
    region freed = find_region((uintptr_t)p, 1, true);
    double_counted.pinned -= freed.is_librarys ? freed.size : 0;
    return freed.start == (uintptr_t)p ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
}

CUresult cuMemAllocHost(void **pp, size_t bytesize) {
    *pp = malloc(bytesize);
    return *pp ? cuMemHostRegister(*pp, bytesize, 0) : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFreeHost(void *p) {
    CUresult result = cuMemHostUnregister(p);
    free(p);
    return result;
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr ptr) {
    if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE && depth == 0) {
        return CUDA_ERROR_INVALID_CONTEXT; /* cuda.h ties this attribute to the current context */
    }
    region found = find_region(ptr, 1, false);
    if (!found.size) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    int type = found.context ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    int ordinal = found.context ? (int)(found.context - contexts) : 0;
    *(int *)data = attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? type : ordinal;
    return CUDA_SUCCESS;
}

typedef struct {
    void *to;
    const void *from;
    size_t size;
    useconds_t delay_us;
} transfer;

static void copy_bytes(void *argument) {
    transfer *copy = argument;
    if (copy->delay_us) {
        usleep(copy->delay_us);
    }
    memcpy(copy->to, copy->from, copy->size);
    free(copy);
}

static CUresult queue_copy(transfer copy, CUstream stream) {
    if (!copy.to || !copy.from) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    return double_launch(stream, copy_bytes, copy_of(&copy, sizeof copy));
}

static void *if_pinned(const void *host, size_t size) {
    region found = find_region((uintptr_t)host, size, false);
    return found.size && !found.context ? (void *)host : NULL;
}

CUresult cuMemcpyDtoHAsync(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount,
                           CUstream hStream) {
    ENTER();
    double_counted.copied += named(hStream)->has_priority ? ByteCount : 0;
    return queue_copy((transfer){if_pinned(dstHost, ByteCount),
                                 double_resolve(srcDevice, ByteCount), ByteCount,
                                 ByteCount >= LARGE_COPY ? named(hStream)->copy_us : 0},
                      hStream);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount,
                           CUstream hStream) {
    ENTER();
    double_counted.copied += named(hStream)->has_priority ? ByteCount : 0;
    return queue_copy((transfer){double_resolve(dstDevice, ByteCount),
                                 if_pinned(srcHost, ByteCount), ByteCount, 0},
                      hStream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount,
                           CUstream hStream) {
    ENTER();
    return queue_copy((transfer){double_resolve(dstDevice, ByteCount),
                                 double_resolve(srcDevice, ByteCount), ByteCount, 0},
                      hStream);
}
