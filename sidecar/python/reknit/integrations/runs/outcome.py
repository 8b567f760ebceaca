"""The state in which a call of `train` or `fit` has left its objects."""

from collections import ChainMap
from typing import Any

import torch

from ..._core.arguments import Array
from ..._core.lending import FROZEN, PREVIOUS
from ...torch.backend.context import Context
from ...torch.backend.regions import region_of
from ...torch.state import codec
from ...torch.state.checkpoint import Checkpointer
from ..logs import CsvLog

# The state at the loop's end and at the call's return, and the replicated tensors at its return.
Stored = tuple[codec.Encoded, codec.Encoded, dict[str, Array]]


def describe(checkpointer: Checkpointer, result: object = None) -> codec.Encoded:
    """All but the contents of the replicated tensors."""
    checkpointer.look_at_variables()
    states = checkpointer._take(random=False) | checkpointer._take(random=True)
    states = {
        name: state
        for name, state in states.items()
        if not isinstance(checkpointer.objects.get(name), CsvLog)  # whose file will grow
    }
    trained = [parameter.requires_grad for parameter in checkpointer.parameters()]
    keys = {id(tensor): name for name, (tensor, _) in checkpointer.replicas.lent().items()}
    groups = checkpointer.groups.take(checkpointer.parameters())
    whole = (states, checkpointer.variables.take(), trained, groups, result)
    pickled, arrays = checkpointer._codec.encode(whole, keys)
    return pickled, [array.copy() for array in arrays]


class Outcome:
    """Most scripts train once, so it copies little before it is known to be needed.

    That is the weights, which a script often changes before it trains again, if they are no larger
    than the sidecar's memory.
    """

    def __init__(
        self,
        context: Context,
        checkpointer: Checkpointer,
        at_loops_end: codec.Encoded,
        result: object,
    ) -> None:
        self._lending = context.world._lending
        self._states = at_loops_end, describe(checkpointer, result)
        lent = checkpointer.replicas.lent()
        weights = {name: tensor for name, (tensor, flags) in lent.items() if flags == PREVIOUS}
        if sum(each.nbytes for each in weights.values()) * context.world.local_size > (
            self._lending.memory
        ):
            weights = {}
        self._copies = {name: codec.bytes_of(tensor).copy() for name, tensor in weights.items()}
        self._others = {
            name: tensor.detach()
            for name, (tensor, flags) in lent.items()
            if flags != FROZEN and name not in weights
        }
        self._digests = self._digests_now()

    def stored(self) -> Stored | None:
        """None if the script has changed a tensor that was not copied."""
        if self._digests != self._digests_now():
            return None
        others = {name: codec.bytes_of(tensor) for name, tensor in self._others.items()}
        return *self._states, self._copies | others

    def _digests_now(self) -> dict[str, int]:
        return self._lending.digests([region_of(*item) for item in self._others.items()])


class _Unchanged(dict[str, Any]):
    """Frozen tensors are as a restarted rank's set-up has made them."""

    def __getitem__(self, name: str) -> Array:
        return codec.bytes_of(super().__getitem__(name))


def restore(checkpointer: Checkpointer, stored: Stored, *, at_return: bool) -> Any:
    """Returns the call's result."""
    encoded, tensors = stored[1] if at_return else stored[0], stored[2]
    own = _Unchanged({name: tensor for tensor, name in checkpointer.replicas.names.items()})
    decoded = checkpointer._codec.decode(encoded, ChainMap(tensors, own))
    states, variables, trained, groups, result = decoded
    checkpointer.groups.put(checkpointer.parameters(), groups, before_epoch=False)
    with torch.no_grad():
        for name, adapter in checkpointer._adapters.items():
            if name in states:
                adapter.put(checkpointer.objects.get(name), states[name])
    checkpointer.variables.put(variables, before_epoch=False, is_newcomer=False)
    for parameter, is_trained in zip(checkpointer.parameters(), trained, strict=True):
        parameter.requires_grad_(is_trained)
    return result
