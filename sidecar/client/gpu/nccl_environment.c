#include "client/gpu/nccl_environment.h"

#include <stdlib.h>
#include <sys/statvfs.h>

#include "client/gpu/nvidia.h"

enum {
    /* The queue of a communicator's proxy thread, which NCCL_SHM_DISABLE does not remove. */
    SHARED_BYTES_PER_COMMUNICATOR = 33 << 20
};

reknit_status rk_nccl_set_defaults(rk_error *error) {
    if (setenv("NCCL_NVLS_ENABLE", "0", 0) != 0 || setenv("NCCL_COLLNET_ENABLE", "0", 0) != 0) {
        return RK_FAIL_ERRNO(error, "cannot set NCCL's variables");
    }
    return REKNIT_OK;
}

reknit_status rk_nccl_check_variables(rk_error *error) {
    const char *blocking = getenv("NCCL_COMM_BLOCKING");
    if (blocking && strtol(blocking, NULL, 0) == 1) {
        return RK_FAIL(error, REKNIT_INVALID,
                       "with NCCL_COMM_BLOCKING=1 a lost rank would hang the others: unset it");
    }
    if (getenv("NCCL_COMM_ID")) {
        return RK_FAIL(error, REKNIT_INVALID,
                       "NCCL_COMM_ID gives all communicators one address, which may be that of a "
                       "lost pod: unset it");
    }
    return REKNIT_OK;
}

reknit_status rk_nccl_check_shared_memory(rk_error *error) {
    struct statvfs space;
    /* A tmpfs with no limit reports no blocks. */
    if (statvfs("/dev/shm", &space) != 0 || space.f_blocks == 0) {
        return REKNIT_OK;
    }
    uint64_t free_bytes = (uint64_t)space.f_bavail * space.f_frsize;
    if (free_bytes >= SHARED_BYTES_PER_COMMUNICATOR) {
        return REKNIT_OK;
    }
    return RK_FAIL(error, REKNIT_UNAVAILABLE,
                   "/dev/shm has %s free, and each process needs %s for each NCCL communicator: "
                   "mount a larger one, such as an emptyDir with medium: Memory",
                   rk_text_bytes(free_bytes).text,
                   rk_text_bytes(SHARED_BYTES_PER_COMMUNICATOR).text);
}

rk_nccl_fingerprint rk_nccl_take_fingerprint(void) {
    static const char *const names[] = {
        "NCCL_ALGO",          "NCCL_PROTO",         "NCCL_NVLS_ENABLE", "NCCL_COLLNET_ENABLE",
        "NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS", "NCCL_MIN_CTAS",    "NCCL_MAX_CTAS",
        "NCCL_BUFFSIZE",      "NCCL_NTHREADS",      "NCCL_TUNER_PLUGIN"};
    rk_nccl_fingerprint made = {.version = rk_nccl_loaded_version()};
    for (size_t i = 0; i < RK_COUNT(names); i++) {
        const char *value = getenv(names[i]);
        if (value && value[0]) {
            rk_text_append(made.settings, sizeof made.settings, "%s%s=%s",
                           made.settings[0] ? " " : "", names[i], value);
        }
    }
    rk_text_mend(made.settings);
    return made;
}
