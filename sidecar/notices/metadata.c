#include "notices/metadata.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "config/values.h"

static size_t on_body(char *bytes, size_t size, size_t count, void *context) {
    rk_metadata *service = context;
    if (service->body.length + size * count > RK_METADATA_MAX_REPLY) {
        return 0;
    }
    rk_put_bytes(&service->body, bytes, size * count);
    return size * count;
}

static size_t on_header(char *bytes, size_t size, size_t count, void *context) {
    static const char name[] = "Date:";
    rk_metadata *service = context;
    char line[64];
    snprintf(line, sizeof line, "%.*s", (int)(size * count), bytes);
    if (strncasecmp(line, name, strlen(name)) == 0) {
        time_t date = curl_getdate(line + strlen(name), NULL);
        service->date = date > 0 ? date : service->date;
    }
    return size * count;
}

static CURLcode perform(rk_metadata *service, const rk_metadata_request *request) {
    CURL *easy = service->easy;
    rk_buffer url = {0};
    rk_put_format(&url, "%s%s", service->origin, request->path);
    struct curl_slist *headers = curl_slist_append(NULL, request->header);
    curl_easy_setopt(easy, CURLOPT_URL, rk_buffer_text(&url));
    curl_easy_setopt(easy, CURLOPT_CUSTOMREQUEST, request->method);
    curl_easy_setopt(easy, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(easy, CURLOPT_PROXY, "");
    curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(easy, CURLOPT_CONNECTTIMEOUT_MS, (long)RK_METADATA_TIMEOUT_MS);
    curl_easy_setopt(easy, CURLOPT_TIMEOUT_MS,
                     request->timeout_ms ? request->timeout_ms : (long)RK_METADATA_TIMEOUT_MS);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, service);
    curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(easy, CURLOPT_HEADERDATA, service);
    CURLcode result = curl_easy_perform(easy);
    if (result == CURLE_OK) {
        curl_easy_getinfo(easy, CURLINFO_RESPONSE_CODE, &service->code);
    }
    curl_easy_reset(easy);
    curl_slist_free_all(headers);
    rk_buffer_free(&url);
    return result;
}

reknit_status rk_metadata_ask(rk_metadata *service, rk_metadata_request request, rk_error *error) {
    service->code = 0;
    service->date = time(NULL);
    rk_buffer_clear(&service->body);
    service->easy = service->easy ? service->easy : curl_easy_init();
    CURLcode result = service->easy ? perform(service, &request) : CURLE_FAILED_INIT;
    if (result != CURLE_OK) {
        return RK_FAIL(error, REKNIT_SYSTEM, "%s: %s", request.path,
                       result == CURLE_WRITE_ERROR ? "the reply is too long"
                                                   : curl_easy_strerror(result));
    }
    return service->code == 200
               ? REKNIT_OK
               : RK_FAIL(error, REKNIT_SYSTEM, "%s: HTTP %ld", request.path, service->code);
}

reknit_status rk_metadata_learn(rk_metadata *service, rk_metadata_request request,
                                rk_error *error) {
    if (service->word[0]) {
        return REKNIT_OK;
    }
    RK_TRY(rk_metadata_ask(service, request, error));
    bool valid = rk_trim(service->word, sizeof service->word, rk_buffer_text(&service->body)) &&
                 service->word[0];
    /* It may go into a header. */
    for (const char *next = service->word; valid && *next; next++) {
        valid = isalnum((unsigned char)*next) || strchr("+/=_-.", *next);
    }
    if (!valid) {
        service->word[0] = '\0';
        return RK_FAIL(error, REKNIT_SYSTEM, "%s: the reply is malformed", request.path);
    }
    return REKNIT_OK;
}

int64_t rk_metadata_ms_until(const rk_metadata *service, time_t when) {
    return when > service->date ? (int64_t)(when - service->date) * 1000 : 0;
}
