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
uint64_t job = 0x0123456789abcdef;
rk_disk_scan scan;
char scan_log[8192];

static char scratch[] = "/tmp/reknit-disk-XXXXXX";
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

const rk_disk *own_disk(void) {
    static rk_disk disk;
    disk = (rk_disk){directory, job};
    return &disk;
}

reknit_status claim(uint64_t claimant) {
    char description[32] = "";
    rk_text_append(description, sizeof description, "job %" PRIu64, claimant);
    return rk_disk_claim(&(rk_disk){directory, claimant}, LEASE, description, &error);
}

reknit_status write_contribution(const rk_disk_contribution *contribution,
                                 const rk_image_source *source) {
    rk_write_guard guard;
    rk_write_guard_init(&guard, source);
    return rk_disk_write(own_disk(), contribution, &guard, &error);
}

reknit_status write_common(rk_saved_id id, const rk_saved_common *common) {
    return write_contribution(&(rk_disk_contribution){.id = id, .common = common}, NULL);
}

reknit_status write_local(rk_saved_id id, uint32_t slot, rk_bytes local) {
    return write_contribution(&(rk_disk_contribution){.id = id, .slot = slot, .local = &local},
                              NULL);
}

void write_uncommitted(rk_saved_id id) {
    rk_saved_common common = sample_common(id.step);
    ASSERT_OK(write_common(id, &common));
    ASSERT_OK(write_local(id, 0, sample_local(id.step, 0)));
    ASSERT_OK(write_local(id, 2, sample_local(id.step, 2)));
}

bool commit(rk_saved_id id) {
    bool committed = false;
    ASSERT_OK(rk_disk_commit(own_disk(), &id, &(rk_rollback){0}, &committed, &error));
    return committed;
}

void save(rk_saved_id id) {
    write_uncommitted(id);
    cr_assert(commit(id));
}

image make_image(uint64_t seed, size_t changing, size_t frozen, uint64_t frozen_hash) {
    uint8_t *bytes = allocate_for_test(changing + frozen);
    memcpy(bytes, pattern(seed, changing).bytes, changing);
    memcpy(bytes + changing, pattern(frozen_hash, frozen).bytes, frozen);
    return (image){{changing + frozen, changing, frozen_hash}, {bytes, changing + frozen}};
}

image sample_image(uint64_t step) {
    return make_image(step, 50, 30, 0xf0);
}

static reknit_status read_source(void *context, uint64_t offset, uint64_t length, uint8_t *place,
                                 rk_error *failure) {
    image_source *self = context;
    cr_assert(self->done == 0 && offset >= self->next && length > 0 && length <= 4 << 20);
    self->next = offset + length;
    if (self->fails_from > 0 && self->next > self->fails_from) {
        return RK_FAIL(failure, REKNIT_FAILED, "the trainer is gone");
    }
    memcpy(place, self->image.bytes.bytes + offset, length);
    self->given += length;
    return REKNIT_OK;
}

static void end_source(void *context) {
    ((image_source *)context)->done++;
}

rk_image_source source_of(image_source *state) {
    return (rk_image_source){read_source, end_source, state};
}

uint64_t write_share(rk_saved_id id, image whole, uint32_t share, uint32_t shares) {
    rk_saved_common common = sample_common(id.step);
    image_source state = {.image = whole};
    rk_image_source source = source_of(&state);
    rk_disk_contribution own = {.id = id,
                                .common = share == 0 ? &common : NULL,
                                .image = whole.layout,
                                .share = share,
                                .shares = shares};
    ASSERT_OK(write_contribution(&own, &source));
    cr_assert_eq(state.done, 1);
    for (uint32_t slot = 0; share == 0 && slot <= 2; slot += 2) {
        ASSERT_OK(write_local(id, slot, sample_local(id.step, slot)));
    }
    return state.given;
}

uint64_t save_with_image(rk_saved_id id, image whole, uint32_t shares) {
    uint64_t given = 0;
    for (uint32_t share = 0; share < shares; share++) {
        cr_assert_not(commit(id), "committed without share %" PRIu32, share);
        given += write_share(id, whole, share, shares);
    }
    cr_assert(commit(id));
    return given;
}

void assert_has_image(rk_saved_id id, image expected) {
    rk_image_layout layout;
    rk_disk_image *stored;
    ASSERT_OK(rk_disk_image_open(directory, &id, &layout, &stored, &error));
    cr_assert_arr_eq(&layout, &expected.layout, sizeof layout);
    cr_assert_eq(stored != NULL, layout.length > 0);
    if (stored) {
        uint8_t *bytes = allocate_for_test(layout.length);
        ASSERT_OK(rk_disk_image_read(stored, 0, layout.length, bytes, &error));
        cr_assert_eq(memcmp(bytes, expected.bytes.bytes, layout.length), 0);
    }
    rk_disk_image_close(stored);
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
    reknit_status status = rk_disk_find_newest(own_disk(), &rollback, &scan, &error);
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

static const char *list_except(const char *of, const char *ending) {
    static char names[2048];
    names[0] = '\0';
    struct dirent **entries;
    int count = scandir(of, &entries, NULL, alphasort);
    cr_assert_geq(count, 0, "cannot list %s", of);
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        if (strcmp(name, ".") != 0 && strcmp(name, "..") != 0 && !strstr(name, ending)) {
            rk_text_append(names, sizeof names, "%s%s", names[0] ? " " : "", name);
        }
        free(entries[i]);
    }
    free((void *)entries);
    return names;
}

const char *listing(const char *of) {
    return list_except(of, "/");
}

const char *files_of(rk_saved_id id) {
    return list_except(path_of(id, "").text, ".done");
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

void flip_bit(const char *name, off_t offset) {
    int file = open(name, O_RDWR);
    offset += offset < 0 ? lseek(file, 0, SEEK_END) : 0;
    uint8_t byte = 0;
    cr_assert(file >= 0 && pread(file, &byte, 1, offset) == 1);
    byte ^= (uint8_t)(1U << (offset % 8));
    cr_assert_eq(pwrite(file, &byte, 1, offset), 1);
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
