#include "unit/disk/support.h"

#include <fcntl.h>
#include <ftw.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <xxhash.h>

#include "base/memory.h"
#include "base/text.h"
#include "kube/file.h"
#include "unit/scratch.h"

rk_error error;
const char *directory = DISK;
rk_disk_scan scan;
char scan_log[8192];

static char scratch[] = "/tmp/reknit-vault-XXXXXX";
static void **kept;
static size_t kept_count, kept_capacity;

static void *allocate_for_test(size_t size) {
    kept = (void **)rk_grow((void *)kept, &kept_capacity, kept_count + 1, sizeof *kept);
    return kept[kept_count++] = rk_allocate(RK_MAX(size, 1), 1);
}

void enter_scratch(void) {
    umask(022);
    cr_assert(mkdtemp(scratch) && chmod(scratch, 0755) == 0 && chdir(scratch) == 0);
    cr_assert_eq(mkdir(DISK, 0755), 0);
}

void leave_scratch(void) {
    remove_scratch(scratch);
    while (kept_count > 0) {
        free(kept[--kept_count]);
    }
    free((void *)kept);
}

rk_bytes pattern(uint64_t seed, size_t length) {
    uint8_t *bytes = allocate_for_test(length);
    for (size_t i = 0; i < length; i++) {
        seed = seed * 6364136223846793005U + 1442695040888963407U;
        bytes[i] = (uint8_t)(seed >> 56);
    }
    return (rk_bytes){bytes, length};
}

rk_saved_id id_of(uint64_t generation, uint64_t step) {
    return (rk_saved_id){generation, step * 10, generation + 4, step};
}

rk_saved_common sample_common(uint64_t step) {
    rk_saved_entry *setup = allocate_for_test(3 * sizeof *setup);
    setup[0] =
        (rk_saved_entry){{.kind = RK_CALL_BROADCAST, .type = REKNIT_INT64, .root = 1, .count = 2},
                         {{0x02}},
                         pattern(1, 16)};
    setup[1] = (rk_saved_entry){
        {.kind = RK_CALL_ALLREDUCE, .type = REKNIT_FLOAT32, .op = REKNIT_MAX, .count = 3},
        {{0x07}},
        pattern(2, 12)};
    rk_signature_set_name(&setup[1].signature, "scale");
    setup[2] = (rk_saved_entry){.signature.kind = RK_CALL_BARRIER, .contributors = {{0x05}}};
    return (rk_saved_common){.workers = 3,
                             .environment = "lr=0.1\nmodel=r\xc3\xa9seau\n",
                             .local_owners = {{0x05}},
                             .shared = pattern(100 + step, 48),
                             .setup = setup,
                             .setup_count = 3};
}

rk_bytes sample_local(uint64_t step, uint32_t slot) {
    return pattern(1000 * step + slot, 20 + slot);
}

void write_unsealed(rk_saved_id id) {
    rk_saved_common common = sample_common(id.step);
    ASSERT_OK(rk_disk_write_common(directory, &id, &common, &error));
    ASSERT_OK(rk_disk_write_local(directory, &id, 0, sample_local(id.step, 0), &error));
    ASSERT_OK(rk_disk_write_local(directory, &id, 2, sample_local(id.step, 2), &error));
}

bool seal(rk_saved_id id) {
    bool sealed = false;
    ASSERT_OK(rk_disk_commit(directory, &id, &sealed, &error));
    return sealed;
}

void save(rk_saved_id id) {
    write_unsealed(id);
    cr_assert(seal(id));
}

typedef struct {
    rk_saved_entry *setup;
    size_t setup_count, capacity;
    rk_slot_set local_owners;
    rk_bytes shared;
    rk_bytes locals[RK_MAX_WORKERS];
} delivery;

static reknit_status make_place(rk_bytes *bytes, uint64_t length, uint8_t **place) {
    *place = allocate_for_test(length);
    *bytes = (rk_bytes){*place, length};
    return REKNIT_OK;
}

static reknit_status take_entry(void *context, const rk_saved_entry *entry, uint8_t **place,
                                rk_error *unused) {
    (void)unused;
    delivery *got = context;
    cr_assert_null(got->shared.bytes, "an entry came after the shared part");
    got->setup = rk_grow(got->setup, &got->capacity, got->setup_count + 1, sizeof *entry);
    got->setup[got->setup_count] = *entry;
    return make_place(&got->setup[got->setup_count++].result, entry->result.length, place);
}

static reknit_status take_shared(void *context, const rk_slot_set *local_owners, uint64_t length,
                                 uint8_t **place, rk_error *unused) {
    (void)unused;
    delivery *got = context;
    got->local_owners = *local_owners;
    return make_place(&got->shared, length, place);
}

static reknit_status take_local(void *context, uint32_t slot, uint64_t length, uint8_t **place,
                                rk_error *unused) {
    (void)unused;
    return make_place(&((delivery *)context)->locals[slot], length, place);
}

static reknit_status deliver(rk_saved_id id, const rk_slot_set *slots, delivery *got) {
    rk_disk_reader reader = {got, take_entry, take_shared, take_local};
    return rk_disk_read(directory, &id, slots, &reader, &error);
}

reknit_status try_read(rk_saved_id id, const rk_slot_set *slots) {
    delivery got = {0};
    reknit_status status = deliver(id, slots, &got);
    free(got.setup);
    return status;
}

static bool came_as(rk_bytes got, rk_bytes expected) {
    return got.bytes && got.length == expected.length &&
           (got.length == 0 || memcmp(got.bytes, expected.bytes, got.length) == 0);
}

static bool same_entry(const rk_saved_entry *got, const rk_saved_entry *expected) {
    return rk_signature_equal(&got->signature, &expected->signature) &&
           strcmp(got->signature.key_label, expected->signature.key_label) == 0 &&
           rk_slot_set_equal(&got->contributors, &expected->contributors) &&
           came_as(got->result, expected->result);
}

void assert_reads_as(rk_saved_id id, const rk_slot_set *slots, const rk_saved_common *common,
                     const rk_bytes *locals) {
    delivery got = {0};
    ASSERT_OK(deliver(id, slots, &got));
    cr_assert_eq(got.setup_count, common->setup_count);
    for (size_t i = 0; i < got.setup_count; i++) {
        cr_assert(same_entry(&got.setup[i], &common->setup[i]), "set-up entry %zu", i);
    }
    free(got.setup);
    cr_assert(came_as(got.shared, common->shared));
    cr_assert(rk_slot_set_equal(&got.local_owners, &common->local_owners));
    for (uint32_t slot = 0; slot < RK_MAX_WORKERS; slot++) {
        bool due = rk_slot_set_has(slots, slot) && rk_slot_set_has(&common->local_owners, slot);
        cr_assert(due ? came_as(got.locals[slot], locals[slot]) : !got.locals[slot].bytes,
                  "slot %" PRIu32, slot);
    }
}

void assert_reads_as_sample(rk_saved_id id) {
    rk_saved_common common = sample_common(id.step);
    rk_bytes locals[] = {sample_local(id.step, 0), {0}, sample_local(id.step, 2)};
    assert_reads_as(id, &(rk_slot_set){{0x07}}, &common, locals);
}

reknit_status scan_after(rk_rollback rollback) {
    int log = memfd_create("log", 0);
    int saved = dup(STDERR_FILENO);
    RK_ASSERT(log >= 0 && saved >= 0 && dup2(log, STDERR_FILENO) >= 0);
    reknit_status status = rk_disk_find_newest(directory, &rollback, &scan, &error);
    dup2(saved, STDERR_FILENO);
    memset(scan_log, 0, sizeof scan_log);
    RK_ASSERT(pread(log, scan_log, sizeof scan_log - 1, 0) >= 0);
    close(log);
    close(saved);
    return status;
}

reknit_status scan_afresh(void) {
    return scan_after((rk_rollback){0});
}

void assert_newest(rk_saved_id id) {
    ASSERT_OK(scan_afresh());
    cr_assert_str_eq(rk_disk_folder_name(&scan.newest).text, rk_disk_folder_name(&id).text);
}

path path_of(rk_saved_id id, const char *file) {
    path made = {""};
    rk_text_append(made.text, sizeof made.text, "%s/%s/%s", directory,
                   rk_disk_folder_name(&id).text, file);
    return made;
}

const char *listing(const char *of) {
    static char names[2048];
    names[0] = '\0';
    struct dirent **entries;
    int count = scandir(of, &entries, NULL, alphasort);
    cr_assert_geq(count, 0, "cannot list %s", of);
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        if (strcmp(name, ".") != 0 && strcmp(name, "..") != 0) {
            rk_text_append(names, sizeof names, "%s%s", names[0] ? " " : "", name);
        }
        free(entries[i]);
    }
    free((void *)entries);
    return names;
}

rk_buffer read_file(const char *name) {
    rk_buffer contents = {0};
    ASSERT_OK(rk_file_read_at(AT_FDCWD, name, 1 << 20, &contents, &error));
    return contents;
}

/* In place, as ext4 flushes a file that was truncated to nothing, which is slow. */
void write_file(const char *name, const void *bytes, size_t length) {
    int file = open(name, O_WRONLY | O_CREAT, 0644);
    cr_assert(file >= 0 && write(file, bytes, length) == (ssize_t)length &&
                  ftruncate(file, (off_t)length) == 0,
              "cannot write %s", name);
    close(file);
}

void flip_bit(const char *name, size_t offset) {
    int file = open(name, O_RDWR);
    uint8_t byte = 0;
    cr_assert(file >= 0 && pread(file, &byte, 1, (off_t)offset) == 1);
    byte ^= (uint8_t)(1U << (offset % 8));
    cr_assert_eq(pwrite(file, &byte, 1, (off_t)offset), 1);
    close(file);
}

void edit_manifest(rk_saved_id id, const char *from, const char *to) {
    rk_buffer old = read_file(path_of(id, RK_DISK_MANIFEST).text);
    const char *text = rk_buffer_text(&old);
    const char *found = strstr(text, from);
    const char *ending = strstr(text, "\n  \"checksum\"");
    cr_assert(found && ending);
    const char *rest = found + strlen(from);
    rk_buffer edited = {0};
    rk_put_format(&edited, "%.*s%s%.*s\n", (int)(found - text), text, to, (int)(ending - rest),
                  rest);
    rk_put_format(&edited, "  \"checksum\": \"%016" PRIx64 "\"\n}\n",
                  (uint64_t)XXH3_64bits(edited.data, edited.length));
    write_file(path_of(id, RK_DISK_MANIFEST).text, edited.data, edited.length);
    rk_buffer_free(&old);
    rk_buffer_free(&edited);
}

static int age_entry(const char *name, const struct stat *status, int type, struct FTW *place) {
    (void)status, (void)type, (void)place;
    struct timespec then = {.tv_sec = time(NULL) - 3600};
    return utimensat(AT_FDCWD, name, (struct timespec[]){then, then}, 0);
}

void age(const char *name) {
    cr_assert_eq(nftw(name, age_entry, 4, FTW_PHYS), 0);
}

pid_t spawn(void (*work)(uint32_t), uint32_t argument) {
    pid_t child = fork();
    RK_ASSERT(child >= 0);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        work(argument);
        _exit(0);
    }
    return child;
}

void assert_succeeds(pid_t child) {
    int status = -1;
    cr_assert_eq(waitpid(child, &status, 0), child);
    cr_assert_eq(status, 0, "a child ended with the wait status %#x", (unsigned)status);
}
