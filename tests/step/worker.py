"""Trains each case on this process's share, and saves what came out. Run by `test_processes.py`."""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig

from tests.text import make_rows
from tests.training import StopAt, build, kind_for
from trl_ext.data import mix
from trl_ext.engine import engine

ZERO3 = {
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "zero_allow_untested_optimizer": True,
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
}
# With 17 rows the last step has one, so a process has nothing to score. A small budget gives odd numbers of packs.
CASES = {
    "sft": ("SFT", {"max_tokens_per_pack": 70}),
    "dpo": ("DPO", {}),
    "dpo_accumulated": ("DPO", {"gradient_accumulation_steps": 4, "activation_checkpointing": False}),
    "dpo_replayed": ("DPO", {"max_tokens_per_pack": 45}),
    "dpo_adapter_on_head": ("DPO", {"adapter": True}),
    "dpo_moving_reference": ("DPO", {"sync_ref_model": True, "ref_model_sync_steps": 1}),
    "sft_mixed_with_a_stream": ("SFT", {"mixed": True, "max_steps": 3}),
    "beta_dpo_coupled": ("BetaDPO", {}),
    "kto": ("KTO", {}),
    "reward": ("Reward", {}),
    "kd": ("KD", {}),
    # A round is one group, so it spans the processes.
    "grpo": ("GRPO", {"beta": 0.1, "max_steps": 2}),
    "ppo": ("PPO", {"num_iterations": 2, "max_steps": 3, "adapter": True, "resume": True}),
    "dpo_resumed": ("DPO", {"resume": True}),
}


def answer_lengths(completions, **_):
    return [len(completion[0]["content"]) for completion in completions]


def run(case, model, folder, processes, backend=None):
    method, options = CASES[case]
    options = dict(options)
    if options.pop("adapter", False):
        options["peft_config"] = LoraConfig(r=4, target_modules=["q_proj", "lm_head"])
    if method == "KD":
        options["teacher_model_name_or_path"] = model
    if method == "SFT":
        options |= {"eval_score_func": f"{__file__}:answer_lengths", "eval_max_new_tokens": 4}
    resume, rows = options.pop("resume", False), make_rows(kind_for(method), 17)
    if options.pop("mixed", False):
        rows = mix([rows, Dataset.from_list(make_rows("text")).to_iterable_dataset()], [2, 1], "random")

    def make(**more):
        return build(
            method,
            folder,
            rows,
            model,
            eval_dataset=Dataset.from_list(make_rows(kind_for(method), 5, seed=1)),
            per_device_train_batch_size=8 // processes // options.get("gradient_accumulation_steps", 1),
            per_device_eval_batch_size=4 // processes,
            deepspeed=ZERO3 if backend == "zero3" else None,
            max_grad_norm=1000.0,
            **options | more,
        )

    if resume:
        make(callbacks=[StopAt(1)]).train()
    trainer = make()
    trainer.train(resume)
    trainer.evaluate()
    trainer.save_model()
    if trainer.is_world_process_zero():
        kind = type(trainer.model_wrapped).__name__
        sharded = all(hasattr(parameter, "ds_id") for parameter in trainer.model.parameters())
        facts = {"wrapper": kind, "sharded": sharded, "trees": trainer.runner.engine.uses_trees}
        (Path(folder) / "facts.json").write_text(json.dumps(facts), encoding="utf-8")


if __name__ == "__main__":
    backend, model, folder, *cases = sys.argv[1:]
    engine.LOGITS_PER_CHUNK = 4000  # several chunks, so that their number would differ between the processes
    for case in cases or CASES:
        run(case, model, f"{folder}/{case}", 2, backend)
    torch.distributed.destroy_process_group()
