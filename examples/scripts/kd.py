"""Distillation from a larger model of the same family.

accelerate launch examples/scripts/kd.py \\
    --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\
    --teacher_model_name_or_path HuggingFaceTB/SmolLM2-360M-Instruct \\
    --dataset_name examples/data/quickstart --columns completion=chosen \\
    --output_dir outputs/kd
"""

from trl_ext import KDConfig, KDTrainer, command_line, get_peft_config, get_quantization_config

if __name__ == "__main__":
    with command_line(KDConfig) as (data, config, model):
        trainer = KDTrainer(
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
