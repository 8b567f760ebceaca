"""A light trainer that runs until a test ends it, and whose result after any step is known.

A test controls it with files in the container's /tmp: "finish" and "exhaust-memory".
"""

import signal
import sys
import time
from pathlib import Path

MODULUS = 2**31 - 1


def next_secret(secret):
    """Each rank's own state, which only its local checkpoint can bring back."""
    return secret * 48271 % MODULUS


def secret_after(steps, rank):
    return (rank + 1) * pow(next_secret(1), steps, MODULUS) % MODULUS


def next_model(model, total):
    return (model * 31 + total) % MODULUS


def expected_model(contributors_by_step):
    model = 0
    for step, ranks in enumerate(contributors_by_step, 1):
        model = next_model(model, sum(secret_after(step, rank) for rank in ranks))
    return model


def exhaust_memory():
    print("exhausting memory")
    hoard = []
    for _ in range(64):
        hoard.append(b"x" * 2**24)
    sys.exit("the container has no memory limit")


def main():
    import numpy as np
    import reknit

    # As many trainers do. Kubernetes must not take that for a completion.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with reknit.init() as world:
        saved = world.load_checkpoint()
        print(f"rank {world.rank} starts from {saved.step}")
        step, finish = saved.step, False
        model, secret = (saved.shared, saved.local) if step else (0, world.rank + 1)
        if secret is None and "--elastic" in sys.argv:
            secret = secret_after(step, world.rank)
        while not finish:
            if Path("/tmp/exhaust-memory").exists():
                exhaust_memory()
            secret = next_secret(secret)
            contribution = np.array([secret, Path("/tmp/finish").exists()], dtype=np.int64)
            manner = "replayed" if world.replaying else "live"
            total, finish = world.allreduce(contribution, op="sum").tolist()
            step, model = step + 1, next_model(model, total)
            print(f"step {step} {manner} by", *world.contributors)
            if step % 7 == 0 or world.checkpoint_due:
                world.checkpoint(step, shared=model, local=secret)
            time.sleep(0 if world.replaying else 0.1)
        print(f"rank {world.rank} ends at {step} with {model}")
    # Where every exit is followed by a restart, staying keeps this log in view.
    if "--stay" in sys.argv:
        time.sleep(3600)


if __name__ == "__main__":
    main()
