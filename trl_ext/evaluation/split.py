"""The one split that all runs of a comparison share, as files."""

import filecmp
from pathlib import Path

from trl_ext.data.convert import checked_rows, new_file, write_rows
from trl_ext.data.examples import guess_task
from trl_ext.data.holdout import prompt_key
from trl_ext.data.layouts import Row
from trl_ext.data.problems import BadRows, count_rows
from trl_ext.data.sources import Source
from trl_ext.errors import InputError, logger


def write_split(train: Source, test: Source | None, share: float, folder: Path, skip_bad_rows: bool) -> str:
    """Writes `train.jsonl` and `test.jsonl`, and for supervised methods `good.jsonl`. Returns the data's task."""
    task = guess_task(train)
    rows = _read(train, task, skip_bad_rows)
    if test is None:
        keys = sorted({prompt_key(row) for row in rows})
        if len(keys) < 2:
            raise InputError("All rows have one prompt, so none can be held out.")
        held = set(keys[: min(len(keys) - 1, max(1, round(share * len(keys))))])
        parts = {"train": [it for it in rows if prompt_key(it) not in held]}
        parts["test"] = [it for it in rows if prompt_key(it) in held]
    else:
        parts = {"train": rows, "test": _read(test, guess_task(test), skip_bad_rows)}
        seen = set(map(prompt_key, rows))
        if leaked := sum(prompt_key(row) in seen for row in parts["test"]):
            logger.warning(f"The prompt of {count_rows(leaked, 'evaluation')} is also trained on.")
    if task in ("preference", "unpaired"):
        parts["good"] = [_good_answer(row) for row in parts["train"] if row.get("label", True)]
    for name, part in parts.items():
        path, draft = folder / f"{name}.jsonl", folder / f".{name}.new"
        with new_file(draft) as file:
            write_rows(file, part)
        if path.exists() and not filecmp.cmp(path, draft, shallow=False):
            draft.unlink()
            raise InputError(f"{folder.parent} holds a comparison on other rows. Choose another `output_dir`.")
        draft.replace(path)
    logger.info(f"Training on {count_rows(len(parts['train']))}, and measuring on {len(parts['test']):,}.")
    return task


def _read(source: Source, task: str, skip_bad_rows: bool) -> list[Row]:
    bad_rows = BadRows(skip_bad_rows)
    rows = [row.values | row.columns for row in checked_rows(task, source, bad_rows)]
    bad_rows.judge(source.name, len(rows) + bad_rows.count)
    return rows


def _good_answer(row: Row) -> Row:
    kept = {name: row[name] for name in ("prompt", "tools", "chat_template_kwargs") if name in row}
    return kept | {"completion": row["chosen" if "chosen" in row else "completion"]}
