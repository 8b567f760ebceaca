"""Lets a trainer kill itself, or its whole worker, at a named point of a step.

$FAULTS is a directory. A file there named STEP-POINT-RANK-WHAT is one fault, which strikes once.
WHAT is "trainer", "worker", "notice", or "wait", which holds the rank until the file is removed.
"""

import json
import os
import signal
import time
from pathlib import Path


def plan(directory, step, point, rank, what):
    path = Path(directory) / f"{step}-{point}-{rank}-{what}"
    path.touch()
    return path


def strike(step, point):
    rank = int(os.environ["RANK"])
    for path in sorted(Path(os.environ["FAULTS"]).glob(f"{step}-{point}-{rank}-*")):
        what = path.name.rpartition("-")[2]
        fault = {"event": "fault", "step": step, "point": point, "rank": rank, "what": what}
        worker = int(os.environ.get("WORKER_GROUP", os.getpgrp()))
        fault |= {"pid": os.getpid(), "group": worker}
        os.write(1, f"\n{json.dumps(fault)}\n".encode())
        if what == "wait":
            while path.exists():
                time.sleep(0.02)
            continue
        # In a way that Reknit does not see, or the restarted rank would take it back.
        os.unlink(path.name, dir_fd=(folder := os.open(path.parent, os.O_RDONLY)))
        os.close(folder)
        if what == "notice":
            os.kill(worker, signal.SIGTERM)
            continue
        if what == "worker":
            os.killpg(worker, signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)


def slow_down():
    """For a second, if $FAULTS has a file `slow`."""
    if Path(os.environ["FAULTS"], "slow").exists():
        time.sleep(1)
