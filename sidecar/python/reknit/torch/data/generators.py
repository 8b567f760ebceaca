"""Keeps the random numbers of loading apart from those of training, so that each repeats."""

import contextlib
import hashlib
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

also_seeded_in_worker: list[Callable[[int, Any], None]] = []


def states() -> list[Any]:
    """Of the three global generators on the host: torch's, Python's and NumPy's."""
    return [torch.get_rng_state().numpy(), random.getstate(), np.random.get_state(legacy=False)]


def set_states(given: Sequence[Any]) -> None:
    """A generator whose state is None is left alone."""
    if given[0] is not None:
        torch.set_rng_state(torch.tensor(given[0]))
    if given[1] is not None:
        random.setstate(given[1])
    if given[2] is not None:
        np.random.set_state(given[2])


def derived_seed(*parts: object) -> int:
    digest = hashlib.sha256(" ".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "little")


def seeds_for_pass(label: str) -> list[int]:
    """One from each generator, with no draw. Ranks that have seeded one alike get the same."""
    return [derived_seed(label, pickle.dumps(state)) for state in states()]


def seed(seeds: Sequence[int]) -> None:
    torch.default_generator.manual_seed(seeds[0])
    random.seed(seeds[1])
    np.random.seed(seeds[2] % 2**32)


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    before = states()
    try:
        yield
    finally:
        set_states(before)


@contextlib.contextmanager
def seeded(seeds: Sequence[int], number: int) -> Iterator[None]:
    """For what goes into batch `number`."""
    with preserved():
        seed([derived_seed(each, number) for each in seeds])
        yield


class SeedsWorker:
    """Stands for `indices`, and seeds the worker that unpickles it, just before it loads them.

    A worker's generators otherwise run on from batch to batch, which a restart could not repeat.
    """

    def __init__(self, seed: int, indices: object) -> None:
        self._arguments = seed, indices

    def __reduce__(self) -> Any:
        return seed_worker, self._arguments


def seed_worker(value: int, indices: object) -> object:
    for each in also_seeded_in_worker:
        each(value, indices)
    seed([value] * 3)
    return indices
