"""The Python package, in real jobs. Most assertions are in python_api_trainers.py."""

import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import reknit
from reknit._core.pickling import Unpickler
from support.harness import (
    BUILD,
    ENVIRONMENT,
    PATIENCE,
    ROOT,
    TRAINERS_DIR,
    assert_passed,
)

TRAINERS = TRAINERS_DIR / "python/python_api_trainers.py"
DIGITS = ROOT / "docs" / "examples" / "digits.py"


@pytest.fixture
def start(start_job):
    def start_trainer(workers, *arguments, **flags):
        return start_job(workers, [sys.executable, TRAINERS, *arguments], env=ENVIRONMENT, **flags)

    return start_trainer


def run_alone(command, **env):
    """Runs a command with no sidecar, and no help in finding the package."""
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("REKNIT_", "PYTHONPATH"))}
    options = {"capture_output": True, "text": True, "timeout": 5 * PATIENCE}
    return subprocess.run(command, env={**plain, **env}, **options)


@pytest.mark.parametrize(
    ("trainer", "workers"),
    [
        ("every_type_and_operator", 3),
        ("layouts", 2),
        ("objects_and_properties", 3),
        ("asynchronous", 2),
        ("misuse", 2),
    ],
)
def test_calls(start, trainer, workers):
    assert_passed(start(workers, trainer))


@pytest.mark.parametrize("trainer", ["shared_memory", "checkpoint_due"])
def test_calls_in_little_memory(start, trainer):
    assert_passed(start(2, trainer, memory="96Mi"))


def test_a_checkpoint_loads_as_writable_copies(start, tmp_path):
    job = start(2, "checkpoint_and_crash", tmp_path / "crashed")
    assert_passed(job, crashes=1)
    assert len(job.events("restored")) == 1


def test_a_forked_child_is_refused_and_holds_no_socket(start, tmp_path):
    job = start(1, "forks_and_crashes", tmp_path / "forked")
    assert_passed(job, crashes=1)
    assert job.events("child", sockets=0, parents=2)


def test_ctrl_c_ends_a_wait_and_the_call_goes_on(start, tmp_path):
    assert_passed(start(2, "interrupted_call", tmp_path / "interrupted"))


def test_a_signal_ends_the_wait_in_init(start, tmp_path):
    job = start(2, "interrupted_init", tmp_path / "interrupted")
    job.finish()
    assert len(job.events("passed")) == 2


@pytest.mark.parametrize(("how", "crashes"), [("cleanly", 0), ("sigterm", 1), ("exception", 1)])
def test_only_a_clean_exit_finalizes(start, tmp_path, how, crashes):
    job = start(1, "exits", how, tmp_path / "exited")
    job.finish()
    assert len(job.events("trainer_lost")) == crashes
    assert len(job.events("exiting")) == 1


def test_an_exit_with_calls_in_flight_does_not_finalize(start, tmp_path):
    assert "finalize" in start(1, "exits", "calls_in_flight", tmp_path / "exited").failure()


@pytest.mark.parametrize(
    ("way", "usual", "odd"),
    [
        ("kind", "allreduce(float64[2], op=sum)", "barrier()"),
        ("count", "float64[2]", "float64[500000]"),
        ("type", "float64[2]", "int64[2]"),
        ("op", "op=sum", "op=max"),
        ("root", "root=0", "root=1"),
        ("name", 'name="a"', 'name="b"'),
        ("columns", "float64[*, 3]", "float64[*, 4]"),
        ("step", "checkpoint(step=1)", "checkpoint(step=2)"),
        ("finalize", "barrier()", "finalize()"),
        ("object_root", "broadcast_object(root=0)", "broadcast_object(root=1)"),
    ],
)
def test_calls_that_disagree_are_named_on_every_rank(start, way, usual, odd):
    job = start(3, "disagrees", way)
    assert job.wait() == (0 if way == "object_root" else 70)
    errors = job.events("mismatch")
    assert sorted(error["rank"] for error in errors) == [0, 1, 2]
    assert all(usual in error["text"] and odd in error["text"] for error in errors)


def test_workers_that_differ_in_must_match_all_fail(start):
    job = start(3, "differs")
    job.failure()
    texts = [error["text"] for error in job.events("mismatch")]
    assert len(texts) == 3
    assert all(word in text for text in texts for word in ("data", "v1", "v2"))


@pytest.mark.parametrize(("error", "code"), [("MismatchError", 70), ("UsageError", 1)])
def test_exit_codes_of_uncaught_errors(error, code):
    program = f"import reknit\ntry: reknit.init()\nfinally: raise reknit.{error}('the reason')"
    library = str(BUILD / "lib" / "libreknit.so")
    ended = run_alone([sys.executable, "-c", program], REKNIT_LIBRARY=library, **ENVIRONMENT)
    assert ended.returncode == code
    assert "the reason" in ended.stderr
    assert "reknit run" in ended.stderr and "reknit.dev/enabled" in ended.stderr


def test_pip_installs_a_package_that_works_by_itself(start_job, tmp_path):
    sources = shutil.copytree(ROOT / "sidecar", tmp_path / "sidecar")
    python = tmp_path / "venv" / "bin" / "python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"]
    installed = run_alone([*pip, sources / "python"], PKG_CONFIG_LIBDIR="/none", PKG_CONFIG_PATH="")
    assert installed.returncode == 0, installed.stdout + installed.stderr
    shutil.rmtree(sources)
    assert list(tmp_path.glob("venv/lib/*/site-packages/reknit/py.typed"))
    assert "libwebsockets-dev" in run_alone([python, "-m", "reknit"]).stderr

    program = (
        "import numpy, reknit\n"
        "with reknit.init() as world: print(reknit.__version__, world.allreduce(numpy.ones(1)))"
    )
    job = start_job(2, ["env", "REKNIT_LIBRARY=/no/such.so", python, "-I", "-c", program])
    job.finish()
    header = (ROOT / "sidecar" / "include" / "reknit.h").read_text()
    version = re.search(r'REKNIT_VERSION "(.*)"', header)[1]
    assert job.output.count(version) >= 2 and job.output.count("[2.]") == 2

    def library_chosen(offered):
        program = "from reknit._core.library import load; print(load()._name)"
        return Path(run_alone([python, "-I", "-c", program], REKNIT_LIBRARY=offered).stdout.strip())

    assert library_chosen(BUILD / "lib" / "libreknit.so").parent == BUILD / "lib"
    assert library_chosen("/no/such.so").parent.parts[-2:] == ("site-packages", "reknit")


@pytest.mark.parametrize(
    "name", ["_errors.UsageError", "_world.Checkpoint", "_sampler.ElasticSampler"]
)
def test_a_stored_pickle_finds_a_class_of_the_first_release(name):
    module, _, kind = name.partition(".")
    stored = io.BytesIO(f"creknit.{module}\n{kind}\n.".encode())
    assert Unpickler(stored).load() is getattr(reknit, kind)


def test_the_digits_example_learns_and_survives_a_loss(start_job):
    def hashes(job):
        job.finish()
        assert float(re.search(r"test accuracy ([\d.]+)", job.output)[1]) > 0.9
        return re.findall(r"model sha256 ([0-9a-f]{64})", job.output)

    command = [sys.executable, DIGITS, "--steps=150"]
    expected = hashes(start_job(2, command, env=ENVIRONMENT))
    assert len(expected) == 2 and expected[0] == expected[1]

    job = start_job(2, [*command, "--step-delay=0.02"], env=ENVIRONMENT)
    job.wait_for_text("step 30 ")
    job.kill_workers(0)
    assert hashes(job) == expected
    assert "resumes from checkpoint" in job.output
