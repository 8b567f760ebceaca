#include "controls.h"

#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

reknit_world *world;
int rank = -1;
size_t reached;

static const char *controls;
static const char *worker;

static void read_argument(const char *word, const argument *known) {
    for (; known->prefix; known++) {
        if (strncmp(word, known->prefix, strlen(known->prefix)) == 0) {
            *known->value = strtoull(word + strlen(known->prefix), NULL, 10);
            return;
        }
    }
    fprintf(stderr, "trainer: unknown argument %s\n", word);
    exit(2);
}

static const char *name_worker(const char *directory) {
    static char name[NAME_MAX];
    const char *processes = getenv("LOCAL_WORLD_SIZE");
    if (!processes || strcmp(processes, "1") == 0) {
        return basename(directory);
    }
    snprintf(name, sizeof name, "%s.%s", basename(directory), getenv("LOCAL_RANK"));
    return name;
}

void read_arguments(int count, char **words, const argument *known) {
    const char *directory = getenv("REKNIT_DIR");
    if (count < 2 || !directory) {
        fprintf(stderr, "trainer: needs REKNIT_DIR, and a directory of controls\n");
        exit(2);
    }
    controls = words[1];
    worker = name_worker(directory);
    for (int i = 2; i < count; i++) {
        read_argument(words[i], known);
    }
}

void mark(const char *name, const char *format, ...) {
    char fields[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fields, sizeof fields, format, arguments);
    va_end(arguments);
    printf("{\"event\":\"%s\",\"pod\":\"%s\",\"pid\":%d,\"rank\":%d,%s}\n", name, worker, getpid(),
           rank, fields);
    fflush(stdout);
}

void check(reknit_status status) {
    if (status != REKNIT_OK) {
        fprintf(stderr, "%s: %s\n", worker, reknit_error(world));
        mark("trainer_error", "\"status\":%d,\"reached\":%zu", status, reached);
        exit(reknit_exit_code(status));
    }
}

static int open_control(const char *name) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s.%s", controls, worker, name);
    return open(path, O_RDONLY | O_CLOEXEC);
}

bool is_told_to(const char *way) {
    int fd = open_control(way);
    if (fd >= 0) {
        close(fd);
    }
    return fd >= 0;
}

void pass(const char *point) {
    int fd = open_control(point);
    if (fd >= 0) {
        mark("trainer_held", "\"point\":\"%s\",\"replaying\":%s", point,
             world && reknit_replaying(world) ? "true" : "false");
        flock(fd, LOCK_SH);
        close(fd);
    }
}

void pass_in_step(const char *point, size_t step) {
    char name[64];
    snprintf(name, sizeof name, "%s-%zu", point, step);
    pass(name);
}

void *allocate(size_t count, size_t item_size) {
    void *memory = calloc(count + 1, item_size);
    if (!memory) {
        abort();
    }
    return memory;
}

uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15 + 1;
    return hash ^ hash >> 29;
}

void absorb(uint64_t *hash, const void *bytes, size_t length) {
    for (size_t at = 0; at < length; at += sizeof(uint64_t)) {
        uint64_t word = 0;
        memcpy(&word, (const char *)bytes + at,
               length - at < sizeof word ? length - at : sizeof word);
        *hash = mix(*hash, word);
    }
}
