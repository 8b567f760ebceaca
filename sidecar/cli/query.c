#include "cli/query.h"

#include <poll.h>
#include <unistd.h>

#include "base/buffer.h"
#include "shm/channel.h"

enum {
    REPLY_TIMEOUT_MS = 2000
};

reknit_status rk_query_ready(const char *directory, rk_error *error) {
    int channel = -1;
    RK_TRY(rk_channel_connect(directory, &channel, error));
    close(channel);
    return REKNIT_OK;
}

static cJSON *parse_file(int fd) {
    rk_buffer text = {0};
    char block[4096];
    for (ssize_t length; (length = pread(fd, block, sizeof block, (off_t)text.length)) > 0;) {
        rk_put_bytes(&text, block, (size_t)length);
    }
    cJSON *parsed = cJSON_Parse(rk_buffer_text(&text));
    rk_buffer_free(&text);
    return parsed;
}

static reknit_status ask_for_state(int channel, const char *directory, cJSON **state,
                                   rk_error *error) {
    rk_packet note = {.kind = RK_PACKET_STATUS};
    RK_TRY(rk_channel_send(channel, &note, error));
    struct pollfd wanted = {.fd = channel, .events = POLLIN};
    if (poll(&wanted, 1, REPLY_TIMEOUT_MS) <= 0) {
        return RK_FAIL(error, REKNIT_UNAVAILABLE, "the sidecar in %s does not answer", directory);
    }
    RK_TRY(rk_channel_receive(channel, &note, error));
    *state = note.fd_count == 1 ? parse_file(note.fds[0]) : NULL;
    for (uint32_t i = 0; i < note.fd_count; i++) {
        close(note.fds[i]);
    }
    if (!*state) {
        return RK_FAIL(error, REKNIT_INVALID, "the sidecar in %s gave no state: %s", directory,
                       note.text[0] ? note.text : "its reply is not JSON");
    }
    return REKNIT_OK;
}

reknit_status rk_query_state(const char *directory, cJSON **state, rk_error *error) {
    int channel = -1;
    RK_TRY(rk_channel_connect(directory, &channel, error));
    reknit_status status = ask_for_state(channel, directory, state, error);
    close(channel);
    return status;
}
