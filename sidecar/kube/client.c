#include "kube/client.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/text.h"
#include "kube/file.h"
#include "kube/http.h"
#include "kube/pause.h"

#define ALPHANUMERIC "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"

enum {
    MAX_ACCOUNT_FILE = 64 << 10,
    MAX_QUOTED_REPLY = 200,
    DEFAULT_RETRY_AFTER_MS = 1000,
};

struct rk_kube {
    rk_http *http;
    char *account;
    rk_buffer namespace_name;
};

/* Reads one of the account's files, which must hold one word. */
static reknit_status read_word(const rk_kube *kube, const char *name, rk_buffer *word,
                               rk_error *error) {
    static const char spaces[] = " \t\r\n";
    rk_buffer path = {0};
    rk_buffer file = {0};
    rk_put_format(&path, "%s/%s", kube->account, name);
    reknit_status status =
        rk_file_read_at(AT_FDCWD, rk_buffer_text(&path), MAX_ACCOUNT_FILE, &file, error);
    const char *start = rk_buffer_text(&file) + strspn(rk_buffer_text(&file), spaces);
    size_t length = strcspn(start, spaces);
    const char *rest = start + length;
    if (status == REKNIT_OK && (length == 0 || rest[strspn(rest, spaces)])) {
        status = RK_FAIL(error, REKNIT_INVALID, "%s must hold one word", rk_buffer_text(&path));
    }
    rk_put_bytes(word, start, length);
    rk_buffer_free(&file);
    rk_buffer_free(&path);
    return status;
}

static bool is_made_of(const char *text, const char *characters) {
    return text && text[0] && !text[strspn(text, characters)];
}

static reknit_status open_http(rk_kube *kube, rk_error *error) {
    const char *host = getenv("KUBERNETES_SERVICE_HOST");
    const char *port = getenv("KUBERNETES_SERVICE_PORT");
    if (!is_made_of(host, ALPHANUMERIC ".-_:[]") || !is_made_of(port, "0123456789")) {
        return RK_FAIL(error, REKNIT_INVALID,
                       "KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT must give the API's "
                       "address, as they do in a pod, but are \"%s\" and \"%s\"",
                       host ? host : "", port ? port : "");
    }
    bool bare_ipv6 = strchr(host, ':') && host[0] != '[';
    rk_buffer origin = {0};
    rk_buffer ca_file = {0};
    rk_put_format(&origin, bare_ipv6 ? "https://[%s]:%s" : "https://%s:%s", host, port);
    rk_put_format(&ca_file, "%s/ca.crt", kube->account);
    reknit_status status =
        rk_http_open(rk_buffer_text(&origin), rk_buffer_text(&ca_file), &kube->http, error);
    rk_buffer_free(&origin);
    rk_buffer_free(&ca_file);
    return status;
}

reknit_status rk_kube_open(const char *account, rk_kube **kube, rk_error *error) {
    rk_kube *self = rk_allocate(1, sizeof *self);
    self->account = rk_duplicate(account);
    reknit_status status = open_http(self, error);
    if (status == REKNIT_OK) {
        status = read_word(self, "namespace", &self->namespace_name, error);
    }
    if (status != REKNIT_OK) {
        rk_kube_close(self);
        return status;
    }
    *kube = self;
    return REKNIT_OK;
}

void rk_kube_close(rk_kube *kube) {
    if (kube) {
        rk_http_close(kube->http);
        rk_buffer_free(&kube->namespace_name);
        free(kube->account);
        free(kube);
    }
}

const char *rk_kube_namespace(const rk_kube *kube) {
    return rk_buffer_text(&kube->namespace_name);
}

/* Most refusals are a Status object. An overloaded server, or a proxy, sends plain text. */
static reknit_status explain_refusal(const rk_http_reply *raw, rk_error *error) {
    cJSON *status = rk_json_parse(raw->body.data, raw->body.length);
    const char *message = rk_json_text(status, "message");
    size_t length = strlen(message);
    if (length == 0) {
        message = rk_buffer_text(&raw->body);
        length = RK_MIN(strcspn(message, "\r\n"), MAX_QUOTED_REPLY);
    }
    rk_error_set(error, "the Kubernetes API answered %d%s%.*s", raw->code, length ? ": " : "",
                 (int)length, message);
    rk_text_mend(error->text);
    cJSON_Delete(status);
    /* A request that was sent twice may have conflicted with itself. */
    return raw->code == RK_HTTP_CONFLICT && !raw->resent ? REKNIT_MISMATCH : REKNIT_SYSTEM;
}

static reknit_status interpret(const rk_kube_request *request, const rk_http_reply *raw,
                               rk_kube_reply *reply, rk_error *error) {
    if (!rk_http_succeeded(raw->code)) {
        reply->code = raw->code;
        reply->retry_after_ms = raw->retry_after_ms;
        return explain_refusal(raw, error);
    }
    if (!request->receive) {
        reply->body = rk_json_parse(raw->body.data, raw->body.length);
        if (!reply->body) {
            return RK_FAIL(error, REKNIT_SYSTEM, "the Kubernetes API's reply is not JSON");
        }
    }
    reply->code = raw->code;
    return REKNIT_OK;
}

static reknit_status send_once(rk_kube *kube, const rk_kube_request *request, int64_t timeout_ms,
                               rk_kube_reply *reply, rk_error *error) {
    *reply = (rk_kube_reply){0};
    rk_buffer token = {0};
    rk_http_reply raw = {0};
    reknit_status status = REKNIT_SYSTEM;
    if (read_word(kube, "token", &token, error) == REKNIT_OK) {
        status =
            rk_http_exchange(kube->http, request, rk_buffer_text(&token), timeout_ms, &raw, error);
    }
    if (status == REKNIT_OK) {
        status = interpret(request, &raw, reply, error);
    }
    rk_buffer_free(&raw.body);
    rk_buffer_free(&token);
    return status;
}

reknit_status rk_kube_send(rk_kube *kube, const rk_kube_request *request, rk_kube_reply *reply,
                           rk_error *error) {
    RK_ASSERT(request->path[0] == '/');
    int64_t deadline =
        rk_now_ms() + (request->timeout_ms > 0 ? request->timeout_ms : RK_KUBE_TIMEOUT_MS);
    for (;;) {
        reknit_status status = send_once(kube, request, deadline - rk_now_ms(), reply, error);
        int64_t wait_ms = RK_MAX(reply->retry_after_ms, DEFAULT_RETRY_AFTER_MS);
        /* A stream needs all of its time, so its caller does the waiting. */
        bool repeat = reply->code == RK_HTTP_TOO_MANY_REQUESTS && !request->receive &&
                      rk_now_ms() + 2 * wait_ms < deadline;
        if (!repeat || !rk_kube_pause(wait_ms, request->keep_going, request->context)) {
            return status;
        }
    }
}

void rk_kube_put_escaped(rk_buffer *path, const char *text) {
    for (; *text; text++) {
        if (strchr(ALPHANUMERIC "-._~", *text)) {
            rk_put_bytes(path, text, 1);
        } else {
            rk_put_format(path, "%%%02X", (unsigned char)*text);
        }
    }
}

void rk_kube_put_path(rk_buffer *path, const char *api, const char *namespace_name,
                      const char *resource, const char *name) {
    rk_put_format(path, "%s", api);
    if (namespace_name) {
        rk_put_format(path, "/namespaces/");
        rk_kube_put_escaped(path, namespace_name);
    }
    rk_put_format(path, "/%s", resource);
    if (name) {
        rk_put_format(path, "/");
        rk_kube_put_escaped(path, name);
    }
}
