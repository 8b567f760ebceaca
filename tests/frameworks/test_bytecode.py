"""Which ways out of a loop leave it as its end would."""

import sys

import pytest
from reknit.torch.state.variables.bytecode import is_plain_break

PLAIN = {
    "break": "for x in loop():\n if x: break\nlen([x])",
    "at the end": "for x in loop():\n if x: break",
    "in a with": "for x in loop():\n with suppress():\n  if x: break\nlen([x])",
    "in an outer loop": "for _ in [0]:\n for x in loop():\n  if x: break\nlen([x])",
}
OTHERS = {
    "else": "for x in loop():\n if x: break\nelse:\n len([])\nlen([x])",
    "return": "for x in loop():\n if x: return 1\nlen([x])",
    "exception": "with suppress(Exception):\n for x in loop():\n  1 / (1 - x)",
}


@pytest.mark.parametrize("way", [*PLAIN, *OTHERS])
def test_only_a_break_with_no_else_is_plain(way):
    found = []

    def loop():
        head = sys._getframe(1).f_lasti
        try:
            yield from range(3)
        finally:
            frame = sys._getframe(1)
            found.append(is_plain_break(frame.f_code, head, frame.f_lasti))

    body = (PLAIN | OTHERS)[way].replace("\n", "\n ")
    exec(f"from contextlib import suppress\ndef main():\n {body}\nmain()", {"loop": loop})
    assert found == [way in PLAIN]
