"""State that belongs to the process, and that no variable holds."""

import functools
import operator
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from . import input_files
from .inventory import Inventory, label_of
from .script_code import ScriptCode
from .uses import Uses
from .watched import Position, Watched

# Under `torch.backends`. One may set those that follow it too.
_FLAGS = {
    "cudnn": "enabled deterministic benchmark allow_tf32",
    "mkldnn": "enabled deterministic",
    "opt_einsum": "enabled strategy",
    "quantized": "engine",
    "cuda.matmul": "allow_tf32 allow_fp16_accumulation allow_fp16_reduced_precision_reduction "
    "allow_bf16_reduced_precision_reduction",
}
_WITH_PRECISION = ["", ".cudnn", ".cudnn.conv", ".cudnn.rnn", ".cuda.matmul", ".mkldnn"]
_WITH_PRECISION += [".mkldnn.conv", ".mkldnn.rnn", ".mkldnn.matmul"]


class _Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


class Settings(Watched):
    """A checkpoint has those that differ from set-up's."""

    changed = True

    def __init__(self, settings: Mapping[str, _Setting]) -> None:
        self._settings = settings
        with warnings.catch_warnings():  # torch says once that a flag is deprecated
            warnings.simplefilter("ignore")
            self._initial = {name: _value_of(each) for name, each in settings.items()}

    def take(self) -> Any:
        now = ((name, _value_of(each)) for name, each in self._settings.items())
        return {name: value for name, value in now if value != self._initial[name]}

    def put(self, saved: Any, settle: Callable[[Any, Any], Any]) -> None:
        for name, each in self._settings.items():
            wanted = saved.get(name, self._initial[name])
            if wanted is not NotImplemented and wanted != _value_of(each):
                each.set(wanted)


def _value_of(setting: _Setting) -> object:
    """This torch may lack it. One of the older flags for TF32 raises if a newer contradicts it."""
    try:
        return setting.get()
    except (AttributeError, RuntimeError):
        return NotImplemented


def watch_settings(found: Inventory, code: ScriptCode, *, is_own_loop: bool) -> None:
    """Of the environment, those that the code names. Libraries set others, for this process."""
    codes = [each for each in code.codes if "environ" in each.co_names and is_own_loop]
    texts = {each for user in codes for each in user.co_consts if isinstance(each, str)}
    settings = {f"${name}": _variable(name) for name in texts if name.isidentifier()}
    settings |= _of_torch()
    if is_own_loop:  # a framework sets these itself, around each part of a step
        settings |= _modes()
    found.watched["settings of the process"] = Settings(settings)


def _variable(name: str) -> _Setting:
    def put(value: str | None) -> object:
        return os.environ.pop(name) if value is None else os.environ.update({name: value})

    return _Setting(functools.partial(os.environ.get, name), put)


def _attribute(owner: str, name: str) -> _Setting:
    get, get_owner = operator.attrgetter(f"{owner}.{name}"), operator.attrgetter(owner)
    return _Setting(lambda: get(torch), lambda value: setattr(get_owner(torch), name, value))


def _set_determinism(mode: int) -> None:
    torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1)


def _of_torch() -> Iterator[tuple[str, _Setting]]:
    cuda: Any = torch.backends.cuda
    yield "dtype", _Setting(torch.get_default_dtype, torch.set_default_dtype)
    yield "threads", _Setting(torch.get_num_threads, torch.set_num_threads)
    yield "denormals", _Setting(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal)
    yield (
        "determinism",
        _Setting(torch.get_deterministic_debug_mode, _set_determinism),
    )
    yield "matmul", _Setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        functions = getattr(cuda, f"{kernel}_sdp_enabled"), getattr(cuda, f"enable_{kernel}_sdp")
        yield f"{kernel} attention", _Setting(*functions)
    for owner, names in _FLAGS.items():
        for name in names.split():
            yield f"{owner}.{name}", _attribute(f"backends.{owner}", name)
    for owner in _WITH_PRECISION:
        yield f"precision{owner}", _attribute(f"backends{owner}", "fp32_precision")


def _modes() -> Iterator[tuple[str, _Setting]]:
    yield "gradients", _Setting(torch.is_grad_enabled, torch.set_grad_enabled)
    yield "device", _Setting(lambda: torch.get_default_device().type, torch.set_default_device)


def watch_descriptors(
    found: Inventory, code: ScriptCode, uses: Uses, integers: dict[str, int]
) -> None:
    if any("os" in each.co_names for each in code.codes):
        read = uses.descriptors
        numbers = {f"descriptor {each}": int(each) for each in read if each.isdecimal()}
        numbers |= {k: v for k, v in integers.items() if label_of(k) in read}
        for name, number in numbers.items():
            if file := input_files.of_descriptor(number):
                found.watched[f"descriptor {name}"], found.iterators[name] = Position(file), file
