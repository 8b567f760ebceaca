"""The places where State finds a loop's state."""

import collections
import multiprocessing.pool
import random
import tarfile
import threading
from types import SimpleNamespace

import attrs
import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
import reknit.torch
import torch
import torchmetrics
from support.restarted_loop import (
    Rank,
    Record,
    recovered,
)
from torch import nn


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


def gradients_in_eval_mode(rank):
    def total(parameters):
        return sum(each.grad.sum().item() for each in parameters)

    probe, listed = nn.Linear(2, 1).eval(), nn.Linear(2, 1).eval()
    weights = [*listed.parameters()]
    for step in rank.steps():
        (probe(torch.ones(2)) * step + listed(torch.ones(2))).sum().backward()
        sums = total(probe.parameters()), [each.grad.tolist() for each in weights]
    return sums


def optimizer_outside_state(rank):
    torch.manual_seed(0)
    probe = nn.Linear(2, 1).eval()
    optimizer = torch.optim.Adam(probe.parameters())
    for step in rank.steps():
        (probe(torch.ones(2)) * step).sum().backward()
        if step % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] *= 2
    return probe.weight.tolist()


@pytest.mark.parametrize("script", [gradients_in_eval_mode, optimizer_outside_state])
def test_a_model_outside_state_keeps_the_gradients_that_the_loop_uses(script):
    assert recovered(script) == script(Rank())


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


def open_npz(folder):
    np.savez(folder / "a.npz", x=np.ones(3))
    file = np.load(folder / "a.npz")
    return lambda: file["x"].sum()


def open_parquet(folder):
    pd.DataFrame({"a": [1, 2]}).to_parquet(folder / "a.parquet")
    file = pyarrow.parquet.ParquetFile(folder / "a.parquet")
    return lambda: file.read_row_group(0).num_rows


def open_tar(folder):
    (folder / "a").write_text("abc")
    with tarfile.open(folder / "a.tar", "w") as archive:
        archive.add(folder / "a", "a")
    archive = tarfile.open(folder / "a.tar")  # noqa: SIM115
    return lambda: len(archive.extractfile("a").read())


def vectorized(_):
    calls = []
    counting = np.frompyfunc(lambda x: calls.append(x) or len(calls), 1, 1)
    doubling = np.vectorize(lambda x: 2 * x, otypes=[float])
    return lambda: counting(np.ones(2)).sum() + doubling(np.ones(2)).sum()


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
    "make",
    [
        open_npz,
        open_parquet,
        open_tar,
        vectorized,
        torchscript,
        transformed_distribution,
        read_only_column,
    ],
)
def test_a_loop_recovers_with_what_scripts_often_hold(make, tmp_path):
    def script(rank):
        use, total = make(tmp_path), 0
        for _ in rank.steps():
            total += use()
        return total

    assert recovered(script) == script(Rank())


def test_a_lazy_layer_outside_state_is_refused_by_name():
    layer = nn.LazyLinear(1)
    with pytest.raises(reknit.UsageError, match="`layer` has lazy layers"):
        for _ in Rank().steps():
            layer(torch.ones(2))
