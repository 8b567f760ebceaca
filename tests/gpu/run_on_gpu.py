"""Runs the GPU tests on a real GPU, from a checkout or a bundle. Its arguments go to pytest.

Start it with a Python that has torch. With --doubles, the doubles stand in for CUDA and NCCL.
"""

import importlib.util
import os
import platform
import sys
from pathlib import Path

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

    require(torch.version.cuda, f"{sys.executable} has torch {torch.__version__}, without CUDA")
    require(torch.cuda.is_available(), "torch finds no GPU")
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, NCCL {nccl}", flush=True)
    # Programs without torch must find its NCCL too.
    mapped = Path("/proc/self/maps").read_text().splitlines()
    paths = {os.path.dirname(line.split(maxsplit=5)[5]) for line in mapped if "/libnccl.so" in line}
    return {"REKNIT_TEST_GPU": "real", "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", paths)}


def before(variable, paths):
    return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))


def main(arguments):
    check_host()
    settings = {"REKNIT_TEST_GPU": ""} if "--doubles" in arguments else settings_for_hardware()
    settings |= {"REKNIT_BUILD": str(BUILD), "PYTHONPATH": before("PYTHONPATH", MODULES)}
    settings |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **LOOPBACK_ONLY}
    os.environ.setdefault("REKNIT_TEST_PATIENCE", "180")  # torch with CUDA is slow to start
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", ROOT / "tests/gpu"]
    command += [word for word in arguments if word != "--doubles"]
    os.execve(sys.executable, command, os.environ | settings)


if __name__ == "__main__":
    main(sys.argv[1:])
