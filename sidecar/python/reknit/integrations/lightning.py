"""Lightning, under either of its package names. Its checkpoint is made before a batch is fetched.

Its loops go by their counters, so a restarted rank that has those is in the right epoch already.
"""

import contextlib
import functools
import io
import os
import re
import sys
import uuid
import weakref
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.optim import LBFGS

from .._launch import reports
from ..torch import _ddp
from ..torch.backend.context import current_context
from ..torch.data import generators
from . import joining
from .attributes import Attributes
from .feed import Feed
from .logs import CsvLog
from .loop import FrameworkLoop, do_without_replay, history, is_repeating_earlier_runs, obstacle_in
from .runs import repeated_appends

_OLDEST = (2, 5)
_STRATEGIES = ("auto", "ddp", "ddp_find_unused_parameters_false", "ddp_find_unused_parameters_true")
_SWAPS_WEIGHTS = "a callback swaps the weights with their average"
_UNSERVED = "the strategy or the schedule of this Trainer"
# They replace a scheduler or layers as training goes on, or undo a trial run, as Tuner does.
_UNSERVED_CALLBACKS = (
    "StochasticWeightAveraging",
    "ModelPruning",
    "LearningRateFinder",
    "BatchSizeFinder",
)
_OF_DATA = ("_data_source", "_data_fetcher", "_combined_loader")  # attributes of its loops
_LARGE_PARTS = ("state_dict", "optimizer_states")


class _FinishedError(Exception):
    """Takes a restarted rank out of the loops, which the job has left."""


def patch_trainer(module: ModuleType) -> None:
    repeated_appends.in_set_up.start()
    package = module.__name__.removesuffix(".trainer.trainer")
    stock_init, stock_fit = module.Trainer.__init__, module.Trainer.fit
    unserved: weakref.WeakSet[Any] = weakref.WeakSet()

    @functools.wraps(stock_init)
    def init(trainer: Any, **options: Any) -> None:
        if isinstance(name := options.get("strategy"), str):  # its processes have been started
            options["strategy"] = re.sub("^ddp_(spawn|fork|notebook)", "ddp", name)
        serves = _serves(sys.modules[package], options)
        joining.join(served=serves)
        stock_init(trainer, **options)
        if context := joining.joined():
            if not serves:
                unserved.add(trainer)
            _prepare(trainer, context.world.size)

    @functools.wraps(stock_fit)
    def fit(trainer: Any, *arguments: Any, **options: Any) -> Any:
        if (runs := history()) and runs.enter_run(_output_folder(trainer)) and trainer in unserved:
            do_without_replay(_UNSERVED)
        if not runs or runs.has_given_up:
            return stock_fit(trainer, *arguments, **options)
        with contextlib.ExitStack() as changes:
            loop = FrameworkLoop(changes)
            _Fit(sys.modules[package], trainer, loop, changes)
            result = stock_fit(trainer, *arguments, **options)
        return loop.leave(result)

    module.Trainer.__init__, module.Trainer.fit = init, fit
    _patch_for_earlier_runs(module._LoggerConnector, module.Strategy)


def _patch_for_earlier_runs(logs: Any, strategy: Any) -> None:
    """A restarted rank repeats a `test` or `validate` between runs, whose results it is given."""
    stock_log, stock_save = logs.log_metrics, strategy.save_checkpoint

    def log_metrics(connector: Any, metrics: Any, *arguments: Any, **options: Any) -> None:
        if not is_repeating_earlier_runs():
            stock_log(connector, metrics, *arguments, **options)
        elif connector.trainer.loggers:
            connector._logged_metrics.update(metrics)

    def save_file(self: Any, checkpoint: Any, filepath: Any, *rest: Any, **options: Any) -> None:
        """A remote store is out of sight of `runs.file_record`, and may have a later run's file."""
        is_remote = "://" in str(filepath) and is_repeating_earlier_runs()
        if not (is_remote and sys.modules["fsspec"].core.url_to_fs(filepath)[0].exists(filepath)):
            stock_save(self, checkpoint, filepath, *rest, **options)

    logs.log_metrics, strategy.save_checkpoint = log_metrics, save_file


def _serves(package: ModuleType, options: dict[str, Any]) -> bool:
    """Any other script is left to its own backend."""
    strategy, interval = options.get("strategy", "auto"), options.get("val_check_interval")
    if options.get("reload_dataloaders_every_n_epochs"):
        return False
    if not isinstance(interval, int | float | None):  # by each rank's own clock
        return False
    if tuple(map(int, package.__version__.split(".")[:2])) < _OLDEST:
        return False
    if isinstance(strategy, str):
        return strategy in _STRATEGIES
    return type(strategy) is package.strategies.DDPStrategy and strategy._start_method == "popen"


def _prepare(trainer: Any, size: int) -> None:
    world = current_context().world
    if (trainer.world_size, trainer.num_devices) != (size, world.local_size):
        reports.fail_job(
            f"Trainer has num_nodes={trainer.num_nodes} and devices={trainer.num_devices}, but "
            f"this job has num_nodes={size // world.local_size} and devices={world.local_size}"
        )
    # Its handler for SIGTERM makes a collective on one rank.
    trainer._signal_connector.register_signal_handlers = lambda: None
    if current_context().in_loop:
        return
    token = uuid.uuid4()
    is_repeat = joining.as_at_first(token) != token
    for logger in filter(_is_numbered, trainer.loggers):
        logger._version = world.broadcast_object(logger.version, 0)
        if is_repeat and _is_a(logger, "CSVLogger"):
            writer = sys.modules[_base(logger, "CSVLogger").__module__].ExperimentWriter
            with mock.patch.object(writer, "_check_log_dir_exists"):  # it deletes the metrics
                _ = logger.experiment


def _output_folder(trainer: Any) -> str:
    """One that the script has named is likelier to outlive a pod than the working directory."""
    named = [trainer.default_root_dir, *(logger.save_dir for logger in trainer.loggers)]
    named += [getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks]
    local = [os.path.abspath(each) for each in named if each and "://" not in str(each)]
    return next((each for each in local if each != os.getcwd()), os.getcwd())


def _base(value: object, *names: str) -> Any:
    return next((kind for kind in type(value).__mro__ if kind.__name__ in names), None)


def _is_a(value: object, *names: str) -> bool:
    return _base(value, *names) is not None


def _is_numbered(logger: object) -> bool:
    return _is_a(logger, "CSVLogger", "TensorBoardLogger")


def _plain_path(path: object) -> str:
    return str(path).rpartition("://")[2]


class _Fit:
    """One call of `fit`."""

    def __init__(
        self, package: ModuleType, trainer: Any, loop: FrameworkLoop, changes: contextlib.ExitStack
    ) -> None:
        self._package, self._trainer, self._changes = package, trainer, changes
        self._fit_loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._loop = loop
        self._feeds: list[Feed] = []
        self._files = SimpleNamespace(paths=set())  # those that an undisturbed run could find
        self._has_begun = self._has_saved = False
        self._wrap(trainer._callback_connector, "_attach_model_callbacks", self._attach_callbacks)
        self._wrap(trainer._checkpoint_connector, "_select_ckpt_path", self._select_file)
        self._wrap(trainer.strategy, "load_checkpoint", self._load_file)
        self._wrap(trainer.strategy, "save_checkpoint", self._save_file)
        self._wrap(trainer, "_teardown", self._tear_down)
        self._wrap(self._fit_loop, "run", self._run)
        self._wrap(self._fit_loop, "on_run_end", self._end)
        self._wrap(self._epoch_loop, "advance", self._advance)
        self._wrap(package.utilities.CombinedLoader, "__iter__", self._open)
        self._wrap(package.plugins.precision.Precision, "optimizer_step", _step_without_closure)

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """The wrapper's first argument is what it replaces."""
        stock = getattr(owner, name)

        def wrapped(*arguments: Any, **options: Any) -> Any:
            return wrapper(stock, *arguments, **options)

        self._changes.enter_context(mock.patch.object(owner, name, wrapped))

    def _attach_callbacks(self, stock: Callable[[], None]) -> None:
        stock()
        for callback in self._trainer.callbacks:
            if _is_a(callback, *_UNSERVED_CALLBACKS):
                do_without_replay(f"the callback {type(callback).__name__}")
                return

    def _select_file(self, stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """That of this rank's first process. A newer one would lead to another set-up."""
        return joining.as_at_first(stock(*arguments, **options))

    def _load_file(self, stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """The file may have been replaced since: the job then has a later state for this rank."""
        if self._has_begun:
            return stock(*arguments, **options)
        stream, failure = io.BytesIO(), None
        try:
            loaded = stock(*arguments, **options)
            torch.save({k: v for k, v in loaded.items() if k not in _LARGE_PARTS}, stream)
        except Exception as error:
            loaded, failure = {}, error
        small = joining.as_at_first(stream.getvalue())
        if failure and not small:
            raise failure
        first = torch.load(io.BytesIO(small), weights_only=False)
        if loaded.get("global_step") == first.get("global_step") and not failure:
            return loaded
        weights = self._trainer.lightning_module.state_dict()
        return {**first, "state_dict": weights, "optimizer_states": []}

    def _save_file(self, stock: Callable[..., Any], state: Any, path: Any, **options: Any) -> Any:
        self._has_saved = True
        self._files.paths.add(_plain_path(path))
        return stock(state, path, **options)

    def _note_files(self) -> None:
        """After a rollback, files from later steps would have the new ones named `last-v1.ckpt`."""
        world = current_context().world
        for saver in self._trainer.checkpoint_callbacks:
            if _is_a(saver, "ModelCheckpoint"):
                found = saver._fs.find(saver.dirpath) if world.rank == 0 else []
                self._files.paths.update(map(_plain_path, world.broadcast_object(found, 0)))
                self._wrap(saver, "file_exists", self._file_exists)

    def _file_exists(self, stock: Callable[..., bool], path: Any, trainer: Any) -> bool:
        return stock(path, trainer) and _plain_path(path) in self._files.paths

    def _open(self, stock: Callable[..., Any], combined: Any) -> Any:
        if combined is not self._fit_loop._combined_loader:
            return stock(combined)
        if self._loop.has_checkpoints and not self._feeds:
            try:
                self._make_feeds(combined.flattened)
            except BaseException:
                stock(combined)  # or Lightning's teardown raises an error that hides this one
                raise
        for feed in self._feeds:
            feed.begin_epoch(self._trainer.current_epoch)
        with mock.patch.object(combined, "_flattened", self._feeds or combined.flattened):
            return stock(combined)

    def _make_feeds(self, loaders: list[Any]) -> None:
        obstacle = next(filter(None, map(obstacle_in, loaders)), None)
        if _is_a(self._fit_loop._data_fetcher, "_DataLoaderIterDataFetcher"):
            obstacle = "a training_step that takes dataloader_iter"
        if obstacle:
            do_without_replay(obstacle)
            return
        for number, loader in enumerate(loaders):
            self._feeds.append(self._loop.feed(loader, 0, number, len(loaders)))
            self._changes.callback(self._feeds[-1].close)

    def _run(self, stock: Callable[[], None]) -> None:
        try:
            stock()
        except _FinishedError:
            self._has_begun = False
            self._loop.end()
            self._fit_loop.on_run_end()

    def _end(self, stock: Callable[[], None]) -> None:
        if self._has_begun and self._loop.has_checkpoints:
            if self._loop.is_last_due(self._trainer.global_step):
                self._save(finished=True)
            self._loop.end()
        stock()

    def _tear_down(self, stock: Callable[[], None]) -> None:
        stock()
        if sys.exc_info()[1] is None:
            self._loop.lend_again()  # the model has left the GPU

    def _advance(self, stock: Callable[[Any], None], fetcher: Any) -> None:
        if not self._trainer.lightning_module.automatic_optimization:
            for model in _ddp.instances():  # Lightning reduces in each manual_backward
                model.accumulating = False
        place = self._begin() if self._feeds and not self._has_begun else None
        if not self._loop.has_checkpoints:
            stock(fetcher)
            return
        if self._loop.is_over:
            raise _FinishedError
        if place:
            self._resume(*place)
        # Soon after a save, or a replay would write files again that have been removed.
        elif self._loop.is_due(self._trainer.global_step, wanted=self._has_saved):
            self._save(finished=False)
        self._loop.begin_iteration()
        stock(fetcher)

    def _begin(self) -> Any:
        trainer, self._has_begun = self._trainer, True
        if trainer.enable_validation:  # which makes collectives, so it must not come later
            stage, trainer.validating = trainer.state.stage, True
            with generators.preserved():
                self._epoch_loop.val_loop.setup_data()
            trainer.state.stage = stage
        if self._feeds[0].epoch != trainer.current_epoch:  # opened before a file moved the epoch on
            with generators.preserved():
                self._reopen(self._fit_loop._data_fetcher.fetched)
        self._note_files()
        swaps = any(_is_a(callback, "WeightAveraging") for callback in trainer.callbacks)
        length = f"max_epochs={trainer.max_epochs}, max_steps={trainer.max_steps}"
        objects, kept = self._objects()
        reason = _SWAPS_WEIGHTS if swaps else ""
        return self._loop.begin(objects, kept, trainer.strategy.model, length, reason)

    def _reopen(self, fetched: int) -> None:
        fetcher = iter(self._fit_loop._data_fetcher)
        fetcher.fetched = fetched

    def _objects(self) -> tuple[dict[str, Any], Attributes]:
        trainer, kept = self._trainer, Attributes()
        objects = {f"optimizer {n}": each for n, each in enumerate(trainer.optimizers)}
        for number, config in enumerate(trainer.lr_scheduler_configs):
            objects[f"scheduler {number}"] = config.scheduler
        objects["scaler"] = getattr(trainer.precision_plugin, "scaler", None)
        for number, logger in enumerate(trainer.loggers):
            kept.refer_to(f"logger {number}", logger)
            if trainer.is_global_zero and _is_a(logger, "CSVLogger"):
                objects[f"log {number}"] = CsvLog(logger.experiment)
        for name, value in objects.items():
            if value is not None:
                kept.refer_to(name, value)
        for number, wrapper in enumerate(trainer.strategy._lightning_optimizers):
            kept.refer_to(f"wrapped optimizer {number}", wrapper)
        objects["data module"] = trainer.datamodule
        settings = {"trainer": trainer, "strategy": trainer.strategy}
        settings |= {"precision": trainer.precision_plugin, "data module": trainer.datamodule}
        settings |= {f"schedule {n}": each for n, each in enumerate(trainer.lr_scheduler_configs)}
        for name, value in settings.items():
            if value is not None:
                kept.keep(name, value, settings=True)
        own = vars(self._package.LightningModule()).keys() - {"_automatic_optimization"}
        kept.keep_model("model", trainer.lightning_module, own)
        kept.keep(
            "fit_loop", self._fit_loop, skipped=_OF_DATA, settings=["max_epochs", "min_epochs"]
        )
        kept.keep("epoch_loop", self._epoch_loop, settings=["max_steps"], whole=["_results"])
        for name in ("val_loop", "automatic_optimization", "manual_optimization"):
            part = getattr(self._epoch_loop, name)
            kept.keep(name, part, skipped=_OF_DATA, whole=["_results"])
        kept.keep("files", self._files)
        kept.keep("logger_connector", trainer._logger_connector)
        for number, callback in enumerate(trainer.callbacks):
            name = f"callback {number} {type(callback).__name__}"
            if _is_a(callback, "Timer"):
                objects[name] = callback
            if _is_a(callback, "Timer", "ProgressBar"):
                kept.refer_to(name, callback)
            else:
                kept.keep(name, callback, skipped=["_last_time_checked"])
        loaders = [*self._fit_loop._combined_loader.flattened, *self._validation_loaders()]
        objects["generators"] = self._loop.data_state(*loaders)
        return objects, kept

    def _boards(self) -> list[Any]:
        loggers = self._trainer.loggers if self._trainer.is_global_zero else ()
        return [logger.experiment for logger in loggers if _is_a(logger, "TensorBoardLogger")]

    def _validation_loaders(self) -> list[Any]:
        combined = self._epoch_loop.val_loop._combined_loader
        return [] if combined is None else combined.flattened

    def _save(self, *, finished: bool) -> None:
        for board in self._boards():
            board.flush()
        opened = [bool(getattr(each, "_iterator", None)) for each in self._validation_loaders()]
        self._loop.save((None if finished else self._place_in_data(), opened), last=finished)
        self._has_saved = False

    def _place_in_data(self) -> Any:
        """Where short loaders begin again, the epoch ends once each has been consumed."""
        consumed = getattr(self._fit_loop._combined_loader._iterator, "_consumed", None)
        fed = [feed.state() for feed in self._feeds]
        return fed, self._fit_loop._data_fetcher.fetched, consumed

    def _resume(self, data: Any, opened: list[bool]) -> None:
        for feed in self._feeds:
            feed.close()
        self._loop.resume()
        for board in self._boards():
            self._loop.purge_events(board, self._epoch_loop._batches_that_stepped)
        # A loader with persistent workers draws a seed only when it is first opened.
        for loader, is_open in zip(self._validation_loaders(), opened, strict=True):
            if is_open:
                with generators.preserved():
                    iter(loader)
        if data is None:
            raise _FinishedError
        fed, fetched, consumed = data
        combined = self._fit_loop._combined_loader
        set_epoch = sys.modules[type(self._fit_loop).__module__]._set_sampler_epoch
        for loader, feed, state in zip(combined.flattened, self._feeds, fed, strict=True):
            set_epoch(loader, self._trainer.current_epoch)
            # Lightning reads one batch ahead of a loader that has no length.
            feed.restore(state, read_ahead=self._fit_loop._data_fetcher.length is None)
        self._reopen(fetched)
        if consumed:
            combined._iterator._consumed = consumed


def _step_without_closure(
    stock: Callable[..., Any], plugin: Any, optimizer: Any, model: Any, closure: Any, **options: Any
) -> Any:
    """Lightning trains inside the optimizer's step, where a restarted rank could not borrow."""
    if not type(optimizer).__module__.startswith("torch.optim.") or isinstance(optimizer, LBFGS):
        return stock(plugin, optimizer, model=model, closure=closure, **options)
    with torch.enable_grad():
        loss = plugin._wrap_closure(model, optimizer, closure)
    optimizer.step(**options)
    return loss
