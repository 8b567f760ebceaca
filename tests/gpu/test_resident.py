"""Steps whose results stay on the device. resident_trainers.py says which calls are made."""

import os
import signal

import pytest
import resident_model as model
from faults import freeze, kill, kill_when_one_has_finished
from libraries import DOUBLES

POINTS = ["forward", "backward", "launched", "reduced", "stepped"]
# So that a copy of the previous weights is still under way when the step changes them.
SLOW_COPIES = {"DOUBLE_COPY_US": "30000"}
BORROWS = {"BARRIER": "1"}


def start(bench, workers, steps=4, trainer="data_parallel", env=None, **flags):
    env = {"STEPS": str(steps), **(env or {})}
    flags = {"transport": "nccl", "heartbeat_timeout": "5s", **flags}
    return bench.start(trainer, workers, env, "resident_trainers.py", **flags)


def finish(job, ranks, steps=4, restarts=1):
    job.finish()
    assert "Traceback" not in job.output
    read, last = model.undisturbed(ranks, steps)
    assert {result["hash"] for result in job.events("trainer_result")} == {last}
    assert {(e["step"], e["hash"]) for e in job.events("trainer_saw")} == set(enumerate(read))
    if restarts is not None:
        assert len(job.events("trainer_started")) == ranks + restarts, "a survivor restarted"
        assert not job.events("rolled_back")


def hold(bench, workers, point, **options):
    gates = [f"worker-{worker}.{point}" for worker in range(workers)]
    bench.set(*gates)
    job = start(bench, workers, **options)
    job.wait_for("trainer_held", workers, point=point)
    return job, gates


@pytest.mark.parametrize(
    ("lost", "workers", "processes"),
    [
        pytest.param("trainer", 3, 1, marks=pytest.mark.thorough),
        ("worker", 3, 1),
        ("trainer", 2, 2),
        pytest.param("worker", 2, 2, marks=pytest.mark.thorough),
    ],
)
def test_a_kill_at_each_point_of_a_step_changes_no_bit(bench, lost, workers, processes):
    faults = [f"worker-{n % workers}.{point}-{2 * n + 1}.{lost}" for n, point in enumerate(POINTS)]
    bench.set(*faults)
    job = start(bench, workers, 11, env=SLOW_COPIES, processes=processes)
    each = processes if lost == "worker" else 1
    finish(job, workers * processes, 11, restarts=each * len(faults))
    assert not any((bench.directory / fault).exists() for fault in faults)
    # Before the vote, a successor may load an image instead.
    assert len(job.events("state_borrowed")) >= each * 2


@pytest.mark.doubles
def test_a_healthy_step_takes_one_vote_however_late_a_rank_comes(bench):
    job, gates = hold(bench, 3, "forward-2", heartbeat_timeout="10m")
    votes, began = job.status(0)["nccl_votes"], len(job.events("double_began"))
    bench.set("worker-0.stepped-2", "worker-1.backward-2")
    bench.clear(*gates)
    job.wait_for("double_finished", began + 3 * 2)
    job.wait_for("double_began", began + 3 * 2 + 2)
    assert job.status(0)["nccl_votes"] == votes, "the ranks voted before they launched"
    bench.clear("worker-1.backward-2")
    job.wait_for("trainer_held", point="stepped-2")
    assert job.status(0)["nccl_votes"] == votes + 1
    bench.clear("worker-0.stepped-2")
    finish(job, 3, restarts=0)


@pytest.mark.doubles
def test_ranks_that_an_abort_has_fooled_do_not_use_their_rubbish(bench):
    """Rank 0 aborts in order to lend. The others go through all their calls with no error."""
    job, gates = hold(bench, 3, "forward-2", env=BORROWS, heartbeat_timeout="10m")
    began = len(job.events("double_began"))
    bench.clear(gates[0], gates[2])
    job.wait_for("double_began", began + 2)
    freeze(job.group(2))  # so that rank 2 is not told
    kill(job, 1, "trainer")
    job.wait_for("double_fooled", len(model.SIZES), rank=2)
    os.kill(job.group(2), signal.SIGCONT)
    bench.clear(gates[1])
    finish(job, 3)


@pytest.mark.doubles
@pytest.mark.parametrize("lost", ["trainer", "worker"])
def test_a_loss_when_one_rank_has_finished_a_call_and_another_hangs(bench, lost):
    job, gates = hold(bench, 3, "forward-2")
    kill_when_one_has_finished(bench, job, gates, lost)
    bench.clear("1.after", "2.after", gates[1])
    finish(job, 3)


@pytest.mark.doubles
def test_a_rank_that_waits_for_the_whole_gpu_behind_a_dead_peer_still_lends(bench):
    job, gates = hold(bench, 2, "forward-2", env=BORROWS)
    began = len(job.events("double_began"))
    bench.set("worker-0.frees-2", "worker-0.backward-2")
    bench.clear(gates[0])
    job.wait_for("double_began", began + 1)
    waits = len(job.events("double_free_waits"))
    bench.clear("worker-0.backward-2")
    job.wait_for("double_free_waits", waits + 1)
    kill(job, 1, "trainer")
    bench.clear(gates[1])
    finish(job, 2)


def test_a_rank_lends_while_it_captures_a_graph(bench):
    job, gates = hold(bench, 2, "forward-2", env=BORROWS)
    bench.set("worker-0.captures-2", "worker-0.launched-2")
    bench.clear(gates[0])
    job.wait_for("trainer_held", point="launched-2")
    kill(job, 1, "trainer")
    job.wait_for("trainer_held", 3, point="forward-2")
    bench.clear(gates[1], "worker-0.launched-2")
    finish(job, 2)


@pytest.mark.doubles
def test_an_error_that_passes_costs_a_communicator_and_one_that_stays_the_job(bench):
    job, gates = hold(bench, 2, "forward-1")
    bench.set("1.error", "0.abort", "worker-0.forward-2")
    bench.clear(*gates)
    job.wait_for("double_held", point="abort")
    bench.clear("1.error", "0.abort")
    job.wait_for("trainer_held", point="forward-2")
    job.wait_for("nccl_ready", 2, slot=0)
    assert not job.events("trainer_lost")
    bench.set("1.error")
    bench.clear("worker-0.forward-2")
    reason = job.failure()
    assert "NCCL failed 5 times in a row" in reason and "last on rank 1, " in reason


def test_an_elastic_job_runs_the_calls_again_among_the_rest(bench):
    bench.set("worker-1.backward-2.worker")
    job = start(bench, 3, min_workers=2, restart_delay="10m")
    job.wait_for("trainer_result", 2)
    assert len({result["hash"] for result in job.events("trainer_result")}) == 1
    job.wait_for("nccl_ready", ranks=2)
    assert len(job.events("trainer_started")) == 3


def test_a_loss_in_the_first_step_after_a_job_has_resumed(bench, tmp_path):
    """It has made no boundary, so nobody lends, and that step is run again."""
    start(bench, 2, 2, checkpoint_dir=tmp_path).finish()
    bench.set("worker-1.stepped-1.trainer")
    job = start(bench, 2, checkpoint_dir=tmp_path)
    job.finish()
    assert not (bench.directory / "worker-1.stepped-1.trainer").exists()
    assert {result["hash"] for result in job.events("trainer_result")} == {
        model.undisturbed(2, 4)[1]
    }
    assert "Traceback" not in job.output and not job.events("trainer_saw", step=0)


def test_other_calls_may_come_between_and_ranks_need_not_wait_alike(bench):
    job = start(bench, 2, trainer="among_other_calls")
    job.finish()
    assert len(job.events("trainer_result")) == len(job.events("trainer_started")) == 2


@pytest.mark.parametrize(
    ("trainer", "texts"),
    [
        pytest.param("differing_counts", ["float32[4]", "float32[5]"], marks=pytest.mark.doubles),
        ("resident_on_one_rank", ["only some of them keep its result on the device"]),
    ],
)
def test_ranks_that_disagree_fail_the_job(bench, trainer, texts):
    job = start(bench, 2, trainer=trainer)
    reason = job.failure()
    assert all(text in reason for text in ["the ranks disagree", *texts])
    assert not job.events("trainer_result")


def test_bad_arguments_are_refused_and_leave_the_world_usable(bench):
    job = start(bench, 1, trainer="bad_arguments")
    job.finish()
    assert len(job.events("trainer_result")) == len(job.events("trainer_started")) == 1


@pytest.mark.doubles
@pytest.mark.parametrize(
    ("transport", "preloaded", "allowed"),
    [("auto", True, True), ("auto", False, False), ("staged", True, False)],
)
def test_results_stay_only_if_no_worker_can_lack_nccl(bench, transport, preloaded, allowed):
    env = {"PRELOADED_NCCL": str(DOUBLES / "libnccl.so.2")} if preloaded else {}
    job = start(bench, 1, trainer="tell_if_allowed", env=env, transport=transport)
    job.finish()
    assert job.events("trainer_result", allowed=allowed)
