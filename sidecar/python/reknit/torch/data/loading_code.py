"""Reads from the code of a data set or collator which attributes it uses as it loads a sample."""

import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

_ENTRIES = ("__getitem__", "__getitems__", "__len__", "__iter__", "__call__", "forward")
_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_STORES = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
_CHANGES = {"append", "extend", "add", "update", "setdefault", "pop", "popleft", "popitem"}


class Uses(NamedTuple):
    changed: set[str]  # set, or changed in place
    read: set[str]  # for more than to update them, as a count of a cache's hits is not


@functools.cache
def uses_of(kind: type) -> Uses:
    uses, pending = Uses(set(), set()), [*_ENTRIES]
    for name in pending:  # which grows
        for member in (vars(base).get(name) for base in kind.__mro__):
            function = getattr(member, "fget", None) or getattr(member, "__wrapped__", member)
            for line in _lines_of(function.__code__) if isinstance(function, FunctionType) else ():
                loaded = {each.argval for each in line if each.opname in _LOADS}
                stored = {each.argval for each in line if each.opname == "STORE_ATTR"}
                changed = stored.union(*(_containers(line, at) for at in range(len(line))))
                has_result = line[-1].opname not in (*_STORES, "STORE_ATTR", "POP_TOP")
                uses.changed.update(changed)
                uses.read.update(loaded if has_result else loaded - changed)
                pending += sorted(loaded.difference(pending))
    return uses


def _lines_of(code: CodeType) -> Iterator[list[dis.Instruction]]:
    starts, number = dict(dis.findlinestarts(code)), 0
    lines: dict[int, list[dis.Instruction]] = {}
    for each in dis.get_instructions(code):
        number = starts.get(each.offset) or number
        if not each.opname.startswith("JUMP"):
            lines.setdefault(number, []).append(each)
    inner = (_lines_of(each) for each in code.co_consts if isinstance(each, CodeType))
    return itertools.chain(lines.values(), *inner)


def _containers(line: list[dis.Instruction], at: int) -> set[str]:
    """The attributes in the expression that instruction `at` stores into, or changes by a call."""
    if line[at].opname in _STORES:
        if line[at - 1].opname in ("SWAP", "ROT_THREE", "ROT_FOUR"):  # as after `+=`
            return {each.argval for each in line if each.opname in _LOADS}
        above = 2 if line[at].opname == "STORE_SLICE" else 1
    elif line[at].opname in _LOADS and line[at].argval in _CHANGES:
        above = 0
    else:
        return set()
    names, depth = set(), 0
    for each in reversed(line[:at]):
        if depth >= above and each.opname in _LOADS:
            names.add(each.argval)
        if (depth := depth + dis.stack_effect(each.opcode, each.arg)) > above:
            break
    return names
