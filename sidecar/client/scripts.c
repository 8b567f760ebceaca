#include "client/scripts.h"

#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/text.h"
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

void rk_report_exit_code_later(void) {
    if (finalizer == 0 && on_exit(report_exit_code, NULL) == 0) {
        finalizer = getpid();
    }
}

static reknit_status finalize(reknit_world *world) {
    reknit_ticket ticket = 0;
    reknit_options options = {.struct_size = sizeof options, .ticket = &ticket, .waits = true};
    reknit_status status = REKNIT_OK;
    while ((status = reknit_finalize(world, &options)) == REKNIT_INTERRUPTED) {
    }
    RK_TRY(status);
    while ((status = reknit_wait(ticket, world)) == REKNIT_INTERRUPTED) {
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

bool reknit_finalize_at_exit(reknit_world *world, const char *folder, const char *other) {
    rk_text_copy(folders_to_remove[0], PATH_MAX, folder);
    rk_text_copy(folders_to_remove[1], PATH_MAX, other);
    return on_exit(finalize_if_clean, world) == 0;
}
