"""Post-training of language models that computes shared prefixes once and padding never."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Imported on first use, so that `import trl_ext` and `trl-ext --help` do not wait for torch.
_HOMES = {
    "trl_ext.errors": ["InputError"],
    "trl_ext.trainers.dpo": ["DPOConfig", "DPOTrainer"],
    "trl_ext.trainers.sft": ["SFTConfig", "SFTTrainer"],
    "trl_ext.cli.script": ["DataArguments", "parse_arguments", "script"],
    # TRL's own, so that a TRL script needs only its import line changed.
    "trl": [
        "DatasetMixtureConfig",
        "ModelConfig",
        "ScriptArguments",
        "TrlParser",
        "get_dataset",
        "get_peft_config",
        "get_quantization_config",
    ],
}
__all__ = sorted(name for names in _HOMES.values() for name in names)  # noqa: PLE0605

if TYPE_CHECKING:
    from trl import *  # noqa: F403

    from trl_ext.cli.script import *  # noqa: F403
    from trl_ext.errors import InputError as InputError
    from trl_ext.trainers.dpo import *  # noqa: F403
    from trl_ext.trainers.sft import *  # noqa: F403


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(home), name)
    raise AttributeError(f"module 'trl_ext' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
