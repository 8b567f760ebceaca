"""Trainers that keep dying, and the steps that a job takes before it fails."""

import json
import os
import platform
import re
import signal
import sys

import pytest
from support import procfs
from support.harness import BUILD, PATIENCE


@pytest.mark.parametrize(
    "shell", ['"$@" 2>&1 | cat', '"$@"; true', '"$@" || sleep 600'], ids=["pipe", "list", "stays"]
)
def test_a_death_inside_a_shell_is_a_crash(training, shell):
    run = training(2)
    job = run.start_held_at("step-4", shell=shell, heartbeat_timeout="2s")
    run.kill_trainer(1)
    run.finish(restarted=[1])
    assert job.lives(1) == 1


def test_a_death_inside_a_shell_before_the_ring_forms_is_a_crash(training):
    run = training(2)
    sickness = run.tell(1, "crash-at-start")
    first = run.gate(1, "init")
    job = run.start(shell='"$@" 2>&1 | cat')
    first.reached()
    first.disarm()
    second = run.gate(1, "init")
    first.open()
    second.reached()
    sickness.unlink()
    run.finish(restarted=[1])
    assert "exited 0 without calling init" in job.wait_for("trainer_lost")["message"]


def test_what_a_dead_trainer_leaves_is_ended_before_its_successor_starts(training, tmp_path):
    """Each trainer starts a daemon that holds a lock, and cannot start while another has it."""
    lock = f'{tmp_path}/"${{REKNIT_DIR##*/}}.$LOCAL_RANK"'
    daemon = f"(setsid sleep {PATIENCE} >/dev/null 2>&1 & echo $! >{lock}.pid)"
    shell = f'exec 9>{lock}; flock -n 9 || exit 1; {daemon}; exec "$@"'
    run = training(1)
    gates = [run.gate(f"0.{local}", "step-4") for local in range(2)]
    job = run.start(shell=shell, processes=2)
    victim, _ = (gate.reached()["pid"] for gate in gates)
    daemons = [int((tmp_path / f"worker-0.{local}.pid").read_text()) for local in range(2)]
    os.kill(victim, signal.SIGKILL)
    job.wait_for("trainer_started", 2, pod="worker-0.0")
    assert [procfs.is_alive(pid) for pid in daemons] == [False, True]
    run.release()
    job.finish()
    assert len(job.events("trainer_lost")) == 1
    for local in range(2):
        os.kill(int((tmp_path / f"worker-0.{local}.pid").read_text()), signal.SIGKILL)


@pytest.mark.parametrize(("workers", "replicas"), [(3, 2), (3, 0), (1, 2)])
def test_a_spare_takes_the_slot_of_a_pod_whose_trainer_keeps_dying(training, workers, replicas):
    """In the last two, that pod has the only copy of some state."""
    run = training(workers)
    late = run.gate(workers, "init")
    job = run.start_held_at("step-4", spares=1, replicas=replicas, restart_delay="1h")
    late.open()
    job.wait_for_spares(workers)
    run.tell(0, "crash-at-start")
    run.kill_trainer(0)
    assert "exit code 4" in job.wait_for("crash_loop", peer="worker-0")["message"]
    job.wait_for("peer_lost", slot=0, cause="crashed")
    run.check_result()
    assert len(run.trainers(0)) == 5
    assert job.events("trainer_result", rank=0, pod=f"worker-{workers}")


def test_a_new_pod_takes_over_where_there_is_no_spare(training):
    run = training(2)
    once = 'mkdir "$REKNIT_DIR/prepared-$PPID" && exec "$@"'
    job = run.start_held_at("step-4", shell=once)
    run.kill_trainer(1)
    run.finish(restarted=[1])
    assert job.events("crash_loop", peer="worker-1")
    assert (job.lives(0), job.lives(1)) == (1, 2)


def start_sick_pod(event_log, pods):
    gate = pods.controls.gate(0, "step-4")
    pod = pods.start(0)
    trainer = gate.reached()["pid"]
    sickness = pods.controls.tell(0, "crash-at-start")
    os.kill(trainer, signal.SIGKILL)
    gate.open()
    assert pod.launcher.wait(PATIENCE) == 1
    event_log.wait_for_text("This container ends")
    return pod, sickness


def test_a_new_container_goes_on_from_what_its_sidecar_holds(event_log, make_pods):
    pods = make_pods(1)
    pod, sickness = start_sick_pod(event_log, pods)
    sickness.unlink()
    pod.start_container()
    pods.finish()
    assert event_log.events("trainer_loaded", step=3)


def test_the_third_container_in_vain_fails_the_job(event_log, make_pods):
    pod, _ = start_sick_pod(event_log, make_pods(1))
    for code in (1, 70):
        pod.start_container()
        assert pod.launcher.wait(PATIENCE) == code
    assert "3 containers of this pod" in event_log.wait_for("job_failed")["message"]


def test_a_step_that_kills_one_pod_after_another_fails_the_job(training):
    """As an out-of-memory kill does on cgroup v2, where no sidecar lives to count."""
    run = training(2)
    run.tell(1, "kill-pod")
    job = run.start(heartbeat_timeout="2s")
    assert re.search("slot 1 lost its worker 8 times", job.failure())
    assert len(job.events("trainer_loaded", rank=1)) == 8
    assert job.lives(0) == 1


def test_rollbacks_from_disk_that_get_no_further_fail_the_job(training, tmp_path):
    run = training(1)
    job = run.start_held_at("step-4", checkpoint_dir=tmp_path / "saved", heartbeat_timeout="1s")
    job.wait_for("checkpoint_saved")
    run.tell(0, "kill-pod")
    run.release()
    assert "Rolling back 8 times has not helped" in job.failure()
    assert [event["step"] for event in job.events("rolled_back")] == [3] * 8


@pytest.mark.parametrize("shell", ['"$@" 2>&1 | cat', '"$@"; true'], ids=["pipe", "list"])
def test_a_shell_does_not_hide_a_failure_after_finalize(training, shell):
    run = training(2)
    run.tell(1, "fail-at-end")
    job = run.start(shell=shell)
    run.release()
    assert job.wait() == 9


def in_a_pipe(ending):
    script = "import ctypes, multiprocessing, os, signal, reknit\nlibc = ctypes.CDLL(None)\n"
    script += f"def train(): reknit.init().finalize()\n{ending}"
    return ["bash", "-c", 'ulimit -c 0; "$@" | cat', "bash", sys.executable, "-c", script]


ENDINGS = {
    "train(); os.kill(os.getpid(), signal.SIGKILL)": 137,
    # An exit handler of C's, which runs after the library's own.
    "libc.__cxa_atexit(libc['raise'], signal.SIGKILL, None); train()": 137,
    "train(); libc._exit(3)": 3,
    "train(); libc._exit(0)": 0,
    "train(); os.execlp('true', 'true')": 0,
    "child = multiprocessing.get_context('fork').Process(target=train); child.start()": 0,
    "with multiprocessing.get_context('fork').Pool(1) as pool: pool.apply(train)": 0,
}


@pytest.mark.skipif(
    [*map(int, re.findall(r"\d+", platform.release())[:2])] < [6, 15],
    reason="this kernel tells only a process's parent how it ended",
)
@pytest.mark.parametrize("ending", ENDINGS, ids=range(len(ENDINGS)))
def test_a_shell_does_not_hide_a_death_after_finalize(start_job, ending):
    job = start_job(1, in_a_pipe(ending))
    assert job.wait() == ENDINGS[ending]
    assert not job.events("trainer_lost")


@pytest.mark.parametrize(
    ("ending", "code"),
    [("os.abort()", 134), ("ctypes.string_at(1)", 139), ("os._exit(0)", 0)],
)
def test_a_crash_after_finalize_is_seen_on_an_old_kernel_too(start_job, ending, code):
    env = {"LD_PRELOAD": str(BUILD / "tests/no_pidfd.so")}
    job = start_job(1, in_a_pipe(f"train(); {ending}"), env=env)
    assert job.wait() == code
    assert "no pidfd" in job.output


def test_a_trainer_that_fails_after_finalize_fails_the_job(event_log, make_pods, tmp_path):
    pods = make_pods(2)
    pods.controls.tell(1, "fail-at-end")
    saving = pods.controls.gate(0, "end")
    other, failing = pods.start(0), pods.start(1)
    assert failing.launcher.wait(PATIENCE) == 9
    roster = json.loads((tmp_path / "roster" / "roster.json").read_text())
    assert roster["phase"] == "Failed"
    assert re.search("rank 1 .* after finalize.* exit code 9", roster["reason"])

    failing.start_container()
    assert failing.launcher.wait(PATIENCE) == 70
    failing.kill()
    assert pods.start(1).launcher.wait(PATIENCE) == 70

    saving.reached()
    saving.open()
    assert other.launcher.wait(PATIENCE) == 0
