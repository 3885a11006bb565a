"""Well-known data sets, rewritten for training. Each recipe turns one of their rows into one of ours."""

import random
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trl_ext.boxed import last_boxed
from trl_ext.data.columns import list_columns
from trl_ext.data.convert import new_file, write_rows
from trl_ext.data.examples import Reader
from trl_ext.data.folders import NoSuchSplit
from trl_ext.data.holdout import hold_out
from trl_ext.data.layouts import Row, text_of
from trl_ext.data.messages import from_json, say
from trl_ext.data.problems import BadRows, RowError, UnusableRow
from trl_ext.data.sources import RawRow, Source, load_dataset
from trl_ext.errors import InputError, did_you_mean

MATH_SUBJECTS = (
    *("algebra", "counting_and_probability", "geometry", "intermediate_algebra"),
    *("number_theory", "prealgebra", "precalculus"),
)


def _ask(question: str, request: str) -> list[Row]:
    return [say("user", f"{question}\n\n{request}")]


def _gsm8k(row: Row, seed: int) -> Row:
    solution, mark, number = text_of(row, "answer").rpartition("####")
    if not mark:
        raise RowError("`answer` has no `####` before its result")
    prompt = _ask(text_of(row, "question"), "Work it out step by step, then give the number after ####.")
    return {"prompt": prompt, "answer": number.strip().replace(",", ""), "solution": solution + mark + number}


def _math(row: Row, seed: int) -> Row:
    prompt = _ask(text_of(row, "problem"), "Work it out step by step, then give the result in \\boxed{}.")
    level = re.search(r"\d+", str(row.get("level")))
    answer = last_boxed(text_of(row, "solution"))
    if answer is None:
        raise UnusableRow("`solution` has no result in a closed \\boxed{}")
    return {"prompt": prompt, "answer": answer, "solution": row["solution"], "level": level and int(level[0])}


def _mbpp(row: Row, seed: int) -> Row:
    tests = from_json(row["test_list"], "test_list")
    if not (isinstance(tests, list) and tests and all(isinstance(test, str) for test in tests)):
        raise RowError("`test_list` must be a list of assert statements")
    # The task alone does not say what to call the function.
    request = f"Answer with one block of Python that passes this test:\n{tests[0]}"
    setup = [*(row.get("test_imports") or ()), row.get("test_setup_code")]
    task = text_of(row, "text" if "prompt" not in row else "prompt")
    return {"prompt": _ask(task, request), "answer": "\n".join(filter(None, [*setup, *tests]))}


def _ultrafeedback(row: Row, seed: int) -> Row:
    return {"instruction": row["instruction"], "completions": row["completions"]}


def _openr1_math(row: Row, seed: int) -> Row:
    request = "Reason inside <think></think>, then give the result inside <answer></answer>."
    return {
        "prompt": _ask(text_of(row, "problem"), request),
        "answer": text_of(row, "answer"),
        "problem_type": row.get("problem_type"),
    }


def _gpqa(row: Row, seed: int) -> Row:
    columns = ["Correct Answer", *(f"Incorrect Answer {number}" for number in (1, 2, 3))]
    random.Random(f"{seed} {row['Question']}").shuffle(columns)  # by question, so that row order does not matter
    choices = "\n".join(
        f"{letter}. {text_of(row, column).strip()}" for letter, column in zip("ABCD", columns, strict=True)
    )
    prompt = _ask(f"{text_of(row, 'Question').strip()}\n\n{choices}", 'End with "Answer: " and one letter.')
    return {"prompt": prompt, "answer": "ABCD"[columns.index("Correct Answer")]}


@dataclass(frozen=True)
class Recipe:
    hub_name: str
    rewrite: Callable[[Row, int], Row]
    configs: tuple[str | None, ...] = (None,)
    task: str = "prompt"
    held_out: float = 0.0  # for data sets with no test split


RECIPES = {
    "gsm8k": Recipe("openai/gsm8k", _gsm8k, ("main",)),
    "math": Recipe("EleutherAI/hendrycks_math", _math, MATH_SUBJECTS),
    "mbpp": Recipe("google-research-datasets/mbpp", _mbpp, ("full",)),
    "ultrafeedback": Recipe("openbmb/UltraFeedback", _ultrafeedback, task="preference", held_out=0.05),
    "openr1-math": Recipe("open-r1/OpenR1-Math-220k", _openr1_math, held_out=0.05),
    "gpqa": Recipe("Idavidrein/gpqa", _gpqa, ("gpqa_diamond",), held_out=0.1),
}


def prepare_recipe(
    name: str,
    output: Path,
    local: str | None = None,
    local_test: str | None = None,
    levels: list[int] | None = None,
    seed: int = 0,
    skip_bad_rows: bool = False,
    encoding: str | None = None,
) -> dict[str, int]:
    """Write `train.jsonl`, and `test.jsonl` if there is such a split. Returns their numbers of rows."""
    if (recipe := RECIPES.get(name.replace("_", "-"))) is None:
        raise InputError(f"There is no recipe `{name}`.{did_you_mean(name, RECIPES)} There are: {', '.join(RECIPES)}.")
    if levels and (name != "math" or not set(levels) <= {1, 2, 3, 4, 5}):
        raise InputError("`levels` is for the math recipe, whose levels are 1 to 5.")
    reader = Reader(recipe.task)
    splits = {
        split: _rewritten(parts, recipe, levels, seed)
        for split, parts in _open(recipe, local, local_test, encoding).items()
    }
    if "test" not in splits and recipe.held_out:
        (splits["train"],), (test,) = hold_out([splits["train"]], reader, recipe.held_out, seed)
        splits |= {"test": test} if test else {}
    counts = {}
    with ExitStack() as files:
        for split, source in splits.items():
            bad_rows = BadRows(skip_bad_rows)
            rows = (row.values | row.columns for row in reader.read(source, bad_rows))
            counts[split] = write_rows(files.enter_context(new_file(output / f"{split}.jsonl")), rows)
            bad_rows.stop_if_malformed(source.name)
            bad_rows.stop_if_too_many(source.name, counts[split] + bad_rows.count)
            bad_rows.warn(source.name, counts[split] + bad_rows.count)
    return counts


def _open(recipe: Recipe, local: str | None, local_test: str | None, encoding: str | None) -> dict[str, list[Source]]:
    def split_of(split: str) -> list[Source]:
        if local:
            return [load_dataset(local, split=split if Path(local).is_dir() else None, encoding=encoding)]
        return [
            load_dataset(recipe.hub_name, config=config, split=split, encoding=encoding) for config in recipe.configs
        ]

    splits = {"train": split_of("train")}
    if local_test:
        return splits | {"test": [load_dataset(local_test, encoding=encoding)]}
    try:
        return splits | {"test": split_of("test")} if not local or Path(local).is_dir() else splits
    except NoSuchSplit:
        return splits


def _rewritten(parts: list[Source], recipe: Recipe, levels: list[int] | None, seed: int) -> Source:
    def rewrite(raw: Any) -> Any:
        try:
            return recipe.rewrite(raw, seed) if isinstance(raw, dict) else raw
        except KeyError as error:
            return RowError(f"`{error.args[0]}` is missing; {list_columns(raw)}")
        except RowError as error:
            return error

    def rows() -> Iterator[RawRow]:
        for file, number, raw in (row for part in parts for row in part.rows()):
            row = rewrite(raw)
            if not (levels and isinstance(row, dict) and row["level"] not in levels):
                yield file, number, row

    return replace(parts[0], rows=rows)
