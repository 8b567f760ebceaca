/* Notices that come by the socket, and when a pod that has had one may end. */
#pragma once

#include "disk/checkpoint_writer.h"
#include "live/image.h"
#include "membership/mailbox.h"
#include "shm/channel.h"

typedef struct {
    /* Set by the caller. */
    const rk_view *view;
    const rk_recovery *recovery;
    const rk_images *images;
    rk_mailbox *mailbox;
    rk_checkpoint_writer *checkpoint_writer;
    bool in_cluster;

    rk_notice notice;  /* the one with the earliest deadline that came by the socket */
    rk_notice planned; /* as the job is told of it */
    bool let_go;       /* it has been answered */
    bool at_once;      /* the trainers cannot hand over, and may need the time to save */
} rk_drain;

/* A notice has arrived; it is then answered when rk_drain_answer returns true. */
void rk_drain_begin(rk_drain *drain, const rk_packet *packet);
bool rk_drain_answer(rk_drain *drain);

/* The pod has a notice with a deadline. */
bool rk_drain_is_due(const rk_drain *drain);

/* The kubelet is about to send the trainer's container SIGTERM. */
bool rk_drain_expects_sigterm(const rk_drain *drain);

/* The job would lose nothing more by the pod's ending now than later. */
bool rk_drain_may_go(rk_drain *drain);

/* A trainer has called init. If the pod was let go, only its container can have ended. */
void rk_drain_on_trainer_join(rk_drain *drain);
