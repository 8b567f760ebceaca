"""Takes its settings from rank 0 in set-up, and adds the rate to its model at each step."""

import json
import os
import sys
import time

import numpy as np
import reknit


def report(event, **fields):
    os.write(1, json.dumps({"event": event, **fields}).encode() + b"\n")


with reknit.init() as world:
    settings = world.broadcast_object(json.loads(sys.argv[1]))
    token = world.broadcast_object(os.urandom(8).hex())
    for _ in range(settings.get("more_setup", 0)):
        world.barrier()
    report("configured", token=token)
    saved = world.load_checkpoint()
    model = saved.shared or 0
    for step in range(saved.step, settings["steps"]):
        while step == 1 and not os.path.exists(settings.get("hold", ".")):
            time.sleep(0.02)
        model += int(world.allreduce(np.array([settings["rate"]]))[0])
        if step < settings.get("last_checkpoint", settings["steps"]):
            world.checkpoint(step + 1, model, world.rank)
    report("result", model=model)
