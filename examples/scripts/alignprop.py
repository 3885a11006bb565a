"""Tune Stable Diffusion by the gradient of a reward: images that fit their prompt, in warmer colours.

accelerate launch examples/scripts/alignprop.py \\
    --model_name_or_path stable-diffusion-v1-5/stable-diffusion-v1-5 \\
    --dataset_name examples/data/animals.csv \\
    --use_peft --per_device_train_batch_size 2 --gradient_accumulation_steps 4 --max_steps 100 \\
    --output_dir outputs/alignprop
"""

from torch import Tensor

from trl_ext import AlignPropConfig, AlignPropTrainer, command_line, get_peft_config, get_quantization_config
from trl_ext.diffusion import ClipScore


def warmth(images: Tensor) -> Tensor:
    """Red less blue. Any tensor that has a gradient will do."""
    return (images[:, 0] - images[:, 2]).mean((1, 2))


if __name__ == "__main__":
    with command_line(AlignPropConfig) as (data, config, model):
        trainer = AlignPropTrainer(
            model.model_name_or_path,
            reward_funcs=[ClipScore(), warmth],
            args=config,
            train_dataset=data.load_train(),
            eval_dataset=data.load_eval(config),
            quantization_config=get_quantization_config(model),
            peft_config=get_peft_config(model),
        )
        trainer.train()
        trainer.save_model()
        trainer.end()
