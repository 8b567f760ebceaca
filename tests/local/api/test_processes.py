"""Several processes in each worker. trainer.c calls local rank 1 of worker 0 "worker-0.1"."""

import functools
import os
import signal
import sys

import pytest
from support import procfs
from support.controls import ENDLESS, check_no_step_repeated, wait_at
from support.harness import BUILD, PATIENCE, REKNIT_EXEC, TRAINERS_DIR
from support.ranks import Ranks

MIB = 1 << 20
TRAINERS = TRAINERS_DIR / "python/process_trainers.py"
LIGHT = {"large": 20_001}


@pytest.fixture
def ranks(make_ranks):
    return functools.partial(make_ranks, Ranks, **LIGHT)


@pytest.mark.parametrize(("workers", "processes"), [(1, 2), (2, 3), (3, 2)])
def test_every_call_gives_the_right_result(start_job, workers, processes):
    command = [sys.executable, TRAINERS, "every_call", processes]
    job = start_job(workers, command, processes=processes)
    job.finish()
    assert sorted(event["rank"] for event in job.events("passed")) == [*range(workers * processes)]
    assert not job.events("trainer_lost")


@pytest.mark.parametrize(
    ("way", "sides"),
    [("count", ["[3]", "[4]"]), ("step", ["step=1", "step=2"]), ("must_match", ["True", "False"])],
)
def test_local_ranks_that_disagree(start_job, way, sides):
    job = start_job(1, [sys.executable, TRAINERS, "disagrees", way], processes=2)
    reason = job.failure()
    texts = [event["text"] for event in job.events("mismatch")]
    assert len(texts) == 2
    assert all(side in text for side in sides for text in [reason, *texts])


def test_workers_with_different_numbers_of_processes_are_refused(event_log, make_pods):
    pods = make_pods(2)
    started = [
        pods.start(index, flags=["--processes", count], env={"REKNIT_PROCESSES": str(count)})
        for index, count in enumerate([2, 3])
    ]
    assert [pod.launcher.wait(PATIENCE) for pod in started] == [70, 70]
    assert "reknit.dev/processes" in event_log.wait_for("job_failed")["message"]
    assert not event_log.events("trainer_joined")


def test_workers_with_different_transports_are_refused(event_log, make_pods):
    pods = make_pods(2)
    started = [pods.start(0), pods.start(1, flags=["--transport", "staged"])]
    assert [pod.launcher.wait(PATIENCE) for pod in started] == [70, 70]
    assert 'rank 1 has "staged"' in event_log.wait_for("job_failed")["message"]


def test_the_most_processes_that_a_worker_may_have(start_job, tmp_path):
    rows = tmp_path / "rows.csv"
    rows.write_text("".join(f"{row},{row % 3},{row % 5},{row % 7},0\n" for row in range(128)))
    job = start_job(1, [BUILD / "examples" / "kmeans", rows], processes=64)
    job.finish()
    assert job.events("job_finished")
    assert not job.events("trainer_lost")


@pytest.mark.parametrize(
    ("workers", "processes", "victim", "blocker"),
    [(1, 2, "0.0", "0.1"), (2, 3, "1.2", "1.0"), (3, 2, "1.0", "2.1")],
)
@pytest.mark.parametrize("call", ["setup", "transfer-4", "checkpoint-6", "finalize"])
def test_one_crashes_inside_a_call_and_replays_alone(
    ranks, workers, processes, victim, blocker, call
):
    """The call cannot complete, because `blocker` has not made it."""
    run = ranks(workers, processes)
    held, caught = run.gate(blocker, call), run.gate(victim, f"in-{call}")
    job = run.start()
    wait_at([held, caught])
    run.kill_trainer(victim)
    job.wait_for("trainer_joined", 2, pod=f"worker-{victim}")
    run.finish(restarted=[victim])
    assert len(job.events("worker_started")) == workers
    assert not job.events("ring_paused")
    assert not job.events("rolled_back")


def test_neighbours_crash_together_and_again_while_they_replay(ranks):
    run = ranks(2, 3)
    job = run.start_held_at("step-5")
    replays = [run.gate(place, "step-4") for place in ("0.0", "0.2")]
    run.kill_trainer("0.0")
    run.kill_trainer("0.2")
    assert all(replay.reached()["replaying"] for replay in replays)
    wait_at(replays)
    run.kill_trainer("0.2")
    job.wait_for("trainer_loaded", 2, pod="worker-0.2", step=3)
    run.finish(restarted=["0.0", "0.2"])


@pytest.mark.parametrize(("workers", "processes"), [(2, 3), (3, 2)])
@pytest.mark.parametrize("point", ["in-setup", "transfer-4", "checkpoint-6"])
def test_a_whole_worker_is_lost(ranks, workers, processes, point):
    run = ranks(workers, processes)
    held = run.gate("1.1", point)
    job = run.start()
    wait_at([held])
    job.kill_workers(1)
    job.wait_for("peer_admitted", slot=1)
    run.finish(restarted=run.places_in(1))
    assert not job.events("rolled_back")


def start_with_a_spare(run):
    late = [run.gate(place, "init") for place in run.places_in(run.workers)]
    job = run.start_held_at("step-4", spares=1, restart_delay="1h")
    for gate in late:
        gate.open()
    job.wait_for_spares(run.workers)
    run.release()
    return job


@pytest.mark.parametrize(("workers", "told"), [(1, "sidecar"), (2, "reknit-exec")])
def test_a_hand_over_repeats_no_step(ranks, workers, told):
    run = ranks(workers, 3, **ENDLESS)
    job = start_with_a_spare(run)
    doomed = workers - 1
    launcher = procfs.parent(run.trainers(f"{doomed}.0")[0]["pid"])
    os.kill(job.group(doomed) if told == "sidecar" else launcher, signal.SIGTERM)
    assert job.wait_for("worker_ended", worker=doomed)["code"] == 75
    run.tell(f"{workers}.0", "stop")
    run.finish()
    assert job.events("handed_over", slot=doomed)
    for rank in range(3 * doomed, 3 * workers):
        *_, heir = job.events("trainer_loaded", rank=rank)
        assert heir["step"] == job.events("trainer_due", rank=rank)[-1]["step"]
        if told == "sidecar":
            check_no_step_repeated(job, rank)


def test_one_crashes_while_its_worker_has_a_notice(ranks):
    run = ranks(2, 2)
    job = run.start_held_at("step-5")
    blocked = run.gate("0.0", "transfer-5")
    run.release(but=blocked)
    blocked.reached()
    os.kill(procfs.parent(run.trainers("1.0")[0]["pid"]), signal.SIGTERM)
    job.wait_for("preemption_notice", pod="worker-1")
    run.kill_trainer("1.1")
    assert job.wait_for("worker_ended", worker=1)["code"] == 75
    run.finish(restarted=run.places_in(1))


def test_a_replay_that_differs_rolls_every_rank_back(ranks):
    run = ranks(2, 2)
    job = run.start_held_at("step-5")
    run.tell("1.1", "change-replayed-call")
    run.kill_trainer("1.1")
    job.wait_for("rolled_back", step=3, **{"from": "memory"})
    run.finish(restarted=run.places)
    assert len(job.events("worker_started")) == 2


def test_checkpoint_dir_holds_every_local_part(ranks, tmp_path):
    run = ranks(2, 3)
    job = run.start_held_at("step-4", checkpoint_dir=tmp_path)
    job.wait_for("checkpoint_saved", step=3)
    job.kill_workers(0, 1)
    job.wait_for("rolled_back", step=3, **{"from": "disk"})
    run.finish(restarted=run.places)
    assert len(job.events("trainer_loaded", step=3, local=1024)) == 6

    other = ranks(2, 2)
    assert "processes" in other.start(checkpoint_dir=tmp_path).failure()


def test_a_job_shrinks_and_grows_by_whole_workers(ranks):
    """trainer.c reports a set of ranks as the bits of a number."""
    run = ranks(3, 2, **ENDLESS)
    job = run.start_held_at("step-4", min_workers=2)
    late = [run.gate(place, "init") for place in run.places_in(2)]
    job.kill_workers(2)
    for gate in run.controls.gates[: len(run.places)]:
        gate.open()
    assert job.wait_for("trainer_roll", rank=3, present=0b001111)["voice"] == 0
    for gate in late:
        gate.open()
    job.wait_for("trainer_roll", 2, rank=3, present=0b111111)
    run.result()
    assert job.events("ring_shrunk")
    assert job.events("ring_grew")
    for roll in job.events("trainer_roll"):
        assert roll["average"] == pytest.approx(roll["present"] / roll["present"].bit_count())
    assert [len(run.trainers(place)) for place in run.places] == [1, 1, 1, 1, 2, 2]


def test_the_journal_holds_the_shared_checkpoint_once(ranks):
    run = ranks(1, 3, shared=32 * MIB, local=MIB)
    job = run.start_held_at("step-4")
    # It also counts the buffer through which local rank 0 hands the checkpoint in.
    assert 35 * MIB <= job.status()["journal_bytes"] < 80 * MIB
    run.kill_trainer("0.2")
    job.wait_for("trainer_loaded", pod="worker-0.2", step=3, local=MIB)
    run.finish(restarted=["0.2"])


def test_one_that_keeps_dying_fails_the_job_under_its_own_rank(ranks):
    run = ranks(2, 2)
    run.tell("1.1", "crash")
    reason = run.start().failure()
    assert "rank 3" in reason
    assert "died 5 times" in reason
    assert len(run.trainers("1.0")) == run.job.lives(1) == 2, "it restarts only with its pod"


def test_a_failure_after_finalize_is_the_workers_exit_code(ranks, start_job):
    script = '"$@" || exit; [ "$LOCAL_RANK" != 1 ] || exit 9; sleep 0.2; echo saved'
    command = ["sh", "-c", script, "sh", *ranks(1, 3).controls.command(steps=1)]
    job = start_job(1, command, processes=3)
    assert job.wait() == 9
    assert job.lines.count("saved") == 2


def launch(event_log, directory, script):
    variables = {"REKNIT_DIR": str(directory), "REKNIT_PROCESSES": "2"}
    return event_log.spawn([REKNIT_EXEC, "--", "sh", "-c", script], variables)


def test_signals_reach_every_process(event_log, tmp_path):
    traps = "trap 'echo $LOCAL_RANK hup' HUP; trap 'echo $LOCAL_RANK bye; exit 0' TERM"
    process = launch(
        event_log, tmp_path, traps + "; echo $LOCAL_RANK up; while :; do sleep 0.05; done"
    )
    for word, number in [("up", signal.SIGHUP), ("hup", signal.SIGTERM), ("bye", 0)]:
        event_log.wait_for_text(f"0 {word}")
        event_log.wait_for_text(f"1 {word}")
        process.send_signal(number)
    assert process.wait(PATIENCE) == 75


def test_the_neighbour_of_a_dismissed_process_is_ended(ranks, event_log):
    run = ranks(1, 2)
    job = run.start_held_at("step-1")
    os.kill(job.process.pid, signal.SIGSTOP)  # or it would end the failed job's sidecar
    process = launch(event_log, job.directory / "worker-0", "[ $LOCAL_RANK = 0 ] || exec sleep 600")
    assert process.wait(PATIENCE) == 1
    event_log.wait_for_text("exiting 0 without calling init. This container ends")
