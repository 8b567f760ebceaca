"""Starts the scripts of tests/trainers/unchanged, on Gloo or as a job."""

import sys

import pytest
from support import faults, preloaded
from support.harness import EventLog, free_port
from support.unchanged_jobs import QUIET, SCRIPTS

MODULES = ["transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "peft"]
MODULES += ["lightning.pytorch", "pytorch_lightning", "torch.utils.tensorboard"]


@pytest.fixture(scope="session")
def forked(tmp_path_factory):
    path = tmp_path_factory.mktemp("frameworks") / "socket"
    event_log = EventLog()
    try:
        event_log.spawn([sys.executable, "-m", preloaded.__name__, "serve", path, *MODULES], QUIET)
        event_log.wait_for("preloaded")
        yield [sys.executable, "-S", preloaded.__file__, "run", path]
    finally:
        event_log.close()


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def gloo(forked, folder, tmp_path):
    def run(script, features):
        port = free_port()
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "FAULTS": str(tmp_path)}
        env |= {"WORLD_SIZE": "2", "NODES": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        features = features.replace("+spawn", "")  # which Reknit runs as plain DDP
        event_log = EventLog()
        try:
            ranks = [
                event_log.spawn(
                    [*forked, SCRIPTS / script, folder, features],
                    {**QUIET, **env, "RANK": rank, "NODE_RANK": rank},
                )
                for rank in "01"
            ]
            event_log.wait_for_silence()
            assert [rank.wait() for rank in ranks] == [0, 0], event_log.output
        finally:
            event_log.close()
        return event_log

    return run


@pytest.fixture
def train(start_job, forked, folder, tmp_path_factory):
    def start(script, features, planned=(), workers=2, env=None, launcher=(), **flags):
        directory = tmp_path_factory.mktemp("faults")
        paths = [faults.plan(directory, *fault) for fault in planned]
        command = [
            *(launcher or [*forked, SCRIPTS / "hooked.py"]),
            SCRIPTS / script,
            folder,
            features,
        ]
        env = {**QUIET, "FAULTS": str(directory), "NODES": str(workers), **(env or {})}
        job = start_job(workers, command, env=env, **flags)
        job.faults = paths
        return job

    return start
