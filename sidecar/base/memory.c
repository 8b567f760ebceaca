#include "base/memory.h"

#include <stdlib.h>
#include <string.h>

#include "base/status.h"

static void *checked(void *memory) {
    if (!memory) {
        rk_panic(__FILE__, __LINE__, "out of memory");
    }
    return memory;
}

void *rk_allocate(size_t count, size_t size) {
    return checked(calloc(RK_MAX(count, 1), RK_MAX(size, 1)));
}

void *rk_grow(void *items, size_t *capacity, size_t needed, size_t size) {
    if (items && needed <= *capacity) {
        return items;
    }
    *capacity = RK_MAX(RK_MAX(needed, 8), *capacity * 2);
    return checked(reallocarray(items, *capacity, size));
}

char *rk_duplicate(const char *text) {
    return checked(strdup(text));
}
