/* Each test works in a scratch directory of its own, on a sample job of three workers. */
#pragma once

#include <criterion/criterion.h>
#include <sys/stat.h>
#include <unistd.h>

#include "disk/folder.h"
#include "disk/owner.h"

#define DISK "checkpoints"
#define ASSERT_OK(call) cr_assert_eq(call, REKNIT_OK, "%s", error.text)
#define ASSERT_FAILS(call, status, part)                                                           \
    do {                                                                                           \
        error.text[0] = '\0';                                                                      \
        cr_assert_eq(call, status, "%s", error.text);                                              \
        cr_assert(strstr(error.text, part), "no \"%s\" in: %s", part, error.text);                 \
    } while (0)

extern rk_error error;

/* Where the helpers below keep checkpoints. It starts as DISK, which exists. */
extern const char *directory;

void enter_scratch(void);
void leave_scratch(void);
#define DISK_SUITE(name)                                                                           \
    TestSuite(name, .init = enter_scratch, .fini = leave_scratch, .timeout = 120)

/* Bytes that differ with `seed`. They last until the test ends. */
rk_bytes pattern(uint64_t seed, size_t length);

/* The sample job. Slots 0 and 2 have local parts. The golden checkpoints hold it, so it never
 * changes. */
rk_saved_id id_of(uint64_t generation, uint64_t step);
rk_saved_common sample_common(uint64_t step);
rk_bytes sample_local(uint64_t step, uint32_t slot);

/* `directory`, for the job whose identity is `job`. */
extern uint64_t job;
const rk_disk *own_disk(void);

/* Claims `directory` for a job that is described as "job N", with a lease of LEASE. */
#define LEASE (&(rk_disk_lease){.holder = 1, .duration_ms = 500})
REKNIT_MUST_USE reknit_status claim(uint64_t claimant);

/* `source` may be NULL. */
REKNIT_MUST_USE reknit_status write_contribution(const rk_disk_contribution *contribution,
                                                 const rk_image_source *source);
REKNIT_MUST_USE reknit_status write_common(rk_saved_id id, const rk_saved_common *common);
REKNIT_MUST_USE reknit_status write_local(rk_saved_id id, uint32_t slot, rk_bytes local);

void write_uncommitted(rk_saved_id id);
bool commit(rk_saved_id id);
void save(rk_saved_id id);

typedef struct {
    rk_image_layout layout;
    rk_bytes bytes;
} image;

/* The frozen bytes follow from their hash. */
image make_image(uint64_t seed, size_t changing, size_t frozen, uint64_t frozen_hash);
image sample_image(uint64_t step);

/* A source that checks how it is used. */
typedef struct {
    image image;
    uint64_t fails_from; /* 0 for never */
    uint64_t next;
    uint64_t given;
    int done;
} image_source;
rk_image_source source_of(image_source *state);

/* Share 0 comes with the rest of the sample. Returns how many bytes were read from the image. */
uint64_t write_share(rk_saved_id id, image whole, uint32_t share, uint32_t shares);
uint64_t save_with_image(rk_saved_id id, image whole, uint32_t shares);
void assert_has_image(rk_saved_id id, image expected);

/* Reads a checkpoint, and compares all that it delivers. `locals` is by slot. */
void assert_reads_as(rk_saved_id id, const rk_slot_set *slots, const rk_saved_common *common,
                     const rk_bytes *locals);
void assert_reads_as_sample(rk_saved_id id);
REKNIT_MUST_USE reknit_status try_read(rk_saved_id id, const rk_slot_set *slots);

/* What the last scan found, and what it logged. */
extern rk_disk_scan scan;
extern char scan_log[8192];
REKNIT_MUST_USE reknit_status scan_after(rk_rollback rollback);
REKNIT_MUST_USE reknit_status scan_afresh(void);
void assert_newest(rk_saved_id id);

typedef struct {
    char text[512];
} path;

/* Of a checkpoint's file, or with "" of its folder. */
path path_of(rk_saved_id id, const char *file);

/* The sorted names in a directory, with spaces between them, until the next call. */
const char *listing(const char *of);

/* The same without the done files. */
const char *files_of(rk_saved_id id);

rk_buffer read_file(const char *name);
void write_file(const char *name, const void *bytes, size_t length);
/* An offset from the end is negative. */
void flip_bit(const char *name, off_t offset);

/* Rewrites a manifest, with a checksum that holds. */
void edit_manifest(rk_saved_id id, const char *from, const char *to);

/* Makes a file, or a directory and its files, an hour old. */
void age(const char *name);

/* Runs `work` in a process of its own, where it must use RK_ASSERT and MUST. */
pid_t spawn(void (*work)(uint32_t), uint32_t argument);
void assert_succeeds(pid_t child);
#define MUST(call) ((call) == REKNIT_OK ? (void)0 : rk_panic(__FILE__, __LINE__, error.text))
