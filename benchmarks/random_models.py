"""Models with random weights and a tokenizer to match, made without a network."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.work import matmul_rate

MACHINE_FILE = "machine.json"
RESERVED = ["<|pad|>", "<|im_start|>", "<|im_end|>", "<|unknown|>", "system", "user", "assistant"]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }} {{ message.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
)

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")
LORA_TARGETS = {
    "llama": (*ATTENTION, *MLP),
    "qwen3_moe": ATTENTION,
    "qwen3_5_text": (*ATTENTION, *MLP, "in_proj_qkv", "in_proj_z", "out_proj"),
}


@dataclass(frozen=True)
class Model:
    family: str
    settings: dict[str, Any]
    lora: bool
    batch_tokens: int  # what TRL's search starts from: with padding, and meant to fit 80 GB without checkpointing

    @property
    def lora_targets(self) -> tuple[str, ...] | None:
        return LORA_TARGETS[self.family] if self.lora else None

    def config(self) -> Any:
        tokens = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 2, "max_position_embeddings": 8192}
        return AutoConfig.for_model(self.family, **tokens, **self.settings)


def shape(layers: int, width: int, inner: int, heads: tuple[int, int, int], **others: Any) -> dict[str, Any]:
    """`heads` are those of the queries, those of the keys, and their width."""
    return {
        "vocab_size": 128256,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        **others,
    }


def experts(count: int, chosen: int, inner: int) -> dict[str, int]:
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": inner}


def linear_attention(key_heads: int, value_heads: int, width: int) -> dict[str, int]:
    """Three layers in four have it."""
    heads = {"linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads}
    return heads | {"linear_key_head_dim": width, "linear_value_head_dim": width}


TIED = {"tie_word_embeddings": True}
MODELS = {
    "dense-full": Model("llama", shape(16, 2048, 8192, (32, 8, 64)) | TIED, False, 16384),
    "dense-lora": Model("llama", shape(32, 4096, 14336, (32, 8, 128)), True, 4096),
    "moe-full": Model("qwen3_moe", shape(20, 1024, 4096, (16, 8, 64)) | experts(32, 8, 512) | TIED, False, 16384),
    "moe-lora": Model("qwen3_moe", shape(18, 2048, 8192, (32, 4, 128)) | experts(64, 8, 1024), True, 8192),
    "hybrid-full": Model(
        "qwen3_5_text", shape(24, 1280, 5120, (8, 2, 256)) | linear_attention(16, 16, 128) | TIED, False, 6144
    ),
    "hybrid-lora": Model(
        "qwen3_5_text", shape(32, 4096, 12288, (16, 4, 256)) | linear_attention(16, 32, 128), True, 2048
    ),
}
SMALL = {
    "llama": shape(2, 64, 128, (4, 2, 16), vocab_size=1024),
    "qwen3_moe": shape(2, 64, 128, (4, 2, 16), vocab_size=1024) | experts(4, 2, 32),
    "qwen3_5_text": shape(4, 64, 128, (4, 2, 16), vocab_size=1024) | linear_attention(2, 4, 16),
}
SMALL_MODELS = {name: Model(model.family, SMALL[model.family], model.lora, 512) for name, model in MODELS.items()}


def words(vocabulary: int) -> list[str]:
    """Each is one token."""
    return [f"w{number}" for number in range(len(RESERVED), vocabulary)]


def make_tokenizer(vocabulary: int) -> Any:
    numbers = {word: number for number, word in enumerate([*RESERVED, *words(vocabulary)])}
    backend = Tokenizer(models.WordLevel(numbers, unk_token="<|unknown|>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(RESERVED[:4])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<|pad|>", eos_token="<|im_end|>", chat_template=TEMPLATE
    )


def write(model: Model, folder: Path) -> None:
    """In bf16, as real checkpoints are. The weights are drawn on the GPU, as a CPU takes minutes for billions."""
    config = model.config()
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        made = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    made.save_pretrained(folder)
    make_tokenizer(config.vocab_size).save_pretrained(folder)


def main(name: str, size: str, precision: str, folder: str) -> None:
    """Measure the device and write a model. This is a process of its own, so that it can be given a deadline."""
    on_gpu = torch.cuda.is_available()
    machine = {
        "device": torch.cuda.get_device_name() if on_gpu else "CPU",
        "matmul_rate": matmul_rate(precision == "bf16", 8192 if on_gpu else 512),
    }
    write((SMALL_MODELS if size == "small" else MODELS)[name], Path(folder))
    Path(folder, MACHINE_FILE).write_text(json.dumps(machine), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
