"""Models and schedules that change in form as they train."""

import functools
from types import MethodType

import pytest
import reknit
import torch
from reknit.torch.state.adapters import adapter_for
from reknit.torch.state.codec import Codec
from support.restarted_loop import Rank, recovered
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune
from torch.optim.lr_scheduler import LambdaLR, StepLR


def restore(fresh, trained):
    codec, adapter = Codec({}, ()), adapter_for(fresh)
    with torch.no_grad():
        adapter.put(fresh, codec.decode(codec.encode(adapter.take(trained), {}), {}))


def test_buffers_come_back_in_their_new_shapes_and_can_still_be_resized():
    fresh, trained = nn.Module(), nn.Module()
    for module, bank, centre in (
        (fresh, torch.ones(0), None),
        (trained, torch.ones(3), torch.ones(2)),
    ):
        module.register_buffer("bank", bank)
        module.register_buffer("centre", centre)
    restore(fresh, trained)
    for module in fresh, trained:
        assert [each.tolist() for each in module.buffers()] == [[1, 1, 1], [1, 1]]
        assert [len(each.resize_(100)) for each in module.buffers()] == [100, 100]


@pytest.mark.parametrize(
    "change", [lambda layer: prune.identity(layer, "weight"), parametrizations.weight_norm]
)
def test_a_model_that_the_loop_has_rebuilt_is_refused_with_the_cure(change):
    with pytest.raises(reknit.UsageError, match=r'that form in set-up.*Missing key.*"weight"'):
        restore(nn.Linear(2, 2), change(nn.Linear(2, 2)))


def test_a_loop_that_prunes_in_its_first_steps_is_refused_unless_set_up_has_that_form():
    def script(model):
        for _ in Rank().steps(model=model):
            prune.l1_unstructured(model, "weight", 1)

    with pytest.raises(reknit.UsageError, match=r"`weight` of State's model.*prune\.identity"):
        script(nn.Linear(4, 4))
    script(prune.identity(nn.Linear(4, 4), "weight"))


def test_a_lazy_layer_and_a_wrapper_that_leaves_the_state_dict_alone_are_not_refused():
    lazy, wrapped = nn.LazyLinear(1), nn.Sequential(nn.Linear(2, 2))
    for step in Rank().steps(lazy=lazy, wrapped=wrapped):
        lazy(torch.ones(2))
        if step == 0:
            wrapped[0] = checkpoint_wrapper(wrapped[0])


@pytest.mark.parametrize("began_with_lambda", [False, True])
def test_a_new_schedule_is_kept_wherever_its_function_was_defined(began_with_lambda):
    def script(rank, is_defined=False):
        def halved(count):
            return 0.5**count

        optimizer, rates = torch.optim.SGD([nn.Parameter(torch.ones(1))], 1.0), []
        schedule = (
            LambdaLR(optimizer, lambda n: 0.9**n) if began_with_lambda else StepLR(optimizer, 1)
        )
        for step in rank.steps():
            if step == 5:
                schedule = LambdaLR(optimizer, halved if is_defined else lambda n: 0.5**n)
            optimizer.step()
            schedule.step()
            rates += schedule.get_last_lr()
        return rates

    assert recovered(script) == script(Rank())
    assert recovered(lambda rank: script(rank, is_defined=True)) == script(Rank())


def forward(layer, inputs):
    return inputs * 3


def scaled(function):
    return functools.wraps(function)(lambda inputs: function(inputs) * 2)


def prepend_hook(layer):
    layer.register_forward_hook(torch.no_grad()(lambda _, __, output: output * 2), prepend=True)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer, "forward", MethodType(forward, layer)),
        lambda layer: setattr(layer, "forward", scaled(layer.forward)),
        lambda layer: setattr(layer, "forward", torch.autocast("cpu")(layer.forward)),
        prepend_hook,
    ],
    ids=["method", "wraps", "autocast", "prepended hook"],
)
def test_a_layer_that_the_loop_has_patched_comes_back_so(change):
    def script(rank):
        torch.manual_seed(0)
        layer, outputs = nn.Sequential(nn.Linear(2, 2)), []
        layer.register_forward_hook(lambda _, __, output: output + 1)
        for step in rank.steps(model=layer):
            if step == 5:
                change(layer)
            outputs.append(layer(torch.ones(2)).tolist())
        return outputs

    assert recovered(script) == (expected := script(Rank())) and expected[4] != expected[5]


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_an_optimizers_groups_are_still_shared_after_a_restore(is_wrapped):
    class Wrapper(torch.optim.Optimizer):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            inner.param_groups = self.param_groups

    inner = torch.optim.SGD([nn.Parameter(torch.ones(1))], 1.0)
    optimizer, held = (
        Wrapper(inner.param_groups, {}) if is_wrapped else inner,
        inner.param_groups[0],
    )
    adapter = adapter_for(optimizer)
    adapter.put(optimizer, adapter.take(optimizer))
    held["lr"] = 0.5
    assert optimizer.param_groups is inner.param_groups and inner.param_groups[0]["lr"] == 0.5


def test_a_schedule_that_is_made_again_keeps_its_own_numbers():
    def decaying(optimizer, factor):
        return LambdaLR(optimizer, lambda n: factor**n)

    def script(rank):
        optimizer, rates = torch.optim.SGD([nn.Parameter(torch.ones(1))], 1.0), []
        schedule = decaying(optimizer, 0.9)
        for step in rank.steps():
            if step == 5:
                schedule = decaying(optimizer, 0.5)
            optimizer.step()
            schedule.step()
            rates += schedule.get_last_lr()
        return rates

    assert recovered(script) == script(Rank())
