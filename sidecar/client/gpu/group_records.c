#include "client/gpu/group_records.h"

#include <stdlib.h>

#include "base/memory.h"

enum {
    RESERVE_BYTES = 512 << 20
};

static rk_group_record *find(const rk_gpu *gpu, const reknit_group *group) {
    rk_group_record *record = gpu->records;
    while (record && record->group != group) {
        record = record->next;
    }
    return record;
}

static rk_group_record *add(rk_gpu *gpu, const reknit_group *group) {
    rk_group_record *record = rk_allocate(1, sizeof *record);
    *record = (rk_group_record){.group = group, .next = gpu->records};
    return gpu->records = record;
}

static reknit_status free_reserve(const rk_gpu *gpu, rk_group_record *record, rk_error *error) {
    CUdeviceptr reserve = record->reserve;
    record->reserve = 0;
    return reserve ? RK_CUDA(&gpu->device.cuda, error, cuMemFree_v2, reserve) : REKNIT_OK;
}

reknit_status rk_group_reserve_memory(rk_gpu *gpu, const reknit_group *group, rk_error *error) {
    if (find(gpu, group)) {
        return REKNIT_OK;
    }
    CUdeviceptr reserve = 0;
    reknit_status status =
        RK_CUDA(&gpu->device.cuda, error, cuMemAlloc_v2, &reserve, RESERVE_BYTES);
    add(gpu, group)->reserve = status == REKNIT_OK ? reserve : 0;
    /* The size is an estimate, so the communicator may fit all the same. */
    return status == REKNIT_NO_MEMORY ? REKNIT_OK : status;
}

reknit_status rk_group_record_open(rk_gpu *gpu, const reknit_group *group, rk_group_record **record,
                                   rk_error *error) {
    rk_group_record *found = find(gpu, group);
    *record = found ? found : add(gpu, group);
    return free_reserve(gpu, *record, error);
}

reknit_status rk_group_records_free(rk_gpu *gpu, rk_error *error) {
    while (gpu->records) {
        rk_group_record record = *gpu->records;
        free(gpu->records);
        gpu->records = record.next;
        RK_TRY(free_reserve(gpu, &record, error));
    }
    return REKNIT_OK;
}
