"""reknit-exec, by itself and under a sidecar."""

import os
import signal
import subprocess

import pytest
from support import procfs
from support.controls import ENDLESS
from support.harness import PATIENCE, REKNIT_EXEC, poll_until


def launch(event_log, directory, script):
    return event_log.spawn([REKNIT_EXEC, "--", "sh", "-c", script], {"REKNIT_DIR": str(directory)})


def test_it_needs_no_shared_library():
    assert b"/ld-linux" not in REKNIT_EXEC.read_bytes()[:4096]


@pytest.mark.parametrize("arguments", [[], ["--"], ["--frobnicate", "true"], ["--notice"]])
def test_usage_errors(arguments):
    answer = subprocess.run([REKNIT_EXEC, *arguments], capture_output=True, timeout=PATIENCE)
    assert answer.returncode == 2
    assert answer.stderr.startswith(b"Usage")


def test_without_a_sidecar_even_a_clean_exit_asks_for_a_restart(event_log, tmp_path):
    assert launch(event_log, tmp_path, "echo ran").wait(PATIENCE) == 75
    event_log.wait_for_text("no sidecar")
    assert event_log.lines.count("ran") == 1


def test_signals_are_forwarded_and_a_stopped_trainer_does_not_count_as_complete(
    event_log, tmp_path
):
    traps = "for s in HUP USR1; do trap \"echo got $s\" $s; done; trap 'echo bye; exit 0' TERM"
    process = launch(event_log, tmp_path, traps + "; echo ready; while :; do sleep 0.05; done")
    event_log.wait_for_text("ready")
    for name in ("HUP", "USR1"):
        process.send_signal(signal.Signals[f"SIG{name}"])
        event_log.wait_for_text(f"got {name}")
    process.terminate()
    assert process.wait(PATIENCE) == 75
    event_log.wait_for_text("bye")


@pytest.mark.parametrize(
    ("arguments", "variable", "named"),
    [
        (["--notice", "soon"], "", '--notice is "soon"'),
        (["true"], "-1", 'REKNIT_NOTICE_MS is "-1"'),
    ],
)
def test_a_period_that_is_no_number(event_log, tmp_path, arguments, variable, named):
    environment = {"REKNIT_DIR": str(tmp_path), "REKNIT_NOTICE_MS": variable}
    assert event_log.spawn([REKNIT_EXEC, *arguments], environment).wait(PATIENCE) == 2
    event_log.wait_for_text(named)


def test_the_hook_does_not_wait_for_a_sidecar_that_is_absent(event_log, tmp_path):
    hook = event_log.spawn([REKNIT_EXEC, "--notice=3600000"], {"REKNIT_DIR": str(tmp_path)})
    assert hook.wait(PATIENCE) == 0
    event_log.wait_for_text("no sidecar")


def test_a_frozen_sidecar_delays_the_end_only_by_the_notice(event_log, make_pods):
    (pod,) = make_pods(1, **ENDLESS).start_training(1, env={"REKNIT_NOTICE_MS": "200"})
    procfs.stop(pod.sidecar.pid)
    assert pod.stop_hook(200).wait(PATIENCE) == 0
    pod.launcher.terminate()
    assert pod.launcher.wait(PATIENCE) == 75


def test_sigterm_is_held_back_until_the_hand_over_is_done(event_log, make_pods):
    pods = make_pods(2, **ENDLESS)
    _, doomed, spare = pods.start_training(3)
    set_up = pods.controls.gate(2, "setup")
    doomed.launcher.terminate()
    set_up.reached()
    assert event_log.wait_for("preemption_notice", pod="worker-1")["source"] == "sigterm"
    calls = doomed.status()["calls"]
    poll_until(lambda: doomed.status()["calls"] > calls, "the doomed trainer to train on")
    set_up.open()
    assert doomed.launcher.wait(PATIENCE) == 75
    assert spare.status()["slot"] == 1
    pods.finish()
    assert event_log.events("handed_over", slot=1)
    assert len(event_log.events("trainer_started")) == 3


@pytest.mark.parametrize("ended_by", ["time", "SIGTERM", "SIGINT"])
def test_a_preempted_trainer_that_exits_0_does_not_count_as_complete(
    event_log, make_pods, ended_by
):
    """It makes no checkpoint, so it cannot leave in good order."""
    pods = make_pods(2)
    pods.controls.tell(1, "exit-0-on-sigterm")
    held = pods.controls.gate(1, "step-4")
    pods.start(0)
    doomed = pods.start(1, env={"REKNIT_NOTICE_MS": "500" if ended_by == "time" else "3600000"})
    trainer = held.reached()["pid"]
    doomed.launcher.terminate()
    event_log.wait_for("preemption_notice", pod="worker-1")
    if ended_by != "time":
        assert procfs.is_alive(trainer)
        doomed.launcher.send_signal(signal.Signals[ended_by])
    assert doomed.launcher.wait(PATIENCE) == 75
    assert not procfs.is_alive(trainer)
    if ended_by != "SIGINT":
        event_log.wait_for("trainer_exits_0")
    doomed.kill()
    pods.start(1)
    pods.finish()


def test_sigterm_after_the_job_finished_exits_0(training, event_log):
    job = training(1).start_held_at("end")
    process = launch(event_log, job.directory / "worker-0", "echo ready; exec sleep 600")
    event_log.wait_for_text("ready")
    process.terminate()
    assert process.wait(PATIENCE) == 0


def test_as_pid_1_it_reaps_orphans(event_log):
    namespace = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]
    if subprocess.run([*namespace, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user may not make a PID namespace")
    script = "(sleep 600 &); echo ready; exec sleep 600"
    outer = event_log.spawn(
        [*namespace, REKNIT_EXEC, "sh", "-c", script], {"REKNIT_DIR": "/absent"}
    )
    event_log.wait_for_text("ready")
    (init,) = procfs.children(outer.pid)
    _, orphan = procfs.children(init)
    os.kill(orphan, signal.SIGKILL)
    poll_until(lambda: not os.path.exists(f"/proc/{orphan}"), "the orphan to be reaped")
    assert procfs.is_alive(init)


@pytest.mark.parametrize(
    ("line", "copies"),
    [
        ("true || torchrun train.py", 1),
        ("true || CUDA_VISIBLE_DEVICES=0 deepspeed train.py", 1),
        ("true || bash {inner}", 1),
        ("  # torchrun train.py", 2),
        ("true || pip install deepspeed x; true --strategy deepspeed x", 2),
        ('[ "$REKNIT_DIR" ] || torchrun train.py', 2),
    ],
)
def test_a_shell_script_with_a_launcher_runs_once(start_job, tmp_path, line, copies):
    inner, outer = tmp_path / "inner", tmp_path / "train.sh"
    inner.write_text("#!/usr/bin/env bash\naccelerate launch train.py\n")
    report = 'echo "copies $REKNIT_EXEC_COPIES"; sleep 600'
    outer.write_text(f"{line.format(inner=inner)}\n{report}\n")
    job = start_job(1, ["bash", outer], processes=2)
    job.wait_for_text("copies")
    assert f"copies {copies}" in job.lines
