"""In the style of Hugging Face's scripts without Trainer: Accelerate, a bar, and counted steps."""

import math
import os
import sys

import reknit.torch
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

EPOCHS, ACCUMULATED, SAVE_STEPS = 4, 2, 5


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 8, padding_idx=0)
        self.head = nn.Sequential(nn.LayerNorm(8), nn.Dropout(0.1), nn.Linear(8, 2))

    def forward(self, input_ids, labels):
        logits = self.head(self.words(input_ids).sum(1))
        return {"logits": logits, "loss": nn.functional.cross_entropy(logits, labels)}


def make_rows(count):
    texts = [torch.randint(1, 20, (2 + number % 5,)) for number in range(count)]
    return [{"input_ids": text, "labels": int(text.float().mean() > 10)} for text in texts]


def collate(rows):
    padded = nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": padded, "labels": torch.tensor([row["labels"] for row in rows])}


def main():
    reknit.torch.init()
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATED)
    set_seed(42)
    train_loader = DataLoader(make_rows(54), 4, shuffle=True, collate_fn=collate)
    eval_loader = DataLoader(make_rows(14), 4, collate_fn=collate)
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / 4, 1 - n / 99))
    model, optimizer, train_loader, eval_loader, scheduler = accelerator.prepare(
        model, optimizer, train_loader, eval_loader, scheduler
    )
    max_train_steps = EPOCHS * math.ceil(len(train_loader) / ACCUMULATED) - 1
    progress_bar = tqdm(range(max_train_steps), disable=not accelerator.is_local_main_process)
    completed_steps = starting_epoch = 0

    state = reknit.torch.State(model, optimizer, scheduler)
    for epoch in state.epochs(EPOCHS, start=starting_epoch):
        model.train()
        total_loss = 0
        for _step, batch in enumerate(state.batches(train_loader)):
            with accelerator.accumulate(model):
                loss = model(**batch)["loss"]
                total_loss += loss.detach().float()
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                progress_bar.update(1)
                completed_steps += 1
                if completed_steps % SAVE_STEPS == 0:
                    weights = accelerator.unwrap_model(model).state_dict()
                    accelerator.save(weights, os.path.join(sys.argv[1], f"{completed_steps}.pt"))
            if completed_steps >= max_train_steps:
                break

        model.eval()
        right = []
        for batch in eval_loader:
            with torch.no_grad():
                guesses = model(**batch)["logits"].argmax(-1)
            guesses, labels = accelerator.gather_for_metrics((guesses, batch["labels"]))
            right += (guesses == labels).tolist()
        mean_loss = total_loss.item() / len(train_loader)
        accelerator.print(f"epoch {epoch}: loss {mean_loss:.3f}, {sum(right)} of {len(right)}")
    accelerator.wait_for_everyone()
    accelerator.end_training()


if __name__ == "__main__":
    main()
