"""A data set's card tells `datasets` which files to read, and could name this machine's own, or any URL."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from huggingface_hub import hf_hub_download, metadata_load
from huggingface_hub.errors import EntryNotFoundError

from trl_ext.errors import InputError
from trl_ext.yaml_files import read_yaml

OUTSIDE = re.compile(r"^[/\\~]|:|(^|[/\\])\.\.([/\\]|$)")
READERS = {"README.md": metadata_load, ".huggingface.yaml": read_yaml}


def check_card(repository: str) -> None:
    for name, read in READERS.items():
        with suppress(EntryNotFoundError):
            for config in (read(hf_hub_download(repository, name, repo_type="dataset")) or {}).get("configs") or ():
                paths = _texts([config.get("data_files"), config.get("data_dir")])
                if outside := next(filter(OUTSIDE.search, paths), ""):
                    raise InputError(
                        f"its card names {outside!r:.80}, outside the repository. Download the files yourself."
                    )


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
