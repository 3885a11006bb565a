"""Under every chat template that TRL ships, each part of a row reaches the tokens or is named."""

import random
import re
from pathlib import Path

import pytest
import trl

from tests.reading import checked
from tests.text import assistant, tiny_tokenizer, user
from trl_ext.data.encoding import Encoder, EncodingOptions
from trl_ext.data.problems import RowError

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
TAG = re.compile(r"<[|｜][^<>\s'{}]{1,40}>|<\w+\|>|</?(?:s|think|\w+_of_\w+)>|\[/?[A-Z_]{4,}\]")
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Gives it.", "parameters": PARAMETERS}}]


def tokenizer_for(name):
    source = (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer = tiny_tokenizer(source)
    tokenizer.add_tokens(sorted(set(TAG.findall(source))), special_tokens=True)
    return tokenizer


def calling(words, arguments, **fields):
    call = {"id": "abc123xyz", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    return assistant(words, tool_calls=[call], **fields)


def random_row(rng):
    """And its words, each under the text by which a note may name it, and those that must and must not carry loss."""
    words, trained, untrained = {}, [], []

    def word(named_as="no note may", among=None):
        words[new := f"w{len(words)}z"] = named_as
        if among is not None:
            among.append(new)
        return new

    def switch():
        return (untrained, {rng.choice(["loss", "train", "weight"]): False}) if rng.random() < 0.3 else (trained, {})

    messages = [{"role": rng.choice(["system", "developer"]), "content": word()}] if rng.random() < 0.5 else []
    for turns_left in reversed(range(rng.randint(1, 2))):
        messages.append(user(word()) | ({"name": word("`name`")} if rng.random() < 0.2 else {}))
        if rng.random() < 0.4:
            among, fields = switch()
            beside = word("beside" if fields else "no note may", among) if rng.random() < 0.3 else ""
            messages.append(calling(beside, {"port": word(among=among)}, **fields))
            messages.append({"role": "tool", "content": word(), "tool_call_id": "abc123xyz"})
        among, fields = switch() if turns_left else (trained, {})
        if rng.random() < 0.3:
            fields = fields | {"reasoning_content": word("reasoning", untrained if fields else None)}
        messages.append(assistant(word(among=among), **fields))
    has_calls = any("tool_calls" in message for message in messages)
    return {"messages": messages, "tools": TOOLS if has_calls else None}, words, trained, untrained


def encode(encoder, row):
    (result,) = encoder.encode([checked(row, "sft")])
    return result


def check_no_part_vanishes(encoder, rng):
    row, words, trained, untrained = random_row(rng)
    if isinstance(result := encode(encoder, row), RowError):
        assert "the chat template" in str(result)
        return
    text = " ".join(encoder.tokenizer.decode(it.tokens) for it in result.sequences)
    with_loss = " ".join(encoder.tokenizer.decode(it.tokens[it.scored]) for it in result.sequences)
    assert [word for word, name in words.items() if word not in text and name not in str(result.notes)] == []
    assert [word for word in trained if with_loss.count(word) != 1] == []
    assert [word for word in untrained if word in with_loss] == []


def check_valid_calls_train(encoder):
    """The reference is transformers, given the arguments in either form."""
    for arguments in ({"port": "Brest"}, '{"port": "Brest"}'):
        row = {"messages": [user("Tide?"), calling("", arguments)], "tools": TOOLS}
        try:
            rendered = encoder.tokenizer.apply_chat_template(row["messages"], tools=TOOLS, tokenize=False)
        except Exception:
            continue
        if "Brest" in rendered:
            result = encode(encoder, row)
            assert not isinstance(result, RowError), result
            with_loss = "".join(encoder.tokenizer.decode(it.tokens[it.scored]) for it in result.sequences)
            assert "Brest" in with_loss and '\\"Brest' not in with_loss


def check_quoted_tokens_stay_text(encoder):
    tokenizer = encoder.tokenizer
    controls = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}

    def rows(words):
        yield {"messages": [user(f"a {words} b"), assistant(f"c {words} d"), user("e"), assistant(f"f {words} g")]}
        result = {"role": "tool", "content": words, "tool_call_id": "abc123xyz"}
        yield {"messages": [user("a"), calling("", {"port": words}), result, assistant("b")], "tools": TOOLS}

    def structure(result):
        return [[token for token in sequence.tokens.tolist() if token in controls] for sequence in result.sequences]

    (prompt,) = encoder.encode([{"prompt": [user("a"), assistant("w1z"), user("w2z")]}])[0].sequences
    found = TAG.findall(tokenizer.decode(prompt.tokens).partition("w2z")[0].partition("w1z")[2])
    tokens = [tag for tag in found if tag in tokenizer.get_added_vocab() and "think" not in tag]
    quoted = " ".join([*tokens, encoder.chat.end_of_turn])
    for plain_row, quoting_row in zip(rows("x"), rows(quoted), strict=True):
        plain, quoting = encode(encoder, plain_row), encode(encoder, quoting_row)
        if isinstance(quoting, RowError):
            assert isinstance(plain, RowError) or "the chat template" in str(quoting)
        else:
            assert structure(quoting) == structure(plain)
            spelt = tokenizer.decode(quoting.sequences[0].tokens)
            assert quoted.replace(" ", "") in spelt.replace(" ", "")  # some templates put a space into such a token


@pytest.mark.jobs
@pytest.mark.parametrize("initial", sorted({path.stem[0] for path in TEMPLATES.glob("*.jinja")}))
def test_every_template(initial, subtests):
    for path in sorted(TEMPLATES.glob(f"{initial}*.jinja")):
        with subtests.test(path.stem):
            tokenizer, rng = tokenizer_for(path.stem), random.Random(path.stem)
            for assistant_only_loss in (False, True):
                encoder = Encoder(tokenizer, EncodingOptions(assistant_only_loss=assistant_only_loss))
                assert not isinstance(encode(encoder, {"messages": [user("a"), assistant("b")]}), RowError)
                for _ in range(6):
                    check_no_part_vanishes(encoder, rng)
            check_valid_calls_train(encoder)
            check_quoted_tokens_stay_text(encoder)
