/* Shared by exchange.c, which receives, exchange_sending.c and exchange_steered.c. */
#pragma once

#include "collectives/routes.h"
#include "daemon/exchange.h"

/* One call, checked, as one member sees it. Its arrays are the desk's scratch. */
typedef struct {
    const rk_request *request;
    rk_routing routing;
    const uint32_t *members;
    uint64_t stretch;
    rk_letters *letters;
} rk_party;

REKNIT_MUST_USE reknit_status rk_party_read(rk_party *party, rk_exchange_desk *desk,
                                            const rk_life *life, const rk_request *request,
                                            rk_error *error);

rk_line_id rk_party_line(const rk_party *party, uint32_t round, uint32_t from, uint32_t to);

/* All members get the same result, so it matters that all took the same messages. */
bool rk_party_shares_result(const rk_party *party);

/* Counts a message. `content` is its hash where the result is shared, and else 0. */
void rk_tally_add(rk_tally *tally, const rk_line_id *line, uint64_t number, uint64_t content);

/* Fails unless a predecessor `sent` in the same call as this one, and the same content. */
REKNIT_MUST_USE reknit_status rk_party_check_repeat(const rk_party *party, const rk_signature *sent,
                                                    bool same_content, rk_error *error);

/* Logs this member's messages of a round, which are cut from the `length` bytes at `source`. */
REKNIT_MUST_USE reknit_status rk_party_send(const rk_party *party, rk_exchange_desk *desk,
                                            const rk_life *life, uint32_t round,
                                            const uint8_t *source, uint64_t length,
                                            rk_error *error);

/* The call, if it was deferred, has now sent its first round, or never will. */
void rk_exchange_undefer(rk_exchange *exchange, uint64_t call);

/* Sets *table to one of a single row, which lies in what the life holds. */
REKNIT_MUST_USE reknit_status rk_exchange_lend_row(rk_journal *journal, rk_life *life, rk_span row,
                                                   rk_span *table, rk_error *error);

/* Advances the life's next call, which is steered. Sets *table once it is complete, or *staged once
 * its input is on the host, for it to go as messages. */
REKNIT_MUST_USE reknit_status rk_detour_advance(rk_exchange *exchange, const rk_party *party,
                                                rk_life *life, rk_span *table, bool *staged,
                                                rk_error *error);
void rk_detour_end(rk_exchange *exchange);
