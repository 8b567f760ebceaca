"""libreknit as a C programmer meets it."""

import os
import re
import signal
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from support.harness import (
    BUILD,
    PATIENCE,
    REKNIT,
    ROOT,
    TRAINERS_DIR,
    assert_passed,
    poll_until,
)

LIBRARY = BUILD / "lib" / "libreknit.so"
KMEANS = BUILD / "examples" / "kmeans"
IRIS = Path(find_spec("sklearn").origin).with_name("datasets") / "data" / "iris.csv"


def output_of(*command, **env):
    return subprocess.check_output(command, text=True, env={**os.environ, **env})


def test_the_library_exports_its_header_and_needs_only_libc():
    header = (ROOT / "sidecar" / "include" / "reknit.h").read_text()
    for name in ("lightgbm.h", "scripts.h"):  # for the Python package
        header += (ROOT / "sidecar" / "client" / name).read_text()
    declared = set(re.findall(r"^REKNIT_API [^(]*?(reknit_\w+)\(", header, re.MULTILINE))
    symbols = output_of("nm", "--dynamic", "--defined-only", LIBRARY).splitlines()
    assert {line.split()[-1] for line in symbols} == declared
    dynamic = output_of("readelf", "--dynamic", LIBRARY)
    needed = re.findall(r"NEEDED.*\[(.*)\]", dynamic)
    # On arm64 the stack protector's guard lies in libc's loader.
    assert [name for name in needed if not name.startswith("ld-linux")] == ["libc.so.6"]
    assert re.findall(r"SONAME.*\[(.*)\]", dynamic) == ["libreknit.so.0"]


def test_a_program_built_with_pkg_config(start_job, tmp_path):
    search_path = str(BUILD / "lib" / "pkgconfig")
    flags = output_of("pkg-config", "--cflags", "--libs", "reknit", PKG_CONFIG_PATH=search_path)
    source, program = TRAINERS_DIR / "c/c_api_trainer.c", tmp_path / "trainer"
    output_of("cc", "-std=c99", "-pedantic-errors", source, *flags.split(), "-o", program)
    job = start_job(3, [program], env={"LD_LIBRARY_PATH": str(LIBRARY.parent)})
    assert_passed(job)


def test_the_kmeans_example_matches_numpy(start_job):
    rows = np.loadtxt(IRIS, delimiter=",", skiprows=1)[:, :4]
    centers = rows[::50]
    for _ in range(20):
        nearest = ((rows[:, None] - centers) ** 2).sum(axis=2).argmin(axis=1)
        centers = np.array([rows[nearest == k].mean(axis=0) for k in range(3)])
    job = start_job(3, [KMEANS, IRIS])
    job.finish()
    printed = [line.split()[1:] for line in job.lines if line.startswith("center ")]
    np.testing.assert_allclose(np.array(printed, float), centers, atol=0.001)


def test_with_no_sidecar_init_says_how_to_get_one(event_log, tmp_path):
    trainer = event_log.spawn([KMEANS, IRIS], {"REKNIT_DIR": str(tmp_path / "absent")})
    assert trainer.wait(PATIENCE) == 1
    event_log.wait_for_text("reknit run")


def test_init_waits_for_a_late_sidecar_and_exits_75_when_it_vanishes(
    event_log, start_job, tmp_path
):
    """The trainer joins a job's first worker from outside, through a path too long for a socket."""
    directory = tmp_path / ("long" * 30)
    directory.mkdir()
    trainer = event_log.spawn([KMEANS, IRIS], {"REKNIT_DIR": str(directory)})
    job = start_job(2, ["sleep", "1000"])
    (directory / "sidecar.sock").symlink_to(job.directory / "worker-0" / "sidecar.sock")
    group = job.group(0)
    ready = [REKNIT, "ready", "--dir", directory]
    poll_until(lambda: subprocess.run(ready, capture_output=True).returncode == 0, "the sidecar")
    poll_until(lambda: job.status(0)["trainer"], "the trainer to attach")
    os.killpg(group, signal.SIGKILL)
    assert trainer.wait(PATIENCE) == 75
    event_log.wait_for_text("the sidecar has gone")
