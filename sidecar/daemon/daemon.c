#include "daemon/daemon.h"

#include <signal.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <unistd.h>

#include "daemon/engine.h"
#include "daemon/membership.h"
#include "daemon/thread.h"

/* The threads use these until the process ends. */
static rk_credentials credentials;
static rk_mailbox mailbox;
static rk_membership membership;
static rk_engine engine;

/* A leader has a link to every member. */
static void raise_descriptor_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = RK_MAX(limit.rlim_cur, RK_MIN(limit.rlim_max, (rlim_t)8 * RK_MAX_WORKERS));
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

static reknit_status start(const rk_daemon_options *options, rk_error *error) {
    const rk_settings *settings = &options->settings;
    rk_member_config config = {.identity = options->identity,
                               .index = options->index,
                               .workers = settings->workers,
                               .replicas = settings->replicas,
                               .heartbeat_timeout_ms = settings->heartbeat_timeout_ms,
                               .rejoin_timeout_ms = settings->rejoin_timeout_ms};
    rk_identity *identity = &config.identity;
    if (getentropy(&identity->incarnation, sizeof identity->incarnation) != 0) {
        return RK_FAIL_ERRNO(error, "cannot draw a random number");
    }
    identity->incarnation |= 1;
    RK_TRY(rk_credentials_load(&credentials, options->credentials, error));
    RK_TRY(rk_mailbox_open(&mailbox, error));
    RK_TRY(rk_herald_start(options->store, &engine.herald, error));

    rk_mesh_options links = {.host = options->identity.host,
                             .port = identity->data_port,
                             .link_key = credentials.link_key,
                             .timeout_ms = settings->heartbeat_timeout_ms};
    RK_TRY(rk_mesh_open(&links, &engine.mesh, error));
    identity->data_port = rk_mesh_port(engine.mesh);
    engine.pod = options->identity.pod;
    engine.mailbox = membership.mailbox = &mailbox;
    membership.herald = engine.herald;
    RK_TRY(rk_engine_open(&engine, identity->incarnation, settings->memory_bytes, error));
    RK_TRY(rk_channel_listen(options->directory, &engine.listener, error));
    RK_TRY(rk_membership_start(&membership, config, &credentials, options->store, error));
    return rk_thread_start("data", rk_engine_run, &engine, error);
}

reknit_status rk_daemon_run(const rk_daemon_options *options, rk_error *error) {
    sigset_t endings;
    sigemptyset(&endings);
    sigaddset(&endings, SIGTERM);
    sigaddset(&endings, SIGINT);
    pthread_sigmask(SIG_BLOCK, &endings, NULL);
    signal(SIGPIPE, SIG_IGN);
    /* A checkpoint over the file size limit then fails as on a full disk. */
    signal(SIGXFSZ, SIG_IGN);
    raise_descriptor_limit();
    RK_TRY(start(options, error));

    int received;
    sigwait(&endings, &received);
    rk_herald_flush(engine.herald);
    _exit(0); /* exit() would tear OpenSSL down under the other threads */
}
