"""NCCL's variables, its version, where it is found, and the room that it needs."""

import os
import shutil
import sys

import pytest
from libraries import DOUBLES


@pytest.mark.parametrize(("given", "used"), [({}, "0"), ({"NCCL_NVLS_ENABLE": "2"}, "2")])
def test_sums_stay_out_of_switches_unless_the_user_asks(bench, given, used):
    job = bench.start("tell_variables", 1, given)
    job.finish()
    assert job.events("trainer_result", nvls=used, collnet="0")


@pytest.mark.parametrize(
    ("name", "value"), [("NCCL_COMM_BLOCKING", "1"), ("NCCL_COMM_ID", "127.0.0.1:29400")]
)
def test_a_variable_that_would_prevent_recovery_is_refused(bench, name, value):
    job = bench.start("train", 1, {name: value})
    job.wait_until(lambda: any(name in line and "unset it" in line for line in job.lines), name)
    assert not job.events("nccl_ready")


def test_workers_with_other_settings_are_named(bench):
    bench.set("worker-1.other-algorithm")
    reason = bench.start("train", 2, {"NCCL_ALGO": "Ring"}).failure()
    assert 'rank 0 has "NCCL_ALGO=Ring"; rank 1 has "NCCL_ALGO=Tree"' in reason


@pytest.mark.doubles
def test_workers_that_have_loaded_other_versions_are_named(bench):
    bench.set("worker-1.old-nccl")
    reason = bench.start("train", 2, {"PRELOADED_NCCL": str(DOUBLES / "libnccl.so.2")}).failure()
    assert "nccl-version" in reason and 'rank 1 has "2.25.1"' in reason


@pytest.mark.doubles
def test_a_checkpoint_resumes_with_another_version_and_settings(bench, tmp_path):
    bench.set("worker-0.step-3")
    job = bench.start("train", 2, checkpoint_dir=tmp_path)
    job.wait_for("checkpoint_saved", step=2)
    job.close()
    bench.clear("worker-0.step-3")
    env = {"NCCL_ALGO": "Ring", "PRELOADED_NCCL": str(DOUBLES / "libnccl.so.2")}
    job = bench.start("train", 2, env, checkpoint_dir=tmp_path)
    job.finish()
    assert job.events("trainer_result") and not job.events("trainer_step", step=0)


@pytest.mark.doubles
def test_the_nccl_that_pip_has_installed_is_found(bench, tmp_path):
    (folder := tmp_path / "nvidia/nccl/lib").mkdir(parents=True)
    shutil.copy(DOUBLES / "libnccl.so.2", folder)
    shutil.copy(DOUBLES / "libcuda.so.1", tmp_path)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    env = {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": path, "REKNIT_NCCL_LIBRARY": ""}
    job = bench.start("train", 2, env)
    job.finish()
    assert job.events("double_finished")


def test_a_small_dev_shm_is_named(bench, with_tmpfs):
    reason = bench.start("train", 1, wrapper=with_tmpfs("/dev/shm", "16m")).failure()
    assert "/dev/shm has 16" in reason and "needs 33" in reason
