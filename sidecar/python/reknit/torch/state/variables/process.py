"""State that belongs to the process, and that no variable holds."""

import os
from collections.abc import Callable, Collection
from typing import Any

from . import input_files
from .inventory import Inventory, label_of
from .script_code import ScriptCode
from .uses import Uses
from .watched import Position, Watched


def watch_process(found: Inventory, code: ScriptCode, uses: Uses, integers: dict[str, int]) -> None:
    codes = [each for each in code.codes if "environ" in each.co_names]
    texts = {each for user in codes for each in user.co_consts if isinstance(each, str)}
    if names := [each for each in texts if each.isidentifier()]:
        found.watched["os.environ"] = Environment(names)
    if any("os" in each.co_names for each in code.codes):
        read = uses.descriptors
        numbers = {f"descriptor {each}": int(each) for each in read if each.isdecimal()}
        numbers |= {k: v for k, v in integers.items() if label_of(k) in read}
        for name, number in numbers.items():
            if file := input_files.of_descriptor(number):
                found.watched[f"descriptor {name}"], found.iterators[name] = Position(file), file


class Environment(Watched):
    """The variables that the script's code names. Libraries set others, for this process alone."""

    def __init__(self, names: Collection[str]) -> None:
        self._initial = {name: os.environ.get(name) for name in sorted(names)}
        self._set: set[str] = set()

    def look(self) -> None:
        self._set.update(k for k, value in self._initial.items() if os.environ.get(k) != value)
        self.changed = bool(self._set)

    def take(self) -> Any:
        return {name: os.environ.get(name) for name in sorted(self._set)}

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        self._set.update(saved)
        for name, value in saved.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
