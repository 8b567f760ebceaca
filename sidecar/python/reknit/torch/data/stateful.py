"""torchdata's StatefulDataLoader, which Reknit knows without importing it."""

from typing import Any

from . import generators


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
