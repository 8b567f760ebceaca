"""Collectives and checkpoints that outlive a lost worker.

Start with `reknit.init`. The trainer's one duty: the calls after loading a checkpoint equal the
calls after making it.
"""

from ._errors import Error, JobFailedError, MismatchError, NoMemoryError, Restart, UsageError
from ._sampler import ElasticSampler
from ._session import Work
from ._world import Checkpoint, World, init

__version__ = "0.1.0"

__all__ = [
    "Checkpoint",
    "ElasticSampler",
    "Error",
    "JobFailedError",
    "MismatchError",
    "NoMemoryError",
    "Restart",
    "UsageError",
    "Work",
    "World",
    "init",
]
