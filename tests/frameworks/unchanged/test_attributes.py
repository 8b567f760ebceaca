"""What a restarted rank has of the attributes of a callback, with no job around it."""

import collections
import ctypes
import datetime
import itertools
import pickle
import queue
import subprocess
import threading
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from reknit._launch import reports
from reknit.integrations.attributes import Attributes
from reknit.torch.state.variables import fingerprints
from reknit.torch.state.variables.variables import Variables
from sklearn.preprocessing import StandardScaler
from transformers import GPT2Config
from transformers.trainer_pt_utils import LabelSmoother


@pytest.fixture(autouse=True)
def job(monkeypatch):
    def fail_job(reason):
        raise SystemExit(reason)

    def digests(regions):
        return {
            each.name: zlib.crc32(ctypes.string_at(each.address, each.size)) for each in regions
        }

    world = SimpleNamespace(_lending=SimpleNamespace(digests=digests))
    monkeypatch.setattr(fingerprints, "current_world", lambda: world)
    monkeypatch.setattr(reports, "fail_job", fail_job)


class Holder:
    def __init__(self, value):
        self.value = value


class Rank:
    def __init__(self, value):
        self.callback, self._kept = Holder(value), Attributes()
        self._variables = Variables({}, enabled=False)
        self._kept.keep("callback", self.callback)
        self._variables.follow(self._kept.code(), self._kept.other_than_modules())
        self._kept.begin(self._variables.watch, 1 << 20)

    def save(self):
        self._variables.look()
        return pickle.dumps(self._kept.state_dict()), self._variables.take()

    def load(self, saved):
        self._kept.load_state_dict(pickle.loads(saved[0]))
        self._variables.put(saved[1], before_epoch=False, is_newcomer=False)


def results(make, step, *, lost_at=None):
    rank, found = Rank(make()), []
    for number in range(5):
        saved = rank.save()
        if number == lost_at:
            (rank := Rank(make())).load(saved)
        found.append(step(rank.callback, number))
    return found


def fit(scaler, number):
    return scaler.partial_fit([[number]]).mean_[0]


def add(values, key):
    values[key] += 1
    return int(values[key])


def note_day(history, number):
    history["days"].append(datetime.date(2000, 1, 1 + number))
    return len(history["days"])


def halve(owner, key):
    setattr(owner, key, getattr(owner, key) / 2)
    return getattr(owner, key)


def twice(value):
    holder = Holder(value)
    holder.other = Holder(value)
    return holder


CHANGED_IN_PLACE = {
    "generator": (lambda: np.random.default_rng(0), lambda c, _: c.value.random()),
    "torch's generator": (
        lambda: torch.Generator().manual_seed(0),
        lambda c, _: torch.rand((), generator=c.value).item(),
    ),
    "Sobol": (lambda: torch.quasirandom.SobolEngine(1), lambda c, _: c.value.draw().item()),
    "beside a lambda": (
        lambda: {"train": collections.defaultdict(lambda: 0)},
        lambda c, _: add(c.value["train"], "n"),
    ),
    "beside a device": (lambda: [[0], torch.device("cpu")], lambda c, _: add(c.value[0], 0)),
    "dates": (lambda: {"days": []}, lambda c, n: note_day(c.value, n)),
    "configuration": (GPT2Config, lambda c, _: halve(c.value, "resid_pdrop")),
    "label smoother": (LabelSmoother, lambda c, _: halve(c.value, "epsilon")),
    "count": (itertools.count, lambda c, _: next(c.value)),
    "scaler": (StandardScaler, lambda c, n: fit(c.value, n)),
    "scaler in a list": (lambda: [Holder(StandardScaler())], lambda c, n: fit(c.value[0].value, n)),
    "namespace": (lambda: SimpleNamespace(n=0), lambda c, _: add(vars(c.value), "n")),
    "beside a lock": (lambda: {"n": 0, "lock": threading.Lock()}, lambda c, _: add(c.value, "n")),
    "beside a thread": (lambda: [0, threading.Thread()], lambda c, _: add(c.value, 0)),
    "shared deque": (
        lambda: twice(collections.deque(maxlen=3)),
        lambda c, n: c.value.value.append(n) or sum(c.value.other.value),
    ),
    "shared array": (
        lambda: twice(np.zeros(1)),
        lambda c, _: add(c.value.value, 0) + c.value.other.value[0],
    ),
}


@pytest.mark.parametrize("kind", CHANGED_IN_PLACE)
def test_an_object_from_set_up_that_changes_in_place_comes_back(kind):
    assert results(*CHANGED_IN_PLACE[kind], lost_at=3) == results(*CHANGED_IN_PLACE[kind])


class Locked:
    def __init__(self):
        self.lock, self.last = threading.Lock(), 0

    def step(self, number):
        return number


class Remembering(Locked):
    def step(self, number):
        before, self.last = self.last, number
        return before


class Counting(Locked):
    def step(self, number):
        self.last += 1
        return self.last


class Reading(Locked):
    def __init__(self):
        self.numbers = (each for each in range(9))

    def step(self, number):
        return next(self.numbers)


class Uploading(Counting):
    def __init__(self):
        super().__init__()
        self.pending = queue.Queue()

    def step(self, number):
        self.pending.put(super().step(number))


class Launching(Locked):
    def step(self, number):
        self.child = subprocess.Popen(["true"])
        return self.child.wait()


def lazily(kind):
    def step(callback, number):
        if callback.value is None:
            callback.value = kind()
        return callback.value.step(number)

    return lambda: None, step


@pytest.mark.parametrize(("kind", "lost_at"), [(Remembering, 3), (Counting, 1), (Reading, 1)])
def test_a_lazily_made_value_with_state_and_no_pickle_fails_a_recovery(kind, lost_at):
    results(*lazily(kind))
    with pytest.raises(SystemExit, match=r"would lack callback\.value"):
        results(*lazily(kind), lost_at=lost_at)


@pytest.mark.parametrize("kind", [Locked, Uploading, Launching])
def test_any_other_is_left_to_the_script_to_make_again(kind):
    assert results(*lazily(kind), lost_at=3) == results(*lazily(kind))
