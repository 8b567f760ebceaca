"""ElasticSampler in a model of a job, whose ranks take turns in one process."""

import itertools
import json
import pickle
import random
from collections import Counter, deque

import numpy as np
import pytest
from reknit import ElasticSampler, UsageError
from reknit._core import world as _world


class ModelWorld:
    """What a sampler reads of a World. `rank` is whoever has the turn."""

    def __init__(self):
        self.rank = 0
        self.contributors = (0,)
        self.sizes = []
        self.exchanges = Counter()
        self._waited = 0

    def call(self, contributors=None):
        self.contributors = tuple(sorted(contributors or self.contributors))
        self._waited += 1

    def allgather(self, size):
        assert size == self.sizes[self.rank]
        self.exchanges[self.rank] += 1
        return [n if rank in self.contributors else None for rank, n in enumerate(self.sizes)]

    def each(self, things, action):
        results = {}
        for rank in self.contributors:
            self.rank = rank
            results[rank] = action(things[rank])
        return results


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setattr(_world, "_current", ModelWorld())
    return _world._current


def only(values):
    first, *others = values
    assert all(other == first for other in others)
    return first


def next_batch(loop):
    batch = next(loop, None)
    return None if batch is None else batch.tolist()


class Trainers:
    """A sampler and a loop over its batches for each rank."""

    def __init__(self, world, sizes, ranks=None, **settings):
        self.world, self.settings = world, settings
        world.sizes = sizes
        world.call(ranks or range(len(sizes)))
        self.samplers, self.loops = {}, {}
        self.start(world.contributors)

    def start(self, ranks, state=None):
        for rank in ranks:
            sampler = self.samplers[rank] = ElasticSampler(self.world.sizes[rank], **self.settings)
            if state:
                sampler.load_state_dict(pickle.loads(state))
            self.loops[rank] = sampler.batches()

    def deal(self):
        """Each rank's batch, or None at the end of the epoch."""
        self.world.exchanges.clear()
        batches = self.world.each(self.loops, next_batch)
        only(self.world.exchanges[rank] for rank in batches)
        return None if only(batch is None for batch in batches.values()) else batches

    def step(self, lost=()):
        batches = self.deal()
        self.world.call(set(self.world.contributors) - set(lost))
        return batches

    def state(self):
        return only(self.world.each(self.samplers, lambda s: pickle.dumps(s.state_dict())).values())

    def checkpoint(self, active):
        state = self.state()
        newcomers = set(active) - set(self.world.contributors)
        self.world.call(active)
        self.start(newcomers, state)
        return state

    def set_epoch(self, epoch):
        self.world.each(self.samplers, lambda sampler: sampler.set_epoch(epoch))
        self.loops = self.world.each(self.samplers, ElasticSampler.batches)


def some_of(chance, ranks):
    return chance.sample(list(ranks), chance.randint(1, len(ranks)))


def disturbed_epoch(chance, trainers):
    """Returns the batches that reached the model, by step and rank."""
    world, everyone = trainers.world, range(len(trainers.world.sizes))
    steps, saved, saved_steps = [], trainers.checkpoint(world.contributors), 0
    while batches := trainers.deal():
        world.call(some_of(chance, world.contributors) if chance.random() < 0.2 else None)
        steps.append({rank: batches[rank] for rank in world.contributors})
        fate = chance.random()
        if fate < 0.3:
            saved, saved_steps = trainers.checkpoint(some_of(chance, everyone)), len(steps)
            trainers.start([chance.choice(world.contributors)], saved)
        elif fate < 0.35:  # a rollback
            del steps[saved_steps:]
            world.call(some_of(chance, everyone))
            trainers.start(world.contributors, saved)
    return steps


def in_order(steps):
    return [index for step in steps for batch in step.values() for index in batch]


@pytest.mark.parametrize("shuffle", [False, True])
def test_each_sample_is_used_once_whatever_happens(world, shuffle):
    for seed in range(150):
        chance = random.Random(seed)
        size, batch_size = chance.choice([0, 1, 5, 64, 97]), chance.randint(1, 7)
        sizes = [size] * chance.randint(1, 6)
        trainers = Trainers(world, sizes, batch_size=batch_size, shuffle=shuffle, seed=seed)
        for epoch in range(2):
            trainers.set_epoch(epoch)
            steps = disturbed_epoch(chance, trainers)
            assert sorted(in_order(steps)) == list(range(size)), seed
            assert all(len(batch) <= batch_size for step in steps for batch in step.values())
            assert shuffle or all(in_order([step]) == sorted(in_order([step])) for step in steps)


@pytest.mark.parametrize("shuffle", [False, True])
def test_partitions_are_used_once_and_those_present_wholly(world, shuffle):
    for seed in range(150):
        chance = random.Random(seed)
        sizes = [chance.choice([0, 1, 9, 20]) for _ in range(chance.randint(1, 5))]
        ranks = some_of(chance, range(len(sizes)))
        trainers = Trainers(world, sizes, ranks, batch_size=3, shuffle=shuffle, partitioned=True)
        for epoch in range(2):
            trainers.set_epoch(epoch)
            steps = disturbed_epoch(chance, trainers)
            for rank, size in enumerate(sizes):
                used = [index for step in steps for index in step.get(rank, [])]
                assert len(set(used)) == len(used) and set(used) <= set(range(size)), seed
                assert len(used) == size or rank not in world.contributors, seed
                assert shuffle or used == list(range(len(used))), seed


def test_sorted_data_keeps_its_order_and_a_lost_batch_comes_first(world):
    trainers = Trainers(world, [15] * 3, batch_size=2, shuffle=False)
    assert trainers.step() == {0: [0, 1], 1: [2, 3], 2: [4, 5]}
    assert trainers.step(lost=[1]) == {0: [6, 7], 1: [8, 9], 2: [10, 11]}
    assert trainers.step() == {0: [8, 9], 2: [12, 13]}
    assert trainers.step() == {0: [14], 2: []}
    assert trainers.step() is None


def test_a_newcomer_cannot_reopen_a_partitioned_epoch(world):
    trainers = Trainers(world, [1, 5], [0], partitioned=True)
    assert trainers.step() == {0: [0]}
    assert trainers.step() is None
    trainers.checkpoint([0, 1])
    assert [sampler.epoch for sampler in trainers.samplers.values()] == [1, 1]


def test_batches_go_on_to_the_next_epoch_by_themselves(world):
    told, untold = ElasticSampler(20, batch_size=20), ElasticSampler(20, batch_size=20)
    orders = [batch.tolist() for _ in told.epochs(3) for batch in told.batches()]
    assert [batch.tolist() for _ in range(3) for batch in untold.batches()] == orders
    told.set_epoch(0)
    assert list(told) == orders[0] != orders[1]


def test_a_checkpoint_between_epochs_resumes_with_the_next(world):
    """Or else whatever ends an epoch, such as a validation's collective, would be run again."""
    trainers = Trainers(world, [2])
    assert len(list(iter(trainers.step, None))) == 2
    trainers.start([0], trainers.state())
    assert list(trainers.samplers[0].epochs(3)) == [1, 2]


def read_ahead(sampler, batch_size):
    """As a DataLoader with workers does."""
    indices = iter(sampler)
    batches = iter(lambda: list(itertools.islice(indices, batch_size)), [])
    ready = deque(itertools.islice(batches, 4))
    while ready:
        ready.extend(itertools.islice(batches, 1))
        yield ready.popleft()


@pytest.mark.parametrize("partitioned", [False, True])
def test_a_loader_that_reads_ahead_loads_what_is_dealt(world, partitioned):
    """It need only start again when the contributors change."""
    for seed in range(60):
        chance = random.Random(seed)
        trainers = Trainers(world, [61] * 4, batch_size=3, partitioned=partitioned)
        ranks = None
        while batches := trainers.deal():
            if ranks != world.contributors:
                ranks = world.contributors
                loaders = world.each(trainers.samplers, lambda sampler: read_ahead(sampler, 3))
            assert world.each(loaders, lambda loader: next(loader, [])) == batches, seed
            world.call(some_of(chance, ranks) if chance.random() < 0.2 else None)
            if world.contributors != ranks or chance.random() < 0.2:
                ranks = ranks if world.contributors == ranks else None
                trainers.checkpoint(some_of(chance, range(4)))


def test_a_loop_over_the_sampler_itself_refuses_to_lose_or_repeat_samples(world):
    world.call([0, 1])
    sampler = ElasticSampler(8, shuffle=False)
    indices = iter(sampler)
    assert next(indices) == 0
    world.call()
    assert next(indices) == 2
    with pytest.raises(UsageError, match=r"cannot be saved.*batches\(\)"):
        sampler.state_dict()
    world.call([0])
    with pytest.raises(UsageError, match=r"ranks have changed.*batches\(\)"):
        next(indices)
    assert sampler.state_dict()["epoch"] == 0


@pytest.mark.parametrize("partitioned", [False, True])
def test_the_state_survives_json(world, partitioned):
    trainers = Trainers(world, [9] * 2, partitioned=partitioned)
    trainers.step(lost=[1])
    state = pickle.loads(trainers.state())
    copy = ElasticSampler(9, partitioned=partitioned)
    copy.load_state_dict(json.loads(json.dumps(state)))
    assert copy.state_dict() == state and list(copy) == list(trainers.samplers[0])


@pytest.mark.parametrize("partitioned", [False, True])
def test_iteration_foretells_the_batches_and_uses_nothing(world, partitioned):
    trainers = Trainers(world, [50] * 4, batch_size=3, partitioned=partitioned)
    trainers.step(lost=[2])
    first = trainers.step()
    foretold = world.each(trainers.samplers, list)
    assert set(world.each(trainers.samplers, len).values()) == {50 if partitioned else 13}
    steps = [first, *iter(trainers.step, None)]
    for rank, own in foretold.items():
        assert [step[rank] for step in steps] == [own[3 * n : 3 * n + 3] for n in range(len(steps))]


def test_steps_with_no_collective_are_judged_by_the_next(world):
    trainers = Trainers(world, [6] * 2, shuffle=False)
    assert trainers.deal() == {0: [0], 1: [1]}
    assert trainers.step(lost=[1]) == {0: [2], 1: [3]}
    assert in_order(iter(trainers.step, None)) == [1, 3, 4, 5]


@pytest.mark.parametrize("given", [None, (0, 1)])
def test_mark_used_picks_the_collective_that_counts(world, given):
    trainers = Trainers(world, [4] * 2, shuffle=False)
    trainers.step(lost=[1] if given else [])
    world.each(trainers.samplers, lambda sampler: sampler.mark_used(given))
    world.call([0])
    assert in_order(iter(trainers.step, None)) == [2, 3]


@pytest.mark.parametrize(("collective", "left"), [(False, [0, 1, 2]), (True, [1, 2])])
def test_leaving_the_loop_uses_the_batch_only_after_its_collective(world, collective, left):
    sampler = ElasticSampler(3, shuffle=False)
    for _ in sampler.batches():
        if collective:
            world.call()
        break
    world.call()
    assert list(sampler) == left


def test_a_save_before_the_collective_is_refused(world):
    trainers = Trainers(world, [4])
    trainers.deal()
    with pytest.raises(UsageError, match="end of the loop's body"):
        trainers.state()


def test_the_shuffle_is_fixed_for_ever(world):
    """Stored checkpoints refer to it."""
    assert list(ElasticSampler(range(10))) == [5, 3, 2, 6, 8, 9, 7, 1, 0, 4]


def test_the_shuffle_is_even_and_depends_on_seed_and_epoch(world):
    orders = []
    for seed in range(40):
        sampler = ElasticSampler(4, seed=seed)
        orders += [tuple(sampler) for _ in sampler.epochs(60)]
    counts = Counter(orders)
    assert len(counts) == 24 and all(65 < count < 135 for count in counts.values())


def test_epochs_go_on_from_a_loaded_state(world):
    trainers = Trainers(world, [3], shuffle=False)
    trainers.set_epoch(2)
    trainers.step()
    trainers.start([0], trainers.state())
    sampler = trainers.samplers[0]
    assert [(epoch, list(sampler)) for epoch in sampler.epochs(4)] == [(2, [1, 2]), (3, [0, 1, 2])]


def test_the_sampler_itself_can_be_pickled_unless_it_is_partitioned(world):
    trainers = Trainers(world, [9], batch_size=4, seed=3)
    trainers.step()
    copy = pickle.loads(pickle.dumps(trainers.samplers[0]))
    assert [batch.tolist() for batch in copy.batches()] == [s[0] for s in iter(trainers.step, None)]
    with pytest.raises(UsageError, match="state_dict"):
        pickle.dumps(ElasticSampler(9, partitioned=True))


def test_the_state_is_small(world):
    trainers = Trainers(world, [10**12] * 8, batch_size=32, shuffle=False)
    trainers.step(lost=[3])
    assert len(trainers.state()) < 400
    assert only(world.each(trainers.samplers, len).values()) == 10**12 // 8


@pytest.mark.parametrize("dataset", [0, [], np.empty((0, 3))])
def test_an_empty_data_set_has_no_steps(world, dataset):
    sampler = ElasticSampler(dataset)
    assert len(sampler) == 0 and list(sampler) == [] and list(sampler.batches()) == []


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: ElasticSampler(-1),
        lambda: ElasticSampler(iter([])),
        lambda: ElasticSampler(5, seed=-1),
        lambda: ElasticSampler(5, seed=None),
        lambda: ElasticSampler(5, batch_size=0),
        lambda: ElasticSampler(5, batch_size=-1),
        lambda: ElasticSampler(5).set_epoch(-1),
        lambda: ElasticSampler(5).epochs(-1),
        lambda: ElasticSampler(5).load_state_dict(None),
        lambda: list(ElasticSampler(5)),  # before init
    ],
)
def test_bad_values(misuse):
    with pytest.raises(ValueError):
        misuse()


@pytest.mark.parametrize(
    ("key", "value"), [("size", 6), ("seed", 1), ("shuffle", False), ("version", 2)]
)
def test_the_state_of_another_sampler_is_refused(key, value):
    sampler = ElasticSampler(5)
    with pytest.raises(UsageError, match=f"{key}=.* the state has {value}"):
        sampler.load_state_dict({**sampler.state_dict(), key: value})


def test_a_partition_cannot_change_its_size_within_an_epoch(world):
    trainers = Trainers(world, [4], partitioned=True)
    trainers.step()
    world.sizes = [5]
    trainers.start([0], trainers.state())
    with pytest.raises(UsageError, match="has 5 samples, but began the epoch with 4"):
        trainers.deal()
