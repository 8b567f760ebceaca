"""A lambda or nested function that the loop has made, for which Python has no pickle."""

import dataclasses
import gc
import marshal
import sys
from collections.abc import Callable, Mapping
from types import CellType, FrameType, FunctionType
from typing import Any

from . import frames
from .assignments import held_by
from .bytecode import globals_of, is_function
from .fingerprints import SCALARS
from .handles import LostHandle
from .watched import ABSENT

_DECORATORS = ("torch.utils._contextlib", "torch.amp.autocast_mode")

_ATTRIBUTES = (
    "__name__",
    "__qualname__",
    "__module__",
    "__defaults__",
    "__kwdefaults__",
    "__dict__",
)

Settle = Callable[[Any, Any], Any]  # makes the value to store from a saved one and the present one


def has_name(function: FunctionType) -> bool:
    """By which Python's own pickle finds it. A wrapper bears that of the function inside it."""
    found: Any = sys.modules.get(function.__module__)
    for part in function.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is function


def can_be_made(function: FunctionType, script: frames.Script) -> bool:
    """The script's, and the wrappers of `torch.no_grad`, `torch.autocast` and the like."""
    module = function.__globals__.get("__name__")
    return script.has_module(module) or module in _DECORATORS


def _outline(function: FunctionType) -> tuple[Any, ...]:
    """Tells it from the script's other functions. Its line would move when the script is edited."""
    code = function.__code__
    if code.co_name != "<lambda>":
        return function.__qualname__, code.co_freevars
    constants = [each for each in code.co_consts if isinstance(each, SCALARS)]
    return function.__qualname__, code.co_code, code.co_names, code.co_freevars, constants


def frame_around(function: FunctionType, running: Mapping[str, FrameType]) -> str | None:
    """The place of the running frame that has made it, and so shares its variables with it."""
    inner_first = reversed([*running.items()])
    return next((at for at, k in inner_first if function.__code__ in k.f_code.co_consts), None)


@dataclasses.dataclass(eq=False)
class Variable:
    """Of a closure. Functions from one call of their factory share it."""

    value: Any
    cell: CellType | None = None  # on the restarted rank


@dataclasses.dataclass(eq=False)
class MadeFunction:
    """Stands for one in a pickle."""

    outline: tuple[Any, ...]
    module: str
    code: tuple[tuple[int, int], bytes]  # and the release of Python that can read it
    attributes: list[Any]  # those of `_ATTRIBUTES`
    frame: str | None  # the place of one whose variables it shares
    variables: dict[str, Variable]
    globals: dict[str, Any]
    result: Any = None

    @classmethod
    def of(cls, function: FunctionType, script: frames.Script, met: dict[int, Variable]) -> Any:
        """Of what it shares with a running frame, it has what the loop has set, as the frame
        itself may never read that again.
        """
        code, values, running = function.__code__, function.__globals__, script.frames()
        frame, variables = frame_around(function, running), {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if not frame or script.is_assigned(frame, name, held_by(cell)):
                variables[name] = met.setdefault(id(cell), Variable(held_by(cell)))
        read = {
            name: values[name]
            for place, each in running.items()
            if each.f_globals is values and not is_function(each.f_code)
            for name in sorted(globals_of(code))
            if name in values and script.is_assigned(place, name, values[name])
        }
        attributes = [getattr(function, each) for each in _ATTRIBUTES]
        stored, module = (sys.version_info[:2], marshal.dumps(code)), values["__name__"]
        return cls(_outline(function), module, stored, attributes, frame, variables, read)

    def __call__(self, *_: object) -> None:
        """A defaultdict wants its factory callable."""

    def settled(self, present: Any, settle: Settle, script: frames.Script, *, is_new: bool) -> Any:
        """`present` is changed in place if it `is_new`, as a hook or a loader may hold it too."""
        if self.result is not None:
            return self.result
        is_alike = isinstance(present, FunctionType) and _outline(present) == self.outline
        if is_alike:
            code, values = present.__code__, present.__globals__
        elif self.code[0] == sys.version_info[:2] and self.module in sys.modules:
            code, values = marshal.loads(self.code[1]), vars(sys.modules[self.module])
        else:
            return self._lost()
        own = (
            dict(zip(code.co_freevars, present.__closure__ or (), strict=True)) if is_alike else {}
        )
        frame = script.frames().get(self.frame or "")
        closure, unfilled = [], {}
        for name in code.co_freevars:
            variable = self.variables.get(name)
            if variable and variable.cell is not None:
                cell: CellType | None = variable.cell
            elif name in own and (is_new or self.frame):
                cell = own[name]
            else:
                cell = _cell_of(frame, name) if self.frame else CellType()
            if cell is None:
                return self._lost()
            if variable and variable.cell is None:
                variable.cell, unfilled[name] = cell, variable
            closure.append(cell)
        self.result = made = FunctionType(code, values, None, None, tuple(closure))
        before = [getattr(present, each) for each in _ATTRIBUTES] if is_alike else None
        for name, value in zip(_ATTRIBUTES, settle(self.attributes, before), strict=True):
            setattr(made, name, value)
        values.update(settle(self.globals, values))
        for name, variable in unfilled.items():  # last, as one may lead back to the function
            held = held_by(own.get(name, variable.cell or CellType()))
            if variable.value is not ABSENT and variable.cell is not None:
                value = settle(variable.value, None if held is ABSENT else held)
                is_left_out = value is None and variable.value is not None and not self.frame
                variable.cell.cell_contents = self._lost() if is_left_out else value
        return made

    def _lost(self) -> LostHandle:
        return LostHandle(
            f"the loop has made the function `{self.outline[0]}`, and a restarted rank cannot "
            "make it again: define it before the loop"
        )


def _cell_of(frame: FrameType | None, name: str) -> CellType | None:
    """Python shows only what it holds, so it is found as the one cell that holds a marker."""
    if not frame or name not in (*frame.f_code.co_cellvars, *frame.f_code.co_freevars):
        return None
    before, marker = frames.read(frame, [name]), object()
    frames.write(frame, {name: marker})
    cell: CellType = next(each for each in gc.get_referrers(marker) if type(each) is CellType)
    if before:
        cell.cell_contents = before[name]
    else:
        del cell.cell_contents
    return cell
