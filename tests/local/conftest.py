import functools

import pytest

pytest.register_assert_rewrite("support")

from support.controls import Controls, Training, result_of  # noqa: E402
from support.fixtures import end, event_log, start_job, with_tmpfs  # noqa: E402
from support.harness import Job  # noqa: E402
from support.pods import Pods  # noqa: E402

__all__ = ["event_log", "start_job", "with_tmpfs"]


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """undisturbed(workers, **arguments) gives the hash of trainer.c when nothing goes wrong."""

    def plain(workers, steps=8, large=250001, local=1024, **_):
        """The other arguments have no bearing on the hash."""
        return run(workers, steps=steps, large=large, local=min(local, 1024))

    @functools.cache
    def run(workers, **arguments):
        directory = tmp_path_factory.mktemp("undisturbed")
        command = Controls(directory / "controls").command(**arguments)
        job = Job(directory / "run", workers, command)
        try:
            assert job.wait() == 0, job.output
        finally:
            job.close()
        assert len(job.events("trainer_started")) == workers, job.output
        return result_of(job, workers)

    return plain


@pytest.fixture
def training(tmp_path_factory, undisturbed):
    """training(workers, **arguments) gives a Training that has yet to be started."""
    made = []

    def make(workers, **arguments):
        expected = functools.partial(undisturbed, workers, **arguments)
        made.append(Training(tmp_path_factory.mktemp("job"), workers, arguments, expected))
        return made[-1]

    yield make
    for one in made:
        if one.job:
            end(one.job)
        one.release()


@pytest.fixture(scope="session")
def undisturbed_ranks(tmp_path_factory):
    @functools.cache
    def run(kind, workers, processes, large, steps):
        arguments = {"large": large, "steps": steps}
        plain = kind(tmp_path_factory.mktemp("plain"), workers, processes, arguments, None)
        job = plain.start()
        try:
            result = plain.result()
            assert not job.events("trainer_lost")
            return result
        finally:
            end(job)

    return run


@pytest.fixture
def make_ranks(tmp_path_factory, undisturbed_ranks, request):
    """make_ranks(kind, workers, processes, **arguments) gives Ranks that have yet to be started."""

    def make(kind, workers, processes, **arguments):
        shape = kind, workers, processes, arguments["large"]
        expected = functools.partial(undisturbed_ranks, *shape)
        run = kind(tmp_path_factory.mktemp("job"), workers, processes, arguments, expected)
        request.addfinalizer(run.release)
        request.addfinalizer(lambda: run.job and end(run.job))
        return run

    return make


@pytest.fixture
def credentials(start_job):
    """The directory of those of a job that does nothing."""
    idle = start_job(1, ["sleep", "600"])
    idle.wait_for("worker_started")
    return idle.directory / "credentials"


@pytest.fixture
def make_pods(event_log, credentials, tmp_path, undisturbed):
    """make_pods(workers, **arguments) gives Pods of trainer.c, none of them started."""

    def make(workers, **arguments):
        expected = functools.partial(undisturbed, workers, **arguments)
        return Pods(event_log, tmp_path, credentials, workers, arguments, expected)

    return make
