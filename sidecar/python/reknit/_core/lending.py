"""Live state: memory that every rank has alike, and lends to a rank that has restarted."""

import ctypes
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .library import RegionStruct, c_string
from .session import Session

PREVIOUS, FROZEN, ON_DEVICE, ON_REQUEST, _UNCOMPARED = 1, 2, 4, 8, 16  # a region's flags
LENT_RESULT, LAST_BOUNDARY, RESIDENT_RESULT = 1, 2, 8  # a call's
REPEATABLE, UNCHANGED, UNREPEATABLE, COMPLETE = range(4)  # reknit_changes


class Region(NamedTuple):
    name: str
    address: int
    size: int
    flags: int
    owner: object  # keeps the memory alive
    stream: int = 0
    ranks: Sequence[int] | None = None  # that replicate it, if not all do


def _struct(region: Region, flags: int) -> RegionStruct:
    name = c_string(region.name, "a name")
    struct = RegionStruct(name, region.address, region.size, region.flags | flags, region.stream)
    if region.ranks is not None:
        struct.ranks = (ctypes.c_int * len(region.ranks))(*region.ranks)
        struct.rank_count = len(region.ranks)
    return struct


def _table(regions: Sequence[Region], flags: int = 0) -> "ctypes.Array[RegionStruct]":
    return (RegionStruct * len(regions))(*(_struct(each, flags) for each in regions))


class Sum:
    """Some regions, and the memory that holds the sum of their 64-bit words."""

    def __init__(self, terms: Sequence[Region], total: Region) -> None:
        self.regions = [*terms, total]
        self.arguments = _table(terms), len(terms), _table([total])


class Lending:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._library = session.library
        self.regions: list[Region] = []
        self.doubt = ""  # why the regions may be wrong, until the ranks have compared them
        self._sums: list[Sum] = []  # which the library may read
        self.memory: int = self._library.reknit_memory(session.handle)  # that the sidecar can fill

    @property
    def borrowing(self) -> bool:
        return bool(self._library.reknit_borrowing(self._session.handle))

    @property
    def has_previous(self) -> bool:
        """Whether the PREVIOUS regions are kept as they were at the boundary, or were filled so."""
        return bool(self._library.reknit_has_previous(self._session.handle))

    def can_be_resident(self, address: int = 0, size: int = 0) -> bool:
        """Whether an allreduce may now leave its result there, on the device."""
        return bool(self._library.reknit_can_be_resident(address, size, self._session.handle))

    def lend(self, regions: Iterable[Region], *, compared: bool = False) -> None:
        """Unless the library is to have them `compared` between ranks, the caller does that."""
        # If a signal's handler raises, the library may be left with either table.
        earlier, wanted = self.regions, list(regions)
        self.regions = earlier + wanted
        table = _table(wanted, 0 if compared else _UNCOMPARED)
        self._session.run(self._library.reknit_lend, table, len(wanted), self._session.handle)
        self.regions = wanted

    def set_changes(self, changes: int) -> None:
        """What has become of the regions since the boundary, for a notice that saves them."""
        self._library.reknit_set_changes(changes, self._session.handle)
        self._sums = []

    def add_sum(self, added: Sum) -> None:
        self._sums.append(added)
        self._session.run(self._library.reknit_add_sum, *added.arguments, self._session.handle)

    def borrow(self, regions: Sequence[Region]) -> None:
        self._session.run(
            self._library.reknit_borrow, _table(regions), len(regions), self._session.handle
        )

    def digests(self, regions: Sequence[Region]) -> dict[str, int]:
        values = (ctypes.c_uint64 * len(regions))()
        self._session.run(
            self._library.reknit_digest, _table(regions), len(regions), values, self._session.handle
        )
        return {region.name: value for region, value in zip(regions, values, strict=True)}

    def roll_back_if_in_doubt(self) -> None:
        """For when no comparison is to come."""
        reason, self.doubt = self.doubt, ""
        if reason:
            self.roll_back(reason)

    def roll_back(self, reason: str) -> None:
        """It raises Restart or, if the job cannot roll back, JobFailedError."""
        self._session.run(
            self._library.reknit_roll_back, c_string(reason, "a reason"), self._session.handle
        )
