#include "base/log.h"

#include <cjson/cJSON.h>
#include <criterion/criterion.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define AWKWARD "a\n\"b\"\\\x1b\xff\xc3\xa9"

static char line[8192];

/* Logs `text` both as the sentence and as a field, and reads it back into `line`. */
static void log_text(rk_log_format format, const char *pod, const char *text) {
    int file = memfd_create("log", 0);
    int saved = dup(STDERR_FILENO);
    cr_assert(file >= 0 && saved >= 0 && dup2(file, STDERR_FILENO) >= 0);
    rk_log_configure(format, pod);
    rk_log(RK_WARN, "peer_lost", RK_FIELDS(RK_NUMBER("slot", -1), RK_TEXT("cause", text)), "%s",
           text);
    dup2(saved, STDERR_FILENO);
    memset(line, 0, sizeof line);
    cr_assert_gt(pread(file, line, sizeof line - 1, 0), 0);
    close(file);
    close(saved);
    cr_assert_eq(strchr(line, '\n'), line + strlen(line) - 1, "not one line: %s", line);
}

static const char *after_the_time(void) {
    cr_assert_eq(fnmatch("2??\?-?\?-??T??:??:??.???Z *", line, 0), 0, "%s", line);
    return strchr(line, ' ') + 1;
}

Test(log, a_text_line) {
    log_text(RK_LOG_TEXT, "train-0", "closed");
    cr_assert_str_eq(after_the_time(), "WARN  peer_lost closed slot=-1 cause=closed pod=train-0\n");
}

Test(log, text_fields_are_quoted_when_they_could_be_misread) {
    log_text(RK_LOG_TEXT, NULL, "");
    cr_assert_str_eq(after_the_time(), "WARN  peer_lost  slot=-1 cause=\"\"\n");
    log_text(RK_LOG_TEXT, NULL, "x y=1");
    cr_assert_not_null(strstr(line, " cause=\"x y=1\"\n"));
}

Test(log, text_is_escaped) {
    log_text(RK_LOG_TEXT, NULL, AWKWARD);
    cr_assert_str_eq(after_the_time(), "WARN  peer_lost a\\n\"b\"\\\\u001b?\xc3\xa9 slot=-1 "
                                       "cause=\"a\\n\\\"b\\\"\\\\\\u001b?\xc3\xa9\"\n");
}

static const char *text_of(const cJSON *object, const char *key) {
    return cJSON_GetStringValue(cJSON_GetObjectItem(object, key));
}

Test(log, json_parses_back_to_the_same_text) {
    log_text(RK_LOG_JSON, "train-0", AWKWARD);
    cJSON *object = cJSON_Parse(line);
    cr_assert_eq(cJSON_GetArraySize(object), 7, "%s", line);
    cr_assert_str_eq(text_of(object, "level"), "warn");
    cr_assert_str_eq(text_of(object, "event"), "peer_lost");
    cr_assert_str_eq(text_of(object, "message"), "a\n\"b\"\\\x1b?\xc3\xa9");
    cr_assert_str_eq(text_of(object, "cause"), text_of(object, "message"));
    cr_assert_str_eq(text_of(object, "pod"), "train-0");
    cr_assert_eq(cJSON_GetNumberValue(cJSON_GetObjectItem(object, "slot")), -1);
    cJSON_Delete(object);
}

Test(log, a_long_sentence_is_cut_and_the_line_stays_whole) {
    char text[3000] = "";
    memset(text, 'x', sizeof text - 1);
    log_text(RK_LOG_JSON, NULL, text);
    cJSON *object = cJSON_Parse(line);
    cr_assert_str_eq(text_of(object, "cause"), text);
    cr_assert_lt(strlen(text_of(object, "message")), strlen(text));
    cJSON_Delete(object);
}

Test(log, with_a_writer_a_full_pipe_stops_nobody_and_every_line_is_written_or_counted,
     .timeout = 60) {
    enum {
        LINES = 3000
    };
    int ends[2];
    rk_error error;
    int saved = dup(STDERR_FILENO);
    cr_assert(pipe(ends) == 0 && fcntl(ends[1], F_SETPIPE_SZ, 4096) > 0);
    cr_assert_geq(dup2(ends[1], STDERR_FILENO), 0);
    cr_assert_eq(rk_log_start_writer(&error), REKNIT_OK);
    for (int i = 0; i < LINES; i++) {
        rk_log(RK_INFO, "numbered", RK_FIELDS(RK_NUMBER("number", i)), "A line.");
    }
    FILE *output = fdopen(ends[0], "r");
    long written = 0, dropped = 0, last = -1;
    while (written + dropped < LINES && fgets(line, sizeof line, output)) {
        long number = strtol(strrchr(line, '=') + 1, NULL, 10);
        if (strstr(line, "log_lines_dropped")) {
            dropped += number;
        } else {
            cr_assert_gt(number, last);
            last = number;
            written++;
        }
    }
    dup2(saved, STDERR_FILENO);
    fclose(output);
    cr_assert_eq(written + dropped, LINES);
    cr_assert(written > 1000 && dropped > 0);
}
