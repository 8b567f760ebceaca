/* What the trainers that tests control from outside have in common. See controls.py.
 *
 * A trainer waits at a point for as long as the test locks the file CONTROLS/WORKER.POINT, and
 * misbehaves in a named way if CONTROLS/WORKER.WAY exists. It reports in lines of JSON. With
 * several processes, WORKER ends in the local rank, as in worker-0.1. */
#pragma once

#include "reknit.h"

extern reknit_world *world;
extern int rank;
extern size_t reached; /* the first step that this life has not begun */

typedef struct {
    const char *prefix;
    size_t *value;
} argument;

/* Takes CONTROLS, and then the `known` arguments, whose list ends with {0}. */
void read_arguments(int count, char **words, const argument *known);

__attribute__((format(printf, 2, 3))) void mark(const char *name, const char *format, ...);

/* Exits unless it is OK. */
void check(reknit_status status);

bool is_told_to(const char *way);
void pass(const char *point);
void pass_in_step(const char *point, size_t step);

void *allocate(size_t count, size_t item_size);
uint64_t mix(uint64_t hash, uint64_t value);
void absorb(uint64_t *hash, const void *bytes, size_t length);
