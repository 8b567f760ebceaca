#include "exec/hidden_exit.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include "cli/process.h"

/* The kernel's pidfd_info, which older headers lack. */
typedef struct {
    uint64_t mask;
    uint32_t identifiers[13];
    int32_t wait_status;
} process_info;

#define GET_INFO _IOWR(0xFF, 11, process_info)
#define INFO_EXIT 8U

int rk_hidden_exit_code(int pidfd) {
    process_info info = {.mask = INFO_EXIT};
    bool is_known = ioctl(pidfd, GET_INFO, &info) == 0 && info.mask & INFO_EXIT;
    close(pidfd);
    int code = is_known ? rk_process_code(info.wait_status) : 0;
    /* A parent that has no more use for it ends it so, as multiprocessing's pools do. */
    return code == RK_EXIT_SIGNAL_BASE + SIGTERM ? 0 : code;
}
