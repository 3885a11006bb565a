"""A preference method of your own, at full speed. It takes the usual flags, and `--target`."""

from dataclasses import dataclass

from torch import Tensor

from trl_ext import PairedConfig, PairedTrainer, command_line, get_peft_config, get_quantization_config
from trl_ext.objectives import Pairs


def huber(pairs: Pairs, beta: float, target: float) -> Tensor:
    """One loss for each pair. `beta` and `target` come from the config."""
    return (1 + (beta * pairs.margin - target) ** 2).sqrt()


@dataclass
class HuberConfig(PairedConfig):
    target: float = 1.0


class HuberTrainer(PairedTrainer):
    config_class = HuberConfig
    objective = huber


if __name__ == "__main__":
    with command_line(HuberConfig) as (data, config, model):
        trainer = HuberTrainer(
            model.model_name_or_path,
            args=config,
            train_dataset=data.load_train(),
            eval_dataset=data.load_eval(config),
            quantization_config=get_quantization_config(model),
            peft_config=get_peft_config(model),
        )
        trainer.train()
        trainer.save_model()
        trainer.end()
