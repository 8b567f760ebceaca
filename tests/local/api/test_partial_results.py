"""A large result is copied out while its call still runs."""

import sys

from support.harness import ENVIRONMENT, TRAINERS_DIR


def test_what_was_copied_of_an_abandoned_call_is_replaced(start_job):
    command = [sys.executable, TRAINERS_DIR / "python/partial_result_trainer.py"]
    job = start_job(3, command, env=ENVIRONMENT, min_workers=2)
    job.finish()
    assert job.events("caught", seen=0b111, total=0b011)
    assert len(job.events("passed")) >= 2 and "AssertionError" not in job.output
