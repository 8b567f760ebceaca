"""Shows what State keeps of a loop's variables, with no job: a loop is run up to a checkpoint, and
run again from its top with that checkpoint, as on a restarted rank.
"""

import pytest

STEPS, FAULT = 14, 11


class JobFailed(Exception):
    pass


class Killed(Exception):
    pass


# As a library's, whose code State does not read.
LIBRARY = """
import pickle, threading
from reknit.torch.state.variables.variables import Variables

class Locked:
    def __init__(self):
        self.lock, self.count, self.scale = threading.Lock(), 0, lambda x: 2 * x
    def advance(self):
        self.count += 1
        return self.count

class Record:
    count = 0

def poke(samples):
    samples[7]["weight"] = 2
    return True

def double(rows):
    rows = rows.numpy() if hasattr(rows, "numpy") else rows
    rows[:] = [2 * each for each in rows] if type(rows) is list else 2 * rows
    return True

class Rank:
    def __init__(self, saved=None, killed_at=None):
        self.saved, self.killed_at = saved, killed_at

    def steps(self, **objects):
        self.variables = variables = Variables(objects, enabled=True)
        first = 0
        if self.saved:
            first, saved = pickle.loads(self.saved)
            variables.put(saved, before_epoch=False, is_newcomer=False)
        for step in range(first, STEPS):
            variables.look(at_all=False)
            self.saved = pickle.dumps((step, variables.take()))
            if step == self.killed_at:
                raise Killed
            yield step
            variables.end_iteration("steps", is_early=step < 10)
"""
exec(LIBRARY, _names := {"__name__": "reknit.a_library", "STEPS": STEPS, "Killed": Killed})
Rank = _names["Rank"]
exec(LIBRARY, _names := {"__name__": "a_library"})
Locked, Record, double, poke = (_names[each] for each in ("Locked", "Record", "double", "poke"))


def recovered(script):
    with pytest.raises(Killed):
        script(first := Rank(killed_at=FAULT))
    return script(Rank(first.saved))
