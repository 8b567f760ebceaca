"""An ordinary Trainer script for GPUs: unchanged_trainer.py FOLDER WIDTH [fsdp]"""

import hashlib
import json
import os
import sys

import torch
from support.faults import strike
from torch.distributed.fsdp import FSDPModule
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

folder, width, *sharding = sys.argv[1:]
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)


def say(event, **fields):
    fields |= {"event": event, "rank": arguments.process_index}
    os.write(1, f"\n{json.dumps(fields)}\n".encode())


def texts(count):
    return [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (count, 16))]


class Faults(TrainerCallback):
    def on_substep_end(self, args, state, control, **_):
        strike(state.global_step, "substep_end")

    def on_step_end(self, args, state, control, **_):
        strike(state.global_step, "step_end")


arguments = TrainingArguments(
    folder,
    num_train_epochs=2,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=1e-3,
    bf16=torch.cuda.is_available(),
    logging_steps=2,
    eval_strategy="epoch",
    save_strategy="no" if sharding else "epoch",
    report_to="none",
    disable_tqdm=True,
    **({"fsdp": True, "fsdp_config": {"version": 2}} if sharding else {}),
)
say("trainer_started", backend=torch.distributed.get_backend())
set_seed(0)
sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": int(width), "n_layer": 1, "n_head": 2}
sizes |= {"bos_token_id": 0, "eos_token_id": 0, "attn_implementation": "eager"}
model = GPT2LMHeadModel(GPT2Config(**sizes))
data = {"train_dataset": texts(16), "eval_dataset": texts(4)}
trainer = Trainer(model, arguments, callbacks=[Faults()], **data)
trainer.train()

weights = [getattr(each, "full_tensor", each.detach)() for each in model.parameters()]
weights = b"".join(each.detach().cpu().numpy().tobytes() for each in weights)
say(
    "trainer_result",
    model=hashlib.sha256(weights).hexdigest(),
    losses=[each.get("loss", each.get("eval_loss")) for each in trainer.state.log_history],
    sharded=isinstance(model, FSDPModule),
)
