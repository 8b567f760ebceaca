"""The script's `for` statement over State's loop, and how the script leaves it early."""

import sys

from . import bytecode, frames


class ForStatement:
    """Make it in the method that the script calls for the loop.

    It knows only a loop that is directly over that call. A wrapper, such as a progress bar that one
    rank alone has, may close the loop at different times on different ranks.
    """

    def __init__(self) -> None:
        frame = sys._getframe(2)
        self._code = frame.f_code
        self.head = bytecode.head_after_call(frame.f_code, frame.f_lasti)

    def is_plain_break(self) -> bool | None:
        """As the loop is closed early. None unless that is by a statement, which all ranks see."""
        if self.head is None:
            return None
        frame = frames.stack_to_caller()[1]
        if frame.f_code is not self._code or not bytecode.is_leaving(self._code, frame.f_lasti):
            return None
        return bytecode.goes_on_as_at_end(self._code, self.head, frame.f_lasti)
