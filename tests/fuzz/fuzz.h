/* One libFuzzer program holds the C targets, and $REKNIT_FUZZ names the one to run. A target states
 * its properties with RK_ASSERT. It may keep files in the working directory. */
#pragma once

#include "base/json.h"

typedef void fuzz_target(const uint8_t *bytes, size_t length);

fuzz_target fuzz_frames, fuzz_hello, fuzz_control, fuzz_packet, fuzz_request, fuzz_nccl_control,
    fuzz_checkpoint, fuzz_manifest, fuzz_roster, fuzz_settings, fuzz_admission, fuzz_watch,
    fuzz_cloud;

/* These make seeds with the product's own encoders, so that they follow its formats. */
void seed_frames(void);
void seed_control(void);
void seed_packet(void);
void seed_request(void);
void seed_nccl_control(void);

/* Adds the bytes to the corpus, and frees them. */
void add_seed(rk_buffer *seed);

/* Frees both. */
void assert_same(rk_buffer *a, rk_buffer *b);

bool is_utf8(const char *text);

/* Changes one value of the tree, and leaves it JSON. */
void mutate_json(cJSON *root, unsigned *random);

size_t LLVMFuzzerMutate(uint8_t *bytes, size_t length, size_t room);
