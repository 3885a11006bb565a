"""Made-up questions that only a picture or a sound answers, for trying a model before there is data."""

import random
from collections.abc import Callable
from pathlib import Path

import numpy as np

from trl_ext.data.convert import new_file, write_rows
from trl_ext.data.layouts import Row
from trl_ext.media.decoding import library

ROWS = 256
COLOURS = ("red", "green", "blue", "orange")
CELL, RATE = 56, 16_000


def shapes(rng: random.Random, stem: Path) -> Row:
    """Circles of two colours, on a grid of four by four."""
    picture = library("PIL.Image").new("RGB", (4 * CELL, 4 * CELL), "white")
    (asked, other), count = rng.sample(COLOURS, 2), rng.randint(1, 6)
    colours = [asked] * count + [other] * rng.randint(1, 4)
    for cell, colour in zip(rng.sample(range(16), len(colours)), colours, strict=True):
        centre = [(place + 0.5) * CELL for place in divmod(cell, 4)]
        library("PIL.ImageDraw").Draw(picture).circle(centre, rng.randint(14, 24), colour)
    path = stem.with_suffix(".png")
    picture.save(path)
    return {"prompt": f"How many {asked} circles are there? Give the number.", "answer": str(count), "image": path.name}


def beeps(rng: random.Random, stem: Path) -> Row:
    count, time = rng.randint(1, 6), np.arange(RATE // 5) / RATE
    beep = 0.5 * np.sin(2 * np.pi * rng.uniform(220, 880) * time) * np.hanning(len(time))
    parts = [part for _ in range(count) for part in (np.zeros(rng.randint(RATE // 10, RATE // 2)), beep)]
    path = stem.with_suffix(".wav")
    library("soundfile").write(path, np.concatenate(parts), RATE)
    return {"prompt": "How many beeps are there? Give the number.", "answer": str(count), "audio": path.name}


def write_drill(make_row: Callable[[random.Random, Path], Row], folder: Path, count: int = ROWS) -> Path:
    """Write `count` rows, the same ones each time. Returns the data file, which has its media beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    path = folder / "train.jsonl"
    with new_file(path) as file:
        write_rows(file, (make_row(rng, folder / str(number)) for number in range(count)))
    return path
