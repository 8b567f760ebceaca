#include "http/routes.h"

#include <string.h>
#include <strings.h>

#define PLAIN "text/plain; charset=utf-8"

typedef struct {
    const char *status; /* NULL for a feed */
    const char *type;
    const char *body;
} answer;

/* Any other name may be an attacker's, made to resolve to the loopback address. The port
 * is whichever was forwarded. */
static bool names_loopback(const char *host) {
    static const char *const names[] = {"localhost", "127.0.0.1", "[::1]"};
    for (size_t i = 0; i < RK_COUNT(names); i++) {
        size_t length = strlen(names[i]);
        if (strncasecmp(host, names[i], length) == 0) {
            const char *port = host + length;
            return !port[0] || (port[0] == ':' && !port[1 + strspn(port + 1, "0123456789")]);
        }
    }
    return false;
}

/* A browser lets any page open a WebSocket to anywhere, but says whose page it is. */
static bool is_same_origin(const rk_http_route_request *request) {
    size_t scheme = strlen("http://");
    return !request->origin[0] || (strncmp(request->origin, "http://", scheme) == 0 &&
                                   strcasecmp(request->origin + scheme, request->host) == 0);
}

static answer choose(const rk_http_routes *routes, const rk_http_route_request *request,
                     rk_buffer *metrics) {
    bool wants_page = strcmp(request->path, "/") == 0;
    if (request->method == RK_HTTP_OTHER_METHOD) {
        return (answer){"405 Method Not Allowed", PLAIN, "all here is read-only\n"};
    }
    if (strcmp(request->path, "/metrics") == 0) {
        routes->metrics(metrics);
        return (answer){"200 OK", "text/plain; version=0.0.4; charset=utf-8",
                        rk_buffer_text(metrics)};
    }
    if (!routes->page || !(wants_page || strcmp(request->path, "/feed") == 0)) {
        return (answer){"404 Not Found", PLAIN, "the metrics are at /metrics\n"};
    }
    if (!request->is_local || !names_loopback(request->host) || !is_same_origin(request)) {
        return (answer){"403 Forbidden", PLAIN,
                        "the status page answers only as localhost: use kubectl port-forward\n"};
    }
    if (wants_page) {
        return (answer){"200 OK", "text/html; charset=utf-8", routes->page};
    }
    if (!request->wants_websocket) {
        return (answer){"400 Bad Request", PLAIN, "/feed is a WebSocket\n"};
    }
    if (!request->has_room_for_feed) {
        return (answer){"503 Service Unavailable", PLAIN, "too many pages are open\n"};
    }
    return (answer){0};
}

bool rk_http_route(const rk_http_routes *routes, const rk_http_route_request *request,
                   rk_buffer *response) {
    rk_buffer metrics = {0};
    answer chosen = choose(routes, request, &metrics);
    if (chosen.status) {
        rk_put_format(response,
                      "HTTP/1.1 %s\r\nContent-Type: %s\r\nContent-Length: %zu\r\n"
                      "Allow: GET, HEAD\r\nConnection: close\r\nCache-Control: no-store\r\n"
                      "X-Content-Type-Options: nosniff\r\n"
                      "Content-Security-Policy: default-src 'none'; script-src 'unsafe-inline'; "
                      "style-src 'unsafe-inline'; img-src data:; connect-src 'self'; "
                      "frame-ancestors 'none'\r\n\r\n%s",
                      chosen.status, chosen.type, strlen(chosen.body),
                      request->method == RK_HTTP_HEAD ? "" : chosen.body);
    }
    rk_buffer_free(&metrics);
    return !chosen.status;
}
