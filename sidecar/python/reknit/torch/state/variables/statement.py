"""The script's `for` statement over State's loop, and how the script leaves it early."""

import sys
import weakref
from collections.abc import Generator, Iterator
from types import CodeType
from typing import Any

from ...._core.errors import UsageError
from . import bytecode, frames

_MONITORING: Any = getattr(sys, "monitoring", None)  # from Python 3.12 on
_TOOL = 4  # one of the two numbers that Python has not assigned


class _Break(GeneratorExit):
    pass


class ForStatement:
    """Make it in the method that the script calls for the loop, and return `around` that.

    All ranks must learn of a `break` at the same point. Python closes the loop there unless
    something else holds it, as a progress bar in a variable does, which one rank alone may have.
    So unless the statement is directly over the call, the interpreter is asked to report it.
    """

    def __init__(self) -> None:
        frame = sys._getframe(2)
        self._code = frame.f_code
        wrappers = () if _MONITORING else ("enumerate", "islice", "tqdm", "zip")  # that let go
        self.head = bytecode.head_after_call(frame.f_code, frame.f_lasti, wrappers)
        self._is_direct = self.head is not None
        self._was_reported = False

    def around(self, loop: Iterator[int]) -> Iterator[int]:
        def iterate() -> Generator[int, None, None]:
            is_monitored = not self._is_direct and self._monitor(reference)
            try:
                yield from loop
                return
            except _Break:
                pass
            finally:
                if is_monitored:
                    _MONITORING.set_local_events(_TOOL, self._code, 0)
                    _MONITORING.free_tool_id(_TOOL)
            yield -1  # to `throw`
            raise UsageError(
                "State's loop is read again after a `break`, and a restarted rank would not know "
                "which `for` it was in: read it in one"
            )

        reference = weakref.ref(iterations := iterate())
        return iterations

    def is_plain_break(self) -> bool | None:
        """As the loop is closed early. None unless that is by a statement, which all ranks see."""
        if not self._is_direct:
            return self._was_reported or None
        assert self.head is not None
        frame = frames.stack_to_caller()[1]
        if frame.f_code is not self._code or not bytecode.is_leaving(self._code, frame.f_lasti):
            return None
        return bytecode.goes_on_as_at_end(self._code, self.head, frame.f_lasti)

    def _monitor(self, loop: "weakref.ref[Generator[int, None, None]]") -> bool:
        """As the first iteration is asked for. Other instructions are reported only once."""
        frame = frames.reader()
        code, head, identity = frame.f_code, frame.f_lasti, id(frame)
        if not (_MONITORING and bytecode.is_only_pass(code, head)) or _MONITORING.get_tool(_TOOL):
            return False
        self._code, self.head = code, head

        def before_instruction(_: CodeType, offset: int) -> object:
            if not (
                bytecode.is_leaving(code, offset) and bytecode.goes_on_as_at_end(code, head, offset)
            ):
                return _MONITORING.DISABLE
            if id(sys._getframe(1)) == identity and (iterations := loop()):
                self._was_reported = True
                iterations.throw(_Break())
            return None

        _MONITORING.use_tool_id(_TOOL, "reknit")
        _MONITORING.register_callback(_TOOL, _MONITORING.events.INSTRUCTION, before_instruction)
        _MONITORING.set_local_events(_TOOL, code, _MONITORING.events.INSTRUCTION)
        return True
