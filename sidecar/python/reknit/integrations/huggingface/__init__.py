"""Hugging Face's Trainer."""

import contextlib
import functools
import importlib
import inspect
import os
import re
import sys
from types import ModuleType
from typing import Any
from unittest import mock

from ..._launch import reports
from .. import joining
from ..loop import FrameworkLoop, do_without_replay, history, is_repeating_earlier_runs
from ..runs import repeated_appends
from .run import LOOP_VARIABLES, Run, is_reporter

_OLDEST = (4, 57)  # some before it drop batches at the end of an epoch
_SHARDING = ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP", "ACCELERATE_USE_MEGATRON_LM")
_UNSERVED_ARGUMENTS = ("deepspeed", "fsdp", "parallelism_config", "auto_find_batch_size")


def patch_arguments(module: ModuleType) -> None:
    """TrainingArguments is where the process group is made."""
    repeated_appends.in_set_up.start()
    stock = module.TrainingArguments.__post_init__

    @functools.wraps(stock)
    def post_init(arguments: Any) -> None:
        trainer = importlib.import_module("transformers.trainer").Trainer
        joining.join(served=_has_known_loop(trainer) and _is_plain_ddp(arguments))
        stock(arguments)

    module.TrainingArguments.__post_init__ = post_init


def keep_undo_log_off_the_hub() -> None:
    """It is in an `output_dir` that is a volume's root, which `push_to_hub` lists in a thread."""
    utilities = importlib.import_module("huggingface_hub.utils")
    getattr(utilities, "DEFAULT_IGNORE_PATTERNS", []).append(".reknit-*/*")


def patch_trainer(module: ModuleType) -> None:
    keep_undo_log_off_the_hub()
    stock, stock_log = module.Trainer.train, module.CallbackHandler.on_log

    @functools.wraps(stock)
    def train(trainer: Any, resume_from_checkpoint: Any = None, *rest: Any, **options: Any) -> Any:
        runs = history()
        if not (runs and runs.enter_run(trainer.args.output_dir) and _is_served(trainer)):
            return stock(trainer, resume_from_checkpoint, *rest, **options)
        with contextlib.ExitStack() as changes:
            loop = FrameworkLoop(changes)
            folder = Run(module, trainer, loop, changes).folder_to_resume(resume_from_checkpoint)
            result = stock(trainer, folder, *rest, **options)
        return loop.leave(result)

    @functools.wraps(stock_log)
    def on_log(handler: Any, *arguments: Any, **options: Any) -> Any:
        if not is_repeating_earlier_runs():
            return stock_log(handler, *arguments, **options)
        others = [each for each in handler.callbacks if not is_reporter(each)]
        with mock.patch.object(handler, "callbacks", others):
            return stock_log(handler, *arguments, **options)

    module.Trainer.train, module.CallbackHandler.on_log = train, on_log


def _has_known_loop(trainer: type) -> bool:
    """Any other script is left to its own backend."""
    release = tuple(map(int, re.findall(r"\d+", sys.modules["transformers"].__version__)[:2]))
    loop = getattr(trainer, "_run_epoch", None) or getattr(trainer, "_inner_training_loop", None)
    code = getattr(loop and inspect.unwrap(loop), "__code__", None)
    if release < _OLDEST or code is None:
        return False
    calls = {"get_batch_samples", "on_epoch_end", "_maybe_log_save_evaluate"}
    return calls <= {*code.co_names} and {*code.co_varnames, *code.co_cellvars} >= LOOP_VARIABLES


def _is_plain_ddp(arguments: Any) -> bool:
    return not (
        any(getattr(arguments, name, None) for name in _UNSERVED_ARGUMENTS)
        or any(os.environ.get(name, "").lower() == "true" for name in _SHARDING)
    )


def _is_served(trainer: Any) -> bool:
    if not (_has_known_loop(type(trainer)) and _is_plain_ddp(trainer.args)):
        do_without_replay("sharding, auto_find_batch_size or a Trainer with a loop of its own")
        return False
    context = joining.joined()
    if context and trainer.accelerator.num_processes != context.world.size:
        reports.fail_job(
            f"Trainer would train alone on each of the {context.world.size} ranks: on machines "
            "with no GPU, pass use_cpu=True to TrainingArguments"
        )
    return True
