"""reknit.torch with tensors on a device.

With REKNIT_TEST_GPU=real that is a GPU. Otherwise torch_double.py stands in for it, and the
comparisons with stock DDP only rehearse, on the CPU and against Gloo.
"""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
from libraries import ON_DOUBLES, REAL, told
from support.harness import EventLog, Job

HERE = Path(__file__).parent
DEVICE, PEER, WIDTH = ("cuda", "nccl", 1024) if REAL else ("cpu", "gloo", 64)


def run_job(directory, command, env=None, **flags):
    with told(Job(directory / "run", 2, command, env, **flags)) as job:
        job.finish()
    assert "Traceback" not in job.output
    assert not job.events("replicas_diverged") and not job.events("rolled_back")
    return job


def steps_by_life(job, rank):
    lives = job.events("trainer_started", rank=rank)
    return [[each["step"] for each in job.events("trainer_step", pid=one["pid"])] for one in lives]


@pytest.mark.parametrize("transport", ["nccl", pytest.param("staged", marks=pytest.mark.thorough)])
def test_calls_and_training_equal_the_cpus_across_a_kill(tmp_path, transport):
    command = [sys.executable, HERE / "torch_twins.py", "cuda" if REAL else "double", tmp_path]
    env = {} if REAL else ON_DOUBLES
    job = run_job(tmp_path, command, env, transport=transport)
    for members in ("1,0", "world"):  # each is made again after the kill
        made = job.events("nccl_ready", slot=0, members=members)
        assert len(made) == (2 if transport == "nccl" else 0)
    assert steps_by_life(job, 0) == [list(range(6))]
    assert steps_by_life(job, 1) == [list(range(5)), [3, 4, 5]]
    steps = job.events("trainer_step")
    assert len({step["model"] for step in steps}) == 6
    assert len({step["own"] for step in steps}) == 2 * 6


def test_only_a_pods_first_process_copies_a_full_checkpoint_off_its_device(tmp_path):
    command = [
        sys.executable,
        HERE / "checkpoint_copies.py",
        "cuda" if REAL else "double",
        tmp_path,
    ]
    with told(Job(tmp_path / "run", 1, command, {} if REAL else ON_DOUBLES, processes=2)) as job:
        job.finish()
    assert job.events("trainer_lost", rank=1) and not job.events("replicas_diverged")
    result_of(job)
    weights = 64 * 64 * 4
    assert job.events("copied", rank=0)[0]["bytes"] >= 2 * weights
    assert all(event["bytes"] < weights for event in job.events("copied", rank=1))


def check_cost(job, weights, gradients):
    """Of one whole step, with its boundary."""
    before, begun, after = job.events("trainer_counted", rank=0)
    step = {name: after[name] - before[name] for name in ("buckets", "waits", "votes", "copied")}
    assert step.pop("buckets") > 10
    assert step == {"waits": 1, "votes": 1, "copied": weights}, "those are the previous weights"
    # The boundary stores this rank's own state and its neighbour's, and sends one of them.
    through_sidecar = after["journal"] - begun["journal"] + 3 * begun["own_state"]
    assert through_sidecar < 1 << 20 < weights
    stock = (2 if gradients == "views" else 3) * weights  # with the buckets and the gradients
    assert 0 < after["memory"] - stock <= weights + (128 << 10)  # with the weights' sums
    looks = job.events("trainer_waited", within="look_for_changes_by_hand", rank=0)
    assert max(look["waits"] for look in looks) == 1, "that is in the step after a comparison"


@pytest.mark.parametrize(
    ("shrink", "gradients", "kills"),
    [
        (12, "views", "stepped"),
        pytest.param(12, "copies", "reduced", marks=pytest.mark.thorough),
        pytest.param(12, "copies", "forward backward", marks=pytest.mark.thorough),
        pytest.param(1, "views", "", marks=pytest.mark.thorough),
    ],
)
def test_steps_with_gpt2s_shapes_cost_little_and_keep_their_bits(
    tmp_path, shrink, gradients, kills
):
    """Each rank compares its weights with those of the same steps on the CPU."""
    device, kills = "cuda" if REAL else "double", kills.split()
    command = [sys.executable, HERE / "gpt2_steps.py", device, tmp_path, shrink, gradients, *kills]
    # A rank that is a fifth of this timeout late makes the others vote once more. But a loss before
    # the vote may take that long to be noticed.
    counts = not REAL and "forward" not in kills
    flags = {"heartbeat_timeout": "10m"} if counts else {}
    with told(Job(tmp_path / "run", 2, command, {} if REAL else ON_DOUBLES, **flags)) as job:
        job.wait_until(lambda: job.events("trainer_result"), "a result", 900)
        job.finish()
    assert "Traceback" not in job.output and not job.events("rolled_back")
    assert [result["resident"] > 10 for result in job.events("trainer_result")] == [True] * 2
    assert len(job.events("trainer_started")) == 2 + len(kills)
    assert {event["mode"] for event in job.events("state_kept")} == {"live"}
    assert job.events("state_borrowed") or not {"reduced", "stepped"} & {*kills}
    if counts:
        check_cost(job, job.events("trainer_result")[0]["weights"], gradients)


def test_a_change_of_weights_shows_in_their_checksum_on_the_device():
    command = [sys.executable, HERE / "changed_weights.py", "cuda" if REAL else "double"]
    with told(EventLog()) as event_log:
        process = event_log.spawn(command, {} if REAL else ON_DOUBLES)
        event_log.wait_for_silence()
        assert process.wait() == 0


def ddp(backend, directory, *options):
    trainer = HERE / "ddp_trainer.py"
    return [sys.executable, trainer, DEVICE, backend, directory, f"--width={WIDTH}", *options]


def result_of(event_log):
    first, second = event_log.events("trainer_result")
    assert first["model"] == second["model"]
    return first


@pytest.fixture(scope="module")
def undisturbed_ddp(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ddp")
    job = run_job(directory, ddp("reknit", directory))
    assert len(job.events("trainer_started")) == 2
    assert bool(job.events("nccl_ready")) == REAL
    return result_of(job)


@pytest.mark.thorough
def test_ddp_ends_with_the_same_bits_after_a_kill(tmp_path, undisturbed_ddp):
    job = run_job(tmp_path, ddp("reknit", tmp_path, "--fatal-step=15"))
    assert steps_by_life(job, 0) == [list(range(40))]
    first, second = steps_by_life(job, 1)
    assert first == list(range(16)) and 10 <= second[0] <= 15
    assert result_of(job)["model"] == undisturbed_ddp["model"]


@pytest.mark.thorough
def test_ddp_gives_the_bits_of_torchs_own_backend(tmp_path, undisturbed_ddp):
    with told(EventLog()) as stock:
        for rank in range(2):
            stock.spawn(ddp(PEER, tmp_path), {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"})
        stock.wait_for("trainer_result", 2)  # how torch's own backend shuts down is not on trial
    assert undisturbed_ddp["model"] == result_of(stock)["model"]


@pytest.mark.hardware
@pytest.mark.parametrize(
    ("option", "env"),
    [
        ("--bfloat16", {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
        ("--compiled", {}),
    ],
)
def test_other_kinds_of_ddp_end_with_the_same_bits_after_a_kill(tmp_path_factory, option, env):
    models = []
    for fault in ([], ["--fatal-step=15"]):
        directory = tmp_path_factory.mktemp("ddp")
        job = run_job(directory, ddp("reknit", directory, option, *fault), env)
        assert len(job.events("trainer_started")) == 2 + len(fault) and job.events("nccl_ready")
        models.append(result_of(job)["model"])
    assert models[0] == models[1]


@pytest.mark.hardware
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_librarys_arrays_follow_its_streams(tmp_path, library):
    if not importlib.util.find_spec(library):
        pytest.skip(f"{library} is not installed")
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    without_pips = os.pathsep.join(each for each in folders if "nvidia/nccl" not in each)
    command = [sys.executable, HERE / "array_libraries.py", library]
    job = run_job(tmp_path, command, {"LD_LIBRARY_PATH": without_pips})
    assert job.events("nccl_ready") and not job.events("trainer_lost")
