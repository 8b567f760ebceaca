"""Reads from a function's bytecode which variables it may still need."""

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Collection, Iterator
from types import CodeType
from typing import NamedTuple

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
# The last is left out of the flow, or no assignment inside a `with` would count as certain.
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "WITH_EXCEPT_START")
_ALWAYS_JUMP = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD_NO_INTERRUPT")
_OF_ATTRIBUTES = ("_ATTR", "LOAD_METHOD", "IMPORT_FROM")
_STORES = {dis.opmap[each] for each in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")}
_SUMS = {"+", "+=", "-", "-=", "BINARY_ADD", "INPLACE_ADD", "BINARY_SUBTRACT", "INPLACE_SUBTRACT"}
_IN_ARGUMENTS = (
    "LOAD_",
    "CALL",
    "PRECALL",
    "KW_NAMES",
    "BINARY_",
    "UNARY_",
    "COMPARE_",
    "FORMAT_",
    "BUILD_",
)


class _Flow(NamedTuple):
    live: frozenset[str]
    ever_set: frozenset[str]
    reached: frozenset[int]  # offsets


class Store(NamedTuple):
    """An assignment to an attribute, a global or a closure's variable."""

    name: str
    read_before: frozenset[str]  # all variables and attributes, in the lines above it and its own
    is_count: bool  # as `self.calls += 1` is


@functools.cache
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def is_function(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_OPTIMIZED)


@functools.cache
def globals_of(code: CodeType) -> frozenset[str]:
    """The global names that it and the functions inside it use."""
    names = {each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}
    inner = (globals_of(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(names.union(*inner))


@functools.cache
def attributes_of(code: CodeType) -> frozenset[str]:
    """The attributes that it and the functions inside it use, but for the special ones."""
    uses = (each for each in _instructions(code) if each.opname.endswith(_OF_ATTRIBUTES))
    names = {each.argval for each in uses if not each.argval.startswith("__")}
    inner = (attributes_of(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(names.union(*inner))


def imports_of(code: CodeType) -> list[str]:
    return [each.argval for each in _instructions(code) if each.opname == "IMPORT_NAME"]


def names_of(code: CodeType) -> frozenset[str]:
    """The globals, attributes and imported modules that it and the functions inside it use."""
    return frozenset(name for each in codes_within(code) for name in each.co_names)


def values_read_by(code: CodeType) -> set[str]:
    """As `names_of` with its closure's variables, but for methods, and functions of torch's or
    NumPy's: `x.sum()` does not read a meter's `sum`.
    """
    names = set(code.co_freevars)
    for inner in codes_within(code):
        is_after_library = False
        for each in _instructions(inner):
            has_flag = each.opname == "LOAD_ATTR" and sys.version_info >= (3, 12)
            is_method = each.opname == "LOAD_METHOD" or (has_flag and (each.arg or 0) & 1)
            is_librarys = each.opname == "LOAD_ATTR" and is_after_library
            if each.opcode in dis.hasname and not (is_method or is_librarys):
                names.add(each.argval)
            is_after_library = each.argval in ("torch", "np")
    return names


@functools.cache
def stores_of(code: CodeType) -> list[Store]:
    stores: list[Store] = []
    read: set[str] = set()
    is_sum = False
    for each in () if _STORES.isdisjoint(code.co_code[::2]) else dis.get_instructions(code):
        if each.opcode in _STORES:
            stores.append(Store(each.argval, frozenset(read), is_sum and each.argval in read))
        elif "LOAD" in each.opname and each.opcode not in dis.hasconst:
            read.update(each.argval if isinstance(each.argval, tuple) else [each.argval])
        if not each.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "SWAP", "ROT_")):
            is_sum = (each.argrepr if each.opname == "BINARY_OP" else each.opname) in _SUMS
    return stores


def _accesses(code: CodeType, instruction: dis.Instruction) -> Iterator[tuple[bool, str]]:
    """For each of the frame's variables that it touches, whether it sets it, and the name."""
    name, argument = instruction.opname, instruction.argval
    if isinstance(argument, CodeType) and not is_function(code):
        yield from ((False, each) for each in globals_of(argument))
    elif name.endswith(("_NAME", "_GLOBAL")) and name != "IMPORT_NAME":
        if not is_function(code):
            yield name.startswith("STORE"), argument
    elif instruction.opcode in (*dis.haslocal, *dis.hasfree):
        # From Python 3.13 on, one such as STORE_FAST_LOAD_FAST has two variables.
        verbs = [word for word in name.split("_") if word in ("LOAD", "STORE", "DELETE")]
        variables = argument if isinstance(argument, tuple) else [argument]
        yield from ((verb == "STORE", each) for verb, each in zip(verbs, variables, strict=False))


def live_after(code: CodeType, offset: int, *, loop_ends: bool = False) -> frozenset[str]:
    """The variables that may be read before they are set, after the instruction at `offset`.

    If that is a `for`, it makes another iteration, unless `loop_ends`.
    """
    return _follow(code, offset, loop_ends).live


def set_after(code: CodeType, offset: int) -> frozenset[str]:
    """The variables that may be set after the instruction at `offset`."""
    return _follow(code, offset, False).ever_set


def head_after_call(code: CodeType, offset: int, wrappers: Collection[str] = ()) -> int | None:
    """The offset of the `for` that has the result of the call at `offset` as its iterable.

    It may be inside calls of the functions that `wrappers` names.
    """
    instructions = [each for each in _instructions(code) if each.opname != "EXTENDED_ARG"]
    start, calls = sum(each.offset <= offset for each in instructions), 0
    for at, following in itertools.pairwise(instructions[start:]):
        if at.is_jump_target:
            return None
        if (at.opname, following.opname) == ("GET_ITER", "FOR_ITER"):
            line = _line_of(code, following.offset)
            before = (each for each in instructions[:start] if _line_of(code, each.offset) >= line)
            is_known = not calls or calls <= sum(each.argval in wrappers for each in before)
            return following.offset if is_known else None
        if not (wrappers and at.opname.startswith(_IN_ARGUMENTS)):
            return None
        calls += at.opname.startswith("CALL")
    return None


def _line_of(code: CodeType, offset: int) -> int:
    return next(line or 0 for start, end, line in code.co_lines() if start <= offset < end)


def is_only_pass(code: CodeType, offset: int) -> bool:
    """Whether the instruction at `offset` is a `for` to which the code never returns."""
    is_for = dis.opname[code.co_code[offset]] == "FOR_ITER"
    return is_for and offset not in _follow(code, offset, True).reached


def is_leaving(code: CodeType, offset: int) -> bool:
    """Whether an iterator that is let go at `offset` is so by `break` or `return`."""
    return dis.opname[code.co_code[offset]] in ("POP_TOP", "POP_ITER")


def goes_on_as_at_end(code: CodeType, head: int, offset: int) -> bool:
    """Whether the instruction at `offset` leaves the `for` at `head` just as its end would.

    A `return` or an `else` clause goes on elsewhere. The compiler copies short endings, so the two
    ways may be alike without meeting.
    """
    instructions = _instructions(code)
    numbers = {each.offset: number for number, each in enumerate(instructions)}

    def onwards(number: int) -> Iterator[dis.Instruction]:
        while True:
            at = instructions[number]
            number = numbers[at.argval] if at.opname in _ALWAYS_JUMP else number + 1
            if at.opname not in (*_ALWAYS_JUMP, "NOP", "EXTENDED_ARG"):
                yield at

    cleanup = (sys.version_info >= (3, 12)) + (sys.version_info >= (3, 13))  # END_FOR, and a pop
    end = numbers[instructions[numbers[head]].argval] + cleanup
    for a, b in zip(onwards(numbers[offset] + 1), onwards(end), strict=True):
        if (a.opname, a.argval) != (b.opname, b.argval):
            return False
        if a is b or a.opname in _ENDS:
            break
    return True


@functools.cache
def _follow(code: CodeType, offset: int, loop_ends: bool) -> _Flow:
    bytecode = dis.Bytecode(code)
    instructions = list(bytecode)
    numbers = {each.offset: number for number, each in enumerate(instructions)}
    handlers = getattr(bytecode, "exception_entries", ())  # Python 3.10 has jumps instead
    start = sum(each.offset <= offset for each in instructions)
    if loop_ends and instructions[start - 1].opname == "FOR_ITER":
        start = numbers[instructions[start - 1].argval]
    live: set[str] = set()
    ever_set: set[str] = set()
    certain: dict[int, frozenset[str]] = {}  # set on every path to an instruction
    pending: list[tuple[int, frozenset[str]]] = [(start, frozenset())]
    while pending:
        number, assigned = pending.pop()
        if number == len(instructions) or (number in certain and certain[number] <= assigned):
            continue
        assigned = certain[number] = certain.get(number, assigned) & assigned
        at = instructions[number]
        pending += [(numbers[h.target], assigned) for h in handlers if h.start <= at.offset < h.end]
        for sets, name in _accesses(code, at):
            if sets:
                assigned |= {name}
                ever_set.add(name)
            elif name not in assigned:
                live.add(name)
        if at.opname not in (*_ENDS, *_ALWAYS_JUMP):
            pending.append((number + 1, assigned))
        if at.opcode in _JUMPS:
            pending.append((numbers[at.argval], assigned))
    reached = frozenset(instructions[number].offset for number in certain)
    return _Flow(frozenset(live), frozenset(ever_set), reached)


def codes_within(code: CodeType) -> list[CodeType]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [code, *(each for part in inner for each in codes_within(part))]
