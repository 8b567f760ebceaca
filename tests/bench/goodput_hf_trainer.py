"""Usage: MODEL FOLDER. An ordinary Trainer script, which trains in turns until it is killed."""

import sys

import turns

turns.wait_to_start()

import torch  # noqa: E402
from transformers import GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments  # noqa: E402


class InTurns(TrainerCallback):
    def on_step_begin(self, arguments, state, _, model, **__):
        turns.begin_step(state.global_step, arguments.process_index, model)


def main(name, folder):
    model = GPT2LMHeadModel.from_pretrained(name)
    torch.manual_seed(0)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(50257, (4000, 64))]
    arguments = TrainingArguments(
        folder, use_cpu=True, per_device_train_batch_size=2, save_strategy="no", disable_tqdm=True
    )
    Trainer(model, arguments, train_dataset=data, callbacks=[InTurns()]).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
