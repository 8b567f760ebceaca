"""The elastic soak's trainer, with the arguments, controls and reports of soak_trainer.c.

A round is an epoch. It adds up a number for each sample that was used, so the hash does not depend
on who was there, and is wrong for good once a sample is dropped or used twice.
"""

import hashlib
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import reknit

SAMPLES, BATCH, FLOOD, IDLE = 101, 4, 2 << 20, 0.001


class Trainer:
    def __init__(self, controls):
        self.controls = Path(controls)
        self.sampler = reknit.ElasticSampler(SAMPLES, batch_size=BATCH)
        self.rank, self.step, self.hash = -1, 0, ""
        self.total = np.zeros(1, np.uint64)

    def report(self, event):
        fields = {"event": event, "pod": Path(os.environ["REKNIT_DIR"]).name, "pid": os.getpid()}
        fields |= {"rank": self.rank, "step": self.step, "hash": self.hash}
        os.write(1, json.dumps({**fields, "round": self.sampler.epoch}).encode() + b"\n")

    def save(self, world):
        world.checkpoint(self.step, (self.hash, self.total, self.sampler.state_dict()))

    def is_ordered(self, world, order):
        return world.allreduce(np.array([(self.controls / order).exists()]), "or")[0]

    def train_epoch(self, world):
        worth = np.frombuffer(hashlib.shake_128(self.hash.encode()).digest(8 * SAMPLES), np.uint64)
        for batch in self.sampler.batches():
            hoard = self.is_ordered(world, "hoard")
            if hoard:
                world.broadcast(np.zeros(FLOOD, np.uint8))
            self.total += world.allreduce(worth[batch].sum(keepdims=True))
            self.step += 1
            if world.checkpoint_due and not hoard:
                self.save(world)
            if not world.replaying:
                time.sleep(IDLE)
        self.hash = hashlib.sha256(self.hash.encode() + self.total.tobytes()).hexdigest()[:16]

    def train(self, world, rounds):
        self.rank = world.rank
        self.report("trainer_joined")
        saved = world.load_checkpoint()
        if saved.step:
            self.step, (self.hash, self.total, progress) = saved.step, saved.shared
            self.sampler.load_state_dict(progress)
        self.report("trainer_loaded")
        for _ in self.sampler.epochs(rounds):
            self.train_epoch(world)
            self.report("round_done")
            if self.is_ordered(world, "stop"):
                break
            if not self.is_ordered(world, "hoard"):
                self.save(world)
        self.report("trainer_result")


def main(controls, rounds=10**9):
    trainer = Trainer(controls)
    trainer.report("trainer_started")
    try:
        with reknit.init() as world:
            trainer.train(world, int(rounds))
    except reknit.Restart:
        trainer.report("trainer_stopped")
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
