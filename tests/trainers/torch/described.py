"""Changes one thing in each third step, and holds every boundary against the objects themselves."""

import pickle
from collections import Counter

import reknit.torch
import torch
import torch.distributed as dist
from reknit.torch.backend.context import current_context
from reknit.torch.state import codec
from reknit.torch.state.live.replicas import Replicas
from support.torch_common import report
from torch import Tensor, nn

FIRST_CHANGE = 8


class Extra(nn.Identity):
    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def changes_to(network, optimizer):
    first, norm, last = network
    group, weight = optimizer.param_groups[0], first.weight

    def entry():
        return optimizer.state[weight]

    def put_data(tensor, data):
        tensor.data = data

    def add_key(_, state, prefix, __):
        state[prefix + "added"] = 7

    def override(**options):
        return {**nn.Module.state_dict(network, **options), "overridden": 1}

    wide = torch.zeros(4, 8)
    return {
        "data": lambda: put_data(weight, weight.data.clone()),
        "state's data": lambda: put_data(entry()["exp_avg"], entry()["exp_avg"].clone()),
        "state's tensor": lambda: entry().update(exp_avg=entry()["exp_avg"].clone()),
        "exchanged tensors": lambda: optimizer.state.update(
            {norm.weight: optimizer.state[norm.bias], norm.bias: optimizer.state[norm.weight]}
        ),
        "rate": lambda: group.update(lr=0.5),
        "new group": lambda: optimizer.add_param_group({"params": [*last.parameters()]}),
        "order": lambda: group["params"].reverse(),
        "frozen": lambda: norm.bias.requires_grad_(False),
        "unfrozen": lambda: norm.bias.requires_grad_(True),
        "new key": lambda: entry().update(more=torch.ones(4, 4)),
        "strides": lambda: entry()["more"].t_(),
        "type": lambda: put_data(entry()["more"], entry()["more"].view(torch.int32)),
        "shape": lambda: entry()["more"].unsqueeze_(0),
        "gaps": lambda: put_data(entry()["more"], wide[:, ::2]),
        "no gaps": lambda: put_data(entry()["more"], wide),
        "renamed key": lambda: entry().update(other=entry().pop("more")),
        "list": lambda: entry().update(other=[1]),
        "longer list": lambda: entry()["other"].append(2),
        "deleted key": lambda: entry().pop("other"),
        "cleared state": optimizer.state.clear,
        "loaded state": lambda: optimizer.load_state_dict(optimizer.state_dict()),
        "mode": norm.eval,
        "buffer's contents": lambda: norm.running_mean.add_(1),
        "replaced buffer": lambda: setattr(norm, "running_var", norm.running_var + 1),
        "new buffer": lambda: last.register_buffer("table", torch.ones(2)),
        "buffer's shape": lambda: put_data(last.table, torch.ones(3)),
        "not persistent": lambda: last.register_buffer("table", last.table, persistent=False),
        "new module": lambda: last.add_module("part", nn.Identity()),
        "new parameter": lambda: last.part.register_parameter("own", nn.Parameter(torch.ones(2))),
        "hook": lambda: last.register_state_dict_post_hook(add_key),
        "no hook": last._state_dict_hooks.clear,
        "method": lambda: setattr(network, "state_dict", override),
        "no method": lambda: delattr(network, "state_dict"),
        "class": lambda: vars(last.part).update(extra=1) or setattr(last.part, "__class__", Extra),
        "extra state": lambda: setattr(last.part, "extra", 2),
    }


def plain(value):
    if isinstance(value, Tensor):
        is_parameter = isinstance(value, nn.Parameter)
        form = (value.dtype, value.shape, value.clone().is_contiguous(), value.requires_grad)
        return is_parameter, form, value.tolist()
    if isinstance(value, dict):
        return [(key, plain(each)) for key, each in value.items()]
    return [*map(plain, value)] if isinstance(value, list | tuple) else value


def has_no_gaps(value):
    return isinstance(value, Tensor) and value.clone().stride() == value.stride()


def watch(state, network, optimizer):
    world, counts = current_context().world, Counter()
    boundary = world.boundary

    def count(owner, name, is_counted=lambda *_: True):
        function = getattr(owner, name)

        def counted(*arguments):
            counts[name] += is_counted(*arguments)
            return function(*arguments)

        setattr(owner, name, counted)

    def decoded(encoded):
        """As from an image: the tensors hold what lies in the regions."""
        checkpointer = state._loop._checkpointer
        lent = {name: codec.bytes_of(each) for name, each in checkpointer.live.tensors.items()}
        return checkpointer._codec.decode(encoded, lent)

    def trained():
        parameters = [p for each in optimizer.param_groups for p in each["params"]]
        return [p for p in parameters if p.requires_grad or optimizer.state.get(p)]

    def check_regions():
        lent = state._loop._checkpointer.live.tensors
        regions = {each.name: (each.address, each.size) for each in world._lending.regions}
        assert all(regions[name] == (t.data_ptr(), t.nbytes) for name, t in lent.items())
        values = [each for p in trained() for each in optimizer.state.get(p, {}).values()]
        assert {*map(id, filter(has_no_gaps, values))} == {
            id(each) for name, each in lent.items() if name.startswith("argument 2")
        }
        assert {*map(id, trained())} <= {*map(id, lent.values())}

    def check_boundary(step, shared, local, **options):
        check_regions()
        _, states, _, gradients, *_ = decoded(local[0])
        saved, unlisted, training = states["argument 1"]
        assert plain(saved) == plain(network.state_dict(keep_vars=True))
        assert unlisted.keys() == dict(network.named_buffers()).keys() - saved.keys()
        assert training == {name: each.training for name, each in network.named_modules()}
        assert plain(states["argument 2"]) == plain(optimizer.state_dict())
        assert len(gradients) == len([*network.parameters()])
        report("trainer_boundary", step=step, work=counts.total())
        counts.clear()
        boundary(step, shared, local, **options)

    def check_step():
        check_regions()
        layout, *_ = pickle.loads(state._loop._checkpointer.live._outcomes["argument 2"].get())
        assert plain([*decoded(layout).values()]) == plain([optimizer.state[p] for p in trained()])

    count(codec, "_describe", lambda _, place: isinstance(place, str))
    count(Replicas, "_find_lent")
    count(world._lending, "lend")
    world.boundary = check_boundary
    return check_step


def train():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    model = reknit.torch.DDP(network, broadcast_buffers=False)
    optimizer = torch.optim.AdamW(network[:2].parameters())
    state = reknit.torch.State(network, optimizer)
    check_step = reknit.torch.stateless(watch(state, network, optimizer))
    changes = reknit.torch.stateless([*changes_to(network, optimizer).items()])
    for step in state.steps(FIRST_CHANGE + 3 * len(changes)):
        for parameter in model.parameters():  # as DDP could not follow these changes
            parameter.grad = torch.full_like(parameter, step) if parameter.requires_grad else None
        optimizer.step()
        check_step()
        number, phase = divmod(step - FIRST_CHANGE, 3)
        if number >= 0 and phase == 0:
            report("trainer_changed", step=step, what=changes[number][0])
            changes[number][1]()


reknit.torch.init()
train()
dist.destroy_process_group()
