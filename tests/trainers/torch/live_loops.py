"""Usage: live_loops.py LOOP STEPS

Trains a small model with DDP, in one of the ways in which people write a loop. support.faults
strikes at each of POINTS.
"""

import contextlib
import copy
import itertools
import os
import sys
import time

import reknit
import torch
import torch.distributed as dist
from support.faults import strike
from support.torch_common import digest, report
from torch import nn
from torch.utils.data import DataLoader

WIDTH = int(os.environ.get("WIDTH", 32))
DEVICE = os.environ.get("DEVICE", "cpu")


class Loop:
    """BatchNorm, dropout and a scheduler. The others change one thing each."""

    ddp_options = ()
    width = WIDTH

    def __init__(self):
        torch.manual_seed(dist.get_rank())
        self.network = self.make_network().to(DEVICE)
        self.model = reknit.torch.DDP(self.network, bucket_cap_mb=0.001, **dict(self.ddp_options))
        self.optimizer = self.make_optimizer()
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.97)
        self.state = reknit.torch.State(
            self.model, self.optimizer, self.scheduler, *self.more_state(), history=[]
        )
        self.network[0].register_full_backward_pre_hook(lambda *_: self.at("backward"))
        self.optimizer.register_step_pre_hook(lambda *_: self.at("step"))

    def make_network(self):
        width = self.width
        hidden = nn.Linear(width, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.2)
        return nn.Sequential(nn.Linear(8, width), *hidden, nn.Linear(width, 1))

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), lr=0.01)

    def more_state(self):
        return []

    def at(self, point):
        strike(self.state.step, point)

    def loss(self):
        inputs = torch.randn(16, 8, requires_grad=True, device=DEVICE)
        loss = (self.model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        self.at("forward")
        return loss

    def update(self):
        self.optimizer.zero_grad()
        loss = self.loss()
        loss.backward()
        self.optimizer.step()
        return loss

    def after_logging(self, loss):
        self.scheduler.step()

    def run(self, steps):
        for step in self.state.steps(steps):
            report("trainer_step", step=step)
            time.sleep(float(os.environ.get("STEP_DELAY", 0)))
            self.at("start")
            loss = self.update().detach()
            self.at("stepped")
            dist.all_reduce(loss)
            self.at("logged")
            report("trainer_loss", step=step, loss=loss.item())
            self.state.history.append(loss.item())
            self.after_logging(loss)
        self.at("finished")
        others = [each for each in self.more_state() if isinstance(each, nn.Module)]
        tensors = [t for model in (self.network, *others) for t in model.state_dict().values()]
        tensors += [torch.tensor(self.state.history)]
        report("trainer_result", model=digest(tensors), weights=digest(self.network.parameters()))


class Accumulate(Loop):
    """Three batches to a step. DDP reduces the second and the third."""

    def update(self):
        phase = self.state.step % 3
        with self.model.no_sync() if phase == 0 else contextlib.nullcontext():
            loss = self.loss()
            loss.backward()
        if phase == 2:
            self.optimizer.step()
            self.optimizer.zero_grad()
        else:
            self.at("step")
        return loss

    def after_logging(self, loss):
        if self.state.step % 3 == 2:
            self.scheduler.step()


class Clip(Loop):
    """Clipping overwrites the buckets, as the gradients are views of them."""

    ddp_options = (("gradient_as_bucket_view", True),)

    def update(self):
        self.optimizer.zero_grad(set_to_none=False)
        loss = self.loss()
        loss.backward()
        self.state.history.append(nn.utils.clip_grad_norm_(self.model.parameters(), 0.5).item())
        self.optimizer.step()
        return loss


class Scaler(Loop):
    """Every third step overflows, and is skipped."""

    scaler = torch.amp.GradScaler(DEVICE, growth_interval=2)

    def more_state(self):
        return [self.scaler]

    def update(self):
        self.optimizer.zero_grad()
        loss = self.loss()
        self.scaler.scale(loss * (1e38 if self.state.step % 3 == 2 else 1)).backward()
        self.at("step")
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.state.history.append(self.scaler.get_scale())
        return loss


class Average(Loop):
    """A weight average that is large enough to be lent, and that the loss reads."""

    width = 600
    average = None

    def more_state(self):
        self.average = self.average or copy.deepcopy(self.network).requires_grad_(False).eval()
        return [self.average]

    def loss(self):
        return super().loss() * (1 + self.average(torch.ones(1, 8, device=DEVICE)).square().sum())

    def update(self):
        loss = super().update()
        for mean, now in zip(self.average.parameters(), self.network.parameters(), strict=True):
            mean.data.lerp_(now.data, 0.1)
        return loss


class TwoOptimizers(Loop):
    """The second forward pass reads what the first optimizer has changed."""

    def make_optimizer(self):
        self.second = torch.optim.SGD(self.network[-1].parameters(), lr=0.01, momentum=0.9)
        return torch.optim.Adam(self.network[:-1].parameters(), lr=0.01)

    def more_state(self):
        return [self.second]

    def update(self):
        first = super().update()
        self.second.zero_grad()
        second = self.loss()
        second.backward()
        self.at("second")
        self.second.step()
        return first + second


class ByHand(Loop):
    """Weights change before the forward pass and after the step, with no trace in `_version`."""

    def update(self):
        self.network[0].weight.data.add_(0.01)
        loss = super().update()
        self.network[-1].weight.data.mul_(0.99)
        return loss


class Clamped(Loop):
    """It reads a weight before and after it clamps it, which a second clamp would not repeat."""

    def update(self):
        loss = super().update()
        weight = self.network[1].weight.data
        self.state.history.append(weight.abs().sum().item())
        weight.clamp_(-0.1, 0.1).mul_(1.01)
        return loss + weight.sum()


class ClampedOnce(Clamped):
    """Only in step 5, so no rank has a copy of that weight."""

    def update(self):
        return (Clamped if self.state.step == 5 else Loop).update(self)


class Momentum(Loop):
    """It halves one element of the optimizer's momentum before each forward pass."""

    def damp(self, averages):
        averages[-1][0] *= 0.5

    def update(self):
        if averages := [each["exp_avg"] for each in self.optimizer.state.values()]:
            self.damp(averages)
        return super().update()


class MomentumByData(Momentum):
    def damp(self, averages):
        for each in averages:
            each.data.mul_(0.5)


class Exchange(Average):
    """It evaluates the average in place of the weights, and stays in training mode."""

    def exchange(self):
        for mean, now in zip(self.average.parameters(), self.network.parameters(), strict=True):
            held = now.data.clone()
            now.data.copy_(mean.data)
            mean.data.copy_(held)

    def after_logging(self, loss):
        self.exchange()
        score = self.network[0].weight.data.sum()
        self.at("evaluated")
        dist.all_reduce(score)
        self.state.history.append(score.item())
        self.exchange()


class StillAverage(Loop):
    """It evaluates an average that has not moved in this step, and then puts the weights back."""

    def more_state(self):
        self.average = [torch.full_like(each, 0.25) for each in self.network.parameters()]
        return []

    def load(self, weights):
        for parameter, each in zip(self.network.parameters(), weights, strict=True):
            parameter.data.copy_(each)

    def evaluate(self):
        held = [each.detach().clone() for each in self.network.parameters()]
        self.load(self.average)
        self.at("evaluated")
        dist.all_reduce(self.network[0].weight.data.sum())
        self.load(held)

    def after_logging(self, loss):
        self.evaluate()


class StillAverageByDict(StillAverage):
    def load(self, weights):
        names = dict(self.network.named_parameters())
        self.network.load_state_dict(dict(zip(names, weights, strict=True)), strict=False)


class StillAverageByData(StillAverage):
    """The weights' own memory is never written."""

    def evaluate(self):
        parameters = [*self.network.parameters()]
        held = [each.data for each in parameters]
        for weights in (self.average, held):
            for parameter, each in zip(parameters, weights, strict=True):
                parameter.data = each
            if weights is self.average:
                self.at("evaluated")
                dist.all_reduce(self.network[0].weight.data.sum())


class StillAverageFirst(StillAverage):
    """The evaluation comes before the forward pass, and only in one step."""

    def update(self):
        if self.state.step == 5:
            self.evaluate()
        return super().update()

    def after_logging(self, loss):
        pass


class StillElement(StillAverage):
    """The average differs from the weights in one element of many."""

    width = max(WIDTH, 600)

    def load(self, weights):
        self.network[1].weight.data[0, 1] = weights[2][0, 1]


class StillElementFirst(StillElement, StillAverageFirst):
    pass


class OneRanksElement(StillElementFirst):
    """Only rank 0 evaluates it, and each of a worker's processes keeps half the weights."""

    def load(self, weights):
        if dist.get_rank() == 0:
            super().load(weights)


class StillAverageToReturn(StillAverage):
    """No comparison of the ranks follows its last step."""

    def train(self, steps):
        for step in self.state.steps(100):
            self.update()
            self.evaluate()
            if step == steps - 1:
                return

    def run(self, steps):
        self.train(steps)
        dist.barrier()
        report("trainer_result", model=digest(self.network.parameters()))


class StillElementToReturn(StillElement, StillAverageToReturn):
    pass


class Plateau(Loop):
    """The loss steers the rate."""

    def after_logging(self, loss):
        self.optimizer.param_groups[0]["lr"] = 0.02 / (1 + loss.item())


class Replaced(Loop):
    """After some steps, a weight, its optimizer's average and a buffer move to new memory."""

    def after_logging(self, loss):
        if self.state.step % 3 == 2:
            weight, norm = self.network[0].weight, self.network[2]
            weight.data = weight.data / 2
            self.optimizer.state[weight]["exp_avg"] = self.optimizer.state[weight]["exp_avg"] / 2
            norm.running_mean = norm.running_mean / 2


class Frozen(Loop):
    """Only the last layer trains, and the ranks begin with equal weights."""

    width = int(os.environ.get("WIDTH", 600))

    def make_network(self):
        torch.manual_seed(0)
        network = super().make_network()
        network[:-1].requires_grad_(False)
        torch.manual_seed(1 + dist.get_rank())
        return network


class FrozenElementFirst(StillElementFirst, Frozen):
    """As when an adapter is merged into frozen weights for an evaluation."""


class Twice(Loop):
    def update(self):
        super().update()
        return super().update()


class Closure(Loop):
    def update(self):
        def closure():
            self.optimizer.zero_grad()
            loss = self.loss()
            loss.backward()
            return loss

        return self.optimizer.step(closure)


class TwiceLater(Loop):
    """Live state serves it until step 5."""

    def update(self):
        if self.state.step == 5:
            self.optimizer.step()
        return super().update()


class ClosureLater(Closure):
    def update(self):
        return (Closure if self.state.step == 5 else Loop).update(self)


class Reduce(Loop):
    """An addressed call, which a rank cannot lend from."""

    def update(self):
        loss = super().update()
        dist.reduce(loss.detach().clone(), 0)
        return loss


class Message(Loop):
    """In step 5 alone, each rank waits for another's loss after its update, and scales a weight."""

    def update(self):
        loss = self.pass_on(super().update().detach())
        self.network[1].weight.data.mul_(0.99 if self.state.step == 5 else 1)
        return loss

    def pass_on(self, value):
        if self.state.step == 5:
            self.at("message")
            rank, size, other = dist.get_rank(), dist.get_world_size(), torch.empty_like(value)
            sent = dist.isend(value, (rank + 1) % size)
            dist.recv(other, (rank - 1) % size)
            sent.wait()
            return value + other
        return value


class MessageFirst(Message):
    def update(self):
        drawn = self.pass_on(torch.rand((), device=DEVICE))
        return Loop.update(self) + drawn


class InGroup(Message):
    def more_state(self):
        self.group = getattr(self, "group", None) or dist.new_group([0, dist.get_world_size() - 1])
        return []

    def pass_on(self, value):
        if self.state.step == 5:
            self.at("message")
            if dist.get_rank() in (0, dist.get_world_size() - 1):
                dist.all_reduce(value, group=self.group)
        return value


class Overlap(Average):
    """The average changes while a call is in flight, so a borrower changes it twice."""

    def update(self):
        loss = Loop.update(self)
        self.at("stepped")
        work = dist.all_reduce(loss.detach().clone(), async_op=True)
        for mean, now in zip(self.average.parameters(), self.network.parameters(), strict=True):
            mean.data.lerp_(now.data, 0.1)
        time.sleep(0.05)
        work.wait()
        return loss


class Best(Loop):
    """It stops early, and loads other weights for a last evaluation."""

    def train(self, steps):
        for step in self.state.steps(100):
            self.update()
            if step == steps:
                break

    def run(self, steps):
        self.train(steps)
        self.at("finished")
        last = digest(self.network.parameters())
        self.network[0].weight.data.zero_()
        dist.barrier()
        report("trainer_result", model=last, weights=last)


class BestAtEnd(Best):
    def train(self, steps):
        for _ in self.state.steps(steps):
            self.update()


class BestOrElse(Best):
    """A rank that found the loop ended would take the wrong way out."""

    def train(self, steps):
        for step in self.state.steps(100):
            self.update()
            if step == steps:
                break
        else:
            raise AssertionError("it never stopped")


class OrElse(BestOrElse):
    """So it makes no final checkpoint."""

    def run(self, steps):
        self.train(steps)
        self.at("finished")
        dist.barrier()
        report("trainer_result", model=digest(self.network.state_dict().values()))


class BestEpoch(Best):
    def train(self, steps):
        loader = DataLoader(range(2))
        for epoch in self.state.epochs(100):
            for _ in self.state.batches(loader):
                self.update()
            if 2 * (epoch + 1) == steps:
                break


class BestInBar(Best):
    """One rank has a progress bar, which keeps the loop open."""

    def train(self, steps):
        from tqdm import tqdm

        self.loop = enumerate(self.state.steps(100))
        if dist.get_rank() == 0:
            self.loop = tqdm(self.loop, disable=True)
        for number, _ in self.loop:
            self.update()
            if number == steps:
                break


class BestBatch(Best):
    def train(self, steps):
        from tqdm import tqdm

        loader, done, made = DataLoader(range(3)), False, 0
        for _ in tqdm(self.state.epochs(100), disable=True):
            for _ in self.state.batches(loader):
                self.update()
                made += 1
                if made > steps:
                    done = True
                    break
            if done:
                break


class BestShortEpoch(Best):
    """It leaves each pass at the same batch."""

    def train(self, steps):
        for epoch in self.state.epochs(100):
            for number in self.state.batches(DataLoader(range(9))):
                if number == 2:
                    break
                self.update()
            if 2 * (epoch + 1) == steps:
                break


class Returns(Loop):
    """Its loop makes no checkpoint after the last step. With $FULL it has no live state."""

    def update(self):
        loss = super().update()
        if "FULL" in os.environ:
            self.optimizer.step()
        return loss

    def train(self, steps):
        for _ in self.state.epochs(100):
            for _ in self.state.batches(DataLoader(range(3))):
                self.update()
                if self.state.step + 1 >= steps:
                    return self.state.step
        return None

    def result(self):
        report("trainer_result", model=digest(self.network.state_dict().values()))

    def run(self, steps):
        self.train(steps)
        self.result()


class Breaks(Returns):
    """A `return` that goes on as the loop's end does is a `break`."""

    def train(self, steps):
        for _ in self.state.epochs(100):
            for _ in self.state.batches(DataLoader(range(3))):
                self.update()
                if self.state.step + 1 >= steps:
                    return


class Converts(Returns):
    """One rank gives its model another form after the loop."""

    def result(self):
        if dist.get_rank() == 0:
            self.network.double()
        super().result()


class Sliced(Returns):
    def train(self, steps):
        for _ in itertools.islice(self.state.steps(100), steps):
            self.update()


class Exits(Returns):
    def train(self, steps):
        for step in self.state.steps(100):
            if step == steps:
                self.result()
                sys.exit(0)
            self.update()
            if step == 1 and dist.get_rank() == 1 and not os.path.exists(os.environ["CRASHED"]):
                os.mkdir(os.environ["CRASHED"])
                sys.exit(3)


class LostAtEnd(Returns):
    """A rank is lost after the final checkpoint, and before finalize."""

    def run(self, steps):
        super().run(steps)
        world = self.state._loop._context.world
        commit = world._commit
        world._commit = lambda *arguments: (commit(*arguments), strike(0, "saved"))


class Epochs(Loop):
    """An epoch's first lines read the weights, and change them."""

    def run(self, steps):
        loader = DataLoader(range(steps // 2))
        for epoch in self.state.epochs(2):
            report("trainer_epoch", epoch=epoch, weights=digest(self.network.parameters()))
            self.network[0].weight.data.mul_(0.5)
            for _ in self.state.batches(loader):
                report(
                    "trainer_step", step=self.state.step, weights=digest(self.network.parameters())
                )
                self.update()
                self.at("stepped")
        report("trainer_result", model=digest(self.network.state_dict().values()))


class Voted(Loop):
    """It is lost between the ranks' vote for a boundary, or their comparison, and the boundary."""

    def run(self, steps):
        world = self.state._loop._context.world
        boundary = world.boundary

        def strike_first(*arguments, **options):
            self.at("voted")
            boundary(*arguments, **options)

        world.boundary = strike_first
        super().run(steps)


class Anchor(Loop):
    """It keeps a copy of the model that State does not know of."""

    def more_state(self):
        self.anchor = copy.deepcopy(self.network)
        return []


class Drift(Loop):
    """One rank has a rate of its own."""

    def after_logging(self, loss):
        if self.state.step == 3 and dist.get_rank() == 1:
            self.optimizer.param_groups[0]["lr"] /= 2


if __name__ == "__main__":
    os.environ["NCCL_HOSTID"] = str(os.getpid())  # or NCCL would refuse two ranks on one card
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    reknit.torch.init()
    report("trainer_started")
    strike(0, "set_up")
    loop = globals()[sys.argv[1]]()
    report("trainer_set_up")
    loop.run(int(sys.argv[2]))
    dist.destroy_process_group()
