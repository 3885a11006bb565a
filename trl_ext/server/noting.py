"""Run a job's command, and note the warnings that it logs. In the log itself, they look like any other line."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from trl_ext.errors import InputError, logger
from trl_ext.redaction import redact, secrets_in_environment
from trl_ext.runs.files import read_versioned, write_versioned

JOB_VARIABLE = "TRL_EXT_JOB"  # the job's folder. All its processes inherit it, so that even orphans can be found.
WARNINGS, FORMAT_VERSION = "warnings.json", 1
MOST_NOTED, LONGEST = 20, 2000


class _Noter(logging.Handler):
    def __init__(self, folder: Path) -> None:
        super().__init__(logging.WARNING)
        self._folder, self._noted = folder, read_warnings(folder)

    def emit(self, record: logging.LogRecord) -> None:
        text = redact(record.getMessage(), secrets_in_environment())[:LONGEST]
        if text not in self._noted and len(self._noted) <= MOST_NOTED:
            self._noted.append(text if len(self._noted) < MOST_NOTED else "The log has more warnings.")
            with suppress(OSError):  # a full disk must not end the job here
                write_versioned(self._folder / WARNINGS, FORMAT_VERSION, {"warnings": self._noted})


def read_warnings(folder: Path) -> list[str]:
    try:
        return read_versioned(folder / WARNINGS, FORMAT_VERSION).get("warnings", [])
    except InputError:
        return []


if __name__ == "__main__":
    from trl_ext.cli.main import main

    logger.addHandler(_Noter(Path(os.environ[JOB_VARIABLE])))
    main()
