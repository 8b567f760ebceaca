#include "config/values.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum {
    WORD_SIZE = 16
};

static const double KIB = 1024;
static const double DAY_MS = 86400e3;

typedef struct {
    const char *spellings; /* each followed by a space */
    double factor;
} unit;

/* A number and the letters after it. */
typedef struct {
    double amount;
    char unit[WORD_SIZE];
} term;

static const char *skip_spaces(const char *text) {
    while (isspace((unsigned char)*text)) {
        text++;
    }
    return text;
}

bool rk_trim(char *to, size_t size, const char *text) {
    text = skip_spaces(text);
    size_t length = strlen(text);
    while (length > 0 && isspace((unsigned char)text[length - 1])) {
        length--;
    }
    if (length >= size) {
        return false;
    }
    memcpy(to, text, length);
    to[length] = '\0';
    return true;
}

static bool is_among(const char *word, const char *spellings) {
    size_t length = strlen(word);
    for (const char *next = spellings; *next; next = strchr(next, ' ') + 1) {
        if (strcspn(next, " ") == length && strncasecmp(next, word, length) == 0) {
            return true;
        }
    }
    return false;
}

/* Reads one term and moves `*text` to the next. */
static bool read_term(const char **text, term *result) {
    const char *start = skip_spaces(*text);
    char *end = NULL;
    result->amount = strtod(start, &end);
    size_t digits = (size_t)(end - start);
    /* strtod also takes what is no amount here: "inf", "nan", hexadecimal and a minus. */
    if (digits == 0 || *start == '-' || strspn(start, "0123456789.eE+-") < digits) {
        return false;
    }
    const char *message_log = skip_spaces(end);
    size_t length = 0;
    while (isalpha((unsigned char)message_log[length])) {
        length++;
    }
    if (length >= sizeof result->unit) {
        return false;
    }
    memcpy(result->unit, message_log, length);
    result->unit[length] = '\0';
    *text = skip_spaces(message_log + length);
    return true;
}

static bool read_only_term(const char *text, term *result) {
    return read_term(&text, result) && *text == '\0';
}

/* Multiplies the amount by its unit. Returns false if there is no such unit. */
static bool scale(term *value, const unit *units, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (is_among(value->unit, units[i].spellings)) {
            value->amount *= units[i].factor;
            return true;
        }
    }
    return false;
}

static uint64_t nearest_whole(double amount) {
    uint64_t whole = (uint64_t)amount;
    return amount - (double)whole >= 0.5 ? whole + 1 : whole;
}

reknit_status rk_parse_bool(const char *text, bool *value, rk_error *error) {
    char word[WORD_SIZE];
    if (rk_trim(word, sizeof word, text)) {
        bool yes = is_among(word, "true t yes y on 1 ");
        if (yes || is_among(word, "false f no n off 0 ")) {
            *value = yes;
            return REKNIT_OK;
        }
    }
    return RK_FAIL(error, REKNIT_INVALID, "use true or false");
}

reknit_status rk_parse_count(const char *text, uint32_t least, uint32_t most, uint32_t *value,
                             rk_error *error) {
    term count;
    if (!read_only_term(text, &count) || count.unit[0] || count.amount < least ||
        count.amount > most || count.amount != (uint32_t)count.amount) {
        return RK_FAIL(error, REKNIT_INVALID, "use a whole number from %" PRIu32 " to %" PRIu32,
                       least, most);
    }
    *value = (uint32_t)count.amount;
    return REKNIT_OK;
}

static bool sum_duration(const char *text, double *total) {
    const unit units[] = {
        {"ms msec msecs millisecond milliseconds ", 1},
        {"s sec secs second seconds ", 1e3},
        {"m min mins minute minutes ", 60e3},
        {"h hr hrs hour hours ", 3600e3},
        {"d day days ", DAY_MS},
    };
    term part;
    if (read_only_term(text, &part) && !part.unit[0]) {
        *total = part.amount * 1e3;
        return true;
    }
    *total = 0;
    do {
        if (!read_term(&text, &part) || !scale(&part, units, RK_COUNT(units))) {
            return false;
        }
        *total += part.amount;
    } while (*text);
    return true;
}

reknit_status rk_parse_duration(const char *text, int64_t *milliseconds, rk_error *error) {
    double total = 0;
    if (!sum_duration(text, &total)) {
        return RK_FAIL(error, REKNIT_INVALID, "use a duration such as 500ms, 90s, 1m30s or 2h");
    }
    if (total > 365 * DAY_MS) {
        return RK_FAIL(error, REKNIT_INVALID, "use a duration of at most 365d");
    }
    *milliseconds = (int64_t)nearest_whole(total);
    return REKNIT_OK;
}

reknit_status rk_parse_size(const char *text, uint64_t *bytes, rk_error *error) {
    const double tebibyte = KIB * KIB * KIB * KIB;
    const unit units[] = {
        {" b ", 1},
        {"k kb ", 1e3},
        {"m mb ", 1e6},
        {"g gb ", 1e9},
        {"t tb ", 1e12},
        {"ki kib ", KIB},
        {"mi mib ", KIB * KIB},
        {"gi gib ", KIB * KIB * KIB},
        {"ti tib ", tebibyte},
    };
    term size;
    bool readable = read_only_term(text, &size);
    if (readable && strcmp(size.unit, "m") == 0) {
        return RK_FAIL(error, REKNIT_INVALID,
                       "to Kubernetes, m means thousandths of a byte; use %.10gMi or %.10gM",
                       size.amount, size.amount);
    }
    if (!readable || !scale(&size, units, RK_COUNT(units))) {
        return RK_FAIL(error, REKNIT_INVALID, "use a size such as 512Mi, 2Gi or 2G");
    }
    if (size.amount > 64 * tebibyte) {
        return RK_FAIL(error, REKNIT_INVALID, "use a size of at most 64Ti");
    }
    *bytes = nearest_whole(size.amount);
    return REKNIT_OK;
}

rk_short_text rk_size_quantity(uint64_t bytes) {
    static const char *const units[] = {"", "Ki", "Mi", "Gi", "Ti"};
    size_t power = 0;
    while (bytes > 0 && bytes % 1024 == 0 && power + 1 < RK_COUNT(units)) {
        bytes /= 1024;
        power++;
    }
    rk_short_text result;
    snprintf(result.text, sizeof result.text, "%" PRIu64 "%s", bytes, units[power]);
    return result;
}

reknit_status rk_parse_cpu(const char *text, uint64_t *millicores, rk_error *error) {
    const unit units[] = {{" cpu cpus core cores ", 1e3}, {"m millicores ", 1}};
    term cpu;
    if (!read_only_term(text, &cpu) || !scale(&cpu, units, RK_COUNT(units)) ||
        cpu.amount > 1024e3) {
        return RK_FAIL(error, REKNIT_INVALID, "use up to 1024 cores, such as 2, 0.5 or 500m");
    }
    *millicores = nearest_whole(cpu.amount);
    return REKNIT_OK;
}
