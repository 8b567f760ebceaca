"""torchdata's StatefulDataLoader, which Reknit knows without importing it."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import pickle
from typing import Any

from torch.utils.data import IterableDataset

from ..._launch import reports
from . import forks, generators
from .batch_checksums import batch_checksum

_NOTES = "_reknit"  # an attribute of the loader, and a key of its state
_MOST_JOINED = 128  # streams in a list
_TRIED = 4  # batches of each worker, before the state is taken and after


def is_stateful(value: object) -> bool:
    return hasattr(value, "next_iter_state") and hasattr(value, "_initial_iter_for_state_dict")


@dataclasses.dataclass
class Notes:
    """On a loader that the script reads itself."""

    sources: Any  # the data's attributes in this process, of which the workers get copies
    loss: str = ""  # why a restart inside a pass would be wrong
    at_start: Any = None  # those attributes as the workers began


def add_notes(loader: Any, sources: Any) -> Notes:
    _note_starts(loader.__class__)
    notes = vars(loader)[_NOTES] = Notes(sources, at_start=sources.snapshot(for_workers=True))
    return notes


@functools.cache
def _note_starts(kind: Any) -> None:
    """In the class, as a copy of a loader would share a method of the instance's."""
    stock = kind._get_iterator

    def get_iterator(loader: Any) -> Any:
        if notes := vars(loader).get(_NOTES):
            notes.at_start = notes.sources.snapshot(for_workers=True)
        return stock(loader)

    kind._get_iterator = get_iterator


def take(loader: Any) -> Any:
    """Its `state_dict` would start the workers, before changes that they are meant to see."""
    if (notes := vars(loader).get(_NOTES)) is None:
        return loader.state_dict()
    is_unopened = loader.num_workers and loader._iterator is None
    state = (loader.next_iter_state or {}) if is_unopened else loader.state_dict()
    has_workers = not is_unopened and (loader.persistent_workers or not loader._iterator._finished)
    at_start = notes.at_start if has_workers else None
    return {**state, _NOTES: (notes.sources.state_dict(), notes.loss, at_start, is_unopened)}


def is_inside_pass(loader: Any) -> bool:
    return bool(getattr(loader._iterator, "_num_yielded", 0)) and not loader._iterator._finished


def restore(loader: Any, state: Any) -> None:
    """For one that the script reads by itself.

    Its `load_state_dict` acts only at the next `iter`, which draws a seed that the rank before
    this one did not, and never reaches an iterator that the script holds already.
    """
    notes: Any = vars(loader).get(_NOTES)
    state, at_start, is_unopened = dict(state), None, False
    if (saved := state.pop(_NOTES, None)) and notes:
        attributes, notes.loss, at_start, is_unopened = saved
        notes.sources.load_state_dict(attributes)
    held = None if loader._initial_iter_for_state_dict else loader._iterator
    loader.load_state_dict(state)
    if is_unopened:
        return
    as_it_was = (
        notes.sources.as_in(at_start, for_workers=True) if at_start else contextlib.nullcontext()
    )
    with generators.preserved(), as_it_was:
        loader.state_dict()  # which opens the iterator that the next `iter` returns
    if held is not None:
        opened = loader._iterator
        held.__dict__, opened.__dict__ = opened.__dict__, held.__dict__
        loader._iterator, loader._initial_iter_for_state_dict = held, False
    if notes and notes.loss and is_inside_pass(loader):
        reports.fail_job(notes.loss)


def has_shuffle_buffer(stream: object) -> bool:
    """Of Hugging Face's, which its state lacks. A trial of the first batches would not show it."""
    seen, pending = set(), [stream]
    for each in pending:  # which grows
        kind = type(each).__name__
        if kind == "BufferShuffledExamplesIterable":
            return True
        if id(each) not in seen and (
            isinstance(each, IterableDataset) or kind.endswith("Iterable")
        ):
            seen.add(id(each))
            for part in getattr(each, "__dict__", {}).values():
                pending += part[:_MOST_JOINED] if type(part) in (list, tuple) else [part]
    return False


def resumes_otherwise(source: Any) -> bool:
    """Whether a fork that loads the state of another gets other batches than that one.

    It is such a loader, or a stream with a `state_dict`.
    """
    is_loader = is_stateful(source)
    if has_shuffle_buffer(source.dataset if is_loader else source):
        return True
    states, count = generators.states(), _TRIED * max(1, source.num_workers if is_loader else 1)
    is_stream = not is_loader or isinstance(source.dataset, IterableDataset)
    before = (
        count if is_stream else min(count, len(source.dataset) // (source.batch_size or 1) // 2)
    )

    def opened(state: bytes | None) -> Any:
        generators.set_states(states)
        trial = copy.copy(source) if is_loader else source
        if is_loader:
            vars(trial).update(persistent_workers=False, pin_memory=False, in_order=True)
            trial.load_state_dict({})
        if state:
            trial.load_state_dict(pickle.loads(state))
        return trial, iter(trial)

    def go_on(batches: Any) -> list[int]:
        generators.set_states(states)  # which State restores too
        return [*map(batch_checksum, itertools.islice(batches, count))]

    def first_run() -> tuple[bytes, list[int]]:
        trial, batches = opened(None)
        for _ in itertools.islice(batches, before):
            pass
        return pickle.dumps(trial.state_dict()), go_on(batches)

    (first,) = forks.results(first_run)
    if not (first and first[1]):
        return False
    (resumed,) = forks.results(lambda: go_on(opened(first[0])[1]))
    if resumed in (None, first[1]):
        return False
    if is_stream:
        return True
    # Samples that no two runs augment alike have no one right value.
    (second,) = forks.results(first_run)
    return not second or second[1] == first[1]
