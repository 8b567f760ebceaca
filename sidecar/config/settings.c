#include "config/settings.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/signature.h"
#include "base/text.h"
#include "config/values.h"

enum {
    NAME_SIZE = sizeof(((rk_settings *)NULL)->job),
    QUOTED_LENGTH = 80, /* of a refused key or value, so that the advice after it always fits */
    PATH_SIZE = sizeof(((rk_settings *)NULL)->checkpoint_dir),
    FLAG_SIZE = 64 + PATH_SIZE,
    IN_FLAGS = RK_IN_RUN | RK_IN_SIDECAR,
    ANYWHERE = RK_IN_ANNOTATION | IN_FLAGS,
};

typedef enum {
    BOOLEAN,
    COUNT,
    NAME,
    SIZE,
    CPU,
    DURATION,
    PATH,
    CLOUD,
    PORT,
    TRANSPORT,
    ENCRYPTION,
    LOG_FORMAT
} setting_kind;

typedef struct {
    const char *name;
    setting_kind kind;
    unsigned places;
    size_t offset;
    const char *initial; /* NULL: zero */
    const char *least;   /* of a count, size or duration; NULL: zero */
    const char *help;    /* of a flag */
} setting;

#define FIELD(name) offsetof(rk_settings, name)

static const setting TABLE[] = {
    {"enabled", BOOLEAN, RK_IN_ANNOTATION, FIELD(enabled), NULL, NULL, NULL},
    {"workers", COUNT, ANYWHERE, FIELD(workers), NULL, "1", "the number of workers in the job"},
    {"min-workers", COUNT, ANYWHERE, FIELD(min_workers), NULL, "1",
     "the fewest workers that may train (default: all of them)"},
    {"spares", COUNT, RK_IN_ANNOTATION, FIELD(spares), "0", NULL, NULL},
    {"processes", COUNT, ANYWHERE, FIELD(processes), NULL, "1",
     "trainer processes in each worker (default 1)"},
    {"job", NAME, RK_IN_ANNOTATION, FIELD(job), NULL, NULL, NULL},
    {"container", NAME, RK_IN_ANNOTATION, FIELD(container), NULL, NULL, NULL},
    {"exec", BOOLEAN, RK_IN_ANNOTATION, FIELD(exec), "true", NULL, NULL},
    {"memory", SIZE, ANYWHERE, FIELD(memory_bytes), "2Gi", "64Mi",
     "each sidecar's memory, journal and checkpoints included"},
    {"cpu", CPU, RK_IN_ANNOTATION, FIELD(cpu_millicores), "500m", NULL, NULL},
    {"rejoin-timeout", DURATION, ANYWHERE, FIELD(rejoin_timeout_ms), "30m", NULL,
     "the longest wait for missing workers, at the start too"},
    {"heartbeat-timeout", DURATION, ANYWHERE, FIELD(heartbeat_timeout_ms), "5s", "100ms",
     "silence that counts as a loss"},
    {"stall-timeout", DURATION, ANYWHERE, FIELD(stall_timeout_ms), "10m", NULL,
     "restart a trainer that keeps the others waiting this long; 0 for never"},
    {"replicas", COUNT, ANYWHERE, FIELD(replicas), "2", NULL,
     "copies of each local checkpoint on other workers"},
    {"shrink-after", DURATION, ANYWHERE, FIELD(shrink_after_ms), "0s", NULL,
     "the wait before an elastic job drops an empty slot"},
    {"checkpoint-dir", PATH, ANYWHERE, FIELD(checkpoint_dir), NULL, NULL,
     "keeps checkpoints, for the loss of all workers"},
    {"checkpoint-every", DURATION, ANYWHERE, FIELD(checkpoint_every_ms), "5m", NULL,
     "the time between writes to --checkpoint-dir"},
    {"cloud-notices", CLOUD, ANYWHERE, FIELD(cloud_notices), "off", NULL,
     "aws, gcp or azure: poll its metadata for notices"},
    {"transport", TRANSPORT, ANYWHERE, FIELD(transport), "auto", NULL,
     "of GPU buffers: auto, nccl or staged"},
    {"encrypt", ENCRYPTION, ANYWHERE, FIELD(encryption), "auto", NULL,
     "data links: auto (all but loopback), always or never"},
    {"verify-replay", BOOLEAN, ANYWHERE, FIELD(verify_replay), NULL, NULL,
     "compare a replayed call's input with the original's"},
    {"trace", BOOLEAN, ANYWHERE, FIELD(trace), NULL, NULL, "log every call"},
    {"http-port", PORT, ANYWHERE, FIELD(http_port), NULL, NULL,
     "of the status page and metrics; in a run, worker i adds i"},
    {"log-format", LOG_FORMAT, IN_FLAGS, FIELD(log_format), "text", NULL, "how events are printed"},
    {"restart-delay", DURATION, RK_IN_RUN, FIELD(restart_delay_ms), "0s", NULL,
     "the wait before a lost worker is started again"},
};

static const char *const LOG_FORMATS[] = {[RK_LOG_TEXT] = "text", [RK_LOG_JSON] = "json"};
static const char *const CLOUDS[] = {[RK_CLOUD_OFF] = "off",
                                     [RK_CLOUD_AWS] = "aws",
                                     [RK_CLOUD_GCP] = "gcp",
                                     [RK_CLOUD_AZURE] = "azure"};

static const char *const TRANSPORTS[] = {
    [RK_TRANSPORT_AUTO] = "auto", [RK_TRANSPORT_NCCL] = "nccl", [RK_TRANSPORT_STAGED] = "staged"};

static const char *const ENCRYPTIONS[] = {
    [RK_ENCRYPT_AUTO] = "auto", [RK_ENCRYPT_ALWAYS] = "always", [RK_ENCRYPT_NEVER] = "never"};

const char *rk_transport_name(rk_transport transport) {
    return TRANSPORTS[transport];
}

static reknit_status parse_name(const char *text, char *name, rk_error *error) {
    bool valid = rk_trim(name, NAME_SIZE, text) && name[0];
    for (const char *next = name; valid && *next; next++) {
        valid = isalnum((unsigned char)*next) || strchr("-_.", *next);
    }
    if (!valid) {
        return RK_FAIL(error, REKNIT_INVALID,
                       "use a name of 1 to %d letters, digits, '-', '_' or '.'", NAME_SIZE - 1);
    }
    return REKNIT_OK;
}

/* A shell leaves the ~ in --flag=~/path as it is. */
static reknit_status expand_home(char *path, rk_error *error) {
    const char *home = getenv("HOME");
    if (access(path, F_OK) == 0) {
        return RK_FAIL(
            error, REKNIT_INVALID,
            "a folder here has just that name; put ./ before it for that one, or use $HOME");
    }
    char whole[PATH_SIZE + 1] = "";
    rk_text_append(whole, sizeof whole, "%s%s", home ? home : "", path + 1);
    if ((path[1] && path[1] != '/') || !home || home[0] != '/' ||
        !rk_text_copy(path, PATH_SIZE, whole)) {
        return RK_FAIL(error, REKNIT_INVALID, "the ~ cannot be expanded; use an absolute path");
    }
    return REKNIT_OK;
}

static reknit_status parse_path(const char *text, rk_setting_place place, char *path,
                                rk_error *error) {
    if (!rk_trim(path, PATH_SIZE, text) || !path[0]) {
        return RK_FAIL(error, REKNIT_INVALID, "use a path of 1 to %d bytes", PATH_SIZE - 1);
    }
    const char *scheme_end = strstr(path, ":/"); /* pathlib drops a URL's second slash */
    if (scheme_end && scheme_end + 1 == strchr(path, '/')) {
        return RK_FAIL(error, REKNIT_INVALID,
                       "use a path, not a URL: mount the bucket, and give a folder in the mount");
    }
    if (path[0] == '$') {
        return RK_FAIL(error, REKNIT_INVALID,
                       "a variable is not expanded here; use an absolute path");
    }
    if (place == RK_IN_ANNOTATION && path[0] != '/') {
        return RK_FAIL(error, REKNIT_INVALID,
                       "use an absolute path on one of the trainer's volumes");
    }
    return path[0] == '~' ? expand_home(path, error) : REKNIT_OK;
}

/* `choice` is an enum whose values are the places of its words. */
static reknit_status parse_word(const char *text, const char *const *words, size_t count,
                                unsigned *choice, rk_error *error) {
    char word[8];
    bool fits = rk_trim(word, sizeof word, text);
    for (unsigned i = 0; fits && i < count; i++) {
        if (strcasecmp(word, words[i]) == 0) {
            *choice = i;
            return REKNIT_OK;
        }
    }
    rk_error_set(error, "use %s", words[0]);
    for (size_t i = 1; i < count; i++) {
        rk_text_append(error->text, sizeof error->text, "%s%s", i + 1 < count ? ", " : " or ",
                       words[i]);
    }
    return REKNIT_INVALID;
}

static bool means_off(const char *text) {
    bool on = true;
    rk_error ignored;
    return rk_parse_bool(text, &on, &ignored) == REKNIT_OK && !on;
}

static reknit_status parse_port(const char *text, int *port, rk_error *error) {
    static const char *const any[] = {"any"};
    uint32_t number = 0;
    if (parse_word(text, any, 1, &number, error) == REKNIT_OK ||
        rk_parse_count(text, 0, UINT16_MAX, &number, error) == REKNIT_OK) {
        *port = number ? (int)number : RK_PORT_ANY;
    } else if (means_off(text)) {
        *port = RK_PORT_OFF;
    } else {
        return RK_FAIL(error, REKNIT_INVALID, "use a port from 1 to 65535, any or off");
    }
    return REKNIT_OK;
}

static reknit_status parse_encryption(const char *text, rk_encryption *choice, rk_error *error) {
    bool on = false;
    if (rk_parse_bool(text, &on, error) == REKNIT_OK) {
        text = ENCRYPTIONS[on ? RK_ENCRYPT_ALWAYS : RK_ENCRYPT_NEVER];
    }
    return parse_word(text, ENCRYPTIONS, RK_COUNT(ENCRYPTIONS), choice, error);
}

static reknit_status parse_count(const setting *entry, const char *text, uint32_t *count,
                                 rk_error *error) {
    uint32_t least = 0;
    RK_TRY(rk_parse_count(entry->least ? entry->least : "0", 0, RK_MAX_WORKERS, &least, error));
    uint32_t most = entry->offset == FIELD(processes) ? RK_MAX_PROCESSES : RK_MAX_WORKERS;
    return rk_parse_count(text, least, most, count, error);
}

static reknit_status parse_size(const setting *entry, const char *text, uint64_t *bytes,
                                rk_error *error) {
    uint64_t least = 0;
    RK_TRY(rk_parse_size(entry->least ? entry->least : "0", &least, error));
    RK_TRY(rk_parse_size(text, bytes, error));
    return *bytes < least ? RK_FAIL(error, REKNIT_INVALID, "use at least %s", entry->least)
                          : REKNIT_OK;
}

static reknit_status parse_duration(const setting *entry, const char *text, int64_t *milliseconds,
                                    rk_error *error) {
    int64_t least = 0;
    RK_TRY(rk_parse_duration(entry->least ? entry->least : "0", &least, error));
    RK_TRY(rk_parse_duration(text, milliseconds, error));
    return *milliseconds < least ? RK_FAIL(error, REKNIT_INVALID, "use at least %s", entry->least)
                                 : REKNIT_OK;
}

static reknit_status parse(const setting *entry, rk_setting_place place, const char *text,
                           rk_settings *settings, rk_error *error) {
    void *field = (char *)settings + entry->offset;
    switch (entry->kind) {
    case BOOLEAN:
        return rk_parse_bool(text, field, error);
    case COUNT:
        return parse_count(entry, text, field, error);
    case NAME:
        return parse_name(text, field, error);
    case SIZE:
        return parse_size(entry, text, field, error);
    case CPU:
        return rk_parse_cpu(text, field, error);
    case DURATION:
        return parse_duration(entry, text, field, error);
    case PATH:
        return parse_path(text, place, field, error);
    case CLOUD:
        return parse_word(means_off(text) ? "off" : text, CLOUDS, RK_COUNT(CLOUDS), field, error);
    case PORT:
        return parse_port(text, field, error);
    case TRANSPORT:
        return parse_word(text, TRANSPORTS, RK_COUNT(TRANSPORTS), field, error);
    case ENCRYPTION:
        return parse_encryption(text, field, error);
    case LOG_FORMAT:
        return parse_word(text, LOG_FORMATS, RK_COUNT(LOG_FORMATS), field, error);
    }
    rk_panic(__FILE__, __LINE__, "a setting of no kind");
}

rk_settings rk_settings_default(void) {
    rk_settings settings = {0};
    for (size_t i = 0; i < RK_COUNT(TABLE); i++) {
        rk_error error;
        RK_ASSERT(!TABLE[i].initial ||
                  parse(&TABLE[i], RK_IN_RUN, TABLE[i].initial, &settings, &error) == REKNIT_OK);
    }
    return settings;
}

/* Levenshtein's, ignoring case. */
static size_t edit_distance(const char *typed, const char *known) {
    size_t row[NAME_SIZE] = {0};
    size_t length = strlen(known);
    for (size_t j = 0; j <= length; j++) {
        row[j] = j;
    }
    for (size_t i = 0; typed[i] && i < QUOTED_LENGTH; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t replaced = diagonal + (tolower((unsigned char)typed[i]) != known[j - 1]);
            size_t shifted = RK_MIN(row[j], row[j - 1]) + 1;
            diagonal = row[j];
            row[j] = RK_MIN(replaced, shifted);
        }
    }
    return row[length];
}

static const char *prefix_in(rk_setting_place place) {
    return place == RK_IN_ANNOTATION ? RK_ANNOTATION_PREFIX : "--";
}

static void suggest(rk_setting_place place, const char *name, rk_error *error) {
    const char *nearest = "";
    size_t shortest = SIZE_MAX;
    char known[RK_ERROR_SIZE / 2] = "";
    for (size_t i = 0; i < RK_COUNT(TABLE); i++) {
        if (!(TABLE[i].places & place)) {
            continue;
        }
        rk_text_append(known, sizeof known, "%s%s", known[0] ? ", " : "", TABLE[i].name);
        size_t distance = edit_distance(name, TABLE[i].name);
        if (distance < shortest) {
            shortest = distance;
            nearest = TABLE[i].name;
        }
    }
    if (shortest <= strlen(nearest) / 2) {
        rk_error_set(error, "unknown setting; did you mean %s%s?", prefix_in(place), nearest);
    } else {
        rk_error_set(error, "unknown setting; use one of %s", known);
    }
}

static const setting *find(rk_setting_place place, const char *name) {
    for (size_t i = 0; i < RK_COUNT(TABLE); i++) {
        if ((TABLE[i].places & place) && strcmp(TABLE[i].name, name) == 0) {
            return &TABLE[i];
        }
    }
    return NULL;
}

reknit_status rk_settings_set(rk_settings *settings, rk_setting_place place, const char *name,
                              const char *value, rk_error *error) {
    const setting *entry = find(place, name);
    rk_settings changed = *settings;
    if (!entry) {
        suggest(place, name, error);
    } else if (parse(entry, place, value, &changed, error) == REKNIT_OK) {
        *settings = changed;
        return REKNIT_OK;
    }
    rk_error_prefix(error, "%s%.*s=\"%.*s%s\"", prefix_in(place), QUOTED_LENGTH, name,
                    QUOTED_LENGTH, value, strlen(value) > QUOTED_LENGTH ? "..." : "");
    rk_text_mend(error->text);
    return REKNIT_INVALID;
}

bool rk_settings_is_switch(rk_setting_place place, const char *name) {
    const setting *entry = find(place, name);
    return entry && entry->kind == BOOLEAN;
}

reknit_status rk_settings_check(const rk_settings *settings, rk_setting_place place,
                                rk_error *error) {
    if (settings->workers != 0 && settings->min_workers > settings->workers) {
        return RK_FAIL(error, REKNIT_INVALID,
                       "%smin-workers=\"%" PRIu32
                       "\": use at most the number of workers, which is %" PRIu32,
                       prefix_in(place), settings->min_workers, settings->workers);
    }
    if (settings->transport == RK_TRANSPORT_NCCL && settings->verify_replay) {
        return RK_FAIL(error, REKNIT_INVALID,
                       "%stransport=\"nccl\": verify-replay reads each input on the host, so use "
                       "auto or staged with it",
                       prefix_in(place));
    }
    if (settings->workers * settings->processes > RK_MAX_RANKS) {
        return RK_FAIL(error, REKNIT_INVALID,
                       "%sprocesses=\"%" PRIu32 "\": a job has at most %d ranks, so with %" PRIu32
                       " workers use at most %" PRIu32,
                       prefix_in(place), settings->processes, RK_MAX_RANKS, settings->workers,
                       RK_MAX_RANKS / settings->workers);
    }
    return REKNIT_OK;
}

static void format_flag(const setting *entry, const rk_settings *settings, char *flag) {
    snprintf(flag, FLAG_SIZE, "--%s=", entry->name);
    const void *field = (const char *)settings + entry->offset;
    if (entry->kind == COUNT) {
        rk_text_append(flag, FLAG_SIZE, "%" PRIu32, *(const uint32_t *)field);
    } else if (entry->kind == SIZE) {
        rk_text_append(flag, FLAG_SIZE, "%s", rk_size_quantity(*(const uint64_t *)field).text);
    } else if (entry->kind == DURATION) {
        rk_text_append(flag, FLAG_SIZE, "%s", rk_text_duration(*(const int64_t *)field).text);
    } else if (entry->kind == BOOLEAN) {
        rk_text_append(flag, FLAG_SIZE, "%s", *(const bool *)field ? "true" : "false");
    } else if (entry->kind == PATH) {
        rk_text_append(flag, FLAG_SIZE, "%s", (const char *)field);
    } else if (entry->kind == PORT && *(const int *)field < 0) {
        rk_text_append(flag, FLAG_SIZE, "%s", *(const int *)field == RK_PORT_ANY ? "any" : "off");
    } else if (entry->kind == PORT) {
        rk_text_append(flag, FLAG_SIZE, "%d", *(const int *)field);
    } else if (entry->kind == TRANSPORT) {
        rk_text_append(flag, FLAG_SIZE, "%s", TRANSPORTS[*(const rk_transport *)field]);
    } else if (entry->kind == ENCRYPTION) {
        rk_text_append(flag, FLAG_SIZE, "%s", ENCRYPTIONS[*(const rk_encryption *)field]);
    } else if (entry->kind == CLOUD) {
        rk_text_append(flag, FLAG_SIZE, "%s", CLOUDS[*(const rk_cloud *)field]);
    } else {
        RK_ASSERT(entry->kind == LOG_FORMAT);
        rk_text_append(flag, FLAG_SIZE, "%s", LOG_FORMATS[*(const rk_log_format *)field]);
    }
}

void rk_settings_to_flags(const rk_settings *settings,
                          void (*take)(void *context, const char *flag), void *context) {
    const rk_settings defaults = rk_settings_default();
    for (size_t i = 0; i < RK_COUNT(TABLE); i++) {
        if (!(TABLE[i].places & RK_IN_SIDECAR)) {
            continue;
        }
        char flag[FLAG_SIZE];
        char usual[FLAG_SIZE];
        format_flag(&TABLE[i], settings, flag);
        format_flag(&TABLE[i], &defaults, usual);
        if (strcmp(flag, usual) != 0) {
            take(context, flag);
        }
    }
}

void rk_settings_print_flags(rk_setting_place place, FILE *out) {
    static const char *const placeholders[] = {
        [BOOLEAN] = "",      [PATH] = "DIR",       [CLOUD] = "CLOUD",          [COUNT] = "N",
        [SIZE] = "SIZE",     [DURATION] = "TIME",  [LOG_FORMAT] = "text|json", [PORT] = "PORT|any",
        [TRANSPORT] = "WAY", [ENCRYPTION] = "WHEN"};
    for (size_t i = 0; i < RK_COUNT(TABLE); i++) {
        if (!(TABLE[i].places & place & IN_FLAGS)) {
            continue;
        }
        char flag[FLAG_SIZE];
        snprintf(flag, sizeof flag, "--%s %s", TABLE[i].name, placeholders[TABLE[i].kind]);
        fprintf(out, "  %-26s%s", flag, TABLE[i].help);
        if (TABLE[i].initial) {
            fprintf(out, " (default %s)", TABLE[i].initial);
        }
        fputc('\n', out);
    }
}
