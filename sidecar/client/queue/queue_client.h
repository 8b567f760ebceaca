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
reknit_ticket rk_queue_client_publish(reknit_world *world, rk_request *request,
                                      const rk_destination *destination);

/* Publishes the held call, and those after it that need not wait. */
void rk_queue_client_release_held(rk_queue_client *calls);

/* The GPU's thread then watches the queue, for all. */
static inline bool rk_queue_client_awaits_device(const rk_queue_client *calls) {
    return calls->last_on_device > calls->completed;
}

/* Delivers what the sidecar has completed, and then ends the world if the sidecar has. */
void rk_queue_client_collect(reknit_world *world);

/* For when the sidecar's socket has closed: collects, and ends the world. */
void rk_queue_client_hang_up(reknit_world *world);

/* Waits until `ticket` is complete. The lock is released meanwhile. */
REKNIT_MUST_USE reknit_status rk_queue_client_await(reknit_world *world, reknit_ticket ticket,
                                                    bool interruptible);
