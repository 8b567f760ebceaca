"""Which attributes of a library's object, or of a data set, are safe to put back."""

import datetime
import dis
import enum
import functools
import io
import numbers
import pathlib
import re
from collections.abc import Container, Iterable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..adapters import GENERATORS
from .bytecode import attributes_of, stores_of
from .fingerprints import COLLECTIONS, SCALARS, hides_class
from .frames import FRAMEWORKS
from .iterators import is_iterator
from .watched import DATA

_VALUES: tuple[type, ...] = (
    *SCALARS,
    *GENERATORS,
    Tensor,
    nn.Module,
    np.ndarray,
    np.dtype,
    torch.dtype,
    torch.device,
)
_CONSTANTS: tuple[type, ...] = (
    enum.Enum,
    pathlib.PurePath,
    datetime.date,
    datetime.timedelta,
    numbers.Number,
    re.Pattern,
    frozenset,
    range,
    type,
    FunctionType,
    BuiltinFunctionType,
)
# Their objects have a `state_dict`, or nothing that training depends on.
_WITHOUT_TRAINING_STATE: tuple[str, ...] = ("logging", "reknit", "threading", "torch", "tqdm")
_WITHOUT_TRAINING_STATE += ("numpy.lib._npyio_impl", "numpy.lib.npyio", "pyarrow.parquet")
# Nor have the objects of these packages, whose pickles are not worth comparing.
_HARMLESS = {
    "logs": "aim clearml comet_ml dvclive loguru mlflow neptune neptune_scale structlog swanlab "
    "tensorboard tensorboardX trackio wandb",
    "displays": "cv2 imageio matplotlib rich visdom",
    "measurements": "_lsprof cProfile codecarbon nvtx opentelemetry prometheus_client psutil "
    "pyinstrument pynvml sentry_sdk",
    "tokenizers and processors": "regex sentencepiece tiktoken tokenizers transformers",
    "stores": "datasets dbm h5py lmdb safetensors shelve tarfile tempfile zipfile",
    "clients": "aiohttp azure boto3 botocore fsspec http httpx huggingface_hub psycopg psycopg2 "
    "pymongo pymysql redis requests sqlalchemy urllib3",
    "compiled code": "jax jaxlib numba onnxruntime triton",
    "plumbing": "accelerate asyncio cachetools concurrent filelock functools joblib "
    "multiprocessing os pathlib threadpoolctl typing",
}
HARMLESS_PACKAGES = {*_WITHOUT_TRAINING_STATE, *" ".join(_HARMLESS.values()).split()}
# These count as packages of their own. A transform's pickle would break its cached inverse.
_SUBPACKAGES = re.compile(
    r"torch\.distributions(?!\.transforms)|torch\.quasirandom"
    r"|numpy\.lib\.(_npyio_impl|npyio)|pyarrow\.parquet"
)
_MOST_PARTS = 1 << 12


def is_harmless(value: object) -> bool:
    return _package_of(type(value)) in HARMLESS_PACKAGES


def is_frameworks(value: object) -> bool:
    """A distribution or the like is not, though torch has it."""
    return _package_of(type(value)) in FRAMEWORKS


def is_metric(kind: type) -> bool:
    """torchmetrics' are layers whose state is in plain attributes, some of them private."""
    return any(_package_of(each) == "torchmetrics" for each in kind.__mro__)


def _package_of(kind: type) -> str:
    module = str(kind.__module__)
    return found[0] if (found := _SUBPACKAGES.match(module)) else module.partition(".")[0]


def is_plain(values: Iterable[Any], known: Container[int] | None = None) -> bool:
    """Whether they are only data, as a meter's attributes are, and a progress bar's are not.

    If the ids of what is `known` from set-up are given, the rest must have a pickle too.
    """
    pending, seen = [*values], set()
    for each in pending:  # which grows
        if known is not None and id(each) in known:
            continue
        if known is not None and type(each) is FunctionType and "<" in each.__qualname__:
            return False
        if hides_class(each) or isinstance(each, (*_VALUES, *_CONSTANTS)) or id(each) in seen:
            continue
        seen.add(id(each))
        if len(seen) > _MOST_PARTS:
            return False
        if isinstance(each, COLLECTIONS):
            items = each.values() if isinstance(each, dict) else each
            if len(items) > _MOST_PARTS:
                return False
            pending += items
        elif has_only_attributes(each):
            pending += vars(each).values()
        else:
            return False
    return True


def has_only_attributes(value: object) -> bool:
    """Whether all of it is in its `__dict__`, and none in a base class that is written in C."""
    kind = type(value)
    if isinstance(value, (*DATA, Optimizer, ModuleType, io.IOBase)) or is_iterator(value):
        return False
    if _package_of(kind) in _WITHOUT_TRAINING_STATE:
        return False
    return kind.__basicsize__ == _Empty.__basicsize__ and bool(kind.__dictoffset__)


class _Empty:
    pass


def used_by(kind: type, methods: Iterable[str]) -> tuple[set[str], set[str]]:
    """The attributes that these methods and those that they call refer to, and those they set."""
    pending, stored = [*methods], set()
    names = set(pending)
    for name in pending:  # which grows
        for member in (vars(base).get(name) for base in kind.__mro__):
            function = getattr(member, "fget", None) or getattr(member, "__wrapped__", member)
            if isinstance(function, FunctionType):
                instructions = dis.get_instructions(function)
                stored |= {each.argval for each in instructions if each.opname == "STORE_ATTR"}
                pending += attributes_of(function.__code__) - names
                names |= attributes_of(function.__code__)
    return names, stored


@functools.cache
def counters_of(kind: type) -> set[str]:
    """The attributes that its methods add to, which mark no cache."""
    bases = (each for each in kind.__mro__ if _package_of(each) != "torch")
    methods = (k for each in bases for k in vars(each).values() if type(k) is FunctionType)
    return {each.name for method in methods for each in stores_of(method.__code__) if each.is_count}


@functools.cache
def caches_of(kind: type) -> set[str]:
    """The attributes that a data set, sampler or layer may set by itself, as it does its work."""
    return used_by(kind, ["__getitem__", "__getitems__", "__len__", "__iter__", "forward"])[1]
