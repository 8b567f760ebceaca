/* Usage: corrupting_trainer ORDER WAY TRAINER...
 *
 * Runs TRAINER, unless the file ORDER.$POD exists. It then joins without the library, with that
 * file's text as its environment, abuses what it is given, and waits to be sent away.
 *
 * With no arguments it prints where the fields of the queue lie. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "shm/channel.h"
#include "shm/queue.h"

enum {
    GRANTED = 2 << 20 /* a huge page, which the sidecar does not round up */
};

static int channel;
static rk_packet attach = {.kind = RK_PACKET_JOIN};
static rk_queue *queue;

static void ask(rk_packet *packet) {
    rk_error error;
    RK_ASSERT(rk_channel_send(channel, packet, &error) == REKNIT_OK);
    RK_ASSERT(rk_channel_receive(channel, packet, &error) == REKNIT_OK &&
              packet->status == REKNIT_OK);
}

static void join(const char *directory) {
    rk_error error;
    RK_ASSERT(rk_channel_connect(directory, &channel, &error) == REKNIT_OK);
    ask(&attach);
    ask(&(rk_packet){.kind = RK_PACKET_GROW, .value = GRANTED});
    queue = mmap(NULL, GRANTED, PROT_READ | PROT_WRITE, MAP_SHARED, attach.fds[RK_FD_INPUT], 0);
    RK_ASSERT(queue != MAP_FAILED);
}

static void point_outside(void) {
    queue->slots[0].request = (rk_request){
        .signature = {.kind = RK_CALL_ALLREDUCE, .type = REKNIT_UINT8, .count = GRANTED},
        .input = {GRANTED - 1, GRANTED}};
    queue->published = 1;
}

static void attack_files(void) {
    int input = attach.fds[RK_FD_INPUT];
    int journal = attach.fds[RK_FD_JOURNAL];
    const int punch = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
    RK_ASSERT(ftruncate(input, 0) != 0 && ftruncate(journal, 0) != 0);
    RK_ASSERT(pwrite(journal, "x", 1, 0) < 0 && fallocate(journal, punch, 0, GRANTED) != 0);
    RK_ASSERT(mmap(NULL, GRANTED, PROT_WRITE, MAP_SHARED, journal, 0) == MAP_FAILED);
    void *view = mmap(NULL, GRANTED, PROT_READ, MAP_SHARED, journal, 0);
    RK_ASSERT(view != MAP_FAILED && mprotect(view, GRANTED, PROT_WRITE) != 0);
    RK_ASSERT(fallocate(input, punch, 0, GRANTED) == 0); /* it is the trainer's to empty */
}

/* If the sidecar shared these open files, its next wake-up call would block for ever. */
static void jam_bells(void) {
    for (int bell = RK_FD_WAKE_SIDECAR; bell <= RK_FD_WAKE_TRAINER; bell++) {
        eventfd_write(attach.fds[bell], UINT64_MAX - 2);
    }
    eventfd_write(attach.fds[RK_FD_WAKE_TRAINER], 1);
    RK_ASSERT(fcntl(attach.fds[RK_FD_WAKE_TRAINER], F_SETFL, 0) == 0);
    queue->trainer_asleep = 1;
}

static void misbehave(const char *way) {
    if (strcmp(way, "counter") == 0) {
        queue->published = UINT64_C(0x5555555555555555); /* and a slot of zeros is a valid call */
        return;
    }
    if (strcmp(way, "files") == 0) {
        attack_files();
    } else {
        RK_ASSERT(strcmp(way, "bells") == 0);
        jam_bells();
    }
    point_outside();
}

/* Its name, where it is for call 0, and how much further on for each later call. */
#define FIELD(name, stride)                                                                        \
    printf("%s %zu %zu\n", #name, offsetof(rk_queue, name), (size_t)(stride))
#define IN_SLOT(name) FIELD(slots[0].name, sizeof(rk_queue_slot))

static void print_layout(void) {
    FIELD(published, 0);
    FIELD(consumed, 0);
    FIELD(trainer_asleep, 0);
    FIELD(completed, 0);
    FIELD(sidecar_asleep, 0);
    FIELD(ended, 0);
    IN_SLOT(request.signature.kind);
    IN_SLOT(request.signature.type);
    IN_SLOT(request.signature.op);
    IN_SLOT(request.signature.root);
    IN_SLOT(request.signature.count);
    IN_SLOT(request.signature.key);
    IN_SLOT(request.signature.key_label);
    IN_SLOT(request.input.offset);
    IN_SLOT(request.input.length);
    IN_SLOT(request.local.length);
    IN_SLOT(request.group);
    IN_SLOT(request.members.length);
    IN_SLOT(request.lengths.length);
    IN_SLOT(request.blocking);
    IN_SLOT(request.view);
    IN_SLOT(request.by_nccl);
    IN_SLOT(request.input_stays);
    IN_SLOT(request.wants_partial_result);
    IN_SLOT(request.checksum);
    IN_SLOT(reply.result);
    IN_SLOT(reply.local);
    IN_SLOT(reply.step);
    IN_SLOT(reply.checkpoint_due);
    IN_SLOT(reply.replaying);
    IN_SLOT(reply.ranks);
    IN_SLOT(reply.checksum);
}

int main(int count, char **words) {
    if (count == 1) {
        print_layout();
        return 0;
    }
    const char *directory = getenv(RK_DIRECTORY_VARIABLE);
    RK_ASSERT(count > 3 && directory);
    char path[4096];
    snprintf(path, sizeof path, "%s.%s", words[1], basename(directory));
    int order = open(path, O_RDONLY);
    if (order < 0) {
        return execv(words[3], words + 3);
    }
    RK_ASSERT(read(order, attach.text, sizeof attach.text - 1) >= 0 && unlink(path) == 0);
    join(directory);
    misbehave(words[2]);
    eventfd_write(attach.fds[RK_FD_WAKE_SIDECAR], 1);
    char byte;
    RK_ASSERT(read(channel, &byte, 1) == 0 && queue->ended == REKNIT_RESTART);
    fprintf(stderr, "{\"event\":\"sent_away\",\"reason\":\"%s\"}\n", queue->reason);
    return 1;
}
