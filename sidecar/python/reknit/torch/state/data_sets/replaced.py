"""A loader, data set or sampler that the loop has put in the place of one from set-up.

No checkpoint has it. A restarted rank has set-up's there, from which it must make no other.
"""

from collections.abc import Container
from typing import Any, NoReturn

from torch.utils.data import DataLoader

from ...._launch import reports
from ..variables.fingerprints import SCALARS
from ..variables.handles import LostHandle

CURE = "make it before the loop, or at the start of every epoch, from the epoch's number and seeds"


def loss_of(name: str, kind: str) -> str:
    return (
        f"the loop has replaced `{name}` with another {kind}, which a restarted rank lacks: {CURE}"
    )


def outline_of(data: object, known: Container[int]) -> tuple[str, dict[str, Any]]:
    """Its class, and those of its attributes that cost a checkpoint nothing."""
    attributes = getattr(data, "__dict__", {}).items()
    light = {k: v for k, v in attributes if id(v) in known or _is_number(v)}
    return type(data).__name__, light


def _is_number(value: object) -> bool:
    return isinstance(value, SCALARS) and not isinstance(value, str | bytes)


class Replaced(LostHandle):
    """It has the attributes of the outline. Any other use fails the job."""

    def __init__(self, kind: str, attributes: dict[str, Any]) -> None:
        self._kind, self._attributes = kind, attributes

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_attributes", ()):
            return self._attributes[name]
        return super().__getattr__(name)

    def in_place_of(self, present: object, name: str) -> object:
        """A loader of the same data in the same batches will do, as for an evaluation."""
        data, size = self._attributes.get("dataset"), self._attributes.get("batch_size")
        if (
            isinstance(present, DataLoader)
            and present.dataset is data
            and present.batch_size == size
        ):
            return present
        self._loss = loss_of(name, self._kind)
        return self

    def fail(self) -> NoReturn:
        reports.fail_job(self._loss)
