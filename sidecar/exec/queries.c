#include "exec/queries.h"

#include <poll.h>
#include <unistd.h>

#include "cli/process.h"

reknit_status rk_query_send(rk_packet *packet, int *channel, rk_error *error) {
    RK_TRY(rk_channel_connect(rk_sidecar_directory(), channel, error));
    reknit_status status = rk_channel_send(*channel, packet, error);
    if (status != REKNIT_OK) {
        close(*channel);
    }
    return status;
}

/* The reply takes the packet's place. */
static bool is_answered(rk_packet *packet) {
    int channel = -1;
    rk_error ignored;
    if (rk_query_send(packet, &channel, &ignored) != REKNIT_OK) {
        return false;
    }
    bool answered = poll(&(struct pollfd){channel, POLLIN, 0}, 1, RK_LAST_REPLY_MS) > 0 &&
                    rk_channel_receive(channel, packet, &ignored) == REKNIT_OK;
    for (uint32_t i = 0; answered && i < packet->fd_count; i++) {
        close(packet->fds[i]);
    }
    close(channel);
    return answered;
}

bool rk_query_job_has_finished(void) {
    rk_packet packet = {.kind = RK_PACKET_EXITED}; /* of the first trainer, with code 0 */
    return is_answered(&packet) && packet.status == REKNIT_FINISHED;
}

bool rk_query_sigterm_is_coming(void) {
    rk_packet packet = {.kind = RK_PACKET_STATUS};
    return is_answered(&packet) && packet.value != 0;
}

void rk_report_restart(uint32_t rank, bool warm) {
    rk_packet packet = {.kind = RK_PACKET_REPORT,
                        .rank = rank,
                        .value = warm ? RK_REPORT_WARM_RESTART : RK_REPORT_COLD_RESTART};
    rk_error ignored; /* only a line of the log is lost */
    int channel = -1;
    if (rk_query_send(&packet, &channel, &ignored) == REKNIT_OK) {
        close(channel);
    }
}
