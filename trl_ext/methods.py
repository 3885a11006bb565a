"""The training methods by name. Importing this loads none of them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Method:
    stem: str  # its classes are `{stem}Trainer` and `{stem}Config`
    module: str  # in `trl_ext.trainers`
    summary: str


METHODS = {
    "sft": Method("SFT", "sft", "Supervised fine-tuning on text, completions or conversations"),
    "dpo": Method("DPO", "dpo", "Direct preference optimisation on chosen and rejected answers"),
}
