"""PyTorch through Reknit: a torch.distributed backend, DDP, and the state that a restart needs."""

from ._ddp import DDP
from ._init import init
from ._state import State

__all__ = ["DDP", "State", "init"]
