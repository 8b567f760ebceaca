"""What the tests of checkpoint-dir share."""

import contextlib
import fcntl
import json
import os
import re
import sys
from pathlib import Path

from support.harness import BUILD, ENVIRONMENT, TRAINERS_DIR


def start_configured(start_job, directory, flags=None, env=None, **settings):
    """A job of configured.py, which saves every checkpoint that it can."""
    command = [sys.executable, TRAINERS_DIR / "python/configured.py", json.dumps(settings)]
    flags = {"checkpoint_dir": directory, "checkpoint_every": "0s", **(flags or {})}
    return start_job(2, command, env=ENVIRONMENT | (env or {}), **flags)


def saved_steps(directory):
    manifests = directory.glob("checkpoint-*/manifest.json")
    return sorted(int(path.parent.name.rpartition("-s")[2]) for path in manifests)


def contents(directory):
    return {path: path.read_bytes() for path in directory.glob("checkpoint-*/*")}


def expire_leases(directory):
    """As if the job that was killed had been so long ago."""
    for lease in directory.glob(".*.lease"):
        lease.unlink()


def may_hang(directory, *calls, **only):
    """The environment in which `hang` holds these calls up. See hung_disk.c."""
    chosen = {"disk": str(directory.resolve()), "calls": " ".join(calls), **only}
    env = {f"HUNG_{name.upper()}": value for name, value in chosen.items()}
    return env | {"LD_PRELOAD": str(BUILD / "tests/hung_disk.so")}


@contextlib.contextmanager
def hang(directory):
    lock = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)


def is_waited_for(directory):
    """Whether `hang` is holding a call up."""
    return re.search(rf"-> FLOCK .*:{directory.stat().st_ino} ", Path("/proc/locks").read_text())
