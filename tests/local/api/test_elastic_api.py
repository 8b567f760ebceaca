"""What trainers see of an elastic job, of the trace and of a preemption."""

import os
import re
import signal
import subprocess
import sys

import pytest
from support.harness import (
    BUILD,
    ENVIRONMENT,
    PATIENCE,
    ROOT,
    TRAINERS_DIR,
    assert_passed,
    poll_until,
    reknit,
)

TRAINERS = TRAINERS_DIR / "python/elastic_trainers.py"
C_TRAINER = TRAINERS_DIR / "c/c_elastic_trainer.c"
EXAMPLE = ROOT / "docs" / "examples" / "elastic_digits.py"

# With a long heartbeat timeout, a slow worker does not make the job start small.
ELASTIC = {"min_workers": 2, "heartbeat_timeout": "60s", "env": ENVIRONMENT}


def python(*arguments):
    return [sys.executable, TRAINERS, *arguments]


def assert_shrunk(job, count):
    assert_passed(job, count, crashes=None)
    assert job.events("ring_shrunk") and not job.events("rolled_back")


def line_of(path, text):
    (number,) = [n for n, line in enumerate(path.read_text().splitlines(), 1) if text in line]
    return f"{path.name}:{number}"


def sites(job, name):
    return {event["site"] for event in job.events("call") if name in event["signature"]}


def test_python_calls_with_an_absent_rank(start_job):
    assert_shrunk(start_job(3, python("absent_rank"), restart_delay="1h", **ELASTIC), 2)


def test_c_calls_with_an_absent_rank_and_their_sites(start_job, tmp_path):
    program, library = tmp_path / "trainer", BUILD / "lib"
    linking = [f"-L{library}", "-lreknit", f"-Wl,-rpath,{library}", "-fPIE", "-pie"]
    subprocess.check_call(["cc", "-g", f"-I{BUILD}/include", C_TRAINER, *linking, "-o", program])
    job = start_job(3, [program], restart_delay="1h", trace=True, **ELASTIC)
    assert_shrunk(job, 2)
    assert not job.events("trainer_lost")
    (site,) = sites(job, "older")
    module, offset = site.split("+")
    found = subprocess.check_output(["addr2line", "-se", tmp_path / module, offset], text=True)
    assert found.split()[0] == line_of(C_TRAINER, "&older")


def test_the_trace_names_the_line_in_python(start_job):
    job = start_job(1, python("traced"), trace=True, env=ENVIRONMENT)
    job.finish()
    (site,) = sites(job, "traced")
    assert site.endswith("/" + line_of(TRAINERS, 'name="traced"'))


@pytest.mark.parametrize("mode", ["common", "partitioned"])
def test_each_sample_is_used_once_through_a_shrink_a_crash_and_a_regrow(start_job, tmp_path, mode):
    job = start_job(3, python("sampling", tmp_path, mode), **ELASTIC)
    job.wait_for("epoch", number=0)
    (tmp_path / "welcome").touch()
    assert_shrunk(job, 3)
    assert job.events("trainer_lost") and job.events("ring_grew")

    reports = {(e["number"], e["step"], tuple(e["uses"])) for e in job.events("epoch")}
    numbers, _, epochs = zip(*sorted(reports), strict=True)
    assert numbers == tuple(range(len(numbers))), "the ranks disagree on an epoch"
    whole = (1,) * 94
    if mode == "common":
        assert set(epochs) == {whole}
    else:
        assert sum(epochs[0][40:63]) == 4 * 3, "rank 1 took four steps"
        assert all(max(uses) == 1 and all(uses[:40] + uses[63:]) for uses in epochs)
        assert epochs[-1] == whole


def test_the_example_uses_every_image_through_a_shrink(start_job):
    command = [sys.executable, EXAMPLE, "--epochs=6", "--step-delay=0.02"]
    job = start_job(2, command, restart_delay="1h", **{**ELASTIC, "min_workers": 1})
    job.wait_for_text("epoch 0:")
    job.kill_workers(0)
    job.finish()
    report = re.search(r"epoch 5: (\d+) images so far, 1 workers, accuracy (\S+)", job.output)
    assert report and int(report[1]) == 6 * 1797 and float(report[2]) > 0.9


def start_displaced(start_job, directory, **flags):
    """A shell reports the exit code of each trainer, which reknit-exec would hide.

    Both ignore the SIGTERM that follows a hand-over, so that it cannot race with the exit.
    """
    script = """"$@"; code=$?; echo '{"event": "exited", "code": '$code'}'; exit $code"""
    command = ["sh", "-c", f"trap '' TERM; {script}", "sh", *python("displaced", directory)]
    job = start_job(2, command, env=ENVIRONMENT, restart_delay="1h", **flags)
    job.wait_for("saved", 2)
    return job


def finish_displaced(job, directory, displaced):
    job.wait_for("exited", displaced, code=75)
    (directory / "stop").touch()
    assert_passed(job, 2, crashes=None)
    assert sum(line.startswith("reknit: ") for line in job.lines) == displaced, "each says why"


def test_a_trainer_that_is_handed_over_exits_75_quietly(start_job, tmp_path):
    job = start_displaced(start_job, tmp_path, spares=1)
    worker = int(job.status()["slots"][1]["pod"].removeprefix("worker-"))
    os.kill(job.group(worker), signal.SIGTERM)
    step = job.wait_for("handed_over", slot=1)["step"]
    job.wait_for("loaded", rank=1, step=step)
    finish_displaced(job, tmp_path, displaced=1)


def test_a_trainer_that_is_rolled_back_exits_75_quietly(start_job, tmp_path):
    job = start_displaced(start_job, tmp_path, memory="64Mi")
    (tmp_path / "hoard").touch()
    job.wait_for("unprotected", slot=1)
    os.kill(job.wait_for("joined", rank=1)["pid"], signal.SIGKILL)
    step = job.wait_for("rolled_back")["step"]
    job.wait_for("loaded", 2, step=step)
    finish_displaced(job, tmp_path, displaced=2)


@pytest.mark.parametrize("where", ["init", "computing", "call", "finalize"])
def test_a_sigterm_handler_cannot_exit_0(start_job, event_log, where):
    """The trainers join from outside, so no reknit-exec mends the exit code."""
    job = start_job(2, ["sleep", "1000"])

    def join(worker, *arguments):
        directory = job.directory / f"worker-{worker}"
        poll_until(lambda: reknit("ready", "--dir", directory).returncode == 0, "the sidecar")
        paths = {"REKNIT_DIR": str(directory), "REKNIT_LIBRARY": str(BUILD / "lib/libreknit.so")}
        return event_log.spawn(python(*arguments), {**ENVIRONMENT, **paths})

    if where != "init":
        join(1, "idle")
    assert join(0, "preempted", where).wait(PATIENCE) == 75
    event_log.wait_for_text("a signal ended this trainer")
    assert not job.events("job_finished")
