"""reknit-exec, by itself and under a sidecar."""

import os
import signal
import subprocess

import procfs
import pytest
from harness import PATIENCE, REKNIT_EXEC, poll_until


def launch(story, directory, script):
    return story.spawn([REKNIT_EXEC, "--", "sh", "-c", script], {"REKNIT_DIR": str(directory)})


def test_it_needs_no_shared_library():
    assert b"/ld-linux" not in REKNIT_EXEC.read_bytes()[:4096]


@pytest.mark.parametrize("arguments", [[], ["--"], ["--frobnicate", "true"]])
def test_usage_errors(arguments):
    answer = subprocess.run([REKNIT_EXEC, *arguments], capture_output=True, timeout=PATIENCE)
    assert answer.returncode == 2
    assert answer.stderr.startswith(b"Usage")


def test_without_a_sidecar_even_a_clean_exit_asks_for_a_restart(story, tmp_path):
    assert launch(story, tmp_path, "echo ran").wait(PATIENCE) == 75
    story.wait_for_text("no sidecar")
    assert story.lines.count("ran") == 1


def test_signals_are_forwarded_and_a_stopped_trainer_does_not_count_as_complete(story, tmp_path):
    traps = "for s in HUP USR1; do trap \"echo got $s\" $s; done; trap 'echo bye; exit 0' TERM"
    process = launch(story, tmp_path, traps + "; echo ready; while :; do sleep 0.05; done")
    story.wait_for_text("ready")
    for name in ("HUP", "USR1"):
        process.send_signal(signal.Signals[f"SIG{name}"])
        story.wait_for_text(f"got {name}")
    process.terminate()
    assert process.wait(PATIENCE) == 75
    story.wait_for_text("bye")


def test_sigterm_while_the_job_goes_on_exits_75(training):
    run = training(2)
    job = run.start_held_at("step-4")
    os.kill(procfs.parent(run.trainers(1)[0]["pid"]), signal.SIGTERM)
    assert job.wait_for("worker_ended", worker=1)["code"] == 75
    run.finish(restarted=[1])
    assert len(run.trainers(1)) == 2


def test_sigterm_after_the_job_finished_exits_0(training, story):
    job = training(1).start_held_at("end")
    process = launch(story, job.directory / "worker-0", "echo ready; exec sleep 600")
    story.wait_for_text("ready")
    process.terminate()
    assert process.wait(PATIENCE) == 0


def test_as_pid_1_it_reaps_orphans(story):
    namespace = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]
    if subprocess.run([*namespace, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user may not make a PID namespace")
    script = "(sleep 600 &); echo ready; exec sleep 600"
    outer = story.spawn([*namespace, REKNIT_EXEC, "sh", "-c", script], {"REKNIT_DIR": "/absent"})
    story.wait_for_text("ready")
    (init,) = procfs.children(outer.pid)
    _, orphan = procfs.children(init)
    os.kill(orphan, signal.SIGKILL)
    poll_until(lambda: not os.path.exists(f"/proc/{orphan}"), "the orphan to be reaped")
    assert procfs.is_alive(init)
