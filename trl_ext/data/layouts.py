"""Recognise the layouts that data comes in, and rewrite rows with TRL's field names.

Each function in `LAYOUTS` rewrites the rows that it recognises and leaves others alone.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trl_ext.data.columns import ALIASES
from trl_ext.data.dialects import read_messages, read_text, read_transcript
from trl_ext.data.messages import from_json, say
from trl_ext.data.problems import RowError, UnusableRow, describe
from trl_ext.data.unused import PARTS_OF_A_PROMPT, is_filled, misspelt_field

Row = dict[str, Any]

MESSAGES_IN_A_CELL = re.compile(r"""\s*\[?\s*\{\s*(["'])(role|from|content|value)\1\s*:""")
ANSWER_NAMES = frozenset(("completion", "answer", *ALIASES["completion"]))
OTHER_NAMES = frozenset(name for names in ALIASES.values() for name in names)


@dataclass(frozen=True)
class Purpose:
    task: str
    mapped: frozenset[str] = frozenset()  # fields that the user has named a column for


def text_of(row: Row, field: str) -> str:
    if not isinstance(row[field], str):
        raise RowError(f"`{field}` is {describe(row[field])}; make it text")
    return row[field]


def number_of(value: Any, field: str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise RowError(f"`{field}` is {value!r:.40}; make it a number such as 0.5")


def holds_gemini_turns(row: Any) -> bool:
    """Whether `contents` holds Gemini's turns. It is also a common name for a column of plain text."""
    turns = row.get("contents")
    return isinstance(turns, list) and bool(turns) and isinstance(turns[0], dict) and "parts" in turns[0]


def _gemini(row: Row, purpose: Purpose) -> None:
    if "contents" in row and holds_gemini_turns(row) and not row.keys() & {"messages", "prompt"}:
        row["messages"] = row.pop("contents")


def _tools_by_other_names(row: Row, purpose: Purpose) -> None:
    """Read Bedrock's `toolConfig` and OpenAI's earlier `functions` as `tools`."""
    if row.get("tools") is not None or "messages" not in row:
        return
    if isinstance(row.get("toolConfig"), dict):
        row["tools"] = row.pop("toolConfig").get("tools")
    elif isinstance(functions := row.get("functions"), list) and all(isinstance(tool, dict) for tool in functions):
        row["tools"] = [{"type": "function", "function": function} for function in row.pop("functions")]


def _self_instruct(row: Row, purpose: Purpose) -> None:
    if "instances" not in row or "instruction" not in row or not row.keys().isdisjoint(("prompt", *ANSWER_NAMES)):
        return
    instances = from_json(row.pop("instances"), "instances")
    if not (isinstance(instances, list) and len(instances) == 1 and isinstance(instances[0], dict)):
        raise RowError("`instances` must hold one object with `input` and `output`; give each instance its own row")
    row.update(instances[0])


def _openai_preference(row: Row, purpose: Purpose) -> None:
    if "preferred_output" in row and isinstance(request := _object(row.get("input")), dict) and "messages" in request:
        del row["input"]
        row["prompt"], row["tools"] = request["messages"], request.get("tools")


def _verl(row: Row, purpose: Purpose) -> None:
    if isinstance(reward := _object(row.get("reward_model")), dict) and "ground_truth" in reward:
        row.setdefault("answer", reward["ground_truth"])


def _alpaca(row: Row, purpose: Purpose) -> None:
    if "instruction" not in row or "messages" in row or "prompt" in row:
        return
    parts = [text_of(row, "instruction")]
    parts += [text_of(row, field) for field in ("input", "context") if row.get(field) not in (None, "")]
    history = from_json(row.get("history") or [], "history")
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise RowError("`history` must be a list of [question, answer] pairs")
    earlier = [say(role, text) for turn in history for role, text in zip(("user", "assistant"), turn, strict=True)]
    row["prompt"] = [*earlier, say("user", "\n\n".join(filter(None, parts)))]
    for field in ("instruction", "input", "context", "history"):
        row.pop(field, None)
    if purpose.task != "sft" or is_filled(row.get("completion")):
        return
    if answer := _only_one(row, "completion", ("output", "response")):
        if row[answer] is not None and not text_of(row, answer).strip():
            raise UnusableRow(f"`{answer}` is empty")
        row["messages"] = [*row.pop("prompt"), say("assistant", text_of(row, answer))]
        del row[answer]


def _conversation_then_answer(row: Row, purpose: Purpose) -> None:
    """A conversation that ends with a question is the prompt of an answer in another column."""
    if purpose.task not in ("sft", "unpaired", "scored") or "prompt" in row or ANSWER_NAMES.isdisjoint(row):
        return
    for name in ("messages", *ALIASES["messages"]):
        if row.get(name) and (messages := read_messages(row[name], name)) and messages[-1]["role"] != "assistant":
            row["prompt"] = messages
            del row[name]


def _other_names(row: Row, purpose: Purpose) -> None:
    needs_completion = purpose.task in ("sft", "unpaired", "scored")
    # A prompt and its answers that stand under TRL's own names are meant as they are.
    is_explicit = "prompt" in row and ("completion" in row or "chosen" in row or purpose.task == "prompt")
    if not OTHER_NAMES.isdisjoint(row):
        for field, names in ALIASES.items():
            is_wanted = needs_completion or field != "completion"
            if field in ("prompt", "completion") and "messages" in row:
                is_wanted = False
            if field == "messages" and is_explicit:
                is_wanted = False
            if field == "completion":
                names += ("answer",)
            if is_wanted and field not in row and (name := _only_one(row, field, names)):
                row[field] = row.pop(name)
    elif needs_completion and "answer" in row and not row.keys() & {"completion", "messages"}:
        row["completion"] = row.pop("answer")
    # Beside a prompt of messages, the other columns are meant for the rewards.
    is_explicit |= purpose.task == "prompt" and isinstance(row.get("prompt"), list)
    if "prompt" in row and "messages" not in row and "prompt" not in purpose.mapped and not is_explicit:
        for name in PARTS_OF_A_PROMPT:
            if row.get(name) not in (None, "") and str(row[name]) not in str(row["prompt"]):
                raise RowError(
                    f"it is unclear whether `{name}` is part of the prompt; join the two with `--columns "
                    f"instruction=FIRST,input=SECOND`, or leave `{name}` out with `--columns prompt=YOUR_PROMPT_COLUMN`"
                )


def _system_in_parts(row: Row, purpose: Purpose) -> None:
    system = row.get("system")
    if isinstance(system, dict) and "parts" in system:
        system = system["parts"]
    if isinstance(system, list):
        row["system"] = read_text(system, "`system`")


def _rejected_beside_messages(row: Row, purpose: Purpose) -> None:
    """Read ms-swift's pairs, in which `messages` ends with the chosen answer."""
    if purpose.task not in ("preference", "ranking") or "chosen" in row or not row.keys() >= {"messages", "rejected"}:
        return
    messages = read_messages(row.pop("messages"), "messages")
    rejected = row["rejected"]
    rejected = [say("assistant", rejected)] if isinstance(rejected, str) else read_messages(rejected, "rejected")
    row["rejected"] = rejected
    if rejected and rejected[0]["role"] != "assistant":
        row["chosen"] = messages
    else:
        asked = max((number for number, message in enumerate(messages, 1) if message["role"] == "user"), default=0)
        row["prompt"], row["chosen"] = messages[:asked], messages[asked:]


def _misspelt_prompt(row: Row, purpose: Purpose) -> None:
    """Refuse a misspelt `prompt` column. Otherwise the answers' common start would be taken for the prompt."""
    if "prompt" in row or "messages" in row or not isinstance(row.get("chosen"), str):
        return
    for name, value in row.items():
        if misspelt_field(name) in ("prompt", "instruction") and is_filled(value):
            raise RowError(f"it has `{name}` and no `prompt`; rename it, or use `--columns prompt={name}`")


def _messages_in_cells(row: Row, purpose: Purpose) -> None:
    for field in ("prompt", "completion", "chosen", "rejected"):
        if isinstance(cell := row.get(field), str) and (start := MESSAGES_IN_A_CELL.match(cell)):
            if start[1] == "'" and "'role':" in cell and "'content':" in cell:
                raise RowError(f"`{field}` holds messages as Python prints them; write the cell with `json.dumps`")
            try:
                row[field] = read_messages(cell, field)
            except RowError:
                if '"role"' in cell and '"content"' in cell:
                    raise  # otherwise it is an answer that merely starts like a message


def _transcripts(row: Row, purpose: Purpose) -> None:
    if "prompt" not in row and all(
        isinstance(row.get(side), str) and row[side].lstrip().startswith("Human:") for side in ("chosen", "rejected")
    ):
        row["chosen"], row["rejected"] = read_transcript(row["chosen"]), read_transcript(row["rejected"])


def take_candidates(row: Row) -> tuple[list[Any], list[float]]:
    """Remove `completions` and their `scores` from a row, and return them."""
    candidates, scores = (from_json(row.pop(field, None), field) for field in ("completions", "scores"))
    if not isinstance(candidates, list):
        raise RowError(f"`completions` is {describe(candidates)}; make it a list")
    if scores is None and all(isinstance(candidate, dict) for candidate in candidates):
        scores = [_first(candidate, ("overall_score", "score", "reward")) for candidate in candidates]
        candidates = [_first(candidate, ("response", "completion", "text", "content")) for candidate in candidates]
    if not isinstance(scores, list) or len(scores) != len(candidates):
        raise RowError("`scores` must be a list with a number for each of `completions`")
    return candidates, [number_of(score, "scores") for score in scores]


def _scored_candidates(row: Row, purpose: Purpose) -> None:
    """Pair the best of several scored answers with the worst, as in the original UltraFeedback."""
    if purpose.task not in ("preference", "ranking") or "completions" not in row or "chosen" in row:
        return
    candidates, scores = take_candidates(row)
    if len(set(scores)) < 2:
        raise UnusableRow("no two of its `completions` differ in score, so there is nothing to prefer")
    for side, score in (("chosen", max(scores)), ("rejected", min(scores))):
        row[side], row[f"score_{side}"] = candidates[scores.index(score)], score


def _only_one(row: Row, field: str, names: tuple[str, ...]) -> str | None:
    """Which of `names` the row has for `field`. It is an error if several are filled."""
    present = [name for name in names if name in row]
    filled = [name for name in present if row[name] not in (None, "")]
    if len(filled) > 1:
        raise RowError(
            f"`{filled[0]}` and `{filled[1]}` could be the `{field}`; pick with `--columns {field}={filled[0]}`"
        )
    return next(iter(filled or present), None)


def _object(cell: Any) -> Any:
    return from_json(cell, "a cell") if isinstance(cell, str) and cell.startswith('{"') else cell


def _first(values: Row, names: tuple[str, ...]) -> Any:
    return next((values[name] for name in names if values.get(name) is not None), None)


LAYOUTS: list[Callable[[Row, Purpose], None]] = [
    _gemini,
    _tools_by_other_names,
    _openai_preference,
    _verl,
    _self_instruct,
    _alpaca,
    _conversation_then_answer,
    _other_names,
    _system_in_parts,
    _messages_in_cells,
    _rejected_beside_messages,
    _transcripts,
    _misspelt_prompt,
    _scored_candidates,
]
