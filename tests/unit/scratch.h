/* For suites that work in a temporary directory. */
#pragma once

#include <ftw.h>
#include <stdio.h>

static inline int remove_entry(const char *entry, const struct stat *status, int type,
                               struct FTW *place) {
    (void)status, (void)type, (void)place;
    return remove(entry);
}

static inline void remove_scratch(const char *top) {
    nftw(top, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}
