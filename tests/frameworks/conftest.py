import sys

import pytest

pytest.register_assert_rewrite("support")

from support import faults, preloaded  # noqa: E402
from support.fixtures import event_log, start_job  # noqa: E402
from support.harness import EventLog  # noqa: E402

__all__ = ["event_log", "start_job"]

# Otherwise a large model spends most of a step in page faults.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}


@pytest.fixture(scope="session")
def torch_server(tmp_path_factory):
    path = tmp_path_factory.mktemp("torch") / "socket"
    event_log = EventLog()
    try:
        event_log.spawn(
            [sys.executable, "-m", preloaded.__name__, "serve", path], KEEP_FREED_MEMORY
        )
        event_log.wait_for("preloaded")
        yield path
    finally:
        event_log.close()


@pytest.fixture
def start_with_faults(start_job, torch_server, tmp_path_factory):
    """Starts a job of a preloaded script. Each of `planned` is the arguments of faults.plan."""

    def start(workers, script, planned=(), env=None, **flags):
        directory = tmp_path_factory.mktemp("faults")
        paths = [faults.plan(directory, *fault) for fault in planned]
        command = [sys.executable, "-S", preloaded.__file__, "run", torch_server, *script]
        job = start_job(workers, command, env={"FAULTS": str(directory), **(env or {})}, **flags)
        job.faults = paths
        return job

    return start
