"""A plain Accelerate script, which has called reknit.torch.init() and has State around its loop."""

import functools
import sys
from types import ModuleType
from typing import Any

import torch.distributed as dist

from .._launch import reports
from . import joining


def patch_accelerator(module: ModuleType) -> None:
    stock_init, stock_prepare = module.Accelerator.__init__, module.Accelerator.prepare_data_loader

    @functools.wraps(stock_init)
    def init(accelerator: Any, *arguments: Any, **options: Any) -> None:
        is_first = dist.is_initialized() and not joining.joined()
        if is_first:
            joining.join(served=True)
        stock_init(accelerator, *arguments, **options)
        if is_first and joining.joined() and accelerator.num_processes != dist.get_world_size():
            reports.fail_job(
                "Accelerate would train alone on each rank: on machines with no GPU, pass cpu=True "
                "to Accelerator"
            )

    @functools.wraps(stock_prepare)
    def prepare(*arguments: Any, **options: Any) -> Any:
        """Ranks shuffle alike from here on, so that `state.batches` needs no broadcast."""
        loader = stock_prepare(*arguments, **options)
        generator = getattr(loader, "synchronized_generator", None)
        if joining.joined() and generator is not None and loader.rng_types:
            sys.modules["accelerate.utils"].synchronize_rng_states(["generator"], generator)
        return loader

    module.Accelerator.__init__, module.Accelerator.prepare_data_loader = init, prepare
