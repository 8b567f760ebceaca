"""NCCL in groups, and reduce-scatter. The trainer `in_groups` says which calls are made."""

import contextlib
import os
import random
import signal
import time

import pytest
from faults import freeze, freeze_in_nccl, kill, let_frames_pass, trainer_of
from libraries import REAL

FRONT, BACK = "0,1,2", "3,2,1"
STEP = "step-3"  # one step after a checkpoint, so that a successor has calls to replay
STEPS = {"STEPS": "5"}


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def start_held(bench, point, workers=4, env=STEPS, **flags):
    gates = [f"worker-{worker}.{point}" for worker in range(workers)]
    bench.set(*gates)
    job = bench.start("in_groups", workers, env, processes=4 // workers, **flags)
    job.wait_for("trainer_held", 4, point=point)
    return job, gates


def check_one_history(job):
    """Every life of every rank got the same bits from a call, though the host's sum has others."""
    hashes = {}
    for seen in job.events("trainer_saw"):
        assert hashes.setdefault(seen["call"], seen["hash"]) == seen["hash"], seen
        if "allreduce" in seen["call"] and not REAL:
            assert not seen["as_host"], seen


def finish(job, restarts):
    job.finish()
    assert len(job.events("trainer_result")) == 4
    assert len(job.events("trainer_started")) == 4 + restarts, "a survivor restarted"
    assert not job.events("rolled_back")
    check_one_history(job)


def communicators(job, slot, members):
    return len(job.events("nccl_ready", slot=slot, members=members))


@pytest.mark.parametrize(
    ("point", "victim", "lost"),
    [
        (STEP, 0, "worker"),
        ("set-up", 1, "trainer"),
        thorough(STEP, 1, "trainer"),
        thorough("set-up", 1, "worker"),
        thorough(STEP, 1, "silent"),
    ],
)
def test_a_members_loss_in_the_middle_of_a_call(bench, point, victim, lost):
    job, gates = start_held(bench, point, heartbeat_timeout="2s" if lost == "silent" else "5s")
    freeze_in_nccl(bench, job, gates, victim, range(3))
    kill(job, victim, lost)
    finish(job, restarts=1)
    assert job.events("nccl_aborted", slot=2, members=FRONT)
    assert [communicators(job, 2, members) for members in (FRONT, BACK, "world")] == [2, 2, 2]
    assert len(job.events("trainer_saw", call="first allreduce")) == 4
    if not REAL:
        # Seven rounds, of which a replay runs nothing again.
        assert len(job.events("double_finished", pid=trainer_of(job, 3))) == 3 * 7
        assert len(job.events("double_finished", size=3)) == 3 * 4 * 7


@pytest.mark.parametrize("lost", ["worker", thorough("trainer")])
def test_the_loss_of_a_rank_outside_the_group(bench, lost):
    """A new epoch aborts every communicator, and a trainer's death only its own."""
    job, gates = start_held(bench, STEP)
    freeze_in_nccl(bench, job, gates, 1, range(3))
    kill(job, 3, lost)
    job.wait_for(*(["nccl_aborted", 3] if lost == "worker" else ["trainer_lost"]))
    os.kill(trainer_of(job, 1), signal.SIGCONT)
    finish(job, restarts=1)
    assert communicators(job, 0, FRONT) == (2 if lost == "worker" else 1)
    assert communicators(job, 1, BACK) == 2


@pytest.mark.doubles
def test_a_second_loss_while_the_communicator_is_made_again(bench):
    """The two are neighbours, so the results pass through one replacement to the other."""
    job, gates = start_held(bench, STEP)
    freeze_in_nccl(bench, job, gates, 1, range(3))
    bench.set("2of3.init")
    kill(job, 1, "trainer")
    job.wait_for("double_held", point="init")
    job.kill_workers(0, 1)
    job.wait_for("nccl_aborted", 2, slot=2, members=FRONT)
    bench.clear("2of3.init")
    finish(job, restarts=3)


@pytest.mark.doubles
@pytest.mark.thorough
@pytest.mark.parametrize("lost", ["trainer", "worker"])
def test_a_loss_when_one_member_has_finished_and_another_hangs(bench, lost):
    job, gates = start_held(bench, STEP)
    finished = len(job.events("double_finished", rank=0, size=3))
    bench.set("1of3.after", "2of3.after")
    bench.clear(*gates)
    job.wait_for("double_held", 2)
    job.wait_for("double_finished", finished + 1, rank=0, size=3)
    bench.set(gates[1])
    kill(job, 1, lost)
    job.wait_for("double_cut_short", rank=2)
    job.wait_for("double_aborted", pid=trainer_of(job, 0), size=3)
    bench.clear("1of3.after", "2of3.after", gates[1])
    finish(job, restarts=1)


def split_the_last_vote(bench, job, step):
    """The sidecars take turns, so that rank 1 has voted that it is done, and is frozen, before rank
    2 asks for that vote. Then only rank 0 has every vote. That fails, rarely, if the first freeze
    falls within a round."""
    sidecars = [job.group(worker) for worker in range(3)]
    held = len(job.events("double_held"))
    bench.set("1of3.after", "2of3.after")
    bench.set(*(f"worker-{worker}.step-{step + 1}" for worker in range(4)))
    bench.clear(*(f"worker-{worker}.step-{step}" for worker in range(4)))
    job.wait_for("double_held", held + 2)
    let_frames_pass()
    freeze(sidecars[1])
    let_frames_pass()  # rank 2 votes "not yet", and waits for rank 1
    freeze(sidecars[2])
    bench.clear("1of3.after", "2of3.after")
    let_frames_pass()
    os.kill(sidecars[1], signal.SIGCONT)
    let_frames_pass()  # rank 1 ends that round, and votes in the next
    freeze(sidecars[1])
    os.kill(sidecars[2], signal.SIGCONT)
    let_frames_pass()
    if [e["pod"] for e in job.events("trainer_saw", call=f"step-{step} allreduce")] == ["worker-0"]:
        return True
    os.kill(sidecars[1], signal.SIGCONT)
    job.wait_for("trainer_held", 4, point=f"step-{step + 1}")
    return False


@pytest.mark.doubles
@pytest.mark.thorough
def test_an_epoch_between_two_members_last_votes(bench):
    job, _ = start_held(bench, STEP, env={"STEPS": "12"})
    step = next((step for step in range(3, 11) if split_the_last_vote(bench, job, step)), None)
    assert step, "no attempt split the vote"
    bench.clear(*(f"worker-{worker}.step-{step + 1}" for worker in range(4)))
    kill(job, 1, "worker")
    finish(job, restarts=1)
    assert job.events("nccl_aborted", slot=2, members=FRONT, cause="epoch")
    assert not job.events("nccl_aborted", slot=0, members=FRONT)
    assert len(job.events("trainer_saw", call=f"step-{step} allreduce")) == 3
    assert len(job.events("double_finished", pid=trainer_of(job, 0), size=3)) == 2 * 14


@pytest.mark.doubles
@pytest.mark.thorough
def test_the_last_holder_is_lost_during_a_fetch_and_the_call_is_then_staged(bench):
    bench.set("worker-0.end", "worker-1.end")
    job = bench.start("one_call_in_a_group", 3)
    job.wait_for("trainer_held", 2)
    bench.set("worker-1.call")
    kill(job, 1, "worker")
    job.wait_for("trainer_held", point="call")
    holder, fetcher = job.group(0), job.group(1)
    freeze(holder)
    bench.clear("worker-1.call")
    # They take turns: the fetch of the marker, the marker, and the fetch of the result.
    for stopped, resumed in [(fetcher, holder), (holder, fetcher)]:
        let_frames_pass()
        freeze(stopped)
        os.kill(resumed, signal.SIGCONT)
    let_frames_pass()
    bench.set("worker-0.old-nccl")
    kill(job, 0, "worker")
    bench.clear("worker-0.end")
    job.wait_for("nccl_missing", peer="worker-0")
    job.wait_for("trainer_held", 2, pod="worker-1", point="end")
    let_frames_pass()
    bench.clear("worker-1.end")
    job.finish()
    assert not job.events("rolled_back")


@pytest.mark.thorough
def test_a_replay_fetches_the_results_of_more_groups_than_it_has_room_for(bench):
    bench.set("worker-0.group-17", "worker-0.end", "worker-1.end", "worker-2.end")
    job = bench.start("many_groups_in_two_epochs", 3)
    job.wait_for("trainer_held", 2)
    kill(job, 2, "worker")
    job.wait_for("trainer_held", 2, pod="worker-2")
    bench.clear("worker-0.group-17")
    job.wait_for("trainer_held", 4, point="end")
    assert len(job.events("nccl_ready", slot=0)) == 34
    kill(job, 1, "worker")
    job.wait_for("trainer_held", 2, pod="worker-1")
    bench.clear("worker-0.end", "worker-1.end", "worker-2.end")
    job.finish()
    assert not job.events("rolled_back")


@pytest.mark.parametrize("lost", [thorough("trainer"), "worker"])
def test_a_loss_among_several_processes(bench, lost):
    job, gates = start_held(bench, STEP, workers=2)
    kill(job, 0, lost)
    job.wait_for("trainer_held", 5 if lost == "trainer" else 6, point=STEP)
    bench.clear(*gates)
    finish(job, restarts=1 if lost == "trainer" else 2)


@pytest.mark.thorough
def test_a_call_whose_members_are_all_lost_is_run_again(bench):
    job, gates = start_held(bench, STEP)
    job.wait_until(lambda: communicators(job, 0, FRONT), "the group's first communicator")
    job.kill_workers(0, 1, 2)
    job.wait_for("trainer_held", 7, point=STEP)
    assert communicators(job, 0, FRONT) == 2 and communicators(job, 3, BACK) == 1
    bench.clear(*gates)
    job.finish()
    assert len(job.events("trainer_started", pod="worker-3")) == 1
    again = job.events("trainer_saw", call="step-2 allreduce")[3:]
    assert len(again) == 3 and len({seen["hash"] for seen in again}) == 1


def test_a_job_goes_back_to_disk_and_runs_its_set_up_again(bench, tmp_path):
    job, gates = start_held(bench, STEP, checkpoint_dir=tmp_path)
    job.wait_for("checkpoint_saved", step=2)
    job.kill_workers(0, 1, 2, 3)
    job.wait_for("rolled_back", step=2, **{"from": "disk"})
    bench.clear(*gates)
    job.finish()
    assert communicators(job, 0, FRONT) == 2
    for call in ("set-up allreduce", "step-2 allreduce"):
        again = job.events("trainer_saw", call=call)[3:]
        assert len(again) == 3 and len({seen["hash"] for seen in again}) == 1


@pytest.mark.thorough
def test_a_checkpoint_from_when_groups_were_staged_resumes(bench, tmp_path):
    job, gates = start_held(bench, STEP, checkpoint_dir=tmp_path, transport="staged")
    job.wait_for("checkpoint_saved", step=2)
    job.close()
    bench.clear(*gates)
    job = bench.start("in_groups", 4, STEPS, checkpoint_dir=tmp_path)
    job.finish()
    assert len(job.events("trainer_loaded", step=2)) == 4
    assert communicators(job, 0, FRONT) == communicators(job, 0, "world") == 1
    check_one_history(job)


@pytest.mark.thorough
def test_a_spare_is_given_the_results_of_set_up(bench):
    bench.set("worker-4.start")
    job, gates = start_held(bench, STEP, env={"STEPS": "40"}, spares=1, restart_delay="1h")
    bench.clear("worker-4.start")
    job.wait_for_spares(4)
    job.give_notice(1)
    job.wait_for("trainer_saw", pod="worker-4", call="set-up world 1")
    assert communicators(job, 0, FRONT) == 1
    bench.clear(*gates)
    finish(job, restarts=1)
    assert job.events("handed_over", to="worker-4")


@pytest.mark.doubles
@pytest.mark.thorough
def test_a_replacement_without_nccl_replays_and_then_stages(bench):
    job, gates = start_held(bench, STEP)
    bench.set("worker-1.old-nccl")
    freeze_in_nccl(bench, job, gates, 1, range(3))
    kill(job, 1, "worker")
    job.finish()
    assert job.events("nccl_missing", peer="worker-1") and not job.events("rolled_back")
    for call, staged in [("step-2 allreduce", [False] * 4), ("step-3 allreduce", [True] * 3)]:
        assert [seen["as_host"] for seen in job.events("trainer_saw", call=call)] == staged


@pytest.mark.doubles
@pytest.mark.thorough
def test_an_error_that_stays_fails_the_job_with_its_text(bench):
    job, gates = start_held(bench, STEP)
    bench.set("1of3.error")
    bench.clear(*gates)
    assert "NCCL failed 5 times in a row in allreduce(float32[30000], op=sum)" in job.failure()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("steps", "controls", "why"),
    [(20, [], "did not fit in memory"), (2, ["worker-1.on-host"], "as NCCL has run it")],
)
def test_a_result_that_cannot_be_replayed_costs_a_rollback(bench, steps, controls, why):
    bench.set("worker-0.end", "worker-1.end")
    job = bench.start("without_checkpoints", 2, {"STEPS": str(steps)}, memory="64Mi")
    job.wait_for("trainer_held", 2)
    bench.set(*controls)
    kill(job, 1, "worker")
    assert why in job.wait_for("rolled_back", step=1)["message"]
    bench.clear("worker-0.end", "worker-1.end")
    job.finish()


def test_the_worlds_reduce_scatter_is_replayed_from_its_result_even_to_host_memory(bench):
    gates = ["worker-0.end", "worker-1.end"]
    bench.set(*gates)
    job = bench.start("scatters_sums", 2, processes=2)
    job.wait_for("trainer_held", 4)
    bench.set("worker-1.on-host")
    kill(job, 1, "worker")
    job.wait_for("trainer_held", 6)
    bench.clear(*gates)
    finish(job, restarts=2)
    assert len(job.events("trainer_saw")) == 3 * 6


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(3))
def test_kills_at_random_times(bench, seed):
    """Rank 2 is spared, so every result outlives the kills, and it must agree with all."""
    chance, steps = random.Random(seed), 60
    last = f"worker-2.step-{steps - 1}"
    bench.set(last)
    job = bench.start("in_groups", 4, {"STEPS": str(steps)}, replicas=3)

    def await_progress():
        seen = len(job.events("trainer_saw", pod="worker-2"))
        job.wait_until(
            lambda: (
                len(job.events("trainer_saw", pod="worker-2")) > seen + 5
                or job.events("trainer_held")
            ),
            "progress",
        )

    for _ in range(10):
        await_progress()
        for victim in chance.sample([0, 1, 3], chance.choice([1, 2])):
            time.sleep(chance.random() / 20)
            with contextlib.suppress(ProcessLookupError):
                kill(job, victim, chance.choice(["trainer", "worker"]))
    # Most of the steps are left, which on a busy machine outlast a single wait.
    while not job.events("trainer_held"):
        await_progress()
    bench.clear(last)
    job.finish()
    # Only chance puts a kill inside a call, but the first breaks a communicator wherever it falls.
    assert communicators(job, 2, "world") > 1 and not job.events("rolled_back")
    assert len(job.events("trainer_started", pod="worker-2")) == 1
    # A pod may take a result with it that it alone had, so only each rank's last sight counts.
    last_seen = {(e["call"], e["pod"]): e["hash"] for e in job.events("trainer_saw")}
    assert len({(call, hash) for (call, _), hash in last_seen.items()}) == len(
        {call for call, _ in last_seen}
    )


def test_a_relay_and_the_votes_on_a_reduce_scatter_do_not_hang_each_other(bench):
    job = bench.start("with_a_relay", 2)
    job.finish()
    assert len(job.events("trainer_result")) == len(job.events("trainer_started")) == 2
    assert len(job.events("nccl_ready")) == 2
