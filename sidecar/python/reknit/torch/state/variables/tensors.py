"""Tensors that a loop may write to."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..adapters import adapter_for
from .fingerprints import (
    cost_of,
    digests_of,
    fingerprint,
    lies_in_file,
    version_of,
)
from .watched import Watched


class Tensors(Watched):
    """Those of one model or collection. Each is hashed until it has changed, since any code may
    write through `.data` or NumPy.
    """

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors
        self.written: dict[str, Tensor] = {}
        self.has_new_contents = False
        self._versions = {name: version_of(tensor) for name, tensor in tensors.items()}
        hashed = {name: tensor for name, tensor in tensors.items() if not lies_in_file(tensor)}
        self._digests = dict(zip(hashed, digests_of([*hashed.values()]), strict=True))
        self._costs = {name: cost_of(tensor) for name, tensor in hashed.items()}

    @property
    def cost(self) -> int:
        return sum(self._costs[name] for name in self._to_hash())

    def sample(self) -> object:
        tensors = [*self.tensors.values()]
        return [*map(version_of, tensors)], fingerprint(tensors, samples=True)

    def _to_hash(self) -> list[str]:
        return [n for n in self._digests if not (self.has_new_contents and n in self.written)]

    def look(self) -> None:
        if self.has_new_contents and len(self.written) == len(self.tensors):
            return
        for name, version in self._versions.items():
            if version_of(self.tensors[name]) != version:
                self.written[name] = self.tensors[name]
        names = self._to_hash()
        for name, digest in zip(names, digests_of([self.tensors[n] for n in names]), strict=True):
            if digest != self._digests[name]:
                self.written[name], self.has_new_contents = self.tensors[name], True
        self.changed = bool(self.written)

    def take(self) -> Any:
        return self.has_new_contents, [(name, Contents(t)) for name, t in self.written.items()]

    def is_lent(self, saved: Any) -> bool:
        return any(value is self.tensors.get(name) for name, value in saved[1])

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        self.changed, self.has_new_contents = True, saved[0]
        for name, value in saved[1]:
            if (tensor := self.tensors.get(name)) is None:
                continue
            self.written[name] = tensor
            if value is not tensor:  # which it is if it will be borrowed
                adapter = adapter_for(tensor)
                assert adapter
                with torch.no_grad():
                    adapter.put(tensor, value)


class Contents:
    """Has a tensor saved, where it would otherwise be referred to by name."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
