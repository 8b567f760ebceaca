#include "unit/kube/scripted_api.h"

#include <netdb.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/clock.h"
#include "base/memory.h"
#include "base/text.h"
#include "unit/scratch.h"

enum {
    MAX_REQUESTS = 64,
    MAX_CONNECTIONS = 64,
    TRICKLE_BYTES = 7,
    PATH_SIZE = 64,
};

typedef struct {
    int socket;
    pthread_t thread;
} connection;

static struct {
    const api_step *script;
    size_t steps;
    char account[PATH_SIZE];
    SSL_CTX *tls; /* NULL for plain HTTP */
    char port[NI_MAXSERV];
    int listener;
    pthread_t acceptor;
    connection connections[MAX_CONNECTIONS];
    atomic_size_t connection_count;
    pthread_mutex_t lock; /* for the requests */
    bool taken[MAX_REQUESTS];
    rk_buffer requests[MAX_REQUESTS];
    int64_t request_times[MAX_REQUESTS];
    size_t request_count;
} api = {.lock = PTHREAD_MUTEX_INITIALIZER};

static const char *account_path(const char *name) {
    static char path[2 * PATH_SIZE];
    snprintf(path, sizeof path, "%s/%s", api.account, name);
    return path;
}

void api_write_account_file(const char *name, const char *contents) {
    FILE *file = fopen(account_path(name), "we");
    cr_assert(file && fputs(contents, file) >= 0 && fclose(file) == 0);
}

/* Makes a self-signed certificate the account's authority, and gives it to `tls` unless NULL. */
static void issue_certificate(SSL_CTX *tls) {
    EVP_PKEY *key = EVP_PKEY_Q_keygen(NULL, NULL, "EC", "P-256");
    X509 *certificate = X509_new();
    X509_set_version(certificate, X509_VERSION_3);
    X509_gmtime_adj(X509_getm_notBefore(certificate), -3600);
    X509_gmtime_adj(X509_getm_notAfter(certificate), 3600);
    X509_NAME *name = X509_get_subject_name(certificate);
    X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, (const unsigned char *)"api", -1, -1, 0);
    X509_set_issuer_name(certificate, name);
    X509_set_pubkey(certificate, key);
    X509_EXTENSION *hosts =
        X509V3_EXT_conf_nid(NULL, NULL, NID_subject_alt_name, "IP:127.0.0.1,IP:::1");
    cr_assert(X509_add_ext(certificate, hosts, -1) && X509_sign(certificate, key, EVP_sha256()));
    FILE *file = fopen(account_path("ca.crt"), "we");
    cr_assert(file && PEM_write_X509(file, certificate) && fclose(file) == 0);
    if (tls) {
        cr_assert(SSL_CTX_use_certificate(tls, certificate) && SSL_CTX_use_PrivateKey(tls, key));
    }
    X509_EXTENSION_free(hosts);
    X509_free(certificate);
    EVP_PKEY_free(key);
}

void api_distrust(void) {
    issue_certificate(NULL);
}

static bool is_whole(const rk_buffer *request) {
    static const char length_header[] = "Content-Length: ";
    const char *text = rk_buffer_text(request);
    const char *end = strstr(text, "\r\n\r\n");
    const char *length = strstr(text, length_header);
    return end && (!length || strlen(end + 4) >= strtoul(length + strlen(length_header), NULL, 10));
}

static const api_step *take_step(const char *request) {
    static const api_step silent = {.manner = API_SILENT};
    for (size_t i = 0; i < api.steps; i++) {
        if (!api.taken[i] && (!api.script[i].only || strstr(request, api.script[i].only))) {
            api.taken[i] = true;
            return &api.script[i];
        }
    }
    return &silent;
}

/* Returns NULL when the connection has closed. */
static const api_step *take_request(BIO *stream) {
    rk_buffer request = {0};
    while (!is_whole(&request)) {
        char piece[4096];
        int length = BIO_read(stream, piece, sizeof piece);
        if (length <= 0) {
            rk_buffer_free(&request);
            return NULL;
        }
        rk_put_bytes(&request, piece, (size_t)length);
    }
    pthread_mutex_lock(&api.lock);
    size_t index = api.request_count++;
    RK_ASSERT(index < MAX_REQUESTS);
    api.requests[index] = request;
    api.request_times[index] = rk_now_ms();
    const api_step *step = take_step(rk_buffer_text(&request));
    pthread_mutex_unlock(&api.lock);
    return step;
}

static bool flush(BIO *stream, rk_buffer *out) {
    bool sent = BIO_write(stream, out->data, (int)out->length) > 0;
    rk_buffer_free(out);
    return sent;
}

static bool send_chunk(BIO *stream, const char *bytes, size_t length) {
    rk_buffer out = {0};
    rk_put_format(&out, "%zx\r\n%.*s\r\n", length, (int)length, bytes);
    return flush(stream, &out);
}

static void send_chunks(BIO *stream, const char *body, api_manner manner) {
    size_t length = strlen(body);
    while (manner == API_ENDLESS && send_chunk(stream, body, length)) {
    }
    for (size_t at = 0; at < length; at += TRICKLE_BYTES) {
        if (!send_chunk(stream, body + at, RK_MIN(length - at, TRICKLE_BYTES))) {
            return;
        }
        rk_sleep_ms(1);
    }
    if (manner == API_TRICKLE) {
        send_chunk(stream, "", 0);
    }
}

static void answer(BIO *stream, const api_step *step) {
    char *body = rk_duplicate(step->body);
    for (char *quote = strchr(body, '\''); quote; quote = strchr(quote, '\'')) {
        *quote = '"';
    }
    rk_buffer out = {0};
    rk_put_format(&out, "HTTP/1.1 %d Scripted\r\n", step->code);
    if (step->header) {
        rk_put_format(&out, "%s\r\n", step->header);
    }
    if (step->manner == API_WHOLE) {
        rk_put_format(&out, "Content-Length: %zu\r\n\r\n%s", strlen(body), body);
        flush(stream, &out);
    } else {
        rk_put_format(&out, "Transfer-Encoding: chunked\r\n\r\n");
        flush(stream, &out);
        send_chunks(stream, body, step->manner);
    }
    free(body);
}

static void *serve(void *argument) {
    const connection *client = argument;
    BIO *stream = BIO_new_socket(client->socket, BIO_NOCLOSE);
    stream = api.tls ? BIO_push(BIO_new_ssl(api.tls, 0), stream) : stream;
    const api_step *step = take_request(stream);
    for (; step && step->manner != API_HANG_UP; step = take_request(stream)) {
        if (step->manner != API_SILENT) {
            answer(stream, step);
        }
    }
    BIO_ssl_shutdown(stream);
    BIO_free_all(stream);
    shutdown(client->socket, SHUT_RDWR);
    return NULL;
}

static void *accept_all(void *unused) {
    int socket;
    while ((socket = accept4(api.listener, NULL, NULL, SOCK_CLOEXEC)) >= 0) {
        RK_ASSERT(api.connection_count < MAX_CONNECTIONS);
        connection *client = &api.connections[api.connection_count++];
        client->socket = socket;
        pthread_create(&client->thread, NULL, serve, client);
    }
    return unused;
}

static void listen_on(const char *host) {
    struct addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
    struct addrinfo *address;
    cr_assert_eq(getaddrinfo(host, "0", &hints, &address), 0);
    api.listener = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    bool bound =
        api.listener >= 0 && bind(api.listener, address->ai_addr, address->ai_addrlen) == 0;
    if (!bound && address->ai_family == AF_INET6) {
        freeaddrinfo(address);
        cr_skip_test("this machine has no IPv6 loopback address");
        return;
    }
    cr_assert(bound && listen(api.listener, MAX_CONNECTIONS) == 0);
    cr_assert_eq(getsockname(api.listener, address->ai_addr, &address->ai_addrlen), 0);
    getnameinfo(address->ai_addr, address->ai_addrlen, NULL, 0, api.port, sizeof api.port,
                NI_NUMERICSERV);
    freeaddrinfo(address);
}

static void play(const api_step *script, size_t steps) {
    signal(SIGPIPE, SIG_IGN);
    cr_assert_leq(steps, MAX_REQUESTS);
    api.script = script;
    api.steps = steps;
    cr_assert_eq(pthread_create(&api.acceptor, NULL, accept_all, NULL), 0);
}

const char *api_start_plain(const api_step *script, size_t steps) {
    static char origin[64];
    listen_on("127.0.0.1");
    play(script, steps);
    snprintf(origin, sizeof origin, "http://127.0.0.1:%s", api.port);
    return origin;
}

const char *api_start(const char *host, const api_step *script, size_t steps) {
    listen_on(host);
    setenv("KUBERNETES_SERVICE_HOST", host, 1);
    setenv("KUBERNETES_SERVICE_PORT", api.port, 1);
    rk_text_copy(api.account, sizeof api.account, "/tmp/reknit-account-XXXXXX");
    cr_assert(mkdtemp(api.account));
    api_write_account_file("namespace", "lab");
    api_write_account_file("token", "first-token");
    api.tls = SSL_CTX_new(TLS_server_method());
    issue_certificate(api.tls);
    play(script, steps);
    return api.account;
}

void api_stop(void) {
    if (!api.script) {
        return;
    }
    shutdown(api.listener, SHUT_RDWR);
    pthread_join(api.acceptor, NULL);
    close(api.listener);
    for (size_t i = 0; i < api.connection_count; i++) {
        shutdown(api.connections[i].socket, SHUT_RDWR);
        pthread_join(api.connections[i].thread, NULL);
        close(api.connections[i].socket);
    }
    for (size_t i = 0; i < api.request_count; i++) {
        rk_buffer_free(&api.requests[i]);
    }
    api.script = NULL;
    if (api.tls) {
        SSL_CTX_free(api.tls);
        remove_scratch(api.account);
    }
}

size_t api_request_count(void) {
    pthread_mutex_lock(&api.lock);
    size_t count = api.request_count;
    pthread_mutex_unlock(&api.lock);
    return count;
}

size_t api_connection_count(void) {
    return api.connection_count;
}

const char *api_request(size_t index) {
    cr_assert_lt(index, api_request_count());
    return rk_buffer_text(&api.requests[index]);
}

int64_t api_request_time_ms(size_t index) {
    cr_assert_lt(index, api_request_count());
    return api.request_times[index];
}
