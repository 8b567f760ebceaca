"""Objects that raise when they are inspected, in each place where State may meet them."""

import weakref
from types import SimpleNamespace

import pytest
from support.restarted_loop import Rank, Record, recovered
from torch import nn


def refuse(*_):
    raise RuntimeError("it is not ready")


class Settings(dict):
    __getattr__ = dict.__getitem__


def with_methods(module, *names):
    return lambda: type("Odd", (), {"__module__": module, **dict.fromkeys(names, refuse)})()


class Lazy:
    __class__ = property(refuse)


class Unready:
    __getattr__ = refuse

    def __init__(self):
        self.count = 0


class Incomparable:
    __eq__ = __hash__ = __bool__ = __len__ = __repr__ = refuse


KINDS = {
    "dead proxy": lambda: weakref.proxy(Record()),
    "dict with attributes": lambda: Settings(rate=1),
    "__class__": Lazy,
    "__getattr__": Unready,
    "__eq__": Incomparable,
    "a library's __getattr__": with_methods("a_library", "__getattr__"),
    "a library's __getattribute__": with_methods("a_library", "__getattribute__"),
    "a library's __eq__": with_methods("a_library", "__eq__", "__bool__", "__len__", "__dir__"),
}


def from_set_up(rank, make):
    def rows(source):
        while [source]:
            yield 1

    odd, total, layer, record = make(), 0, nn.Identity(), Record()
    vars(layer)["odd"], record.odd = make(), make()
    held = [SimpleNamespace(odd=make()), [make() for _ in range(130)], layer, record, rows(make())]
    next(held[-1])
    for step in rank.steps():
        total += step * (odd is not None) * len(held)
        held[1].append(step)
    return total, len(held[1])


def from_the_loop(rank, make):
    odd, total, holder, record = None, 0, SimpleNamespace(odd=[]), Record()
    for step in rank.steps():
        total += step * len([odd]) * len(holder.odd)
        odd, holder.odd, record.odd = make(), [make()], make()
    return total


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("script", [from_set_up, from_the_loop])
def test_an_object_that_raises_when_it_is_inspected_does_no_harm(script, kind):
    assert recovered(lambda rank: script(rank, KINDS[kind])) == script(Rank(), KINDS[kind])
