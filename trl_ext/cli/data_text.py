"""What `trl-ext data` prints."""

import os
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import IO, Any

from trl_ext.data.examples import CheckedRow
from trl_ext.data.problems import count_rows
from trl_ext.data.prompt_keys import episode_of
from trl_ext.data.shortening import PARTLY_READ
from trl_ext.data.tokenised import is_pair
from trl_ext.errors import printable
from trl_ext.sequences import TokenSequence

GREEN, RESET = "\x1b[30;42m", "\x1b[0m"


def wants_colour(stream: IO[str]) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR")


def describe_audit(report: dict[str, Any]) -> str:
    lines = [*report["faults"], ""] if report["faults"] else []
    if lines and report["faults"] != report["bad_rows"]:
        lines.insert(-1, "`--json` lists every bad row.")
    good, bad = count_rows(report["good_rows"], "good"), len(report["bad_rows"])
    lines.append(f"{report['source']}, for {report['task']}: {good}, {bad:,} bad")
    facts = {}
    if lengths := report.get("lengths"):
        facts[f"Length in {report['unit']}"] = ", ".join(f"{name} {length:,}" for name, length in lengths.items())
    if "rows_cut" in report:
        facts["Truncation"] = f"{report['tokens_cut']:,} tokens from {count_rows(report['rows_cut'])}"
        facts["Tokens that carry loss"] = f"{report['scored_tokens']:,}"
    for key in ("duplicates", "contradictions", "also_in_evaluation"):
        if found := report.get(key):
            examples = "; ".join(found["examples"]).replace(f"{report['source']}, ", "")
            more = "; ..." if found["count"] > len(found["examples"]) else ""
            listed = f" ({examples}{more})" if examples else ""
            facts[key.replace("_", " ").capitalize()] = f"{found['count']:,}{listed}"
    if "longer_answer_wins" in report:
        facts["Longer answer wins"] = f"{report['longer_answer_wins']:.0%} of pairs of unequal length"
    if episodes := report.get("episodes"):
        saved, calls = report["saved_by_sharing"], episodes["calls"] / episodes["count"]
        facts["Episodes"] = (
            f"{episodes['count']:,}, of {calls:.1f} calls on average and {episodes['most_calls']:,} at most"
        )
        gain = f"as separate rows, the calls have {1 / (1 - saved):.1f} times as many"
        facts["Saved by sharing"] = f"{saved:.0%} of {report['unit']}, within episodes; {gain}"
    elif "saved_by_sharing" in report:
        facts["Saved by sharing"] = f"{report['saved_by_sharing']:.0%} of {report['unit']}, within rows"
    if unused := report.get("unused_columns"):
        names = ", ".join(f"`{name}` ({count_rows(count)})" for name, count in unused["rows"].items())
        facts["Columns with no tokens"] = f"{names}. {unused['advice']}".strip()
    lines += [f"  {name + ':':<25}{value}" for name, value in facts.items()]
    for note, count in report.get("notes", {}).items():
        lines.append(f"  In {count_rows(count)}, {note}. The first is {report['first_noted'][note]}.")
    return printable("\n".join(lines))


def show_rows(rows: list[tuple[CheckedRow, Any]], tokenizer: Any, colour: bool) -> str:
    blocks = [f"Tokens that carry loss are {_mark('marked like this', colour)}."]
    for row, encoded in rows:
        for title, sequence in zip(titles_of(row, encoded), encoded.sequences, strict=True):
            at_least = "at least " if PARTLY_READ in encoded.notes else ""
            cut = f"; {at_least}{encoded.tokens_cut:,} cut from the row" if encoded.tokens_cut else ""
            heading = printable(", ".join(filter(None, (row.where, title))))
            counts = f"{len(sequence):,} tokens, {sequence.num_scored:,} with loss{cut}"
            blocks.append(f"--- {heading} ({counts})\n{_show_tokens(sequence, tokenizer, colour)}")
        if "answer" in row.values:
            blocks.append(printable(f"answer: {row.values['answer']}"))
        blocks += [f"Note: {note}." for note in sorted(encoded.notes)]
    return "\n\n".join(blocks)


def titles_of(row: CheckedRow, encoded: Any) -> list[str]:
    """A title for each sequence of an encoded row, such as `chosen` and `rejected`."""
    if "completions" in row.values:
        return [f"score {score:g}" for score in row.values["numbers"]]
    if is_pair(row.values):
        return ["chosen", "rejected"]
    label = f"label {str(row.values['label']).lower()}" if "label" in row.values else ""
    if episode := episode_of(row.values):
        label = ", ".join(filter(None, (f"episode {episode}", label)))
    if len(encoded.sequences) > 1:
        return [f"branch {number + 1}" for number in range(len(encoded.sequences))]
    return [label]


def token_runs(sequence: TokenSequence, tokenizer: Any) -> Iterator[tuple[str, bool]]:
    """Yield the sequence's text in runs, each with whether it carries loss.

    Growing prefixes are decoded, because a run that is decoded alone may lose its leading space.
    """
    end = done = 0
    for (is_scored, summary), run in groupby(zip(sequence.scored, _summaries(sequence), strict=True)):
        end += len(list(run))
        text = tokenizer.decode(sequence.tokens[:end], clean_up_tokenization_spaces=False)
        text = text if end == len(sequence) else text.rstrip("\ufffd")  # a character that the next run completes
        yield summary or text[done:], bool(is_scored)
        done = len(text)


def _summaries(sequence: TokenSequence) -> list[str]:
    """For each token, a short description of the image or clip that it belongs to, or "" for a text token."""
    summaries = [""] * len(sequence)
    for number, (start, end, item) in enumerate(sequence.media, 1):
        first, second = item.shape
        size = f"{first}x{second}" if item.kind == "image" else f"{first / second:.1f} s"
        name = number if item.is_a_copy else f"{number}, {Path(item.path).name}"
        summaries[start:end] = [f"[{item.kind} {name}: {size}, {end - start:,} tokens]"] * (end - start)
    return summaries


def _show_tokens(sequence: TokenSequence, tokenizer: Any, colour: bool) -> str:
    parts = []
    for text, is_scored in token_runs(sequence, tokenizer):
        piece = printable(text).replace("⟦", "\\u27e6").replace("⟧", "\\u27e7")  # data must not pass for marks
        parts.append(_mark(piece, colour) if is_scored else piece)
    return "".join(parts)


def _mark(text: str, colour: bool) -> str:
    return GREEN + text.replace("\n", f"↵{RESET}\n{GREEN}") + RESET if colour else f"⟦{text}⟧"
