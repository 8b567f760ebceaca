"""Warm restarts with the real PyTorch. tests/local/recovery has the conditions for one."""

import sys

import pytest
from support import faults, procfs
from support.harness import TRAINERS_DIR

SCRIPT = TRAINERS_DIR / "torch" / "restarted.py"


def test_under_torchrun_a_warm_restart_gives_the_same_bits(start_job, tmp_path):
    faults.plan(tmp_path, 2, "begin", 1, "trainer")
    faults.plan(tmp_path, 4, "begin", 0, "trainer")
    line = f"{sys.executable} -m torch.distributed.run --nproc-per-node 2 {SCRIPT} | cat"
    job = start_job(1, ["sh", "-c", line], env={"FAULTS": str(tmp_path)}, processes=2)
    job.finish()
    assert [event["start"] for event in job.events("trainer_restarted")] == ["warm", "warm"]
    for rank in (0, 1):
        first, second = job.events("began", rank=rank)
        assert first["same"] == second["same"] and first["seed"] != second["seed"]
        # By which a restarted rank tells its own files from those of its predecessor.
        assert first["now"] - 10**7 < second["process_start"] < second["now"]
    undisturbed = start_job(1, ["sh", "-c", line], env={"FAULTS": str(tmp_path)}, processes=2)
    undisturbed.finish()
    results = job.events("result") + undisturbed.events("result")
    assert len(results) == 4 and len({result["model"] for result in results}) == 1


@pytest.mark.thorough
def test_a_template_makes_the_lazy_imports_with_the_trainers_variables(start_job, tmp_path):
    gate = faults.plan(tmp_path, 2, "begin", 0, "wait")
    faults.plan(tmp_path, 3, "begin", 0, "trainer")
    job = start_job(2, [sys.executable, SCRIPT], env={"FAULTS": str(tmp_path)})
    procfs.await_lazy_imports(job.wait_for("fault")["pid"])
    gate.unlink()
    job.finish()
    first, second = job.events("began", rank=0)
    assert (first["has_dynamo"], second["has_dynamo"]) == (False, True)
    assert first["same"] == second["same"] and second["same"][1] is True
    assert len({result["model"] for result in job.events("result")}) == 1
