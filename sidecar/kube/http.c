#include "kube/http.h"

#include <curl/curl.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/text.h"

enum {
    POLL_MS = 200,
    KEEP_ALIVE_IDLE_S = 15,
    KEEP_ALIVE_INTERVAL_S = 3,
    MAX_RETRY_AFTER_S = 60,
};

struct rk_http {
    CURLM *multi; /* keeps the connection, and lets a transfer be abandoned at any time */
    CURL *easy;
    char *origin;
    char *ca_file;
};

typedef struct {
    const rk_kube_request *request;
    rk_http_reply *reply;
    size_t searched; /* this much of the body holds no newline */
    int times_sent;
    bool too_large;
    char cause[CURL_ERROR_SIZE];
} exchange;

reknit_status rk_http_open(const char *origin, const char *ca_file, rk_http **http,
                           rk_error *error) {
    rk_http *self = rk_allocate(1, sizeof *self);
    /* The first call also sets the library up. */
    self->easy = curl_easy_init();
    self->multi = curl_multi_init();
    self->origin = rk_duplicate(origin);
    self->ca_file = rk_duplicate(ca_file);
    if (!self->easy || !self->multi) {
        rk_http_close(self);
        return RK_FAIL(error, REKNIT_SYSTEM, "cannot start libcurl");
    }
    *http = self;
    return REKNIT_OK;
}

void rk_http_close(rk_http *http) {
    if (http) {
        curl_easy_cleanup(http->easy);
        curl_multi_cleanup(http->multi);
        free(http->origin);
        free(http->ca_file);
        free(http);
    }
}

bool rk_http_succeeded(int code) {
    return code >= 200 && code < 300;
}

static size_t on_bytes(char *bytes, size_t size, size_t count, void *context) {
    exchange *current = context;
    size_t length = size * count;
    if (current->reply->body.length + length > RK_KUBE_MAX_REPLY) {
        current->too_large = true;
        return 0;
    }
    rk_put_bytes(&current->reply->body, bytes, length);
    return length;
}

static int on_sending(void *context, char *remote, char *local, int remote_port, int local_port) {
    (void)remote, (void)local, (void)remote_port, (void)local_port;
    exchange *current = context;
    current->reply->resent = ++current->times_sent > 1;
    return CURL_PREREQFUNC_OK;
}

static void set_connection_options(const rk_http *http) {
    CURL *easy = http->easy;
    curl_easy_setopt(easy, CURLOPT_PROXY, "");
    curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(easy, CURLOPT_USERAGENT, "reknit/" REKNIT_VERSION);
    /* With HTTP/2, a request that timed out would leave its dead connection to the next. */
    curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(easy, CURLOPT_SSLVERSION, (long)CURL_SSLVERSION_TLSv1_2);
    curl_easy_setopt(easy, CURLOPT_CAINFO, http->ca_file);
    curl_easy_setopt(easy, CURLOPT_CAPATH, NULL);
#if CURL_AT_LEAST_VERSION(7, 87, 0)
    /* The cluster's authority can be rotated. */
    curl_easy_setopt(easy, CURLOPT_CA_CACHE_TIMEOUT, 0L);
#endif
    curl_easy_setopt(easy, CURLOPT_CONNECTTIMEOUT_MS, (long)RK_KUBE_TIMEOUT_MS);
    curl_easy_setopt(easy, CURLOPT_TCP_KEEPALIVE, 1L);
    curl_easy_setopt(easy, CURLOPT_TCP_KEEPIDLE, (long)KEEP_ALIVE_IDLE_S);
    curl_easy_setopt(easy, CURLOPT_TCP_KEEPINTVL, (long)KEEP_ALIVE_INTERVAL_S);
}

static void set_request_options(const rk_http *http, exchange *current) {
    CURL *easy = http->easy;
    const rk_kube_request *request = current->request;
    rk_buffer text = {0};
    rk_put_format(&text, "%s%s", http->origin, request->path);
    curl_easy_setopt(easy, CURLOPT_URL, rk_buffer_text(&text));
    curl_easy_setopt(easy, CURLOPT_PATH_AS_IS, 1L);
    curl_easy_setopt(easy, CURLOPT_CUSTOMREQUEST, request->method ? request->method : "GET");
    if (request->body) {
        rk_buffer_clear(&text);
        rk_json_print(&text, request->body);
        curl_easy_setopt(easy, CURLOPT_COPYPOSTFIELDS, rk_buffer_text(&text));
    }
    rk_buffer_free(&text);
    curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, current->cause);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, on_bytes);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, current);
    curl_easy_setopt(easy, CURLOPT_PREREQFUNCTION, on_sending);
    curl_easy_setopt(easy, CURLOPT_PREREQDATA, current);
}

static struct curl_slist *add_header(struct curl_slist *headers, const char *start,
                                     const char *value) {
    rk_buffer line = {0};
    rk_put_format(&line, "%s%s", start, value);
    headers = curl_slist_append(headers, rk_buffer_text(&line));
    RK_ASSERT(headers);
    rk_buffer_free(&line);
    return headers;
}

static struct curl_slist *make_headers(const rk_kube_request *request, const char *token) {
    static const char json[] = "application/json";
    struct curl_slist *headers = add_header(NULL, "Authorization: Bearer ", token);
    headers = add_header(headers, "Accept: ", request->accept ? request->accept : json);
    if (request->body) {
        const char *type = request->content_type ? request->content_type : json;
        headers = add_header(headers, "Content-Type: ", type);
        /* Saves the round trip that libcurl makes before a large body. */
        headers = add_header(headers, "Expect:", "");
    }
    return headers;
}

/* Hands over the whole lines that have come. Returns false if the receiver has had enough. */
static bool deliver_lines(exchange *current) {
    const rk_kube_request *request = current->request;
    rk_buffer *body = &current->reply->body;
    size_t start = 0;
    bool wanted = true;
    for (size_t end = current->searched; wanted && end < body->length; end++) {
        if (body->data[end] == '\n') {
            cJSON *value = rk_json_parse(body->data + start, end - start);
            wanted = end == start || request->receive(request->context, value);
            cJSON_Delete(value);
            start = end + 1;
        }
    }
    rk_buffer_drop(body, start);
    current->searched = body->length;
    return wanted;
}

static CURLcode transfer(const rk_http *http, exchange *current) {
    const rk_kube_request *request = current->request;
    while (!request->keep_going || request->keep_going(request->context)) {
        int running = 0;
        if (curl_multi_perform(http->multi, &running) != CURLM_OK) {
            return CURLE_FAILED_INIT;
        }
        long code = 0;
        curl_easy_getinfo(http->easy, CURLINFO_RESPONSE_CODE, &code);
        current->reply->code = (int)code;
        if (request->receive && rk_http_succeeded((int)code) && !deliver_lines(current)) {
            return CURLE_OK;
        }
        if (!running) {
            int left;
            const CURLMsg *message = curl_multi_info_read(http->multi, &left);
            return message ? message->data.result : CURLE_FAILED_INIT;
        }
        if (curl_multi_poll(http->multi, NULL, 0, POLL_MS, NULL) != CURLM_OK) {
            return CURLE_FAILED_INIT;
        }
    }
    return CURLE_ABORTED_BY_CALLBACK;
}

reknit_status rk_http_exchange(rk_http *http, const rk_kube_request *request, const char *token,
                               int64_t timeout_ms, rk_http_reply *reply, rk_error *error) {
    exchange current = {.request = request, .reply = reply};
    struct curl_slist *headers = make_headers(request, token);
    set_connection_options(http);
    set_request_options(http, &current);
    curl_easy_setopt(http->easy, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(http->easy, CURLOPT_TIMEOUT_MS, (long)RK_MAX(timeout_ms, 1));

    bool added = curl_multi_add_handle(http->multi, http->easy) == CURLM_OK;
    CURLcode result = added ? transfer(http, &current) : CURLE_FAILED_INIT;
    curl_off_t seconds = 0;
    curl_easy_getinfo(http->easy, CURLINFO_RETRY_AFTER, &seconds);
    reply->retry_after_ms = seconds > 0 ? RK_MIN(seconds, MAX_RETRY_AFTER_S) * 1000 : 0;
    curl_multi_remove_handle(http->multi, http->easy);
    curl_easy_reset(http->easy);
    curl_slist_free_all(headers);

    if (current.too_large) {
        return RK_FAIL(error, REKNIT_SYSTEM, "the Kubernetes API's reply is over %s",
                       rk_text_bytes(RK_KUBE_MAX_REPLY).text);
    }
    if (result != CURLE_OK) {
        return RK_FAIL(error, REKNIT_SYSTEM, "no answer from the Kubernetes API at %s: %s",
                       http->origin, current.cause[0] ? current.cause : curl_easy_strerror(result));
    }
    return REKNIT_OK;
}
