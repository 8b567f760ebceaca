"""Hugging Face's Trainer. Its checkpoint is made just before a step fetches its batches."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from .._launch import reports
from ..torch.data import generators
from . import joining
from .accelerate_loaders import Epoch, open_epoch
from .attributes import Attributes
from .feed import OwnGenerators
from .logs import purge_events
from .loop import FrameworkLoop, begin_later_run, refuse

_STATE_FILE = "trainer_state.json"
_RESUMING = {"resume_from_checkpoint", "epochs_trained", "steps_trained_in_current_epoch"}
_SHARDING = ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP", "ACCELERATE_USE_MEGATRON_LM")
_UNSERVED_ARGUMENTS = ("deepspeed", "fsdp", "parallelism_config", "auto_find_batch_size")
_SWAPS_WEIGHTS = "the optimizer changes the weights for an evaluation"


def patch_arguments(module: ModuleType) -> None:
    """TrainingArguments is where the process group is made."""
    stock = module.TrainingArguments.__post_init__

    @functools.wraps(stock)
    def post_init(arguments: Any) -> None:
        joining.join(served=_serves(arguments))
        stock(arguments)

    module.TrainingArguments.__post_init__ = post_init


def patch_trainer(module: ModuleType) -> None:
    stock = module.Trainer.train

    @functools.wraps(stock)
    def train(trainer: Any, resume_from_checkpoint: Any = None, *rest: Any, **options: Any) -> Any:
        context = joining.joined()
        if context is None or not context.in_set_up:
            if context:
                begin_later_run(context)
            return stock(trainer, resume_from_checkpoint, *rest, **options)
        _check(trainer, context.world.size)
        with contextlib.ExitStack() as changes:
            run = _Run(module, trainer, changes)
            return stock(trainer, run.folder_to_resume(resume_from_checkpoint), *rest, **options)

    module.Trainer.train = train


def _serves(arguments: Any) -> bool:
    """Any other script is left to its own backend."""
    trainer = importlib.import_module("transformers.trainer").Trainer
    return (
        hasattr(trainer, "get_resumed_dataloader")
        and hasattr(trainer, "_run_epoch")
        and inspect.signature(trainer._run_epoch).parameters.keys() > _RESUMING
        and not any(getattr(arguments, name, None) for name in _UNSERVED_ARGUMENTS)
        and not any(os.environ.get(name, "").lower() == "true" for name in _SHARDING)
    )


def _check(trainer: Any, size: int) -> None:
    if not _serves(trainer.args):
        refuse("sharding, auto_find_batch_size or this release of transformers", "do without")
    if trainer.accelerator.num_processes != size:
        reports.fail_job(
            f"Trainer would train alone on each of the {size} ranks: on machines with no GPU, pass "
            "use_cpu=True to TrainingArguments"
        )


@dataclasses.dataclass
class _Place:
    """Where a checkpoint is in Trainer's loop."""

    epoch: int
    skipped: int = 0  # batches of this epoch that the script's own checkpoint had used
    steps: int = 0  # of this epoch, since then
    generators: bytes | None = None  # that checkpoint's file, until Trainer has loaded it
    finished: bool = False
    data: Any = None
    open_loaders: tuple[str, ...] = ()


class _Run:
    """One call of `train`."""

    def __init__(self, module: ModuleType, trainer: Any, changes: contextlib.ExitStack) -> None:
        self._module, self._trainer, self._changes = module, trainer, changes
        self._loop = FrameworkLoop()
        self._folder = Path(changes.enter_context(tempfile.TemporaryDirectory()))
        self._place = _Place(0)
        self._epoch: Epoch | None = None
        self._resuming = self._has_saved = False
        self._held_logs: list[Callable[[], None]] = []
        self._set_up = changes.enter_context(contextlib.ExitStack())
        self._stock_epoch = trainer._run_epoch
        self._stock_fetch = trainer.get_batch_samples
        self._stock_save = trainer._save_checkpoint
        self._stock_skip = trainer.get_resumed_dataloader
        self._change(_run_epoch=self._run_epochs, _save_checkpoint=self._save_to_disk)
        self._change(get_batch_samples=self._fetch)
        self._keep_folders()
        for callback in self._reporters():
            held = functools.partial(self._hold_log, callback.on_log)
            self._set_up.enter_context(mock.patch.object(callback, "on_log", held))

    def _change(self, **values: Any) -> None:
        self._changes.enter_context(mock.patch.multiple(self._trainer, **values))

    def _reporters(self, name: str = "") -> list[Any]:
        return [
            callback
            for callback in self._trainer.callback_handler.callbacks
            if type(callback).__module__.startswith("transformers.integrations")
            and type(callback).__name__.startswith(name)
        ]

    def _hold_log(self, log: Callable[..., None], *arguments: Any, **options: Any) -> None:
        """Until it is known whether this set-up is a repeat."""
        self._held_logs.append(functools.partial(log, *arguments, **options))

    def _keep_folders(self) -> None:
        """Their names often hold the time or the host."""
        arguments = self._trainer.args
        arguments.output_dir = joining.as_at_first(arguments.output_dir)
        for board in self._reporters("TensorBoard"):
            default = sys.modules[type(board).__module__].default_logdir()
            folder = board.logging_dir or os.path.join(arguments.output_dir, default)
            board.logging_dir = joining.as_at_first(folder)

    def folder_to_resume(self, wanted: Any) -> Any:
        """That of this rank's first process. A newer one would lead to another set-up."""
        if wanted is True:
            wanted = self._module.get_last_checkpoint(self._trainer.args.output_dir) or True
        state, names = None, set()
        if not isinstance(wanted, bool | None):
            with contextlib.suppress(OSError):  # Trainer says what is wrong with it
                state, names = Path(wanted, _STATE_FILE).read_bytes(), set(os.listdir(wanted))
        wanted, state, names = joining.as_at_first((wanted, state, names))
        if state is None or all(Path(wanted, name).exists() for name in names):
            return wanted
        # save_total_limit has removed it since, so the job has a later state to give this rank.
        (self._folder / _STATE_FILE).write_bytes(state)
        self._change(_load_from_checkpoint=lambda *_: None)
        return str(self._folder)

    def _run_epochs(self, *, epoch: int, train_dataloader: Any, **options: Any) -> None:
        """In place of the first epoch it runs them all, as a restarted rank begins at any."""
        trainer = self._trainer
        self._begin(epoch, train_dataloader, options)
        while not self._place.finished:
            self._run_epoch(train_dataloader, options)
            self._place = _Place(self._place.epoch + 1)
            is_last = self._place.epoch >= trainer.state.num_train_epochs
            if is_last or trainer.control.should_training_stop:
                self._place.finished = True
                if self._loop.is_last_due(trainer.state.global_step):
                    self._save()
            else:
                handler = trainer.callback_handler
                trainer.control = handler.on_epoch_begin(
                    trainer.args, trainer.state, trainer.control
                )
        if self._resuming:
            self._resume()
        self._loop.end()
        trainer.control.should_training_stop = True

    def _begin(self, epoch: int, loader: Any, options: dict[str, Any]) -> None:
        self._set_up.close()
        optimizer = self._trainer.optimizer
        while hasattr(optimizer, "gradient_state"):
            optimizer = optimizer.optimizer
        swaps = _SWAPS_WEIGHTS if hasattr(optimizer, "eval") else ""
        length = f"{self._trainer.state.max_steps} steps"
        if place := self._loop.begin(self._objects(optimizer, loader), length, swaps):
            self._place, self._resuming = _Place(**place), True
            return
        self._place = _Place(epoch, options["steps_trained_in_current_epoch"])
        if folder := options["resume_from_checkpoint"]:
            with contextlib.suppress(FileNotFoundError):
                self._place.generators = Path(folder, self._generators_file().name).read_bytes()
        for log in self._held_logs:
            log()

    def _generators_file(self) -> Path:
        arguments = self._trainer.args
        suffix = f"_{arguments.process_index}" if arguments.world_size > 1 else ""
        return self._folder / f"rng_state{suffix}.pth"

    def _objects(self, optimizer: Any, loader: Any) -> dict[str, Any]:
        trainer, kept = self._trainer, Attributes()
        objects = {"optimizer": optimizer, "scheduler": trainer.lr_scheduler}
        objects["scaler"] = trainer.accelerator.scaler
        for name, value in {**objects, "collator": trainer.data_collator}.items():
            if value is not None:
                kept.refer_to(name, value)
        if trainer.model_wrapped is not trainer.model:
            kept.refer_to("wrapped model", trainer.model_wrapped)
        kept.keep("arguments", trainer.args, skipped=["ignore_data_skip"], settings=True)
        kept.keep("state", trainer.state, skipped=["max_steps", "num_train_epochs"])
        kept.keep("control", trainer.control)
        kept.keep_model("model", trainer.model)
        kept.keep("trainer", trainer, skipped=["train_dataset", "eval_dataset", "optimizer"])
        reporters = self._reporters()
        for number, callback in enumerate(trainer.callback_handler.callbacks):
            is_display = type(callback).__name__.endswith("ProgressCallback")
            if not is_display and callback not in reporters:
                kept.keep(f"callback {number} {type(callback).__name__}", callback)
        held_out = trainer.eval_dataset
        held_out = held_out.values() if isinstance(held_out, dict) else [held_out]
        objects["generators"] = OwnGenerators(loader, trainer.data_collator, *held_out)
        return {**kept.stateful, **objects, "attributes": kept}

    def _run_epoch(self, loader: Any, options: dict[str, Any]) -> None:
        """Trainer goes to the place as if it resumed from a folder."""
        trainer, place = self._trainer, self._place
        if place.skipped:
            loader = self._stock_skip(loader, place.skipped)
        if place.generators:
            self._generators_file().write_bytes(place.generators)
        else:
            self._generators_file().unlink(missing_ok=True)
        used = place.skipped + place.steps * trainer.args.gradient_accumulation_steps
        resuming = {
            "resume_from_checkpoint": str(self._folder) if used or place.generators else None,
            "epochs_trained": place.epoch,
            "steps_trained_in_current_epoch": used,
        }
        self._ignores_skip = trainer.args.ignore_data_skip
        trainer.args.ignore_data_skip = False  # until the first fetch
        self._epoch = open_epoch(self._loop, loader, place.epoch)
        with (
            contextlib.closing(self._epoch),
            mock.patch.object(trainer, "get_resumed_dataloader", lambda loader, _: loader),
        ):
            self._stock_epoch(epoch=place.epoch, train_dataloader=loader, **options | resuming)
        self._epoch = None

    def _fetch(self, *arguments: Any, **options: Any) -> Any:
        trainer, place, step = self._trainer, self._place, self._trainer.state.global_step
        assert self._epoch
        trainer.args.ignore_data_skip = self._ignores_skip
        if self._resuming:
            self._resume()
            self._epoch.restore(place.data, begun=place.steps > 0)
        # Soon after a save, or a replay would make folders again that have been removed.
        elif not self._epoch.is_spent and self._loop.is_due(step, wanted=self._has_saved):
            place.data = self._epoch.state()
            self._save()
        self._loop.begin_iteration()
        place.steps, place.generators = place.steps + 1, None
        return self._stock_fetch(*arguments, **options)

    def _save_to_disk(self, *arguments: Any, **options: Any) -> Any:
        self._has_saved = True
        return self._stock_save(*arguments, **options)

    def _save(self) -> None:
        self._place.open_loaders = tuple(getattr(self._trainer, "_eval_dataloaders", ()))
        self._loop.save(vars(self._place), last=self._place.finished)
        self._has_saved = False

    def _resume(self) -> None:
        trainer, self._resuming = self._trainer, False
        self._loop.resume()
        # A loader with persistent workers draws a seed only when it is first opened.
        for name in self._place.open_loaders:
            is_named = isinstance(trainer.eval_dataset, dict) and name in trainer.eval_dataset
            if is_named or trainer.eval_dataset is not None:
                with generators.preserved():
                    iter(trainer.get_eval_dataloader(name if is_named else None).base_dataloader)
        # Some points of the checkpoint's own step are still to come, such as the run's totals.
        state = trainer.state
        for board in filter(lambda each: each.tb_writer, self._reporters("TensorBoard")):
            purge_events(board.tb_writer, state.global_step)
            for entry in map(dict, state.log_history):
                if entry.pop("step") == state.global_step:
                    board.on_log(trainer.args, state, trainer.control, entry)
