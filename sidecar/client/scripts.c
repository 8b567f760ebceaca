#include "client/scripts.h"

#include <dirent.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/text.h"
#include "client/completion.h"
#include "client/world.h"

static reknit_status exchange(rk_packet *packet, rk_error *error) {
    const char *directory = getenv(RK_DIRECTORY_VARIABLE);
    int channel = -1;
    RK_TRY(rk_channel_connect(directory && directory[0] ? directory : RK_DEFAULT_DIRECTORY,
                              &channel, error));
    reknit_status status = rk_channel_send(channel, packet, error);
    if (status == REKNIT_OK) {
        status = rk_channel_receive(channel, packet, error);
    }
    close(channel);
    return status;
}

reknit_status reknit_report(int kind, const char *text, char *answer, size_t size) {
    const char *local = getenv("LOCAL_RANK");
    rk_packet packet = {.kind = kind == RK_REPORT_FAILURE ? RK_PACKET_EXITED : RK_PACKET_REPORT,
                        .rank = local ? (uint32_t)strtoul(local, NULL, 10) : 0,
                        .value = (uint64_t)kind};
    rk_text_copy(packet.text, sizeof packet.text, text);
    rk_error error;
    reknit_status status = exchange(&packet, &error);
    rk_text_copy(answer, size, status == REKNIT_OK ? packet.text : error.text);
    return status == REKNIT_OK ? (reknit_status)packet.status : status;
}

static pid_t finalizer; /* a child inherits the handler */

static void report_exit_code(int code, void *argument) {
    (void)argument;
    if ((uint8_t)code != 0 && getpid() == finalizer) {
        char text[RK_ERROR_SIZE] = "";
        rk_text_append(text, sizeof text, "%d", (uint8_t)code);
        reknit_report(RK_REPORT_EXIT_CODE, text, text, sizeof text);
    }
}

static void report_crash(int number) {
    report_exit_code(128 + number, NULL);
    raise(number);
}

void rk_report_exit_code_later(void) {
    if (finalizer != 0 || on_exit(report_exit_code, NULL) != 0) {
        return;
    }
    finalizer = getpid();
    /* Before Linux 6.15, nobody but the shell could see these. */
    static const int crashes[] = {SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV};
    const struct sigaction report = {.sa_handler = report_crash, .sa_flags = (int)SA_RESETHAND};
    for (size_t i = 0; i < RK_COUNT(crashes); i++) {
        struct sigaction own;
        if (sigaction(crashes[i], NULL, &own) == 0 && own.sa_handler == SIG_DFL) {
            sigaction(crashes[i], &report, NULL);
        }
    }
}

bool reknit_has_checkpoint_dir(reknit_world *world) {
    return world && world->has_checkpoint_dir;
}

reknit_status reknit_pass_over_checkpoint(const char *reason, reknit_world *world) {
    RK_TRY(rk_world_enter(world));
    rk_packet packet = {.kind = RK_PACKET_ROLL_BACK, .value = RK_ROLLBACK_FURTHER};
    rk_text_copy(packet.text, RK_ERROR_SIZE / 2, reason);
    return rk_world_leave(world, rk_world_request(world, &packet));
}

static reknit_state last_state; /* its struct_size is 0 if there is none */
static bool last_is_boundary;

static reknit_status finalize(reknit_world *world) {
    reknit_options as_last = {.struct_size = sizeof as_last, .flags = REKNIT_FINAL_STATE};
    reknit_status status = REKNIT_OK;
    do {
        status = last_state.struct_size == 0 ? REKNIT_OK
                 : last_is_boundary          ? reknit_boundary(&last_state, world, &as_last)
                                             : reknit_checkpoint(&last_state, world, &as_last);
    } while (status == REKNIT_INTERRUPTED);
    RK_TRY(status);
    while ((status = reknit_finalize(world, NULL)) == REKNIT_INTERRUPTED) {
    }
    return status;
}

static char folders_to_remove[2][PATH_MAX];

/* Other ranks may be doing the same. */
static void remove_folder(const char *path) {
    DIR *folder = opendir(path);
    if (!folder) {
        return;
    }
    for (const struct dirent *entry = readdir(folder); entry; entry = readdir(folder)) {
        unlinkat(dirfd(folder), entry->d_name, 0);
    }
    closedir(folder);
    rmdir(path);
}

static void finalize_if_clean(int code, void *argument) {
    reknit_world *world = argument;
    if (rk_connection_is_inherited(&world->connection)) {
        return;
    }
    reknit_status status = code == 0 ? finalize(world) : REKNIT_OK;
    if (status != REKNIT_OK) {
        fprintf(stderr, "reknit: %s\n", reknit_error(world));
    }
    reknit_abort(world);
    if (status != REKNIT_OK) {
        fflush(NULL);
        bool again = status == REKNIT_RESTART || status == REKNIT_UNAVAILABLE;
        _exit(again ? REKNIT_EXIT_RESTART : REKNIT_EXIT_FAILED);
    }
    if (code == 0) {
        remove_folder(folders_to_remove[0]);
        remove_folder(folders_to_remove[1]);
    }
}

bool reknit_finalize_at_exit(reknit_world *world, const reknit_state *last, bool is_boundary,
                             const char *folder, const char *other) {
    last_state = last ? *last : (reknit_state){0};
    last_is_boundary = is_boundary;
    rk_text_copy(folders_to_remove[0], PATH_MAX, folder);
    rk_text_copy(folders_to_remove[1], PATH_MAX, other);
    return on_exit(finalize_if_clean, world) == 0;
}
