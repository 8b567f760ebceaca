"""The arithmetic of resident_trainers.py. All numbers are whole, so any order of sums will do."""

import hashlib

import numpy as np

SIZES = [30_000, 1_100_000, 7, 50_001]  # of the buckets; one is larger than a borrowed chunk
COUNT = sum(SIZES)


def first_weights():
    return (np.arange(COUNT) % 101).astype(np.float32)


def by_hand(weights):
    """What a script does to its weights just after a boundary. Twice is not the same as once."""
    return weights + 1


def gradient(weights, rank, step):
    return (weights.astype(np.int32) * (rank + 3) + step) % 251


def updated(weights, total):
    return ((weights + total).astype(np.int32) % 1009).astype(np.float32)


def digest(array):
    return hashlib.sha256(np.asarray(array, np.float32).tobytes()).hexdigest()[:16]


def undisturbed(ranks, steps):
    """The digests of what each step's forward pass reads, and of the last weights."""
    weights, read = first_weights(), []
    for step in range(steps):
        weights = by_hand(weights)
        read.append(digest(weights))
        weights = updated(weights, sum(gradient(weights, rank, step) for rank in range(ranks)))
    return read, digest(weights)
