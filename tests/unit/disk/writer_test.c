/* From a journal, through the writer's thread, to disk. */
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

#include "base/clock.h"
#include "disk/checkpoint_writer.h"
#include "unit/disk/support.h"

DISK_SUITE(writer);

enum {
    MIB = 1 << 20,
    SLOTS = 4
};

static _Atomic bool disk_hangs;

/* Takes the place of the C library's, as every new file is given a mode before its bytes. */
int fchmod(int fd, mode_t mode) {
    while (disk_hangs) {
        rk_sleep_ms(1);
    }
    return (int)syscall(SYS_fchmod, fd, mode);
}

static const rk_settings settings = {.heartbeat_timeout_ms = 100};
static rk_roster roster = {.slot_count = SLOTS};

typedef struct {
    rk_recovery recovery;
    rk_journal journal;
    rk_checkpoint_writer *writer;
} worker;

static worker workers[SLOTS];

/* Of an elastic job that trains without slot 1. */
static worker *start_worker(int slot) {
    worker *self = &workers[slot];
    rk_recovery_init(&self->recovery, 1);
    self->recovery.workers = SLOTS;
    self->recovery.slot = slot;
    self->recovery.status.epoch = 4;
    self->recovery.contributors = (rk_slot_set){{0x0d}};
    ASSERT_OK(rk_journal_open(&self->journal, &self->recovery, 64 * (uint64_t)MIB, &error));
    rk_events *events;
    ASSERT_OK(rk_events_start(&(rk_store){0}, &events, &error));
    ASSERT_OK(rk_checkpoint_writer_start(&settings, own_disk(), &self->journal, &self->recovery,
                                         events, eventfd(0, 0), &self->writer, &error));
    return self;
}

static void checkpoint(worker *self, uint64_t step, size_t shared, image_source *state) {
    ASSERT_OK(rk_journal_stage(&self->journal, step, pattern(1, shared).bytes, (rk_span){0, shared},
                               (rk_span){0}, &error));
    rk_journal_commit(&self->journal);
    self->recovery.held.checkpoint = 10 * step;
    rk_image_source source = source_of(state);
    rk_checkpoint_writer_submit(self->writer, rk_snapshot_take(&self->journal, &self->recovery,
                                                               &roster, self->recovery.slot == 0,
                                                               state ? &state->image.layout : NULL,
                                                               state ? &source : NULL));
}

static void await_writes(worker *self) {
    while (!rk_checkpoint_writer_collect(self->writer)) {
        rk_sleep_ms(1);
    }
}

Test(writer, the_contributors_share_an_image) {
    image whole = make_image(1, 3 * (size_t)MIB, 3 * (size_t)MIB, 2);
    image_source sources[SLOTS];
    for (int slot = SLOTS - 1; slot >= 0; slot -= slot == 2 ? 2 : 1) {
        sources[slot] = (image_source){.image = whole};
        checkpoint(start_worker(slot), 1, 8, &sources[slot]);
        await_writes(&workers[slot]);
        cr_assert(sources[slot].done == 1 && sources[slot].given == 2 * (uint64_t)MIB);
    }
    assert_newest(id_of(0, 1));
    assert_has_image(id_of(0, 1), whole);
}

Test(writer, a_hung_disk_does_not_hold_training) {
    worker *self = start_worker(2);
    image_source sources[] = {
        {.image = sample_image(1)}, {.image = sample_image(2)}, {.image = sample_image(3)}};
    disk_hangs = true;
    for (size_t i = 0; i < RK_COUNT(sources); i++) {
        checkpoint(self, i + 1, 8, &sources[i]);
    }
    while (sources[2].done == 0) {
        cr_assert_not(rk_checkpoint_writer_collect(self->writer));
        rk_sleep_ms(1);
    }
    cr_assert_eq(sources[0].done, 1);
    disk_hangs = false;
    await_writes(self);
    for (size_t i = 0; i < RK_COUNT(sources); i++) {
        cr_assert(sources[i].done == 1 && sources[i].given == 0, "source %zu", i);
    }
}

Test(writer, a_hung_disk_does_not_keep_the_journal_from_its_memory) {
    worker *self = start_worker(0);
    disk_hangs = true;
    for (uint64_t step = 1; step <= 4; step++) {
        checkpoint(self, step, 12 * (size_t)MIB, NULL);
    }
    disk_hangs = false;
    await_writes(self);
    assert_newest(id_of(0, 4));
    cr_assert_str_empty(listing(path_of(id_of(0, 1), "").text));
}
