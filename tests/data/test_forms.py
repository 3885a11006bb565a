"""Rows as other tools write them, and rows of which a part could vanish."""

import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from tests import text
from tests.data.test_encoding import END, encode, labelled, whole
from tests.data.test_templates import TOOLS, calling, tokenizer_for
from tests.reading import checked, examples, read
from tests.text import assistant, tiny_tokenizer, user
from trl_ext import InputError
from trl_ext.cli.data_text import describe_audit
from trl_ext.data import load_dataset
from trl_ext.data.audit import audit
from trl_ext.data.encoding import Encoder, EncodingOptions
from trl_ext.data.examples import Reader, guess_task
from trl_ext.data.problems import BadRows, RowError, UnusableRow
from trl_ext.data.whole_texts import WholeTextEncoder

FORMS = Path(__file__).parent / "forms"
BRIEF, SEA, MILD = {"role": "system", "content": "Be brief."}, user("Sea in June?"), assistant("Mild.")
PAIR = {"prompt": [SEA], "chosen": [MILD], "rejected": [assistant("Frozen.")]}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}


def rows_of(name):
    return [json.loads(line) for line in (FORMS / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()]


def tool_use(call=None, **result):
    result = {"role": "tool", "content": "four metres", **result}
    return [user("Tide at Brest?"), assistant("", tool_calls=[CALL | (call or {})]), result, assistant("It is high.")]


@pytest.mark.parametrize(
    ("name", "want"),
    [
        ("text_beside_alpaca", [{"text": "### Q: Add 1 and 1.\n### A: 2"}]),
        ("parts_with_a_value", [{"messages": [SEA, MILD]}]),
        ("chosen_messages", [PAIR]),
        ("rejected_response", [PAIR]),
        ("bedrock", [{"messages": [BRIEF, SEA, MILD]}]),
        ("gemini", [{"messages": [BRIEF, SEA, MILD]}]),
        ("tool_call_role", [{"messages": tool_use(), "tools": json.loads(rows_of("tool_call_role")[0]["tools"])}]),
        ("anthropic_tool_blocks", [{"messages": tool_use({"id": "t1"}, tool_call_id="t1")}]),
        (
            "instruction_with_instances",
            [{"messages": [user("Put the words in order.\n\nsea the mild is"), assistant("the sea is mild")]}],
        ),
        (
            "system_on_some_rows",
            [
                {"prompt": [BRIEF, SEA], "completion": [MILD]},
                {"prompt": [user("Sea in winter?")], "completion": [assistant("Cold.")]},
            ],
        ),
    ],
)
def test_forms_are_read_whole(name, want):
    task = guess_task(load_dataset(path := FORMS / f"{name}.jsonl"))
    assert examples(path, task) == want
    assert examples(rows_of(name)[::-1], task) == want[::-1]
    assert examples(want, task) == want


def test_bedrocks_and_geminis_tool_use():
    function = TOOLS[0]["function"]
    spec = {"name": "tide", "description": "Gives it.", "inputSchema": {"json": function["parameters"]}}
    bedrock = [
        user([{"text": "Tide at Brest?"}]),
        assistant([{"toolUse": {"toolUseId": "t1", "name": "tide", "input": {"port": "Brest"}}}]),
        user([{"toolResult": {"toolUseId": "t1", "content": [{"text": "four metres"}]}}]),
        assistant([{"text": "It is high."}]),
    ]
    row = {"messages": bedrock, "toolConfig": {"tools": [{"toolSpec": spec}]}}
    assert checked(row, "sft") == {"messages": tool_use({"id": "t1"}, tool_call_id="t1"), "tools": TOOLS}
    gemini = [
        {"role": "user", "parts": [{"text": "Tide at Brest?"}]},
        {"role": "model", "parts": [{"functionCall": {"name": "tide", "args": {"port": "Brest"}}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "tide", "response": {"m": 4}}}]},
        {"role": "model", "parts": [{"text": "It is high."}]},
    ]
    row = {"contents": gemini, "tools": [{"functionDeclarations": [function]}]}
    assert checked(row, "sft") == {"messages": tool_use(content='{"m": 4}', name="tide"), "tools": TOOLS}


@pytest.mark.parametrize("part", [{"type": "thinking", "thinking": "Hm."}, {"type": "reasoning", "value": "Hm."}])
def test_a_part_of_reasoning_is_not_the_answer(part):
    row = {"messages": [SEA, assistant([part, {"type": "text", "text": "Mild."}])]}
    assert checked(row, "sft") == {"messages": [SEA, MILD | {"reasoning_content": "Hm."}]}


@pytest.mark.parametrize(
    "guessed",
    [
        {"instruction": "q", "output": "a"},
        {"question": "q", "answer": "a", "context": "c"},
        {"prompt": "q", "response": "a"},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
    ],
)
def test_text_wins_over_a_guessed_layout(guessed):
    (row,) = read([guessed | {"text": "t"}], "sft")
    assert row.values == {"text": "t"} and set(row.unused) == set(guessed)


def test_what_the_user_asks_for_wins_over_text():
    row, turns = {"instruction": "q", "output": "a", "text": "t"}, {"messages": [user("q"), assistant("a")]}
    assert checked(row, "sft", as_chat=True) == checked(row, "sft", columns="instruction=instruction") == turns
    assert next(Reader("sft", needs_turns=True).read(load_dataset([row]), BadRows())).values == turns


@pytest.mark.parametrize(
    "leftover", [{"context": "c"}, {"input": "c"}, {"text": "t"}, {"conversations": [user("x"), assistant("y")]}]
)
def test_an_explicit_prompt_and_completion_win(leftover, caplog):
    assert checked({"prompt": "q", "completion": "a"} | leftover, "sft") == {"prompt": "q", "completion": "a"}
    assert f"no tokens from `{next(iter(leftover))}`" in caplog.text


def test_a_named_answer_wins():
    want = {"prompt": [user("q")], "completion": [assistant("a")]}
    assert checked({"instruction": "q", "output": "x", "completion": "a"}, "sft") == want
    (row,) = read([{"messages": [SEA, MILD], "Q": "q", "A": "a"}], "sft", columns="prompt=Q,completion=A", as_chat=True)
    assert row.values == want and row.unused == ("messages",)


@pytest.mark.parametrize("assistant_only_loss", [False, True])
@pytest.mark.parametrize("row", rows_of("turns_switched_off"))
def test_what_is_switched_off_carries_no_loss(row, assistant_only_loss):
    for given in (row, json.loads(json.dumps(checked(row, "sft")))):
        (with_loss,) = labelled(given, assistant_only_loss=assistant_only_loss)
        assert "Bad" not in with_loss and with_loss.count("reply.") == 1 and f"Good reply.{END}" in with_loss
        assert (f" Fine.{END}" in with_loss) == ("Fine" in str(row))
        assert "Bad reply." in whole(given)[0]


def test_a_question_and_the_start_of_a_pair_can_be_switched_off():
    (with_loss,) = labelled({"messages": [user("green") | {"loss_weight": 0}, assistant("blue")]})
    assert "green" not in with_loss and "blue" in with_loss
    chosen = [assistant([{"text": "green", "train": False}, {"text": " blue"}])]
    assert labelled({"prompt": [SEA], "chosen": chosen, "rejected": [assistant("sky")]})[0] == f" blue{END}\n"


def test_a_developer_speaks_as_the_system_where_the_template_has_no_such_role():
    (row,) = rows_of("developer_role_qwen3")
    assert whole(row, tokenizer_for("qwen3"))[0].startswith(f"<|im_start|>system\nSpeak like a sailor.{END}")


def test_words_beside_a_call_are_trained_or_named():
    (row,) = rows_of("call_with_words_llama3_1")
    assert "I shall look it up." in labelled(row, tiny_tokenizer(text.WITH_TOOLS))[0]
    with pytest.raises(UnusableRow, match="words beside a tool call"):
        encode(row, tokenizer_for("llama3_1"))


@pytest.mark.parametrize(
    ("name", "template"), [("call_string_arguments_deepseekv3", "deepseekv3"), ("call_dict_arguments_gemma4_v10", None)]
)
def test_calls_are_trained_as_the_template_renders_them(name, template):
    (row,), tokenizer = rows_of(name), tokenizer_for(template or "gemma4_v10")
    rendered = tokenizer.apply_chat_template(row["messages"], tools=row["tools"], tokenize=False)
    assert whole(row, tokenizer)[0] == rendered
    (with_loss,) = labelled(row, tokenizer, assistant_only_loss=True)
    assert rendered.endswith(with_loss.rpartition("</think>\n\n")[2]) and "tide" in with_loss


def test_arguments_are_read_under_any_name_and_encoding():
    (row,) = rows_of("call_twice_encoded")
    assert checked(row, "sft")["messages"][1]["tool_calls"][0]["function"] == CALL["function"]
    row = {"messages": [SEA, assistant("", tool_calls=[{"name": "tide", "parameters": {"port": "Brest"}}])]}
    assert checked(row, "sft")["messages"][1]["tool_calls"] == [CALL]
    with pytest.raises(RowError, match="`argumnets` and no `arguments`"):
        checked({"messages": [SEA, assistant("", tool_calls=[{"name": "tide", "argumnets": {"a": 1}}])]}, "sft")


def test_a_null_argument_is_kept_or_named(caplog):
    pair = checked(PAIR | {"chosen": [calling("", '{"port": null}')]}, "preference")
    assert pair["chosen"][0]["tool_calls"][0]["function"]["arguments"] == {"port": None} and not caplog.text
    checked({"messages": [SEA, calling("", {"port": None})]}, "sft")
    assert "read as absent" in caplog.text


def test_a_short_turn_that_the_template_drops_is_found():
    """Its text occurs in the rendering by chance."""
    tokenizer = tiny_tokenizer(text.CHATML.replace("for m in messages", "for m in messages if m.role != 'system'"))
    prompt = [{"role": "system", "content": "Sea"}, SEA]
    for encoder in (Encoder, WholeTextEncoder):
        (result,) = encoder(tokenizer, EncodingOptions()).encode([{"prompt": prompt, "completion": [MILD]}])
        assert "message 1 of `prompt`, a system turn" in str(result)


def test_a_field_that_the_template_leaves_out_is_named_with_its_row():
    source = load_dataset([{"messages": [SEA, MILD]}, {"messages": [SEA | {"name": "Ann"}, MILD]}])
    report = describe_audit(audit(source, "sft", Encoder(tiny_tokenizer(), EncodingOptions())))
    assert "In 1 row, the chat template leaves out the `name` of a message." in report and report.endswith("row 2.")


@pytest.mark.parametrize("ending", ["", END, f"{END}\n"])
def test_rendered_text_ends_once(ending):
    (row,) = rows_of("rendered_text")
    assert whole({"text": row["text"] + ending}) == [row["text"].rstrip()]


def test_a_quoted_end_token_is_text_as_transformers_makes_it():
    (row,), tokenizer = rows_of("quoted_end_token"), tiny_tokenizer()
    encoder, messages = Encoder(tokenizer, EncodingOptions()), row["messages"]
    options = {"sanitize_control_tokens": True, "return_dict": False}
    (sequence,) = encode(row, tokenizer, assistant_only_loss=True).sequences
    assert sequence.tokens.tolist() == tokenizer.apply_chat_template(messages, **options)
    assert sequence.tokens.tolist().count(tokenizer.eos_token_id) == 3  # with the template's own system turn
    assert tokenizer.decode(sequence.tokens[sequence.scored]) == messages[1]["content"] + END
    asked = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, **options)
    assert encoder.prompt({"prompt": messages[:1]}).tokens.tolist() == asked
    assert encoder.encode([{"prompt": messages[:1]}])[0].sequences[0].tokens.tolist() == asked
    (judged,) = WholeTextEncoder(tokenizer, EncodingOptions()).encode(
        [{"prompt": messages[:1], "completion": messages[1:]}]
    )
    assert judged.sequences[0].tokens[:-1].tolist() == sequence.tokens.tolist()


def test_thinking_and_the_users_own_tokens_stay_tokens():
    tokenizer = tokenizer_for("qwen3")
    tokenizer.add_tokens(["<answer>"], special_tokens=True)
    (sequence,) = encode({"messages": [SEA, assistant("<think>\nHm\n</think>\n\n<answer>Mild")]}, tokenizer).sequences
    assert [sequence.tokens.tolist().count(tokenizer.vocab[it]) for it in ("<think>", "<answer>")] == [1, 1]


def test_a_token_that_plain_text_gives_too_is_cut_in_two():
    pieces = [(END, 0.0), *((chr(code), -1.0) for code in range(10, 127))]
    backend = Tokenizer(models.Unigram(pieces, unk_id=1))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, chat_template=text.CHATML)
    (sequence,) = encode(rows_of("quoted_end_token")[0], tokenizer).sequences
    assert sequence.tokens.tolist().count(0) == 3


@pytest.mark.parametrize("rows", [slice(None), slice(1, None)])
def test_a_misspelt_prompt_is_named(rows):
    with pytest.raises(RowError, match="`--columns prompt=promt`"):
        read(rows_of("misspelt_prompt")[rows], "preference")


def test_a_missing_prompt_is_named_where_other_rows_have_one():
    first, second = rows_of("misspelt_prompt")
    with pytest.raises(RowError, match="row 2: it has no `prompt`"):
        read([first, {"Frage": second.pop("promt")} | second], "preference")


def test_unused_columns_are_named_with_the_mapping_that_uses_them():
    path, mapping = FORMS / "unknown_answer_columns.csv", "chosen=Good answer,rejected=Bad answer"
    with pytest.raises(InputError, match=mapping):
        guess_task(load_dataset(path))
    assert mapping in describe_audit(audit(load_dataset(path), "prompt"))
    assert "unused_columns" not in audit(load_dataset(path, columns=mapping), "preference")


def test_a_column_is_unused_unless_the_row_repeats_it():
    repeated = {"messages": [BRIEF, SEA, MILD], "prompt": SEA["content"], "system": BRIEF["content"], "note": ""}
    rows = read([repeated, repeated | {"prompt": "Sky?", "system": "Be long.", "note": 0}], "sft")
    assert [row.unused for row in rows] == [(), ("prompt", "system", "note")]
