/* The one table of settings, for annotations and flags alike. */
#pragma once

#include <stdio.h>

#include "base/log.h"

#define RK_ANNOTATION_PREFIX "reknit.dev/"
#define RK_PROCESSES_VARIABLE "REKNIT_PROCESSES" /* how `processes` reaches reknit-exec */

enum {
    RK_PORT_OFF = -1,
    RK_PORT_ANY = -2,
    RK_USUAL_HTTP_PORT = 7472 /* of a sidecar on a cluster */
};

typedef enum {
    RK_CLOUD_OFF,
    RK_CLOUD_AWS,
    RK_CLOUD_GCP,
    RK_CLOUD_AZURE
} rk_cloud;

typedef enum {
    RK_TRANSPORT_AUTO,
    RK_TRANSPORT_NCCL,
    RK_TRANSPORT_STAGED
} rk_transport;

typedef enum {
    RK_ENCRYPT_AUTO, /* all but loopback */
    RK_ENCRYPT_ALWAYS,
    RK_ENCRYPT_NEVER
} rk_encryption;

typedef struct {
    bool enabled;
    uint32_t workers;     /* 0 until it is given */
    uint32_t min_workers; /* 0 until it is given, which means `workers` */
    uint32_t spares;      /* of the pods that a workload runs */
    uint32_t processes;   /* 0 until it is given, which a sidecar takes for 1 */
    char job[64];
    char container[64];
    bool exec;
    uint64_t memory_bytes;
    uint64_t cpu_millicores;
    int64_t rejoin_timeout_ms;
    int64_t stall_timeout_ms;
    int64_t heartbeat_timeout_ms;
    uint32_t replicas;
    int64_t shrink_after_ms;
    char checkpoint_dir[1024]; /* empty for none */
    int64_t checkpoint_every_ms;
    rk_cloud cloud_notices;
    rk_transport transport;   /* of device buffers */
    rk_encryption encryption; /* of data links */
    bool verify_replay;
    bool trace;
    int http_port; /* 0 until it is given; a port, RK_PORT_OFF or RK_PORT_ANY */
    rk_log_format log_format;
    int64_t restart_delay_ms;
} rk_settings;

/* Where a setting may be given. */
typedef enum {
    RK_IN_ANNOTATION = 1,
    RK_IN_RUN = 2,     /* a flag of `reknit run` */
    RK_IN_SIDECAR = 4, /* a flag of `reknit sidecar` */
} rk_setting_place;

rk_settings rk_settings_default(void);

/* `name` has no prefix or dashes before it. A refusal names the key as the user wrote it in that
 * place, the value, and what would do. */
REKNIT_MUST_USE reknit_status rk_settings_set(rk_settings *settings, rk_setting_place place,
                                              const char *name, const char *value, rk_error *error);

/* Whether the setting is a boolean, whose flag needs no value. */
bool rk_settings_is_switch(rk_setting_place place, const char *name);

/* Checks the settings against each other, once all are given. */
REKNIT_MUST_USE reknit_status rk_settings_check(const rk_settings *settings, rk_setting_place place,
                                                rk_error *error);

/* Gives each flag of `reknit sidecar` that is a setting and not the default, as "--name=value". */
void rk_settings_to_flags(const rk_settings *settings,
                          void (*take)(void *context, const char *flag), void *context);

const char *rk_transport_name(rk_transport transport);

/* For --help. */
void rk_settings_print_flags(rk_setting_place place, FILE *out);
