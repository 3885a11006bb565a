"""lm-eval's own command, with `--model trl-ext`. lm-eval has no way to load a model from another package."""

from lm_eval.__main__ import cli_evaluate

import trl_ext.evaluation.benchmarks.model  # noqa: F401 (registers it)

if __name__ == "__main__":
    cli_evaluate()
