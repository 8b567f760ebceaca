"""Plans the faults of Trainer and Lightning jobs, and collects what they end with."""

import hashlib
import itertools
import shutil

import pytest

from support.harness import TRAINERS_DIR

SCRIPTS = TRAINERS_DIR / "unchanged"
HF, LIGHTNING = "hf_trainer.py", "lightning_trainer.py"
ACCELERATE, REPORTING = "accelerate_loop.py", "reporting.py"
QUIET = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}

thorough = pytest.mark.thorough


def points_of(folder):
    """As TensorBoard shows them."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(str(folder)).Reload()
    tags = [tag for tag in board.Tags()["scalars"] if not tag.endswith(("time", "second"))]
    return {tag: [(each.step, each.value) for each in board.Scalars(tag)] for tag in tags}


def outcome(event_log, folder, *, has_checkpoints=True):
    """Each rank's result, on which all its lives must agree, and the files, which it removes."""
    if hasattr(event_log, "faults"):
        for count in range(len(event_log.faults)):  # each has its own time limit
            event_log.wait_for("fault", count + 1)
        event_log.finish()
        assert not [*folder.parent.glob(".reknit-*")]
        assert "Traceback" not in event_log.output
        assert ("has no checkpoints" not in event_log.output) == has_checkpoints
        assert "is not what it was" not in event_log.output
        assert [path.name for path in event_log.faults if path.exists()] == [], (
            "these did not strike"
        )
    found = {}
    for event in event_log.events("result"):
        assert found.setdefault(event["rank"], event["result"]) == event["result"]
    assert found
    files = [path for path in folder.rglob("*") if path.is_file()]
    boards = sorted({path.parent for path in files if "tfevents" in path.name})
    found["boards"] = [points_of(board) for board in boards]
    for path in files:
        if path.suffix == ".csv":
            found[str(path)] = path.read_text()
        elif "tfevents" not in path.name:
            is_model = path.suffix == ".safetensors"
            found[str(path)] = is_model and hashlib.sha256(path.read_bytes()).hexdigest()
    shutil.rmtree(folder)
    return found


def losses(text, ranks=2):
    """From words such as 3-log,3-save, each of one step. From word to word the ranks take turns."""
    turns = itertools.cycle([0, ranks - 1])
    kinds = itertools.cycle(["trainer", "worker", "worker"])
    return [
        (*fault.split("-"), rank, next(kinds))
        for word, rank in zip(text.split(), turns, strict=False)
        for fault in word.split(",")
    ]


def assert_only_the_lost_restarted(job, mode="live"):
    assert not job.events("rolled_back")
    assert len(job.events("trainer_started")) == job.workers + len(job.faults)
    assert job.events("state_kept", slot=0)[-1]["mode"] == mode
