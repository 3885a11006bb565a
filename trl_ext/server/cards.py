"""A card as it leaves the server. Its command knew only the workspace's paths, and called every model `output`."""

import re
from pathlib import Path

from trl_ext.runs.files import as_code

CARD = "README.md"
ADAPTER = """
## Loading it

This is a LoRA adapter, and not a whole model. It runs on top of {base}, which is not in this download.

```python
from peft import PeftModel
from transformers import AutoModelForCausalLM

model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("THE BASE"), "THIS FOLDER")
```

For one folder that loads by itself, choose Export on the job's page.
"""


def named_card(path: Path, names: dict[str, str]) -> bytes:
    """The card with the `names` that `Names.for_card` gives."""
    text = path.read_text(encoding="utf-8", errors="replace")

    def quoted(match: re.Match[str]) -> str:
        if match[1]:  # the runs of a comparison are told apart by their folders
            return "# " + as_code(f"{names['']}: {match[2]}" if path.parent.parent.name == "runs" else names[""])
        return as_code(names[match[2]]) if match[2] in names else match[0]

    text = re.sub(r"(?m)(^# )?`([^`\n]+)`", quoted, text)
    return re.sub(r"(?m)^<!-- trl-ext rewrites .*\n", "", text).encode()


def adapter_note(base: str) -> bytes:
    return ADAPTER.format(base=as_code(base)).encode()
