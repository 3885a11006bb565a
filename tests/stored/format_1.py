"""The runs in `format_1.tar.xz`. To write it, run this file in an empty folder with release e8a4408 on the path."""

import shutil
from pathlib import Path

from peft import LoraConfig
from safetensors.torch import save_file

from tests.training import StopAt, save_tiny, trained, weights

RUN = {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 0.1, "max_steps": 4}
CASES = {
    "full": {},
    "moving_reference": {"sync_ref_model": True, "ref_model_sync_steps": 1},
    "adapter_in_bf16": {"bf16": True, "peft_config": LoraConfig(r=2, init_lora_weights=False)},
    "bf16_weights": {"bf16": True, "model_init_kwargs": {"dtype": "bfloat16"}, "float32_weights": False},
}


def run(case, folder, **options):
    return trained("DPO", folder, **{"model": "model", "per_device_train_batch_size": 2} | RUN | CASES[case] | options)


if __name__ == "__main__":
    save_tiny("model", hidden_size=8, intermediate_size=8, num_hidden_layers=1, initializer_range=0.3)
    for case in CASES:
        stopped, unbroken = run(case, case, callbacks=[StopAt(2)]), run(case, "unbroken")
        save_file({"stopped": weights(stopped.model), "unbroken": weights(unbroken.model)}, f"{case}.safetensors")
        shutil.rmtree("unbroken")
    shutil.make_archive(str(Path(__file__).with_suffix("")), "xztar")
