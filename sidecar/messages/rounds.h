/* The rounds in which a call's messages go: what sending, receiving and nccl/ have in common. */
#pragma once

#include "collectives/routes.h"
#include "messages/message_call.h"

/* One call, checked, as one member sees it. Its arrays are the context's scratch. */
typedef struct {
    const rk_request *request;
    uint64_t call; /* its number in the queue */
    rk_routing routing;
    const uint32_t *members;
    uint64_t segment;
    rk_message_log *message_log;
} rk_call_view;

REKNIT_MUST_USE reknit_status rk_call_view_read(rk_call_view *call_view,
                                                rk_message_context *context,
                                                const rk_session *session, uint64_t call,
                                                const rk_request *request, rk_error *error);

rk_stream_id rk_call_view_stream(const rk_call_view *call_view, uint32_t round, uint32_t from,
                                 uint32_t to);

/* All members get the same result, so it matters that all took the same messages. */
bool rk_call_view_shares_result(const rk_call_view *call_view);

/* Counts a message. `content` is its hash where the result is shared, and else 0. */
void rk_message_count_add(rk_message_count *total, const rk_stream_id *stream, uint64_t number,
                          uint64_t content);

/* Fails unless the rank, before its restart, `sent` the same content in the same call. */
REKNIT_MUST_USE reknit_status rk_call_view_check_repeat(const rk_call_view *call_view,
                                                        const rk_signature *sent, bool same_content,
                                                        rk_error *error);

/* Logs this member's messages of a round, which are cut from the `length` bytes at `source`. */
REKNIT_MUST_USE reknit_status rk_call_view_send(const rk_call_view *call_view,
                                                rk_message_context *context,
                                                const rk_session *session, uint32_t round,
                                                const uint8_t *source, uint64_t length,
                                                rk_error *error);

/* The call, if it was deferred, has now sent its first round, or never will. */
void rk_message_call_undefer(rk_message_call *message_call, uint64_t call);

/* Sets *table to one of a single row, which lies in what the session pins. */
REKNIT_MUST_USE reknit_status rk_message_call_pin_row(rk_journal *journal, rk_session *session,
                                                      rk_span row, rk_span *table, rk_error *error);
