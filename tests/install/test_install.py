"""Installs Reknit as a user would, and runs it outside the checkout."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("REKNIT_BUILD", ROOT / "build"))
PACKAGES = Path(sysconfig.get_path("purelib"))
GETTING_STARTED = (ROOT / "docs/getting-started.md").read_text()
TRAIN, COMPILE = re.findall(r"```sh\n(.*?)```", GETTING_STARTED, re.S)
README = (ROOT / "README.md").read_text()


def run(*command, **options):
    answer = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert answer.returncode == 0, answer.stdout + answer.stderr
    return answer.stdout


def make(goal, stage):
    run(
        "make",
        "-C",
        ROOT,
        goal,
        f"BUILD={os.path.relpath(BUILD, ROOT)}",
        f"DESTDIR={stage}",
        "PREFIX=/opt/rk",
    )
    return stage / "opt/rk"


def files_under(directory):
    return {str(path.relative_to(directory)) for path in directory.rglob("*") if not path.is_dir()}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    directory = tmp_path_factory.mktemp("home")
    shutil.copytree(ROOT / "docs/examples", directory / "docs/examples")
    return directory


def environment_with(requirement, venv):
    """A new virtual environment, which borrows NumPy and scikit-learn to save their install."""
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        venv,
        "install",
        "--no-deps",
        "--no-compile",
        requirement,
    )
    (site,) = venv.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(f"{PACKAGES}\n")
    assert (site / "reknit/libreknit.so").exists()
    return venv


def path_of(*prefixes):
    return {"PATH": ":".join([*(f"{prefix}/bin" for prefix in prefixes), os.defpath])}


def models(output):
    return set(re.findall(r"model sha256 ([0-9a-f]{64})", output))


@pytest.fixture(scope="module")
def from_wheel(home):
    (wheel,) = BUILD.glob("dist/*.whl")
    return environment_with(wheel, home / "from-wheel")


@pytest.fixture(scope="module")
def undisturbed(home, from_wheel):
    (model,) = models(run("sh", "-ec", TRAIN, cwd=home, env=path_of(from_wheel)))
    return model


def train_through_a_loss(home, env):
    """The manual's job, with a worker killed once training has begun."""
    command = TRAIN.replace(" -- python ", " --log-format json -- python -u ").split()
    command += ["--step-delay", "0.03"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    output, events, victim = "", [], None
    with subprocess.Popen(["timeout", "120", *command], cwd=home, env=env, **pipes) as job:
        for line in job.stdout:
            output += line
            if line.startswith("{"):
                events.append(json.loads(line))
            elif line.startswith("step") and not victim:
                victim = [event for event in events if event["event"] == "worker_started"][-1]
                os.killpg(victim["pid"], signal.SIGKILL)
    assert job.returncode == 0, output
    assert {"peer_lost", "ring_resumed"} <= {event["event"] for event in events}, output
    return models(output)


def test_wheel_recovers(home, from_wheel, undisturbed):
    assert train_through_a_loss(home, path_of(from_wheel)) == {undisturbed}


def test_wheel_carries_its_libraries(from_wheel):
    assert run(from_wheel / "bin/reknit-exec", "--version").startswith("reknit-exec ")
    (program,) = from_wheel.glob("lib/*/site-packages/reknit/bin/reknit")
    loaded = run("ldd", program)
    for library in ("curl", "websockets", "cjson", "ssl", "xxhash"):
        assert re.search(rf"lib{library}\S* => {re.escape(str(from_wheel))}/", loaded), loaded


def check_licensed(libraries, directory):
    """The file names each library's package, and holds its text and those that it refers to."""
    (path,) = directory.glob("**/LICENSES-third-party.txt")
    index, *parts = re.split(r"^======== (\S+) ========$", path.read_text(), flags=re.M)
    texts = dict(zip(parts[::2], parts[1::2], strict=True))
    for library in libraries:
        # auditwheel puts a hash in the name, and takes the version from the real file's.
        stem = re.sub(r"-[0-9a-f]{8}\.", ".", library).partition(".")[0]
        found = re.search(rf"^{re.escape(stem)}\.\S+: (\S+)$", index, re.M)
        assert found, f"{library} has no license"
        text = texts[f"/usr/share/doc/{found[1]}/copyright"]
        assert "copyright" in text.lower()
        for common in re.findall(r"/usr/share/common-licenses/[\w.-]*\w", text):
            assert common in texts or not Path(common).exists()


def test_each_library_in_the_wheel_has_its_license(from_wheel):
    (site,) = from_wheel.glob("lib/*/site-packages")
    libraries = files_under(site / "reknit.libs")
    assert len(libraries) > 5
    check_licensed([*libraries, "libc.a"], next(site.glob("reknit-*.dist-info")))


def test_each_library_in_the_images_root_has_its_license(tmp_path):
    run(ROOT / "docker/collect-runtime.sh", BUILD, tmp_path)
    libraries = {path.name for path in tmp_path.rglob("*.so*") if "libreknit" not in path.name}
    assert len(libraries) > 5
    check_licensed(libraries, tmp_path)


@pytest.mark.thorough
def test_git_url(home):
    venv = environment_with(f"git+{ROOT.as_uri()}#subdirectory=sidecar/python", home / "from-git")
    (model,) = models(run("sh", "-ec", TRAIN, cwd=home, env=path_of(venv)))
    assert train_through_a_loss(home, path_of(venv)) == {model}


@pytest.mark.thorough
def test_a_missing_system_library_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PKG_CONFIG_LIBDIR", str(tmp_path))
    shutil.copytree(ROOT / "sidecar", tmp_path / "sidecar")
    shutil.copy(ROOT / "Makefile", tmp_path)
    venv = environment_with(tmp_path / "sidecar/python", tmp_path / "venv")
    answer = subprocess.run(["reknit", "run"], capture_output=True, text=True, env=path_of(venv))
    assert answer.returncode != 0 and "libwebsockets-dev" in answer.stderr


def test_c_program(home):
    prefix = make("install", home / "stage")
    env = {
        "PATH": os.defpath,
        "PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig",
        "LD_LIBRARY_PATH": f"{prefix}/lib",
    }
    run("sh", "-ec", COMPILE, cwd=home, env=env)
    irises = PACKAGES / "sklearn/datasets/data/iris.csv"
    assert "center" in run(prefix / "bin/reknit", "run", "-n2", home / "kmeans", irises, env=env)


def test_tarball_has_what_is_installed_and_uninstall_removes_it(tmp_path):
    stage = tmp_path / "a stage"
    prefix = make("install", stage)
    with tarfile.open(max(BUILD.glob("dist/*.tar.gz"), key=os.path.getmtime)) as tarball:
        packed = {member.name.split("/", 1)[1] for member in tarball if not member.isdir()}
    assert "bin/reknit" in packed
    assert packed == files_under(prefix)
    check_licensed(["libc.a"], prefix)  # it is linked into reknit-exec
    make("uninstall", stage)
    assert not files_under(stage)


def in_readme(pattern, page=README):
    (text,) = re.findall(pattern, page, re.S | re.M)
    return text


def test_readme_trainer(tmp_path):
    shutil.copytree(ROOT / "sidecar", tmp_path / "sidecar")
    (tmp_path / "build").symlink_to(BUILD)
    venv = environment_with(tmp_path / in_readme(r"^pip install (\./\S+)$"), tmp_path / "venv")
    (tmp_path / "train.py").write_text(
        "import numpy, reknit\n"
        "steps, rate, initial_weights = 3, 2, lambda: numpy.zeros(1)\n"
        "gradient = lambda weights, rank, step: numpy.full(1, rank + 1.0)\n"
        + in_readme(r"```python\n(.*?)```", GETTING_STARTED)
        + "print(f'weights {weights[0]};')\n"
    )
    command = in_readme(r"`(build/bin/reknit run .*?)`", GETTING_STARTED)
    assert run("sh", "-ec", command, cwd=tmp_path, env=path_of(venv)).count("weights -15.0;") == 4


def test_readme_demo():
    assert "The models are identical" in run("sh", "-ec", in_readme(r"^make demo .*?$"), cwd=ROOT)


def test_readme_chart():
    """Only rendered here. tests/cluster installs the same chart with the same values."""
    command = in_readme(r"^helm install .*?[^\\]$").replace("helm install", "helm template")
    rendered = run("sh", "-ec", command, cwd=ROOT, env=path_of(BUILD / "tools"))
    assert "YOUR_REGISTRY/reknit:dev" in rendered
