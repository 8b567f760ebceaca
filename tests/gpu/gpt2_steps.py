"""Usage: gpt2_steps.py cuda|double DIRECTORY SHRINK views|copies [POINT...]

On two ranks, trains parameters with the shapes of GPT-2 124M's, each side divided by SHRINK, with
DDP and live state. It tells what a healthy step costs, and then rank 1 kills itself at each POINT.
"""

import os
import signal
import sys
from pathlib import Path

import reknit.torch
import torch
import torch.distributed as dist
from reknit.torch.backend.context import current_context
from reknit.torch.state.live.live_state import LiveState
from reknit.torch.state.live.replicas import Replicas
from support.harness import status_of
from support.torch_common import report
from torch import nn
from torch_device import open_device

kind, directory, shrink, gradients, *kills = sys.argv[1:]
SHRINK = int(shrink)
MEASURED = 2  # the first step that is like any other
STEPS = MEASURED + 1 + len(kills)
RATE, CLIP = 2**-4, 0.25

DEVICE = open_device(kind)
if kind == "double":
    from torch_double import tally


def first_weights():
    width = 768 // SHRINK
    layer = [(width,)] * 4  # two norms
    for rows, columns in [(1, 3), (1, 1), (1, 4), (4, 1)]:
        layer += [(rows * width, columns * width), (columns * width,)]
    shapes = [(50257 // SHRINK, width), (1024 // SHRINK, width), *layer * 12]
    generator = torch.Generator().manual_seed(0)
    return [torch.rand(shape, generator=generator) for shape in [*shapes, (width,), (width,)]]


def scale_of(rank, step):
    """Powers of two, with which each operation rounds alike on any device."""
    return 2.0 ** -((rank + step) % 3 + rank)


class Loss(torch.autograd.Function):
    """Each parameter's gradient is the parameter, scaled. The stand-in takes long for more."""

    @staticmethod
    def forward(context, scale, *weights):
        context.scale, context.weights = scale, weights
        return torch.zeros(()).to(DEVICE)

    @staticmethod
    def backward(context, _):
        return None, *(each.detach() * context.scale for each in context.weights)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(each.to(DEVICE) for each in first_weights())

    def forward(self, scale):
        return Loss.apply(scale, *self.weights)


def on_the_cpu(weights):
    for step in range(STEPS):
        average = weights * scale_of(0, step) / 2 + weights * scale_of(1, step) / 2
        weights = weights - RATE * (average.clamp(max=CLIP) if step > MEASURED else average)
    return weights


def come_to(point, step):
    died = Path(directory, f"died-{point}")
    due = point in kills and step == MEASURED + 1 + kills.index(point)
    if due and dist.get_rank() == 1 and not died.exists():
        died.touch()
        os.kill(os.getpid(), signal.SIGKILL)


class Meter:
    """It counts apart the waits of a comparison of the replicas, which is made by the clock."""

    def __init__(self, session):
        self._buckets = self._waits = self._waited_for = 0
        start, wait = session.start, session.wait

        def counted_start(*arguments, **options):
            self._buckets += options.get("stream") is not None
            return start(*arguments, **options)

        def counted_wait(ticket):
            self._waits += self._buckets > self._waited_for
            self._waited_for = self._buckets
            wait(ticket)

        session.start, session.wait = counted_start, counted_wait
        Replicas.compare = self._apart(Replicas.compare)
        LiveState.look_for_changes_by_hand = self._apart(LiveState.look_for_changes_by_hand)

    def _apart(self, method):
        def counted(*arguments, **options):
            before = tally()["waits"]
            result = method(*arguments, **options)
            waits = tally()["waits"] - before
            self._waits -= waits
            report("trainer_waited", within=method.__name__, waits=waits)
            return result

        return counted

    def tell(self, point, **fields):
        status, counts = status_of(os.environ["REKNIT_DIR"]), tally()
        counts["waits"] += self._waits
        fields |= {"votes": status["nccl_votes"], "journal": status["journal_bytes"]}
        report("trainer_counted", point=point, buckets=self._buckets, **counts, **fields)


def train():
    network = Network()
    model = reknit.torch.DDP(
        network,
        bucket_cap_mb=25 / SHRINK**2,
        gradient_as_bucket_view=gradients == "views",
        init_sync=SHRINK > 1,  # at full size the stand-in takes minutes for it
    )
    optimizer = torch.optim.SGD(model.parameters(), RATE, foreach=False)
    meter = Meter(current_context().session) if kind == "double" else None
    state = reknit.torch.State(model, optimizer)
    network.weights[0].register_hook(lambda _: come_to("backward", state.step))
    for step in state.steps(STEPS):
        if meter and step == MEASURED:
            meter.tell("after the boundary", own_state=state._loop._checkpointer.own_bytes)
        optimizer.zero_grad()
        come_to("forward", step)
        model(scale_of(dist.get_rank(), step)).backward()
        come_to("reduced", step)
        for each in network.weights if step > MEASURED else ():
            each.grad.clamp_(max=CLIP)  # as views, this overwrites the buckets
        optimizer.step()
        come_to("stepped", step)
        if meter and step in (MEASURED - 1, MEASURED):
            meter.tell("after" if step == MEASURED else "before")
    for got, first in zip(network.weights, first_weights(), strict=True):
        assert torch.equal(got.detach().cpu(), on_the_cpu(first))
    weights = sum(each.nbytes for each in network.weights)
    report("trainer_result", weights=weights, resident=len(current_context().resident_results))


reknit.torch.init()
report("trainer_started")
train()
dist.destroy_process_group()
