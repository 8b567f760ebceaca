/* The calls in flight: the trainer's side of shm/queue.h. Call n of the queue has ticket n + 1. */
#pragma once

#include <pthread.h>

#include "client/queue/partial_result.h"

typedef struct {
    rk_queue *queue;
    int wake_sidecar;
    int wake_trainer;

    reknit_ticket started;
    reknit_ticket completed; /* and delivered */
    reknit_ticket waited;    /* the latest that the user has waited for */
    reknit_ticket awaited;   /* the latest that anything has begun to wait for, or tested */
    rk_destination destinations[RK_QUEUE_SLOTS];
    rk_partial_copy partial_copy;

    /* Of the calls on the device. */
    reknit_ticket held; /* the first whose input is not ready, or 0; it holds up the later ones */
    reknit_ticket delivered_to_device; /* the latest whose result is there */
    reknit_ticket last_on_device;

    /* One thread watches the queue, without the lock. The others sleep until it is back. */
    bool watched;
    pthread_cond_t watcher_back;

    bool replaying;
    bool checkpoint_due;
    reknit_ticket first_due; /* the first call since a checkpoint to ask for the next, or 0 */
} rk_queue_client;

void rk_queue_client_init(rk_queue_client *calls);
void rk_queue_client_free(rk_queue_client *calls);

bool rk_queue_client_is_empty(const rk_queue_client *calls);
bool rk_queue_client_is_full(const rk_queue_client *calls);

/* Needs room. It fills in the request's last fields. */
reknit_ticket rk_queue_client_publish(rk_queue_client *calls, rk_request *request,
                                      const rk_destination *destination);

/* Publishes the held call, and those after it that need not wait. */
void rk_queue_client_release_held(rk_queue_client *calls);

/* The GPU's thread then watches the queue, for all. */
static inline bool rk_queue_client_awaits_device(const rk_queue_client *calls) {
    return calls->last_on_device > calls->completed;
}

/* Tells the sidecar that it may reuse the memory of the completed calls' results. */
void rk_queue_client_mark_consumed(rk_queue_client *calls);

/* These two need no lock. They wait until the sidecar has completed more than `seen` calls, or has
 * ended the session. The first waits only briefly, and returns whether that has happened. The
 * second returns UNAVAILABLE if the socket has closed. */
bool rk_queue_client_spin(const rk_queue_client *calls, uint64_t seen);
REKNIT_MUST_USE reknit_status rk_queue_client_sleep(const rk_queue_client *calls, int socket,
                                                    uint64_t seen, int64_t deadline,
                                                    rk_error *error);

/* Stores the count of published calls again, and wakes the sidecar. */
void rk_queue_client_republish(rk_queue_client *calls);
