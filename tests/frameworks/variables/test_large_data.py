"""Large data: a change to it is kept, and comparing or saving it costs little otherwise."""

import ctypes
import io
import os
import random
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import reknit.torch
import torch
from reknit.torch.backend import pages
from reknit.torch.data.trial import Trial
from reknit.torch.state.data_sets.made_in_loop import DataSets
from reknit.torch.state.variables import fingerprints
from support.restarted_loop import FAULT, STEPS, Rank, double, poke, recovered
from torch.utils.data import DataLoader, Dataset, TensorDataset

needs_page_protection = pytest.mark.skipif(not pages.is_available(), reason="no userfaultfd")


class Samples(Dataset):
    def __init__(self):
        self.samples = []
        for _ in range(5000):
            self.samples.append({"weight": 1})

    def __getitem__(self, index):
        return self.samples[index]["weight"]

    def double(self):
        for sample in self.samples[7:9]:
            sample["weight"] *= 2


def stored_into(rank):
    frame = pd.DataFrame({"text": pd.Series([f"{n:99}" for n in range(20_000)], dtype=object)})
    for step in rank.steps():
        if step == FAULT - 1:
            frame.loc[7, "text"] = "changed"
    return frame.loc[7, "text"]


def changed_by_a_method(rank):
    data = Samples()
    for step in rank.steps():
        if step == FAULT - 1:
            data.double()
    return data[7]


def changed_by_a_library(rank):
    data = Samples()
    for step in rank.steps():
        if step == FAULT - 1:
            poke(data.samples)
    return data[7]


@pytest.mark.parametrize("script", [stored_into, changed_by_a_method, changed_by_a_library])
def test_the_first_change_to_large_data_is_in_the_next_checkpoint(script):
    assert recovered(script) == script(Rank())


@pytest.mark.parametrize("kind", ["tensor", "array", "list"])
def test_a_change_to_all_of_large_data_that_the_source_does_not_show_is_kept(monkeypatch, kind):
    class Rows(Dataset):
        def __init__(self):
            rows = torch.ones(1 << 22)
            self.rows = {"tensor": rows, "array": rows.numpy(), "list": [[1]] * 50_000}[kind]

    def script(rank):
        data = Rows()
        for step in rank.steps():
            if step == FAULT - 1:
                assert double(data.rows)
        return data.rows[-1]

    monkeypatch.setattr(pages, "_protect", lambda spans: [])
    assert recovered(script) == script(Rank())


def test_large_data_that_the_code_only_reads_is_seldom_compared_and_a_late_find_is_told():
    rank, data = Rank(), Samples()
    for step in rank.steps():
        assert rank.variables.watched_bytes() < 1 << 20
        assert not rank.variables.found_late
        if step == STEPS - 2:
            assert poke(data.samples)
    data.samples.clear()
    rank.variables.look()
    assert rank.variables.found_late == "data.samples"


@needs_page_protection
@pytest.mark.parametrize("at", [0, 1 << 19, -1], ids=["first", "middle", "last"])
def test_constant_buffers_are_hashed_once_and_any_write_is_found(hashed, at):
    def script(rank):
        tensor, array = torch.zeros(1 << 20), np.zeros(1 << 20)
        frame, view = pd.DataFrame({"a": np.zeros(1 << 22)}), tensor[5:]
        pointers = [tensor.numpy()[at:], array[at:], frame["a"].to_numpy()[at:]]
        addresses = [each.ctypes.data for each in pointers]
        del pointers
        for step in rank.steps():
            if step == 1:
                hashed.clear()
            if step == FAULT - 1:
                assert not hashed
                for address in addresses:
                    ctypes.memset(address, 1, 4)
        return [each.sum().item() for each in (tensor, view, array, frame["a"])]

    expected = script(Rank())
    assert expected[0] and expected[2] and expected[3]
    assert recovered(script) == expected


@needs_page_protection
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_write_by_the_kernel_or_by_another_process_is_found():
    private, shared = torch.zeros(1 << 20), torch.zeros(1 << 20).share_memory_()
    before = fingerprints.digests_of([private, shared])
    with io.FileIO(__file__) as file:
        file.readinto(private.numpy()[50_000:])
    if not (child := os.fork()):
        ctypes.memset(shared.data_ptr() + 200_000, 1, 4)
        os._exit(0)
    os.waitpid(child, 0)
    now = fingerprints.digests_of([private, shared])
    assert now[0] != before[0] and now[1] != before[1]


@needs_page_protection
def test_the_mappings_are_not_read_for_each_array_or_at_each_boundary(monkeypatch):
    reads, mappings = [], pages.mappings
    monkeypatch.setattr(pages, "mappings", lambda: reads.append(1) or mappings())
    arrays, shared = [np.ones(1 << 15) for _ in range(130)], torch.ones(1 << 16).share_memory_()
    for step in Rank().steps():
        assert arrays[step][0] == shared[step]
    assert pages.is_protected(arrays[-1].ctypes.data, arrays[-1].nbytes)
    assert len(reads) <= 2


class Corpus(Dataset):
    def __init__(self, text):
        self.text = text


@pytest.mark.parametrize("kind", ["text", "stateless"])
def test_a_pass_does_not_save_a_long_text_or_a_stateless_data_set(kind):
    rank, exempt = Rank(), reknit.torch.stateless(TensorDataset(torch.ones(1 << 16)))
    for step in rank.steps():
        if step == 0:
            loader = DataLoader(Corpus("a" * (1 << 18)) if kind == "text" else exempt)
            DataSets(rank.variables, {}).begin_pass(loader, 1, resuming=False)
    assert len(rank.saved) < 1 << 12


class Noisy(Dataset):
    def __init__(self):
        self.noise = SimpleNamespace(generator=random.Random(0))

    def __getitem__(self, index):
        return self.noise.generator.random()


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_generator_among_the_variables_is_lost_only_in_workers(workers):
    rank, loader = Rank(), DataLoader(Noisy(), num_workers=workers)
    for step in rank.steps():
        if step == 0:
            sources = DataSets(rank.variables, {}).begin_pass(loader, 1, resuming=False)
            assert len(Trial(loader, sources, lambda: [[0]]).find_state()) == workers


class Images(Dataset):
    def __init__(self):
        self.data, self.cache, self.slots = [[1.0] for _ in range(5000)], {}, [None] * STEPS
        self.is_cached = np.zeros(1 << 15, bool)

    def __getitem__(self, index):
        if not self.is_cached[index]:
            self.cache[index] = np.full(1 << 15, self.data[index][0])
            self.is_cached[index] = True
        if self.slots[index] is None:
            self.slots[index] = self.cache[index].copy()
        return self.slots[index].copy()


def test_a_data_sets_caches_are_not_saved_and_samples_that_only_it_names_are_seldom_compared(
    monkeypatch,
):
    rank, images, weights = Rank(), Images(), torch.zeros(1)
    for step in rank.steps():
        data = images[step]
        data -= weights.data.item()
        assert rank.variables.watched_bytes() < 1 << 20
    assert len(rank.saved) < 1 << 12
    rank.variables.look()
    monkeypatch.setattr(rank.variables.watch.watched["images.data"], "look", pytest.fail)
    rank.variables.look()


def test_a_change_to_a_data_sets_data_attribute_is_in_the_next_checkpoint():
    def relabel(samples):
        samples.data[7][0] = 2.0

    def script(rank):
        images = Images()
        for step in rank.steps():
            if step == FAULT - 1:
                relabel(images)
        return images[7][0]

    assert recovered(script) == 2.0


def test_an_array_of_lists_that_the_code_only_reads_is_seldom_compared():
    rank, rows = Rank(), pd.Series([[1] for _ in range(5000)]).to_numpy()
    for step in rank.steps():
        assert rank.variables.watched_bytes() < rows[step][0] << 20


def test_the_gradients_that_pile_up_in_a_frozen_teacher_are_not_saved():
    rank, teacher = Rank(), torch.nn.Linear(99, 99).eval()
    for _ in rank.steps():
        teacher(inputs := torch.ones(99, requires_grad=True)).sum().backward()
        assert inputs.grad is not None
    assert len(rank.saved) < 1 << 12
