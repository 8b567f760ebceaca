"""Trains a softmax classifier of handwritten digits on however many workers are there.

    reknit run -n 4 --min-workers 2 --restart-delay 3s -- \
        python3 docs/examples/elastic_digits.py --step-delay 0.05

Kill a worker's process group while it runs. Each epoch still uses every image once.
"""

import argparse
import time

import numpy as np
import reknit
from sklearn.datasets import load_digits

CLASSES, BATCH, LEARNING_RATE = 10, 32, 0.02


def train(world: reknit.World, epochs: int, step_delay: float) -> None:
    pixels, labels = load_digits(return_X_y=True)
    images = np.column_stack([pixels / 16, np.ones(len(labels))])
    sampler = reknit.ElasticSampler(images, batch_size=BATCH, shuffle=True, seed=0)
    weights, used = np.zeros((images.shape[1], CLASSES)), 0

    saved = world.load_checkpoint()
    step = saved.step
    if step:
        weights, used, progress = saved.shared
        sampler.load_state_dict(progress)

    for epoch in sampler.epochs(epochs):
        for batch in sampler.batches():
            odds = np.exp(images[batch] @ weights)
            errors = odds / odds.sum(axis=1, keepdims=True) - np.eye(CLASSES)[labels[batch]]
            # A sum weighs every image alike, also when batches are short or empty.
            totals = world.allreduce(np.append(images[batch].T @ errors, len(batch)))
            weights -= LEARNING_RATE * totals[:-1].reshape(weights.shape)
            used += int(totals[-1])
            step += 1
            if world.checkpoint_due:  # which is also how a newcomer gets in
                world.checkpoint(step, shared=(weights, used, sampler.state_dict()))
            if not world.replaying:
                time.sleep(step_delay)

        if world.is_chief and not world.replaying:
            accuracy = np.mean((images @ weights).argmax(axis=1) == labels)
            report = f"{used} images so far, {len(world.active)} workers, accuracy {accuracy:.3f}"
            print(f"epoch {epoch}: {report}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a classifier on an elastic job.")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--step-delay", type=float, default=0, help="seconds to idle in each step")
    arguments = parser.parse_args()
    with reknit.init(must_match={"epochs": arguments.epochs}) as world:
        train(world, arguments.epochs, arguments.step_delay)


if __name__ == "__main__":
    main()
