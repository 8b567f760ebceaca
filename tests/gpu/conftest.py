"""These tests run against the doubles or, with REKNIT_TEST_GPU=real, on a GPU."""

import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")

from libraries import ON_DOUBLES, REAL  # noqa: E402
from support.fixtures import with_tmpfs  # noqa: E402
from support.harness import Job  # noqa: E402

__all__ = ["with_tmpfs"]


def pytest_runtest_setup(item):
    if REAL and item.get_closest_marker("doubles"):
        pytest.skip("it controls the doubles")
    if not REAL and item.get_closest_marker("hardware"):
        pytest.skip("it needs a real GPU")


class Bench:
    """One job of a trainer without torch, and the files that control it and the doubles."""

    def __init__(self, directory):
        self.directory = directory
        self.job = None

    def set(self, *names):
        for name in names:
            (self.directory / name).touch()

    def clear(self, *names):
        for name in names:
            (self.directory / name).unlink()

    def start(self, trainer, workers, env=None, script="device_trainers.py", **flags):
        libraries = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        if not REAL:
            libraries = ON_DOUBLES
        env = {"DOUBLE_DIR": str(self.directory), **libraries, **(env or {})}
        command = [sys.executable, Path(__file__).with_name(script), trainer]
        self.job = Job(self.directory / "run", workers, command, env, **flags)
        return self.job


@pytest.fixture
def bench(tmp_path_factory):
    made = Bench(tmp_path_factory.mktemp("gpu"))
    yield made
    if made.job:
        try:
            made.job.close()
        finally:
            print(made.job.output)
        assert not made.job.events("double_misused")
