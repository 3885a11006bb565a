"""How far each library's bf16 log-probabilities lie from those of a plain float32 forward pass."""

import tempfile
from pathlib import Path

import torch
import trl
import tyro
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads import MODEL, WORKLOADS
from trl_ext.data.encoding import Encoder, EncodingOptions
from trl_ext.engine import Engine


@torch.no_grad()
def main(data: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    rows = WORKLOADS["math"].rows(data, tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        config = trl.DPOConfig(folder, bf16=True, use_cpu=not torch.cuda.is_available())
        rival = trl.DPOTrainer(MODEL, args=config, train_dataset=Dataset.from_list(rows))
    device = rival.model.device
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").to(device)
    engine = Engine(model, autocast=torch.bfloat16)
    errors: dict[str, list[torch.Tensor]] = {"TRL": [], "trl-ext": []}
    for pair in Encoder(tokenizer, EncodingOptions()).encode(rows):
        with engine.active():
            scores = engine.score(pair.sequences)
        for sequence, ours in zip(pair.sequences, scores.by_sequence(scores.logps), strict=True):
            tokens = torch.tensor(sequence.tokens, device=device).long()[None]
            places = sequence.scored_positions
            exact = model(tokens).logits[0].log_softmax(-1)[places - 1, tokens[0, places]]
            with rival.accelerator.autocast():  # the call that TRL's loss makes
                theirs = rival.model.eval()(tokens, labels=tokens, fused_lm_head=True).log_probs[0, places - 1]
            errors["TRL"].append(theirs - exact)
            errors["trl-ext"].append(ours - exact)
    print("\n| bf16 against float32 | Mean error per token | Largest | Mean error per answer |\n" + "|---" * 4 + "|")
    for library, parts in errors.items():
        tokens, answers = torch.cat(parts).abs(), torch.stack([part.sum() for part in parts]).abs()
        print(f"| {library} | {tokens.mean():.4f} | {tokens.max():.3f} | {answers.mean():.3f} |")


if __name__ == "__main__":
    tyro.cli(main)
