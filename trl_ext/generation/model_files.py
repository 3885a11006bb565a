"""Tell whether a model is still the one that gave a result, without loading it."""

import json
from pathlib import Path

import xxhash
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from trl_ext.checksums import checksums
from trl_ext.models.stored import adapter_folder
from trl_ext.runs.origin import folders_needed

# The weights, the configs, the tokenizer, the templates and any code. A run's records and notes change no output.
MODEL_FILE_PATTERNS = (
    *("*.safetensors", "*model*.bin", "*config.json", "*token*", "vocab.*", "merges.txt", "*.model", "*.py"),
    *("chat_template.*", "additional_chat_templates/*"),
)


def model_digest(name: str) -> str | None:
    """A hash of a local model's files and its adapter's base, or a Hub model's commit. `None` if it does not exist."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return _commit_of(name)
    parts = []
    for home in dict.fromkeys([adapter_folder(folder), *folders_needed(folder)]):
        parts.append(
            checksums(home, {path for pattern in MODEL_FILE_PATTERNS for path in home.glob(pattern) if path.is_file()})
        )
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


def _commit_of(name: str) -> str | None:
    """The Hub commit that loading would use: the newest, or without a network the cached one."""
    for config in ("config.json", "adapter_config.json"):
        try:
            return Path(hf_hub_download(name, config)).parent.name
        except EntryNotFoundError:
            continue
        except (OSError, ValueError):  # the error is reported later, when the model is loaded
            break
    return None
