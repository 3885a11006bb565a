"""Teach a small model a new manner with DPO, and look at it before and after with plain transformers."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from trl_ext import DPOConfig, DPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(__file__).parent / "data" / "quickstart"
OUTPUT = "outputs/quickstart"


@torch.no_grad()
def show(title: str, name: str) -> None:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    rows = [json.loads(line) for line in (DATA / "test.jsonl").read_text(encoding="utf-8").splitlines()]

    def logp(messages: list[Any]) -> float:
        tokens = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
        return -model(tokens, labels=tokens).loss.item() * (tokens.shape[1] - 1)

    wins = sum(logp(row["prompt"] + row["chosen"]) > logp(row["prompt"] + row["rejected"]) for row in rows)
    print(f"\n{title}: held-out preference accuracy {wins / len(rows):.0%} ({wins} of {len(rows)} pairs)")
    for row in rows[:3]:
        inputs = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_tensors="pt")
        answer = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        print(f"  {row['prompt'][0]['content']}\n    {tokenizer.decode(answer, skip_special_tokens=True)}", flush=True)


if __name__ == "__main__":
    show("Before", MODEL)
    config = DPOConfig(OUTPUT, learning_rate=2e-5, num_train_epochs=1, logging_strategy="no", save_strategy="no")
    trainer = DPOTrainer(MODEL, args=config, train_dataset=DATA / "train.jsonl")
    trainer.train()
    trainer.save_model()
    show("After", OUTPUT)
    print(f"\nThe model is in {OUTPUT}.")
