/* Heap memory for bookkeeping. Running out of it ends the process, which the job survives. Memory
 * sized by a peer's or a user's number is checked against a limit first. */
#pragma once

#include <stddef.h>

/* Zeroed, and never NULL. */
void *rk_allocate(size_t count, size_t size) __attribute__((returns_nonnull));

/* Returns `items`, moved if need be, with room for `needed` items. */
void *rk_grow(void *items, size_t *capacity, size_t needed, size_t size)
    __attribute__((returns_nonnull));

char *rk_duplicate(const char *text) __attribute__((returns_nonnull));
