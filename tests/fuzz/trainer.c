/* What a trainer gives its sidecar: notes on the socket, and what it writes in shared memory. */
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/exchange_rounds.h"
#include "daemon/pilot.h"
#include "fuzz.h"

enum {
    RANKS = 4,
    ARENA = 64 * 1024,
    MEMBERS_AT = 64,
    LENGTHS_AT = 128
};

static const int *channel(void) {
    static int ends[2];
    RK_ASSERT(ends[1] || socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
    return ends;
}

static rk_buffer packet_of(const rk_note *note) {
    static uint8_t bytes[2 * sizeof *note];
    rk_error error;
    RK_ASSERT(rk_channel_send(channel()[0], note, &error) == REKNIT_OK);
    ssize_t length = read(channel()[1], bytes, sizeof bytes);
    RK_ASSERT(length > 0);
    rk_buffer packet = {0};
    rk_put_bytes(&packet, bytes, (size_t)length);
    return packet;
}

void seed_note(void) {
    rk_buffer seed = packet_of(&(rk_note){.kind = RK_NOTE_NOTICE, .value = 9, .text = "prestop"});
    add_seed(&seed);
}

/* A note that is accepted is sent as the same bytes, up to any NUL in its text. */
void fuzz_note(const uint8_t *bytes, size_t length) {
    RK_ASSERT(write(channel()[0], bytes, length) == (ssize_t)length);
    rk_note note;
    rk_error error = {""};
    if (rk_channel_receive(channel()[1], &note, &error) != REKNIT_OK) {
        RK_ASSERT(error.text[0] && note.fd_count == 0);
        return;
    }
    rk_buffer again = packet_of(&note);
    RK_ASSERT(again.length <= length && note.status <= REKNIT_SYSTEM);
    RK_ASSERT(again.length < length ? bytes[again.length] == 0
                                    : memcmp(again.data, bytes, length) == 0);
    rk_buffer_free(&again);
}

/* An input is a byte that says whether the job is elastic, an rk_request, and the arena's start. */
void seed_request(void) {
    const uint32_t members[] = {3, 1};
    const uint64_t lengths[RANKS] = {8, 8};
    uint8_t arena[LENGTHS_AT + sizeof lengths] = {0};
    memcpy(arena + MEMBERS_AT, members, sizeof members);
    memcpy(arena + LENGTHS_AT, lengths, sizeof lengths);
    for (unsigned kind = 0; kind < RK_CALL_KINDS; kind++) {
        for (uint64_t group = 0; group < 2; group++) {
            rk_request request;
            memset(&request, 0, sizeof request); /* its padding too */
            request.signature.kind = (uint8_t)kind;
            request.signature.type = REKNIT_FLOAT32;
            request.signature.root = 1;
            request.signature.count = 4;
            request.group = group;
            request.input = (rk_span){RK_INPUT_START, 16};
            request.members = (rk_span){RK_INPUT_START + MEMBERS_AT, group * sizeof members};
            request.lengths = (rk_span){RK_INPUT_START + LENGTHS_AT, sizeof lengths >> group};
            rk_buffer seed = {0};
            rk_put_u8(&seed, 0);
            rk_put_bytes(&seed, &request, sizeof request);
            rk_put_bytes(&seed, arena, sizeof arena);
            add_seed(&seed);
        }
    }
}

static rk_ledger ledger;
static rk_journal journal;
static rk_exchange_desk desk = {.journal = &journal};
static rk_life *life;

static void open_sidecar(uint32_t workers, int slot) {
    rk_error error;
    rk_ledger_init(&ledger, 1);
    ledger.workers = workers;
    ledger.slot = ledger.seat = slot;
    RK_ASSERT(rk_journal_open(&journal, &ledger, 64 << 20, &error) == REKNIT_OK);
    RK_ASSERT(rk_life_create(&journal, 0, &life, &error) == REKNIT_OK);
    RK_ASSERT(rk_life_grow(life, &journal, RK_INPUT_START + ARENA, &error) == REKNIT_OK);
    RK_ASSERT(mprotect(life->input + life->granted, life->size - life->granted, PROT_NONE) == 0);
    desk.post = rk_post_create(&journal, NULL);
}

static bool is_in_arena(rk_span span) {
    return span.length == 0 || (span.offset >= RK_INPUT_START && span.length <= ARENA &&
                                span.offset - RK_INPUT_START <= ARENA - span.length);
}

static void send_messages(const rk_request *request) {
    rk_party party;
    rk_error error;
    if (rk_party_read(&party, &desk, life, request, &error) != REKNIT_OK) {
        return;
    }
    RK_ASSERT(party.routing.size <= RANKS && party.members[party.routing.own] == life->rank);
    reknit_status status = rk_party_send(
        &party, &desk, life, 0, life->input + request->input.offset, request->input.length, &error);
    RK_ASSERT(status == REKNIT_OK);
    rk_journal_drop_letters(&journal);
}

/* A request is refused as damage, or keeps the sidecar within the trainer's own arena. Either way
 * it leaves none of the journal taken. */
void fuzz_request(const uint8_t *bytes, size_t length) {
    if (!life) {
        open_sidecar(RANKS, 1);
    }
    uint64_t used = rk_arena_used(&journal.arena);
    rk_reader input = rk_reader_of(bytes, length);
    life->elastic = rk_get_u8(&input) & 1;
    rk_get_bytes(&input, &life->queue->slots[0].request, sizeof(rk_request));
    memset(life->input + RK_INPUT_START, 0, ARENA);
    rk_get_bytes(&input, life->input + RK_INPUT_START, RK_MIN(input.left, ARENA));

    rk_request request;
    rk_error error;
    reknit_status status = rk_life_read(life, 0, &journal, &request, &error);
    if (status != REKNIT_OK) {
        RK_ASSERT(status == REKNIT_INVALID && is_utf8(error.text));
        return;
    }
    RK_ASSERT(is_in_arena(request.input) && is_in_arena(request.local));
    RK_ASSERT(is_in_arena(request.members) && is_in_arena(request.lengths));
    RK_ASSERT(request.signature.root < RANKS && memchr(request.site, 0, sizeof request.site));
    if (rk_request_uses_messages(&request)) {
        send_messages(&request);
    }
    RK_ASSERT(rk_arena_used(&journal.arena) == used);
}

/* What a trainer does before each turn of the pilot. */
enum {
    ANSWERS = 1,
    FAILS = 2,
    LACKS_NCCL = 4,
    TURNS = 32
};

/* An input is an rk_request, a byte for each turn, and an rk_steering. */
void seed_steering(void) {
    for (unsigned kind = 0; rk_call_can_be_steered(kind); kind++) {
        rk_request request;
        memset(&request, 0, sizeof request); /* its padding too */
        request.signature.kind = (uint8_t)kind;
        request.signature.type = REKNIT_FLOAT32;
        request.signature.count = 4;
        request.input = request.local = (rk_span){RK_INPUT_START, 16};
        rk_buffer seed = {0};
        rk_put_bytes(&seed, &request, sizeof request);
        for (size_t i = 0; i < TURNS + sizeof(rk_steering); i++) {
            rk_put_u8(&seed, ANSWERS);
        }
        add_seed(&seed);
    }
}

/* There is no herald to tell. */
void rk_announce(rk_herald *herald, rk_log_level level, const char *event, const rk_field *fields,
                 const char *format, ...) {
    (void)herald, (void)level, (void)event, (void)fields, (void)format;
}

static reknit_status take_turn(rk_pilot *pilot, uint8_t deed, rk_error *error) {
    rk_steering *steering = &life->queue->steering;
    steering->answered = deed & ANSWERS ? steering->issued : steering->answered;
    steering->failed = deed & FAILS;
    steering->lacks_nccl = deed & LACKS_NCCL;
    bool ignored = false;
    return pilot->phase == RK_PILOT_IDLE ? rk_pilot_offer(pilot, 0, &ignored, error)
                                         : rk_pilot_drive(pilot, &ignored, error);
}

static void steer(rk_pilot *pilot, const uint8_t *deeds) {
    rk_error error;
    for (size_t turn = 0; turn < TURNS && ledger.held.done == 0; turn++) {
        reknit_status status = take_turn(pilot, deeds[turn], &error);
        if (status != REKNIT_OK) {
            RK_ASSERT(status == REKNIT_FAILED && is_utf8(error.text));
            return;
        }
    }
    const rk_entry *entry = rk_journal_entry(&journal, 0);
    RK_ASSERT(!entry || rk_entry_result(entry, &ledger).length >= life->request.input.length);
    RK_ASSERT(!entry || life->request.local.length >= life->request.input.length);
}

/* A job of one rank makes a call by NCCL. Whatever its trainer answers, a result is whole and comes
 * from the arena, and a call that is given up leaves none of the journal taken. */
void fuzz_steering(const uint8_t *bytes, size_t length) {
    static rk_roster roster;
    static rk_live_call call;
    static rk_trainer trainer;
    if (!life) {
        open_sidecar(1, 0);
        rk_roster_resize(&roster, 1);
        ledger.mode = RK_LIVE;
        ledger.contributors = rk_slot_set_first(1);
        rk_live_call_init(&call, &journal, NULL, &roster);
        rk_live_call_enter(&call);
        trainer.life = life;
        life->queue->steered[0] = true;
    }
    uint64_t taken = journal.arena.taken_bytes;
    uint8_t deeds[TURNS];
    rk_reader input = rk_reader_of(bytes, length);
    rk_get_bytes(&input, &life->queue->slots[0].request, sizeof(rk_request));
    rk_get_bytes(&input, deeds, sizeof deeds);
    rk_get_bytes(&input, &life->queue->steering, sizeof(rk_steering));
    rk_error error;
    if (rk_life_read(life, 0, &journal, &life->request, &error) != REKNIT_OK ||
        rk_request_uses_messages(&life->request)) {
        return;
    }
    const rk_settings patient = {.heartbeat_timeout_ms = INT32_MAX};
    rk_pilot pilot = {.call = &call, .trainers = &trainer, .settings = &patient};
    steer(&pilot, deeds);
    rk_pilot_abandon(&pilot);
    rk_live_call_abandon(&call);
    rk_live_call_end_loans(&call);
    ledger.held = (rk_holdings){0};
    rk_journal_conform(&journal);
    RK_ASSERT(journal.arena.taken_bytes == taken);
}
