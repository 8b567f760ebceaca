"""Times one rank's DDP step with GPT-2 124M's shapes, through Reknit and with stock PyTorch.

One rank, as ranks that share a card take turns on it, which is all that their times would show.
NCCL's part is then a copy, and what remains is Reknit's own cost. Other flags go to `reknit run`.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

from support.harness import EventLog, Job

SHAPES = {  # layers, width, heads, vocabulary, batch, tokens
    "cuda": (12, 768, 12, 50304, 16, 1024),
    "cpu": (2, 32, 2, 64, 2, 16),  # only to rehearse
}
WARM_UP = 10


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


def train(backend, device, steps):
    import reknit.torch
    import torch
    import torch.distributed as dist
    from support.torch_common import report

    if backend == "reknit":
        reknit.torch.init()
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    *shape, vocabulary, batch, tokens = SHAPES[device]
    with torch.device(device):
        network = make_network(*shape, vocabulary, tokens)
        text = torch.randint(vocabulary, (batch, tokens))
    wrapper = reknit.torch.DDP if backend == "reknit" else torch.nn.parallel.DistributedDataParallel
    model = wrapper(network)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    steps += WARM_UP
    loop = (
        reknit.torch.State(model, optimizer).steps(steps) if backend == "reknit" else range(steps)
    )
    ends = []
    for _ in loop:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(text).flatten(0, 1), text.flatten())
        loss.backward()
        optimizer.step()
        loss.item()
        ends.append(time.perf_counter())
    times = [end - start for start, end in zip(ends[WARM_UP - 1 :], ends[WARM_UP:], strict=False)]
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
    with tempfile.TemporaryDirectory() as directory:
        ours = result_of(Job(Path(directory, "run"), 1, [*command, "reknit"], **flags))
    for measure in ("median", "mean"):
        print(
            f"The {measure} of {steps} steps: {ours[measure] * 1000:.1f} ms with Reknit, "
            f"{theirs[measure] * 1000:.1f} ms with stock PyTorch, "
            f"a ratio of {ours[measure] / theirs[measure]:.3f}"
        )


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
