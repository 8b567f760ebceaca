/* The payloads of the frames that ask for something. The frame itself has the id and the call. */
#pragma once

#include "messages/transport.h"

/* Of each kind. */
enum {
    RK_REQUEST_SIZE = 48
};

void rk_put_state_request(rk_buffer *bytes, const rk_state_request *request);
void rk_get_state_request(rk_reader *reader, rk_state_request *request);

/* A fetch goes as a probe that has only its `pending`. */
void rk_put_probe(rk_buffer *bytes, const rk_probe *probe);
void rk_get_probe(rk_reader *reader, rk_probe *probe);
