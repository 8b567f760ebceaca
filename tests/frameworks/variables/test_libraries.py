"""State that lies in the process, in an installed package, or in a function's cache.

`script` sets up afresh all that a restarted rank would, as each of its runs is in this process.
"""

import contextlib
import functools
import importlib.util
import random
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import reknit
import torch
from reknit.torch.state.variables import cached_functions
from support.restarted_loop import FAULT, STEPS, JobFailed, Rank, recovered
from torch import nn

PACKAGE = """
import functools, itertools, logging, os, random, threading, time, torch

SCALE, OPTIONS, MODE = 1, {"mode": "a"}, "a"
calls, average, noise, totals, history = 0, None, random.Random(0), {"seen": 0}, []
numbers = itertools.count()
is_ready, descriptor, last_time, loggers, loaded, set_ups = False, None, 0.0, {}, set(), ""

def set_mode(mode):
    global MODE
    MODE = mode

def _count():
    global calls
    calls += 1
    return calls

def counted():
    return _count(), MODE

def averaged(value):
    global average
    average = torch.full([1 << 19], value) if average is None else (average + value) / 2
    return average[0].item()

def drawn():
    return noise.random(), next(numbers), basis(2).tolist()

def summed(value):
    totals["seen"] += value
    history.append(value)
    return totals["seen"], len(history)

@functools.cache
def basis(size):
    return torch.randn(size)

class Warmed(torch.nn.Module):
    made = 0
    def __init__(self):
        super().__init__()
        self._calls, self.size, self.table = 0, 0, None
    def forward(self):
        self._calls += 1
        Warmed.made += 1
        if not self.size:
            self.size, self.table = 2, torch.ones(2)
        return self._calls, self.made, self.table.tolist()

class Recent:
    def __init__(self):
        self.keys, self.locks = [], {}
    def add(self, key):
        if self.keys:
            del self.locks[self.keys.pop()]
        self.keys.append(key)
        self.locks[key] = threading.Lock()

recent = Recent()

@functools.cache
def version():
    global set_ups
    set_ups += "version "
    return 1, 2

def log(message):
    global is_ready, descriptor, last_time, set_ups
    if not is_ready:
        is_ready, set_ups = True, set_ups + "flag "
    if descriptor is None:
        descriptor, set_ups = 7, set_ups + "descriptor "
    if "plugin" not in loaded:
        loaded.add("plugin")
        set_ups += "plugin "
    loggers.setdefault("train", (logging.getLogger("train"), threading.Lock()))[0].debug(message)
    last_time = time.time()
    recent.add(message)
    version()

log_file, open_files, lengths, room, workspace = -1, [], {}, 0, None

def write(path):
    global log_file
    if log_file < 0:
        log_file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        open_files.append(log_file)
    os.write(log_file, b".")

def close():
    while open_files:
        os.close(open_files.pop())

def measure(value):
    return lengths.setdefault(id(value), float(len(value)))

def scratch(size):
    global room, workspace
    if room < size:
        room, workspace = size, [threading.Lock() for _ in range(size)]
    return len(workspace)

@functools.cache
def options(name):
    return {"rate": 0.5}

def load(size):
    return dict.fromkeys(range(size), "a word")

class Table:
    def __init__(self):
        self.rows, self.is_loaded, self.lock, self.reads, self.items = None, False, None, 0, None
    def look_up(self, key):
        if not self.is_loaded:
            self.words, self.is_loaded = load(1 << 18), True
        self.reads += 1
        return self.words[key], self.reads
    def locked(self):
        if not self.is_loaded:
            self.lock, self.is_loaded = threading.Lock(), True
        with self.lock:
            self.reads = self.reads + 1
        return self.reads
    def fit(self, size):
        self.rows = load(size)
        return len(self.rows)
    def remember(self, step):
        if self.rows is None:
            self.rows = load(1 << 18)
        self.rows[-1 - step] = ""
        return len(self.rows)
    def simulate(self):
        import xxhash
        self.items = self.items or xxhash.xxh64()
        self.items.update(b"step")
        return self.items.intdigest()
    def read(self):
        self.items = self.items or iter(range(99))
        return next(self.items)

class Buffered(Table):
    def __init__(self):
        super().__init__()
        self.buffer = bytearray(8)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Imports it anew, as a restarted rank does."""
    path = tmp_path / "site-packages" / "installed.py"
    path.parent.mkdir()
    path.write_text(PACKAGE)

    def fresh():
        specification = importlib.util.spec_from_file_location("installed", path)
        module = importlib.util.module_from_spec(specification)
        monkeypatch.setitem(sys.modules, "installed", module)
        specification.loader.exec_module(module)
        return module

    return fresh


def settings():
    backends = torch.backends
    return (
        torch.ones(1).dtype,
        torch.get_float32_matmul_precision(),
        (backends.cudnn.benchmark, backends.cudnn.allow_tf32, backends.mkldnn.enabled),
        backends.cuda.flash_sdp_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        (torch.tensor(1e-308, dtype=torch.float64) / 8).item(),
    )


def set_all(*, usual, threads):
    torch.set_default_dtype(torch.float32 if usual else torch.float64)
    torch.set_float32_matmul_precision("highest" if usual else "medium")
    torch.backends.cudnn.benchmark = not usual
    torch.backends.cudnn.allow_tf32 = torch.backends.mkldnn.enabled = usual
    torch.backends.cuda.enable_flash_sdp(usual)
    torch.use_deterministic_algorithms(not usual)
    torch.set_num_threads(threads + (not usual))
    torch.set_grad_enabled(usual)
    torch.set_flush_denormal(not usual)


def test_torchs_settings_that_the_loop_changes_are_kept():
    def script(rank):
        try:
            for step in rank.steps():
                if step == 5:
                    set_all(usual=False, threads=threads)
            return settings()
        finally:
            set_all(usual=True, threads=threads)

    threads = torch.get_num_threads()
    assert recovered(script) == script(Rank())


def test_an_epochs_first_lines_run_again_with_the_settings_that_they_began_with():
    rank = Rank()
    for _ in rank.steps():
        rank.variables.begin_epoch({})
        with torch.no_grad():
            saved = rank.variables.take()
            for before_epoch in (True, False):
                rank.variables.put(saved, before_epoch=before_epoch, is_newcomer=False)
                assert torch.is_grad_enabled() == before_epoch


def stores(rank, package):
    kind, seen = package.Warmed, []
    for step in rank.steps():
        if step == 5:
            package.SCALE, package.OPTIONS["mode"], kind.label = "large", "b", "late"
            setattr(package, "EXTRA", True)  # noqa: B010
        seen += [package.SCALE, package.OPTIONS["mode"], getattr(kind, "label", "")]
    return seen, package.EXTRA


def own_globals(rank, package):
    averaged, layers, seen = package.averaged, nn.ModuleList([package.Warmed()]), []
    torch.manual_seed(0 if rank.saved is None else 1)
    for step in rank.steps():
        if step == 5:
            package.set_mode("b")
        seen.append((package.counted(), averaged(step), package.summed(step)))
        seen.append((package.drawn(), layers[0]()))
    return seen


def imported_in_a_function(rank, _):
    def count():
        from installed import counted

        return counted()

    seen = []
    for _ in rank.steps():
        seen.append(count())
    return seen


@pytest.mark.parametrize("script", [stores, own_globals, imported_in_a_function])
def test_state_in_an_installed_package_is_kept(install, script):
    assert recovered(lambda rank: script(rank, install())) == script(Rank(), install())


def test_a_librarys_marks_of_its_own_set_up_start_afresh(install):
    def script(rank):
        package = install()
        for step in rank.steps():
            package.log(step)
        return package.set_ups

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert recovered(script) == "flag descriptor plugin version "


def test_a_librarys_descriptors_and_addresses_start_afresh(install, tmp_path):
    def script(rank):
        package = install()
        try:
            for step in rank.steps():
                package.write(tmp_path / "log")
                assert package.measure(rows[step]) == 1
            return len(package.lengths), len(package.open_files)
        finally:
            package.close()

    rows = [[step] for step in range(STEPS)]
    assert recovered(script) == (STEPS - FAULT, 1)


def test_the_size_of_a_librarys_table_is_left_out_with_the_table(install):
    def script(rank):
        package = install()
        for _ in rank.steps():
            assert package.scratch(4) == 4

    recovered(script)


def test_what_a_library_has_cached_in_set_up_stays_the_same_object(install):
    def script(rank):
        package = install()
        address = id(package.options("first"))
        for step in rank.steps():
            package.options(step)
        return id(package.options("first")) == address

    assert recovered(script)


@pytest.mark.parametrize("cache", [functools.cache, functools.lru_cache(3, typed=True)])
@pytest.mark.parametrize("size", [2, 1 << 19])
def test_the_cache_of_a_function_that_is_not_pure_is_kept(cache, size):
    def script(rank):
        @cache
        def noise(key, *, scale):
            return torch.full([size], generator.random() * scale)

        @cache
        def target():
            return weights.clone()

        @cache
        def name(key):
            return f"{key} from step {step}"

        @cache
        def scaling():
            return lambda: weights[0].item() / 2

        generator, weights, seen = random.Random(0), torch.zeros(size), []
        for step in rank.steps():
            weights += noise(0, scale=2.0) + noise(step % 5, scale=1)
            seen.append((scaling()(), target()[0].item(), name(step % 2)))
        return seen

    assert recovered(script) == script(Rank())


def test_a_small_cache_is_kept_though_only_a_library_draws_or_the_loop_changes_its_result():
    class Model:
        @functools.cache  # noqa: B019
        def projection(self, width):
            return nn.Linear(width, 1)

    def script(rank):
        @functools.cache
        def totals():
            return torch.zeros(1)

        torch.manual_seed(0 if rank.saved is None else 1)
        Model.projection.cache_clear()
        model = Model()
        for _ in rank.steps():
            totals().add_(model.projection(2).bias.detach())
        return totals().item()

    assert recovered(script) == script(Rank())


def test_a_pure_functions_large_cache_is_not_saved_and_its_effects_come_again():
    def script(rank):
        @functools.cache
        def image(index):
            return torch.full([1 << 19], shades[index])

        @functools.cache
        def download():
            print("downloading")
            return "path"

        shades = [0.5, 0.25]
        for step in rank.steps():
            assert image(step % 2)[0] and download()
        assert len(rank.saved) < 1 << 12
        return download.cache_info().hits

    assert recovered(script) == script(Rank()) - FAULT


def test_a_parameter_or_a_method_with_the_name_of_what_varies_leaves_a_function_pure():
    def script(rank):
        @functools.cache
        def image(sample, count):
            pixels = torch.full([1 << 19], float(sample + count))
            return pixels / pixels.sum() / torch.sum(pixels)

        meter = types.SimpleNamespace(sum=0, count=0)
        for step in rank.steps():
            meter.sum += image(step % 2, 1)[0].item()
            meter.count += 1
        assert len(rank.saved) < 1 << 12

    script(Rank())


def test_another_thread_that_calls_a_function_while_its_cache_is_filled_gets_its_own_result():
    class Key(int):
        def __hash__(self):
            if self == 1 and not results:
                with ThreadPoolExecutor(1) as pool:
                    results.append(pool.submit(double, 4).result())
            return int(self)

    @functools.cache
    def double(number):
        return 2 * number

    results = []
    cached_functions._fill(double, [cached_functions._Entry((Key(1),), {}, "saved")])
    assert (results, double(4), double(Key(1))) == ([8], 8, "saved")


@pytest.mark.parametrize("is_pure", [True, False])
def test_a_cache_that_this_python_hides_fails_only_a_recovery_that_needs_it(monkeypatch, is_pure):
    def script(rank):
        pure, drawn = functools.cache(lambda: 0.5), functools.cache(lambda: random.random())
        for _ in rank.steps():
            (pure if is_pure else drawn)()

    monkeypatch.setattr(cached_functions, "gc", types.SimpleNamespace(get_referents=lambda _: []))
    script(Rank())
    with contextlib.nullcontext() if is_pure else pytest.raises(JobFailed, match="cache"):
        recovered(script)


@pytest.mark.parametrize("kind", ["Table", "Buffered"])
@pytest.mark.parametrize("method", ["look_up", "locked", "fit", "remember"])
def test_a_librarys_object_keeps_the_state_that_it_gains_and_makes_its_cache_again(
    install, kind, method
):
    def script(rank):
        table, seen = getattr(install(), kind)(), []
        for step in rank.steps():
            if method == "fit":
                seen.append(table.fit(step << 16) if step == 3 else len(table.rows or ()))
            elif step >= FAULT - 3:
                seen.append(getattr(table, method)(*[step][: method != "locked"]))
        assert (len(rank.saved) > 1 << 19) == (method in ("fit", "remember"))
        return seen

    assert recovered(script) == script(Rank())


def test_a_simulator_or_iterator_that_a_librarys_object_gains_is_not_taken_for_a_cache(install):
    def script(rank, method="simulate"):
        table, total = install().Table(), 0
        for _ in rank.steps():
            total += getattr(table, method)()

    with pytest.warns(UserWarning), pytest.raises(JobFailed, match=r"`table\.items`, a xxh64"):
        recovered(script)
    with pytest.raises(reknit.UsageError, match=r"the iterator `table\.items` across"):
        script(Rank(), "read")
