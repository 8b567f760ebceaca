/* A state image: the tensors that trainers lend, as one flat run of opaque bytes. It is equal on
 * all workers, and may be far larger than a sidecar's memory. */
#pragma once

#include "base/status.h"

typedef struct {
    uint64_t length;        /* 0 means that there is no image */
    uint64_t frozen_offset; /* the bytes before it change with training, and the rest do not */
    uint64_t frozen_hash;   /* of the rest */
} rk_image_layout;

/* Supplies an image's bytes. Training is held until `done`. */
typedef struct {
    /* May block or fail. Offsets only rise, and `length` is at most 4 MiB. */
    reknit_status (*read)(void *context, uint64_t offset, uint64_t length, uint8_t *place,
                          rk_error *error);
    /* Called exactly once, never during a read, and from any thread. */
    void (*done)(void *context);
    void *context;
} rk_image_source;

static inline uint64_t rk_image_frozen_length(const rk_image_layout *layout) {
    return layout->length - layout->frozen_offset;
}
