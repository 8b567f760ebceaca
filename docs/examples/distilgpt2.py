"""Fine-tunes distilgpt2, from the Hugging Face hub, on a text. It needs transformers.

    reknit run -n 2 -- python3 docs/examples/distilgpt2.py [--text FILE]

Kill any worker while it runs. The model ends with the same hash. The lines that differ from a
stock script are marked "Reknit". The default text is Python's own language reference.
"""

import argparse
import hashlib
from pathlib import Path
from pydoc_data.topics import topics

import reknit.torch
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
BATCH, LENGTH = 2, 64


def report(line: str) -> None:
    print(line + "\n", end="", flush=True)


def train(steps: int, text: Path | None) -> None:
    # A spare runs as far as init, so what comes before it adds nothing to a pause.
    content = text.read_text(encoding="utf-8") if text else "\n".join(topics.values())
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(content, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) <= LENGTH:
        raise SystemExit(f"{text} is too short: it must have more than {LENGTH} tokens")
    windows = tokens.unfold(0, LENGTH, 1)
    network = AutoModelForCausalLM.from_pretrained(MODEL).train()

    reknit.torch.init()  # Reknit: in place of dist.init_process_group()
    torch.manual_seed(dist.get_rank())
    model = reknit.torch.DDP(network)  # Reknit: in place of DistributedDataParallel
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    state = reknit.torch.State(model, optimizer)  # Reknit

    for step in state.steps(steps):  # Reknit: in place of range(steps)
        batch = windows[torch.randint(len(windows), (BATCH,))]
        optimizer.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        total = loss.detach()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            report(f"step {step}: loss {total.item() / dist.get_world_size():.7f}")

    digest = hashlib.sha256()
    for parameter in network.parameters():
        digest.update(parameter.detach().numpy().data)
    report(f"model sha256 {digest.hexdigest()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fine-tunes distilgpt2 on a text.")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--text", type=Path, help="a file in UTF-8")
    train(**vars(parser.parse_args()))
