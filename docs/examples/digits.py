"""Trains a small neural network on scikit-learn's handwritten digits.

    reknit run -n 4 -- python3 docs/examples/digits.py

Kill any worker while it runs. The model ends with the same hash.
"""

import argparse
import hashlib
import time
from typing import Any

import numpy as np
import reknit
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

Array = NDArray[Any]

PIXELS, HIDDEN, CLASSES = 64, 64, 10
PARAMETERS = (PIXELS + 1) * HIDDEN + (HIDDEN + 1) * CLASSES
BATCH, LEARNING_RATE, MOMENTUM = 32, 0.05, 0.9
STEPS_PER_REPORT, STEPS_PER_CHECKPOINT = 10, 25


def report(line: str) -> None:
    """One write, so that the lines of workers that share a terminal do not mix."""
    print(line + "\n", end="", flush=True)


def layers(model: Array) -> list[Array]:
    """Views of the weights and biases, which share one array so that one allreduce serves."""
    w1, b1, w2, b2 = np.split(model, np.cumsum([PIXELS * HIDDEN, HIDDEN, HIDDEN * CLASSES]))
    return [w1.reshape(PIXELS, HIDDEN), b1, w2.reshape(HIDDEN, CLASSES), b2]


def forward(model: Array, images: Array) -> tuple[Array, Array]:
    """Returns the hidden layer and each class's probability."""
    w1, b1, w2, b2 = layers(model)
    hidden = np.maximum(images @ w1 + b1, 0)
    scores = hidden @ w2 + b2
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


def compute_gradient(model: Array, images: Array, labels: Array) -> Array:
    """The gradient of the mean cross-entropy."""
    hidden, probabilities = forward(model, images)
    d_scores = (probabilities - np.eye(CLASSES)[labels]) / len(labels)
    d_hidden = (d_scores @ layers(model)[2].T) * (hidden > 0)
    parts = [images.T @ d_hidden, d_hidden.sum(axis=0), hidden.T @ d_scores, d_scores.sum(axis=0)]
    return np.concatenate([part.ravel() for part in parts])


def accuracy(model: Array, images: Array, labels: Array) -> float:
    return float(np.mean(forward(model, images)[1].argmax(axis=1) == labels))


def train(world: reknit.World, steps: int, step_delay: float) -> None:
    all_images, all_labels = load_digits(return_X_y=True)
    held_out = np.arange(len(all_labels)) % 5 == 0
    images = all_images[~held_out][world.rank :: world.size]
    labels = all_labels[~held_out][world.rank :: world.size]

    # Set-up: a restarted worker gets this result from the journal, while the others are far ahead.
    scale = np.maximum(world.allreduce(images.max(axis=0), op="max", name="scale"), 1)
    images = images / scale
    test_set = all_images[held_out] / scale, all_labels[held_out]

    saved = world.load_checkpoint()
    if saved.step:
        (model, velocity), rng = saved.shared, saved.local
        report(f"rank {world.rank} resumes from checkpoint {saved.step}")
    else:
        model = np.random.default_rng(0).normal(scale=0.1, size=PARAMETERS)
        velocity = np.zeros(PARAMETERS)
        rng = np.random.default_rng([1, world.rank])

    for step in range(saved.step + 1, steps + 1):
        is_new = not world.replaying
        batch = rng.integers(len(labels), size=BATCH)
        gradient = compute_gradient(model, images[batch], labels[batch])
        world.allreduce(gradient, op="avg")
        velocity = MOMENTUM * velocity + gradient
        model -= LEARNING_RATE * velocity

        if step % STEPS_PER_CHECKPOINT == 0 or world.checkpoint_due:
            world.checkpoint(step, shared=(model, velocity), local=rng)
        if is_new and world.is_chief and step % STEPS_PER_REPORT == 0:
            report(f"step {step} of {steps}: accuracy {accuracy(model, *test_set):.3f}")
        if is_new:
            time.sleep(step_delay)

    if world.is_chief:
        report(f"test accuracy {accuracy(model, *test_set):.3f}")
    report(f"model sha256 {hashlib.sha256(model.tobytes()).hexdigest()}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a classifier of handwritten digits.")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--step-delay", type=float, default=0, help="seconds to idle in each step")
    arguments = parser.parse_args()

    threadpool_limits(1)  # the bits of a matrix product depend on the number of threads
    with reknit.init(must_match={"steps": arguments.steps}) as world:
        train(world, arguments.steps, arguments.step_delay)


if __name__ == "__main__":
    main()
