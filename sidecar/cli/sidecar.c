#include <arpa/inet.h>
#include <stdlib.h>

#include "base/text.h"
#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/install.h"
#include "cli/process.h"
#include "daemon/daemon.h"

typedef struct {
    rk_daemon_options daemon;
    const char *ring;
    const char *account;
    const char *roster_directory;
    bool install;
} sidecar_options;

static void read_variable(const rk_syntax *syntax, const char *name, char *to, size_t size) {
    const char *value = getenv(name);
    if (!value || !value[0]) {
        rk_usage_error(syntax, "the environment must give %s", name);
    }
    if (!rk_text_copy(to, size, value)) {
        rk_usage_error(syntax, "%s is longer than %zu bytes", name, size - 1);
    }
}

static void read_identity(const rk_syntax *syntax, rk_identity *identity) {
    read_variable(syntax, "REKNIT_POD_NAME", identity->pod, sizeof identity->pod);
    read_variable(syntax, "REKNIT_POD_UID", identity->pod_uid, sizeof identity->pod_uid);
    read_variable(syntax, "REKNIT_POD_IP", identity->host, sizeof identity->host);
    read_variable(syntax, "REKNIT_NODE_NAME", identity->node, sizeof identity->node);
    struct in6_addr address;
    if (inet_pton(AF_INET, identity->host, &address) != 1 &&
        inet_pton(AF_INET6, identity->host, &address) != 1) {
        rk_usage_error(syntax, "REKNIT_POD_IP is \"%s\", but must be an IPv4 or IPv6 address",
                       identity->host);
    }
}

/* A pod whose index is past the last slot is a spare. */
static void settle_index(const rk_syntax *syntax, rk_daemon_options *daemon) {
    const char *index = getenv("REKNIT_POD_INDEX");
    if (daemon->index == RK_NO_SLOT && index && index[0] &&
        !rk_read_number(index, INT_MAX, &daemon->index)) {
        rk_usage_error(syntax, "REKNIT_POD_INDEX is \"%s\", but must be a whole number", index);
    }
    if (daemon->index >= (int)daemon->settings.workers) {
        daemon->index = RK_NO_SLOT;
    }
}

/* As the daemon takes it: 0 for any, and -1 for none. */
static int choose_http_port(const sidecar_options *options) {
    int port = options->daemon.settings.http_port;
    if (port == 0) {
        return options->ring ? RK_USUAL_HTTP_PORT : RK_PORT_OFF;
    }
    return port == RK_PORT_ANY ? 0 : port;
}

static void check_options(const rk_syntax *syntax, const sidecar_options *options) {
    if (options->daemon.settings.workers == 0) {
        rk_usage_error(syntax, "--workers is missing");
    }
    if (!options->daemon.credentials) {
        rk_usage_error(syntax, "--credentials is missing");
    }
    bool in_cluster = options->ring && options->account && !options->roster_directory;
    bool on_disk = options->roster_directory && !options->ring && !options->account;
    if (!in_cluster && !on_disk) {
        rk_usage_error(syntax, "give either --ring with --account, or --roster-dir");
    }
}

static void parse(char **arguments, sidecar_options *options) {
    rk_daemon_options *daemon = &options->daemon;
    int control_port = 0;
    int data_port = 0;
    const rk_flag flags[] = {
        {"dir", "DIR", "shared with the trainer (default $REKNIT_DIR, then /reknit)",
         .text = &daemon->directory},
        {"credentials", "DIR", "holds the files of the job's Secret", .text = &daemon->credentials},
        {"ring", "NAME", "the Ring that keeps the roster", .text = &options->ring},
        {"account", "DIR", "holds a service account's token, ca.crt and namespace",
         .text = &options->account},
        {"roster-dir", "DIR", "keeps the roster, in place of a Ring",
         .text = &options->roster_directory},
        {"control-port", "N", "(default: any)", .number = &control_port, .most = UINT16_MAX},
        {"data-port", "N", "(default: any)", .number = &data_port, .most = UINT16_MAX},
        {"index", "N", "the slot to ask for (default $REKNIT_POD_INDEX)", .number = &daemon->index,
         .most = INT_MAX},
        {"install", NULL, "first copy reknit-exec, libreknit.so and the Python package into --dir",
         .present = &options->install},
        {0}};
    const rk_syntax syntax = {
        .command = "sidecar",
        .usage = "--workers N --credentials DIR (--ring NAME --account DIR | --roster-dir DIR)",
        .summary = "Serves one worker. SIGTERM is a notice of 30 s. The environment must give\n"
                   "REKNIT_POD_NAME, REKNIT_POD_UID, REKNIT_POD_IP and REKNIT_NODE_NAME.",
        .flags = flags,
        .settings = &daemon->settings,
        .place = RK_IN_SIDECAR};
    rk_flags_parse(&syntax, arguments);
    check_options(&syntax, options);
    read_identity(&syntax, &daemon->identity);
    settle_index(&syntax, daemon);
    daemon->in_cluster = options->ring != NULL;
    daemon->http_port = choose_http_port(options);
    daemon->identity.control_port = (uint16_t)control_port;
    daemon->identity.data_port = (uint16_t)data_port;
}

static reknit_status serve(sidecar_options *options, rk_error *error) {
    rk_daemon_options *daemon = &options->daemon;
    if (options->install) {
        RK_TRY(rk_installation_copy(daemon->directory, error));
    }
    if (options->ring) {
        RK_TRY(rk_store_open_ring(options->account, options->ring, &daemon->store, error));
    } else {
        RK_TRY(rk_store_open_directory(options->roster_directory, daemon->identity.pod_uid,
                                       &daemon->store, error));
    }
    rk_text_append(daemon->job_name, sizeof daemon->job_name, "the job %s %s",
                   options->ring ? "of the Ring" : "whose roster is in",
                   options->ring ? options->ring : options->roster_directory);
    reknit_status status = rk_daemon_run(daemon, error);
    daemon->store->close(daemon->store);
    return status;
}

int rk_command_sidecar(char **arguments) {
    sidecar_options options = {.daemon = {.settings = rk_settings_default(),
                                          .index = RK_NO_SLOT,
                                          .directory = rk_sidecar_directory()}};
    parse(arguments, &options);
    rk_log_configure(options.daemon.settings.log_format, options.daemon.identity.pod);
    rk_error error;
    if (serve(&options, &error) != REKNIT_OK) {
        rk_log(RK_ERROR, "start_failed", NULL, "The sidecar cannot start: %s.", error.text);
        return EXIT_FAILURE;
    }
    return 0;
}
