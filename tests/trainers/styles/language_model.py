"""In the style of nanoGPT: one flat script, a token file, a prefetched batch and micro-steps."""

import math
import os
import sys
import time

import numpy as np
import reknit.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

out_dir = sys.argv[1]
vocabulary, context, width, batch_size = 32, 8, 16, 4
micro_steps, warmup_iters, max_iters, eval_interval = 3, 4, 20, 5
peak_rate, floor_rate = 1e-2, 1e-3

reknit.torch.init()
rank = int(os.environ["RANK"])
master_process = rank == 0
torch.manual_seed(1337 + rank)


def get_batch(split):
    tokens = np.memmap(os.path.join(out_dir, f"{split}.bin"), dtype=np.uint16, mode="r")
    starts = torch.randint(len(tokens) - context, (batch_size,))
    rows = torch.from_numpy(np.stack([tokens[i : i + context + 1] for i in starts]).astype(int))
    return rows[:, :-1], rows[:, 1:]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.block = nn.TransformerEncoderLayer(width, 2, 32, 0.1, batch_first=True)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, inputs, targets):
        mask = nn.Transformer.generate_square_subsequent_mask(context)
        hidden = self.block(self.tokens(inputs) + self.places.weight, mask, is_causal=True)
        logits = self.head(hidden)
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())


@torch.no_grad()
def estimate_loss():
    model.eval()
    losses = {s: torch.stack([model(*get_batch(s))[1] for _ in range(3)]) for s in ("train", "val")}
    model.train()
    return {split: each.mean() for split, each in losses.items()}


def get_lr(iteration):
    if iteration < warmup_iters:
        return peak_rate * (iteration + 1) / warmup_iters
    progress = (iteration - warmup_iters) / (max_iters - warmup_iters)
    return floor_rate + (peak_rate - floor_rate) * (1 + math.cos(math.pi * progress)) / 2


iter_num, best_val_loss = 0, 1e9
raw_model = Model()
scaler = torch.amp.GradScaler("cpu")
groups = [
    {"params": [p for p in raw_model.parameters() if (p.dim() > 1) == decays], "weight_decay": rate}
    for decays, rate in ((True, 0.1), (False, 0.0))
]
optimizer = torch.optim.AdamW(groups, peak_rate, betas=(0.9, 0.95))
model = reknit.torch.DDP(raw_model)

X, Y = get_batch("train")
t0, running_speed = time.time(), -1.0
state = reknit.torch.State(model, optimizer, scaler)
for iter_num in state.steps(max_iters + 1, start=iter_num):  # noqa: B020
    for group in optimizer.param_groups:
        group["lr"] = get_lr(iter_num)
    if iter_num % eval_interval == 0 and master_process:
        losses = estimate_loss()
        if losses["val"] < best_val_loss:
            best_val_loss = losses["val"]
            saved = {"model": raw_model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**saved, "iter_num": iter_num}, os.path.join(out_dir, "ckpt.pt"))
    for micro_step in range(micro_steps):
        model.require_backward_grad_sync = micro_step == micro_steps - 1
        with torch.autocast("cpu", torch.bfloat16):
            logits, loss = model(X, Y)
            loss = loss / micro_steps
        X, Y = get_batch("train")
        scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)
    t1 = time.time()
    dt, t0 = t1 - t0, t1
    if master_process:
        running_speed = 1 / dt if running_speed < 0 else 0.9 * running_speed + 0.1 / dt
        print(
            f"iter {iter_num}: loss {loss.item() * micro_steps:.4f}, {running_speed:.1f} a second"
        )

dist.destroy_process_group()
