#include "http/routes.h"

#include <openssl/evp.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#define PLAIN "text/plain; charset=utf-8"

enum {
    KEY_LENGTH = 24,
    FINAL = 0x80, /* in a frame's first byte, with one of the next four */
    TEXT = 1,
    CLOSE = 8,
    PING = 9,
    PONG = 10,
    MASKED = 0x80, /* in its second, with the length or one of the next two */
    LENGTH_OF_16_BITS = 126,
    LENGTH_OF_64_BITS = 127,
    CLIENT_HEADER = 6,
};

/* These point into the input. A header that is missing is NULL. */
typedef struct {
    const char *method;
    const char *path;
    const char *host;
    const char *origin;
    const char *key;
    const char *version;
} request;

static bool take_header(request *asked, char *line) {
    const struct {
        const char *name;
        const char **value;
    } wanted[] = {{"Host", &asked->host},
                  {"Origin", &asked->origin},
                  {"Sec-WebSocket-Key", &asked->key},
                  {"Sec-WebSocket-Version", &asked->version}};
    const char *name = strsep(&line, ":");
    if (!line || name[strcspn(name, " \t")]) {
        return false;
    }
    line += strspn(line, " \t");
    for (size_t i = 0; i < RK_COUNT(wanted); i++) {
        if (strcasecmp(name, wanted[i].name) != 0) {
            continue;
        }
        if (*wanted[i].value) {
            return false;
        }
        *wanted[i].value = strsep(&line, " \t");
    }
    return true;
}

static bool parse(char *head, request *asked) {
    char *rest = NULL;
    char *line = strtok_r(head, "\r\n", &rest);
    asked->method = strsep(&line, " ");
    char *target = strsep(&line, " ");
    asked->path = strsep(&target, "?");
    bool valid = line && strncmp(line, "HTTP/1.", strlen("HTTP/1.")) == 0;
    while (valid && (line = strtok_r(NULL, "\r\n", &rest))) {
        valid = take_header(asked, line);
    }
    return valid;
}

/* Any other name may be an attacker's, made to resolve to the loopback address. The port
 * is whichever was forwarded. */
static bool names_loopback(const char *host) {
    static const char *const names[] = {"localhost", "127.0.0.1", "[::1]"};
    for (size_t i = 0; host && i < RK_COUNT(names); i++) {
        size_t length = strlen(names[i]);
        if (strncasecmp(host, names[i], length) == 0) {
            const char *port = host + length;
            return !port[0] || (port[0] == ':' && !port[1 + strspn(port + 1, "0123456789")]);
        }
    }
    return false;
}

/* A browser lets any page open a WebSocket to anywhere, but says whose page it is. */
static bool is_same_origin(const request *asked) {
    size_t scheme = strlen("http://");
    return !asked->origin || (strncmp(asked->origin, "http://", scheme) == 0 &&
                              strcasecmp(asked->origin + scheme, asked->host) == 0);
}

static rk_http_routes_stage reply(rk_buffer *output, const char *status, const char *type,
                                  const char *body) {
    rk_put_format(output,
                  "HTTP/1.1 %s\r\nContent-Type: %s\r\nContent-Length: %zu\r\n"
                  "Allow: GET, HEAD\r\nConnection: close\r\nCache-Control: no-store\r\n"
                  "X-Content-Type-Options: nosniff\r\n"
                  "Content-Security-Policy: default-src 'none'; script-src 'unsafe-inline'; "
                  "style-src 'unsafe-inline'; img-src data:; connect-src 'self'; "
                  "frame-ancestors 'none'\r\n\r\n%s",
                  status, type, strlen(body), body);
    return RK_HTTP_ROUTES_DONE;
}

static rk_http_routes_stage reply_with_metrics(const rk_http_routes *site, rk_buffer *output) {
    rk_buffer text = {0};
    site->metrics(&text);
    reply(output, "200 OK", "text/plain; version=0.0.4; charset=utf-8", rk_buffer_text(&text));
    rk_buffer_free(&text);
    return RK_HTTP_ROUTES_DONE;
}

static rk_http_routes_stage open_feed(rk_http_routes_client client, const request *asked,
                                      rk_buffer *output) {
    if (!asked->key || strlen(asked->key) != KEY_LENGTH || !asked->version ||
        strcmp(asked->version, "13") != 0) {
        return reply(output, "400 Bad Request", PLAIN, "/feed is a WebSocket, of version 13\n");
    }
    if (!client.may_feed) {
        return reply(output, "503 Service Unavailable", PLAIN, "too many pages are open\n");
    }
    char salted[64];
    unsigned char digest[SHA_DIGEST_LENGTH] = {0};
    unsigned char proof[2 * SHA_DIGEST_LENGTH];
    snprintf(salted, sizeof salted, "%s258EAFA5-E914-47DA-95CA-C5AB0DC85B11", asked->key);
    SHA1((const unsigned char *)salted, strlen(salted), digest);
    EVP_EncodeBlock(proof, digest, sizeof digest);
    rk_put_format(output,
                  "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n"
                  "Connection: Upgrade\r\nSec-WebSocket-Accept: %s\r\n\r\n",
                  (const char *)proof);
    return RK_HTTP_ROUTES_FEED;
}

static rk_http_routes_stage route(const rk_http_routes *site, rk_http_routes_client client,
                                  const request *asked, rk_buffer *output) {
    bool wants_page = strcmp(asked->path, "/") == 0;
    if (strcmp(asked->path, "/metrics") == 0) {
        return reply_with_metrics(site, output);
    }
    if (!site->page || !(wants_page || strcmp(asked->path, "/feed") == 0)) {
        return reply(output, "404 Not Found", PLAIN, "the metrics are at /metrics\n");
    }
    if (!client.local || !names_loopback(asked->host) || !is_same_origin(asked)) {
        return reply(output, "403 Forbidden", PLAIN,
                     "the status page answers only as localhost: use kubectl port-forward\n");
    }
    return wants_page ? reply(output, "200 OK", "text/html; charset=utf-8", site->page)
                      : open_feed(client, asked, output);
}

/* The length up to and with the empty line, or 0. */
static size_t head_length(const rk_buffer *buffer, size_t from) {
    const char *start = rk_buffer_text(buffer) + from;
    const char *end = memmem(start, buffer->length - from, "\r\n\r\n", 4);
    return end ? (size_t)(end - start) + 4 : 0;
}

rk_http_routes_stage rk_http_routes_answer(const rk_http_routes *site, rk_http_routes_client client,
                                           rk_buffer *input, rk_buffer *output) {
    size_t length = head_length(input, 0);
    if (length == 0 && input->length < RK_MAX_HTTP_REQUEST) {
        return RK_HTTP_ROUTES_REQUEST;
    }
    if (length == 0 || length > RK_MAX_HTTP_REQUEST) {
        return reply(output, "431 Request Header Fields Too Large", PLAIN,
                     "the request is over 16 KiB\n");
    }
    char *head = (char *)input->data;
    head[length - 1] = '\0';
    request asked = {0};
    if (strlen(head) != length - 1 || !parse(head, &asked)) {
        return reply(output, "400 Bad Request", PLAIN, "the request is not HTTP/1\n");
    }
    bool head_only = strcmp(asked.method, "HEAD") == 0;
    if (!head_only && strcmp(asked.method, "GET") != 0) {
        return reply(output, "405 Method Not Allowed", PLAIN, "all here is read-only\n");
    }
    size_t start = output->length;
    rk_http_routes_stage stage = route(site, client, &asked, output);
    if (head_only) {
        output->length = start + head_length(output, start);
        output->data[output->length] = '\0';
    }
    rk_buffer_drop(input, length);
    return stage;
}

static void put_frame(rk_buffer *output, uint8_t opcode, const void *bytes, size_t length) {
    int width = length > UINT16_MAX ? 64 : length >= LENGTH_OF_16_BITS ? 16 : 0;
    uint8_t code = width == 64 ? LENGTH_OF_64_BITS : LENGTH_OF_16_BITS;
    rk_put_u8(output, FINAL | opcode);
    rk_put_u8(output, width ? code : (uint8_t)length);
    for (int shift = width - 8; shift >= 0; shift -= 8) {
        rk_put_u8(output, (uint8_t)((uint64_t)length >> shift));
    }
    rk_put_bytes(output, bytes, length);
}

/* A client may ping. Whatever else it says ends the feed. */
rk_http_routes_stage rk_http_routes_answer_frames(rk_buffer *input, rk_buffer *output) {
    while (input->length >= 2) {
        uint8_t *frame = input->data;
        size_t length = frame[1] ^ MASKED;
        if ((frame[0] != (FINAL | PING) && frame[0] != (FINAL | PONG)) ||
            length >= LENGTH_OF_16_BITS) {
            put_frame(output, CLOSE, "\x03\xe8", 2); /* 1000: a normal closure */
            return RK_HTTP_ROUTES_DONE;
        }
        if (input->length < CLIENT_HEADER + length) {
            break;
        }
        for (size_t i = 0; i < length; i++) {
            frame[CLIENT_HEADER + i] ^= frame[2 + i % 4];
        }
        if (frame[0] == (FINAL | PING)) {
            put_frame(output, PONG, frame + CLIENT_HEADER, length);
        }
        rk_buffer_drop(input, CLIENT_HEADER + length);
    }
    return RK_HTTP_ROUTES_FEED;
}

void rk_http_routes_feed(const rk_http_routes *site, uint64_t *cursor, rk_buffer *output) {
    rk_buffer text = {0};
    site->feed(cursor, &text);
    put_frame(output, TEXT, rk_buffer_text(&text), text.length);
    rk_buffer_free(&text);
}
