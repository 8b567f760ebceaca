#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "fuzz.h"

int LLVMFuzzerInitialize(int *count, char ***words);
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length);
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t length, size_t room, unsigned random);

static const struct {
    const char *name;
    fuzz_target *run;
    void (*seed)(void);
} TARGETS[] = {
    {"frames", fuzz_frames, seed_frames},
    {"hello", fuzz_hello, NULL},
    {"control", fuzz_control, seed_control},
    {"packet", fuzz_packet, seed_packet},
    {"request", fuzz_request, seed_request},
    {"nccl_control", fuzz_nccl_control, seed_nccl_control},
    {"checkpoint", fuzz_checkpoint, NULL},
    {"manifest", fuzz_manifest, NULL},
    {"roster", fuzz_roster, NULL},
    {"settings", fuzz_settings, NULL},
    {"admission", fuzz_admission, NULL},
    {"watch", fuzz_watch, NULL},
    {"cloud", fuzz_cloud, NULL},
};

static fuzz_target *chosen;

void add_seed(rk_buffer *seed) {
    static int count;
    char path[32];
    snprintf(path, sizeof path, "corpus/made-%d", count++);
    FILE *file = fopen(path, "w");
    RK_ASSERT(file && fwrite(seed->data, 1, seed->length, file) == seed->length);
    fclose(file);
    rk_buffer_free(seed);
}

void assert_same(rk_buffer *a, rk_buffer *b) {
    RK_ASSERT(a->length == b->length);
    RK_ASSERT(memcmp(rk_buffer_text(a), rk_buffer_text(b), a->length) == 0);
    rk_buffer_free(a);
    rk_buffer_free(b);
}

bool is_utf8(const char *text) {
    size_t length = 1;
    while (*text && (length = rk_text_character_length(text)) > 0) {
        text += length;
    }
    return length > 0;
}

/* With no target named, it lists them. */
int LLVMFuzzerInitialize(int *count, char ***words) {
    (void)count, (void)words;
    const char *name = getenv("REKNIT_FUZZ");
    for (size_t i = 0; i < RK_COUNT(TARGETS); i++) {
        if (!name) {
            puts(TARGETS[i].name);
        } else if (strcmp(name, TARGETS[i].name) == 0) {
            chosen = TARGETS[i].run;
            if (TARGETS[i].seed) {
                TARGETS[i].seed();
            }
            return 0;
        }
    }
    if (name) {
        fprintf(stderr, "no target is called %s\n", name);
    }
    exit(name ? 2 : 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    chosen(bytes, length);
    return 0;
}

/* Most changes to bytes leave no JSON, and teach nothing. So where the input, or a line of it, is
 * JSON, three changes in four are made to the tree. */
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t length, size_t room, unsigned random) {
    size_t start = 0;
    size_t end = length;
    cJSON *tree = rk_json_parse(bytes, length);
    if (!tree && length > 0) {
        start = (size_t)rand_r(&random) % length;
        const uint8_t *before = memrchr(bytes, '\n', start);
        const uint8_t *after = memchr(bytes + start, '\n', length - start);
        start = before ? (size_t)(before - bytes) + 1 : 0;
        end = after ? (size_t)(after - bytes) : length;
        tree = rk_json_parse(bytes + start, end - start);
    }
    rk_buffer changed = {0};
    if (tree && tree->child && rand_r(&random) % 4 != 0) {
        mutate_json(tree, &random);
        rk_put_bytes(&changed, bytes, start);
        rk_json_print(&changed, tree);
        rk_put_bytes(&changed, bytes + end, length - end);
    }
    if (changed.length > 0 && changed.length <= room) {
        length = changed.length;
        memcpy(bytes, changed.data, length);
    } else {
        length = LLVMFuzzerMutate(bytes, length, room);
    }
    rk_buffer_free(&changed);
    cJSON_Delete(tree);
    return length;
}
