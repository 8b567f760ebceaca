"""The Python package that the sidecar supplies, in an image that has none or another."""

import os
import sys

import pytest
from support.harness import PATIENCE, REKNIT, REKNIT_EXEC, poll_until, reknit

SUM = "import numpy, reknit\nwith reknit.init() as w: print('sum', w.allreduce(numpy.ones(1)))\n"


def test_it_comes_before_the_images_copy_and_keeps_the_images_path(start_job, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'the image'")
    (tmp_path / "reknit.py").write_text("raise SystemExit('an older release')")
    (tmp_path / "train.py").write_text(
        "import sys, sitecustomize\n"
        "assert sitecustomize.MARK == 'the image'\n"
        "assert not {'numpy', 'reknit'} & sys.modules.keys()\n" + SUM
    )
    job = start_job(2, [sys.executable, tmp_path / "train.py"], env={"PYTHONPATH": str(tmp_path)})
    job.finish()
    assert job.output.count("[2.]") == 2


def test_a_sidecar_installs_it_for_any_user(event_log, credentials, tmp_path_factory):
    shared, roster = tmp_path_factory.mktemp("shared"), tmp_path_factory.mktemp("roster")
    env = {f"REKNIT_{name}": "a" for name in ("POD_NAME", "POD_UID", "NODE_NAME")}
    env |= {"REKNIT_POD_IP": "127.0.0.1", "REKNIT_DIR": str(shared), "PYTHONPATH": ""}
    flags = ["--install", "--workers=1", "--credentials", credentials, "--roster-dir", roster]
    event_log.spawn(["sh", "-c", 'umask 077; exec "$@"', "-", REKNIT, "sidecar", *flags], env)
    poll_until(lambda: reknit("ready", "--dir", shared).returncode == 0, "the sidecar")
    assert all(os.stat(path).st_mode & 0o5 == 0o5 for path in shared.glob("reknit-python/**/*"))
    command = [shared / REKNIT_EXEC.name, sys.executable, "-c", SUM + "print(reknit.__file__)"]
    trainer = event_log.spawn(command, env | {"REKNIT_LIBRARY": str(shared / "libreknit.so")})
    assert trainer.wait(PATIENCE) == 0
    event_log.wait_for_text(f"{shared}/reknit-python/reknit/__init__.py")


def test_a_script_cannot_catch_a_failure_to_start(start_job, tmp_path):
    (tmp_path / "torch.py").touch()
    (tmp_path / "numpy.py").write_text("raise ImportError('there is no NumPy')")
    script = "try: import torch\nexcept BaseException: pass\nprint('un' + 'protected')"
    job = start_job(1, [sys.executable, "-c", script], env={"PYTHONPATH": str(tmp_path)})
    job.wait_until(lambda: job.output.count("cannot start: there is no NumPy") > 1, "a restart")
    assert "unprotected" not in job.output


def test_numpy_is_not_loaded_before_a_script_sets_its_threads(start_job, tmp_path):
    (tmp_path / "train.py").write_text(
        "import sys; print('loaded:', 'reknit' in sys.modules, 'numpy' in sys.modules)"
    )
    as_launched = 'REKNIT_LAUNCHER_PID=$$ exec "$0" "$1"'
    job = start_job(1, ["sh", "-c", as_launched, sys.executable, tmp_path / "train.py"])
    job.finish()
    assert "loaded: True False" in job.lines


def test_a_script_may_read_its_rank_before_it_imports_torch(start_job, tmp_path):
    (tmp_path / "prepare.py").write_text("import os; assert os.getenv('RANK') is None")
    (tmp_path / "train.py").write_text(
        "import os\n"
        "os.write(1, b'rank %d\\n' % int(os.getenv('RANK', -1)))\n"
        "__import__('reknit').init().finalize()\n"
        "if not os.environ: import torch\n"
    )
    line = f"cd {tmp_path} && {sys.executable} prepare.py && {sys.executable} train.py"
    job = start_job(2, ["sh", "-c", line])
    job.finish()
    assert sorted(line for line in job.lines if line.startswith("rank ")) == ["rank 0", "rank 1"]


@pytest.mark.parametrize("line", ["PYTHONPATH={0} python3 {0}/train.py", "sh {0}/train.sh"])
def test_a_command_may_overwrite_pythonpath(start_job, tmp_path, line):
    (tmp_path / "own.py").touch()
    (tmp_path / "train.py").write_text("import own\n" + SUM)
    (tmp_path / "train.sh").write_text(f"export PYTHONPATH={tmp_path}\npython {tmp_path}/train.py")
    env = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}", "PYTHONPATH": ""}
    job = start_job(2, ["sh", "-c", line.format(tmp_path)], env=env)
    job.finish()
    assert job.output.count("[2.]") == 2


@pytest.mark.parametrize(
    ("before", "names_launcher"),
    [("echo pip install a==1 deepspeed b", False), ("false && A=1 B=2 deepspeed x.py", True)],
)
def test_a_script_never_trains_with_the_rank_that_precedes_a_launcher(
    start_job, tmp_path, before, names_launcher
):
    (tmp_path / "train.py").write_text(
        "import os\n"
        "from reknit._launch import variables\n"
        "variables.join_when_rank_is_read(launched=False)\n"
        "rank = int(os.environ['RANK'])\n"
        "with variables.join() as world:\n"
        "    assert rank == world.rank\n"
    )
    job = start_job(2, ["sh", "-c", f"{before}; {sys.executable} {tmp_path}/train.py"])
    if names_launcher:
        assert "no launcher has started the script" in job.failure()
    else:
        job.finish()
