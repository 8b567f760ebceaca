"""Usage: array_libraries.py torch|cupy

On two ranks with a real GPU, passes that library's arrays to calls on a stream that runs late.
"""

import os
import sys

import reknit

CYCLES = 400_000_000  # a fifth of a second

os.environ["NCCL_HOSTID"] = str(os.getpid())  # or NCCL would refuse two ranks on one card


def with_torch():
    import reknit.torch
    import torch
    import torch.distributed as dist
    from support.torch_common import refused

    world = reknit.torch.init()
    dist.all_reduce(tensor := torch.zeros(1000, device="cuda"))
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):  # the first loads kernels, which waits for the GPU
            torch.cuda._sleep(CYCLES)
            assert world.allreduce(tensor.fill_(1 + world.rank)).eq(3).all()
            tensor.zero_().sum().item()

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tensor += 1
        with refused("captured into a CUDA graph"):
            dist.all_reduce(tensor)
    graph.replay()
    dist.all_reduce(tensor)
    assert tensor.eq(2).all()
    dist.destroy_process_group()


def with_cupy():
    import cupy

    source = (
        'extern "C" __global__ void spin(long long n) { for (n += clock64(); clock64() < n;); }'
    )
    spin = cupy.RawKernel(source, "spin")
    with reknit.init() as world, cupy.cuda.Stream(non_blocking=True) as stream:
        array, both = cupy.zeros(1000, "float32"), cupy.zeros((2, 1000), "float32")
        for _ in range(2):
            spin((1,), (1,), (cupy.int64(CYCLES),))
            array.fill(1 + world.rank)
            assert (world.allreduce(array) == 3).all()
        assert (world.on_stream(stream).allgather(array, both) == 3).all()


{"torch": with_torch, "cupy": with_cupy}[sys.argv[1]]()
