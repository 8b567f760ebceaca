#include "daemon/daemon.h"

#include <malloc.h>
#include <poll.h>
#include <signal.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "base/thread.h"
#include "disk/owner.h"
#include "engine/engine.h"
#include "membership/membership_thread.h"
#include "notices/cloud.h"
#include "shm/channel.h"
#include "telemetry/status_server.h"

enum {
    SIGTERM_NOTICE_MS = 30000
};

/* The threads use these until the process ends. */
static rk_credentials credentials;
static rk_disk disk;
static rk_mailbox mailbox;
static rk_membership membership;
static rk_engine_options data;
static rk_engine *engine;

/* A leader has a link to every member. */
static void raise_descriptor_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = RK_MAX(limit.rlim_cur, RK_MIN(limit.rlim_max, (rlim_t)8 * RK_MAX_WORKERS));
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

static void post_cloud_notice(void *context, const rk_notice *notice) {
    rk_mailbox_post_notice(context, RK_NOTICE_FROM_CLOUD, notice, INT64_MAX);
}

static void *watch_cloud(void *argument) {
    (void)argument;
    rk_cloud_watch(data.settings->cloud_notices, post_cloud_notice, &mailbox);
}

static rk_policy policy_of(const rk_settings *settings) {
    return (rk_policy){.replicas = settings->replicas,
                       .min_workers =
                           settings->min_workers ? settings->min_workers : settings->workers,
                       .has_checkpoint_dir = settings->checkpoint_dir[0] != '\0',
                       .verify_replay = settings->verify_replay};
}

static reknit_status start(const rk_daemon_options *options, rk_error *error) {
    const rk_settings *settings = &options->settings;
    rk_member_config config = {.identity = options->identity,
                               .index = options->index,
                               .workers = settings->workers,
                               .policy = policy_of(settings),
                               .shrink_after_ms = settings->shrink_after_ms,
                               .heartbeat_timeout_ms = settings->heartbeat_timeout_ms,
                               .rejoin_timeout_ms = settings->rejoin_timeout_ms,
                               .stall_timeout_ms = settings->stall_timeout_ms,
                               .processes = settings->processes};
    rk_identity *identity = &config.identity;
    if (getentropy(&identity->incarnation, sizeof identity->incarnation) != 0) {
        return RK_FAIL_ERRNO(error, "cannot draw a random number");
    }
    identity->incarnation |= 1;
    RK_TRY(rk_log_start_writer(error));
    RK_TRY(rk_credentials_load(&credentials, options->credentials, error));
    RK_TRY(rk_mailbox_open(&mailbox, error));
    RK_TRY(rk_events_start(options->store, &data.events, error));

    rk_mesh_options links = {.host = options->identity.host,
                             .port = identity->data_port,
                             .link_key = credentials.link_key,
                             .timeout_ms = settings->heartbeat_timeout_ms,
                             .encryption = settings->encryption};
    RK_TRY(rk_mesh_open(&links, &data.mesh, error));
    identity->data_port = rk_mesh_port(data.mesh);
    data.pod = options->identity.pod;
    data.mailbox = membership.mailbox = &mailbox;
    membership.events = data.events;
    data.settings = settings;
    membership.processes = RK_MAX(settings->processes, 1);
    disk = (rk_disk){settings->checkpoint_dir,
                     rk_disk_job_identity(credentials.link_key, RK_LINK_KEY_SIZE)};
    membership.job_name = options->job_name;
    data.disk = membership.disk = &disk;
    data.directory = options->directory;
    data.in_cluster = options->in_cluster;
    data.incarnation = identity->incarnation;
    RK_TRY(rk_engine_open(&data, &engine, error));
    RK_TRY(rk_membership_start(&membership, config, &credentials, options->store, error));
    if (settings->cloud_notices != RK_CLOUD_OFF) {
        RK_TRY(rk_thread_start("cloud", watch_cloud, NULL, error));
    }
    if (options->http_port >= 0) {
        RK_TRY(rk_status_server_start(&options->identity, (uint16_t)options->http_port, error));
    }
    return rk_thread_start("data", rk_engine_run, engine, error);
}

/* By the socket, as a preStop hook's comes. Returns at the answer, or at another signal. */
static void give_notice(const char *directory, int signals) {
    rk_packet packet = {.kind = RK_PACKET_NOTICE, .value = SIGTERM_NOTICE_MS, .text = "sigterm"};
    rk_error error;
    int channel;
    if (rk_channel_connect(directory, &channel, &error) == REKNIT_OK &&
        rk_channel_send(channel, &packet, &error) == REKNIT_OK) {
        struct pollfd either[] = {{channel, POLLIN, 0}, {signals, POLLIN, 0}};
        poll(either, RK_COUNT(either), SIGTERM_NOTICE_MS);
    }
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
    /* Large buffers go back to the kernel when freed. Left alone, glibc raises this threshold to
     * the size of the largest so far, and then keeps that much for each thread. */
    mallopt(M_MMAP_THRESHOLD, 128 * 1024);
    RK_TRY(start(options, error));

    int received;
    sigwait(&endings, &received);
    if (received == SIGTERM) {
        give_notice(options->directory, signalfd(-1, &endings, SFD_CLOEXEC));
    }
    rk_scanner_leave(membership.scanner);
    rk_events_flush(data.events);
    _exit(0); /* exit() would tear OpenSSL down under the other threads */
}
