"""Times one rank's DDP step with GPT-2 124M's shapes, through Reknit and with stock PyTorch.

One rank, as ranks that share a card take turns on it, which is all that their times would show.
NCCL's part is then a copy, and what remains is Reknit's own cost. Other flags go to `reknit run`.
With --device=double it only rehearses: Reknit runs on the stand-in, and stock PyTorch on the CPU.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from libraries import ON_DOUBLES
from results import record
from support.harness import EventLog, Job

SHAPES = {  # layers, width, heads, vocabulary, batch, tokens
    "cuda": (12, 768, 12, 50304, 16, 1024),
    "double": (1, 32, 2, 50304, 1, 4),
}
WARM_UP = {"cuda": 10, "double": 2}
TARGET = 1.01


def make_network(layers, width, heads, vocabulary, tokens):
    from torch import nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places = nn.Embedding(vocabulary, width), nn.Embedding(tokens, width)
            self.blocks = nn.ModuleList(
                nn.TransformerEncoderLayer(
                    width, heads, 4 * width, 0, "gelu", batch_first=True, norm_first=True
                )
                for _ in range(layers)
            )
            self.norm = nn.LayerNorm(width)
            self.mask = nn.Transformer.generate_square_subsequent_mask(tokens)

        def forward(self, text):
            hidden = self.words(text) + self.places.weight
            for block in self.blocks:
                hidden = block(hidden, self.mask, is_causal=True)
            return nn.functional.linear(self.norm(hidden), self.words.weight)

    return Network()


def train(backend, kind, steps):
    import reknit.torch
    import torch
    import torch.distributed as dist
    from reknit.torch.backend.context import current_context
    from support.torch_common import report
    from torch_device import open_device

    device = torch.device("cpu") if backend == "gloo" else open_device(kind)
    if backend == "reknit":
        reknit.torch.init()
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    *shape, vocabulary, batch, tokens = SHAPES[kind]
    network = make_network(*shape, vocabulary, tokens).to(device)
    network.mask = network.mask.to(device)
    text = torch.randint(vocabulary, (batch, tokens)).to(device)
    wrapper = reknit.torch.DDP if backend == "reknit" else torch.nn.parallel.DistributedDataParallel
    model = wrapper(network)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    warm_up = WARM_UP[kind]
    steps += warm_up
    loop = (
        reknit.torch.State(model, optimizer).steps(steps) if backend == "reknit" else range(steps)
    )
    ends = []
    for _ in loop:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=kind == "cuda"):
            loss = torch.nn.functional.cross_entropy(model(text).flatten(0, 1), text.flatten())
        loss.backward()
        optimizer.step()
        loss.item()
        ends.append(time.perf_counter())
    times = [end - start for start, end in zip(ends[warm_up - 1 :], ends[warm_up:], strict=False)]
    assert backend != "reknit" or current_context().resident_results, "results went to the host"
    report("trainer_result", median=statistics.median(times), mean=statistics.mean(times))
    dist.destroy_process_group()


def result_of(event_log):
    with contextlib.closing(event_log):
        event_log.wait_for_silence()
    if not event_log.events("trainer_result") or event_log.events("trainer_lost"):
        sys.exit(event_log.output)
    return event_log.events("trainer_result")[0]


def compare(device, steps, flags):
    command = [sys.executable, __file__, f"--device={device}", f"--steps={steps}", "--backend"]
    stock = EventLog()
    stock.spawn([*command, "nccl" if device == "cuda" else "gloo"], {"RANK": "0"})
    theirs = result_of(stock)
    flags = dict(flag.removeprefix("--").split("=", 1) for flag in flags)
    if device == "double":  # one rank has live state only if full checkpoints do not fit
        flags = {"env": ON_DOUBLES, "memory": "64Mi", **flags}
    with tempfile.TemporaryDirectory() as directory:
        job = Job(Path(directory, "run"), 1, [*command, "reknit"], **flags)
        ours = result_of(job)
    lines = [job.events("state_kept")[-1]["message"]]
    lines += [
        f"The {measure} of {steps} steps: {ours[measure] * 1000:.1f} ms with Reknit, "
        f"{theirs[measure] * 1000:.1f} ms with stock PyTorch, "
        f"a ratio of {ours[measure] / theirs[measure]:.3f}"
        for measure in ("median", "mean")
    ]
    is_missed = device == "cuda" and ours["median"] > TARGET * theirs["median"]
    lines += [f"The median misses the target of {TARGET}."] if is_missed else []
    lines += ["That was a rehearsal, whose times mean nothing."] if device == "double" else []
    print(*lines, sep="\n")
    if "REKNIT_TEST_LOGS" in os.environ:
        record(lines)
    sys.exit(is_missed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SHAPES, default="cuda")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--backend", help=argparse.SUPPRESS)
    options, rest = parser.parse_known_args()
    if options.backend:
        train(options.backend, options.device, options.steps)
    else:
        compare(options.device, options.steps, rest)
