import pytest

pytest.register_assert_rewrite("harness")

from harness import Job  # noqa: E402


@pytest.fixture
def start_job(tmp_path_factory, request):
    """start_job(workers, command, env=None, **flags) gives a running Job."""

    def end(job):
        """pytest shows what is printed here only if the test failed."""
        try:
            job.close()
        finally:
            print(job.output)

    def start(workers, command, **options):
        job = Job(tmp_path_factory.mktemp("job") / "run", workers, command, **options)
        request.addfinalizer(lambda: end(job))
        return job

    return start
