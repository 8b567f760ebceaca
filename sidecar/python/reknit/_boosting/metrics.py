"""What both frameworks need to make a metric that of all ranks' rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.errors import MismatchError, UsageError
from .._core.world import World
from .training import name_of

Fields = Mapping[str, NDArray[Any] | None]  # such as the labels, with None for one that is not set


def gather_parts(world: World, names: list[Any], parts: list[Any]) -> list[tuple[Any, ...]]:
    """Given this rank's part of each named result, returns all ranks' parts of each."""
    by_rank: list[Any] = world.allgather_object((names, parts))
    for rank, (theirs, _) in enumerate(by_rank):
        if theirs != by_rank[0][0]:
            raise MismatchError(
                f"rank 0 evaluates {by_rank[0][0]}, but rank {rank} evaluates {theirs}"
            )
    return list(zip(*(theirs for _, theirs in by_rank), strict=True))


def weighted_mean(parts: Sequence[tuple[float, float]]) -> float:
    """Each part is a value and its weight. Equal values keep their bits."""
    values, weights = zip(*([part for part in parts if part[1]] or parts), strict=True)
    return float(values[0] if len(set(values)) == 1 else np.average(values, weights=weights))


def wants_local_rows(metric: Callable[..., Any]) -> bool:
    """Also if it is inside the wrapper of a scikit-learn class."""
    inner = getattr(metric, "func", None), getattr(metric, "__wrapped__", None)
    return any(getattr(each, "local_rows", False) for each in (metric, *inner))


def call_on_all_rows(
    world: World,
    metric: Callable[..., Any],
    predictions: NDArray[Any],
    fields: Fields,
    as_data_set: Callable[[Fields], object],
) -> Any:
    """Nothing is known of a custom metric, so it gets every rank's rows, in the order of ranks."""
    by_rank: list[Any] = world.allgather_object((predictions, fields))
    predictions = np.concatenate([theirs for theirs, _ in by_rank])
    joined: dict[str, NDArray[Any] | None] = {}
    for name in fields:
        parts = [theirs[name] for _, theirs in by_rank if theirs[name] is not None]
        if 0 < len(parts) < sum(len(theirs) > 0 for theirs, _ in by_rank):
            raise MismatchError(f"only some ranks have given a validation set its {name}")
        joined[name] = np.concatenate(parts) if parts else None
    try:
        return metric(predictions, as_data_set(joined))
    except (ValueError, IndexError, AttributeError) as error:
        raise UsageError(
            f"the metric {name_of(metric)} failed on the {len(predictions)} rows of all ranks "
            f"({error}). If it must have this rank's alone, set its attribute `local_rows = True`"
        ) from error
