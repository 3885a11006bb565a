"""Check a GGUF file in llama.cpp: its prompt tokens, the end of a turn, and its log-probabilities."""

from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from torch import Tensor

from trl_ext.data.messages import Message, say
from trl_ext.errors import InputError
from trl_ext.runs.gguf.server import Server
from trl_ext.runs.probes import EXCHANGES, Probes

REPLY_LENGTH = 200
# Tokenizers differ most on digits, runs of spaces, accents and other scripts.
AWKWARD_TEXT = "It's 1234567.89 in Zürich,  isn't it?\n\n\tif x:  # 東京, Привет 🙂"
DATE = {"date_string": "01 Jan 2000"}
# llama.cpp sets variables of the template that transformers leaves unset. Each row has the options for our side
# and for its side that make up for one, and the warning if the prompts are equal only then.
VARIABLES: list[tuple[dict[str, Any], dict[str, Any], str]] = [
    ({}, {}, ""),
    ({}, {"enable_thinking": False}, "Run llama.cpp with `--reasoning off`, or its prompts differ from training's."),
    (DATE, DATE, "llama.cpp puts today's date in each prompt, where training had the template's own."),
]
TEMPLATE_FIX = "Train with a template that llama.cpp renders alike (`chat_template_path`), or try a newer llama.cpp."


@dataclass(frozen=True)
class Checked:
    """`warnings` go into the model card, so they quote nothing from the model."""

    log_probs: Tensor
    reply: str | None
    warnings: list[str]


def check(server: Server, probes: Probes, stops: list[int]) -> Checked:
    """`stops` are the model's end tokens, and the first of them ends a turn."""
    warnings = check_template(server, probes) if probes.is_chat else []
    _check_tokenizer(server, probes)
    prompt = probes.rows[0][0]
    ignored = [token for token in stops if not server.stops_at(prompt, token)]
    if not stops or stops[0] in ignored:
        raise InputError("llama.cpp does not stop at the token that ends a turn, so the file was not kept.")
    if ignored:
        warnings.append(f"llama.cpp stops at the end of a turn, but not at the model's other end tokens, {ignored}.")
    reply, has_ended = server.reply(prompt, REPLY_LENGTH)
    if reply is None:
        warnings.append("Asked a short question, the model wrote bytes that are not text.")
    elif probes.is_chat and not has_ended:
        warnings.append(f"Asked a short question, the model had not ended its turn after {REPLY_LENGTH} tokens.")
    return Checked(probes.of_server(server.log_probs), reply, warnings)


def conversations(probes: Probes) -> list[list[Message]]:
    """One turn and several, with and without a system prompt, as far as the template takes them."""
    turns = [say(role, text) for pair in EXCHANGES[:3] for role, text in zip(("user", "assistant"), pair, strict=True)]
    openings = [[], [say("system", "Answer in one line.")], probes.with_system([])]
    return [each for opening in openings for end in (1, 3, 5) if probes.takes(each := opening + turns[:end])]


def check_template(server: Server, probes: Probes) -> list[str]:
    tests = conversations(probes)
    for ours, theirs, warning in VARIABLES:
        if all(probes.tokens(messages, **ours) == server.tokens(messages, **theirs) for messages in tests):
            return [warning] if warning else []
    messages = next(messages for messages in tests if probes.tokens(messages) != server.tokens(messages))
    raise _difference(
        "a conversation", probes.tokens(messages), server.tokens(messages), probes.tokenizer, TEMPLATE_FIX
    )


def _check_tokenizer(server: Server, probes: Probes) -> None:
    added = "".join(token.content for token in probes.tokenizer.added_tokens_decoder.values())
    start = server.tokens("") if probes.is_chat else []  # a BOS token, which the template's check has covered
    for text in (AWKWARD_TEXT, added, *(f"{question} {reply}" for question, reply in EXCHANGES)):
        placed = in_place(probes, text)
        ours = (
            start + probes.tokenizer.encode(placed, add_special_tokens=False) if probes.is_chat else probes.tokens(text)
        )
        if ours != (theirs := server.tokens(placed)):
            raise _difference("a text", ours, theirs, probes.tokenizer, "A newer llama.cpp may know this tokenizer.")


def in_place(probes: Probes, text: str) -> str:
    """Text in a conversation follows a special token, and SentencePiece treats that unlike the start of a prompt."""
    return (probes.tokenizer.eos_token or "") + text if probes.is_chat else text


def _difference(what: str, ours: list[int], theirs: list[int], tokenizer: Any, fix: str) -> InputError:
    start = len(commonprefix([ours, theirs]))
    wanted, got = (tokenizer.convert_ids_to_tokens(tokens[start : start + 5]) for tokens in (ours, theirs))
    return InputError(
        f"llama.cpp makes other tokens of {what} than training did, so the file was not kept. "
        f"From token {start} on, it has {got} in place of {wanted}. {fix}"
    )
