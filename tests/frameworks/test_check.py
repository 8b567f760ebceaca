"""`reknit check` passes a script that recovers, and says where another goes wrong."""

import os
import subprocess
import sys

import pytest
from support import preloaded
from support.harness import REKNIT, TRAINERS_DIR


@pytest.fixture
def check(torch_server, tmp_path):
    def run(loop, *flags, **env):
        script = [TRAINERS_DIR / "torch/own_loops.py", loop]
        command = [sys.executable, "-S", preloaded.__file__, "run", torch_server, *script]
        env = {**os.environ, "FAULTS": str(tmp_path), "TMPDIR": str(tmp_path), **env}
        words = [REKNIT, "check", "-n", "2", *flags, "--", *command]
        return subprocess.run(words, env=env, capture_output=True, text=True, timeout=300)

    return run


@pytest.mark.parametrize(
    ("loop", "env"),
    [
        ("meters", {"NO_SEED": "1"}),
        pytest.param("prefetch", {"FULL": "1"}, marks=pytest.mark.thorough),
        pytest.param("averages", {}, marks=pytest.mark.thorough),
    ],
)
def test_a_script_that_recovers_passes(check, tmp_path, loop, env):
    done = check(loop, "--steps", "11", **env)
    assert done.returncode == 0, done.stdout
    assert done.stdout.count(": 1 2 3 4 5 6 7 8 9 10 11\n") == 3
    assert not list(tmp_path.iterdir())


def test_it_names_the_first_difference(check):
    done = check("hidden")
    assert done.returncode == 1
    place = "at the start of step 5, on rank 0, in 'module.0.weight' of State's argument 1."
    assert f"with a lost worker first differs {place}" in done.stdout


@pytest.mark.parametrize(
    ("loop", "flags", "code", "text"),
    [
        ("meters", ["--steps", "2"], 2, "at least 8"),
        ("meters", ["--min-workers", "1"], 2, "the runs would differ"),
        ("iterators", [], 1, "A trainer crashed"),
    ],
)
def test_it_never_passes_what_it_has_not_compared(check, loop, flags, code, text):
    done = check(loop, *flags)
    assert done.returncode == code
    assert text in done.stdout + done.stderr
