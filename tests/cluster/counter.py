"""A light trainer that runs until a test ends it, and whose result after any step is known.

A test steers it with files in the container's /tmp: "finish" and "exhaust-memory".
"""

import sys
import time
from pathlib import Path

MODULUS = 2**31 - 1


def next_secret(secret):
    """Each rank's own state, which only its local checkpoint can bring back."""
    return secret * 48271 % MODULUS


def next_model(model, total):
    return (model * 31 + total) % MODULUS


def expected_model(workers, steps):
    model, secrets = 0, range(1, workers + 1)
    for _ in range(steps):
        secrets = [next_secret(secret) for secret in secrets]
        model = next_model(model, sum(secrets))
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

    with reknit.init() as world:
        saved = world.load_checkpoint()
        print(f"rank {world.rank} starts from {saved.step}")
        step, finish = saved.step, False
        model, secret = (saved.shared, saved.local) if step else (0, world.rank + 1)
        while not finish:
            if Path("/tmp/exhaust-memory").exists():
                exhaust_memory()
            secret = next_secret(secret)
            contribution = np.array([secret, Path("/tmp/finish").exists()], dtype=np.int64)
            total, finish = world.allreduce(contribution, op="sum").tolist()
            step, model = step + 1, next_model(model, total)
            if step % 7 == 0:
                world.checkpoint(step, shared=model, local=secret)
            print(f"step {step}")
            time.sleep(0 if world.replaying else 0.1)
        print(f"rank {world.rank} ends at {step} with {model}")
    # Where every exit is followed by a restart, staying keeps this log in view.
    if "--stay" in sys.argv:
        time.sleep(3600)


if __name__ == "__main__":
    main()
