"""The slow imports that libraries put off until a script runs, which a template makes ahead.

The trainer notes each as it makes it, so that a template imports nothing that would not be used.
"""

import importlib
import json
import mmap
import os
import random
import re
import sys
import time
from types import FunctionType
from typing import Any, NoReturn

# Seconds after the trainer's own import. Its start-up, and a short job, keep the cores.
DELAY = 10

_SLOW = re.compile(r"torch\._dynamo|transformers\.(modeling_utils|models\.\w+\.modeling_\w+)")
_CUDA_CALLS = ("_cuda_getDeviceCount", "_cuda_init")


def namespace(module: object) -> dict[str, Any]:
    """Without waking a module that loads itself on first use."""
    return object.__getattribute__(module, "__dict__") if isinstance(module, type(sys)) else {}


class Notes:
    """Lines of JSON in memory that a trainer shares with its template."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, 1 << 20)
        self._writer = os.getpid()
        self._packages: set[str] = set()
        self._read = 0

    def close(self) -> None:
        self._memory.close()

    def on_fork(self) -> None:
        self._packages = {"torch", "transformers"} & sys.modules.keys()

    def add(self, name: str) -> None:
        package = name.partition(".")[0]
        if package not in self._packages or not _SLOW.fullmatch(name):
            return
        if os.getpid() != self._writer or _is_patched(package):
            self._packages.clear()
            return
        line = json.dumps([time.monotonic() + DELAY, name, dict(os.environ)]).encode() + b"\n"
        if self._memory.tell() + len(line) <= len(self._memory):
            self._memory.write(line)

    def import_one(self) -> bool:
        """In the template. Returns whether one was due."""
        if not self._memory[self._read] or (end := self._memory.find(b"\n", self._read)) < 0:
            return False
        due, name, environment = json.loads(self._memory[self._read : end])
        if time.monotonic() < due:
            return False
        self._read = end + 1
        if name not in sys.modules:
            _import(name, environment)
        return True


def _is_patched(package: str) -> bool:
    """By the script. An early import could bind a name to what the script will replace."""
    values = [
        value
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] == package
        for value in list(namespace(module).values())
    ]
    files = {value.__code__.co_filename for value in values if type(value) is FunctionType}
    homes = {str(value.__module__) for value in values if issubclass(type(value), type)}
    files |= {namespace(sys.modules.get(home)).get("__file__") or "<" for home in homes}
    stock = ("<", os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__)))
    return any("-packages/" not in file and not file.startswith(stock) for file in files)


def _generators() -> object:
    of_numpy = sys.modules["numpy"].random.get_state()
    of_torch = sys.modules["torch"].get_rng_state().tolist()
    return random.getstate(), of_numpy[1].tolist(), of_numpy[2:], of_torch


def _refuse_gpu() -> NoReturn:
    os._exit(1)  # the importer might catch an exception


def _set_environment(variables: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)


def _import(name: str, environment: dict[str, str]) -> None:
    """With the variables that the trainer had at that import."""
    own, generators, binding = dict(os.environ), _generators(), vars(sys.modules["torch"]._C)
    cuda = {call: binding[call] for call in _CUDA_CALLS if call in binding}
    binding.update(dict.fromkeys(cuda, _refuse_gpu))
    _set_environment(environment)
    importlib.import_module(name)
    _set_environment(own | dict(os.environ.items() - environment.items()))
    binding.update(cuda)
    if _generators() != generators:
        raise RuntimeError(f"{name} draws random numbers, so it must follow the script's seed")
