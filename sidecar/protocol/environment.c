#include "protocol/environment.h"

#include <inttypes.h>
#include <string.h>

#include "base/text.h"

enum {
    LONGEST_SHOWN = 120
};

typedef struct {
    const char *start; /* NULL for a value that is not set */
    size_t length;
} slice;

static const char *next_line(const char *line) {
    line += strcspn(line, "\n");
    return *line ? line + 1 : line;
}

static slice key_of(const char *line) {
    return (slice){line, strcspn(line, "=\n")};
}

static bool same(slice a, slice b) {
    if (!a.start || !b.start) {
        return a.start == b.start;
    }
    return a.length == b.length && memcmp(a.start, b.start, a.length) == 0;
}

static slice value_of(const char *environment, slice key) {
    for (const char *line = environment; *line; line = next_line(line)) {
        if (same(key_of(line), key) && line[key.length] == '=') {
            const char *value = line + key.length + 1;
            return (slice){value, strcspn(value, "\n")};
        }
    }
    return (slice){0};
}

static slice differing_key(const char *a, const char *b) {
    const char *both[] = {a, b};
    for (size_t i = 0; i < RK_COUNT(both); i++) {
        for (const char *line = both[i]; *line; line = next_line(line)) {
            if (!same(value_of(a, key_of(line)), value_of(b, key_of(line)))) {
                return key_of(line);
            }
        }
    }
    return key_of(a);
}

static void append_quoted(rk_error *error, const char *before, slice text) {
    if (text.start) {
        rk_text_append(error->text, sizeof error->text, "%s\"%.*s%s\"", before,
                       (int)RK_MIN(text.length, LONGEST_SHOWN), text.start,
                       text.length > LONGEST_SHOWN ? "..." : "");
    } else {
        rk_text_append(error->text, sizeof error->text, "%sno value", before);
    }
    rk_text_mend(error->text);
}

/* Appends "ranks 0, 2 have X", unless an earlier rank has this one's value. */
static void append_group(rk_error *error, const char *const *by_rank, uint32_t count, slice key,
                         uint32_t first) {
    slice value = value_of(by_rank[first], key);
    char ranks[80] = "";
    uint32_t members = 0;
    for (uint32_t rank = 0; rank < count; rank++) {
        if (!same(value_of(by_rank[rank], key), value)) {
            continue;
        }
        if (rank < first) {
            return;
        }
        if (++members <= 10) {
            rk_text_append(ranks, sizeof ranks, "%s%" PRIu32, members > 1 ? ", " : "", rank);
        }
    }
    rk_text_append(error->text, sizeof error->text, "%s rank%s %s%s", first ? ";" : ":",
                   members > 1 ? "s" : "", ranks, members > 10 ? " and more" : "");
    append_quoted(error, members > 1 ? " have " : " has ", value);
}

reknit_status rk_environments_compare(const char *const *by_rank, uint32_t count, rk_error *error) {
    uint32_t other = 1;
    while (other < count && strcmp(by_rank[0], by_rank[other]) == 0) {
        other++;
    }
    if (other >= count) {
        return REKNIT_OK;
    }
    slice key = differing_key(by_rank[0], by_rank[other]);
    error->text[0] = '\0';
    append_quoted(error, "the workers' environments differ in ", key);
    for (uint32_t rank = 0; rank < count && strlen(error->text) + 1 < sizeof error->text; rank++) {
        append_group(error, by_rank, count, key, rank);
    }
    return REKNIT_MISMATCH;
}

reknit_status rk_environment_admit(const char *job, const char *newcomer, rk_error *error) {
    if (strcmp(job, newcomer) == 0) {
        return REKNIT_OK;
    }
    slice key = differing_key(job, newcomer);
    error->text[0] = '\0';
    append_quoted(error, "this worker's environment differs from the job's in ", key);
    append_quoted(error, ": it has ", value_of(newcomer, key));
    append_quoted(error, ", and the job has ", value_of(job, key));
    return REKNIT_MISMATCH;
}
