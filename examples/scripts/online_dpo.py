"""DPO on the model's own answers, ranked by a reward model, a function or a judge.

accelerate launch examples/scripts/online_dpo.py \\
    --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\
    --dataset_name examples/data/quickstart \\
    --reward_model_name_or_path outputs/reward \\
    --output_dir outputs/online_dpo
"""

from trl_ext import OnlineDPOConfig, OnlineDPOTrainer, command_line, get_peft_config, get_quantization_config

if __name__ == "__main__":
    with command_line(OnlineDPOConfig) as (data, config, model):
        trainer = OnlineDPOTrainer(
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
