/* Sets up libwebsockets for a server that listens by itself. The library's own listener can neither
 * say why a bind failed nor bound the connections that it accepts. */
#pragma once

#include <libwebsockets.h>

#include "net/socket.h"

/* Makes a context with one vhost that has no listener, logs nothing and uses no proxy. `*context`
 * is the caller's to destroy, unless it is NULL, even after a failure. */
REKNIT_MUST_USE reknit_status rk_event_loop_open(struct lws_context_creation_info *info,
                                                 struct lws_context **context,
                                                 struct lws_vhost **vhost, rk_error *error);

/* While the listener has a connection to accept, the protocol gets LWS_CALLBACK_RAW_RX_FILE, with
 * `opaque` as the opaque user data. */
REKNIT_MUST_USE reknit_status rk_event_loop_watch(struct lws_vhost *vhost, const char *protocol,
                                                  const rk_listener *listener, void *opaque,
                                                  rk_error *error);
