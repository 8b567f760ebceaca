/* reknit-operator: the admission webhook and the controller, in one process. */
#include <getopt.h>
#include <signal.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "common/metrics.h"
#include "config/values.h"
#include "controller/controller.h"
#include "webhook/server.h"

enum {
    EXIT_USAGE = 2,
    /* Requests keep coming until every node has dropped this pod from the Service. */
    DRAIN_MS = 3000,
};

static const char USAGE[] =
    "Usage: reknit-operator --image IMAGE --tls-dir DIR [OPTIONS]\n"
    "Injects Reknit's sidecar into annotated pods, and makes what their jobs need.\n\n"
    "  --image IMAGE             the sidecar's image for new jobs\n"
    "  --image-pull-policy NAME  for that image (default IfNotPresent)\n"
    "  --tls-dir DIR             holds the webhook's tls.crt and tls.key, which may change\n"
    "  --client-ca FILE          take reviews only with a client certificate from this CA\n"
    "  --client-name NAME        and only if this is its common name\n"
    "  --port N                  the webhook's port (default 10250)\n"
    "  --metrics-port N          serves /metrics over plain HTTP (default 7473; 0 for none)\n"
    "  --notice-taint KEY        one more node taint that is a notice; may be repeated\n"
    "  --log-format text|json    for the operator and the sidecars (default text)\n";

static uint16_t metrics_port = 7473;

static reknit_status take_port(const char *flag, const char *value, uint16_t *port,
                               rk_error *error) {
    uint32_t number = 0;
    if (rk_parse_count(value, 0, UINT16_MAX, &number, error) != REKNIT_OK) {
        rk_error_prefix(error, "%s=\"%s\"", flag, value);
        return REKNIT_INVALID;
    }
    *port = (uint16_t)number;
    return REKNIT_OK;
}

static reknit_status take_flag(int flag, const char *value, rk_server_options *options,
                               rk_error *error) {
    rk_settings settings = rk_settings_default();
    switch (flag) {
    case 'i':
        options->admission.image = value;
        return REKNIT_OK;
    case 'u':
        options->admission.image_pull_policy = value;
        return REKNIT_OK;
    case 't':
        options->tls_dir = value;
        return REKNIT_OK;
    case 'c':
        options->client_ca = value;
        return REKNIT_OK;
    case 'N':
        options->client_name = value;
        return REKNIT_OK;
    case 'p':
        return take_port("--port", value, &options->port, error);
    case 'm':
        return take_port("--metrics-port", value, &metrics_port, error);
    case 'l':
        RK_TRY(rk_settings_set(&settings, RK_IN_SIDECAR, "log-format", value, error));
        options->admission.log_format = settings.log_format;
        return REKNIT_OK;
    case 'v':
        printf("reknit-operator %s\n", REKNIT_VERSION);
        exit(EXIT_SUCCESS);
    case 'h':
        fputs(USAGE, stdout);
        exit(EXIT_SUCCESS);
    default:
        return RK_FAIL(error, REKNIT_INVALID, "see --help"); /* getopt has named the flag */
    }
}

static reknit_status read_flags(int count, char **words, rk_server_options *options,
                                const char **taints, rk_error *error) {
    static const struct option flags[] = {
        {"image", required_argument, NULL, 'i'},
        {"image-pull-policy", required_argument, NULL, 'u'},
        {"tls-dir", required_argument, NULL, 't'},
        {"client-ca", required_argument, NULL, 'c'},
        {"client-name", required_argument, NULL, 'N'},
        {"port", required_argument, NULL, 'p'},
        {"metrics-port", required_argument, NULL, 'm'},
        {"log-format", required_argument, NULL, 'l'},
        {"notice-taint", required_argument, NULL, 'n'},
        {"version", no_argument, NULL, 'v'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    for (int flag = 0; (flag = getopt_long(count, words, "h", flags, NULL)) != -1;) {
        if (flag == 'n') {
            *taints++ = optarg;
        } else {
            RK_TRY(take_flag(flag, optarg, options, error));
        }
    }
    if (optind < count) {
        return RK_FAIL(error, REKNIT_INVALID, "unexpected argument \"%s\"", words[optind]);
    }
    if (!options->admission.image || !options->tls_dir) {
        return RK_FAIL(error, REKNIT_INVALID, "--image and --tls-dir are required; see --help");
    }
    if (options->client_name && !options->client_ca) {
        return RK_FAIL(error, REKNIT_INVALID, "--client-name needs --client-ca");
    }
    return REKNIT_OK;
}

static reknit_status run(rk_server_options *options, const char *const *taints, rk_error *error) {
    sigset_t stops;
    sigemptyset(&stops);
    sigaddset(&stops, SIGTERM);
    sigaddset(&stops, SIGINT);
    pthread_sigmask(SIG_BLOCK, &stops, NULL);

    rk_server *server = NULL;
    rk_controller *controller = NULL;
    reknit_status status = rk_server_start(options, &server, error);
    if (status == REKNIT_OK) {
        status = rk_controller_start(RK_KUBE_ACCOUNT, taints, &controller, error);
    }
    if (status == REKNIT_OK) {
        rk_log(RK_INFO, "operator_started",
               RK_FIELDS(RK_NUMBER("port", rk_server_port(server)),
                         RK_TEXT("image", options->admission.image)),
               "admitting pods and watching Rings");
        if (metrics_port != 0) {
            rk_metrics_serve(metrics_port);
        }
        int received = 0;
        sigwait(&stops, &received);
        rk_sleep_ms(received == SIGTERM ? DRAIN_MS : 0);
    }
    rk_server_stop(server);
    rk_controller_stop(controller);
    return status;
}

int main(int count, char **words) {
    rk_server_options options = {
        .port = 10250,
        .account = RK_KUBE_ACCOUNT,
        .admission = {.image_pull_policy = "IfNotPresent", .assign_ring = rk_assign_ring},
    };
    static const char **taints; /* ends with NULL */
    taints = (const char **)rk_allocate((size_t)count + 1, sizeof *taints);
    rk_error error;
    if (read_flags(count, words, &options, taints, &error) != REKNIT_OK) {
        fprintf(stderr, "reknit-operator: %s\n", error.text);
        return EXIT_USAGE;
    }
    rk_log_configure(options.admission.log_format, getenv("REKNIT_POD_NAME"));
    if (run(&options, taints, &error) != REKNIT_OK) {
        rk_log(RK_ERROR, "operator_failed", NULL, "%s", error.text);
        return EXIT_FAILURE;
    }
    return EXIT_SUCCESS;
}
