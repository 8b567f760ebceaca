"""The fixtures that a suite's conftest.py imports."""

import subprocess

import pytest

from support.harness import EventLog, Job


def end(event_log):
    """pytest shows what is printed here only if the test failed."""
    try:
        event_log.close()
    finally:
        print(event_log.output)


@pytest.fixture
def event_log():
    """For processes that a test starts by hand."""
    event_log = EventLog()
    yield event_log
    end(event_log)


@pytest.fixture
def start_job(tmp_path_factory, request):
    """start_job(workers, command, env=None, **flags) gives a running Job."""

    def start(workers, command, **options):
        job = Job(tmp_path_factory.mktemp("job") / "run", workers, command, **options)
        request.addfinalizer(lambda: end(job))
        return job

    return start


@pytest.fixture
def with_tmpfs():
    """with_tmpfs(directory, size) gives a Job's wrapper, which mounts one for that job alone."""

    def wrapper(directory, size):
        script = 'mount -t tmpfs -o "size=$1" tmpfs "$0" && shift && exec "$@"'
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, directory, size]
        if subprocess.run([*command, "true"], capture_output=True).returncode != 0:
            pytest.skip("this user may not make a mount namespace")
        return command

    return wrapper
