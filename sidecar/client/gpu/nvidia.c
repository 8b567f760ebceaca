#include "client/gpu/nvidia.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SYMBOL_NAME(result, symbol, ...) #symbol,

/* `table` is a struct of function pointers, in the order of `names`. */
static reknit_status load(const char *soname, const char *const *names, size_t count, void *table,
                          rk_error *error) {
    void *library = dlopen(soname, RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        return RK_FAIL(error, REKNIT_INVALID, "%s", dlerror());
    }
    for (size_t i = 0; i < count; i++) {
        void *function = dlsym(library, names[i]);
        if (!function) {
            return RK_FAIL(error, REKNIT_INVALID, "%s is too old: it has no %s", soname, names[i]);
        }
        memcpy((char *)table + i * sizeof function, (void *)&function, sizeof function);
    }
    return REKNIT_OK;
}

reknit_status rk_cuda_load(rk_cuda *cuda, rk_error *error) {
    static const char *const names[] = {RK_CUDA_FUNCTIONS(SYMBOL_NAME)};
    return load("libcuda.so.1", names, RK_COUNT(names), cuda, error);
}

static const char *nccl_library(void) {
    const char *named = getenv("REKNIT_NCCL_LIBRARY");
    return named && named[0] ? named : "libnccl.so.2";
}

static reknit_status load_nccl(rk_nccl *nccl, int *version, rk_error *error) {
    static const char *const names[] = {RK_NCCL_FUNCTIONS(SYMBOL_NAME)};
    RK_TRY(load(nccl_library(), names, RK_COUNT(names), nccl, error));
    return nccl->ncclGetVersion(version) == ncclSuccess
               ? REKNIT_OK
               : RK_FAIL(error, REKNIT_INVALID, "%s does not tell its version", nccl_library());
}

static rk_short_text describe_version(int version) {
    rk_short_text text;
    snprintf(text.text, sizeof text.text, "%d.%d.%d", version / 10000, version / 100 % 100,
             version % 100);
    return text;
}

reknit_status rk_nccl_load(rk_nccl *nccl, rk_error *error) {
    int version = 0;
    RK_TRY(load_nccl(nccl, &version, error));
    if (version < RK_OLDEST_NCCL) {
        return RK_FAIL(error, REKNIT_INVALID, "NCCL %s is too old: use %s or later",
                       describe_version(version).text, describe_version(RK_OLDEST_NCCL).text);
    }
    return REKNIT_OK;
}

static int loaded_version(void) {
    rk_nccl nccl;
    rk_error unneeded;
    int version = 0;
    bool loaded = dlopen(nccl_library(), RTLD_NOW | RTLD_NOLOAD) &&
                  load_nccl(&nccl, &version, &unneeded) == REKNIT_OK;
    return loaded ? version : 0;
}

rk_short_text rk_nccl_loaded_version(void) {
    int version = loaded_version();
    return version ? describe_version(version) : (rk_short_text){""};
}

bool rk_nccl_is_loaded(void) {
    return loaded_version() >= RK_OLDEST_NCCL;
}

reknit_status rk_cuda_check(const rk_cuda *cuda, CUresult result, const char *call,
                            rk_error *error) {
    if (result == CUDA_SUCCESS) {
        return REKNIT_OK;
    }
    const char *text = NULL;
    if (cuda->cuGetErrorString(result, &text) != CUDA_SUCCESS) {
        text = "an unknown error";
    }
    return RK_FAIL(error, result == CUDA_ERROR_OUT_OF_MEMORY ? REKNIT_NO_MEMORY : REKNIT_SYSTEM,
                   "CUDA's %s failed: %s (%d)", call, text, (int)result);
}
