"""Recognise the layouts that data comes in, and rewrite rows with TRL's field names.

Each function in `LAYOUTS` rewrites the rows that it recognises and leaves others alone.
"""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from trl_ext.data.columns import ALIASES, Columns, renamed
from trl_ext.data.dialects import read_messages, read_text, read_transcript
from trl_ext.data.logs import ID_NAMES, is_call, read_call
from trl_ext.data.messages import from_json, say, without_nulls
from trl_ext.data.problems import RowError, UnusableRow, describe
from trl_ext.data.unused import PARTS_OF_A_PROMPT, is_filled, misspelt_field
from trl_ext.errors import warn_once

Row = dict[str, Any]

MESSAGES_IN_A_CELL = re.compile(r"""\s*\[?\s*\{\s*(["'])(role|from|content|value)\1\s*:""")
ANSWER_NAMES = frozenset(("completion", "answer", *ALIASES["completion"]))
PROMPT_AND_ANSWER_NAMES = ANSWER_NAMES | {"prompt", "instruction", *ALIASES["prompt"], *ALIASES["messages"]}
OTHER_NAMES = frozenset(name for names in ALIASES.values() for name in names)
# Columns that are a prompt and its answer only where they come together, in Axolotl's and Gemini's files.
PROMPT_AND_ANSWER = (
    ("message_1", "message_2"),
    ("article", "summary"),
    ("prompt", "generation"),
    ("instruction", "revision"),
    ("text_input", "output"),
    ("input_text", "output_text"),
)
ASKING = ("system", "developer", "user")


@dataclass(frozen=True)
class Purpose:
    """What is known beside the row: the task, and what the user and the source's first rows say."""

    task: str | None  # `None` while it is being guessed
    mapped: frozenset[str] = frozenset()  # fields that the user has named a column for
    has_history: bool = False
    has_only_replies: bool = False
    keeps_lists: bool = False

    @classmethod
    def of(cls, task: str | None, columns: Columns, first_rows: list[Any]) -> Self:
        rows = []
        for raw in first_rows:
            with suppress(RowError):
                rows += [renamed(dict(raw), columns)] if isinstance(raw, Mapping) else []
        has_history = any(_is_history(row.get("history")) for row in rows)
        return cls(task, frozenset(name for name, _ in columns), has_history, all(map(_is_lone_reply, rows)))


def rewrite(row: Row, purpose: Purpose) -> None:
    for layout in LAYOUTS:
        layout(row, purpose)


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


def ends_with_a_question(turns: Any) -> bool:
    with suppress(RowError):
        return [message["role"] for message in read_messages(turns, "messages")[-1:]] == ["user"]
    return False


def _not_supported(row: Row, purpose: Purpose) -> None:
    """Name the layouts that would otherwise be misread, or be refused for a fault that they do not have."""
    if "completions" in row and "labels" in row and "scores" not in row and purpose.task != "prompt":
        raise RowError("its `completions` are steps with `labels`, for a process reward model, which is not supported")
    if "objects" in row and is_filled(row["objects"]) and re.search("<bbox>|<ref-object>", str(row.get("messages"))):
        raise RowError("its `objects` are not filled in for `<bbox>` and `<ref-object>`; write them into the text")


def check_one_prompt(row: Row) -> None:
    """ms-swift lets a pair's rejected side have media and tools of its own. Call this before the media are taken."""
    for name in ("images", "audios", "videos", "tools"):
        if is_filled(other := row.pop(f"rejected_{name}", None)) and other != row.get(name):
            raise RowError(f"`rejected_{name}` differs from `{name}`, and both answers of a pair must have one prompt")


def _logged_call(row: Row, purpose: Purpose) -> None:
    if not is_call(row):
        return
    row.update({name: value for name, value in read_call(row).items() if value or name in ("prompt", "completion")})
    for name in ("request", "response", *ID_NAMES):
        row.pop(name, None)
    if purpose.task == "unpaired" and not is_filled(row.get("label")):
        if not (field := _only_one(row, "score", ("score", "reward"))) or not is_filled(row[field]):
            raise RowError("it has no `label`; give one to this call, or to any call with its `episode_id`")
        if (score := number_of(row.pop(field), field)) not in (1, 0, -1):
            raise RowError(f"`{field}` is {score:g}, which is not clearly good or bad; add a `label` of true or false")
        row["label"] = score == 1


def _gemini(row: Row, purpose: Purpose) -> None:
    """`contents` is also a common name for a column of plain text."""
    if "contents" not in row or row.keys() & {"messages", "prompt"}:
        return
    turns = _object(row["contents"])
    if isinstance(turns, list) and turns and isinstance(turns[0], dict) and "parts" in turns[0]:
        row["messages"] = row.pop("contents")


def _turns_in_twos(row: Row, purpose: Purpose) -> None:
    """Read ms-swift's ShareGPT, in which each item is a question with its answer."""
    for name in ALIASES["messages"]:
        items = _object(row.get(name))
        if isinstance(items, list) and items and all(isinstance(item, dict) and "human" in item for item in items):
            row[name] = [say(who, text) for item in items for who, text in _question_first(item) if text is not None]


def _question_first(exchange: Row) -> list[tuple[str, Any]]:
    return sorted(exchange.items(), key=lambda turn: (turn[0] != "system", turn[0] != "human"))


def _lone_reply(row: Row, purpose: Purpose) -> None:
    """Read ms-swift's text for pre-training. Among conversations, such a row is one that has lost its question."""
    if purpose.has_only_replies and purpose.task in ("sft", "text") and _is_lone_reply(row):
        row["text"] = _object(row.pop("messages"))[0]["content"]


def _is_lone_reply(row: Row) -> bool:
    turns = _object(row.get("messages"))
    if not (isinstance(turns, list) and len(turns) == 1 and isinstance(turns[0], dict)):
        return False
    reply = without_nulls(turns[0])
    return isinstance(reply.get("content"), str) and reply == say("assistant", reply["content"])


def _bedrock_preference(row: Row, purpose: Purpose) -> None:
    """The last turn has `candidates` in place of its content."""
    turns = row.get("messages")
    if not (isinstance(turns, list) and turns and isinstance(turns[-1], dict) and turns[-1].get("candidates")):
        return
    candidates = turns[-1]["candidates"]
    are_objects = isinstance(candidates, list) and all(isinstance(candidate, dict) for candidate in candidates)
    labels = [str(candidate.get("preferenceLabel")) for candidate in candidates] if are_objects else []
    if sorted(labels) != ["non-preferred", "preferred"]:
        raise RowError("`candidates` must be two objects, whose `preferenceLabel` is preferred and non-preferred")
    row["prompt"] = row.pop("messages")[:-1]
    for side, label in (("chosen", "preferred"), ("rejected", "non-preferred")):
        row[side] = [say("assistant", candidates[labels.index(label)].get("content"))]


def _ranked_answers(row: Row, purpose: Purpose) -> None:
    """Read Nectar's `answers`, of which rank 1 is the best."""
    answers = row.get("answers")
    if purpose.task in ("sft", "prompt") or not isinstance(answers, list) or row.keys() & {"chosen", "completions"}:
        return
    if answers and all(isinstance(item, dict) and item.keys() >= {"answer", "rank"} for item in answers):
        row["scores"] = [-number_of(item["rank"], "rank") for item in answers]
        row["completions"] = [item["answer"] for item in row.pop("answers")]


def _columns_in_twos(row: Row, purpose: Purpose) -> None:
    if purpose.task not in (None, "sft", "unpaired", "scored") or "messages" in row or "completion" in row:
        return
    for asked, answer in PROMPT_AND_ANSWER:
        if asked in row and answer in row and (row.keys() - {asked, answer}).isdisjoint(PROMPT_AND_ANSWER_NAMES):
            row["instruction" if asked == "instruction" else "prompt"] = row.pop(asked)
            row["output"] = row.pop(answer)
            return


def _query_with_history(row: Row, purpose: Purpose) -> None:
    """Read ms-swift's `query` as Alpaca's instruction, if the file has earlier turns to put before it."""
    if not purpose.has_history or row.keys() & {"instruction", "messages", "prompt", "context"}:
        return
    if name := _only_one(row, "prompt", ALIASES["prompt"]):
        row["instruction"] = row.pop(name)


def _is_history(cell: Any) -> bool:
    turns = _object(cell)
    return isinstance(turns, list) and bool(turns) and all(isinstance(turn, list) and len(turn) == 2 for turn in turns)


def _tools_by_other_names(row: Row, purpose: Purpose) -> None:
    """Read Bedrock's `toolConfig` and OpenAI's earlier `functions` as `tools`."""
    if row.get("tools") is not None or "messages" not in row:
        return
    if isinstance(row.get("toolConfig"), dict) and "tools" in row["toolConfig"]:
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
    if purpose.task and isinstance(reward := _object(row.get("reward_model")), dict) and "ground_truth" in reward:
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


def _prompt_within_completion(row: Row, purpose: Purpose) -> None:
    """Read Axolotl's rows for KTO whose `completion` is the whole conversation, or follows the turns in `chosen`."""
    if "prompt" in row or "messages" in row or "rejected" in row or not isinstance(row.get("completion"), list):
        return
    messages = read_messages(row["completion"], "completion")
    if messages and messages[0]["role"] in ASKING:
        row["prompt"], row["completion"] = messages[:-1], messages[-1:]
    elif isinstance(row.get("chosen"), list) and ends_with_a_question(row["chosen"]):
        row["prompt"] = row.pop("chosen")


def _legacy_pair_ids(row: Row, purpose: Purpose) -> None:
    if "chosen_input_ids" in row and "rejected_input_ids" in row and "chosen_ids" not in row:
        row["chosen_ids"], row["rejected_ids"] = row.pop("chosen_input_ids"), row.pop("rejected_input_ids")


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
    if purpose.task not in ("preference", "ranking") or "completions" not in row:
        return
    if "chosen" in row and not (purpose.keeps_lists and is_filled(row["completions"])):
        return
    candidates, scores = take_candidates(row)
    if purpose.keeps_lists:
        row["completions"], row["scores"] = candidates, scores
    elif len(candidates) > 2:
        warn_once("Only the best and the worst of a row's answers are used. `ranked_lists=all_pairs` trains on all.")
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
    """A cell that holds a structure as JSON, parsed. Any other is returned as it is."""
    if isinstance(cell, str) and cell.startswith(("{", "[")):
        with suppress(RowError):
            return from_json(cell, "a cell")
    return cell


def _first(values: Row, names: tuple[str, ...]) -> Any:
    return next((values[name] for name in names if values.get(name) is not None), None)


LAYOUTS: list[Callable[[Row, Purpose], None]] = [
    _not_supported,
    _logged_call,
    _gemini,
    _turns_in_twos,
    _lone_reply,
    _tools_by_other_names,
    _bedrock_preference,
    _ranked_answers,
    _openai_preference,
    _verl,
    _self_instruct,
    _columns_in_twos,
    _query_with_history,
    _alpaca,
    _conversation_then_answer,
    _other_names,
    _system_in_parts,
    _messages_in_cells,
    _rejected_beside_messages,
    _transcripts,
    _prompt_within_completion,
    _legacy_pair_ids,
    _misspelt_prompt,
    _scored_candidates,
]
