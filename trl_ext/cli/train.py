"""`trl-ext METHOD`."""

import sys
from contextlib import redirect_stdout

from trl import get_peft_config, get_quantization_config

import trl_ext
from trl_ext.cli.script import command_line
from trl_ext.methods import METHODS
from trl_ext.runs.files import to_json


def train(method: str, argv: list[str]) -> None:
    trainer_class = getattr(trl_ext, f"{METHODS[method].stem}Trainer")
    flags = [word for word in argv if word != "--json"]
    # transformers prints its logs to standard output, which is for the result.
    with (
        command_line(trainer_class.config_class, flags, f"trl-ext {method}") as (data, config, model),
        redirect_stdout(sys.stderr),
    ):
        trainer = trainer_class(
            model.model_name_or_path,
            args=config,
            train_dataset=data.load_train(),
            eval_dataset=data.load_eval(config),
            quantization_config=get_quantization_config(model),
            peft_config=get_peft_config(model),
        )
        metrics = trainer.train().metrics
        trainer.save_model()
        if trainer.eval_dataset is not None:
            metrics |= trainer.evaluate()
    if trainer.is_world_process_zero():
        result = {"output_dir": config.output_dir, "steps": trainer.state.global_step, **metrics}
        lines = (
            f"{name}: {value:.6g}" if isinstance(value, float) else f"{name}: {value}" for name, value in result.items()
        )
        print(to_json(result) if "--json" in argv else "\n".join(lines))
    trainer.end()
