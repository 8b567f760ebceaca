"""The reknit-exec that stands for a launcher. tests/frameworks starts it through real ones."""

import sys

import pytest
from support.harness import PATIENCE, REKNIT_EXEC

DELEGATE = '"$REKNIT_EXEC" --delegate'


def test_sigterm_passes_the_shell_which_cannot_hide_the_code(event_log, tmp_path):
    trainer = "trap 'echo bye; exit 0' TERM; echo ready; while :; do sleep 0.05; done"
    command = [REKNIT_EXEC, "sh", "-c", f'{DELEGATE} sh -c "$0" | cat; echo after', trainer]
    first = event_log.spawn(command, {"REKNIT_DIR": str(tmp_path)})
    event_log.wait_for_text("ready")
    first.terminate()
    assert first.wait(PATIENCE) == 75
    event_log.wait_for_silence()
    assert event_log.lines == ["ready", "bye", "after"]


def test_a_second_launcher_is_refused(start_job):
    train = f"{DELEGATE} {sys.executable} -c 'import reknit; reknit.init().finalize()'"
    job = start_job(1, ["sh", "-c", f"{train} && {train} && echo both"])
    assert job.wait() != 0
    assert "a second launcher" in job.output and "both" not in job.lines


@pytest.mark.parametrize(
    ("line", "runs"),
    [
        ("mkdir once && echo prepared && PYTHON", 1),
        ("set -e\nmkdir 'on ce'; echo \"prepared\"\nexec PYTHON 2>&1\n", 1),
        ("echo prepared; PYTHON 2>&1 | cat", 1),
        ("echo prepared; export DEVICE=$LOCAL_RANK; PYTHON", 2),
        (f"echo prepared; PYTHON && {sys.executable} -c pass", 2),
    ],
)
def test_a_line_that_only_prepares_before_its_python_runs_once(start_job, tmp_path, line, runs):
    python = f"{sys.executable} -c 'import reknit; reknit.init().finalize(); print(\"trained\")'"
    command = ["sh", "-c", f"cd '{tmp_path}'; " + line.replace("PYTHON", python)]
    job = start_job(1, command, processes=2)
    job.finish()
    assert (job.output.count("prepared"), job.output.count("trained")) == (runs, 2)


@pytest.mark.thorough
def test_the_jobs_failure_says_that_a_line_gave_two_processes_one_local_rank(start_job):
    train = "import reknit; reknit.init().finalize()"
    job = start_job(1, ["sh", "-c", f"LOCAL_RANK=0 {sys.executable} -c '{train}'"], processes=2)
    assert "the same LOCAL_RANK" in job.failure()
