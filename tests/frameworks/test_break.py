"""Which ways out of a loop leave it as its end would. The others' ranks vote, or make no call."""

import pytest
from reknit.torch.state.variables.statement import ForStatement

WAYS = {
    "for x in steps():\n if x: break\nlen([x])": True,
    "for x in steps():\n if x: break": True,
    "for x in steps():\n with suppress():\n  if x: break\nlen([x])": True,
    "for _ in [0]:\n for x in steps():\n  if x: break\nlen([x])": True,
    "for x in steps():\n if x: break\n" + " len([x])\n" * 100: True,
    "for x in steps():\n if x: break\nelse:\n len([])\nlen([x])": False,
    "for x in steps():\n if x: return x\nlen([x])": False,
    "with suppress(Exception):\n for x in steps():\n  1 / (1 - x)": None,
    "for x in iter(steps()):\n break": None,
    "for x in [] if not main else steps():\n break": None,
    "loop = steps()\nfor x in loop:\n break\ndel loop": None,
}


@pytest.mark.parametrize("way", WAYS, ids=range(len(WAYS)))
def test_only_a_break_with_no_else_is_plain(way):
    found = []

    def iterate(statement):
        try:
            yield from range(3)
        finally:
            found.append(statement.is_plain_break())

    names = {"steps": lambda: iterate(ForStatement())}
    body = way.replace("\n", "\n ")
    exec(f"from contextlib import suppress\ndef main():\n {body}\nmain()", names)
    assert found == [WAYS[way]]
