#include "webhook/server.h"

#include <criterion/criterion.h>
#include <curl/curl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/memory.h"
#include "common/edit.h"
#include "common/metrics.h"
#include "net/certificate.h"
#include "support.h"
#include "unit/scratch.h"

#define BLOB(buffer) (&(struct curl_blob){(buffer).data, (buffer).length, CURL_BLOB_COPY})

typedef struct {
    rk_buffer certificate;
    rk_buffer key;
} keypair;

static char directory[] = "/tmp/reknit-webhook-XXXXXX";
static keypair first, second;
static const keypair *presented; /* by the client, or NULL */
static rk_server *server;
static _Thread_local rk_buffer body;
static rk_error error;

/* Removes the file if `contents` is NULL. */
static void replace_file(const char *name, const rk_buffer *contents) {
    char path[64];
    snprintf(path, sizeof path, "%s/%s", directory, name);
    unlink(path);
    if (contents) {
        FILE *file = fopen(path, "w");
        cr_assert_not_null(file);
        fputs(rk_buffer_text(contents), file);
        fclose(file);
    }
}

static void create_keypair(const char *name, keypair *pair) {
    cr_assert_eq(
        rk_certificate_create(name, "IP:127.0.0.1", &pair->certificate, &pair->key, &error),
        REKNIT_OK);
}

static void start(void) {
    cr_assert_not_null(mkdtemp(directory));
    create_keypair("first", &first);
    create_keypair("second", &second);
    replace_file("tls.crt", &first.certificate);
    replace_file("tls.key", &first.key);
    rk_server_options options = {
        .address = "127.0.0.1", .tls_dir = directory, .admission = ADMISSION};
    cr_assert_eq(rk_server_start(&options, &server, &error), REKNIT_OK, "%s", error.text);
}

static void stop(void) {
    rk_server_stop(server);
    remove_scratch(directory);
}

TestSuite(server, .init = start, .fini = stop);

static size_t collect(char *bytes, size_t size, size_t count, void *buffer) {
    rk_put_bytes(buffer, bytes, size * count);
    return size * count;
}

/* Gives the HTTP status, or 0 if there was no reply, and fills `body`. */
static long request(const keypair *trusted, const char *path, const char *posted,
                    const char *header) {
    char url[64];
    snprintf(url, sizeof url, "https://127.0.0.1:%d%s", rk_server_port(server), path);
    struct curl_slist *headers = curl_slist_append(NULL, "Expect:");
    headers = header ? curl_slist_append(headers, header) : headers;
    CURL *curl = curl_easy_init();
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_PROXY, "");
    curl_easy_setopt(curl, CURLOPT_CAINFO_BLOB, BLOB(trusted->certificate));
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, 60L);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, collect);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &body);
    if (posted) {
        curl_easy_setopt(curl, CURLOPT_POSTFIELDS, posted);
    }
    if (presented) {
        curl_easy_setopt(curl, CURLOPT_SSLCERT_BLOB, BLOB(presented->certificate));
        curl_easy_setopt(curl, CURLOPT_SSLKEY_BLOB, BLOB(presented->key));
    }
    rk_buffer_clear(&body);
    long code = 0;
    if (curl_easy_perform(curl) == CURLE_OK) {
        curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &code);
    }
    curl_easy_cleanup(curl);
    curl_slist_free_all(headers);
    return code;
}

Test(server, carries_megabytes_both_ways) {
    const size_t size = 2 << 20;
    char *script = rk_allocate(size + 1, 1);
    memset(script, 'x', size);
    cJSON *pod = json("{'metadata':{'annotations':{'reknit.dev/enabled':'1'}," OWNED "}}");
    rk_put_texts(rk_edit_named(rk_edit_object(pod, "spec"), "containers", "trainer"), "command",
                 RK_TEXTS("sh", "-c", script));
    free(script);
    rk_buffer review = {0};
    rk_json_print(&review, review_of("Pod", pod));

    cr_assert_eq(request(&first, "/admit?timeout=15s", rk_buffer_text(&review), NULL), 200);
    cr_assert_gt(body.length, size);
    expect_json(kept(rk_json_parse(body.data, body.length)),
                kept(rk_admit(&ADMISSION, review_of("Pod", pod))));
    rk_buffer_free(&review);
}

Test(server, refuses_bad_requests_and_goes_on) {
    cr_assert_eq(request(&first, "/admit", "{\"kind\":", NULL), 400);
    cr_assert_eq(request(&first, "/admit", "", NULL), 411);
    cr_assert_eq(request(&first, "/admit", "", "Content-Length: 8388609"), 413);
    cr_assert_eq(request(&first, "/admit", NULL, NULL), 404);
    cr_assert_eq(request(&first, "/healthz", NULL, NULL), 200);
}

Test(server, counts_admissions_and_knows_when_its_certificate_expires) {
    const char *pods[] = {"{}", "{'metadata':{'annotations':{'reknit.dev/enabled':'maybe'}}}"};
    for (size_t i = 0; i < RK_COUNT(pods); i++) {
        rk_buffer review = {0};
        rk_json_print(&review, review_of("Pod", json("%s", pods[i])));
        cr_assert_eq(request(&first, "/admit", rk_buffer_text(&review), NULL), 200);
        rk_buffer_free(&review);
    }
    cr_assert_eq(request(&first, "/admit", "{}", NULL), 400);
    rk_metrics_describe_operator(&body);
    const char *text = rk_buffer_text(&body);
    cr_expect(strstr(text, "admissions_total{outcome=\"allowed\"} 1\n"), "%s", text);
    cr_expect(strstr(text, "admissions_total{outcome=\"refused\"} 1\n"), "%s", text);
    cr_expect(strstr(text, "admissions_total{outcome=\"malformed\"} 1\n"), "%s", text);
    cr_expect(strstr(text, "admission_duration_seconds_count 3\n"), "%s", text);
    const char *expiry = strstr(text, "\nreknit_operator_certificate_expiry");
    cr_expect_gt(strtoll(strchr(expiry, ' '), NULL, 10), time(NULL) + 3600);
}

Test(server, follows_its_certificate_but_never_to_half_a_pair) {
    cr_assert_eq(request(&second, "/healthz", NULL, NULL), 0);
    replace_file("tls.crt", &second.certificate);
    cr_assert_eq(request(&first, "/healthz", NULL, NULL), 200);
    replace_file("tls.key", NULL);
    cr_assert_eq(request(&first, "/healthz", NULL, NULL), 200);
    replace_file("tls.key", &second.key);
    cr_assert_eq(request(&second, "/healthz", NULL, NULL), 200);
    cr_assert_eq(request(&first, "/healthz", NULL, NULL), 0);
}

static reknit_status restart_trusting(const rk_buffer *authority, const char *name) {
    char path[64];
    snprintf(path, sizeof path, "%s/ca.crt", directory);
    replace_file("ca.crt", authority);
    rk_server_stop(server);
    server = NULL;
    rk_server_options options = {"127.0.0.1", 0, directory, ADMISSION, path, name, NULL};
    return rk_server_start(&options, &server, &error);
}

static void expect_answer(const keypair *client, long code, const char *words) {
    presented = client;
    cr_expect_eq(request(&first, "/healthz", NULL, NULL), 200);
    rk_buffer review = {0};
    rk_json_print(&review, review_of("Pod", json("{}")));
    cr_expect_eq(request(&first, "/admit", rk_buffer_text(&review), NULL), code, "for %s", words);
    cr_expect(strstr(rk_buffer_text(&body), words), "%s", rk_buffer_text(&body));
    rk_buffer_free(&review);
}

Test(server, takes_reviews_only_with_the_right_client_certificate) {
    static keypair namesake;
    create_keypair("second", &namesake);
    cr_assert_eq(restart_trusting(&second.certificate, "second"), REKNIT_OK, "%s", error.text);
    expect_answer(NULL, 403, "got none");
    expect_answer(&first, 403, "does not trust");
    expect_answer(&namesake, 403, "does not trust");
    expect_answer(&second, 200, "allowed");

    cr_assert_eq(restart_trusting(&second.certificate, "secon"), REKNIT_OK);
    expect_answer(&second, 403, "another common name");
    cr_assert_eq(restart_trusting(&second.certificate, NULL), REKNIT_OK);
    expect_answer(&second, 200, "allowed");
    rk_metrics_describe_operator(&body);
    cr_expect(strstr(rk_buffer_text(&body), "admissions_total{outcome=\"untrusted\"} 4\n"));
}

Test(server, does_not_start_without_the_callers_ca_that_it_was_given) {
    const rk_buffer *contents[] = {NULL, &second.key};
    for (size_t i = 0; i < RK_COUNT(contents); i++) {
        cr_assert_eq(restart_trusting(contents[i], NULL), REKNIT_INVALID);
        cr_expect(strstr(error.text, "ca.crt"), "%s", error.text);
    }
}

static sem_t slow_read_began, slow_read_may_end;

static reknit_status assign_slowly(rk_kube *kube, const rk_new_pod *new_pod, cJSON **ring,
                                   int64_t *index, rk_error *failure) {
    if (rk_json_is(new_pod->pod, "metadata.name", "slow")) {
        sem_post(&slow_read_began);
        sem_wait(&slow_read_may_end);
    }
    return ADMISSION.assign_ring(kube, new_pod, ring, index, failure);
}

static void *admit(void *review) {
    bool patched = request(&first, "/admit", review, NULL) == 200 &&
                   strstr(rk_buffer_text(&body), "JSONPatch");
    rk_buffer_free(&body);
    return patched ? review : NULL;
}

static char *review_of_pod(const char *name) {
    return cJSON_PrintUnformatted(review_of(
        "Pod", json("{'metadata':{'name':'%s','annotations':{'reknit.dev/enabled':'1'}," OWNED
                    "},'spec':{'containers':[{'name':'t'}]}}",
                    name)));
}

Test(server, admits_a_pod_while_the_api_keeps_another_waiting) {
    sem_init(&slow_read_began, 0, 0);
    sem_init(&slow_read_may_end, 0, 0);
    rk_server_stop(server);
    rk_server_options options = {
        .address = "127.0.0.1", .tls_dir = directory, .admission = ADMISSION};
    options.admission.assign_ring = assign_slowly;
    cr_assert_eq(rk_server_start(&options, &server, &error), REKNIT_OK);
    char *slow = review_of_pod("slow");
    char *quick = review_of_pod("quick");
    pthread_t thread;
    cr_assert_eq(pthread_create(&thread, NULL, admit, slow), 0);
    sem_wait(&slow_read_began);
    cr_expect_not_null(admit(quick));
    sem_post(&slow_read_may_end);
    void *admitted = NULL;
    pthread_join(thread, &admitted);
    cr_expect_not_null(admitted);
    free(slow);
    free(quick);
}
