"""Replace a run's earlier files with its new ones, and no file that is the user's."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trl_ext.checksums import checksums
from trl_ext.errors import InputError, logger
from trl_ext.runs.folder import set_aside
from trl_ext.synthesis.config import SynthConfig
from trl_ext.synthesis.export import DROPPED, LAYOUTS, ROWS, SPLITS, WRITERS
from trl_ext.synthesis.progress import Progress

CARD, DRAFTS = "README.md", ".drafts"
AT_THE_TOP = (ROWS, DROPPED, CARD, *LAYOUTS)
# In any format, since a trainer reads all the files of a split.
FILES = (ROWS, DROPPED, CARD, *(f"{name}/{split}.{kind}" for name in LAYOUTS for split in SPLITS for kind in WRITERS))


class Outputs:
    """The data files in `output_dir`.

    `written` maps each file that a run wrote to the checksums it may have unedited.
    """

    def __init__(self, folder: Path, earlier: dict[str, Any], config: SynthConfig) -> None:
        self._folder, self._drafts = folder, folder / DRAFTS
        self.written: dict[str, list[str]] | None = earlier.get("written") if earlier else {}
        _refuse_own_input(folder, config)
        if not earlier and (taken := [name for name in AT_THE_TOP if (folder / name).exists()]):
            raise InputError(f"{folder} holds {taken[0]}, which this would overwrite. Choose another `output_dir`.")
        self._refuse_users_files()

    @contextmanager
    def drafts(self) -> Iterator[Path]:
        """The folder to write to, so that a run that fails leaves the earlier files as they were."""
        shutil.rmtree(self._drafts, ignore_errors=True)
        try:
            yield self._drafts
        finally:
            shutil.rmtree(self._drafts, ignore_errors=True)

    def publish(self, progress: Progress) -> dict[str, list[str]]:
        """Move the drafts into place, and return the new value of `written`."""
        self._refuse_users_files()  # again, since they may have been edited during the run
        if self.written is None:
            self._set_aside_unknown_files()
        old = self.written or {}
        new = {name: [checksum] for name, checksum in _checksums_in(self._drafts).items()}
        either = {name: old.get(name, []) + new.get(name, []) for name in old | new}
        progress.save("running", written=either)  # a kill from here on leaves a mix of old and new files
        for name in FILES:
            if name in new:
                (self._folder / name).parent.mkdir(exist_ok=True)
                (self._drafts / name).replace(self._folder / name)
            else:
                (self._folder / name).unlink(missing_ok=True)
        return new

    def _refuse_users_files(self) -> None:
        if self.written is None:
            return
        for name, checksum in _checksums_in(self._folder).items():
            if checksum not in self.written.get(name, []):
                raise InputError(
                    f"{self._folder / name} was edited or added by hand, and this would overwrite it. "
                    f"Move it out of {self._folder}, and run this again. The saved calls are kept."
                )

    def _set_aside_unknown_files(self) -> None:
        """Keep the files of a run that recorded no checksums, since any of them may have been edited."""
        if found := [name for name in FILES if (self._folder / name).exists()]:
            aside = set_aside(self._folder, [])
            for name in found:
                (aside / name).parent.mkdir(exist_ok=True)
                (self._folder / name).rename(aside / name)
            logger.info(f"The earlier files are now in {aside}.")


def _checksums_in(folder: Path) -> dict[str, str]:
    return checksums(folder, [folder / name for name in FILES if (folder / name).exists()])


def _refuse_own_input(folder: Path, config: SynthConfig) -> None:
    written = [*AT_THE_TOP, "images"] if config.images else AT_THE_TOP
    own = [(folder / name).resolve() for name in written]
    for name in (config.examples, config.eval_file, *config.documents, *config.images, *config.hub_datasets):
        if name and any(map(Path(name).expanduser().resolve().is_relative_to, own)):
            raise InputError(f"This run reads {name}, and would also write there. Choose another `output_dir`.")
