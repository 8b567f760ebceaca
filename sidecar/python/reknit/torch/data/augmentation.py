"""The random generators that a data set, its transforms and a collator have of their own."""

import contextlib
import random
from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from torch.utils.data import Dataset, get_worker_info

from ..state.adapters import GENERATORS, reseed
from ..state.variables.fingerprints import hides_class
from . import generators

_MOST_ITEMS = 128  # a longer list is data
_CONSTRUCTORS = {"default_rng", "Generator", "Random", "RandomState"}


def generators_of(*sources: object) -> list[Any]:
    """In their attributes, and in the globals and closures of their code."""
    found = (each for each in _parts_of(sources) if isinstance(each, GENERATORS))
    return [each for each in found if not isinstance(each, random.SystemRandom)]


def transform_of(data: object) -> Any:
    """What `set_transform` has given a data set of Hugging Face's, or None."""
    is_theirs = type(data).__module__.startswith("datasets.")
    return getattr(data, "_format_kwargs", {}).get("transform") if is_theirs else None


def _may_make_generators(*sources: object) -> bool:
    codes = (each.__code__ for each in _parts_of(sources) if isinstance(each, FunctionType))
    return any(c.co_name != "__init__" and _CONSTRUCTORS.intersection(c.co_names) for c in codes)


def _parts_of(sources: tuple[object, ...]) -> Iterator[Any]:
    seen = set()
    pending: deque[Any] = deque(sources)
    while pending:
        if id(value := pending.popleft()) in seen or hides_class(value):
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, list | tuple) and len(value) <= _MOST_ITEMS:
            pending += value
        elif transform := transform_of(value):
            pending.append(transform)
        elif isinstance(value, FunctionType):
            used = (value.__globals__.get(name) for name in value.__code__.co_names)
            module = value.__module__
            pending += (each for each in used if _is_generator_or_function_of(each, module))
            pending += (cell.cell_contents for cell in value.__closure__ or () if _is_set(cell))
        elif (isinstance(value, Dataset) or callable(value)) and not isinstance(value, type):
            pending += getattr(value, "__dict__", {}).values()
            pending += (each for each in vars(type(value)).values() if type(each) is FunctionType)


def _is_generator_or_function_of(value: object, module: str) -> bool:
    is_function = isinstance(value, FunctionType) and value.__module__ == module
    return is_function or isinstance(value, GENERATORS)


def _is_set(cell: Any) -> bool:
    return bool(cell != type(cell)())


class InitsWorker:
    """A `worker_init_fn` that has the worker seed those for each batch, like the global ones."""

    def __init__(self, given: Callable[[int], None] | None, collator: Any) -> None:
        self._given, self._collator = given, collator

    def __call__(self, worker: int) -> None:
        if self._given:
            self._given(worker)
        info: Any = get_worker_info()
        own = generators_of(info.dataset, self._collator)
        is_lazy = _may_make_generators(info.dataset, self._collator)

        def seed(value: int, indices: Any) -> None:
            nonlocal own, is_lazy
            if is_lazy:  # so one sample is loaded for nothing but to have them made
                with contextlib.suppress(Exception):  # which the batch raises again, if it matters
                    self._collator([info.dataset[indices[0] if type(indices) is list else indices]])
                own, is_lazy = generators_of(info.dataset, self._collator), False
            for number, each in enumerate(own):
                reseed(each, generators.derived_seed(value, number))

        generators.also_seeded_in_worker.append(seed)
