"""PyTorch through Reknit: a torch.distributed backend, DDP, and the state that a restart needs."""

from ._ddp import DDP
from .backend.init import init
from .state.loop import State
from .state.variables.handles import stateless

__all__ = ["DDP", "State", "init", "stateless"]
