/* An HTTPS server on loopback that answers from a script, for the faults that a real API server
 * will not show on demand. A process has one at a time. */
#pragma once

#include <criterion/criterion.h>
#include <string.h>

#include "base/status.h"

typedef enum {
    API_WHOLE,
    API_TRICKLE,   /* chunked, a few bytes at a time */
    API_HALF_OPEN, /* the same, but the stream never ends */
    API_ENDLESS,   /* the body over and over */
    API_HANG_UP,   /* closes the connection with no reply */
    API_SILENT,    /* as for all requests after the script's end */
} api_manner;

/* The answer to one request. In the body, each ' stands for a ". */
typedef struct {
    int code;
    const char *body;
    api_manner manner;
    const char *header;
    const char *only; /* unless NULL, the step waits for a request that holds this text */
} api_step;

/* Listens on `host`, and points the environment at itself. Returns the directory of an account in
 * the namespace "lab", with the token "first-token". */
const char *api_start(const char *host, const api_step *script, size_t steps);
#define API_START(script) api_start("127.0.0.1", script, RK_COUNT(script))

/* The same over plain HTTP, with no account. Returns its origin, as in http://127.0.0.1:80. */
const char *api_start_plain(const api_step *script, size_t steps);

void api_stop(void);

void api_write_account_file(const char *name, const char *contents);

/* Replaces the account's ca.crt with another authority's. */
void api_distrust(void);

size_t api_request_count(void);
size_t api_connection_count(void);

/* The head and body of a request that has come, and when it came. */
const char *api_request(size_t index);
int64_t api_request_time_ms(size_t index);

#define ASSERT_HAS(text, part) cr_assert(strstr(text, part), "no \"%s\" in: %s", part, text)
#define ASSERT_LACKS(text, part) cr_assert(!strstr(text, part), "\"%s\" in: %s", part, text)
