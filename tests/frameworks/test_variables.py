"""What State finds among a loop's variables, shown with no job: a loop is run up to a checkpoint,
and run again from its top with that checkpoint, as on a restarted rank.
"""

import collections
import concurrent.futures
import contextlib
import cProfile
import csv
import ctypes
import hashlib
import io
import logging
import multiprocessing.pool
import os
import queue
import random
import re
import socket
import sqlite3
import struct
import subprocess
import threading
import warnings
import zipfile
import zlib
from types import SimpleNamespace

import attrs
import numpy as np
import pandas as pd
import psutil
import pyarrow.parquet
import pytest
import reknit.torch
import torch
import torchmetrics
import xxhash
from reknit._launch import reports
from reknit.torch.backend import pages
from reknit.torch.state.data_sets.late import DataSets
from reknit.torch.state.variables import fingerprints
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torch.utils.tensorboard import SummaryWriter

STEPS, FAULT = 14, 11
needs_page_protection = pytest.mark.skipif(not pages.is_available(), reason="no userfaultfd")


class JobFailed(Exception):
    pass


class Killed(Exception):
    pass


@pytest.fixture(autouse=True)
def hashed(monkeypatch):
    """Stands for the sidecar's library, and has the size of each region that is hashed."""
    sizes = []

    def digests(regions):
        sizes.extend(each.size for each in regions)
        return {r.name: zlib.crc32(ctypes.string_at(r.address, r.size)) for r in regions}

    def fail_job(reason):
        raise JobFailed(reason)

    world = SimpleNamespace(_lending=SimpleNamespace(digests=digests))
    monkeypatch.setattr(fingerprints, "current_world", lambda: world)
    monkeypatch.setattr(reports, "fail_job", fail_job)
    return sizes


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

class Rank:
    def __init__(self, saved=None, killed_at=None):
        self.saved, self.killed_at = saved, killed_at

    def steps(self):
        self.variables = variables = Variables({}, enabled=True)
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
Locked, Record, poke = _names["Locked"], _names["Record"], _names["poke"]


def recovered(script):
    with pytest.raises(Killed):
        script(first := Rank(killed_at=FAULT))
    return script(Rank(first.saved))


def native(rank):
    simulator, seen = xxhash.xxh64(), []
    for _ in rank.steps():
        simulator.update(b"step")
        seen.append(simulator.intdigest())


def native_with_no_result(rank):
    holder = SimpleNamespace(simulators=[xxhash.xxh64()])
    for _ in rank.steps():
        holder.simulators[0].update(b"step")


def native_from_the_loop(rank):
    simulator = None
    for step in rank.steps():
        if step % 5 == 0:
            simulator = xxhash.xxh64()
        simulator.update(b"step")


def wrapper_that_changes(rank):
    def draw(source):
        return source.advance()

    counter, total = Locked(), 0
    for _ in rank.steps():
        total += draw(counter)


def running_hash(rank):
    checksum, seen = hashlib.sha256(), []
    for _ in rank.steps():
        checksum.update(b"step")
        seen.append(checksum.hexdigest())


def prefetching_queue(rank):
    batches, total = queue.Queue(), 0
    for number in range(STEPS):
        batches.put(number)
    for _ in rank.steps():
        total += batches.get()


def prefetching_future(rank):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        ahead, total = None, 0
        for step in rank.steps():
            total += ahead.result() if ahead else 0
            ahead = pool.submit(abs, step)


def cursor(rank):
    rows, total = sqlite3.connect(":memory:").execute(f"values {'(1),' * STEPS} (1)"), 0
    for _ in rank.steps():
        total += rows.fetchone()[0]


def child_process(rank):
    with subprocess.Popen(["seq", "99"], stdout=subprocess.PIPE) as child:
        total = 0
        for _ in rank.steps():
            total += int(child.stdout.readline())


@pytest.mark.parametrize(
    ("script", "name"),
    [
        (native, "`simulator`, a xxh64"),
        (native_with_no_result, "`holder.simulators[0]`"),
        (native_from_the_loop, "an object that it has made, a xxh64"),
        (wrapper_that_changes, "`counter`, a Locked"),
        (running_hash, "`checksum`"),
        (prefetching_queue, "`batches`, a Queue"),
        (prefetching_future, "an object that it has made, a Future"),
        (cursor, "`rows`, a Cursor"),
        (child_process, "`child`, a Popen"),
    ],
)
def test_an_object_with_no_pickle_fails_only_a_recovery_and_by_name(script, name):
    with pytest.warns(UserWarning, match=re.escape(name)):
        script(Rank())
        with pytest.raises(JobFailed, match=re.escape(name) + r".*reknit\.torch\.stateless"):
            recovered(script)


def test_handles_that_training_does_not_depend_on_let_it_recover(tmp_path):
    def log(to, step):
        if to is not None:
            to.advance()

    def script(rank):
        with contextlib.ExitStack() as stack:
            writer = stack.enter_context(SummaryWriter(tmp_path))
            threads = stack.enter_context(concurrent.futures.ThreadPoolExecutor(1))
            processes = stack.enter_context(multiprocessing.pool.ThreadPool(1))
            near, far = map(stack.enter_context, socket.socketpair())
            database = stack.enter_context(contextlib.closing(sqlite3.connect(":memory:")))
            rows = database.execute("create table losses (loss)")
            with zipfile.ZipFile(tmp_path / "zip", "w") as archive:
                archive.writestr("a", "abc")
            archive = stack.enter_context(zipfile.ZipFile(tmp_path / "zip"))
            table = csv.DictWriter(stack.enter_context((tmp_path / "csv").open("w")), ["step"])
            logger, lock, profile = logging.getLogger("a"), threading.Lock(), cProfile.Profile()
            pattern, layout, process = re.compile("a+"), struct.Struct("i"), psutil.Process()
            libc, messages, stop = ctypes.CDLL("libc.so.6"), queue.Queue(), threading.Event()
            tracker, constant, unused = Locked(), Locked(), xxhash.xxh64()
            hasher, saving = reknit.torch.stateless(xxhash.xxh64()), None
            total = tracker.advance()
            for step in rank.steps():
                with lock:
                    writer.add_scalar("loss", total, step)
                    logger.info("%s %s", process.memory_info().rss, messages.qsize())
                rows.execute("insert into losses values (?)", [total])
                table.writerow({"step": step})
                near.send(b"x")
                messages.put(step)
                profile.runcall(libc.malloc_trim, 1 << 30)
                log(tracker, step)
                if saving and not stop.is_set():
                    saving.result()
                saving = threads.submit(abs, step)
                hasher.reset()
                total += sum(processes.map(abs, [step])) + constant.scale(step)
                total += len(pattern.findall("aba")) + len(layout.pack(step) + archive.read("a"))
                total += hasher.intdigest() % 7 + database.execute("select 1").fetchone()[0]
            return total, far.family, unused.intdigest()

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert recovered(script) == script(Rank())


def test_a_pipes_descriptor_is_refused_and_a_number_that_equals_one_is_not():
    def pull(descriptor):
        return os.read(descriptor, 1)[0]

    def script(rank, reads_pipe=False):
        file, size, total = os.open(__file__, os.O_RDONLY), reading, 0
        source = reading if reads_pipe else file
        for _ in rank.steps():
            total += pull(source) * size
        os.close(file)
        return total

    reading, writing = os.pipe()
    os.write(writing, bytes(99))
    assert recovered(script) == script(Rank())
    with pytest.raises(reknit.UsageError, match="the loop reads the file `source` across"):
        script(Rank(), reads_pipe=True)
    os.close(reading)
    os.close(writing)


class History(list):
    best = 0


def test_state_in_defaults_bound_methods_subclasses_and_deleted_attributes_is_kept():
    def script(rank):
        def count(seen=collections.Counter()):  # noqa: B006
            seen["calls"] += 1
            return seen["calls"]

        draw, history, flags = random.Random(0).random, History(), SimpleNamespace(warming=True)
        for step in rank.steps():
            history.append((count(), draw(), hasattr(flags, "warming")))
            history.best += step
            if step == 3:
                del flags.warming
        return history, history.best

    assert recovered(script) == script(Rank())


def metric(rank):
    errors = nn.ModuleDict({"mean": torchmetrics.MeanAbsoluteError()})
    for step in rank.steps():
        errors["mean"].update(torch.ones(2) * step, torch.zeros(2))
    return errors["mean"].compute(), errors["mean"].update_count


def hooks(rank):
    def counting():
        calls = 0

        def scale(*arguments):
            nonlocal calls
            calls += 1
            return arguments[-1] * calls

        return scale

    layer, weight = nn.Identity(), torch.ones((), requires_grad=True)
    layer.register_forward_hook(counting())
    weight.register_hook(counting())
    for _ in rank.steps():
        weight.grad = None
        layer(weight).backward()
    return weight.grad


def assigned_buffer(rank):
    model = nn.Sequential(nn.BatchNorm1d(1))
    for _ in rank.steps():
        model[0].running_mean = model[0].running_mean + 1
    return model[0].running_mean


def objects_of_torch(rank):
    points = torch.quasirandom.SobolEngine(1)
    noise = torch.distributions.Normal(torch.zeros(1), torch.ones(1))
    for _ in rank.steps():
        noise.scale = noise.scale + points.draw()[0]
    return noise.scale


def long_history(rank):
    record = Record()
    for step in rank.steps():
        record.losses, record.table = [0.5] * 200_000, pd.DataFrame([step])
        record.count += 1
    return record.count


@attrs.define
class Settings:
    scale: int = 2


class Key:
    count = 0


def odd_holders(rank):
    lists, keyed = np.empty(2, object), {Key(): 1}
    lists[0], local, shared = [], threading.local(), multiprocessing.Value("i")
    local.count = 0
    for step in rank.steps():
        lists[0].append(step)
        local.count += 1
        shared.value += 1
        for key in keyed:
            key.count += 1
    return lists[0], local.count, shared.value, key.count


def test_a_global_and_a_closures_list_are_kept_when_they_are_set_anew():
    def batching():
        held = []

        def add(item):
            nonlocal held
            global additions
            held, additions = [*held, item], additions + 1
            return held

        return add

    def script(rank):
        global additions
        add, settings, additions = batching(), Settings(), 0
        for step in rank.steps():
            held = add(step * settings.scale)
        return held, additions

    assert recovered(script) == script(Rank())


@pytest.mark.parametrize(
    "script", [metric, hooks, assigned_buffer, objects_of_torch, long_history, odd_holders]
)
def test_state_that_lies_inside_a_librarys_object_is_kept(script):
    assert recovered(script) == script(Rank())


def gradients(rank):
    weights, layer = [torch.ones(2, requires_grad=True)], nn.Linear(2, 1, bias=False)
    weights[0].sum().backward()
    for step in rank.steps():
        (weights[0] * step + layer(torch.ones(2))).sum().backward()
    return weights[0].grad.tolist(), layer.weight.grad.tolist()


def attributes_of_tensors_and_functions(rank):
    def count():
        count.calls = getattr(count, "calls", 0) + 1
        count.seen.append(count.calls)

    weight, count.seen = torch.ones(2), []
    for step in rank.steps():
        weight.age = getattr(weight, "age", 0) + step
        count()
    return weight.age, count.seen


def added_layers(rank):
    layers = nn.Sequential(nn.Identity())
    for step in rank.steps():
        layers.append(nn.ConstantPad1d((0, 1), step))
    return layers(torch.zeros(1)).tolist()


@pytest.mark.parametrize("script", [gradients, attributes_of_tensors_and_functions, added_layers])
def test_what_the_loop_attaches_to_a_tensor_a_function_or_a_module_is_kept(script):
    assert recovered(script) == script(Rank())


def test_a_copy_on_write_memmap_is_kept_if_the_loop_writes_to_it(tmp_path, hashed):
    def script(rank):
        counts, tokens = (np.load(tmp_path / name, "c") for name in ("counts.npy", "tokens.npy"))
        for step in rank.steps():
            counts[step % 3] += tokens[step]
        return counts.tolist()

    np.save(tmp_path / "counts.npy", np.zeros(3))
    np.save(tmp_path / "tokens.npy", np.ones(1 << 18))
    assert recovered(script) == script(Rank())
    assert not hashed


def test_a_flag_in_a_stateless_object_starts_afresh():
    def script(rank):
        process, warm_ups = reknit.torch.stateless(SimpleNamespace(is_warm=False)), 0
        for _ in rank.steps():
            warm_ups += not process.is_warm
            process.is_warm = True
        return warm_ups

    assert (script(Rank()), recovered(script)) == (1, 2)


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


def open_npz(folder):
    np.savez(folder / "a.npz", x=np.ones(3))
    file = np.load(folder / "a.npz")
    return lambda: file["x"].sum()


def open_parquet(folder):
    pd.DataFrame({"a": [1, 2]}).to_parquet(folder / "a.parquet")
    file = pyarrow.parquet.ParquetFile(folder / "a.parquet")
    return lambda: file.read_row_group(0).num_rows


def torchscript(_):
    inputs = torch.ones(2, 2)
    teacher = torch.jit.trace(torch.nn.Sequential(torch.nn.BatchNorm1d(2)), inputs)
    return lambda: teacher(inputs).sum().item() + teacher.state_dict()["0.running_mean"][0].item()


def transformed_distribution(_):
    prior = torch.distributions.LogNormal(1.0, 1.0)
    return lambda: prior.log_prob(torch.ones(())).item()


def read_only_column(_):
    column = pd.Series([[1], [2]]).to_numpy()
    column.flags.writeable = False
    return lambda: column[0].append(1) or len(column[0])


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:Converting", "ignore::ResourceWarning")
@pytest.mark.parametrize(
    "make", [open_npz, open_parquet, torchscript, transformed_distribution, read_only_column]
)
def test_a_loop_recovers_with_what_scripts_often_hold(make, tmp_path):
    def script(rank):
        use, total = make(tmp_path), 0
        for _ in rank.steps():
            total += use()
        return total

    assert recovered(script) == script(Rank())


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
            DataSets(rank.variables, ()).begin_pass(loader, 1, resuming=False)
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
            sources = DataSets(rank.variables, ()).begin_pass(loader, 1, resuming=False)
            assert len(sources.try_loading(loader).lost) == workers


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


def test_a_lazy_layer_outside_state_is_refused_by_name():
    layer = nn.LazyLinear(1)
    with pytest.raises(reknit.UsageError, match="`layer` has lazy layers"):
        for _ in Rank().steps():
            layer(torch.ones(2))
