"""What has been found of a script's objects, each by a name that a restarted rank gives it too."""

import re
import zlib
from collections import deque
from collections.abc import Iterable
from typing import Any

from .watched import Watched

_LONGEST_NAME = 200

Parts = Iterable[tuple[str, Any]]  # of an object, each with what it adds to the object's name


class Inventory:
    def __init__(self) -> None:
        self.watched: dict[str, Watched] = {}
        self.iterators: dict[str, object] = {}
        self.known: dict[str, Any] = {}  # all that a restarted rank has too, by name
        self.names: dict[int, str] = {}
        self.pending: deque[tuple[str, Any]] = deque()  # yet to be explored

    def add(self, name: str, value: object) -> None:
        self.pending.append((name, value))

    def know(self, name: str, value: object) -> str:
        if len(name) > _LONGEST_NAME:  # as along a linked list
            name = f"{name[: _LONGEST_NAME // 2]}...{zlib.crc32(ascii(name).encode()):x}"
        while name in self.known:
            name += "'"
        self.known[name] = value
        self.names.setdefault(id(value), name)
        return name


def label_of(name: str) -> str:
    """The last variable or attribute in it that the script would write: `rows` of `a.rows[3]`."""
    words = re.findall(r"\w+", re.sub(r"\[.*?\]", "", name))
    return next((each for each in reversed(words) if not each.startswith("__")), "")
