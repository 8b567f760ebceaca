"""Which of State's tensors all ranks have alike, so that one rank can lend them to another.

DDP keeps the parameters that an optimizer trains equal, and so the optimizer's tensors for them.
Other parameters, such as frozen ones or a weight average, are found to be equal by their digests.
"""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ...._core.lending import FROZEN, PREVIOUS
from ... import _ddp
from ...backend.context import Context
from ...backend.regions import is_lendable, region_of
from ..gradients import parameters_of
from ..unchanged.snapshots import Forms, Snapshot, are_dicts
from ..variables.fingerprints import samples_of, version_of

# Up to this many bytes, untrained parameters are cheap to copy at each boundary.
SMALL = 1 << 20

_OWN = -1  # in place of a region's flags

Lent = Mapping[str, tuple[Tensor, int]]


class Replicas:
    def __init__(self, context: Context, objects: Mapping[str, object]) -> None:
        self._context = context
        self.models = {name: v for name, v in objects.items() if isinstance(v, nn.Module)}
        self.optimizers = {name: v for name, v in objects.items() if isinstance(v, Optimizer)}
        self.synced = {
            parameter
            for model in _ddp.instances()
            if model.spans_world
            for parameter in model.averaged
        }
        # For each untrained parameter: its region's flags, and its digest if it is frozen.
        self.untrained: dict[str, tuple[int, int | None]] = {}
        self.has_borrowed = False  # since the last comparison
        self.was_compared = False  # since the last boundary
        self.names: dict[Tensor, str] = {}
        self._weight_ids: set[int] = set()  # of those that DDP keeps equal
        self.in_variables: dict[str, Tensor] = {}  # they count as untrained parameters
        self._versions: dict[str, object] = {}  # of the frozen ones, at the last look
        self._samples: dict[str, bytes] = {}  # likewise
        self._lent: Lent = {}
        self._lent_snapshot: object = None
        self._lent_forms = Forms([])
        self.find_parameters()

    def find_parameters(self) -> None:
        names: dict[Tensor, str] = {}
        for prefix, model in self.models.items():
            for name, parameter in model.named_parameters(prefix):
                if is_lendable(parameter):
                    names.setdefault(parameter, name)
        for name, tensor in self.in_variables.items():
            names.setdefault(tensor, name)
        if [*names.values()] != [*self.names.values()] or names != self.names:
            self.names = names
            self._weight_ids = {id(each) for each in names if each in self.synced}

    def trained_by(self, optimizer: Optimizer) -> list[Tensor]:
        """Also those that it has state for, as a GAN freezes and unfreezes them in each step."""
        weights = (p for p in parameters_of(optimizer) if id(p) in self._weight_ids)
        return [p for p in weights if p.requires_grad or optimizer.state.get(p)]

    def weights_of(self, name: str) -> list[Tensor]:
        """Those that the optimizer trains, or may if the script unfreezes them."""
        return [p for p in parameters_of(self.optimizers[name]) if id(p) in self._weight_ids]

    def state_of(self, name: str) -> Iterator[tuple[str, Tensor]]:
        """The optimizer's own tensors that are lent."""
        optimizer = self.optimizers[name]
        for parameter in self.trained_by(optimizer):
            owner = self.names[parameter]
            for key, value in optimizer.state.get(parameter, {}).items():
                if is_lendable(value):
                    yield f"{name}: {key} of {owner}", value

    def lent(self) -> Lent:
        """Each tensor and its region's flags, by a name that is the same on every rank.

        It is the same object only while those, and the tensors' forms, are as they were.
        """
        now = self._snapshot()
        if now and now == self._lent_snapshot and self._lent_forms.are_unchanged():
            return self._lent
        self._lent = self._find_lent()
        # Other values may change in ways that would not show, as when a tensor loses its gaps.
        if now and not all(is_lendable(v) for v in now[0].values if not isinstance(v, dict)):
            now = None
        self._lent_snapshot = now
        self._lent_forms = Forms(tensor for tensor, _ in self._lent.values() if now)
        return self._lent

    def _snapshot(self) -> tuple[Snapshot, object, object] | None:
        """Of all that `_find_lent` goes by."""
        states = [optimizer.state for optimizer in self.optimizers.values()]
        entries = [entry for state in states for entry in state.values()]
        if not are_dicts(dicts := [*states, *entries]):
            return None
        groups = [[*parameters_of(optimizer)] for optimizer in self.optimizers.values()]
        trained = [[parameter.requires_grad for parameter in each] for each in groups]
        return Snapshot(dicts, chain([self.names], *groups)), trained, dict(self.untrained)

    def _find_lent(self) -> Lent:
        trained = self._in_optimizers()
        lent = {}
        for parameter, name in self.names.items():
            flags = PREVIOUS if parameter in self.synced else _OWN
            if parameter not in trained and name in self.untrained:
                flags = self.untrained[name][0]
            if flags != _OWN:
                lent[name] = (parameter, flags)
        for optimizer in self.optimizers:
            lent |= {name: (tensor, 0) for name, tensor in self.state_of(optimizer)}
        return lent

    def compare(self, *, first: bool, found_late: str) -> str | None:
        """A collective. Returns the name of a trained tensor that differs between ranks, if any.

        It also sorts the untrained parameters: frozen, changing but equal, or each rank's own.
        `found_late` names data whose change the last boundary may lack.
        """
        trained = self._in_optimizers()
        untrained = {name: p for p, name in self.names.items() if p not in trained}
        tensors = {name: tensor for name, (tensor, _) in self.lent().items()}
        if first and sum(parameter.nbytes for parameter in untrained.values()) > SMALL:
            tensors |= untrained
        elif first:
            tensors = {name: t for name, t in tensors.items() if name not in untrained}
        else:
            tensors |= {n: t for n, t in self.in_variables.items() if n not in self.untrained}
        world = self._context.world
        own = world._lending.digests([region_of(*item) for item in tensors.items()])
        gathered = world.allgather_object((own, [*untrained], found_late))
        ranks = [each[:2] for each in gathered if each]
        if self.has_borrowed and (late := max(each[2] for each in gathered if each)):
            world._lending.roll_back(
                f"`{late}` has changed, which a restarted rank may have missed"
            )
        differing = None
        may_differ = {name for _, names in ranks for name in names}
        if first:
            self.untrained = dict.fromkeys(sorted(may_differ), (_OWN, 0))
        for name in sorted({name for digests, _ in ranks for name in digests}):
            digest, *others = {digests.get(name) for digests, _ in ranks}
            # One that was equal until a recovery was damaged by it, and is no rank's own.
            if name not in may_differ or (
                others and self._flags_of(name) == PREVIOUS and self._follows_recovery()
            ):
                differing = differing or (name if others else None)
            elif others:
                self.untrained[name] = (_OWN, 0)
            elif first or self.untrained.get(name) == (FROZEN, digest):
                self.untrained[name] = (FROZEN, digest)
            else:
                self.untrained[name] = (PREVIOUS, 0)
        self.has_borrowed, self.was_compared = False, True
        return differing

    def _follows_recovery(self) -> bool:
        """A collective, made only if need be, as its input is not the same in a replay."""
        return any(self._context.world.allgather_object(self.has_borrowed))

    def note_unfrozen(self) -> None:
        """A parameter that an optimizer has begun to train is never again taken for frozen."""
        lent = self.lent()
        for name, (flags, _) in self.untrained.items():
            if flags == FROZEN and (name not in lent or lent[name][1] != FROZEN):
                self.untrained[name] = (PREVIOUS if name in lent else _OWN, 0)

    def changed_though_frozen(self) -> str | None:
        """The name of a parameter that has changed since `compare` took it for frozen."""
        return self._first_changed(self._frozen())

    def frozen_shows_change(self) -> bool:
        """Since the last look, as when a weight average begins late.

        Of those with a new version it hashes only the smallest, as a write may change nothing.
        """
        frozen, before = self._frozen(), self._versions
        self._versions = {name: version_of(each) for name, each in frozen.items()}
        written = [name for name, now in self._versions.items() if before.get(name, now) != now]
        smallest = min(reversed(written), key=lambda name: frozen[name].nbytes, default=None)
        sampled = self._samples
        self._samples = dict(zip(frozen, samples_of([*frozen.values()]), strict=True))
        suspects = {name for name, now in self._samples.items() if sampled.get(name, now) != now}
        suspects |= {smallest} if smallest else set()
        return bool(suspects and self._first_changed({name: frozen[name] for name in suspects}))

    def _frozen(self) -> dict[str, Tensor]:
        return {name: p for p, name in self.names.items() if self._flags_of(name) == FROZEN}

    def _first_changed(self, frozen: Mapping[str, Tensor]) -> str | None:
        digests = self._context.world._lending.digests([region_of(*i) for i in frozen.items()])
        return next((name for name in frozen if digests[name] != self.untrained[name][1]), None)

    def _flags_of(self, name: str) -> int:
        return self.untrained.get(name, (_OWN, 0))[0]

    def _in_optimizers(self) -> set[Any]:
        return {
            parameter
            for optimizer in self.optimizers.values()
            for parameter in parameters_of(optimizer)
            if parameter.requires_grad
            or (id(parameter) in self._weight_ids and optimizer.state.get(parameter))
        }
