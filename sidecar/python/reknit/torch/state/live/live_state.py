"""Lends the replicated tensors and, on a rank that has restarted, borrows them.

Such a rank runs one step again, from the weights that the step began with. The others wait for it
in one call. An optimizer's step that comes before that call is not run here: they have made it
already, so its outcome is borrowed. After a checkpoint that was saved inside a step, all ranks do
this, and borrow from the disk.
"""

import functools
import pickle
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ...._core.lending import COMPLETE, FROZEN, PREVIOUS, REPEATABLE, UNCHANGED, UNREPEATABLE
from ...backend.context import Context
from ...backend.regions import LentBytes, is_lendable, region_of, regions_of_runs
from ..codec import Codec, dumps_alike
from .exchanged_weights import BorrowedWeights
from .optimizer_tensors import OptimizerTensors
from .replicas import Lent, Replicas
from .stepped_weights import SteppedWeights
from .weight_sums import WeightSum

STEPS_TWICE = "an optimizer steps more than once between two chances to checkpoint"
CALLS_IN_STEP = "an optimizer's step has a closure, or makes collectives"
CHANGED_AFTER_LOOP = (
    "a rank was lost in the last step, and the others have changed their weights since"
)
CHANGED_BY_HAND = "a rank was lost while the script had changed the weights by hand"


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
        self._sums = {
            name: WeightSum(self._lending, name, weights[0].device)
            for name in replicas.optimizers
            if (weights := replicas.weights_of(name))
        }
        self._untrained_sums: dict[int, WeightSum | None] = {}  # by their regions' flags
        self._optimizer_tensors: OptimizerTensors | None = None
        self._stepped = {name: SteppedWeights(name) for name in replicas.optimizers}
        self._in_doubt: set[str] = set()  # optimizers whose weights were borrowed, and no outcome
        self._filled: object = None  # what `_fingerprint` gave after the fill
        self._layouts: dict[str, tuple[Lent | None, Any]] = {}
        self._hidden: list[tuple[Tensor, Tensor | None]] | None = None
        self._calls_before_step = 0
        self._follows_comparison = False  # this step does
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
        self.confirm()
        self._follows_comparison, self._replicas.was_compared = self._replicas.was_compared, False
        if self._follows_comparison or FROZEN not in self._untrained_sums:
            self._sum_untrained(FROZEN)
        # Where the library has the previous weights, it compares with those.
        sums = []
        if not self._lending.has_previous:
            self._take_sums()
            sums = [*self._sums.values(), self._sum_untrained(PREVIOUS)]
        if not self._optimizer_tensors:
            states = ([k for _, k in self._replicas.state_of(name)] for name in self._stepped)
            self._optimizer_tensors = OptimizerTensors(self._lending, states)
        self._set_changes(UNCHANGED, [*sums, self._optimizer_tensors.watch()])
        check = functools.partial(self._check_unchanged, self._optimizer_tensors)
        self._context.session.before_call[self] = check
        self._depth = 0  # a step that raised never came to its last hook

    def _check_unchanged(self, tensors: OptimizerTensors) -> None:
        if tensors.have_new_versions():
            self._set_changes(REPEATABLE, [])

    def stop(self) -> None:
        """For good: the job goes on with full checkpoints."""
        self._borrowed.forget()
        if self._hooks and self._table is not None:
            self._forget_sums()
        while self._hooks:
            self._hooks.pop().remove()
        if self._table is not None:
            self._lending.lend([])

    def take(self) -> dict[str, list[str]]:
        """The names of the weights that are changed by hand, so that all ranks copy the same."""
        return {name: each.names for name, each in self._stepped.items() if each.names}

    def put(self, taken: dict[str, list[str]]) -> None:
        for name, each in self._stepped.items():
            each.names = taken.get(name, [])

    def look_for_changes_by_hand(self) -> None:
        """At the step's end."""
        for name, each in self._stepped.items() if self._follows_comparison else ():
            each.look_for_changes(self._trained_by(name))

    def _trained_by(self, name: str) -> dict[str, Tensor]:
        replicas = self._replicas
        return {replicas.names[p]: p for p in replicas.trained_by(replicas.optimizers[name])}

    def lend(self) -> None:
        """The first call after a restart fills the tensors, as they were at the boundary."""
        self._lend(self._replicas.lent())

    def _lend(self, lent: Lent) -> None:
        if lent is not self._lent:
            self.tensors = {name: tensor for name, (tensor, _) in lent.items()}
            self.keys = {id(tensor): name for name, tensor in self.tensors.items()}
            self._entries = [(name, t.nbytes, flags) for name, (t, flags) in lent.items()]
            self._lent, self._optimizer_tensors = lent, None
        extras = [self._end, *self._outcomes.values()]
        addresses = [*map(Tensor.data_ptr, self.tensors.values())]
        copies = [each for stepped in self._stepped.values() for each in stepped.copies.values()]
        places = [(id(each), each.address) for each in extras], [*map(Tensor.data_ptr, copies)]
        table = (addresses, self._entries, places)
        if table != self._table:
            if self._table and table[:2] != self._table[:2]:
                self._forget_sums()  # which may be of memory that the script has replaced
            regions = [region_of(name, *each) for name, each in lent.items()]
            regions += [part for each in extras for part in each.regions()]
            regions += [part for each in self._stepped.values() for part in each.regions()]
            regions += [each.region() for each in self._sums.values()]
            self._lending.lend(regions + regions_of_runs(self._context.earlier_runs))
            self._table = table

    def fill(self, *, again_later: bool) -> None:
        """After a restart. A second fill undoes what the script has changed since the first."""
        if self._filled is not None and self._filled != self._fingerprint():
            self._lending.lend([])
            self._table = None
        self.lend()
        self._filled = self._fingerprint() if again_later else None
        if not self._lending.has_previous:
            self._take_sums()

    def confirm(self) -> None:
        """This rank's weights have been found equal to the others'."""
        self._in_doubt.clear()
        self._lending.doubt = ""

    def _take_sums(self) -> None:
        for name in self._sums:
            self._take_sum(name, self._replicas.weights_of(name))

    def _take_sum(self, name: str, weights: Sequence[Tensor]) -> None:
        """A borrower takes the others'. If its weights have another, the script has changed them
        since, and would compute from the wrong ones. With no previous weights that is so in any
        case, and a comparison can tell whether the weights themselves have come out right.
        """
        self._in_doubt.discard(name)
        if not self._lending.borrowing:
            self._sums[name].take(weights)
        elif not self._sums[name].borrow(weights):
            if self._lending.has_previous:
                self._lending.roll_back(CHANGED_BY_HAND)
            self._in_doubt.add(name)
        self._lending.doubt = CHANGED_BY_HAND if self._in_doubt else ""

    def _sum_untrained(self, flags: int) -> WeightSum | None:
        untrained = self._replicas.untrained.items()
        names = [name for name, each in untrained if each[0] == flags and name in self.tensors]
        weights = [self.tensors[name] for name in names]
        if not (found := self._untrained_sums.get(flags)) and weights:
            found = WeightSum(self._lending, "untrained", weights[0].device)
        if found:
            found.take(weights)
        self._untrained_sums[flags] = found
        return found

    def _set_changes(self, changes: int, sums: Iterable[WeightSum | None]) -> None:
        """That holds only while the script leaves those weights alone, and the frozen ones."""
        self._context.session.before_call.pop(self, None)
        self._lending.set_changes(changes)
        if changes != UNREPEATABLE:
            for each in filter(None, [*sums, self._untrained_sums.get(FROZEN)]):
                each.guard()

    def _forget_sums(self) -> None:
        self._set_changes(UNREPEATABLE, [])
        self._optimizer_tensors = None
        self._untrained_sums.clear()
        for each in self._sums.values():
            each.forget()

    def end(self) -> None:
        """At the loop's end. The others may have gone on to change their weights, as by loading
        the best ones, and a borrower must not take those for the last step's.
        """
        if self._table is None:
            return
        self._borrowed.end()
        if not self.steps:  # so the boundary is the final one, which goes to disk in any case
            self._forget_sums()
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

    def _weight_digests(self) -> dict[str, int]:
        lent = self._replicas.lent().items()
        return self._lending.digests([region_of(n, t) for n, (t, f) in lent if f == PREVIOUS])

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
        """For when the others have nothing left to change before the call that they wait in.

        Weights that were borrowed as the boundary's and as each step's outcome are right already.
        """
        if self._lending.borrowing:
            skipped = PREVIOUS if self._lending.has_previous and not self._in_doubt else 0
            regions = (each for each in self._lending.regions if not each.flags & skipped)
            self._lending.borrow([each for each in regions if each.name in self.tensors])

    def catch_up_after_step(self) -> None:
        """What follows a loop, such as an evaluation, may read weights that the step changed by
        hand. A borrower may have changed them twice.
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
        self._set_changes(UNREPEATABLE, [])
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
        weights = self._copy_stepped(name)
        self._lend(lent)
        if name in self._sums:
            self._take_sum(name, weights)
        if not self.obstacles and max(self.steps.values()) == 1:
            changes = COMPLETE if len(self.steps) == len(self._stepped) else REPEATABLE
            self._set_changes(changes, map(self._sums.get, self.steps))

    def _copy_stepped(self, name: str) -> list[Tensor]:
        """Returns what a rank would borrow as the optimizer's weights: each, or else its copy."""
        stepped, weights = self._stepped[name], self._replicas.weights_of(name)
        if self._follows_comparison and self._lending.has_previous:
            stepped.watch(self._trained_by(name))
        if not (stepped.names or stepped.copies):
            return weights
        stepped.copy(self._trained_by(name))
        return [stepped.copies.get(self._replicas.names[each], each) for each in weights]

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
        encoded = self._codec.encode(groups, {}, alike=True)
        return dumps_alike((layout, encoded, self._stepped[name].names))

    def _groups(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        synced = self._replicas.synced
        return [group for group in optimizer.param_groups if not synced.isdisjoint(group["params"])]

    def _borrow_step(self, name: str, optimizer: Optimizer, outcome: LentBytes) -> None:
        stepped = self._stepped[name]
        layout, groups, stepped.names = pickle.loads(self._borrow_bytes(outcome))
        state = self._codec.decode(layout, {}, lent=self.tensors)
        parameters = self._trained_by(name)
        for key, each in state.items():
            optimizer.state[parameters[key]] = each
        for group, theirs in zip(
            self._groups(optimizer), self._codec.decode(groups, {}), strict=True
        ):
            group.update(theirs, params=group["params"])
        # The optimizer's tensors that were there at the boundary came as they are now.
        new = {key: t for key, t in self._replicas.state_of(name) if t is not self.tensors.get(key)}
        copied = filter(
            parameters.__contains__, stepped.names if self._lending.has_previous else ()
        )
        regions = [stepped.region(key, parameters.pop(key)) for key in copied]
        self._lending.borrow(regions + [region_of(*item) for item in (parameters | new).items()])
        self._borrowed.watch(parameters.values())
