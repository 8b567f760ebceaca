#include "base/log.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/text.h"
#include "base/worker.h"

enum {
    MAX_QUEUED_LINES = 1024,
    WRITE_WAIT_MS = 50,
    FLUSH_MS = 1000
};

static rk_log_format line_format;
static char pod_name[256];

static rk_worker_thread *writer; /* NULL while each thread writes its own lines */
static atomic_bool writer_is_behind;
static atomic_int_fast64_t dropped_lines;

void rk_log_configure(rk_log_format format, const char *pod) {
    line_format = format;
    rk_text_copy(pod_name, sizeof pod_name, pod ? pod : "");
}

static void put_field(rk_buffer *line, rk_field field) {
    bool json = line_format == RK_LOG_JSON;
    rk_put_format(line, json ? ",\"%s\":" : " %s=", field.key);
    if (!field.text) {
        rk_put_format(line, "%" PRId64, field.number);
    } else if (json || !field.text[0] || strpbrk(field.text, " \"=\\")) {
        rk_put_u8(line, '"');
        rk_put_escaped(line, field.text, true);
        rk_put_u8(line, '"');
    } else {
        rk_put_escaped(line, field.text, false);
    }
}

static void put_time(rk_buffer *line) {
    struct timespec now;
    struct tm parts;
    char seconds[32];
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(seconds, sizeof seconds, "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &parts));
    rk_put_format(line, "%s.%03ldZ", seconds, now.tv_nsec / 1000000);
}

static rk_buffer format_line(rk_log_level level, const char *event, const rk_field *fields,
                             const char *sentence) {
    static const char *const text_levels[] = {"INFO ", "WARN ", "ERROR"};
    static const char *const json_levels[] = {"info", "warn", "error"};
    rk_buffer line = {0};
    if (line_format == RK_LOG_JSON) {
        rk_put_format(&line, "{\"time\":\"");
        put_time(&line);
        rk_put_u8(&line, '"');
        put_field(&line, RK_TEXT("level", json_levels[level]));
        put_field(&line, RK_TEXT("event", event));
        put_field(&line, RK_TEXT("message", sentence));
    } else {
        put_time(&line);
        rk_put_format(&line, " %s %s ", text_levels[level], event);
        rk_put_escaped(&line, sentence, false);
    }
    for (; fields && fields->key; fields++) {
        put_field(&line, *fields);
    }
    if (pod_name[0]) {
        put_field(&line, RK_TEXT("pod", pod_name));
    }
    rk_put_format(&line, line_format == RK_LOG_JSON ? "}\n" : "\n");
    return line;
}

/* One write, so that the lines of several threads and processes do not mix. */
static void write_and_free(rk_buffer line) {
    while (write(STDERR_FILENO, line.data, line.length) < 0 && errno == EINTR) {
    }
    rk_buffer_free(&line);
}

static void write_queued(void *context, void *task) {
    (void)context;
    write_and_free(*(rk_buffer *)task);
    int64_t dropped = atomic_exchange(&dropped_lines, 0);
    if (dropped > 0) {
        write_and_free(format_line(RK_WARN, "log_lines_dropped",
                                   RK_FIELDS(RK_NUMBER("lines", dropped)),
                                   "Log lines were lost, because standard error was not read."));
    }
}

reknit_status rk_log_start_writer(rk_error *error) {
    rk_worker_options options = {.name = "log",
                                 .task_size = sizeof(rk_buffer),
                                 .capacity = MAX_QUEUED_LINES,
                                 .run = write_queued};
    rk_worker_thread *started;
    RK_TRY(rk_worker_thread_start(&options, &started, error));
    writer = started;
    atexit(rk_log_flush);
    return REKNIT_OK;
}

void rk_log_flush(void) {
    if (writer) {
        rk_worker_wait(writer, FLUSH_MS);
    }
}

/* The caller waits a moment for the write, so that a line is out before whatever it reports can end
 * the process. Once such a wait has failed, nobody waits until the writer has caught up. */
static void queue_line(rk_buffer line) {
    bool may_wait = !writer_is_behind || rk_worker_wait(writer, 0);
    if (!rk_worker_submit(writer, &line)) {
        dropped_lines++;
        rk_buffer_free(&line);
    } else if (may_wait) {
        writer_is_behind = !rk_worker_wait(writer, WRITE_WAIT_MS);
    }
}

void rk_log(rk_log_level level, const char *event, const rk_field *fields, const char *format,
            ...) {
    char sentence[2 * RK_ERROR_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(sentence, sizeof sentence, format, arguments);
    va_end(arguments);
    rk_buffer line = format_line(level, event, fields, sentence);
    if (writer) {
        queue_line(line);
    } else {
        write_and_free(line);
    }
}

void rk_put_escaped(rk_buffer *line, const char *text, bool quoted) {
    while (*text) {
        size_t length = rk_text_character_length(text);
        unsigned char first = (unsigned char)*text;
        if (length == 0) {
            rk_put_u8(line, '?');
        } else if (first == '\n') {
            rk_put_format(line, "\\n");
        } else if (first < 0x20 || first == 0x7f) {
            rk_put_format(line, "\\u%04x", first);
        } else if (first == 0xc2 && (unsigned char)text[1] < 0xa0) {
            rk_put_format(line, "\\u%04x", (unsigned char)text[1]); /* terminals obey these too */
        } else if (quoted && (first == '"' || first == '\\')) {
            rk_put_format(line, "\\%c", first);
        } else {
            rk_put_bytes(line, text, length);
        }
        text += RK_MAX(length, 1);
    }
}

void rk_log_plain(const char *prefix, const char *text) {
    rk_buffer line = {0};
    rk_put_format(&line, "%s", prefix);
    rk_put_escaped(&line, text, false);
    rk_put_u8(&line, '\n');
    write_and_free(line);
}
