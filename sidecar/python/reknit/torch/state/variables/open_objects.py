"""Which objects have their state in their attributes."""

import argparse
import functools
import threading
from collections.abc import MutableMapping
from multiprocessing.sharedctypes import Synchronized
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from .assignments import Members
from .frames import Script
from .iterators import is_iterator


def is_open(script: Script, value: object) -> bool:
    """Whether its attributes are its state. Those of a progress bar or a logger are not."""
    kind = type(value)
    if issubclass(kind, _BaseDataLoaderIter):  # wherever its package is installed
        return False
    is_plain = issubclass(kind, SimpleNamespace | argparse.Namespace)
    has_state = hasattr(kind, "load_state_dict") and not kind.__module__.startswith("reknit.")
    has_state &= not is_iterator(value)  # whose position lies deeper than its attributes
    if not (is_plain or has_state or script.has_module(kind.__module__)):
        return False
    return type(getattr(value, "__dict__", None)) is dict


def state_attributes(script: Script, value: object) -> MutableMapping[str, Any] | None:
    """None unless they are its state."""
    kind: Any = type(value)
    if script.has_module(kind.__module__) and (slots := _slots_of(kind)):
        return Members(value, [*slots, *getattr(value, "__dict__", ())])
    if isinstance(value, Synchronized):
        return Members(value, ["value"])
    return vars(value) if is_open(script, value) or isinstance(value, threading.local) else None


@functools.cache
def _slots_of(kind: type) -> list[str]:
    members = (
        item for each in kind.__mro__ if "__slots__" in vars(each) for item in vars(each).items()
    )
    return [key for key, each in members if isinstance(each, MemberDescriptorType)]
