#include "webhook/server.h"

#include <libwebsockets.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "common/metrics.h"
#include "config/values.h"
#include "net/connection_limiter.h"
#include "webhook/client_auth.h"
#include "webhook/keypair.h"
#include "webhook/reviewers.h"

enum {
    MAX_CONNECTIONS = 1000,
    MAX_CALLERS = 800,         /* the rest are for those that are being closed */
    MAX_HELD_BYTES = 64 << 20, /* of all requests and replies */
    TIMEOUT_SECONDS = 30,      /* the longest that the API server waits for a webhook */
    CHUNK_SIZE = 64 << 10,
};

struct rk_server {
    rk_reviewers *reviewers;
    rk_keypair keypair;
    rk_client_auth auth;
    struct lws_context *context;
    int port;
    pthread_t thread;
    atomic_bool stopping;
    rk_connection_limiter callers; /* whether or not they have proved who they are */
};

/* A connection carries one request. The API server then never sends a pod down a connection whose
 * operator is leaving or gone, and the replicas share the load. */
typedef struct {
    rk_buffer request;
    size_t expected;
    rk_review *review; /* while the reviewers have the request */
    unsigned code;     /* 0 until there is a reply */
    rk_buffer reply;
    bool headers_sent;
    size_t sent;
} exchange;

static void reply_with(struct lws *socket, exchange *self, unsigned code, const char *text) {
    self->code = code;
    rk_put_format(&self->reply, "%s\n", text);
    lws_callback_on_writable(socket);
}

static void expect_review(const rk_server *server, struct lws *socket, exchange *self) {
    char header[32];
    uint32_t length = 0;
    rk_error error;
    if (rk_client_auth_check(&server->auth, lws_get_ssl(socket), &error) != REKNIT_OK) {
        rk_metrics_note_unauthenticated();
        /* Not 401, whose text the API server would keep from the user. */
        reply_with(socket, self, HTTP_STATUS_FORBIDDEN, error.text);
    } else if (lws_hdr_copy(socket, header, sizeof header, WSI_TOKEN_HTTP_CONTENT_LENGTH) <= 0 ||
               rk_parse_count(header, 1, UINT32_MAX, &length, &error) != REKNIT_OK) {
        reply_with(socket, self, HTTP_STATUS_LENGTH_REQUIRED, "send a body and its Content-Length");
    } else if (length > RK_MAX_REVIEW_SIZE) {
        reply_with(socket, self, HTTP_STATUS_REQ_ENTITY_TOO_LARGE, "the body is over 8 MiB");
    } else {
        self->expected = length;
    }
}

static void route(const rk_server *server, struct lws *socket, exchange *self, const char *path) {
    bool posted = lws_hdr_total_length(socket, WSI_TOKEN_POST_URI) > 0;
    if (posted && strcmp(path, "/admit") == 0) {
        expect_review(server, socket, self);
    } else if (!posted && strcmp(path, "/healthz") == 0) {
        reply_with(socket, self, HTTP_STATUS_OK, "{}");
    } else {
        reply_with(socket, self, HTTP_STATUS_NOT_FOUND, "use POST /admit or GET /healthz");
    }
}

static void receive(const rk_server *server, struct lws *socket, exchange *self, const void *bytes,
                    size_t length) {
    rk_put_bytes(&self->request, bytes, RK_MIN(length, self->expected - self->request.length));
    if (self->request.length == self->expected) {
        self->review = rk_reviewers_submit(server->reviewers, socket, &self->request);
    }
}

static void forget(const rk_server *server, exchange *self) {
    if (self) {
        if (self->review && server->reviewers) {
            rk_reviewers_abandon(server->reviewers, self->review);
        }
        rk_buffer_free(&self->request);
        rk_buffer_free(&self->reply);
        *self = (exchange){0};
    }
}

static void disconnect(rk_server *server, struct lws *socket) {
    if (socket) {
        rk_limiter_remove(&server->callers, socket);
        forget(server, lws_wsi_user(socket));
        lws_set_timeout(socket, PENDING_TIMEOUT_USER_OK, LWS_TO_KILL_ASYNC);
    }
}

/* The caller that holds the most, if all together hold too much. */
static struct lws *find_largest_caller(const rk_connection_limiter *callers) {
    struct lws *largest = NULL;
    size_t most = 0;
    size_t total = 0;
    for (size_t i = 0; i < callers->count; i++) {
        const exchange *one = lws_wsi_user(callers->entries[i].connection);
        size_t held = !one          ? 0
                      : one->review ? one->expected
                                    : one->request.length + one->reply.length;
        total += held;
        if (held > most) {
            most = held;
            largest = callers->entries[i].connection;
        }
    }
    return total > MAX_HELD_BYTES ? largest : NULL;
}

static void shed_load(rk_server *server) {
    for (struct lws *largest; (largest = find_largest_caller(&server->callers));) {
        disconnect(server, largest);
    }
}

static void wake(void *context) {
    const rk_server *server = context;
    lws_cancel_service(server->context);
}

static void take_answers(rk_server *server) {
    for (rk_review *review; (review = rk_reviewers_collect(server->reviewers));) {
        exchange *self = lws_wsi_user(review->caller);
        self->review = NULL;
        self->reply = review->reply;
        review->reply = (rk_buffer){0};
        reply_with(review->caller, self, review->code, "");
        rk_review_free(review);
        shed_load(server);
    }
}

static bool send_headers(struct lws *socket, const exchange *self) {
    unsigned char block[LWS_PRE + 512];
    unsigned char *start = block + LWS_PRE;
    unsigned char *next = start;
    unsigned char *end = block + sizeof block;
    const char *type = self->code == HTTP_STATUS_OK ? "application/json" : "text/plain";
    return !lws_add_http_common_headers(socket, self->code, type, self->reply.length, &next, end) &&
           !lws_add_http_header_by_token(socket, WSI_TOKEN_CONNECTION,
                                         (const unsigned char *)"close", 5, &next, end) &&
           !lws_finalize_write_http_header(socket, start, &next, end);
}

static bool send_chunk(struct lws *socket, exchange *self) {
    unsigned char block[LWS_PRE + CHUNK_SIZE];
    size_t length = RK_MIN(CHUNK_SIZE, self->reply.length - self->sent);
    memcpy(block + LWS_PRE, self->reply.data + self->sent, length);
    self->sent += length;
    return lws_write(socket, block + LWS_PRE, length, LWS_WRITE_HTTP) >= 0;
}

/* Returns false when the connection is to be closed. */
static bool send_more(struct lws *socket, exchange *self) {
    if (self->sent == self->reply.length) {
        return false;
    }
    bool sent = self->headers_sent ? send_chunk(socket, self) : send_headers(socket, self);
    self->headers_sent = true;
    lws_callback_on_writable(socket);
    return sent;
}

static int on_event(struct lws *socket, enum lws_callback_reasons reason, void *user, void *in,
                    size_t length) {
    rk_server *server = lws_context_user(lws_get_context(socket));
    exchange *self = user;
    switch (reason) {
    case LWS_CALLBACK_OPENSSL_LOAD_EXTRA_SERVER_VERIFY_CERTS:
        rk_keypair_attach(&server->keypair, user);
        rk_client_auth_attach(&server->auth, user);
        return 0;
    case LWS_CALLBACK_SERVER_NEW_CLIENT_INSTANTIATED:
        disconnect(server, rk_limiter_add(&server->callers, socket, lws_get_socket_fd(socket),
                                          MAX_CALLERS));
        return 0;
    case LWS_CALLBACK_WSI_DESTROY:
        rk_limiter_remove(&server->callers, socket);
        return 0;
    case LWS_CALLBACK_HTTP:
        if (self->code || self->expected) {
            return -1;
        }
        lws_set_timeout(socket, PENDING_TIMEOUT_HTTP_CONTENT, TIMEOUT_SECONDS);
        route(server, socket, self, in);
        return 0;
    case LWS_CALLBACK_HTTP_BODY:
        if (self && !self->code && !self->review && self->expected) {
            receive(server, socket, self, in, length);
            shed_load(server);
        }
        return 0;
    case LWS_CALLBACK_HTTP_WRITEABLE:
        return !self || !self->code || send_more(socket, self) ? 0 : -1;
    case LWS_CALLBACK_HTTP_DROP_PROTOCOL:
    case LWS_CALLBACK_CLOSED_HTTP:
        forget(server, self);
        return 0;
    default:
        return 0;
    }
}

static void *serve(void *context) {
    rk_server *server = context;
    /* Relaxed: the flag carries no data, and lws_cancel_service wakes this thread to read it. */
    while (!atomic_load_explicit(&server->stopping, memory_order_relaxed)) {
        RK_ASSERT(lws_service(server->context, 0) >= 0);
        take_answers(server);
    }
    return NULL;
}

static reknit_status listen_on(rk_server *server, const rk_server_options *options,
                               rk_error *error) {
    static const struct lws_protocols protocols[] = {
        {.name = "http", .callback = on_event, .per_session_data_size = sizeof(exchange)}, {0}};
    struct lws_context_creation_info info = {
        .iface = options->address,
        .port = options->port,
        .protocols = protocols,
        .options = LWS_SERVER_OPTION_DO_SSL_GLOBAL_INIT | LWS_SERVER_OPTION_EXPLICIT_VHOSTS |
                   LWS_SERVER_OPTION_FAIL_UPON_UNABLE_TO_BIND,
        .ssl_cert_filepath = server->keypair.certificate.path,
        .ssl_private_key_filepath = server->keypair.key.path,
        .ssl_options_set = SSL_OP_NO_TLSv1 | SSL_OP_NO_TLSv1_1,
        .alpn = "http/1.1", /* libwebsockets can lose the end of a large body over HTTP/2 */
        .fd_limit_per_thread = MAX_CONNECTIONS,
        .timeout_secs = TIMEOUT_SECONDS,
        .pt_serv_buf_size = CHUNK_SIZE,
        .user = server,
    };
    if (options->address && !strchr(options->address, ':')) {
        info.options |= LWS_SERVER_OPTION_DISABLE_IPV6;
    }
    lws_set_log_level(0, NULL);
    server->context = lws_create_context(&info);
    struct lws_vhost *host = server->context ? lws_create_vhost(server->context, &info) : NULL;
    if (!host && server->context && !options->address) {
        info.options |= LWS_SERVER_OPTION_DISABLE_IPV6; /* the kernel may have none */
        host = lws_create_vhost(server->context, &info);
    }
    if (!host) {
        return RK_FAIL(error, REKNIT_SYSTEM, "cannot listen on port %u", options->port);
    }
    server->port = lws_get_vhost_listen_port(host);
    return REKNIT_OK;
}

static void destroy(rk_server *server) {
    rk_reviewers_stop(server->reviewers); /* first, as they wake the library */
    server->reviewers = NULL;
    if (server->context) {
        lws_context_destroy(server->context);
    }
    rk_keypair_close(&server->keypair);
    rk_client_auth_close(&server->auth);
    rk_limiter_free(&server->callers);
    free(server);
}

reknit_status rk_server_start(const rk_server_options *options, rk_server **server,
                              rk_error *error) {
    rk_server *self = rk_allocate(1, sizeof *self);
    reknit_status status = rk_keypair_open(&self->keypair, options->tls_dir, error);
    if (status == REKNIT_OK) {
        status = rk_client_auth_open(&self->auth, options->client_ca, options->client_name, error);
    }
    status = status == REKNIT_OK ? listen_on(self, options, error) : status;
    if (status == REKNIT_OK) {
        const rk_reviewers_options reviewers = {options->admission, options->account,
                                                RK_REVIEW_LIMITS, wake, self};
        status = rk_reviewers_start(&reviewers, &self->reviewers, error);
    }
    if (status == REKNIT_OK && pthread_create(&self->thread, NULL, serve, self) != 0) {
        status = RK_FAIL(error, REKNIT_SYSTEM, "cannot start a thread");
    }
    if (status != REKNIT_OK) {
        destroy(self);
        return status;
    }
    *server = self;
    return REKNIT_OK;
}

int rk_server_port(const rk_server *server) {
    return server->port;
}

void rk_server_stop(rk_server *server) {
    if (server) {
        atomic_store_explicit(&server->stopping, true, memory_order_relaxed); /* see serve */
        lws_cancel_service(server->context);
        pthread_join(server->thread, NULL);
        destroy(server);
    }
}
