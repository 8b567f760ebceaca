#include "base/thread.h"

#include <errno.h>
#include <pthread.h>

reknit_status rk_thread_start(const char *name, void *(*run)(void *), void *argument,
                              rk_error *error) {
    pthread_t thread;
    errno = pthread_create(&thread, NULL, run, argument);
    if (errno != 0) {
        return RK_FAIL_ERRNO(error, "cannot start the %s thread", name);
    }
    pthread_setname_np(thread, name);
    pthread_detach(thread);
    return REKNIT_OK;
}
