#include "net/control/control.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/signature.h"
#include "base/text.h"
#include "net/control/handshakes.h"
#include "net/control/websocket.h"
#include "net/event_loop.h"
#include "net/tls.h"

enum {
    MAX_CONNECTIONS = 5 * RK_MAX_WORKERS,
    ACCEPT_BATCH = 16,
    RECEIVE_SIZE = 4096,
    SEND_SIZE = 64 * 1024,
    FIRST_BYTES_TIMEOUT_MS = 1000,
    WAITING_RECHECK_MS = 100,
    CLOSE_TIMEOUT_MS = 200,
    MAX_SLEEP_MS = 60 * 60 * 1000,
    MISMATCH_LOG_INTERVAL_MS = 30 * 1000,
    STATUS_OTHER_VERSION = HTTP_STATUS_CONFLICT
};

struct rk_control {
    rk_control_options options; /* its pointers, but for the context, are good only while opening */
    rk_listener listener;
    SSL_CTX *client_tls;
    struct lws_context *context;
    struct lws_vhost *vhost;
    lws_sorted_usec_list_t alarm;
    reknit_status server_tls_status;
    rk_error *opening_error;
    int64_t quiet_until; /* about other versions */

    rk_websocket **links; /* in the order of their numbers */
    size_t link_count;
    size_t link_capacity;
    uint64_t last_number;

    rk_handshakes handshakes;
};

/* With a hang-up time of 0, the library neither pings nor closes an idle link. */
static const lws_retry_bo_t never_idle = {0};

static rk_websocket *add_link(rk_control *control) {
    control->links = rk_grow(control->links, &control->link_capacity, control->link_count + 1,
                             sizeof(rk_websocket *));
    rk_websocket *link = rk_websocket_create(++control->last_number);
    control->links[control->link_count++] = link;
    return link;
}

static int compare_number(const void *number, const void *entry) {
    uint64_t wanted = *(const uint64_t *)number;
    uint64_t found = (*(rk_websocket *const *)entry)->number;
    return (wanted > found) - (wanted < found);
}

static rk_websocket *find_link(const rk_control *control, uint64_t number) {
    if (control->link_count == 0) {
        return NULL;
    }
    rk_websocket **entry = bsearch(&number, control->links, control->link_count,
                                   sizeof(rk_websocket *), compare_number);
    return entry ? *entry : NULL;
}

/* Callbacks for the connection no longer reach the link. */
static void detach(rk_websocket *link, struct lws *wsi) {
    lws_set_opaque_user_data(wsi, NULL);
    link->wsi = NULL;
    rk_websocket_end(link);
}

static void begin_handshake(rk_control *control, rk_websocket *link) {
    /* On failure the library closes the socket. */
    link->wsi = lws_adopt_socket_vhost(control->vhost, link->fd);
    link->fd = -1;
    if (link->wsi) {
        lws_set_opaque_user_data(link->wsi, link);
    } else {
        rk_websocket_end(link);
    }
}

static void accept_links(rk_control *control) {
    for (int i = 0; i < ACCEPT_BATCH; i++) {
        int fd = rk_listener_accept(&control->listener);
        if (fd < 0) {
            break;
        }
        rk_websocket *link = add_link(control);
        link->accepted = true;
        link->fd = fd;
        if (rk_handshakes_add(&control->handshakes, link)) {
            begin_handshake(control, link);
        }
    }
}

/* Returns true if more may be due at once. */
static bool begin_waiting_handshakes(rk_control *control) {
    for (int i = 0; i < ACCEPT_BATCH; i++) {
        rk_websocket *link = rk_handshakes_next(&control->handshakes);
        if (!link) {
            return false;
        }
        begin_handshake(control, link);
    }
    return true;
}

static void report_other_version(rk_control *control, struct lws *wsi) {
    int64_t now = rk_now_ms();
    if (now < control->quiet_until) {
        return;
    }
    control->quiet_until = now + MISMATCH_LOG_INTERVAL_MS;
    char host[INET6_ADDRSTRLEN] = "";
    lws_get_peer_simple(wsi, host, sizeof host);
    rk_log(RK_ERROR, "version_mismatch",
           RK_FIELDS(RK_TEXT("host", host), RK_TEXT("protocol", RK_CONTROL_PROTOCOL)),
           "A peer speaks another version of the protocol; run one version of Reknit in a job");
}

/* Returns what the library expects: 0 to upgrade, 1 if answered, -1 to close. */
static int confirm_version(rk_control *control, struct lws *wsi) {
    char offered[sizeof RK_CONTROL_PROTOCOL + 1];
    if (lws_hdr_copy(wsi, offered, sizeof offered, WSI_TOKEN_PROTOCOL) > 0 &&
        strcmp(offered, RK_CONTROL_PROTOCOL) == 0) {
        return 0;
    }
    report_other_version(control, wsi);
    return lws_return_http_status(wsi, STATUS_OTHER_VERSION, NULL) == 0 ? 1 : -1;
}

static void receive(rk_control *control, rk_websocket *link, const void *fragment, size_t length) {
    if (rk_websocket_read(link, fragment, length)) {
        control->options.message(control->options.context, link->number,
                                 (const uint8_t *)rk_buffer_text(&link->incoming),
                                 link->incoming.length);
        rk_buffer_free(&link->incoming);
    }
}

static int on_link_event(rk_control *control, rk_websocket *link, struct lws *wsi,
                         enum lws_callback_reasons reason, const void *in, size_t length) {
    switch (reason) {
    case LWS_CALLBACK_HTTP_CONFIRM_UPGRADE:
        return confirm_version(control, wsi);
    case LWS_CALLBACK_ESTABLISHED_CLIENT_HTTP:
        if (lws_http_client_http_response(wsi) == STATUS_OTHER_VERSION) {
            report_other_version(control, wsi);
        }
        return 0;
    case LWS_CALLBACK_ESTABLISHED:
    case LWS_CALLBACK_CLIENT_ESTABLISHED:
        rk_handshakes_remove(&control->handshakes, link);
        rk_websocket_opened(link);
        return 0;
    case LWS_CALLBACK_SERVER_WRITEABLE:
    case LWS_CALLBACK_CLIENT_WRITEABLE:
        return rk_websocket_write(link) ? 0 : -1;
    case LWS_CALLBACK_RECEIVE:
    case LWS_CALLBACK_CLIENT_RECEIVE:
        receive(control, link, in, length);
        return 0;
    case LWS_CALLBACK_CLIENT_CONNECTION_ERROR:
    case LWS_CALLBACK_CLIENT_CLOSED:
    case LWS_CALLBACK_CLOSED:
    case LWS_CALLBACK_WSI_DESTROY:
        detach(link, wsi);
        rk_control_wake(control); /* a timer of the library's may have closed it, before a sleep */
        return 0;
    default:
        return 0;
    }
}

static rk_control *control_of(struct lws *wsi) {
    return lws_context_user(lws_get_context(wsi));
}

static int on_event(struct lws *wsi, enum lws_callback_reasons reason, void *user, void *in,
                    size_t length) {
    switch (reason) {
    case LWS_CALLBACK_OPENSSL_LOAD_EXTRA_SERVER_VERIFY_CERTS: {
        rk_control *control = control_of(wsi);
        control->server_tls_status =
            rk_tls_configure(user, control->options.credentials, control->opening_error);
        return 0;
    }
    case LWS_CALLBACK_RAW_RX_FILE:
        accept_links(control_of(wsi));
        return 0;
    case LWS_CALLBACK_HTTP:
        return -1;
    case LWS_CALLBACK_PROTOCOL_INIT:
    case LWS_CALLBACK_PROTOCOL_DESTROY:
    case LWS_CALLBACK_GET_THREAD_ID:
    case LWS_CALLBACK_EVENT_WAIT_CANCELLED:
        return 0; /* these come with a connection that is only partly filled in */
    default: {
        rk_websocket *link = wsi ? lws_get_opaque_user_data(wsi) : NULL;
        return link ? on_link_event(control_of(wsi), link, wsi, reason, in, length) : 0;
    }
    }
}

static void start_dial(rk_control *control, rk_websocket *link) {
    link->to_dial = false;
    struct lws_client_connect_info info = {
        .context = control->context,
        .vhost = control->vhost,
        .address = link->host,
        .port = link->port,
        .ssl_connection = LCCSCF_USE_SSL | LCCSCF_SKIP_SERVER_CERT_HOSTNAME_CHECK |
                          LCCSCF_HTTP_NO_FOLLOW_REDIRECT,
        .alpn = "http/1.1",
        .host = control->handshakes.server_name.text,
        .path = "/",
        .protocol = RK_CONTROL_PROTOCOL,
        .retry_and_idle_policy = &never_idle,
        .opaque_user_data = link,
        .pwsi = &link->wsi,
    };
    if (!lws_client_connect_via_info(&info)) {
        link->wsi = NULL;
        rk_websocket_end(link);
    }
}

static void retire(rk_control *control, size_t index) {
    rk_websocket *link = control->links[index];
    rk_handshakes_remove(&control->handshakes, link);
    control->link_count--;
    memmove(control->links + index, control->links + index + 1,
            (control->link_count - index) * sizeof(rk_websocket *));
    struct lws *wsi = link->wsi;
    if (wsi) {
        detach(link, wsi);
        lws_set_timeout(wsi, PENDING_TIMEOUT_USER_OK, LWS_TO_KILL_ASYNC);
    }
    bool owner_knows_it = link->open || !link->accepted;
    if (owner_knows_it && !link->hung_up) {
        control->options.closed(control->options.context, link->number);
    }
    rk_websocket_destroy(link);
}

/* Dials, and retires the links that have ended, outside the library's callbacks. What the handlers
 * dial meanwhile waits for the next turn, so that a dial that fails at once cannot loop. Returns
 * true if any link was retired. */
static bool settle(rk_control *control) {
    int64_t now = rk_now_ms();
    uint64_t newest = control->last_number;
    bool retired = false;
    for (size_t i = 0; i < control->link_count && control->links[i]->number <= newest;) {
        rk_websocket *link = control->links[i];
        if (link->to_dial) {
            start_dial(control, link);
        }
        if (link->deadline <= now) {
            retire(control, i);
            retired = true;
        } else {
            i++;
        }
    }
    return retired;
}

/* The library runs due timers before it sleeps, so this one must prevent that sleep. */
static void on_alarm(lws_sorted_usec_list_t *alarm) {
    rk_control_wake(lws_container_of(alarm, rk_control, alarm));
}

static int64_t time_to_sleep(const rk_control *control, int64_t timeout_ms) {
    int64_t now = rk_now_ms();
    int64_t sleep_ms = RK_MIN(timeout_ms, control->handshakes.waiting.count > 0 ? WAITING_RECHECK_MS
                                                                                : MAX_SLEEP_MS);
    for (size_t i = 0; i < control->link_count; i++) {
        sleep_ms = RK_MIN(sleep_ms, control->links[i]->deadline - now);
    }
    return sleep_ms;
}

void rk_control_service(rk_control *control, int64_t timeout_ms) {
    bool busy = settle(control);
    busy |= begin_waiting_handshakes(control);
    int64_t sleep_ms = busy ? 0 : time_to_sleep(control, timeout_ms);
    if (sleep_ms > 0) {
        /* The library ignores its timeout argument, and rounds a timer down to milliseconds. */
        lws_sul_schedule(control->context, 0, &control->alarm, on_alarm,
                         (sleep_ms + 1) * LWS_US_PER_MS - 1);
    }
    lws_service(control->context, sleep_ms > 0 ? 0 : -1);
    lws_sul_schedule(control->context, 0, &control->alarm, on_alarm, LWS_SET_TIMER_USEC_CANCEL);
    settle(control);
}

void rk_control_wake(rk_control *control) {
    lws_cancel_service(control->context);
}

uint64_t rk_control_dial(rk_control *control, const char *host, uint16_t port) {
    rk_websocket *link = add_link(control);
    rk_address address;
    rk_error error;
    /* The library would block to look up anything but a literal. */
    if (rk_address_parse(host, port, &address, &error) == REKNIT_OK) {
        rk_text_copy(link->host, sizeof link->host, host);
        link->port = port;
        link->to_dial = true;
    } else {
        rk_websocket_end(link);
    }
    return link->number;
}

void rk_control_send(rk_control *control, uint64_t link, const void *bytes, size_t length) {
    rk_websocket *found = find_link(control, link);
    if (found) {
        rk_websocket_queue(found, bytes, length);
    }
}

void rk_control_hang_up(rk_control *control, uint64_t link) {
    rk_websocket *found = find_link(control, link);
    if (found) {
        rk_websocket_hang_up(found);
    }
}

uint16_t rk_control_port(const rk_control *control) {
    return control->listener.port;
}

static reknit_status start_library(rk_control *control, rk_error *error) {
    static const struct lws_protocols protocols[] = {
        {.name = RK_CONTROL_PROTOCOL,
         .callback = on_event,
         .rx_buffer_size = RECEIVE_SIZE,
         .tx_packet_size = SEND_SIZE},
        {0},
    };
    struct lws_context_creation_info info = {
        .options = LWS_SERVER_OPTION_DO_SSL_GLOBAL_INIT | LWS_SERVER_OPTION_CREATE_VHOST_SSL_CTX,
        .protocols = protocols,
        .alpn = "http/1.1",
        .provided_client_ssl_ctx = control->client_tls,
        .retry_and_idle_policy = &never_idle,
        .fd_limit_per_thread = MAX_CONNECTIONS,
        .user = control,
    };
    rk_error_set(error, "libwebsockets was built without TLS");
    control->opening_error = error;
    control->server_tls_status = REKNIT_SYSTEM;
    RK_TRY(rk_event_loop_open(&info, &control->context, &control->vhost, error));
    return control->server_tls_status;
}

static reknit_status start(rk_control *control, rk_error *error) {
    const rk_control_options *options = &control->options;
    RK_TRY(rk_listener_open(&control->listener, options->host, options->port, error));
    rk_listener_defer(&control->listener, FIRST_BYTES_TIMEOUT_MS);
    control->handshakes = (rk_handshakes){.server_name = rk_tls_server_name(options->credentials),
                                          .workers = options->workers};
#ifndef LWS_WITH_IPV6
    if (control->listener.address.any.sa_family == AF_INET6) {
        return RK_FAIL(error, REKNIT_INVALID, "this libwebsockets was built without IPv6");
    }
#endif
    control->client_tls = SSL_CTX_new(TLS_client_method());
    RK_TRY(rk_tls_configure(control->client_tls, options->credentials, error));
    RK_TRY(start_library(control, error));
    return rk_event_loop_watch(control->vhost, RK_CONTROL_PROTOCOL, &control->listener, NULL,
                               error);
}

reknit_status rk_control_open(const rk_control_options *options, rk_control **control,
                              rk_error *error) {
    *control = rk_allocate(1, sizeof **control);
    (*control)->options = *options;
    reknit_status status = start(*control, error);
    if (status != REKNIT_OK) {
        rk_control_close(*control);
        *control = NULL;
    }
    return status;
}

/* Returns true while some link is still sending or closing. */
static bool hang_up_all(rk_control *control) {
    for (size_t i = 0; i < control->link_count; i++) {
        rk_websocket_hang_up(control->links[i]);
    }
    return control->link_count > 0;
}

void rk_control_close(rk_control *control) {
    if (!control) {
        return;
    }
    int64_t deadline = rk_now_ms() + CLOSE_TIMEOUT_MS;
    while (hang_up_all(control) && rk_now_ms() < deadline) {
        rk_control_service(control, deadline - rk_now_ms());
    }
    if (control->context) {
        lws_context_destroy(control->context);
    }
    for (size_t i = 0; i < control->link_count; i++) {
        rk_websocket_destroy(control->links[i]);
    }
    free(control->links);
    rk_handshakes_free(&control->handshakes);
    SSL_CTX_free(control->client_tls);
    rk_listener_close(&control->listener);
    free(control);
}
