"""Outages of the network, in which no process dies."""

import pytest
from support.controls import ENDLESS
from support.harness import poll_until
from support.network import OUTAGES, OWN_NETWORK, outage, packets_stopped


def test_a_short_outage_restarts_no_trainer(training):
    run = training(3, **ENDLESS)  # of which each could recover the job alone
    job = run.start_held_at("step-4", wrapper=OWN_NETWORK, heartbeat_timeout="30s")
    run.release()
    with outage(job, "reset, dials dropped"):
        poll_until(lambda: packets_stopped(job) >= 6, "dials to be repeated")
    run.finish()
    assert not job.events("peer_lost")


@pytest.mark.parametrize("kind", OUTAGES)
def test_an_outage_costs_no_copy_that_recovery_needs(training, kind):
    run = training(4)
    job = run.start_held_at("step-4", wrapper=OWN_NETWORK, heartbeat_timeout="1s", replicas=0)
    changes = len(job.events("leader_changed"))
    with outage(job, kind):
        run.release()
        job.wait_for("leader_changed", changes + 2 * run.workers)
        assert not job.events("trainer_result")
    run.finish()
    assert not job.events("peer_lost")


def test_an_outage_that_lasts_fails_the_job_at_the_rejoin_timeout(training):
    run = training(2)
    flags = {"heartbeat_timeout": "500ms", "rejoin_timeout": "4s", "replicas": 0}
    job = run.start_held_at("step-4", wrapper=OWN_NETWORK, **flags)
    with outage(job, "blackout"):
        job.wait_for("job_failed")
    run.release()
    assert "does not answer" in job.failure()
    assert not job.events("peer_lost")
