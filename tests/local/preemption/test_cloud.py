"""Notices from a cloud's metadata service, which here is a stand-in on loopback."""

import pytest
from support.harness import PATIENCE, poll_until
from support.metadata import Metadata
from support.steering import ENDLESS, check_no_step_repeated


@pytest.fixture
def metadata():
    service = Metadata()
    yield service
    service.close()


@pytest.mark.parametrize("cloud", ["aws", "gcp", "azure"])
def test_a_clouds_notice_leads_to_a_hand_over(story, make_pods, metadata, cloud):
    pods = make_pods(2, **ENDLESS)
    _, doomed, _ = pods.start_training(3, special={1: metadata.options(cloud)})
    metadata.announce(120)
    assert doomed.launcher.wait(PATIENCE) == 75
    pods.finish()
    assert story.events("preemption_notice", pod="worker-1", source=cloud)
    assert story.events("handed_over", slot=1, to="worker-2")
    check_no_step_repeated(story, 1)


@pytest.mark.parametrize("spares", [0, 1])
def test_nothing_follows_a_notice_that_is_withdrawn(story, make_pods, metadata, spares):
    pods = make_pods(2, **ENDLESS)
    set_up = pods.controls.gate(2, "setup")
    started = pods.start_training(2 + spares, special={1: metadata.options("azure")})
    metadata.announce(900)
    story.wait_for("preemption_notice", pod="worker-1", source="azure")
    if spares:
        set_up.reached()
    metadata.withdraw()
    story.wait_for("notice_withdrawn", pod="worker-1")
    poll_until(lambda: started[1].status()["notice"] == "", "the notice to leave the status")
    if spares:
        poll_until(lambda: started[2].status()["role"] == "spare", "the understudy's dismissal")
        set_up.open()
        started[2].wait_as_spare()
    pods.finish()
    assert story.events("trainer_result", pod="worker-1", rank=1)
    assert len(story.events("trainer_loaded")) == 2
    assert not story.events("handed_over")
    assert not story.events("peer_lost")


@pytest.mark.parametrize(
    ("cloud", "fault"), [("azure", "hang"), ("gcp", 404), ("aws", 404), ("aws", 401)]
)
def test_a_broken_service_holds_nothing_up(story, make_pods, metadata, cloud, fault):
    metadata.fault = fault
    pods = make_pods(2, **ENDLESS)
    _, doomed, _ = pods.start_training(3, **metadata.options(cloud))
    complaint = story.wait_for("cloud_notices_unavailable", pod="worker-1", cloud=cloud)
    assert ("Timeout" if fault == "hang" else str(fault)) in complaint["error"]
    assert doomed.stop_hook().wait(PATIENCE) == 0
    assert doomed.launcher.wait(PATIENCE) == 75
    pods.finish()
    assert {event["source"] for event in story.events("preemption_notice")} == {"prestop"}
    assert len(story.events("cloud_notices_unavailable", pod="worker-1")) == 1
    check_no_step_repeated(story, 1)


def test_start_up_does_not_wait_for_azures_slow_first_answer(story, make_pods, metadata):
    """That request is given two minutes."""
    metadata.fault, metadata.faulty_path = "hang", "/metadata/scheduledevents"
    pods = make_pods(2, **ENDLESS)
    pods.start_training(2, **metadata.options("azure"))
    poll_until(lambda: metadata.refusals == 2, "both sidecars to ask")
    pods.finish()
    assert not story.events("cloud_notices_unavailable")
