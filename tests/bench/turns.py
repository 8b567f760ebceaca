"""The trainers' side of turns: a job runs only the steps that the benchmark has allowed, and so
several jobs can alternate on the same cores. This imports nothing heavy."""

import hashlib
import json
import os
import time
from pathlib import Path

from rank import emit


def wait_for_turn(condition):
    while not condition(turn := json.loads(Path(os.environ["TURN"]).read_text())):
        time.sleep(0.025)
    return turn


def wait_to_start():
    """A new spare would start on another node's cores, so here it starts between turns."""
    wait_for_turn(lambda turn: not turn["running"])


def begin_step(step, rank, gpt, share=1):
    """`share` is how much of a whole batch the step before has trained on."""
    model = hashlib.sha256(gpt.transformer.ln_f.weight.detach().numpy()).hexdigest()
    now = time.monotonic()
    emit("reached", step=step, rank=rank, pid=os.getpid(), at=now, share=share, model=model)
    turn = wait_for_turn(lambda turn: step < turn["until"])
    time.sleep(max(0, turn["begins"] - time.monotonic()))
    return turn
