"""What is kept of a data set's attributes, and what a trial of its loading finds. No job runs."""

import argparse
import itertools
import math
import os
import pickle
import random
import sys
import weakref

import datasets
import numpy as np
import pytest
import torch
from reknit._launch import reports
from reknit.torch.data import stateful
from reknit.torch.data.loading_code import uses_of
from reknit.torch.data.sources import Sources, holders_of, is_unseeded
from reknit.torch.data.trial import Trial
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

pytestmark = pytest.mark.filterwarnings("ignore")


class Plain(Dataset):
    def __init__(self):
        self.level, self.order, self.shift = 0, [*range(64)], torch.zeros(4, dtype=torch.bfloat16)
        self.rows = np.zeros(1 << 18)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        item = {}
        item["x"] = self.rows[self.order[index]] + self.level
        return item


class Counts(Plain):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return index + self.reads // 1000


class SavesCount(Counts):
    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


class Visits(Plain):
    def __getitem__(self, index):
        self.rows[index] += 1
        return index + self.rows[index] // 1000


class Caches(Plain):
    def __init__(self):
        self.rows, self.is_cached, self.hits = np.zeros(1 << 18), [False] * 64, 0

    def __getitem__(self, index):
        if not self.is_cached[index]:
            self.rows[index], self.is_cached[index] = index, True
        self.hits += 1
        return self.rows[index]


class FillsDict(Plain):
    """The dict is small at first, and too large to keep in the end."""

    def __init__(self):
        self.known = {}

    def __getitem__(self, index):
        if index not in self.known:
            self.known[index] = np.full(64, self.first_value(index))
        return self.known[index]

    def first_value(self, index):
        return index


class CachesNoise(FillsDict):
    def first_value(self, index):
        return random.random()


class CachesRareNoise(FillsDict):
    def first_value(self, index):
        return random.random() if index == 41 else 0.0


class UnseededInDict(FillsDict):
    def __getitem__(self, index):
        return super().__getitem__(index) + np.random.default_rng().integers(2)


class NumbersInOrder(FillsDict):
    def first_value(self, index):
        return len(self.known)


class HardensWhenFull(FillsDict):
    def __getitem__(self, index):
        return super().__getitem__(index) + (len(self.known) > 60)


class VisitsInDict(FillsDict):
    def __getitem__(self, index):
        self.known[index] = self.known.get(index, np.zeros(64)) + 1
        return self.known[index] // 1000


class CachesShards(FillsDict):
    def __getitem__(self, index):
        if (shard := index * index % 5) not in self.known:
            self.known[shard] = np.full(1 << 12, shard)
        if len(self.known) > 2:
            del self.known[next(iter(self.known))]
        return self.known[shard][0]


class Schedule:
    calls = 0

    def advance(self):
        self.calls += 1
        return self.calls // 1000


class Scheduled:
    def __init__(self):
        self.schedule = Schedule()

    def __call__(self, index):
        return index + self.schedule.advance()


class CountsInHelper(Plain):
    def __init__(self):
        self.steps = [Scheduled()]

    def __getitem__(self, index):
        return self.steps[0](index)


class CountsInClosure(CountsInHelper):
    def __init__(self):
        calls = 0

        def shift(index):
            nonlocal calls
            calls += 1
            return index + calls // 1000

        self.steps = [shift]


loads = 0


class CountsInGlobal(Plain):
    def __getitem__(self, index):
        global loads
        loads += 1
        return index + loads // 1000


class CountsInClass(Plain):
    loads = 0

    def __getitem__(self, index):
        CountsInClass.loads += 1
        return index + self.loads // 1000


class Hidden(Plain):
    def __init__(self):
        self.numbers = itertools.cycle(range(99))

    def __getitem__(self, index):
        return next(self.numbers)


class Draws(Plain):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.generator.random()


class Unseeded(Plain):
    def __getitem__(self, index):
        return np.random.default_rng().random()


class Stream(IterableDataset):
    def __init__(self, noise):
        self.at, self.noise, self.generator = 0, noise, random.Random(0)

    def __iter__(self):
        while True:
            self.at += 1
            yield self.at + self.noise * self.generator.random()

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def sources_of(*data):
    sources = Sources()
    sources.add(holders_of(*data))
    return sources


def restarted(sources, *data):
    successor = sources_of(*data)
    successor.load_state_dict(pickle.loads(pickle.dumps(sources.state_dict())))
    return successor


def test_each_change_comes_back_and_in_place_where_it_was_made_so():
    data, again = Subset(Plain(), [0, 1]), Subset(Plain(), [0, 1])
    sources, order = sources_of(data), again.dataset.order
    assert sources.state_dict() == [{}, {}]
    data.indices, data.dataset.level = [*range(50_000)], 3
    sources.state_dict()
    data.indices[31_337] = data.dataset.order[17] = data.dataset.shift[2] = 7
    restarted(sources, again)
    assert again.indices == data.indices and again.dataset.level == 3
    assert again.dataset.order is order and order[17] == 7
    assert again.dataset.shift.tolist() == [0, 0, 7, 0]


def test_a_collator_that_seeds_itself_once_in_each_process_goes_on_in_another(monkeypatch):
    class Masking:
        generator = generator_pid = None

        def __call__(self):
            if self.generator_pid != os.getpid():
                self.generator, self.generator_pid = random.Random(0), os.getpid()
            return self.generator.random()

    sources = Sources()
    sources.add([collator := Masking()])
    collator()
    saved, expected = sources.state_dict(), collator()
    monkeypatch.setattr(os, "getpid", lambda: 1)
    sources = Sources()
    sources.add([again := Masking()])
    sources.load_state_dict(saved)
    assert again() == expected


def test_it_goes_back_to_an_earlier_state_and_returns_with_the_same_objects():
    sources = sources_of(data := Plain())
    earlier, first_rows = sources.snapshot(for_workers=True), data.rows
    data.level, data.order[0], data.rows, data.added = 1, 9, np.ones(3), []
    added = data.added
    with sources.as_in(earlier, for_workers=True):
        assert (data.level, data.order[0]) == (0, 0)
        assert data.rows is first_rows and not hasattr(data, "added")
    assert (data.level, data.order[0], len(data.rows)) == (1, 9, 3)
    assert data.added is added


@pytest.mark.parametrize("kind", [list, set, dict.fromkeys])
def test_a_large_collection_that_differs_in_one_item_fails_a_restart(kind, monkeypatch):
    monkeypatch.setattr(reports, "fail_job", sys.exit)
    data, again = Plain(), Plain()
    sources, successor = sources_of(data), sources_of(again)
    data.chosen, again.chosen = kind(range(1 << 19)), kind(range(1 << 19))
    successor.load_state_dict(sources.state_dict())
    again.chosen = kind([*range(12_345), -1, *range(12_346, 1 << 19)])
    with pytest.raises(SystemExit, match=r"`Plain\.chosen`"):
        successor.load_state_dict(sources.state_dict())


def test_workers_start_again_with_the_settings_that_their_transforms_had():
    class Resized(Plain):
        def __getitem__(self, index):
            return self.steps[0](torch.ones(9)) * self.options.scale

    def make():
        data = Resized()
        data.steps, data.options = [torch.nn.Threshold(2, 3)], argparse.Namespace(scale=1)
        return data

    sources, successor = sources_of(data := make()), sources_of(again := make())
    data.steps[0].value, data.options.scale = 5, 7
    again.options.scale = 2
    with successor.as_in(sources.snapshot(for_workers=True), for_workers=True):
        assert again[0][0] == 35
    assert again[0][0] == 6


def test_flags_do_not_come_back_without_their_cache():
    sources = sources_of(data := Caches())
    assert data[5] == 5
    restarted(sources, again := Caches())
    assert not any(again.is_cached)


def test_only_what_loading_stores_into_counts_as_changed_by_it():
    assert not uses_of(Plain).changed
    assert uses_of(Caches).changed == {"rows", "is_cached", "hits"}
    assert "hits" not in uses_of(Caches).read


@pytest.fixture(autouse=True)
def trials_load_every_sample(monkeypatch):
    monkeypatch.setattr("reknit.torch.data.trial._SECONDS", math.inf)


def state_lost_by(kind, workers=0, **options):
    """After a rank has loaded each sample, and another has taken its place."""
    loader, again = (DataLoader(kind(), 8, num_workers=workers) for _ in range(2))
    sources = sources_of(loader)
    for index in () if workers else range(len(loader.dataset)):
        loader.dataset[index]
    trial = Trial(again, restarted(sources, again), lambda: again.batch_sampler, **options)
    return trial.find_state()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Plain, Caches, FillsDict, CachesShards, Unseeded, UnseededInDict])
def test_a_cache_passes_the_trial_as_does_data_with_no_seed(kind, workers):
    assert state_lost_by(kind, workers) == []


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (Visits, "`Visits.rows`"),
        (VisitsInDict, "`VisitsInDict.known`"),
        (CachesNoise, "`CachesNoise.known`"),
        (CachesRareNoise, "`CachesRareNoise.known`"),
        (NumbersInOrder, "`NumbersInOrder.known`"),
        (HardensWhenFull, "`HardensWhenFull.known`"),
        (Hidden, "something inside this Hidden"),
    ],
)
def test_a_trial_names_state_that_is_not_kept(kind, name, workers):
    assert state_lost_by(kind, workers) == [name]


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (Counts, "`Counts.reads`"),
        (CountsInHelper, "`CountsInHelper.steps[0].schedule.calls`"),
        (CountsInClosure, "`CountsInClosure.shift's calls`"),
        (Draws, "something inside this Draws"),
    ],
)
def test_small_state_is_lost_only_in_workers(kind, name):
    assert state_lost_by(kind) == []
    assert state_lost_by(kind, workers=1) == [name]


@pytest.mark.parametrize("kind", [CountsInHelper, CountsInClosure, CountsInGlobal, CountsInClass])
def test_a_count_comes_back_wherever_loading_keeps_it(kind, monkeypatch):
    sources = sources_of(data := kind())
    for _ in range(999):
        data[0]
    saved = pickle.dumps(sources.state_dict())
    monkeypatch.setitem(globals(), "loads", 0)
    monkeypatch.setattr(CountsInClass, "loads", 0)
    sources_of(again := kind()).load_state_dict(pickle.loads(saved))
    assert again[0] == 1


@pytest.mark.parametrize(
    ("kind", "found"),
    [(FillsDict, False), (UnseededInDict, False), (CachesNoise, True), (VisitsInDict, True)],
)
def test_data_that_no_fork_can_load_is_tried_in_the_trainer(kind, found):
    trainer = os.getpid()

    class Connected(kind):
        def __getitem__(self, index):
            assert os.getpid() == trainer
            return super().__getitem__(index)

    assert state_lost_by(Connected) == ["`Connected.known`"] * found


@pytest.mark.parametrize(("kind", "found"), [(Counts, True), (SavesCount, False)])
def test_a_trial_finds_what_a_state_dict_leaves_out(kind, found):
    assert bool(state_lost_by(kind, workers=1, by_state_dict=True)) == found


@pytest.mark.parametrize("kind", [Unseeded, Hidden, Draws])
def test_only_numbers_from_the_system_are_unseeded(kind):
    assert is_unseeded(DataLoader(kind(), 2, shuffle=True)) == (kind is Unseeded)


@pytest.mark.parametrize(
    ("data", "workers", "differs"),
    [
        (Plain(), 1, False),
        (Unseeded(), 1, False),
        (Draws(), 1, True),
        (Stream(noise=0), 1, False),
        (Stream(noise=1), 1, True),
        (Stream(noise=0), 0, False),
        (Stream(noise=1), 0, True),
    ],
)
def test_a_stateful_loader_that_would_resume_otherwise_is_found(data, workers, differs):
    loader = StatefulDataLoader(data, 2, shuffle=isinstance(data, Plain), num_workers=workers)
    assert stateful.resumes_otherwise(loader) == differs


def test_a_shuffle_buffer_is_found_however_deep_it_lies():
    stream = datasets.Dataset.from_dict({"i": range(99)}).to_iterable_dataset()
    assert not stateful.resumes_otherwise(stream.map(dict))
    mixed = datasets.interleave_datasets([stream, stream.shuffle(seed=0)]).map(dict)
    assert stateful.resumes_otherwise(mixed)
    assert stateful.resumes_otherwise(StatefulDataLoader(mixed, 2))


class CountsBesideCache(Caches):
    def __getitem__(self, index):
        self.hits += 1
        if not self.is_cached[index]:
            self.rows[index], self.is_cached[index] = index, True
        return self.rows[index] + self.hits // 1000


class FillsByCount(Caches):
    def __getitem__(self, index):
        self.hits += 1
        if self.hits % 1000 == 1:
            self.rows[:] = self.hits
        return self.rows[index]


class CountsHits(Caches):
    def __getitem__(self, index):
        if not self.is_cached[index]:
            self.rows[index], self.is_cached[index] = index, True
        else:
            self.hits += 1
        return self.rows[index] + self.hits // 1000


def test_a_count_is_kept_beside_a_cache_only_if_neither_depends_on_the_other():
    assert state_lost_by(CountsBesideCache) == []
    sources = sources_of(data := CountsBesideCache())
    data[0]
    restarted(sources, again := CountsBesideCache())
    assert (again.hits, again.is_cached[0]) == (1, False)
    for kind in FillsByCount, CountsHits:
        assert f"`{kind.__name__}.hits`" in state_lost_by(kind)


def test_a_dead_proxy_among_the_attributes_is_passed_over():
    class Orphaned(Counts):
        def __init__(self):
            self.trainer = weakref.proxy(Plain())

        def __getitem__(self, index):
            return super().__getitem__(index) if index >= 0 else self.trainer

    assert state_lost_by(Orphaned) == []
