"""python -m reknit.export gives the model that a finished job had."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from reknit.export.__main__ import main
from safetensors.torch import load_file
from support.harness import TRAINERS_DIR, own_loop
from support.torch_common import digest

SAMPLES = Path(__file__).parent / "format-1"


@pytest.fixture
def export(monkeypatch, tmp_path):
    def run(directory, *flags):
        output = tmp_path / "model.safetensors"
        monkeypatch.setattr(sys, "argv", ["export", str(directory), str(output), *flags])
        main()
        return load_file(output)

    return run


@pytest.mark.parametrize(
    ("env", "processes"),
    [
        ({}, 1),
        ({"SHARDED": "1"}, 2),
        pytest.param({"FULL": "1"}, 1, marks=pytest.mark.thorough),
        pytest.param({"SLICED": "1"}, 2, marks=pytest.mark.thorough),
        pytest.param({"SLICED": "1", "SHARDED": "1"}, 2, marks=pytest.mark.thorough),
    ],
    ids=["live", "sharded", "full", "live, sliced", "sharded, sliced"],
)
def test_it_gives_the_final_model(start_with_faults, export, tmp_path, capsys, env, processes):
    directory, saved = tmp_path / "checkpoints", tmp_path / "expected.pt"
    script = [*own_loop("exported"), saved]
    start_with_faults(2, script, env=env, checkpoint_dir=directory, processes=processes).finish()
    assert bool(list(directory.glob("checkpoint-*-s3/image-*"))) == (env.keys() <= {"SLICED"})
    model, other = torch.load(saved)
    torch.testing.assert_close(export(directory), model, rtol=0, atol=0)
    assert "at step 3" in capsys.readouterr().out
    torch.testing.assert_close(export(directory, "--model", "other"), dict(other), rtol=0, atol=0)
    with pytest.raises(SystemExit, match=r"no such model.*'argument 1', 'other'"):
        export(directory, "--model", "2")

    (slot,) = directory.glob("checkpoint-*-s3/slot-0.rk")
    data = bytearray(slot.read_bytes())
    data[len(data) // 2] ^= 1
    slot.write_bytes(data)
    assert not torch.equal(export(directory)["0.weight"], model["0.weight"])
    assert "the contents of slot-0.rk have changed" in capsys.readouterr().err


def test_it_gives_the_model_at_a_break_inside_an_epoch(start_with_faults, export, tmp_path, capsys):
    directory = tmp_path / "checkpoints"

    def train(steps, **flags):
        return start_with_faults(
            2, [TRAINERS_DIR / "torch/live_loops.py", "BestBatch", steps], **flags
        )

    def weights(job):
        job.finish()
        return job.events("trainer_result")[0]["weights"]

    expected, tensors = weights(train("4", checkpoint_dir=directory)), export(directory)
    names = [f"{layer}.{kind}" for layer in (0, 1, 2, 5) for kind in ("weight", "bias")]
    assert digest(tensors[name] for name in names) == expected
    assert not capsys.readouterr().err

    assert weights(train("7", checkpoint_dir=directory)) == weights(train("7"))


@pytest.fixture
def train(start_job, start_with_faults, tmp_path):
    def start(loop, steps, planned=(), env=(), **flags):
        script = [TRAINERS_DIR / "torch/live_loops.py", loop, steps]
        env = {"CRASHED": str(tmp_path / "crashed"), **dict(env)}
        if loop == "Exits":  # a preloaded script runs no exit handlers of C's
            return start_job(
                2, [sys.executable, *script], env={"FAULTS": str(tmp_path), **env}, **flags
            )
        return start_with_faults(2, script, planned, env, **flags)

    return start


def model_of(job):
    job.finish()
    assert "Traceback" not in job.output and not job.events("replicas_diverged")
    (model,) = {event["model"] for event in job.events("trainer_result", rank=0)}
    return model


def digest_of(tensors):
    """In the order of the network's state_dict."""
    kinds = ["weight", "bias", "running_mean", "running_var", "num_batches_tracked"]
    names = [f"{layer}.{kind}" for layer in range(6) for kind in kinds]
    return digest(tensors[name] for name in names if name in tensors)


@pytest.mark.parametrize(
    ("loop", "env"),
    [
        ("Exits", {}),
        pytest.param("Exits", {"FULL": "1"}, marks=pytest.mark.thorough),
        pytest.param("Sliced", {}, marks=pytest.mark.thorough),
        ("Converts", {}),
        ("Converts", {"FULL": "1"}),
    ],
)
def test_a_loop_that_is_left_otherwise_leaves_its_model(train, export, tmp_path, capsys, loop, env):
    directory = tmp_path / "checkpoints"
    job = train(loop, 5, env=env, checkpoint_dir=directory)
    assert model_of(job) == digest_of(export(directory))
    assert len(job.events("trainer_lost")) == (loop == "Exits") and not job.events("rolled_back")
    printed = capsys.readouterr()
    assert "at step 5" in printed.out and not printed.err

    shutil.rmtree(*directory.glob("checkpoint-*-s5"))
    export(directory)
    printed = capsys.readouterr()
    assert "not the final model" in printed.err
    assert ("at step 0" in printed.out) == (not env)  # the newest full checkpoint is written too


@pytest.mark.thorough
@pytest.mark.parametrize(("loop", "steps"), [("Returns", 1), ("Returns", 4), ("Breaks", 4)])
def test_a_new_job_goes_on_from_the_checkpoint_before(train, export, tmp_path, loop, steps):
    directory = tmp_path / "checkpoints"
    first = model_of(train(loop, steps, checkpoint_dir=directory))
    assert "holds a finished run" in train(loop, steps, checkpoint_dir=directory).failure()
    assert digest_of(export(directory)) == first
    longer = model_of(train(loop, 7, checkpoint_dir=directory))
    assert longer == model_of(train(loop, 7)) == digest_of(export(directory))


@pytest.mark.thorough
@pytest.mark.parametrize("env", [{}, {"FULL": "1"}], ids=["live", "full"])
def test_so_does_a_job_that_loses_a_rank_after_saving_them(train, export, tmp_path, env):
    directory = tmp_path / "checkpoints"
    job = train("LostAtEnd", 4, [(0, "saved", 1, "trainer")], env, checkpoint_dir=directory)
    assert model_of(job) == digest_of(export(directory))
    assert "only the final models" in job.events("rolled_back")[-1]["message"]


def test_it_reads_format_1(export):
    tensors = export(SAMPLES / "torch")
    layers = torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout()
    torch.nn.Sequential(*layers, torch.nn.Linear(4, 1)).load_state_dict(tensors)
    assert tensors["1.num_batches_tracked"] == 6


def test_it_says_why_it_cannot(export, tmp_path):
    cut = shutil.copytree(SAMPLES / "torch", tmp_path / "cut")
    next(cut.glob("*/slot-1.rk")).unlink()
    for directory, text in [
        (tmp_path / "absent", "No such file"),
        (tmp_path, "holds no whole checkpoint"),
        (cut, "holds no whole checkpoint"),
        (SAMPLES / "numpy", r"not made by reknit\.torch\.State"),
    ]:
        with pytest.raises(SystemExit, match=text):
            export(directory)
