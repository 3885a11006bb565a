"""Group relative policy optimisation, on questions with an `answer` column.

accelerate launch examples/scripts/grpo.py \\
    --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\
    --dataset_name openai/gsm8k --dataset_config main \\
    --reward_funcs gsm8k \\
    --output_dir outputs/grpo
"""

from trl_ext import GRPOConfig, GRPOTrainer, command_line, get_peft_config, get_quantization_config

if __name__ == "__main__":
    with command_line(GRPOConfig) as (data, config, model):
        trainer = GRPOTrainer(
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
