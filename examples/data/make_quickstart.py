"""Write the quickstart's pairs. They are synthetic: model-written templates, labelled by rule."""

import json
import random
from pathlib import Path

FACTS = {
    ("What is the capital of {0}?", "The capital of {0} is {1}."): (
        "France Paris, Japan Tokyo, Italy Rome, Spain Madrid, Egypt Cairo, Kenya Nairobi, Peru Lima, Norway Oslo, "
        "Greece Athens, Cuba Havana, Poland Warsaw, Ireland Dublin, Austria Vienna, Canada Ottawa, China Beijing, "
        "Portugal Lisbon, Germany Berlin, Thailand Bangkok, Sweden Stockholm, Finland Helsinki"
    ),
    ("What is the opposite of {0}?", "The opposite of {0} is {1}."): (
        "hot cold, big small, fast slow, early late, wet dry, loud quiet, rich poor, full empty, strong weak, "
        "high low, hard soft, near far, open closed, young old, happy sad, thick thin, clean dirty, long short, "
        "wide narrow, deep shallow"
    ),
    ("What is a young {0} called?", "A young {0} is called a {1}."): (
        "dog puppy, cat kitten, cow calf, horse foal, sheep lamb, goat kid, bear cub, duck duckling, goose gosling, "
        "pig piglet, deer fawn, frog tadpole, kangaroo joey, swan cygnet, chicken chick, lion cub, seal pup, "
        "whale calf, rabbit kit, hare leveret"
    ),
    ("Which language do most people speak in {0}?", "Most people in {0} speak {1}."): (
        "Brazil Portuguese, Mexico Spanish, Austria German, Egypt Arabic, Iran Persian, Japan Japanese, Italy Italian, "
        "France French, Poland Polish, Greece Greek, Turkey Turkish, Russia Russian, Sweden Swedish, Chile Spanish, "
        "Vietnam Vietnamese, Hungary Hungarian, Denmark Danish, Australia English, Finland Finnish, Thailand Thai"
    ),
    ("Tell me the plural of {0}.", "The plural of {0} is {1}."): (
        "mouse mice, child children, foot feet, tooth teeth, goose geese, man men, woman women, leaf leaves, "
        "knife knives, wolf wolves, city cities, box boxes, hero heroes, ox oxen, life lives, baby babies, "
        "bus buses, half halves, loaf loaves, potato potatoes"
    ),
}
HELD_OUT = 20


def pair(question: str, answer: str) -> dict[str, list[dict[str, str]]]:
    return {
        "prompt": [{"role": "user", "content": question}],
        "chosen": [{"role": "assistant", "content": f"Ahoy, matey! {answer}"}],
        "rejected": [{"role": "assistant", "content": answer}],
    }


if __name__ == "__main__":
    rows = [
        pair(question.format(*fact.split()), answer.format(*fact.split()))
        for (question, answer), facts in FACTS.items()
        for fact in facts.split(", ")
    ]
    random.Random(0).shuffle(rows)
    for split, some in (("test", rows[:HELD_OUT]), ("train", rows[HELD_OUT:])):
        lines = "".join(json.dumps(row) + "\n" for row in some)
        (Path(__file__).parent / "quickstart" / f"{split}.jsonl").write_text(lines, encoding="utf-8")
