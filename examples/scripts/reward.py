"""A reward model from pairs.

accelerate launch examples/scripts/reward.py \\
    --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\
    --dataset_name examples/data/quickstart \\
    --output_dir outputs/reward
"""

from trl_ext import RewardConfig, RewardTrainer, command_line, get_peft_config, get_quantization_config

if __name__ == "__main__":
    with command_line(RewardConfig) as (data, config, model):
        trainer = RewardTrainer(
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
