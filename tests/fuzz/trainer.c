/* What a trainer gives its sidecar: packets on the socket, and what it writes in shared memory. */
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "fuzz.h"
#include "messages/rounds.h"
#include "nccl/world_call.h"
#include "shm/checksum.h"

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

static rk_buffer packet_of(const rk_packet *packet) {
    static uint8_t bytes[2 * sizeof *packet];
    rk_error error;
    RK_ASSERT(rk_channel_send(channel()[0], packet, &error) == REKNIT_OK);
    ssize_t length = read(channel()[1], bytes, sizeof bytes);
    RK_ASSERT(length > 0);
    rk_buffer wire = {0};
    rk_put_bytes(&wire, bytes, (size_t)length);
    return wire;
}

void seed_packet(void) {
    rk_buffer seed =
        packet_of(&(rk_packet){.kind = RK_PACKET_NOTICE, .value = 9, .text = "prestop"});
    add_seed(&seed);
}

/* A packet that is accepted is sent as the same bytes, up to any NUL in its text. */
void fuzz_packet(const uint8_t *bytes, size_t length) {
    RK_ASSERT(write(channel()[0], bytes, length) == (ssize_t)length);
    rk_packet packet;
    rk_error error = {""};
    if (rk_channel_receive(channel()[1], &packet, &error) != REKNIT_OK) {
        RK_ASSERT(error.text[0] && packet.fd_count == 0);
        return;
    }
    rk_buffer again = packet_of(&packet);
    RK_ASSERT(again.length <= length && packet.status <= REKNIT_SYSTEM);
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

static rk_recovery recovery;
static rk_journal journal;
static rk_message_context context = {.journal = &journal, .recovery = &recovery};
static rk_session *session;

static void open_sidecar(uint32_t workers, int slot) {
    rk_error error;
    rk_recovery_init(&recovery, 1);
    recovery.workers = workers;
    recovery.slot = recovery.seat = slot;
    RK_ASSERT(rk_journal_open(&journal, &recovery, 64 << 20, &error) == REKNIT_OK);
    RK_ASSERT(rk_session_create(&journal, &recovery, 0, &session, &error) == REKNIT_OK);
    RK_ASSERT(rk_session_grow(session, &journal, RK_INPUT_START + ARENA, &error) == REKNIT_OK);
    RK_ASSERT(mprotect(session->input + session->granted, session->size - session->granted,
                       PROT_NONE) == 0);
    context.transport = rk_transport_create(&journal, &recovery, NULL);
}

static bool is_in_arena(rk_span span) {
    return span.length == 0 || (span.offset >= RK_INPUT_START && span.length <= ARENA &&
                                span.offset - RK_INPUT_START <= ARENA - span.length);
}

/* The fuzzer would never guess it. */
static void set_checksum(void) {
    rk_request *request = &session->queue->slots[0].request;
    if (is_in_arena(request->members) && is_in_arena(request->lengths)) {
        request->checksum = rk_checksum_request(session->queue, 0, request);
    }
}

static void send_messages(const rk_request *request) {
    rk_call_view call_view;
    rk_error error;
    if (rk_call_view_read(&call_view, &context, session, 0, request, &error) != REKNIT_OK) {
        return;
    }
    RK_ASSERT(call_view.routing.size <= RANKS &&
              call_view.members[call_view.routing.own] == session->rank);
    reknit_status status =
        rk_call_view_send(&call_view, &context, session, 0, session->input + request->input.offset,
                          request->input.length, &error);
    RK_ASSERT(status == REKNIT_OK);
    rk_journal_drop_message_log(&journal);
}

/* A request is refused as damage, or keeps the sidecar within the trainer's own arena. Either way
 * it leaves none of the journal taken. */
void fuzz_request(const uint8_t *bytes, size_t length) {
    if (!session) {
        open_sidecar(RANKS, 1);
    }
    uint64_t used = rk_arena_used(&journal.arena);
    rk_reader input = rk_reader_of(bytes, length);
    session->elastic = rk_get_u8(&input) & 1;
    rk_get_bytes(&input, &session->queue->slots[0].request, sizeof(rk_request));
    memset(session->input + RK_INPUT_START, 0, ARENA);
    rk_get_bytes(&input, session->input + RK_INPUT_START, RK_MIN(input.left, ARENA));
    set_checksum();

    rk_request request;
    rk_error error;
    reknit_status status = rk_session_read(session, 0, &request, &error);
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

/* What a trainer does before each turn of the coordinator. */
enum {
    ANSWERS = 1,
    FAILS = 2,
    LACKS_NCCL = 4,
    TURNS = 32
};

/* An input is an rk_request, a byte for each turn, and an rk_nccl_control. */
void seed_nccl_control(void) {
    for (unsigned kind = 0; kind <= RK_CALL_REDUCE_SCATTER; kind++) {
        if (!rk_call_can_use_nccl(kind)) {
            continue;
        }
        rk_request request;
        memset(&request, 0, sizeof request); /* its padding too */
        request.signature.kind = (uint8_t)kind;
        request.signature.type = REKNIT_FLOAT32;
        request.signature.count = 4;
        request.input = request.local = (rk_span){RK_INPUT_START, 16};
        rk_buffer seed = {0};
        rk_put_bytes(&seed, &request, sizeof request);
        for (size_t i = 0; i < TURNS + sizeof(rk_nccl_control); i++) {
            rk_put_u8(&seed, ANSWERS);
        }
        add_seed(&seed);
    }
}

/* There is no thread for events. */
void rk_emit(rk_events *events, rk_log_level level, const char *event, const rk_field *fields,
             const char *format, ...) {
    (void)events, (void)level, (void)event, (void)fields, (void)format;
}

static reknit_status take_turn(rk_nccl_world_call *world, uint8_t deed, rk_error *error) {
    rk_nccl_control *nccl_control = &session->queue->nccl_control;
    nccl_control->answered = deed & ANSWERS ? nccl_control->issued : nccl_control->answered;
    nccl_control->failed = deed & FAILS;
    nccl_control->lacks_nccl = deed & LACKS_NCCL;
    bool ignored = false;
    if (!rk_nccl_world_call_is_open(world)) {
        return rk_nccl_world_call_offer(world, &session, 0, &ignored, error);
    }
    RK_TRY(rk_coordinators_drive(world->coordinators, &ignored, error));
    return rk_nccl_world_call_journal(world, &ignored, error);
}

static void run_turns(rk_nccl_world_call *world, const uint8_t *deeds) {
    rk_error error;
    for (size_t turn = 0; turn < TURNS && recovery.held.done == 0; turn++) {
        reknit_status status = take_turn(world, deeds[turn], &error);
        if (status != REKNIT_OK) {
            RK_ASSERT(status == REKNIT_FAILED && is_utf8(error.text));
            return;
        }
    }
    const rk_entry *entry = rk_journal_entry(&journal, 0);
    RK_ASSERT(!entry || rk_entry_result(entry, &recovery).length >= session->request.input.length);
    RK_ASSERT(!entry || session->request.local.length >= session->request.input.length);
}

/* A job of one rank makes a call by NCCL. Whatever its trainer answers, a result is whole and comes
 * from the arena, and a call that is given up leaves none of the journal taken. */
void fuzz_nccl_control(const uint8_t *bytes, size_t length) {
    static rk_roster roster;
    static rk_world_call call;
    if (!session) {
        open_sidecar(1, 0);
        rk_roster_resize(&roster, 1);
        recovery.mode = RK_LIVE;
        recovery.contributors = rk_slot_set_first(1);
        rk_world_call_init(&call, &journal, &recovery, NULL, &roster);
        rk_world_call_enter_epoch(&call);
    }
    uint64_t taken = journal.arena.taken_bytes;
    uint8_t deeds[TURNS];
    rk_reader input = rk_reader_of(bytes, length);
    rk_get_bytes(&input, &session->queue->slots[0].request, sizeof(rk_request));
    session->queue->slots[0].request.by_nccl = RK_BY_NCCL;
    set_checksum();
    rk_get_bytes(&input, deeds, sizeof deeds);
    rk_get_bytes(&input, &session->queue->nccl_control, sizeof(rk_nccl_control));
    rk_error error;
    if (rk_session_read(session, 0, &session->request, &error) != REKNIT_OK ||
        !rk_request_is_worlds(&session->request)) {
        return;
    }
    const rk_settings patient = {.heartbeat_timeout_ms = INT32_MAX};
    rk_coordinators coordinators = {
        .journal = &journal, .recovery = &recovery, .roster = &roster, .settings = &patient};
    rk_nccl_world_call world = {.coordinators = &coordinators, .call = &call};
    run_turns(&world, deeds);
    rk_nccl_world_call_abandon(&world);
    rk_world_call_abandon(&call);
    rk_world_call_unpin(&call);
    recovery.held = (rk_journal_state){0};
    rk_journal_trim(&journal);
    RK_ASSERT(journal.arena.taken_bytes == taken);
}
