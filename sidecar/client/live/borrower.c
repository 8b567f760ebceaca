#include "client/live/borrower.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "base/memory.h"
#include "base/text.h"
#include "client/completion.h"
#include "client/live/memory.h"
#include "client/live/previous.h"
#include "client/live/step_image.h"
#include "shm/checksum.h"

typedef enum {
    PASS_IMAGE,
    PASS_BOUNDARY,
    PASS_CURRENT,
    PASS_CURRENT_AND_ON_REQUEST,
    PASS_RESULT,
} pass_kind;

typedef struct {
    reknit_world *world;
    pass_kind kind;
    const rk_region *regions;
    size_t count;
} pass;

static void send_message(const rk_live *live, const rk_state_message *message) {
    /* If the sidecar has gone, the wait for its answer finds that out. */
    send(live->socket, message, sizeof *message, MSG_NOSIGNAL);
}

static reknit_status receive(reknit_world *world, rk_state_message *answer) {
    struct pollfd fds[] = {{.fd = world->live.socket, .events = POLLIN},
                           {.fd = world->connection.fd, .events = POLLRDHUP}};
    RK_TRY(rk_wait_poll(fds, RK_COUNT(fds), rk_wait_deadline(world->interruptible), &world->error));
    bool whole =
        !fds[1].revents && recv(fds[0].fd, answer, sizeof *answer, MSG_DONTWAIT) == sizeof *answer;
    if (!whole || answer->lane >= RK_BORROW_LANES ||
        !world->live.borrowing.lanes[answer->lane].busy) {
        rk_world_hang_up(world);
        return rk_world_check_alive(world);
    }
    return REKNIT_OK;
}

static reknit_status ask(const pass *self, uint16_t lane, bool may_be_previous) {
    reknit_world *world = self->world;
    rk_borrowing *borrowing = &world->live.borrowing;
    const rk_region *region = &self->regions[borrowing->lanes[lane].region];
    uint64_t offset = borrowing->lanes[lane].offset;
    rk_state_range range = {.kind = RK_RANGE_CURRENT,
                            .holder = RK_ANY_HOLDER,
                            .length = rk_region_chunk_length(region, offset),
                            .key = region->key,
                            .size = region->size,
                            .offset = offset};
    if (self->kind == PASS_IMAGE) {
        range.kind = RK_RANGE_IMAGE;
        range.offset += region->image_offset;
    } else if (self->kind == PASS_RESULT) {
        range.kind = RK_RANGE_RESULT;
    } else if (self->kind != PASS_BOUNDARY || region->flags & REKNIT_REGION_FROZEN) {
        range.compare = true;
        RK_TRY(rk_region_checksum(world, region, offset, range.length, &range.checksum));
    } else if (region->flags & REKNIT_REGION_PREVIOUS && may_be_previous) {
        range.kind = RK_RANGE_PREVIOUS;
        range.holder = rk_previous_holder(world, region, offset);
    } else {
        world->live.lacked_previous |= (region->flags & REKNIT_REGION_PREVIOUS) != 0;
    }
    rk_state_message message = {.kind = RK_STATE_BORROW, .lane = lane, .range = range};
    if (region->lenders) {
        uint32_t refusals = borrowing->lanes[lane].refusals;
        message.lender = 1 + region->lenders[(lane + refusals) % region->lender_count];
        message.is_last_lender = refusals + 1 >= region->lender_count;
    }
    send_message(&world->live, &message);
    borrowing->lanes[lane].busy = true;
    return REKNIT_OK;
}

/* Moves on to the next chunk that the pass wants. False if there is none. */
static bool find_chunk(const pass *self, rk_borrowing *borrowing) {
    for (; borrowing->region < self->count; borrowing->region++, borrowing->offset = 0) {
        const rk_region *region = &self->regions[borrowing->region];
        bool wanted = self->kind == PASS_CURRENT_AND_ON_REQUEST ||
                      !(region->flags & REKNIT_REGION_ON_REQUEST);
        if (wanted && borrowing->offset < region->size) {
            return true;
        }
    }
    return false;
}

static reknit_status fill_lanes(const pass *self, bool *any_busy) {
    rk_borrowing *borrowing = &self->world->live.borrowing;
    *any_busy = false;
    for (size_t lane = 0; lane < RK_BORROW_LANES; lane++) {
        if (!borrowing->lanes[lane].busy && find_chunk(self, borrowing)) {
            borrowing->lanes[lane].region = borrowing->region;
            borrowing->lanes[lane].offset = borrowing->offset;
            borrowing->lanes[lane].refusals = 0;
            RK_TRY(ask(self, (uint16_t)lane, rk_previous_fits(self->world)));
            borrowing->offset += RK_STATE_CHUNK_BYTES;
        }
        *any_busy |= borrowing->lanes[lane].busy;
    }
    return REKNIT_OK;
}

static reknit_status take_answer(const pass *self, const rk_state_message *answer) {
    reknit_world *world = self->world;
    rk_borrowing *borrowing = &world->live.borrowing;
    const rk_region *region = &self->regions[borrowing->lanes[answer->lane].region];
    uint64_t offset = borrowing->lanes[answer->lane].offset;
    uint32_t length = rk_region_chunk_length(region, offset);
    borrowing->lanes[answer->lane].busy = false;
    if (answer->outcome == RK_RANGE_NO_STATE) {
        borrowing->lanes[answer->lane].refusals++;
        return ask(self, answer->lane, rk_previous_fits(world));
    }
    if (answer->outcome == RK_RANGE_MISSING) {
        return ask(self, answer->lane, false);
    }
    if (answer->outcome == RK_RANGE_EQUAL) {
        return REKNIT_OK;
    }
    if (answer->span.length != length || answer->span.offset > world->journal.size - length) {
        return RK_FAIL(&world->error, REKNIT_SYSTEM, "the sidecar's borrowed bytes are malformed");
    }
    if (offset == 0 && (self->kind == PASS_BOUNDARY || self->kind == PASS_IMAGE)) {
        rk_region_prefer_huge_pages(region);
    }
    return rk_region_copy_in(world, region, offset, world->journal.bytes + answer->span.offset,
                             length);
}

/* A signal's handler has raised, and the pass that it cut short was not taken up again. */
static reknit_status discard_answers(reknit_world *world) {
    rk_borrowing *borrowing = &world->live.borrowing;
    for (size_t lane = 0; lane < RK_BORROW_LANES; lane++) {
        while (borrowing->lanes[lane].busy) {
            rk_state_message answer = {0};
            RK_TRY(receive(world, &answer));
            borrowing->lanes[answer.lane].busy = false;
        }
    }
    return REKNIT_OK;
}

static uint64_t identity_of(const pass *self) {
    uint64_t identity = self->kind;
    for (size_t i = 0; i < self->count; i++) {
        const rk_region *region = &self->regions[i];
        uint64_t words[] = {region->key, (uintptr_t)region->address, region->size,
                            region->image_offset};
        identity = rk_checksum_bytes(identity, words, sizeof words);
    }
    return identity | 1;
}

static reknit_status run(const pass *self) {
    reknit_world *world = self->world;
    rk_borrowing *borrowing = &world->live.borrowing;
    uint64_t identity = identity_of(self);
    if (borrowing->identity != identity) {
        RK_TRY(discard_answers(world));
        *borrowing = (rk_borrowing){.identity = identity};
    }
    bool any_busy = false;
    RK_TRY(fill_lanes(self, &any_busy));
    while (any_busy) {
        rk_state_message answer = {0};
        RK_TRY(receive(world, &answer));
        RK_TRY(take_answer(self, &answer));
        RK_TRY(fill_lanes(self, &any_busy));
    }
    borrowing->identity = 0;
    send_message(&world->live, &(rk_state_message){.kind = RK_STATE_RELEASE});
    /* The sidecar reuses the memory of a trainer that it has sent back. */
    rk_world_collect(world);
    return rk_world_check_alive(world);
}

/* Appends the image's next bytes to its index. The memory stays if the pass is cut short. */
static reknit_status read_index_until(reknit_world *world, uint64_t end) {
    rk_buffer *index = &world->live.image_index;
    if (index->length >= end) {
        return REKNIT_OK;
    }
    index->data = rk_grow(index->data, &index->capacity, end, 1);
    rk_region rest = {.address = index->data + index->length,
                      .size = end - index->length,
                      .image_offset = index->length};
    RK_TRY(run(&(pass){world, PASS_IMAGE, &rest, 1}));
    index->length = end;
    return REKNIT_OK;
}

static rk_image_entry entry_at(const rk_live *live, uint64_t number) {
    rk_image_entry entry;
    memcpy(&entry, live->image_index.data + sizeof(uint64_t) + number * sizeof entry, sizeof entry);
    return entry;
}

/* A step's record is the first entry, and follows the index. */
static reknit_status read_index(reknit_world *world, uint64_t *count) {
    rk_live *live = &world->live;
    RK_TRY(read_index_until(world, sizeof *count));
    memcpy(count, live->image_index.data, sizeof *count);
    *count = RK_MIN(*count, 2U * RK_MAX_REGIONS + 1);
    uint64_t end = sizeof *count + *count * sizeof(rk_image_entry);
    RK_TRY(read_index_until(world, end));
    if (*count > 0 && entry_at(live, 0).key == RK_STEP_RECORD_KEY) {
        RK_TRY(read_index_until(world, end + sizeof live->saved_step));
        memcpy(&live->saved_step, live->image_index.data + end, sizeof live->saved_step);
    }
    return REKNIT_OK;
}

/* Gives each copy of a region that has no place yet that of its bytes, or its previous ones. */
static void locate(const rk_live *live, uint64_t count, bool previous, rk_regions *copies) {
    for (uint64_t number = 0; number < count; number++) {
        rk_image_entry entry = entry_at(live, number);
        const rk_region *region =
            rk_regions_find(copies, previous ? rk_key_of_previous(entry.key) : entry.key);
        if (region && region->size == entry.size && region->image_offset == UINT64_MAX) {
            copies->items[region - copies->items].image_offset = entry.offset;
        }
    }
}

static reknit_status read_copies(reknit_world *world, pass_kind kind, rk_regions *copies) {
    rk_live *live = &world->live;
    uint64_t count = 0;
    RK_TRY(read_index(world, &count));
    if (kind == PASS_BOUNDARY && live->saved_step.ranks != 0) {
        locate(live, count, true, copies);
    }
    locate(live, count, false, copies);
    for (rk_region *copy = copies->items; copy < copies->items + copies->count; copy++) {
        if (copy->image_offset == UINT64_MAX && !(copy->flags & REKNIT_REGION_ON_REQUEST)) {
            return RK_FAIL(
                &world->error, REKNIT_MISMATCH,
                "the checkpoint has nothing by the name and size of a lent region of %s: "
                "it is another model's. To start afresh, use another checkpoint-dir",
                rk_text_bytes(copy->size).text);
        }
    }
    return run(&(pass){world, PASS_IMAGE, copies->items, copies->count});
}

static reknit_status read_image(reknit_world *world, pass_kind kind, const rk_regions *regions) {
    rk_regions copies = {.items = rk_allocate(regions->count + 1, sizeof *copies.items)};
    bool skips_weights = kind == PASS_CURRENT && world->live.saved_step.weights_repeat;
    for (size_t i = 0; i < regions->count; i++) {
        rk_region copy = regions->items[i];
        copy.image_offset = UINT64_MAX;
        if (kind == PASS_CURRENT_AND_ON_REQUEST) {
            copy.flags &= ~(unsigned)REKNIT_REGION_ON_REQUEST;
        }
        if (!(skips_weights && copy.flags & REKNIT_REGION_PREVIOUS)) {
            copies.items[copies.count++] = copy;
        }
    }
    reknit_status status = read_copies(world, kind, &copies);
    free(copies.items);
    return status;
}

static reknit_status fill(reknit_world *world, pass_kind kind, const rk_regions *regions) {
    return rk_live_end_unless_interrupted(
        world, world->live.source == RK_FROM_IMAGE
                   ? read_image(world, kind, regions)
                   : run(&(pass){world, kind, regions->items, regions->count}));
}

reknit_status rk_borrow_at_boundary(reknit_world *world) {
    return fill(world, PASS_BOUNDARY, &world->live.table);
}

reknit_status rk_borrow_current(reknit_world *world, const rk_regions *regions,
                                bool on_request_too) {
    RK_TRY(rk_world_await(world, world->calls.started, world->interruptible));
    return fill(world, on_request_too ? PASS_CURRENT_AND_ON_REQUEST : PASS_CURRENT, regions);
}

reknit_status rk_borrow_result(reknit_world *world, const rk_destination *to) {
    rk_region result = {.key = world->live.replay_end - world->live.calls_to_replay,
                        .address = to->recv,
                        .size = to->length,
                        .flags = REKNIT_REGION_ON_DEVICE,
                        .stream = to->stream};
    return rk_live_end_unless_interrupted(world, run(&(pass){world, PASS_RESULT, &result, 1}));
}

void rk_borrow_end(reknit_world *world) {
    rk_live *live = &world->live;
    send_message(live, &(rk_state_message){.kind = RK_STATE_CAUGHT_UP,
                                           .outcome = live->lacked_previous ? RK_RANGE_MISSING
                                                                            : RK_RANGE_SENT});
    rk_buffer_free(&live->image_index);
    live->source = RK_FROM_NOWHERE;
}
