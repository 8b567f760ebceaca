"""What the tests of checkpoint-dir share."""

import json
import sys

from support.harness import ENVIRONMENT, TRAINERS_DIR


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
