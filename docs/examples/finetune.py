"""Fine-tunes distilgpt2 with Hugging Face Trainer, on Python's language reference.

torchrun --nproc-per-node 2 finetune.py [--steps N] [--output FOLDER]
"""

import argparse
import hashlib
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

MODEL = "distilbert/distilgpt2"
LENGTH = 64


def train(steps: int, output: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    text = "\n".join(topics.values())
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    samples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, LENGTH, LENGTH)]
    model = AutoModelForCausalLM.from_pretrained(MODEL)

    arguments = TrainingArguments(
        output,
        max_steps=steps,
        per_device_train_batch_size=2,
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = Trainer(model, arguments, train_dataset=samples, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()

    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().numpy().data)
    print(f"model sha256 {digest.hexdigest()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fine-tunes distilgpt2.")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--output", default="/tmp/finetuned", help="where the model is saved")
    train(**vars(parser.parse_args()))
