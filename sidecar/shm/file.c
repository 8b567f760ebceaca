#include "shm/file.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/text.h"

reknit_status rk_shared_file_create(const char *name, uint64_t size, int *fd, uint8_t **base,
                                    rk_error *error) {
    *fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (*fd < 0) {
        return RK_FAIL_ERRNO(error, "cannot create shared memory");
    }
    if (ftruncate(*fd, (off_t)size) == 0 &&
        fcntl(*fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0) {
        *base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, *fd, 0);
        if (*base != MAP_FAILED) {
            /* A core dump would back every page of it. */
            (void)madvise(*base, size, MADV_DONTDUMP);
            return REKNIT_OK;
        }
    }
    reknit_status status =
        RK_FAIL_ERRNO(error, "cannot map %s of shared memory", rk_text_bytes(size).text);
    close(*fd);
    return status;
}

bool rk_shared_file_back(int fd, uint8_t *base, rk_span pages) {
#ifdef MADV_POPULATE_WRITE
    /* From Linux 5.14 this maps the pages too, which saves a fault on each. */
    if (madvise(base + pages.offset, pages.length, MADV_POPULATE_WRITE) == 0) {
        return true;
    }
#else
    (void)base;
#endif
    int result;
    do {
        result = fallocate(fd, 0, (off_t)pages.offset, (off_t)pages.length);
    } while (result != 0 && errno == EINTR);
    return result == 0;
}
