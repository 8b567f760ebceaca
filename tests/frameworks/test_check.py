"""`reknit check` passes a script that recovers, and says where another goes wrong."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from support import preloaded
from support.harness import REKNIT, TRAINERS_DIR, own_loop


def forked(server):
    return [sys.executable, "-S", preloaded.__file__, "run", server]


@pytest.fixture
def check(torch_server, tmp_path):
    def run(loop, *flags, command=None, **env):
        command = command or [*forked(torch_server), *own_loop(loop)]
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


@pytest.mark.thorough
@pytest.mark.parametrize("style", sorted(path.stem for path in TRAINERS_DIR.glob("styles/*.py")))
def test_scripts_in_well_known_styles_pass(check, start_job, torch_server, tmp_path, style):
    """Each has only the lines of Reknit's that the manual shows."""
    for split in ("train", "val"):
        (np.arange(500, dtype=np.uint16) * 7 % 31).tofile(tmp_path / f"{split}.bin")
    script = TRAINERS_DIR / f"styles/{style}.py"
    # Accelerate is patched as it is imported, by a hook that a fork lacks.
    python = [*forked(torch_server), TRAINERS_DIR / "unchanged/hooked.py"]
    python = [sys.executable] if "Accelerator" in script.read_text() else python
    done = check(style, command=[*python, script, tmp_path])
    logs = "".join(path.read_text() for path in tmp_path.glob("reknit-check-*/*.log"))
    assert done.returncode == 0, done.stdout + logs
    assert "all three runs have the same bits" in done.stdout
    job = start_job(2, [*python, script, tmp_path])
    job.finish()
    assert not job.events("trainer_lost")


def test_it_names_the_first_difference(check):
    done = check("hidden")
    assert done.returncode == 1
    # Step 3 is wrong too if the loss cuts its allreduce short for the other rank.
    place = "at the start of step [45], on rank 0, in 'module.0.weight' of State's argument 1."
    assert re.search(f"with a lost worker first differs {place}", done.stdout)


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
