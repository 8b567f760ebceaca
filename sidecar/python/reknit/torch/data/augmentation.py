"""The random generators that a data set, its transforms and a collator have of their own."""

import random
from collections import deque
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch.utils.data import Dataset, get_worker_info

from ..state.adapters import GENERATORS, reseed
from . import generators

_MOST_ITEMS = 128  # a longer list is data


def generators_of(*sources: object) -> list[Any]:
    """In their attributes, and in the globals and closures of their code."""
    found, seen = [], set()
    pending: deque[Any] = deque(sources)
    while pending:
        if id(value := pending.popleft()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
            found.append(value)
        elif isinstance(value, list | tuple) and len(value) <= _MOST_ITEMS:
            pending += value
        elif isinstance(value, FunctionType):
            used = (value.__globals__.get(name) for name in value.__code__.co_names)
            module = value.__module__
            pending += (each for each in used if _is_generator_or_function_of(each, module))
            pending += (cell.cell_contents for cell in value.__closure__ or () if _is_set(cell))
        elif (isinstance(value, Dataset) or callable(value)) and not isinstance(value, type):
            pending += getattr(value, "__dict__", {}).values()
            pending += (each for each in vars(type(value)).values() if type(each) is FunctionType)
    return found


def _is_generator_or_function_of(value: object, module: str) -> bool:
    is_function = isinstance(value, FunctionType) and value.__module__ == module
    return is_function or isinstance(value, GENERATORS)


def _is_set(cell: Any) -> bool:
    return bool(cell != type(cell)())


class InitsWorker:
    """A `worker_init_fn` that has the worker seed those for each batch, like the global ones."""

    def __init__(self, given: Callable[[int], None] | None, collator: object) -> None:
        self._given, self._collator = given, collator

    def __call__(self, worker: int) -> None:
        if self._given:
            self._given(worker)
        info: Any = get_worker_info()
        own = generators_of(info.dataset, self._collator)

        def seed(value: int) -> None:
            for number, each in enumerate(own):
                reseed(each, generators.derived_seed(value, number))

        generators.also_seeded_in_worker.append(seed)
