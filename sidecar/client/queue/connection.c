#include "client/queue/connection.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"

enum {
    RESTART_PATIENCE_MS = 30000,
    RETRY_MS = 50,
    INTERRUPT_MS = 250
};

/* The lock is held across a fork, so that a child knows of every socket that it inherits. */
static struct {
    pthread_once_t once;
    pthread_mutex_t lock;
    int fd;
    int state_fd;
    unsigned forks;
    bool ancestor_connected;
} process = {
    .once = PTHREAD_ONCE_INIT, .lock = PTHREAD_MUTEX_INITIALIZER, .fd = -1, .state_fd = -1};

static void lock_process(void) {
    pthread_mutex_lock(&process.lock);
}

static void unlock_process(void) {
    pthread_mutex_unlock(&process.lock);
}

static void become_child(void) {
    process.forks++;
    if (process.fd >= 0) {
        close(process.fd);
        process.fd = -1;
        process.ancestor_connected = true;
    }
    if (process.state_fd >= 0) {
        close(process.state_fd);
        process.state_fd = -1;
    }
    unlock_process();
}

static void watch_forks(void) {
    RK_ASSERT(pthread_atfork(lock_process, unlock_process, become_child) == 0);
}

void rk_connection_init(rk_connection *connection) {
    pthread_once(&process.once, watch_forks);
    *connection = (rk_connection){
        .fd = -1, .process = process.forks, .give_up_ms = rk_now_ms() + RESTART_PATIENCE_MS};
}

bool rk_connection_is_inherited(const rk_connection *connection) {
    return connection->process != process.forks;
}

void rk_connection_set_state_socket(int fd) {
    lock_process();
    process.state_fd = fd;
    unlock_process();
}

int64_t rk_wait_deadline(bool interruptible) {
    return interruptible ? rk_now_ms() + INTERRUPT_MS : RK_NO_DEADLINE;
}

reknit_status rk_wait_poll(struct pollfd *fds, size_t count, int64_t deadline, rk_error *error) {
    int ready = 0;
    if (deadline == RK_NO_DEADLINE) {
        ready = (int)TEMP_FAILURE_RETRY(poll(fds, count, -1));
    } else {
        int64_t left = deadline - rk_now_ms();
        ready = left > 0 ? poll(fds, count, (int)left) : 0;
    }
    if (ready < 0 && errno != EINTR) {
        return RK_FAIL_ERRNO(error, "cannot wait for the sidecar");
    }
    if (ready <= 0) {
        return REKNIT_INTERRUPTED;
    }
    return REKNIT_OK;
}

static reknit_status connect_once(rk_connection *connection, const char *directory,
                                  rk_error *error) {
    reknit_status status = REKNIT_INVALID;
    lock_process();
    if (process.ancestor_connected) {
        rk_error_set(error, "a forked child cannot join the job that its parent is in");
    } else if (process.fd >= 0) {
        rk_error_set(error, "this process is in a world already: call init only once");
    } else {
        status = rk_channel_connect(directory, &connection->fd, error);
        process.fd = connection->fd;
    }
    unlock_process();
    return status;
}

reknit_status rk_connection_open(rk_connection *connection, int64_t deadline, rk_error *error) {
    const char *named = getenv(RK_DIRECTORY_VARIABLE);
    bool expected = named && named[0];
    const char *directory = expected ? named : RK_DEFAULT_DIRECTORY;
    for (;;) {
        reknit_status status = connect_once(connection, directory, error);
        if (status != REKNIT_UNAVAILABLE) {
            return status;
        }
        if (!expected || access(directory, F_OK) != 0) {
            return RK_FAIL(
                error, REKNIT_INVALID,
                "there is no Reknit sidecar in %s: start this program with `reknit run -n WORKERS "
                "-- COMMAND`, or give its pod template the annotation reknit.dev/enabled: \"true\"",
                directory);
        }
        if (rk_now_ms() >= connection->give_up_ms) {
            rk_error_prefix(error, "waited %d s for the sidecar to start",
                            RESTART_PATIENCE_MS / 1000);
            return status;
        }
        if (rk_now_ms() >= deadline) {
            return REKNIT_INTERRUPTED;
        }
        rk_sleep_ms(RETRY_MS);
    }
}

reknit_status rk_connection_receive(rk_connection *connection, int64_t deadline, rk_packet *packet,
                                    rk_error *error) {
    struct pollfd readable = {.fd = connection->fd, .events = POLLIN};
    RK_TRY(rk_wait_poll(&readable, 1, deadline, error));
    return rk_channel_receive(connection->fd, packet, error);
}

bool rk_connection_has_closed(const rk_connection *connection) {
    struct pollfd closed = {.fd = connection->fd, .events = POLLRDHUP};
    return poll(&closed, 1, 0) > 0;
}

void rk_connection_shut(rk_connection *connection) {
    lock_process();
    if (connection->fd >= 0 && connection->fd == process.fd) {
        shutdown(connection->fd, SHUT_RDWR);
        process.fd = -1;
    }
    unlock_process();
}

void rk_connection_close(rk_connection *connection) {
    if (connection->fd >= 0 && !rk_connection_is_inherited(connection)) {
        rk_connection_shut(connection);
        close(connection->fd);
    }
    connection->fd = -1;
}
