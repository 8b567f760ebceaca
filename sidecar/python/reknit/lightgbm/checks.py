"""The settings and data sets with which LightGBM would silently train wrongly."""

import os
import weakref
from collections.abc import Mapping
from typing import Any

import lightgbm as lgb
from lightgbm.basic import _ConfigAliases

from .._core.errors import UsageError

Params = dict[str, Any]

_DATA = ("data", "data_parallel")
_VOTING = ("voting", "voting_parallel")
_PER_WORKER = ("num_threads", "verbosity", "bagging_seed", "gpu_platform_id", "gpu_device_id")

_binned_together: weakref.WeakSet[lgb.Dataset] = weakref.WeakSet()


def setting(params: Params, name: str, default: Any = None) -> Any:
    """Under any of its aliases."""
    values = (params.get(key) for key in (name, *_ConfigAliases.get_sorted(name)))
    return next((value for value in values if value is not None), default)


def word(params: Params, name: str, default: str) -> str:
    return str(setting(params, name, default)).strip().lower()


def is_on(params: Params, name: str) -> bool:
    return word(params, name, "false") in ("true", "+")


def is_voting(params: Params) -> bool:
    return word(params, "tree_learner", "data") in _VOTING


def common(params: Params) -> Params:
    """Those that all ranks must share."""
    free = _ConfigAliases.get(*_PER_WORKER)
    return {key: value for key, value in params.items() if key not in free}


def without_function(params: Params) -> Params:
    """As upstream tells LightGBM of a custom objective."""
    if not callable(setting(params, "objective")):
        return params
    return params | dict.fromkeys(_ConfigAliases.get("objective") & params.keys(), "none")


def distributed(given: Mapping[str, Any], size: int) -> Params:
    """A copy of the parameters that trains across `size` ranks, and repeats itself."""
    if not isinstance(given, Mapping):
        raise UsageError(f"params must be a dict, not a {type(given).__name__}")
    params = dict(given)
    _refuse_undistributed(params, size)
    defaults: Params = {"tree_learner": "data", "num_machines": size, "deterministic": True}
    if not is_on(params, "force_row_wise"):
        params["force_col_wise"] = True  # or else LightGBM times both, and their sums differ
    return params | {key: value for key, value in defaults.items() if setting(params, key) is None}


def _refuse_undistributed(params: Params, size: int) -> None:
    learner = word(params, "tree_learner", "data")
    if learner not in _DATA + _VOTING:
        raise UsageError(
            f"tree_learner={learner} does not train on the other ranks' rows: "
            'remove it, or use "data" or "voting"'
        )
    if word(params, "num_machines", str(size)) != str(size):
        raise UsageError(f"num_machines must be the job's size, {size}: remove it")
    if word(params, "device_type", "cpu") == "cuda":
        raise UsageError('device_type=cuda does not train across machines: use "cpu"')
    for name in ("machines", "machine_list_filename"):
        if setting(params, name):
            raise UsageError(f"{name} would bypass Reknit with LightGBM's own sockets: remove it")
    if is_on(params, "linear_tree"):
        raise UsageError("with linear_tree, LightGBM trains each rank alone: remove it")
    if setting(params, "cegb_penalty_feature_coupled") is not None:
        raise UsageError(
            "with cegb_penalty_feature_coupled, the ranks would choose different splits: remove it"
        )
    if size > 1 and setting(params, "auc_mu_weights") is not None:
        raise UsageError(
            "with auc_mu_weights, auc_mu needs raw scores, which LightGBM does not give out, so it "
            "cannot be computed over all ranks' rows: remove it"
        )
    if learner in _VOTING and is_on(params, "use_quantized_grad"):
        raise UsageError('voting cannot sum quantized gradients: use tree_learner="data"')


def note_constructed(datasets: list[lgb.Dataset]) -> None:
    """Those that a training has constructed may be used again."""
    for given in datasets:
        _binned_together.update(each for each in given.get_ref_chain() if each._handle is not None)


def check_datasets(params: Params, train_set: lgb.Dataset, valid_sets: list[lgb.Dataset]) -> None:
    for dataset in {link for given in (train_set, *valid_sets) for link in given.get_ref_chain()}:
        if dataset._handle is not None and dataset not in _binned_together:
            raise UsageError(
                "a Dataset has been constructed, so its bins come from this rank's rows alone: "
                "pass a fresh lgb.Dataset(...), and do not call construct()"
            )
        _refuse_undistributed((dataset.params or {}) | params, int(setting(params, "num_machines")))
    from_file = isinstance(train_set.data, str | os.PathLike)
    if from_file and setting((train_set.params or {}) | params, "pre_partition") is None:
        raise UsageError(
            "set pre_partition=True if each rank has its own file, or False if all read the same "
            "one: by default LightGBM would keep only a share of each file's rows"
        )
