"""torchdata's StatefulDataLoader, which Reknit knows without importing it."""

import os
import pickle
from typing import Any

from torch.utils.data import IterableDataset

from . import forks, generators


def is_stateful(value: object) -> bool:
    return hasattr(value, "next_iter_state") and hasattr(value, "_initial_iter_for_state_dict")


def restore(loader: Any, state: Any) -> None:
    """For one that the script reads by itself.

    Its `load_state_dict` acts only at the next `iter`, which draws a seed that the rank before
    this one did not, and never reaches an iterator that the script holds already.
    """
    held = None if loader._initial_iter_for_state_dict else loader._iterator
    loader.load_state_dict(state)
    with generators.preserved():
        loader.state_dict()  # which opens the iterator that the next `iter` returns
    if held is not None:
        opened = loader._iterator
        held.__dict__, opened.__dict__ = opened.__dict__, held.__dict__
        loader._iterator, loader._initial_iter_for_state_dict = held, False


def workers_draw(loader: Any) -> bool:
    """Whether its workers use the global generators, which its `state_dict` leaves out.

    A data set with a `state_dict` may have them, and a stream with none is read again.
    """
    dataset = loader.dataset
    is_read = loader.num_workers > 0 and getattr(loader._iterator, "_num_yielded", 0) > 0
    if not is_read or isinstance(dataset, IterableDataset) or hasattr(dataset, "state_dict"):
        return False

    def unique_if_loading_draws() -> int:
        before = pickle.dumps(generators.states())
        loader.collate_fn([dataset[0]] if loader._auto_collation else dataset[0])
        return os.getpid() if pickle.dumps(generators.states()) != before else 0

    return forks.varies(unique_if_loading_draws)
