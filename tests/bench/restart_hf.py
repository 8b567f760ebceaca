"""Usage: FOLDER. A Trainer script that says when it has joined and when it has made a step."""

import os
import sys
import time

import torch
from rank import emit
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback
from transformers import TrainingArguments as Arguments


class Steps(TrainerCallback):
    def on_step_end(self, *_, **__):
        emit("step", pid=os.getpid(), at=time.monotonic())
        time.sleep(0.05)


def main(folder):
    arguments = Arguments(
        folder, use_cpu=True, max_steps=1 << 20, save_strategy="no", disable_tqdm=True
    )
    emit("joined", rank=arguments.process_index, pid=os.getpid(), at=time.monotonic())
    torch.manual_seed(0)
    config = AutoConfig.for_model("gpt2", vocab_size=64, n_embd=32, n_layer=2, n_head=2)
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (256, 16))]
    model = AutoModelForCausalLM.from_config(config)
    Trainer(model, arguments, train_dataset=data, callbacks=[Steps()]).train()


if __name__ == "__main__":
    main(sys.argv[1])
