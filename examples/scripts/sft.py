"""Supervised fine-tuning.

accelerate launch examples/scripts/sft.py \\
    --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \\
    --dataset_name conversations.jsonl \\
    --output_dir outputs/sft
"""

from trl_ext import SFTConfig, SFTTrainer, command_line, get_peft_config, get_quantization_config

if __name__ == "__main__":
    with command_line(SFTConfig) as (data, config, model):
        trainer = SFTTrainer(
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
