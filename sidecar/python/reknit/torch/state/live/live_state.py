"""Lends the replicated tensors and, on a rank that has restarted, borrows them.

Such a rank runs one step again, from the weights that the step began with. The others wait for it
in one call. An optimizer's step that comes before that call is not run here: they have made it
already, so its outcome is borrowed. After a checkpoint that was saved inside a step, all ranks do
this, and borrow from the disk.
"""

import functools
import pickle
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ...._core.lending import PREVIOUS, REPEATABLE, UNCHANGED, UNREPEATABLE
from ...backend import gpu
from ...backend.context import Context
from ...backend.regions import LentBytes, is_lendable, region_of, regions_of_runs
from ..codec import Codec, dumps_alike
from .exchanged_weights import BorrowedWeights
from .replicas import Lent, Replicas
from .weight_samples import WeightSamples

STEPS_TWICE = "an optimizer steps more than once between two chances to checkpoint"
CALLS_IN_STEP = "an optimizer's step has a closure, or makes collectives"
CHANGED_AFTER_LOOP = (
    "a rank was lost in the last step, and the others have changed their weights since"
)
CHANGED_BY_HAND = "a rank was lost in the last step, while the script had changed the weights"


class LiveState:
    def __init__(self, context: Context, replicas: Replicas, codec: Codec) -> None:
        self._context = context
        self._lending = context.world._lending
        self._replicas = replicas
        self._codec = codec
        self._borrowed = BorrowedWeights(context, replicas.models.values())
        self.tensors: dict[str, Tensor] = {}  # that are lent, by name
        self.keys: dict[int, str] = {}  # those names by id; another object after any change
        self.steps: Counter[str] = Counter()  # of each optimizer, since the last boundary
        self.has_foreign_step = False  # since then, of an optimizer that State was not given
        self.obstacles: set[str] = set()  # to live state, that this rank has seen
        self._lent: Lent | None = None
        self._entries: list[tuple[str, int, int]] = []  # each one's name, size and flags
        self._table: tuple[Any, ...] | None = None
        self._end = LentBytes("digests at the loop's end")
        self._end.set(b"")
        self._outcomes: dict[str, LentBytes] = {}
        self._samples = {
            name: WeightSamples(self._lending, name, weights[0].device)
            for name in replicas.optimizers
            if (weights := replicas.weights_of(name))
        }
        self._average_samples: WeightSamples | None = None
        self._in_doubt: set[str] = set()  # optimizers whose weights were borrowed, and no outcome
        self._filled: object = None  # what `_fingerprint` gave after the fill
        self._layouts: dict[str, tuple[Lent | None, Any]] = {}
        self._hidden: list[tuple[Tensor, Tensor | None]] | None = None
        self._calls_before_step = 0
        self._compared: dict[str, int] = {}  # digests from the boundary, until the next update
        self._compared_on_device: Tensor | None = None  # likewise, a checksum of those weights
        self._changes_early: bool | None = None  # weights, before the update; None until seen
        self._depth = 0  # a subclass's step may call its parent's, which has the hooks too
        self._addressed_calls = context.session.addressed_calls
        self._hooks = [
            hook
            for name, optimizer in replicas.optimizers.items()
            for hook in (
                optimizer.register_step_pre_hook(functools.partial(self._before_step, name)),
                optimizer.register_step_post_hook(functools.partial(self._after_step, name)),
            )
        ]

    @property
    def made_addressed_calls(self) -> bool:
        return self._context.session.addressed_calls > self._addressed_calls

    def pass_boundary(self) -> None:
        self.steps.clear()
        self.has_foreign_step = False
        self._borrowed.forget()
        self._context.pass_boundary()
        self._compared, self._replicas.digests = self._replicas.digests, {}
        if self._compared and not self._changes_early:
            self._compared_on_device = self._checksum_on_device()
        self._take_samples(self._samples)
        if self._changes_early is False:
            self._set_changes(UNCHANGED, self._samples)
            self._guard_averages()
        self._depth = 0  # a step that raised never came to its last hook

    def stop(self) -> None:
        """For good: the job goes on with full checkpoints."""
        self._borrowed.forget()
        for hook in self._hooks:
            hook.remove()
        if self._table is not None:
            self._lending.lend([])

    def lend(self) -> None:
        """The first call after a restart fills the tensors, as they were at the boundary."""
        self._lend(self._replicas.lent())

    def _lend(self, lent: Lent) -> None:
        if lent is not self._lent:
            self.tensors = {name: tensor for name, (tensor, _) in lent.items()}
            self.keys = {id(tensor): name for name, tensor in self.tensors.items()}
            self._entries = [(name, t.nbytes, flags) for name, (t, flags) in lent.items()]
            self._lent = lent
        extras = [self._end, *self._outcomes.values()]
        addresses = [*map(Tensor.data_ptr, self.tensors.values())]
        table = (addresses, self._entries, [(id(each), each.address) for each in extras])
        if table != self._table:
            if self._table:  # the samples may be of memory that the script has replaced
                self._lending.set_changes(UNREPEATABLE)
            regions = [region_of(name, *each) for name, each in lent.items()]
            regions += [part for each in extras for part in each.regions()]
            regions += [each.region() for each in self._samples.values()]
            self._lending.lend(regions + regions_of_runs(self._context.earlier_runs))
            self._table = table

    def fill(self, *, again_later: bool) -> None:
        """After a restart. A second fill undoes what the script has changed since the first."""
        if self._filled is not None and self._filled != self._fingerprint():
            self._lending.lend([])
            self._table = None
        self.lend()
        self._filled = self._fingerprint() if again_later else None
        self._take_samples(self._samples)

    def confirm(self) -> None:
        """This rank's weights have been found equal to the others'."""
        self._in_doubt.clear()
        self._lending.doubt = ""

    def _take_samples(self, optimizers: Iterable[str]) -> None:
        """A borrower takes the others'. If its weights differ from those, it may have been lent
        weights that are to be changed back, and only a comparison can tell.
        """
        for name in filter(self._samples.__contains__, optimizers):
            samples, weights = self._samples[name], self._replicas.weights_of(name)
            self._in_doubt.discard(name)
            if not self._lending.borrowing:
                samples.take(weights)
            elif not samples.borrow(weights):
                self._in_doubt.add(name)
        self._lending.doubt = CHANGED_BY_HAND if self._in_doubt else ""

    def _set_changes(self, changes: int, optimizers: Iterable[str]) -> None:
        """That holds only while the script leaves these optimizers' weights alone."""
        self._lending.set_changes(changes)
        for name in filter(self._samples.__contains__, optimizers):
            self._samples[name].guard()

    def _guard_averages(self) -> None:
        """Weights that no optimizer trains may change in a step that has no update."""
        untrained = self._replicas.untrained.items()
        names = [name for name, (flags, _) in untrained if flags == PREVIOUS]
        if averages := [self.tensors[name] for name in names if name in self.tensors]:
            if not self._average_samples:
                self._average_samples = WeightSamples(self._lending, "averages", averages[0].device)
            self._average_samples.take(averages)
            self._average_samples.guard()

    def end(self) -> None:
        """At the loop's end. The others may have gone on to change their weights, as by loading
        the best ones, and a borrower must not take those for the last step's.
        """
        if self._table is None:
            return
        self._borrowed.end()
        self._lending.set_changes(UNREPEATABLE)
        self._average_samples = None
        for each in self._samples.values():
            each.forget()
        self.catch_up_after_step()
        digests = repr(sorted(self._weight_digests().items())).encode()
        if self._lending.borrowing:
            if (theirs := self._borrow_bytes(self._end)) == digests:
                self.confirm()
            elif theirs:
                self._lending.roll_back(CHANGED_AFTER_LOOP)
        else:
            self._lending.roll_back_if_in_doubt()
            self._end.set(digests)
        self.lend()

    def _weights(self) -> dict[str, Tensor]:
        return {name: t for name, (t, flags) in self._replicas.lent().items() if flags == PREVIOUS}

    def _weight_digests(self, *, on_host_only: bool = False) -> dict[str, int]:
        weights = self._weights().items()
        return self._lending.digests(
            [region_of(name, t) for name, t in weights if t.is_cpu or not on_host_only]
        )

    def _checksum_on_device(self) -> Tensor | None:
        """A digest would take the weights to the host, with a wait for each."""
        weights = [each for each in self._weights().values() if not each.is_cpu]
        return gpu.checksum(weights) if weights else None

    def _fingerprint(self) -> object:
        """Weights are often changed through `.data`, which leaves no trace in `_version`."""
        lent = self._replicas.lent().items()
        versions = {name: (t.data_ptr(), t._version) for name, (t, f) in lent if f != PREVIOUS}
        return self._weight_digests(), versions

    def _borrow_bytes(self, lent: LentBytes) -> bytes:
        self._lending.borrow(lent.regions()[:1])
        lent.make_room()
        self._lending.borrow(lent.regions())
        return lent.get()

    def catch_up(self) -> None:
        """For when the others have nothing left to change before the call that they wait in."""
        if self._lending.borrowing:
            self._lending.borrow(
                [each for each in self._lending.regions if each.name in self.tensors]
            )

    def catch_up_after_step(self) -> None:
        """What follows a loop, such as an evaluation, may read weights that the step changed by
        hand. A borrower has changed them twice.
        """
        if self.steps:
            self.catch_up()

    def _before_step(
        self, name: str, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        # A rank lends while it has a call in flight, so its tensors must not change then. An
        # addressed call may be waiting for what another rank sends only after its step.
        if not self.made_addressed_calls:
            self._context.settle()
        self._lending.set_changes(UNREPEATABLE)
        self._look_for_early_changes()
        self._calls_before_step = self._context.session.started
        self.steps[name] += 1
        has_closure = any(map(callable, [*args[1:], kwargs.get("closure")]))
        if has_closure:
            self.obstacles.add(CALLS_IN_STEP)
        if not self._lending.borrowing:
            self._borrowed.end()
            return
        if has_closure or self.steps[name] > 1:
            self._lending.roll_back(CALLS_IN_STEP if has_closure else STEPS_TWICE)
        # An optimizer passes over a parameter that has no gradient, and steps this rank's own.
        self._hidden = [(p, p.grad) for p in self._replicas.trained_by(optimizer)]
        for parameter, _ in self._hidden:
            parameter.grad = None

    def _look_for_early_changes(self) -> None:
        """The library sees them only where it has room for the previous weights."""
        if self._compared and not self._changes_early:
            now = self._weight_digests(on_host_only=True).items()
            self._changes_early = any(self._compared.get(name, each) != each for name, each in now)
            if self._compared_on_device is not None:
                self._changes_early |= bool(self._compared_on_device != self._checksum_on_device())
        self._compared, self._compared_on_device = {}, None

    def _after_step(self, name: str, optimizer: Optimizer, *_: Any) -> None:
        self._depth -= 1
        if self._depth > 0:
            return
        made_calls = self._context.session.started > self._calls_before_step
        if made_calls:
            self.obstacles.add(CALLS_IN_STEP)
        outcome = self._outcomes.setdefault(name, LentBytes(f"{name}: outcome of its step"))
        hidden, self._hidden = self._hidden, None
        if hidden is None:
            lent = self._replicas.lent()
            outcome.set(self._describe(name, optimizer, lent))
        else:
            for parameter, gradient in hidden:
                parameter.grad = gradient
            if made_calls:
                self._lending.roll_back(CALLS_IN_STEP)
            self._borrow_step(name, optimizer, outcome)
            lent = self._replicas.lent()
        self._lend(lent)
        self._take_samples([name])
        if not self.obstacles and max(self.steps.values()) == 1:
            self._set_changes(REPEATABLE, self.steps)

    def _describe(self, name: str, optimizer: Optimizer, lent: Lent) -> bytes:
        """All that a step may have changed or made, but for the contents of lent tensors."""
        # Most optimizers keep the same tensors from their first step on, and nothing else.
        known, layout = self._layouts.get(name, (None, None))
        if known is not lent:
            trained, names = self._replicas.trained_by(optimizer), self._replicas.names
            state = {names[p]: optimizer.state[p] for p in trained if p in optimizer.state}
            values = (value for each in state.values() for value in each.values())
            keys = {id(tensor): key for key, tensor in self._replicas.state_of(name)}
            layout = self._codec.encode(state, keys, alike=True)
            self._layouts[name] = (lent if all(map(is_lendable, values)) else None, layout)
        groups = [{**group, "params": None} for group in self._groups(optimizer)]
        return dumps_alike((layout, self._codec.encode(groups, {}, alike=True)))

    def _groups(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        synced = self._replicas.synced
        return [group for group in optimizer.param_groups if not synced.isdisjoint(group["params"])]

    def _borrow_step(self, name: str, optimizer: Optimizer, outcome: LentBytes) -> None:
        layout, groups = pickle.loads(self._borrow_bytes(outcome))
        state = self._codec.decode(layout, {}, lent=self.tensors)
        parameters = {self._replicas.names[p]: p for p in self._replicas.trained_by(optimizer)}
        for key, each in state.items():
            optimizer.state[parameters[key]] = each
        for group, theirs in zip(
            self._groups(optimizer), self._codec.decode(groups, {}), strict=True
        ):
            group.update(theirs, params=group["params"])
        # The optimizer's tensors that were there at the boundary came as they are now.
        new = {key: t for key, t in self._replicas.state_of(name) if t is not self.tensors.get(key)}
        self._lending.borrow([region_of(*item) for item in (parameters | new).items()])
        self._borrowed.watch(parameters.values())
