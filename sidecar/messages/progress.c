#include "messages/progress.h"

#include <stdlib.h>

#include "base/memory.h"

void rk_progress_query_cancel(rk_progress_query *query) {
    for (size_t i = 0; i < query->count; i++) {
        rk_transport_cancel(query->context->transport, &query->fetches[i]);
    }
    free(query->fetches);
    *query = (rk_progress_query){.context = query->context};
}

static void ask(rk_progress_query *query, uint32_t slot, uint32_t local) {
    const rk_message_context *context = query->context;
    uint32_t processes = context->recovery->processes;
    rk_stream_id stream = {RK_PROGRESS_CHANNEL, slot * processes,
                           (uint32_t)context->recovery->slot * processes + local};
    rk_fetch *fetch = &query->fetches[query->count++];
    *fetch = (rk_fetch){.message = {rk_journal_segment(context->journal), stream, 0}};
    rk_transport_fetch(context->transport, fetch);
}

void rk_progress_query_start(rk_progress_query *query, const rk_slot_set *slots) {
    const rk_recovery *recovery = query->context->recovery;
    rk_progress_query_cancel(query);
    if (recovery->role != RK_ROLE_ACTIVE) {
        return;
    }
    query->fetches =
        rk_allocate((size_t)rk_slot_set_count(slots) * recovery->processes, sizeof(rk_fetch));
    for (uint32_t slot = 0; slot < recovery->workers; slot++) {
        bool knows = rk_slot_set_has(slots, slot) && (int)slot != recovery->slot;
        for (uint32_t local = 0; knows && local < recovery->processes; local++) {
            if (!recovery->cursors[local].loaded) {
                ask(query, slot, local);
            }
        }
    }
}

bool rk_progress_query_is_open(const rk_progress_query *query) {
    for (size_t i = 0; i < query->count; i++) {
        if (query->fetches[i].state == RK_FETCH_OPEN) {
            return true;
        }
    }
    return false;
}
