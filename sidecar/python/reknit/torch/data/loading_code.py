"""Reads from the code of a data set or collator which attributes it uses as it loads a sample."""

import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

VARIABLE = "$"  # before the name of a global, or of a variable in a closure
ENTRIES = ("__getitem__", "__getitems__", "__len__", "__iter__", "__call__", "forward")
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF")
_SETS = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
_STORES = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
_CHANGES = {"append", "extend", "add", "update", "setdefault", "pop", "popleft", "popitem"}


class Uses(NamedTuple):
    changed: set[str]  # set, or changed in place
    read: set[str]  # for more than to update them, as a count of a cache's hits is not


@functools.cache
def uses_of(kind: type) -> Uses:
    """Of attributes, in its methods."""
    uses, pending = Uses(set(), set()), [*ENTRIES]
    for name in pending:  # which grows
        for code in _methods_named(kind, name):
            for names, more in zip(uses, uses_in(code), strict=True):
                names.update(each for each in more if not each.startswith(VARIABLE))
            pending += sorted((uses.changed | uses.read).difference(pending))
    return uses


def _methods_named(kind: type, name: str) -> Iterator[CodeType]:
    for member in (vars(base).get(name) for base in kind.__mro__):
        function = getattr(member, "fget", None) or getattr(member, "__wrapped__", member)
        if isinstance(function, FunctionType):
            yield function.__code__


@functools.cache
def uses_in(code: CodeType) -> Uses:
    uses = Uses(set(), set())
    for line in _lines_of(code):
        loaded, changed = _loaded_and_changed(line)
        has_result = line[-1].opname not in (*_STORES, *_SETS, "POP_TOP")
        uses.changed.update(changed)
        uses.read.update(loaded if has_result else loaded - changed)
    return uses


@functools.cache
def counters_beside_caches(kind: type) -> set[str]:
    """What `__getitem__` alone always adds to, and reads only after its other changes and calls.

    So no cache depends on such a counter, and it may come back without one.
    """
    entry = getattr(getattr(kind, "__getitem__", None), "__code__", None)
    if not entry or "__getitem__" in entry.co_names or hasattr(kind, "__getitems__"):
        return set()
    used = uses_of(kind).changed | uses_of(kind).read
    helpers = {name: each for name in used if (each := [*_methods_named(kind, name)])}
    codes = (code for each in helpers.values() for code in each)
    tied = {name for code in codes for names in uses_in(code) for name in names}
    added: list[str] = []
    read: set[str] = set()
    for line in _lines_of(entry):
        loaded, changed = _loaded_and_changed(line)
        is_count = line[-1].opname == "STORE_ATTR" and len(loaded) == 1 and loaded == changed
        if is_count and _always_runs(entry, line[-1]):
            added += changed
            tied |= read
            continue
        read |= loaded
        if changed or not loaded.isdisjoint(helpers):
            tied |= read | changed
    return {each for each in added if added.count(each) == 1} - tied


def _always_runs(code: CodeType, instruction: dis.Instruction) -> bool:
    """Whether nothing before it returns, or jumps past it."""
    at, jumps = instruction.offset, {*dis.hasjrel, *dis.hasjabs}
    before = (each for each in dis.get_instructions(code) if each.offset < at)
    return not any("RETURN" in k.opname or (k.opcode in jumps and k.argval > at) for k in before)


def _loaded_and_changed(line: list[dis.Instruction]) -> tuple[set[str], set[str]]:
    loaded = {_name_in(each) for each in line if each.opname in _LOADS}
    stored = {_name_in(each) for each in line if each.opname in _SETS}
    return loaded, stored.union(*(_containers(line, at) for at in range(len(line))))


def _name_in(instruction: dis.Instruction) -> str:
    is_variable = instruction.opname.endswith(("GLOBAL", "DEREF"))
    return f"{VARIABLE * is_variable}{instruction.argval}"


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
            return {_name_in(each) for each in line if each.opname in _LOADS}
        above = 2 if line[at].opname == "STORE_SLICE" else 1
    elif line[at].opname in _LOADS and _name_in(line[at]) in _CHANGES:
        above = 0
    else:
        return set()
    names, depth = set(), 0
    for each in reversed(line[:at]):
        if depth >= above and each.opname in _LOADS:
            names.add(_name_in(each))
        if (depth := depth + dis.stack_effect(each.opcode, each.arg)) > above:
            break
    return names
