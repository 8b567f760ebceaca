"""What the job says about trainers that misbehave."""

import re
import time

import pytest
from support.harness import reknit
from support.steering import Controls


def ranks_in(event):
    return [int(rank) for rank in re.findall(r"\d+", str(event["ranks"]))]


def test_stalled_names_the_ranks_that_have_not_reached_a_call(training):
    run = training(4)
    gates = [run.gate(worker, "step-4") for worker in (1, 3)]
    job = run.start(heartbeat_timeout="1500ms")
    for gate in gates:
        gate.reached()
    calls = job.status(0)["calls"]
    stalled = job.wait_for("stalled")
    assert (ranks_in(stalled), stalled["call"]) == ([1, 3], calls)
    run.finish()
    assert len(job.events("stalled", pod=stalled["pod"], ranks=stalled["ranks"])) == 1


@pytest.mark.thorough
def test_a_slow_replay_that_moves_is_no_stall(training):
    run = training(2, steps=14, every=100, large=1001)
    job = run.start_held_at("step-12", heartbeat_timeout="1500ms")
    slow_steps = [run.gate(1, f"step-{step}") for step in range(1, 12)]
    run.kill_trainer(1)
    run.controls.gates[0].open()
    for gate in slow_steps:
        gate.reached()
        time.sleep(1.2)  # in all, well over the 9 s that make a stall
        assert job.status(0)["running"]
        gate.open()
    run.finish(restarted=[1])
    assert not job.events("stalled")


def test_shared_checkpoints_that_differ_are_reported(training):
    run = training(3)
    job = run.start_held_at("step-4")
    assert not job.events("replicas_diverged")
    run.tell(2, "drift")
    run.finish()
    reports = job.events("replicas_diverged")
    assert reports
    assert all((ranks_in(report), report["step"]) == ([2], 6) for report in reports)


@pytest.mark.parametrize("lost", ["trainer", "worker"])
@pytest.mark.parametrize(("verify", "changed"), [(True, True), (True, False), (False, True)])
def test_verify_replay_finds_an_input_that_differs(training, lost, verify, changed):
    run = training(3)
    job = run.start_held_at("step-5", verify_replay=verify)
    if changed:
        run.tell(1, "change-replayed-input")
    run.kill(1, lost)
    if verify and changed:
        assert "input" in job.wait_for("rolled_back")["message"]
        run.finish(restarted=range(3))
    else:
        job.wait_for("replay_done", pod="worker-1")
        run.finish(restarted=[1])


def test_trace_logs_every_call(training):
    run = training(2)
    job = run.start_held_at("step-5", trace=True)
    run.kill_trainer(1)
    run.finish(restarted=[1])
    steady = job.events("call", rank=0)
    assert {call["mode"] for call in steady} == {"live"}
    assert [call["position"] for call in steady] == list(range(len(steady)))
    assert len(steady) == 4 + 8 * 4 + 2 + 2  # set-up, steps, checkpoints, and the end
    assert all("trainer+0x" in call["site"] for call in steady)
    assert "op=avg" in steady[4]["signature"]
    replayed = job.events("call", rank=1, mode="replayed")
    assert len(replayed) == 4 + 2 * 4
    for call in replayed[:3] + replayed[4:]:
        original = steady[call["position"]]
        assert (call["signature"], call["site"]) == (original["signature"], original["site"])


def test_a_switch_stands_alone(tmp_path):
    command = Controls(tmp_path / "controls").command(steps=1)
    traced = reknit("run", "-n1", "--verify-replay", "--trace", *command)
    assert traced.returncode == 0
    assert "mode=live" in traced.stderr
    assert "mode=live" not in reknit("run", "-n1", "--trace", "off", *command).stderr
