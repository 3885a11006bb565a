"""Try one model, in a process of its own: `python -m trl_ext.automation.trial FOLDER`.

The folder's `request.json` names the model and any remedies. `result.json` is rewritten as each stage begins, so that
it says how far the trial came even if the process is killed. After an error it has the text as `error`, and as
`failure` the kind that `remedies.remedy` takes, if the trial can tell.
"""

import json
import math
import sys
import traceback
from pathlib import Path
from typing import Any

from trl_ext.data.convert import new_file, write_rows
from trl_ext.data.messages import say
from trl_ext.errors import DoesNotFit, InputError
from trl_ext.runs.files import to_json, write_whole

FACTS = {"sky": "blue", "grass": "green", "snow": "white", "coal": "black", "blood": "red", "sun": "yellow"}
STEPS = 3


class Trial:
    def __init__(self, folder: Path) -> None:
        self.folder, self.request = folder, json.loads((folder / "request.json").read_bytes())
        self.result: dict[str, Any] = {"notes": []}

    def begin(self, stage: str) -> None:
        self.result["stage"] = stage
        write_whole(self.folder / "result.json", to_json(self.result))

    def run(self) -> None:
        self.begin("load")
        import torch

        from trl_ext.automation.planning import PlanConfig, plan
        from trl_ext.generation.local_model import LocalModel
        from trl_ext.models.tokenizing import load_tokenizer
        from trl_ext.trainers.settings import build_trainer

        model, gpus = self.request["model"], min(1, torch.cuda.device_count())
        planned = plan(model, PlanConfig("dpo", tuning=self.request["tuning"], gpus=gpus), needs_figures=False)
        settings = self.result["settings"] = planned.settings | self.request["overrides"]
        self.begin("template")
        tokenizer = load_tokenizer(model, {})
        if not tokenizer.chat_template:
            self.result["notes"].append("It has no chat template, and gets a plain one.")
        if not (tokenizer.pad_token or "pad_token" in settings):
            if not tokenizer.eos_token:
                self.result["failure"] = "pad token"
                raise ValueError("The tokenizer has neither a pad token nor an end token.")
            self.result["notes"].append("It has no pad token, and gets its end token for one.")
        self.begin("build")
        trainer = build_trainer("dpo", settings | self._short_run(planned.is_encoder_decoder))
        self.begin("self-check")
        self.result["shares_prefixes"] = trainer.learner.policy.runner.engine.uses_trees
        self.begin("steps")
        loss = trainer.train().training_loss
        if not math.isfinite(loss) or trainer.lifecycle.metrics.skipped_in_a_row:
            raise FloatingPointError("The loss is not finite.")
        self.result["loss"] = loss
        self.begin("save")
        trainer.save_model()
        probe = [list(trainer.training_data.train[0].sequences)]
        wanted = trainer.learner.policy.runner.engine.score_groups(probe)[0].logps.cpu()
        precision = "float32"
        if settings["bf16"]:
            precision = "bfloat16" if "dtype" in settings else "mixed"
        tolerance = 0.1 if settings["bf16"] or settings.get("fp16") else 1e-3
        del trainer
        self.begin("reload")
        got = LocalModel(self.folder / "run", precision=precision).engine.score_groups(probe)[0].logps.cpu()
        error = (got - wanted).abs().mean().item()
        if not error < tolerance:  # also true for NaN
            raise ValueError(f"Once loaded again, its log-probabilities are off by {error:.2g} a token.")
        self.begin("done")

    def _short_run(self, is_plain_text: bool) -> dict[str, Any]:
        def turn(role: str, text: str) -> Any:
            return text if is_plain_text else [say(role, text)]

        rows = (
            {"prompt": turn("user", f"What colour is the {thing}?"), "chosen": turn("assistant", f"It is {colour}.")}
            | {"rejected": turn("assistant", "Who can say?")}
            for thing, colour in FACTS.items()
        )
        with new_file(self.folder / "rows.jsonl") as file:
            write_rows(file, rows)
        return {
            "dataset_name": [str(self.folder / "rows.jsonl")],
            "output_dir": str(self.folder / "run"),
            "per_device_train_batch_size": 2,
            "max_steps": STEPS,
            "max_skipped_steps": 1,
            "save_strategy": "no",
        }


if __name__ == "__main__":
    trial = Trial(Path(sys.argv[1]))
    try:
        trial.run()
    except Exception as error:  # a model's code may raise anything, and the point is to say what
        traceback.print_exc()
        kind = type(error)
        if isinstance(error, DoesNotFit):
            trial.result["failure"] = "memory"
            kind = InputError  # the table shows the error's type, and users know this one
        elif isinstance(error, FloatingPointError):
            trial.result["failure"] = "not finite"
        trial.result["error"] = f"{kind.__name__}: {error}"
        trial.begin(trial.result["stage"])
        sys.exit(1)
