"""Where results that can be computed again are kept."""

import atexit
import functools
import os
import shutil
import tempfile
from pathlib import Path

from trl_ext.errors import logger


def cache_folder(name: str) -> Path:
    """A writable folder under `TRL_EXT_CACHE`, or a temporary one where that cannot be had."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("TRL_EXT_CACHE") or home / "trl_ext").expanduser() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return _stand_in_for(folder)
    return folder


@functools.cache
def _stand_in_for(folder: Path) -> Path:
    logger.warning(f"Cannot write to {folder}, so nothing is cached between runs. Set TRL_EXT_CACHE to move it.")
    temporary = tempfile.mkdtemp(prefix="trl_ext-")
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    return Path(temporary)
