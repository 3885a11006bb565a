"""Proximal policy optimisation against a reward model, such as the one that reward.py saves.

accelerate launch examples/scripts/ppo.py \\
    --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\
    --dataset_name examples/data/quickstart \\
    --reward_model_name_or_path outputs/reward \\
    --output_dir outputs/ppo
"""

from trl_ext import PPOConfig, PPOTrainer, command_line, get_peft_config, get_quantization_config

if __name__ == "__main__":
    with command_line(PPOConfig) as (data, config, model):
        trainer = PPOTrainer(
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
