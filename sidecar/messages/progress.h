/* Finds where a restarted rank's replay ends.
 *
 * The world's calls have positions, which every member knows. Those that go as messages have none,
 * so each member notes how many calls of this segment it has seen its ranks and their peers make. A
 * member whose trainers have yet to load asks the others what they have noted. */
#pragma once

#include "messages/message_call.h"

/* {0}, with `context` set, has nothing to ask. */
typedef struct {
    rk_message_context *context;
    rk_fetch *fetches;
    size_t count;
} rk_progress_query;

/* Asks these slots, whose answers go into the message log. Call when the member has become LIVE. */
void rk_progress_query_start(rk_progress_query *query, const rk_slot_set *slots);

bool rk_progress_query_is_open(const rk_progress_query *query);
void rk_progress_query_cancel(rk_progress_query *query);
