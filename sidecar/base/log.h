/* Events, one line each on standard error: time, level, event, a sentence, key=value fields.
 * Text is escaped, so that nothing a user supplies can break or forge a line. Thread-safe. */
#pragma once

#include "base/buffer.h"

typedef enum {
    RK_LOG_TEXT,
    RK_LOG_JSON
} rk_log_format;
typedef enum {
    RK_INFO,
    RK_WARN,
    RK_ERROR
} rk_log_level;

typedef struct {
    const char *key;
    const char *text; /* NULL for a number */
    int64_t number;
} rk_field;

#define RK_TEXT(name, value) ((rk_field){.key = (name), .text = (value)})
#define RK_NUMBER(name, value) ((rk_field){.key = (name), .number = (int64_t)(value)})
#define RK_FIELDS(...) ((const rk_field[]){__VA_ARGS__, {0}})

/* Call before any thread starts. `pod`, unless NULL, ends every line as a field. */
void rk_log_configure(rk_log_format format, const char *pod);

/* From now on a background thread writes the lines, so that a standard error which nobody reads
 * stops no other thread. Lines wait in a bounded queue, and those beyond it are dropped and
 * counted. Call before any other thread logs. */
REKNIT_MUST_USE reknit_status rk_log_start_writer(rk_error *error);

/* Gives queued lines a moment to be written, as exit() does. */
void rk_log_flush(void);

/* `fields` is RK_FIELDS(...) or NULL. */
void rk_log(rk_log_level level, const char *event, const rk_field *fields, const char *format, ...)
    RK_PRINTF(4, 5);

/* One line on standard error that is no event. `text` is escaped as an event's sentence is. */
void rk_log_plain(const char *prefix, const char *text);

/* Appends text so that it cannot end a line or steer a terminal, nor, if `quoted`, end a string. */
void rk_put_escaped(rk_buffer *line, const char *text, bool quoted);
