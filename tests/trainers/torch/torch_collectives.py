"""Makes every call of torch.distributed on three ranks, and checks the results.

Rank 1 kills itself once, at the end, and so repeats them all from the journal.
"""

import os
import signal
import socket
import sys
import time
from pathlib import Path

import reknit
import torch
import torch.distributed as dist
from support.torch_common import refused, report
from torch.distributed import ReduceOp

world = reknit.torch.init()
rank, size = dist.get_rank(), dist.get_world_size()
RANKS = range(size)


def of(owner, dtype=torch.float32, rows=6):
    return (torch.arange(rows * 2).view(rows, 2) + 10 * owner + 1).to(dtype)


def strided(tensor):
    """The same values, with gaps between them and in another order."""
    room = torch.zeros(*tensor.shape[::-1], 2, dtype=tensor.dtype)[..., 0].t()
    return room.copy_(tensor)


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def check_reductions(form):
    for dtype in (torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.uint8):
        everyone = torch.stack([of(r, dtype) for r in RANKS])
        for op, expected in {
            ReduceOp.SUM: everyone.sum(0).to(dtype),
            ReduceOp.AVG: everyone[1],
            ReduceOp.MIN: everyone[0],
            ReduceOp.MAX: everyone[2],
        }.items():
            dist.all_reduce(tensor := form(of(rank, dtype)), op)
            same(tensor, expected)
    a, b, c = (of(r, torch.int32) for r in RANKS)
    bitwise = {ReduceOp.BAND: a & b & c, ReduceOp.BOR: a | b | c, ReduceOp.BXOR: a ^ b ^ c}
    for op, expected in {ReduceOp.PRODUCT: a * b * c, **bitwise}.items():
        dist.all_reduce(tensor := form(of(rank, torch.int32)), op)
        same(tensor, expected)
    total = sum(map(of, RANKS))
    dist.reduce(tensor := form(of(rank)), 2)
    same(tensor, total if rank == 2 else of(rank))
    dist.reduce_scatter_single(block := form(torch.empty(2, 2)), form(of(rank)), ReduceOp.AVG)
    same(block, of(1).chunk(3)[rank])
    block = form(torch.empty(rank + 1, 2))
    dist.reduce_scatter(block, [form(part) for part in of(rank).split([1, 2, 3])])
    same(block, total.split([1, 2, 3])[rank])


def check_movement(form, dtype):
    def blank(rows=6):
        return form(torch.zeros(rows, 2, dtype=dtype))

    own, everyone = form(of(rank, dtype)), [of(r, dtype) for r in RANKS]
    dist.broadcast(tensor := form(of(rank, dtype)), 1)
    same(tensor, everyone[1])
    dist.all_gather(tensors := [blank() for _ in RANKS], own)
    same(tensors, everyone)
    dist.all_gather_single(tensor := blank(18), own)
    same(tensor, torch.cat(everyone))
    dist.gather(own, tensors := [blank() for _ in RANKS] if rank == 1 else None, 1)
    same(tensors, everyone if rank == 1 else None)
    dist.scatter(tensor := blank(), list(map(form, everyone)) if rank == 2 else None, 2)
    same(tensor, everyone[rank])
    dist.all_to_all_single(tensor := blank(), own)
    same(tensor, torch.cat([whole.chunk(3)[rank] for whole in everyone]))
    rows = [0, 2, 4]
    expected = [whole.split(rows)[rank] for whole in everyone]
    dist.all_to_all_single(tensor := blank(3 * rows[rank]), own, [rows[rank]] * 3, rows)
    same(tensor, torch.cat(expected))
    dist.all_to_all(tensors := [blank(rows[rank]) for _ in RANKS], list(own.split(rows)))
    same(tensors, expected)
    before, after = (rank - 1) % size, (rank + 1) % size
    ring = [dist.P2POp(dist.irecv, tensor := blank(), before), dist.P2POp(dist.isend, own, after)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    same(tensor, everyone[before])


def check_tags_and_objects():
    if rank == 0:
        dist.send(of(5), 1, tag=5)
        dist.send(of(0), 1)
        dist.send_object_list(["a", {"b": 2}], 2)
    elif rank == 1:
        for tag in (0, 5):
            dist.recv(tensor := torch.empty(6, 2), 0, tag=tag)
            same(tensor, of(tag))
    else:
        dist.recv_object_list(objects := [None, None], 0)
        assert objects == ["a", {"b": 2}]
    everyone = ["x" * r for r in RANKS]
    dist.all_gather_object(objects := [None] * size, everyone[rank])
    assert objects == everyone
    dist.gather_object(everyone[rank], objects := [None] * size if rank == 2 else None, 2)
    assert objects == (everyone if rank == 2 else None)
    dist.broadcast_object_list(objects := [everyone[rank]], 2)
    assert objects == ["xx"]
    dist.scatter_object_list(objects := [None], everyone if rank == 0 else None, 0)
    assert objects == [everyone[rank]]


def check_odd_tensors():
    dist.all_reduce(tensor := torch.empty(0))
    dist.all_reduce(tensor := torch.tensor(rank == 1), ReduceOp.MAX)
    assert tensor.item() is True
    dist.all_reduce(tensor := torch.tensor([1 + 2j]))
    assert tensor.item() == 3 + 6j
    dist.broadcast(tensor := strided(of(rank)).requires_grad_(), 0)
    same(tensor.detach(), of(0))
    dist.all_reduce(tensor := torch.eye(3)[[rank, 0]].to_sparse())
    same(tensor.to_dense(), torch.tensor([[1.0, 1, 1], [3, 0, 0]]))
    with dist._coalescing_manager(device=torch.device("cpu")):
        for tensor in (tensors := [of(rank), of(rank, torch.int32), of(rank, rows=1)]):
            dist.all_reduce(tensor, ReduceOp.MAX)
    same(tensors, [of(2), of(2, torch.int32), of(2, rows=1)])


def check_asynchrony():
    """Rank 0 starts its allreduce only when told that the others have returned from theirs."""
    started = [Path(sys.argv[1], f"started-{r}") for r in RANKS]
    if rank == 0:
        while not (started[1].exists() and started[2].exists()):
            time.sleep(0.02)
    work = dist.all_reduce(tensor := strided(of(rank)), async_op=True)
    future = work.get_future().then(lambda done: done.value()[0] * 2)
    if rank and not started[rank].exists():
        assert not work.is_completed() and not future.done()
        started[rank].touch()
    same(future.wait(), 2 * sum(map(of, RANKS)))
    assert work.wait() and work.is_completed()
    same(tensor, sum(map(of, RANKS)))


def check_groups():
    pair, alone = dist.new_group([0, 2]), dist.new_group([1])
    side = dist.new_group(backend="gloo")
    group, ranks = (alone, [1]) if rank == 1 else (pair, [0, 2])
    assert dist.get_process_group_ranks(group) == ranks
    dist.all_reduce(tensor := of(rank), group=group)
    same(tensor, sum(map(of, ranks)))
    dist.broadcast(tensor := of(rank), ranks[-1], group=group)
    same(tensor, of(ranks[-1]))
    dist.all_gather_object(objects := [None] * len(ranks), rank, group=group)
    assert objects == ranks
    dist.barrier(group)
    dist.barrier(side)
    dist.destroy_process_group(side)


def check_device_mesh():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Shard

    mesh = init_device_mesh("cpu", (1, 3), mesh_dim_names=("one", "all"))["all"]
    partial = DTensor.from_local(of(rank), mesh, [Partial()])
    total = sum(map(of, RANKS))
    same(partial.full_tensor(), total)
    same(partial.redistribute(mesh, [Shard(0)]).full_tensor(), total)


def check_refusals():
    with refused("only CPU and CUDA tensors"):
        world_group = dist.group.WORLD
        world_group.allreduce([torch.empty(1, device="meta")])
    with refused("give it `src`"):
        dist.recv(of(0))
    with refused("must have 3 x 12 elements"):
        dist.all_gather_single(torch.empty(35), of(0))
    with refused("must have 3 tensors"):
        dist.all_gather([of(0)], of(0))
    with refused("cannot split 4 rows"):
        dist.all_to_all_single(of(0, rows=4), of(0, rows=4))
    with refused(r"expected \[2, 2, 2\] elements from the ranks, not \[4, 4, 4\]"):
        dist.all_to_all_single(of(0, rows=3), of(0))
    with refused("initialized already"):
        reknit.torch.init()


report("trainer_started")
check_asynchrony()
world.load_checkpoint()
for form in (torch.clone, strided):
    check_reductions(form)
    for dtype in (torch.float32, torch.bfloat16, torch.float8_e4m3fn):
        check_movement(form, dtype)
check_tags_and_objects()
check_odd_tensors()
check_groups()
check_device_mesh()
check_refusals()
sockets = [int(link.name) for link in Path("/proc/self/fd").iterdir() if link.is_socket()]
families = {socket.socket(fileno=os.dup(fd)).family for fd in sockets}
assert families == {socket.AF_UNIX}, "torch has opened a network socket"
if rank == 1 and not (mark := Path(sys.argv[1], "killed")).exists():
    mark.touch()
    os.kill(os.getpid(), signal.SIGKILL)
report("trainer_result")
dist.destroy_process_group()
