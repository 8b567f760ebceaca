"""Looks for what a restarted rank would lose, as that would change its training in silence."""

import gc
import weakref
from typing import Any, TypeVar

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..._core.errors import UsageError
from .. import _ddp
from ..backend import initial_sync
from ..backend.context import current_context
from ..data import stateful
from ..data.attributes import Surroundings
from ..data.sources import Sources, holders_of
from ..data.trial import Trial
from .checkpoint import Checkpointer
from .gradients import parameters_of

T = TypeVar("T")

_DATA = (DataLoader, Dataset, Sampler)
_INCOMPLETE_STATE = (
    "a StatefulDataLoader does not go on with the same batches from its state_dict, which lacks "
    "the random generators, shuffle buffer or other state of its {}: loop over "
    "state.batches(loader)"
)


def _forgotten(what: str) -> UsageError:
    return UsageError(f"a restarted rank would lose {what}: pass it to reknit.torch.State")


def _alive(*wanted: type) -> list[Any]:
    """Nothing that State is given leads to these. Each search adds some 50 ms to a recovery."""
    kinds: set[type[object]] = {*wanted}
    while more := {sub for known in kinds for sub in known.__subclasses__()} - kinds:
        kinds |= more
    return [value for value in gc.get_objects() if type(value) in kinds]


def _among(objects: list[Any], kind: type[T]) -> list[T]:
    return [each for each in objects if isinstance(each, kind)]


def _sources_in_workers(loader: DataLoader[Any], around: Surroundings) -> Sources:
    sources = Sources()
    if loader.num_workers:
        sources.add(holders_of(loader, with_streams=True))
    for each in sources.attributes:
        each.around = around
    return sources


def _hides_state(loader: DataLoader[Any], sources: Sources) -> bool:
    """Whether loading changes something that may show only in later batches, such as a count."""
    is_indexed = not isinstance(loader.dataset, IterableDataset)
    trial = Trial(loader, sources, lambda: loader._index_sampler, by_state_dict=True)
    return is_indexed and bool(trial.find_state())


class Checks:
    def __init__(self, checkpointer: Checkpointer) -> None:
        self._objects = list(checkpointer.objects.values())
        self._parameters = set(checkpointer.parameters())
        self._optimized = {
            p for optimizer in checkpointer.optimizers for p in parameters_of(optimizer)
        }
        self._optimizers, self._variables = checkpointer.optimizers, checkpointer.variables
        self._live = checkpointer.live
        _ddp.refuse_stock_ddp()
        for model in _ddp.instances():
            if not self._parameters.issuperset(model._module_parameters):
                raise _forgotten("the model that DDP wraps")
        if not self._parameters >= self._optimized:
            raise _forgotten("a model or tensor that the optimizer trains")
        kinds = {type(model.module) for model in _ddp.instances()}
        alive = _alive(_BaseDataLoaderIter, *kinds, *_DATA)
        data = {id(each): each for each in alive if isinstance(each, _DATA)}
        self.data_from_set_up = weakref.WeakValueDictionary(data)
        self._loaders = {
            each: stateful.add_notes(each, _sources_in_workers(each, self._variables.watch.data))
            for each in filter(stateful.is_stateful, self._objects)
        }
        if initial_sync.was_dropped(current_context()):
            self._check_copies(_among(alive, nn.Module))
        for optimizer in checkpointer.optimizers:
            self._check_scheduler(optimizer)
        iterators = _among(alive, _BaseDataLoaderIter)
        self._readings = {id(each): each._num_yielded for each in iterators}
        self._hook = register_optimizer_step_post_hook(self._check_step)

    def try_loaders(self) -> None:
        """Those that the script reads itself, before a job's first step.

        With no workers, an indexed data set is in this process, where State keeps it.
        """
        for loader, notes in self._loaders.items():
            is_kept = not (loader.num_workers or isinstance(loader.dataset, IterableDataset))
            if not is_kept and (
                stateful.resumes_otherwise(loader) or _hides_state(loader, notes.sources)
            ):
                notes.loss = _INCOMPLETE_STATE.format(type(loader.dataset).__name__)
        for each in self._objects:
            if isinstance(each, IterableDataset) and stateful.resumes_otherwise(each):
                self._variables.distrust(each)

    def after_first_iteration(self) -> None:
        alive = _alive(GradScaler, _BaseDataLoaderIter)
        for scaler in _among(alive, GradScaler):
            if scaler.is_enabled() and scaler._scale is not None and not self._has(scaler):
                raise _forgotten("the GradScaler's scale")
        for iterator in _among(alive, _BaseDataLoaderIter):
            if self._is_left_open(iterator):
                raise UsageError(
                    "a DataLoader is read across iterations, and a restarted rank would read it "
                    "from its start: loop over state.epochs(count), and in that over "
                    "state.batches(loader)"
                )
        for loader, notes in self._loaders.items():
            if notes.loss and stateful.is_inside_pass(loader):
                raise UsageError(notes.loss)

    def close(self) -> None:
        self._hook.remove()

    def _has(self, wanted: object) -> bool:
        return any(value is wanted for value in self._objects)

    def _is_left_open(self, iterator: Any) -> bool:
        """A loader with persistent workers keeps its iterator, but starts it anew for each pass."""
        return (
            iterator._num_yielded > self._readings.get(id(iterator), 0)
            and not hasattr(iterator, "state_dict")
            and not (iterator._persistent_workers and iterator._rcvd_idx == iterator._send_idx)
            and not getattr(iterator._index_sampler, "is_restored_by_state", False)
        )

    def _check_copies(self, modules: list[nn.Module]) -> None:
        """A restarted rank's set-up copies its own random weights, in place of rank 0's."""
        shapes = {p.shape for model in _ddp.instances() for p in model._module_parameters}
        for module in modules:
            own = {*module.parameters()}
            if own - self._parameters and {parameter.shape for parameter in own} == shapes:
                raise _forgotten("a copy of the model, whose initial weights differ between ranks")

    def _check_scheduler(self, optimizer: Optimizer) -> None:
        scheduled = hasattr(optimizer.step, "_wrapped_by_lr_sched")
        # A scheduler may have a wrapper of it, which has the same groups.
        targets = (getattr(value, "optimizer", None) for value in self._objects)
        groups = (getattr(each, "param_groups", None) for each in targets)
        if scheduled and all(each is not optimizer.param_groups for each in groups):
            raise _forgotten("the position of the learning rate scheduler")

    def _check_step(self, optimizer: Optimizer, *_: Any) -> None:
        """One that wraps another has the same parameters, and one made for a moment has others."""
        if optimizer in self._optimizers:
            return
        if all(optimizer.param_groups is not each.param_groups for each in self._optimizers):
            self._live.has_foreign_step |= not self._optimized.isdisjoint(parameters_of(optimizer))
        trained = self._parameters.intersection(parameters_of(optimizer)) - self._optimized
        if trained and (any(optimizer.state.values()) or "initial_lr" in optimizer.param_groups[0]):
            raise _forgotten(f"the state of the optimizer {type(optimizer).__name__}")
