"""Tune Stable Diffusion by any reward, here to generate images that compress well.

accelerate launch examples/scripts/ddpo.py \\
    --model_name_or_path stable-diffusion-v1-5/stable-diffusion-v1-5 \\
    --dataset_name examples/data/animals.csv \\
    --reward_funcs jpeg_compressibility \\
    --use_peft --gradient_accumulation_steps 8 --max_steps 200 \\
    --output_dir outputs/ddpo
"""

from trl_ext import DDPOConfig, DDPOTrainer, command_line, get_peft_config, get_quantization_config

if __name__ == "__main__":
    with command_line(DDPOConfig) as (data, config, model):
        trainer = DDPOTrainer(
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
