"""Usage: own_resume_trainer.py FOLDER WAY HELD_AT

Once the file `saved` exists, as if it were the script's own save, the set-up makes other calls in a
group. The world's calls stay the same.
"""

import os
import sys
from pathlib import Path

import numpy as np
import reknit
from python_api_trainers import say, wait_for_file

folder, way, held_at = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])


def set_up(pair, resumes):
    if way == "other":
        pair.allreduce(np.ones(2 + resumes))
    elif resumes == (way == "more"):
        pair.broadcast(np.ones(2), root=0)


with reknit.init() as world:
    if pair := world.group([1, 2]):
        set_up(pair, (folder / "saved").exists())
    saved = world.load_checkpoint()
    model = saved.shared or 0
    for step in range(saved.step, 4):
        if step == held_at:
            say("held", rank=world.rank, pid=os.getpid())
            wait_for_file(folder / "go")
        model += int(world.allreduce(np.array([step]))[0])
        world.checkpoint(step + 1, shared=model)
    assert model == 6 * world.size
say("passed")
