"""Which ways out of a loop leave it as its end would. The others' ranks vote, or make no call."""

import sys

import pytest
import reknit
from reknit.torch.state.variables.bytecode import head_after_call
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
    "for x in enumerate(steps(), 1):\n len(x)\n if x[1]: break\nlen([x])": True,
    "for x in [] if not main else steps():\n break": True,
    "it = zip(steps())\nfor x in it:\n for _ in x: break\n if x[0]: break\nassert found": True,
    "loop = steps()\nfor x in loop:\n break\nelse:\n len([])\ndel loop": None,
    "loop = steps()\nfor _ in [0, 1]:\n for x in loop:\n  break\nassert x == 1\ndel loop": None,
}


def run(way, **names):
    found = []

    def iterate(statement):
        try:
            yield from range(3)
        finally:
            found.append(statement.is_plain_break())

    names = {"steps": lambda: (each := ForStatement()).around(iterate(each)), **names}
    body = way.replace("\n", "\n ")
    exec(f"from contextlib import suppress\ndef main():\n {body}\nmain()", names | {"found": found})
    return found


@pytest.mark.parametrize("way", WAYS, ids=range(len(WAYS)))
def test_only_a_break_with_no_else_is_plain(way):
    assert run(way) == [WAYS[way]]


def test_a_loop_is_not_read_again_after_its_break():
    with pytest.raises(reknit.UsageError, match="read again after a `break`"):
        run("loop = steps()\nfor x in loop:\n break\nfor x in loop:\n pass")


@pytest.mark.parametrize(
    ("iterable", "is_known"),
    [("enumerate(tqdm(steps(), total=2 * 3), 1)", True), ("enumerate(list(steps()))", False)],
)
def test_before_python_3_12_only_wrappers_that_let_go_are_known(iterable, is_known):
    heads = []

    def steps():
        frame = sys._getframe(1)
        heads.append(head_after_call(frame.f_code, frame.f_lasti, ("enumerate", "tqdm")))
        return []

    run(f"for x in {iterable}:\n break", steps=steps, tqdm=lambda items, total: items)
    assert [head is not None for head in heads] == [is_known]
