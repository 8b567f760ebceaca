#include "protocol/fingerprint.h"

#include <inttypes.h>
#include <string.h>

#include "base/text.h"

enum {
    LONGEST_SHOWN = 120,
    SHOWN_BEFORE_DIFFERENCE = 40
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

/* The keys that Reknit adds by itself, and that have no bearing on a checkpoint. */
static bool is_version(slice key) {
    static const char *const names[] = {"reknit",
                                        "numpy",
                                        "torch",
                                        "lightgbm",
                                        "xgboost",
                                        "reknit.dev/transport",
                                        "reknit.dev/nccl-version",
                                        "reknit.dev/nccl-settings"};
    for (size_t i = 0; i < RK_COUNT(names); i++) {
        if (same(key, key_of(names[i]))) {
            return true;
        }
    }
    return false;
}

/* Not set if there is none. */
static slice find_difference(const char *a, const char *b, bool in_versions) {
    const char *both[] = {a, b};
    for (size_t i = 0; i < RK_COUNT(both); i++) {
        for (const char *line = both[i]; *line; line = next_line(line)) {
            slice key = key_of(line);
            if (!same(value_of(a, key), value_of(b, key)) && (in_versions || !is_version(key))) {
                return key;
            }
        }
    }
    return (slice){0};
}

/* Of two texts that are not the same. */
static slice differing_key(const char *a, const char *b) {
    slice key = find_difference(a, b, true);
    return key.start ? key : key_of(a);
}

/* A long text is cut to the part where it first differs from `other`, if that is set. */
static void append_quoted(rk_error *error, const char *before, slice text, slice other) {
    if (!text.start) {
        rk_text_append(error->text, sizeof error->text, "%sno value", before);
        return;
    }
    size_t common = 0;
    while (common < text.length && common < other.length &&
           text.start[common] == other.start[common]) {
        common++;
    }
    bool beyond = RK_MAX(text.length, other.length) > LONGEST_SHOWN &&
                  common > LONGEST_SHOWN - SHOWN_BEFORE_DIFFERENCE;
    size_t skipped = beyond ? common - SHOWN_BEFORE_DIFFERENCE : 0;
    size_t left = text.length - skipped;
    rk_text_append(error->text, sizeof error->text, "%s\"%s%.*s%s\"", before, beyond ? "..." : "",
                   (int)RK_MIN(left, LONGEST_SHOWN), text.start + skipped,
                   left > LONGEST_SHOWN ? "..." : "");
    rk_text_mend(error->text);
}

/* The first rank's value that is not this one. */
static slice another_value(const char *const *by_rank, uint32_t count, slice key, slice value) {
    for (uint32_t rank = 0; rank < count; rank++) {
        if (by_rank[rank] && !same(value_of(by_rank[rank], key), value)) {
            return value_of(by_rank[rank], key);
        }
    }
    return (slice){0};
}

/* Appends "ranks 0, 2 have X", unless an earlier rank has this one's value. */
static void append_group(rk_error *error, const char *const *by_rank, uint32_t count, slice key,
                         uint32_t first, size_t intro) {
    if (!by_rank[first]) {
        return;
    }
    bool is_first = error->text[intro] == '\0';
    slice value = value_of(by_rank[first], key);
    char ranks[80] = "";
    uint32_t members = 0;
    for (uint32_t rank = 0; rank < count; rank++) {
        if (!by_rank[rank] || !same(value_of(by_rank[rank], key), value)) {
            continue;
        }
        if (rank < first) {
            return;
        }
        if (++members <= 10) {
            rk_text_append(ranks, sizeof ranks, "%s%" PRIu32, members > 1 ? ", " : "", rank);
        }
    }
    rk_text_append(error->text, sizeof error->text, "%s rank%s %s%s", is_first ? ":" : ";",
                   members > 1 ? "s" : "", ranks, members > 10 ? " and more" : "");
    append_quoted(error, members > 1 ? " have " : " has ", value,
                  another_value(by_rank, count, key, value));
}

reknit_status rk_fingerprints_compare(const char *const *by_rank, uint32_t count, rk_error *error) {
    const char *one = NULL;
    const char *other = NULL;
    for (uint32_t rank = 0; rank < count && !other; rank++) {
        one = one ? one : by_rank[rank];
        other = by_rank[rank] && strcmp(one, by_rank[rank]) != 0 ? by_rank[rank] : NULL;
    }
    if (!other) {
        return REKNIT_OK;
    }
    slice key = differing_key(one, other);
    error->text[0] = '\0';
    append_quoted(error, "the workers' environments differ in ", key, (slice){0});
    size_t intro = strlen(error->text);
    for (uint32_t rank = 0; rank < count && strlen(error->text) + 1 < sizeof error->text; rank++) {
        append_group(error, by_rank, count, key, rank, intro);
    }
    return REKNIT_MISMATCH;
}

reknit_status rk_fingerprint_admit(const char *job, const char *newcomer, rk_error *error) {
    if (strcmp(job, newcomer) == 0) {
        return REKNIT_OK;
    }
    slice key = differing_key(job, newcomer);
    error->text[0] = '\0';
    append_quoted(error, "this worker's environment differs from the job's in ", key, (slice){0});
    append_quoted(error, ": it has ", value_of(newcomer, key), value_of(job, key));
    append_quoted(error, ", and the job has ", value_of(job, key), value_of(newcomer, key));
    return REKNIT_MISMATCH;
}

reknit_status rk_fingerprint_resume(const char *saved, const char *job, rk_error *error) {
    slice key = find_difference(saved, job, false);
    if (!key.start) {
        return REKNIT_OK;
    }
    error->text[0] = '\0';
    append_quoted(error, "checkpoint-dir holds a checkpoint of a job that differs in ", key,
                  (slice){0});
    append_quoted(error, ": it had ", value_of(saved, key), value_of(job, key));
    append_quoted(error, ", and this job has ", value_of(job, key), value_of(saved, key));
    return REKNIT_MISMATCH;
}
