"""`trl-ext data convert`, `check`, `show` and `prepare`."""

import json
import sys
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from trl_ext.cli import data_text
from trl_ext.cli.flags import leading, options_of, parse
from trl_ext.cli.reading import Reading
from trl_ext.data.audit import audit
from trl_ext.data.convert import checked_rows, convert
from trl_ext.data.outputs import check_apart, drafted
from trl_ext.data.problems import BadRows, count_rows
from trl_ext.data.recipes import RECIPES, prepare_recipe
from trl_ext.data.sources import Source, has_splits, load_dataset
from trl_ext.data.split_names import NoSuchSplit
from trl_ext.errors import InputError, did_you_mean
from trl_ext.media.processing import tokenizer_of
from trl_ext.options import option, required, take
from trl_ext.trainers.ranked import BEST_WORST, MODES, list_option


@dataclass
class Listing(Reading):
    ranked_lists: str = list_option()

    @property
    def keeps_lists(self) -> bool:
        return self.ranked_lists != BEST_WORST

    def open(self, name: str) -> tuple[Source, str]:
        if self.ranked_lists not in MODES:
            raise InputError(f"`--ranked_lists` must be one of {', '.join(MODES)}.")
        source, task = super().open(name)
        if self.keeps_lists and task != "preference":
            raise InputError("`--ranked_lists` needs `--task preference`.")
        return source, task


@dataclass
class Tokenising(Listing):
    model: str | None = option(None, "The model whose tokenizer and chat template to use.")
    max_length: int | None = option(1024, "As in training. Needs --model.")
    assistant_only_loss: bool = option(False, "As in training.")
    completion_only_loss: bool | None = option(None, "As in training.")
    chat_template_path: str | None = option(None, "A .jinja file, or the name of one of TRL's templates.")
    system_prompt: str | None = option(None, "As in training.")
    trust_remote_code: bool = option(False, "Run code that comes with the tokenizer.")

    def encoder(self) -> Any:
        if self.model is None:
            for name in Tokenising.__annotations__:
                if getattr(self, name) != getattr(Tokenising, name):
                    raise InputError(f"`--{name}` needs `--model`.")
            return None
        if self.max_length is not None and self.max_length < 2:
            raise InputError("`--max_length` must be at least 2.")
        from trl_ext.data.encoding import Encoder, EncodingOptions
        from trl_ext.models.tokenizing import load_processing_class, read_chat_template, template_of_trl

        processing_class = load_processing_class(self.model, {"trust_remote_code": self.trust_remote_code})
        if path := self.chat_template_path:
            tokenizer_of(processing_class).chat_template = read_chat_template(template_of_trl(path) or path)
        return Encoder(processing_class, EncodingOptions(**take(EncodingOptions, vars(self))))


@dataclass
class Convert(Listing):
    """Write the examples in TRL's layout. Also turns scored candidates into pairs, and pairs into unpaired rows."""

    output: str = required("The .jsonl file to write.")
    overwrite: bool = option(False, "Replace a file of that name with other content.")
    skip_bad_rows: bool = option(False, "Leave out and name bad rows, instead of stopping.")
    json: bool = option(False, "Print the result as JSON.")

    def run(self, name: str) -> None:
        output = Path(self.output).expanduser()
        if output.suffix.lower() != ".jsonl" or output.is_dir():
            raise InputError("`--output` must be a file name that ends in .jsonl.")
        check_apart(output, name)
        source, task = self.open(name)
        with drafted(output.parent, self.overwrite) as draft:
            rows = convert(source, task, draft / output.name, self.skip_bad_rows, self.keeps_lists)
        result = {"output": str(output), "task": task, "rows": rows}
        print(json.dumps(result) if self.json else f"Wrote {count_rows(rows)} to {output}.")


@dataclass
class Check(Tokenising):
    """Find every bad row, and report lengths, duplicates and contradictions. Exits with 2 if a row is bad."""

    eval_file: str | None = option(None, "Evaluation data, to look for prompts that are in both.")
    json: bool = option(False, "Print the report as JSON.")

    def run(self, name: str) -> None:
        source, task = self.open(name)
        evaluation = self._open_evaluation(self.eval_file) if self.eval_file else None
        report = audit(source, task, self.encoder(), evaluation, self.keeps_lists)
        print(json.dumps(report) if self.json else data_text.describe_audit(report))
        if bad_rows := report["bad_rows"]:
            raise InputError(f"{name} has {count_rows(len(bad_rows), 'bad')}. The first is {bad_rows[0]}")

    def _open_evaluation(self, name: str) -> Source:
        with suppress(NoSuchSplit):
            if has_splits(name):
                return load_dataset(name, split="test", columns=self.columns, encoding=self.encoding)
        return load_dataset(name, columns=self.columns, encoding=self.encoding)


@dataclass
class Show(Tokenising):
    """Print rows as the trainer will see them, with the tokens that carry loss marked."""

    rows: int = option(3, "How many rows to print.")
    start: int = option(1, "The number of the first.")

    def run(self, name: str) -> None:
        if self.model is None or self.rows < 1 or self.start < 1:
            raise InputError("`--model` is required, and `--rows` and `--start` must be positive.")
        (source, task), encoder, bad_rows = self.open(name), self.encoder(), BadRows()
        rows = (row for row in checked_rows(task, source, bad_rows, self.keeps_lists) if row.number >= self.start)
        shown = list(encoder.encode_each(islice(rows, self.rows), bad_rows))
        if shown:
            print(data_text.show_rows(shown, encoder.tokenizer, data_text.wants_colour(sys.stdout)))
        elif not bad_rows.count:
            raise InputError(f"{name} has no row {self.start}.")
        bad_rows.stop_if_any(name, len(shown), advice="`trl-ext data check` lists all bad rows.")


@dataclass
class Prepare:
    """Write a well-known data set as train.jsonl and test.jsonl."""

    output: str | None = option(None, "The folder to write to. By default data/NAME.")
    overwrite: bool = option(False, "Replace a train.jsonl or test.jsonl with other content.")
    source: str | None = option(None, "A local copy to read instead of the Hub: a file, a folder or a glob.")
    test_source: str | None = option(None, "A local copy of the test split, if --source does not hold it.")
    encoding: str | None = option(None, "Of local copies that are not UTF-8, such as cp1250. None detects it.")
    levels: list[int] | None = option(None, "For math: the levels to keep, from 1 to 5.")
    seed: int = option(0, "For the order of GPQA's choices, and for holding rows out.")
    skip_bad_rows: bool = option(False, "Leave out and name bad rows, however many.")
    json: bool = option(False, "Print the result as JSON.")

    def run(self, name: str) -> None:
        output = Path(self.output or f"data/{name}").expanduser()
        for given in filter(None, (self.source, self.test_source)):
            for file in ("train.jsonl", "test.jsonl"):
                check_apart(output / file, given)
        with drafted(output, self.overwrite) as draft:
            counts = prepare_recipe(
                name, draft, self.source, self.test_source, self.levels, self.seed, self.skip_bad_rows, self.encoding
            )
        lines = (f"Wrote {count_rows(rows)} to {output / split}.jsonl." for split, rows in counts.items())
        print(json.dumps({"output": str(output), "rows": counts}) if self.json else "\n".join(lines))


COMMANDS: dict[str, Any] = {"convert": Convert, "check": Check, "show": Show, "prepare": Prepare}


def main(argv: list[str]) -> None:
    name, *words = argv or ["--help"]
    if name in ("-h", "--help"):
        lines = (f"  {name:<10}{command.__doc__}" for name, command in COMMANDS.items())
        print("usage: trl-ext data COMMAND FILE [OPTIONS]\n\n" + "\n".join(lines))
        return
    if name not in COMMANDS:
        raise InputError(f"There is no command `data {name}`.{did_you_mean(name, COMMANDS)} See `trl-ext data --help`.")
    command, subject = COMMANDS[name], f"{{{','.join(RECIPES)}}}" if name == "prepare" else "FILE"
    usage = f"trl-ext data {name} {subject}"
    target, words = leading(words, "the recipe" if name == "prepare" else "the data", usage)
    if words and not words[0].startswith("-"):
        raise InputError("Give one file, a folder, or a glob in quotes.")
    values = parse({name: options_of(command)}, words, usage, command.__doc__ or "")
    command(**values).run(target)
