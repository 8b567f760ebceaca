"""What the job says about trainers that misbehave."""

import re
import sys
import time

import pytest
from support.controls import Controls
from support.harness import BUILD, ENVIRONMENT, PATIENCE, reknit


def ranks_in(event):
    return [int(rank) for rank in re.findall(r"\d+", str(event["ranks"]))]


def test_stalled_names_the_ranks_that_have_not_reached_a_call(training):
    run = training(4)
    gates = [run.gate(worker, "step-4") for worker in (1, 3)]
    job = run.start(heartbeat_timeout="1500ms")
    for gate in gates:
        gate.reached()
    stalled = job.wait_for("stalled")
    calls = job.status(0)["calls"]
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


def test_a_difference_within_a_pod_is_reported(training):
    run = training(2)
    run.tell("1.1", "drift")
    job = run.start(processes=2)
    job.finish()
    assert {event["ranks"] for event in job.events("replicas_diverged")} == {"3"}


@pytest.mark.parametrize("part", ["array", "text", None])
def test_python_states_are_compared_by_their_values(start_job, part):
    """Equal ones differ in their pickles, by the order of their keys and by what is one object."""
    source = f"""
import collections, pickle
with reknit.init() as world:
    world.load_checkpoint()
    odd = world.rank == 3 and {part!r}
    weights = numpy.zeros(5) + (odd == "array")
    state = {{"a": weights, "b": numpy.ones(10)[::2], "empty": numpy.ones(0)}}
    state["names"] = set("abcdefgh")
    state["queue"] = collections.deque(["odd" if odd == "text" else "even"])
    if world.rank % 2:
        state["a"], state["b"] = pickle.loads(pickle.dumps(weights)), numpy.ones(5)
        state = dict(reversed(state.items()))
    state["self"] = state
    world.checkpoint(1, shared=state)
"""
    job = start_job(2, python(source), env=ENVIRONMENT, processes=2)
    job.finish()
    assert not job.events("trainer_lost")
    assert {event["ranks"] for event in job.events("replicas_diverged")} == (
        {"3"} if part else set()
    )


def python(source):
    return [sys.executable, "-c", f"import numpy, reknit\n{source}"]


def test_a_mismatch_of_long_names_shows_their_ends(start_job):
    source = """
with reknit.init() as world:
    world.barrier(name="model.encoder.layers.11.self_attention." + ["query", "value"][world.rank])
"""
    reason = start_job(2, python(source), env=ENVIRONMENT).failure()
    assert "attention.query" in reason
    assert "attention.value" in reason


def test_a_mismatch_of_long_values_shows_where_they_differ(start_job):
    source = """
import os
reknit.init(must_match={"config": "x" * 300 + os.environ["REKNIT_DIR"][-8:] + "y" * 300})
"""
    reason = start_job(2, python(source), env=ENVIRONMENT).failure()
    assert "xworker-0y" in reason
    assert "xworker-1y" in reason


def test_a_name_cannot_forge_a_line_or_steer_a_terminal(event_log, make_pods):
    source = r"""
import os
try:
    world = reknit.init()
    world.allreduce(numpy.ones(1 + world.rank), name="a\x1b[2J\x9b\nforged")
except reknit.Error:
    os._exit(70)
"""
    pods = make_pods(2)
    pods.command = python(source)
    env = ENVIRONMENT | {"REKNIT_LIBRARY": str(BUILD / "lib" / "libreknit.so")}
    started = [pods.start(index, env=env) for index in range(2)]
    assert [pod.launcher.wait(PATIENCE) for pod in started] == [70, 70]
    event_log.wait_for_text("reknit-exec: the ranks disagree")
    status = reknit("status", "--dir", started[0].directory).stdout
    for text in (event_log.output, status):
        assert r"a\u001b[2J\u009b\nforged" in text
        assert not {"\x1b", "\x9b"} & set(text)
        assert "\nforged" not in text


def test_the_logs_say_whom_the_job_waits_for(event_log, make_pods):
    pods = make_pods(2)
    pods.start(0)
    event_log.wait_for("waiting_for_workers", slots="1")
    event_log.wait_for_text("reknit-exec: The job is waiting for 1 of 2 workers (slot 1).")
    pods.start(1)
    pods.finish()
