/* Runs a group's call by NCCL if its input is on the device, and puts the result in the message
 * log. Otherwise it leaves the call to messages/, with its input on the host. */
#pragma once

#include "messages/message_call.h"
#include "nccl/coordinator.h"

/* Where one process's next call stands before it has sent anything. The caller sets the first two
 * fields. */
typedef struct {
    rk_message_call *message_call;
    rk_coordinators *coordinators;
    enum {
        RK_NCCL_GROUP_CALL_NONE,
        RK_NCCL_GROUP_CALL_WATCHING,
        RK_NCCL_GROUP_CALL_FETCHING,
        RK_NCCL_GROUP_CALL_STAGING
    } phase;
    uint32_t source;  /* the member whose log shows what has become of the call */
    rk_fetch fetch;   /* from that one */
    rk_fetch awaited; /* never sent: it only says who keeps the call waiting */
    rk_nccl_command_state command;
} rk_nccl_group_call;

/* As rk_message_call_advance, for a call with its input anywhere. */
REKNIT_MUST_USE reknit_status rk_nccl_group_call_advance(rk_nccl_group_call *group_call,
                                                         rk_session *session, rk_span *result,
                                                         bool *done, rk_error *error);

/* The open fetch that keeps the call waiting, by NCCL or as messages; or NULL. */
const rk_fetch *rk_nccl_group_call_awaited(const rk_nccl_group_call *group_call);

/* For a new epoch, before the transport repeats its fetches. */
void rk_nccl_group_call_pause(rk_nccl_group_call *group_call);

void rk_nccl_group_call_reset(rk_nccl_group_call *group_call);
