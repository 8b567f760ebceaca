"""Real launchers in a job's command, and scripts that never name Reknit."""

import importlib.util
import os
import signal
import sys
from pathlib import Path

import pytest
from support.harness import TRAINERS_DIR, free_port, poll_until

SCRIPT = TRAINERS_DIR / "torch" / "torch_launched.py"
SPAWNING = TRAINERS_DIR / "torch" / "torch_spawning.py"
ENV = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture
def launch(start_job, tmp_path):
    def start(workers, line, kind, orders=(), **flags):
        for order in orders:
            (tmp_path / order).touch()
        command = ["bash", "-uc", line.format(f"{SCRIPT} {kind} {tmp_path}")]
        return start_job(workers, command, env=ENV, **flags)

    return start


def finish(job, ranks, mode):
    job.finish()
    results = {event["rank"]: event["weight"] for event in job.events("result")}
    assert results == dict.fromkeys(range(ranks), 15 * sum(range(ranks + 1)))
    assert [event["mode"] for event in job.events("protection")] == [mode]


@pytest.mark.every_release
def test_under_torchrun_only_a_rank_that_exits_3_restarts(launch, tmp_path):
    (tmp_path / "train.sh").write_text(
        "set -u\necho prepared\n"
        'torchrun --nproc-per-node 2 --node-rank $RANK --role r "$@"\n'
        "echo after\n"
    )
    job = launch(1, f"bash {tmp_path}/train.sh {{}}", "state", ["exit-1-6"], processes=2)
    finish(job, 2, "replay")
    assert (job.lines.count("prepared"), job.lines.count("after")) == (1, 1)
    assert sorted(event["rank"] for event in job.events("began")) == [0, 1, 1]
    variables = job.events("began", rank=1)[0]["env"]
    expected = {"ROLE_RANK": "1", "LOCAL_RANK": "1", "GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1"}
    assert (expected | {"ROLE_NAME": "r", "WORLD_SIZE": "2"}).items() <= variables.items()


def test_on_its_own_backend_all_ranks_restart_after_a_loss(launch):
    job = launch(2, "python -m torch.distributed.run --nnodes 2 {}", "stock", ["wait-0-3"])
    job.kill_workers(job.wait_for("waiting")["worker"])
    finish(job, 2, "restart")
    assert "torch_launched.py" in job.events("protection")[0]["message"]
    assert {event["backend"] for event in job.events("result")} == {"gloo"}
    counts = [event["env"]["TORCHELASTIC_RESTART_COUNT"] for event in job.events("began")]
    assert counts[:2] == ["0", "0"] and counts[-1] == counts[-2] != "0"


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_on_its_own_backend_a_job_outlives_all_of_its_pods(launch, workers):
    job = launch(workers, "python {}", "stock", ["wait-0-2", "wait-0-4"])
    for count in (1, 2):
        job.wait_for("waiting", count)
        poll_until(lambda: job.roster().get("mayStartOver"), "the mode")
        job.kill_workers(*range(workers))
    finish(job, workers, "restart")
    assert job.events("rolled_back", **{"from": "script"})


@pytest.mark.parametrize(
    ("kind", "workers", "processes"),
    [("spawn", 1, 2), pytest.param("fork", 2, 1, marks=pytest.mark.thorough)],
)
def test_a_script_that_starts_its_own_ranks_restarts(start_job, tmp_path, kind, workers, processes):
    command = ["python", SPAWNING, kind, tmp_path, free_port()]
    (tmp_path / "wait").touch()
    job = start_job(workers, command, env=ENV, processes=processes)
    waiting = job.wait_for("waiting")
    if workers == 1:
        os.kill(waiting["pid"], signal.SIGKILL)
    else:
        job.kill_workers(waiting["worker"])
    finish(job, 2 * workers, "restart")
    assert {event["first"] for event in job.events("result")} == {3}
    assert len(job.events("ended")) == workers


@pytest.mark.thorough
def test_on_its_own_backend_a_notice_comes_at_once_and_a_spare_steps_in(launch):
    job = launch(2, "torchrun --nnodes 2 {} | cat", "stock", ["wait-1-2"], spares=1)
    worker = job.wait_for("waiting")["worker"]
    job.wait_for_spares(*{0, 1, 2} - {event["worker"] for event in job.events("began")})
    job.give_notice(worker)
    job.wait_for("terminated")
    finish(job, 2, "restart")


@pytest.mark.thorough
def test_on_its_own_backend_a_rank_that_has_ended_restarts_too(launch):
    job = launch(2, "python {}", "stock", ["exit-1-6"])
    finish(job, 2, "restart")
    assert len(job.events("began", rank=0)) == 2


@pytest.mark.thorough
def test_on_its_own_backend_crashes_end_the_job(launch):
    job = launch(1, "python {}", "stock", ["always-0"])
    job.wait_for("began", 3)
    job.wait_for("began", 6)
    assert "crashed 6 times" in job.failure()


@pytest.mark.thorough
@pytest.mark.parametrize(
    "launcher",
    [
        "accelerate launch --cpu",
        "accelerate launch --multi_gpu --num_processes 2",
        "python -m torch.distributed.launch --nproc_per_node 2",
        "torchrun --nproc-per-node 2 --node-rank $RANK",
        "PET_NPROC_PER_NODE=auto torchrun --run-path",
        "name=torch; ${{name}}run --nproc-per-node 2",  # which reknit-exec cannot see coming
    ],
)
def test_other_launchers(launch, launcher):
    job = launch(1, "echo prepared; " + launcher + " {}", "state", processes=2)
    finish(job, 2, "replay")
    assert job.lines.count("prepared") == (2 if "name=" in launcher else 1)
    flags = ["--local-rank=1"] if "distributed.launch" in launcher else []
    assert job.wait_for("began", rank=1)["flags"] == flags


@pytest.mark.thorough
def test_deepspeed_as_the_launcher(launch):
    """`make test-release-oldest-trainers` has it installed."""
    if not importlib.util.find_spec("deepspeed"):
        pytest.skip("deepspeed is not installed")
    job = launch(1, "echo prepared; deepspeed --num_gpus 2 {}", "stock", ["exit-1-3"], processes=2)
    finish(job, 2, "restart")
    assert job.lines.count("prepared") == 1
    assert [event["flags"] for event in job.events("began", rank=1)] == [["--local_rank=1"]] * 2


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("line", "flags", "reason"),
    [
        ("torchrun --nproc-per-node 3 {}", {}, "asks for 3 processes in each pod"),
        ("python {}", {"min_workers": 1}, "min-workers needs Reknit's backend"),
        ("python {0} && python {0}", {}, "an earlier script of this command has finished"),
    ],
)
def test_refusals(launch, line, flags, reason):
    job = launch(2, line, "stock", **flags)
    assert job.wait() != 0
    assert reason in job.output and job.events("job_failed")


@pytest.mark.thorough
def test_a_launched_script_that_is_not_distributed_finishes(start_job):
    job = start_job(1, ["torchrun", "--no-python", "python", "-c", "print('ran')"], env=ENV)
    job.finish()
    assert job.lines.count("ran") == 1


def test_only_a_process_that_can_reach_init_process_group_is_a_rank():
    from reknit._launch.spawning import _runs_a_rank

    script = {"__name__": "script"}
    exec(
        "def setup(): dist.init_process_group()\n"
        "class Runner:\n"
        "    def run(self): setup()\n"
        "def train(): Runner().run()\n"
        "def download(): download()\n",
        script,
    )
    assert _runs_a_rank(script["train"]) and _runs_a_rank(script["Runner"]().run)
    assert not _runs_a_rank(script["download"]) and not _runs_a_rank(None)
