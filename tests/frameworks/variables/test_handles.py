"""Objects with no pickle, and descriptors: a recovery that depends on one is refused by name."""

import concurrent.futures
import contextlib
import cProfile
import csv
import ctypes
import hashlib
import logging
import multiprocessing.pool
import os
import queue
import re
import socket
import sqlite3
import struct
import subprocess
import threading
import warnings
import zipfile
from types import SimpleNamespace

import psutil
import pytest
import reknit.torch
import threadpoolctl
import xxhash
from support.restarted_loop import STEPS, JobFailed, Locked, Rank, recovered
from torch.utils.tensorboard import SummaryWriter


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
        (wrapper_that_changes, "`counter`, a Locked"),
        (running_hash, "`checksum`"),
        (prefetching_queue, "`batches`, a Queue"),
        (cursor, "`rows`, a Cursor"),
        (child_process, "`child`, a Popen"),
    ],
)
def test_a_loop_that_uses_values_from_an_object_with_no_pickle_is_refused(script, name):
    with pytest.raises(reknit.UsageError, match=re.escape(name) + r".*reknit\.torch\.stateless"):
        script(Rank())


def wrapper_that_changes_late(rank):
    counter, total = Locked(), 0
    for step in rank.steps():
        total += counter.advance() if step >= 10 else 0


@pytest.mark.parametrize(
    ("script", "name"),
    [
        (native_with_no_result, "`holder.simulators[0]`"),
        (native_from_the_loop, "an object that it has made, a xxh64"),
        (prefetching_future, "an object that it has made, a Future"),
        (wrapper_that_changes_late, "`counter`, a Locked"),
    ],
)
def test_one_that_may_not_matter_or_that_changes_late_fails_only_a_recovery(script, name):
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


def test_background_work_that_the_loop_only_waits_for_is_over_on_a_restarted_rank():
    def script(rank):
        saves, uploads, threads, children, child = [], set(), [], [], None
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            for step in rank.steps():
                saves = [each for each in saves if not each.done()]
                saves.append(pool.submit(abs, step))
                uploads.add(pool.submit(abs, step))
                threads.append((step, threading.Thread()))
                threads[-1][1].start()
                if child is None or child.poll() is not None:
                    children.append(child := subprocess.Popen(["true"]))
            for each in concurrent.futures.as_completed(uploads):
                each.result()
        for _, each in threads:
            each.join()
        for each in children:
            each.wait()
        return len(uploads), [step for step, _ in threads]

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert recovered(script) == script(Rank())


def test_a_hash_that_the_loop_only_copies_and_a_limit_on_threads_let_it_recover():
    def script(rank):
        seeded, threads, seen = hashlib.sha256(b"seed"), threadpoolctl.ThreadpoolController(), []
        for step in rank.steps():
            with threads.limit(limits=1):
                own = seeded.copy()
                own.update(bytes([step]))
                seen.append(own.hexdigest())
        return seen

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
