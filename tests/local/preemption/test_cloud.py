"""Notices from a cloud's metadata service, which here is a stand-in on loopback."""

import pytest
from support.controls import ENDLESS, check_no_step_repeated
from support.harness import PATIENCE, poll_until
from support.metadata import Metadata


@pytest.fixture
def metadata():
    service = Metadata()
    yield service
    service.close()


@pytest.mark.parametrize("cloud", ["aws", "gcp", "azure"])
def test_a_clouds_notice_leads_to_a_hand_over(event_log, make_pods, metadata, cloud):
    pods = make_pods(2, **ENDLESS)
    _, doomed, _ = pods.start_training(3, special={1: metadata.options(cloud)})
    metadata.announce(120)
    assert doomed.launcher.wait(PATIENCE) == 75
    pods.finish()
    assert event_log.events("preemption_notice", pod="worker-1", source=cloud)
    assert event_log.events("handed_over", slot=1, to="worker-2")
    check_no_step_repeated(event_log, 1)


@pytest.mark.parametrize("spares", [0, 1])
def test_nothing_follows_a_notice_that_is_withdrawn(event_log, make_pods, metadata, spares):
    pods = make_pods(2, **ENDLESS)
    set_up = pods.controls.gate(2, "setup")
    started = pods.start_training(2 + spares, special={1: metadata.options("azure")})
    metadata.announce(900)
    event_log.wait_for("preemption_notice", pod="worker-1", source="azure")
    if spares:
        set_up.reached()
    metadata.withdraw()
    event_log.wait_for("notice_withdrawn", pod="worker-1")
    poll_until(lambda: started[1].status()["notice"] == "", "the notice to leave the status")
    if spares:
        poll_until(lambda: started[2].status()["role"] == "spare", "the understudy's dismissal")
        set_up.open()
        started[2].wait_as_spare()
    pods.finish()
    assert event_log.events("trainer_result", pod="worker-1", rank=1)
    assert len(event_log.events("trainer_loaded")) == 2
    assert not event_log.events("handed_over")
    assert not event_log.events("peer_lost")


@pytest.mark.parametrize(
    ("cloud", "fault"), [("azure", "hang"), ("gcp", 404), ("aws", 404), ("aws", 401)]
)
def test_a_broken_service_holds_nothing_up(event_log, make_pods, metadata, cloud, fault):
    metadata.fault = fault
    pods = make_pods(2, **ENDLESS)
    _, doomed, _ = pods.start_training(3, **metadata.options(cloud))
    complaint = event_log.wait_for("cloud_notices_unavailable", pod="worker-1", cloud=cloud)
    assert ("Timeout" if fault == "hang" else str(fault)) in complaint["error"]
    assert doomed.stop_hook().wait(PATIENCE) == 0
    assert doomed.launcher.wait(PATIENCE) == 75
    pods.finish()
    assert {event["source"] for event in event_log.events("preemption_notice")} == {"prestop"}
    assert len(event_log.events("cloud_notices_unavailable", pod="worker-1")) == 1
    check_no_step_repeated(event_log, 1)


def test_start_up_does_not_wait_for_azures_slow_first_answer(event_log, make_pods, metadata):
    """That request is given two minutes."""
    metadata.fault, metadata.faulty_path = "hang", "/metadata/scheduledevents"
    pods = make_pods(2, **ENDLESS)
    pods.start_training(2, **metadata.options("azure"))
    poll_until(lambda: metadata.refusals == 2, "both sidecars to ask")
    pods.finish()
    assert not event_log.events("cloud_notices_unavailable")
