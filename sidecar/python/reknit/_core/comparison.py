"""Compares the arrays that a trainer lends through `World.lend` with the other ranks' copies."""

from .group import Group
from .lending import Lending


class Comparison:
    def __init__(self, world: Group, lending: Lending) -> None:
        self._world, self._lending = world, lending
        self._has_borrowed = lending.borrowing  # since the last comparison

    def run(self, *, only_after_recovery: bool = False) -> None:
        """A collective. A difference rolls the job back, or else fails it."""
        lending = self._lending
        if lending.borrowing:
            lending.borrow(lending.regions)
        digests = lending.digests(lending.regions)
        everyone = range(self._world.size)
        own = {
            (r.name, *sorted({*(r.ranks or everyone)})): digests[r.name] for r in lending.regions
        }
        ranks = [each for each in self._world.allgather_object(own) if each]
        keys = sorted({key for each in ranks for key in each})
        differing = [k[0] for k in keys if len({each[k] for each in ranks if k in each}) > 1]
        # That second collective is made only if need be, as its input is not the same in a replay.
        if differing and (
            not only_after_recovery or any(self._world.allgather_object(self._has_borrowed))
        ):
            lending.roll_back(f"the ranks' copies of the lent array {differing[0]!r} differ")
        self._has_borrowed = False
