"""One call of `train`. Its checkpoint is made just before a step fetches its batches.

Trainer keeps its place in the local variables of its loop, whose form differs between releases but
whose names do not. So a restarted rank leaves each epoch before the job's at once, and then has
those overwritten.
"""

import contextlib
import dataclasses
import functools
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any
from unittest import mock

from ..._launch import reports
from ...torch.backend.context import current_context
from ...torch.data import generators
from ...torch.state.variables import frames
from .. import joining
from ..accelerate_loaders import Epoch, obstacle_in_prepared, open_epoch
from ..attributes import COLLATOR, Attributes
from ..loop import FrameworkLoop, do_without_replay
from ..runs import set_up

LOOP_VARIABLES = {"epoch", "step", "steps_in_epoch", "rng_to_sync", "resume_from_checkpoint"}
# Of these, each release has some.
_CARRIED = ("step", "rng_to_sync", "tr_loss", "grad_norm", "learning_rate", "remainder")
_UPDATES = ("total_updates", "num_update_steps_per_epoch")  # in an epoch: the first that it has
_STATE_FILE = "trainer_state.json"
_SWAPS_WEIGHTS = "the optimizer changes the weights for an evaluation"


def is_reporter(callback: object) -> bool:
    return type(callback).__module__.startswith("transformers.integrations")


def _loader_of(batches: object) -> Any:
    """Accelerate's iterators do nothing before their first batch."""
    frame = getattr(batches, "gi_frame", None)
    return frame and frame.f_locals.get("self")


@dataclasses.dataclass
class _Place:
    """Where a checkpoint is in Trainer's loop."""

    epoch: int
    has_begun: bool = False  # whether a batch of this epoch has been fetched
    generators: bytes | None = None  # a file of the script's checkpoint, until Trainer loads it
    finished: bool = False
    variables: dict[str, Any] = dataclasses.field(default_factory=dict)
    data: Any = None
    updates_left: int = sys.maxsize  # in this epoch
    open_loaders: tuple[str, ...] = ()
    first_step: int = 0  # of the script's checkpoint, by which Trainer skips epochs and batches
    saw_best_model: bool = False  # after the last step; a rank with a disk of its own does not


class Run:
    def __init__(
        self, module: ModuleType, trainer: Any, loop: FrameworkLoop, changes: contextlib.ExitStack
    ) -> None:
        self._module, self._trainer, self._loop, self._changes = module, trainer, loop, changes
        self._folder = Path(changes.enter_context(tempfile.TemporaryDirectory()))
        self._place, self._first_step = _Place(0), 0
        self._epoch: Epoch | None = None
        self._has_begun = self._has_saved = self._epoch_has_ended = self._is_resumed_epoch = False
        self._is_behind = False  # so it leaves each epoch at once, until it is in the job's
        self._held_logs: list[Callable[[], None]] = []
        self._set_up = changes.enter_context(contextlib.ExitStack())
        self._in_epoch = changes.enter_context(contextlib.ExitStack())
        self._stock_fetch = trainer.get_batch_samples
        self._stock_save = trainer._save_checkpoint
        self._stock_load_best = trainer._load_best_model
        self._stock_log = trainer._maybe_log_save_evaluate
        handler = trainer.callback_handler
        self._stock_begin, self._stock_end = handler.on_epoch_begin, handler.on_epoch_end
        self._change(get_batch_samples=self._fetch, _save_checkpoint=self._save_to_disk)
        self._change(_maybe_log_save_evaluate=self._log)
        changes.enter_context(
            mock.patch.multiple(
                handler, on_epoch_begin=self._begin_epoch, on_epoch_end=self._end_epoch
            )
        )
        self._keep_folders()
        for callback in self._reporters():
            held = functools.partial(self._hold_log, callback.on_log)
            self._set_up.enter_context(mock.patch.object(callback, "on_log", held))

    def _change(self, **values: Any) -> None:
        self._changes.enter_context(mock.patch.multiple(self._trainer, **values))

    def _reporters(self, name: str = "") -> list[Any]:
        callbacks = filter(is_reporter, self._trainer.callback_handler.callbacks)
        return [each for each in callbacks if type(each).__name__.startswith(name)]

    def _hold_log(self, log: Callable[..., None], *arguments: Any, **options: Any) -> None:
        """Until it is known whether this set-up is a repeat."""
        self._held_logs.append(functools.partial(log, *arguments, **options))

    def _keep_folders(self) -> None:
        """Their names often hold the time or the host."""
        arguments = self._trainer.args
        arguments.output_dir = joining.as_at_first(arguments.output_dir)
        if folder := getattr(arguments, "logging_dir", None):
            arguments.logging_dir = joining.as_at_first(folder)
        for board in self._reporters("TensorBoard") if not folder else ():
            default = sys.modules[type(board).__module__].default_logdir()
            folder = getattr(board, "logging_dir", None) or os.path.join(
                arguments.output_dir, default
            )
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
        context = current_context()
        step = set_up.first_step_asked_for(context.world) if context.in_set_up else None
        if step == 0:
            return None
        if step:
            state = json.dumps(json.loads(state or "{}") | {"global_step": step}).encode()
        elif state is None or all(Path(wanted, name).exists() for name in names):
            return wanted
        # save_total_limit may have removed it since. The job has a later state to give this rank.
        (self._folder / _STATE_FILE).write_bytes(state)
        self._change(_load_from_checkpoint=lambda *_: None)
        return str(self._folder)

    def _fetch(self, batches: Iterator[Any], count: int, *rest: Any, **options: Any) -> Any:
        loop, control = sys._getframe(1), self._trainer.control
        if not self._has_begun:
            self._begin(loop, batches)
        if not self._loop.has_checkpoints:
            return self._stock_fetch(batches, count, *rest, **options)
        place, is_restored = self._place, self._is_behind
        if self._is_behind:
            if place.finished or frames.read(loop, ["epoch"])["epoch"] < place.epoch:
                frames.write(loop, {"step": 0})  # or it takes the data for empty
                control.should_epoch_stop, control.should_training_stop = True, place.finished
                return [], None
            self._resume(loop)
        epoch = self._epoch = self._epoch or self._open_epoch(batches)
        if is_restored:
            epoch.restore(place.data, begun=place.has_begun)
            self._is_behind, self._is_resumed_epoch = False, True
        if self._is_resumed_epoch:
            count = self._count_in_resumed_epoch(loop, count)
        else:
            found = frames.read(loop, [*_UPDATES, "update_step"])
            totals = [found[name] for name in _UPDATES if {name, "update_step"} <= found.keys()]
            place.updates_left = totals[0] - found["update_step"] if totals else sys.maxsize
        # Soon after a save, or a replay would make folders again that have been removed.
        if count > 0 and not epoch.is_spent:
            step = self._trainer.state.global_step
            if not is_restored and self._loop.is_due(step, wanted=self._has_saved):
                place.data = epoch.state()
                self._save(loop)
            self._loop.begin_iteration()
        place.has_begun, place.generators = True, None
        place.updates_left -= 1
        return self._stock_fetch(batches, count, *rest, **options)

    def _count_in_resumed_epoch(self, loop: FrameType, count: int) -> int:
        """Trainer's count of updates has begun again, and goes on beyond the epoch's end."""
        found = frames.read(loop, ["step", "steps_in_epoch", "remainder"])
        if self._place.updates_left <= 1:  # a callback may have made the updates smaller
            count = found.get("remainder", count) if self._place.updates_left == 1 else 0
        return min(count, int(found["steps_in_epoch"] - found["step"] - 1))

    def _begin(self, loop: FrameType, batches: Any) -> None:
        trainer, self._has_begun = self._trainer, True
        self._set_up.close()
        if obstacle := obstacle_in_prepared(_loader_of(batches)):
            do_without_replay(obstacle)
            self._release_logs()
            return
        optimizer = trainer.optimizer
        while hasattr(optimizer, "gradient_state"):
            optimizer = optimizer.optimizer
        swaps = _SWAPS_WEIGHTS if hasattr(optimizer, "eval") else ""
        length = f"{trainer.state.max_steps} steps"
        objects, kept = self._objects(optimizer)
        found = frames.read(loop, LOOP_VARIABLES)
        self._first_step = trainer.state.global_step
        if place := self._loop.begin(objects, kept, trainer.model_wrapped, length, swaps):
            self._place, self._is_behind = _Place(**place), True
            self._change(_load_best_model=self._load_best_model_again)
            if self._place.finished:
                self._resume(loop)
            elif self._place.first_step != self._first_step:  # no pod has the first set-up
                set_up.ask_for_first_step(current_context().world, self._place.first_step)
            return
        if self._loop.is_over:  # and the files may be a later run's
            self._place.finished = self._is_behind = True
            self._change(_load_best_model=lambda: None)
            self._changes.enter_context(mock.patch.object(trainer.args, "save_total_limit", None))
            return
        self._place = _Place(found["epoch"])
        if found["rng_to_sync"]:
            with contextlib.suppress(FileNotFoundError):
                path = Path(found["resume_from_checkpoint"], self._generators_file().name)
                self._place.generators = path.read_bytes()
        self._release_logs()

    def _release_logs(self) -> None:
        for log in self._held_logs:
            log()

    def _sees_best_model(self) -> bool:
        best = self._trainer.state.best_model_checkpoint
        return bool(best) and Path(best, _STATE_FILE).exists()

    def _load_best_model_again(self) -> None:
        """Trainer would only warn, and the script would save the last weights as the best."""
        best, saves = self._trainer.state.best_model_checkpoint, self._trainer.args.should_save
        if (self._place.saw_best_model or saves) and not self._sees_best_model():
            reports.fail_job(
                f"a restarted rank cannot load the best model, as {best} "
                "is gone: keep output_dir on a volume that outlives a pod, and remove no "
                "checkpoint before the script's last collective"
            )
        self._stock_load_best()

    def _open_epoch(self, batches: Any) -> Epoch:
        epoch = open_epoch(self._loop, _loader_of(batches), self._place.epoch)
        return self._in_epoch.enter_context(contextlib.closing(epoch))

    def _begin_epoch(self, arguments: Any, state: Any, control: Any) -> Any:
        return control if self._is_behind else self._stock_begin(arguments, state, control)

    def _end_epoch(self, arguments: Any, state: Any, control: Any) -> Any:
        self._epoch_has_ended = True
        return control if self._is_behind else self._stock_end(arguments, state, control)

    def _log(self, *arguments: Any, **options: Any) -> None:
        """Trainer calls it after each step, and as the last thing in each epoch."""
        trainer = self._trainer
        if not self._is_behind:
            self._stock_log(*arguments, **options)
        if not (self._epoch_has_ended and self._loop.has_checkpoints):
            return
        self._in_epoch.close()
        self._epoch, self._epoch_has_ended, self._is_resumed_epoch = None, False, False
        if not self._is_behind:
            self._place = _Place(self._place.epoch + 1)
            is_last = self._place.epoch >= trainer.state.num_train_epochs
            self._place.finished = is_last or trainer.control.should_training_stop
            if self._place.finished and self._loop.is_last_due(trainer.state.global_step):
                self._place.saw_best_model = self._sees_best_model()
                self._save(sys._getframe(1))
        if self._place.finished:
            self._loop.end()

    def _generators_file(self) -> Path:
        arguments = self._trainer.args
        suffix = f"_{arguments.process_index}" if arguments.world_size > 1 else ""
        return self._folder / f"rng_state{suffix}.pth"

    def _objects(self, optimizer: Any) -> tuple[dict[str, Any], Attributes]:
        trainer, kept = self._trainer, Attributes()
        objects = {"optimizer": optimizer, "scheduler": trainer.lr_scheduler}
        objects["scaler"] = trainer.accelerator.scaler
        for name, value in {**objects, COLLATOR: trainer.data_collator}.items():
            if value is not None:
                kept.refer_to(name, value)
        if trainer.optimizer is not optimizer:
            kept.refer_to("wrapped optimizer", trainer.optimizer)
        kept.refer_to("accelerator", trainer.accelerator)
        if trainer.model_wrapped is not trainer.model:
            kept.refer_to("wrapped model", trainer.model_wrapped)
        kept.keep("arguments", trainer.args, settings=True)
        kept.keep("state", trainer.state, settings=["max_steps", "num_train_epochs"])
        kept.keep("control", trainer.control)
        kept.keep_model("model", trainer.model)
        handler, data = trainer.callback_handler, ["train_dataset", "eval_dataset"]
        kept.keep("handler", handler, skipped=["eval_dataloader"], settings=True)
        kept.keep("trainer", trainer, skipped=["_eval_dataloaders"], settings=data)
        reporters = self._reporters()
        for number, callback in enumerate(handler.callbacks):
            name = f"callback {number} {type(callback).__name__}"
            if name.endswith("ProgressCallback") or callback in reporters:
                kept.refer_to(name, callback)
            else:
                kept.keep(name, callback)
        held_out = trainer.eval_dataset
        held_out = held_out.values() if isinstance(held_out, dict) else [held_out]
        loader = handler.train_dataloader
        objects["generators"] = self._loop.data_state(loader, trainer.data_collator, *held_out)
        return objects, kept

    def _save_to_disk(self, *arguments: Any, **options: Any) -> Any:
        self._has_saved = True
        return self._stock_save(*arguments, **options)

    def _save(self, loop: FrameType) -> None:
        self._place.first_step = self._first_step
        self._place.variables = frames.read(loop, _CARRIED)
        self._place.open_loaders = tuple(getattr(self._trainer, "_eval_dataloaders", ()))
        self._loop.save(vars(self._place), last=self._place.finished)
        self._has_saved = False

    def _resume(self, loop: FrameType) -> None:
        trainer = self._trainer
        self._loop.resume()
        frames.write(loop, self._place.variables)
        if self._place.generators:
            self._generators_file().write_bytes(self._place.generators)
            frames.write(loop, {"resume_from_checkpoint": str(self._folder)})
        # A loader with persistent workers draws a seed only when it is first opened.
        for name in self._place.open_loaders:
            is_named = isinstance(trainer.eval_dataset, dict) and name in trainer.eval_dataset
            if is_named or trainer.eval_dataset is not None:
                with generators.preserved():
                    iter(trainer.get_eval_dataloader(name if is_named else None).base_dataloader)
        # Some points of the checkpoint's own step are still to come, such as the run's totals.
        state = trainer.state
        for board in filter(lambda each: each.tb_writer, self._reporters("TensorBoard")):
            self._loop.purge_events(board.tb_writer, state.global_step)
            for entry in map(dict, state.log_history):
                if entry.pop("step") == state.global_step:
                    board.on_log(trainer.args, state, trainer.control, entry)
