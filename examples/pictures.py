"""Teach SmolVLM-256M-Instruct something that only the picture tells, and check that it looks.

python examples/pictures.py [FOLDER]
"""

import random
import sys
from typing import Any

from PIL import Image, ImageDraw

from trl_ext import SFTConfig, SFTTrainer

NAMES = {"red": "Alice", "green": "Bob", "blue": "Carol", "orange": "David"}  # which the model cannot know
# By default a picture is enlarged to 17 tiles of 512 pixels, which would take a CPU hours.
ONE_SMALL_TILE = {"do_image_splitting": False, "max_image_size": {"longest_edge": 256}, "image_seq_len": 16}


def make_rows(count: int, rng: random.Random) -> list[dict[str, Any]]:
    rows = []
    for colour in list(NAMES) * (count // len(NAMES)):
        image = Image.new("RGB", (256, 256), "white")
        ImageDraw.Draw(image).circle((rng.randint(64, 192), rng.randint(64, 192)), rng.randint(30, 60), colour)
        rows.append({"image": image, "prompt": "Whose ball is this?", "completion": NAMES[colour]})
    return rows


def right(completions: list[Any], references: list[Any], **_: Any) -> list[bool]:
    return [it[0]["content"].strip() == name[0]["content"] for it, name in zip(completions, references, strict=True)]


if __name__ == "__main__":
    rng = random.Random(0)
    held_out = make_rows(16, rng)
    shuffled = [row | {"image": other["image"]} for row, other in zip(held_out, rng.sample(held_out, 16), strict=True)]
    config = SFTConfig(
        sys.argv[1] if sys.argv[1:] else "outputs/pictures",
        learning_rate=2e-4,
        num_train_epochs=1,
        per_device_train_batch_size=8,
        train_sampling_strategy="sequential",  # each step has all four colours
        freeze_encoders=True,
        processor_init_kwargs=ONE_SMALL_TILE,
        eval_max_new_tokens=4,
    )
    trainer = SFTTrainer(
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        args=config,
        train_dataset=make_rows(192, rng),
        eval_dataset={"held_out": held_out, "shuffled": shuffled},
        eval_score_func=right,
    )
    before = trainer.evaluate("held_out")["eval_score"]
    trainer.train()
    trainer.save_model()
    after = trainer.evaluate()
    print(f"Right before: {before:.0%}. After: {after['eval_held_out_score']:.0%}.")
    print(f"With the pictures shuffled: {after['eval_shuffled_score']:.0%}.")
