import subprocess
import sys

import pytest

IMPORT = "from trl_ext.errors import logger"


@pytest.mark.parametrize(
    ("script", "line"),
    [
        (IMPORT, "trl-ext: hello"),
        (f"{IMPORT}; logging.basicConfig()", "INFO:trl_ext:hello"),
        (f"logging.basicConfig(); {IMPORT}", "INFO:trl_ext:hello"),
        (f"{IMPORT}; logging.basicConfig(filename=os.devnull)", "trl-ext: hello"),
    ],
)
def test_a_line_is_printed_once(script, line):
    command = [sys.executable, "-c", f"import logging, os; {script}; logger.info('hello')"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines() == [line]
