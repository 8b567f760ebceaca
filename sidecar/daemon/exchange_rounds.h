/* Shared by exchange.c, which receives, and exchange_sending.c. */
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

/* Logs this member's messages of a round, which are cut from the `length` bytes at `source`. */
REKNIT_MUST_USE reknit_status rk_party_send(const rk_party *party, rk_exchange_desk *desk,
                                            const rk_life *life, uint32_t round,
                                            const uint8_t *source, uint64_t length,
                                            rk_error *error);
