"""Runs the GPU tests on a real GPU, from a checkout or a bundle, with the most telling first.

Start it with a Python that has torch. Other flags go to pytest.
"""

import argparse
import contextlib
import importlib.util
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from results import record

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("REKNIT_BUILD", ROOT / "build"))
MODULES = [ROOT / "sidecar/python", ROOT / "tests"]
MODULES += [BUILD / "pytest"]

# No plugin is loaded, as a cloud's would look for its own network.
LOOPBACK_ONLY = {
    "NCCL_NET": "Socket",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_TUNER_PLUGIN": "none",
    "NCCL_PROFILER_PLUGIN": "none",
    "NCCL_RAS_ENABLE": "0",
}

NO_TESTS = 5  # pytest's exit code, as -k may leave none

TESTS = ROOT / "tests/gpu"
# Each stage's files, the marks of the tests that it takes, and the few of those that a rehearsal
# takes. "speed" is a benchmark, and must have the card to itself.
STAGES = {
    "first": (
        "recovery calls torch_cuda nccl_environment",
        "not thorough and not hardware",
        "middle_of_an_allreduce or every_call or equal_the_cpus",
    ),
    "trainer": ("unchanged_scripts", "not hardware", "after_kills"),
    "speed": None,
    "repeats": ("same_bits calls", "thorough", "same_bits"),
    "resident": ("resident", "not hardware", "each_point and worker-3"),
    "torch": ("torch_cuda", "thorough or hardware", "own_backend"),
    "live": ("live_state", "not hardware", "in_the_first_step and stepped"),
    "groups": ("groups same_bits", "not thorough", "middle_of_a_call"),
    "rest": ("groups recovery", "thorough", "outside_the_group"),
}


def require(condition, complaint):
    if not condition:
        sys.exit(f"The GPU tests did not run: {complaint}.")


def numbers(version):
    return [int(part) for part in version.split(".")]


def check_host():
    require(sys.version_info >= (3, 10), f"{sys.executable} is older than Python 3.10")
    for name in ("torch", "numpy"):
        require(importlib.util.find_spec(name), f"{sys.executable} has no {name}")
    if (note := BUILD / "needs-glibc").exists():
        needed, found = note.read_text().strip(), platform.libc_ver()[1] or "0"
        require(
            numbers(found) >= numbers(needed),
            f"this bundle needs glibc {needed}, not {found}: make it on a system as old as this",
        )


def settings_for_hardware():
    import torch
    from reknit.torch.backend import releases

    releases.check()
    require(torch.version.cuda, f"{sys.executable} has torch {torch.__version__}, without CUDA")
    require(torch.cuda.is_available(), "torch finds no GPU")
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, NCCL {nccl}", flush=True)
    print(f"/dev/shm has {shutil.disk_usage('/dev/shm').free >> 20} MiB free", flush=True)
    # Programs without torch must find its NCCL too.
    mapped = Path("/proc/self/maps").read_text().splitlines()
    paths = {os.path.dirname(line.split(maxsplit=5)[5]) for line in mapped if "/libnccl.so" in line}
    libraries = before("LD_LIBRARY_PATH", paths)
    return {"REKNIT_TEST_GPU": "real", "DEVICE": "cuda", "LD_LIBRARY_PATH": libraries}


def before(variable, paths):
    return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))


def modules_of(stage):
    """A host's own Trainer comes first, as only that is known to suit its other packages."""
    if stage != "trainer" or all(map(importlib.util.find_spec, ["transformers", "accelerate"])):
        return []
    version = "{}.{}".format(*sys.version_info)
    carried = BUILD / f"trainer-{version}"
    require(
        carried.exists(),
        "the stage `trainer` needs transformers and accelerate: install them, or make the bundle "
        f"with BUNDLE_PYTHON_VERSION={version}",
    )
    return [carried]


def command_of(stage, options, for_pytest):
    if stage == "speed":
        flags = ["--device=double", "--steps=2"] if options.doubles else []
        return [TESTS / "bench_step.py", *flags]
    names, marks, rehearsed = STAGES[stage]
    marks = f"({marks}) and not {'hardware' if options.doubles else 'doubles'}"
    folder = ROOT / "tests/frameworks" if stage == "live" else TESTS
    files = [folder / f"test_{name}.py" for name in names.split()]
    flags = ["-v", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider", "-p", "xdist"]
    flags += [f"-n{options.jobs}", "--maxschedchunk=1", "-m", marks, "-p", "gpu.results"]
    flags += ["-k", rehearsed] if options.doubles else []
    return ["-m", "pytest", *files, *flags, *for_pytest]


def run_stage(command, modules, seconds):
    """At the deadline it interrupts the tests, which then end their jobs."""
    env = {**os.environ, "PYTHONPATH": before("PYTHONPATH", MODULES + modules)}
    process = subprocess.Popen([sys.executable, *command], env=env, start_new_session=True)
    try:
        code = process.wait(seconds)
        return {0: "passed", NO_TESTS: "had no tests"}.get(code, "FAILED")
    except subprocess.TimeoutExpired:
        return "FAILED by its time limit"
    finally:
        for number in (signal.SIGINT, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(15)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--doubles", action="store_true", help="rehearse a few tests with no GPU")
    parser.add_argument("--jobs", type=int, default=4, help="tests that run side by side")
    parser.add_argument("--seconds", type=int, default=540, help="the limit of each stage")
    parser.add_argument(
        "--logs", type=Path, default=BUILD / "gpu-logs", help="results.txt, and each job's output"
    )
    options, for_pytest = parser.parse_known_args()
    check_host()
    modules = {stage: modules_of(stage) for stage in options.stages}
    sys.path[:0] = map(str, MODULES)
    os.environ |= {"REKNIT_TEST_GPU": ""} if options.doubles else settings_for_hardware()
    os.environ["REKNIT_BUILD"] = str(BUILD)
    os.environ |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONUNBUFFERED": "1", **LOOPBACK_ONLY}
    os.environ["REKNIT_TEST_LOGS"] = str(options.logs.resolve())
    os.environ.setdefault("REKNIT_TEST_PATIENCE", "90")  # torch with CUDA is slow to start
    options.logs.mkdir(parents=True, exist_ok=True)
    all_passed = True
    for stage in options.stages:
        began = time.monotonic()
        outcome = run_stage(command_of(stage, options, for_pytest), modules[stage], options.seconds)
        line = f"Stage {stage} {outcome} in {time.monotonic() - began:.0f} s."
        print(line, flush=True)
        record([line])
        all_passed &= "FAILED" not in outcome
    sys.exit(not all_passed)


if __name__ == "__main__":
    main()
