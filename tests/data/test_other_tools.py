"""Each layout of another tool gives the tokens and the loss mask of the plain row that says the same."""

import base64
import io
import json

import pytest
from datasets import Dataset
from PIL import Image
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from tests.commands import run, write_jsonl
from tests.data.test_templates import PARAMETERS, TOOLS, tokenizer_for
from tests.reading import checked, examples, read
from tests.text import WITH_TOOLS, assistant, tiny_tokenizer, user
from tests.training import save_tiny
from trl_ext import InputError
from trl_ext.data import load_dataset
from trl_ext.data.encoding import Encoder, EncodingOptions
from trl_ext.data.examples import Reader, guess_task
from trl_ext.data.media_rows import row_media
from trl_ext.data.problems import BadRows, RowError
from trl_ext.data.template import Template

Q, A, Q2, A2, BAD = "Tide at Brest?", "It is high.", "And later?", "It falls.", "No idea."
SYSTEM, FUNCTION = {"role": "system", "content": "Be exact."}, TOOLS[0]["function"]
BREST, CORK = ({"name": "tide", "arguments": {"port": port}} for port in ("Brest", "Cork"))
RESULT = '{"m": 4}'
ONE, TWO = [user(Q), assistant(A)], [user(Q), assistant(A), user(Q2), assistant(A2)]
PAIR = {"prompt": [user(Q)], "chosen": [assistant(A)], "rejected": [assistant(BAD)]}
UNDER_SYSTEM = PAIR | {"prompt": [SYSTEM, user(Q)]}
DISLIKED = {"prompt": [user(Q)], "completion": [assistant(BAD)], "label": False}
FIRST_OFF = {"messages": [user(Q), assistant(A, weight=0), *TWO[2:]]}


def calling(*functions, words="", **fields):
    return assistant(words, tool_calls=[{"type": "function", "function": it} for it in functions], **fields)


def with_tools(*turn, results=1):
    answered = [{"role": "tool", "content": RESULT}] * results
    return {"messages": [user(Q), *turn, *answered, assistant(A)], "tools": TOOLS}


def sharegpt(*turns):
    return [{"from": who, "value": words} for who, words in turns]


def llama_call(value, results=1):
    turns = [("human", Q), ("function_call", value), *[("observation", RESULT)] * results, ("gpt", A)]
    return {"conversations": sharegpt(*turns), "tools": json.dumps(TOOLS)}


def typed(role, *parts, **fields):
    return {"role": role, "content": [{"type": kind, "value": value} for kind, value in parts], **fields}


def swift_call(function, **fields):
    return {"role": "tool_call", "content": json.dumps(function), **fields}


def swift_tools(*turns, results=1):
    answered = [{"role": "tool_response", "content": RESULT}] * results
    return {"messages": [user(Q), *turns, *answered, assistant(A)], "tools": json.dumps(TOOLS)}


def gemini(role, *parts):
    return {"parts": [{"text": part} if isinstance(part, str) else part for part in parts]} | role


def blocks(role, *parts):
    return {"role": role, "content": gemini({}, *parts)["parts"]}


def partly(words, end, *calls):
    """A reply whose first `end` characters are not trained."""
    parts = [{"type": "text", "text": words[:end], "weight": 0}, {"type": "text", "text": words[end:]}]
    return (calling(*calls) if calls else assistant("")) | {"content": parts}


ASKS, SAYS = {"role": "user"}, {"role": "model"}
CAPITALS = {"type": "OBJECT", "properties": {"port": {"type": "STRING", "description": "A port."}}}
THINKING = {"messages": [user(Q), assistant(A, reasoning_content="Hm.")]}
AS_TEXT = {"name": "tide", "arguments": json.dumps(BREST["arguments"])}

LAYOUTS = {
    "llama-factory alpaca": (
        {"instruction": Q2, "input": "", "output": A2, "system": "Be exact.", "history": [[Q, A]]},
        {"messages": [SYSTEM, *TWO]},
    ),
    "llama-factory alpaca pair": ({"instruction": Q, "input": "", "chosen": A, "rejected": BAD}, PAIR),
    "llama-factory alpaca kto": ({"instruction": Q, "output": BAD, "kto_tag": False}, DISLIKED),
    "llama-factory pair": (
        {"conversations": sharegpt(("human", Q))}
        | {side: sharegpt(("gpt", words))[0] for side, words in (("chosen", A), ("rejected", BAD))},
        PAIR,
    ),
    "llama-factory kto": ({"conversations": sharegpt(("human", Q), ("gpt", BAD)), "kto_tag": False}, DISLIKED),
    "llama-factory calls": (llama_call(json.dumps([BREST, CORK]), 2), with_tools(calling(BREST, CORK), results=2)),
    "llama-factory thought and call": (
        llama_call(f"<think>Hm.</think>\n{json.dumps(BREST)}"),
        with_tools(calling(BREST, words="<think>Hm.</think>")),
    ),
    "llama-factory tagged call": (
        llama_call(f"I look.\n<tool_call>{json.dumps(BREST)}</tool_call>"),
        with_tools(calling(BREST, words="I look.")),
    ),
    "llama-factory v1 marks": (
        {
            "messages": [
                typed(turn["role"], ("text", turn["content"]), loss_weight=float(turn is TWO[3])) for turn in TWO
            ]
        },
        FIRST_OFF,
    ),
    "llama-factory v1 reasoning": (
        {"messages": [typed("user", ("text", Q)), typed("assistant", ("reasoning", "Hm."), ("text", A))]},
        THINKING,
    ),
    "llama-factory v1 calls": (
        with_tools(typed("assistant", ("tool_calls", json.dumps([BREST])))),
        with_tools(calling(BREST)),
    ),
    "ms-swift sharegpt": (
        {"system": "Be exact.", "conversation": [{"human": Q, "assistant": A}, {"assistant": A2, "human": Q2}]},
        {"messages": [SYSTEM, *TWO]},
    ),
    "ms-swift query": ({"query": Q2, "response": A2, "history": [[Q, A]]}, {"messages": TWO}),
    "ms-swift pre-training": ({"messages": [assistant(A)]}, {"text": A}),
    "ms-swift loss": ({"messages": [user(Q), assistant(A, loss=False), user(Q2), assistant(A2, loss=True)]}, FIRST_OFF),
    "ms-swift turn in parts": (
        {"messages": [user(Q), assistant("It is", loss_scale=0.0), assistant(" high.")]},
        {"messages": [user(Q), partly(A, 5)]},
    ),
    "ms-swift calls": (
        swift_tools(assistant("I look."), swift_call(BREST), swift_call(CORK), results=2),
        with_tools(calling(BREST, CORK, words="I look."), results=2),
    ),
    "ms-swift calls switched off by the first": (
        swift_tools(swift_call(BREST, loss=False), swift_call(CORK), results=2),
        with_tools(calling(BREST, CORK, weight=0), results=2),
    ),
    "ms-swift untrained words before a call": (
        swift_tools(assistant("I look.", loss=False), swift_call(BREST)),
        with_tools(partly("I look.", 7, BREST)),
    ),
    "ms-swift pair": ({"messages": ONE, "rejected_response": BAD}, PAIR),
    "ms-swift pair with calls": (
        swift_tools(swift_call(BREST))
        | {"rejected_messages": [user(Q), swift_call(CORK)], "rejected_tools": json.dumps(TOOLS)},
        PAIR | {"chosen": with_tools(calling(BREST))["messages"][1:], "rejected": [calling(CORK)], "tools": TOOLS},
    ),
    "ms-swift kto": ({"messages": [user(Q), assistant(BAD)], "label": False}, DISLIKED),
    "axolotl upper case": ({"INSTRUCTION": Q, "RESPONSE": A}, {"messages": ONE}),
    "axolotl revision": ({"instruction": Q, "revision": A}, {"messages": ONE}),
    "axolotl camel": ({"message_1": Q, "message_2": A}, {"prompt": Q, "completion": A}),
    "axolotl summary": ({"article": Q, "summary": A}, {"prompt": Q, "completion": A}),
    "axolotl metharme": ({"prompt": Q, "generation": A}, {"prompt": Q, "completion": A}),
    "axolotl pygmalion": (
        {"conversations": [{"role": "human", "value": Q}, {"role": "bot", "value": A}]},
        {"messages": ONE},
    ),
    "axolotl ranges that leave a gap": (
        {"messages": [user(Q), assistant(A, train_detail=[{"begin_offset": 5, "end_offset": 10, "train": True}])]},
        {"messages": [user(Q), partly(A, 5)]},
    ),
    "axolotl parts": (
        {"messages": [user(Q), assistant([{"type": "text", "content": "It is", "train": False}, {"text": " high."}])]},
        {"messages": [user(Q), partly(A, 5)]},
    ),
    "axolotl reasoning in parts": (
        {"messages": [user(Q), assistant(A, reasoning_content=[{"type": "text", "text": "Hm.", "train": True}])]},
        THINKING,
    ),
    "axolotl parameters as text": (
        with_tools(calling(AS_TEXT))
        | {"tools": [{"type": "function", "function": FUNCTION | {"parameters": json.dumps(PARAMETERS)}}]},
        with_tools(calling(BREST)),
    ),
    "axolotl argilla": (
        {"system": "Be exact.", "instruction": Q, "chosen_response": A, "rejected_response": BAD},
        UNDER_SYSTEM,
    ),
    "axolotl icr": ({"system": "Be exact.", "input": Q, "chosen": A, "rejected": BAD}, UNDER_SYSTEM),
    "axolotl ultra": (
        {"system": "Be exact.", "prompt": Q, "chosen": ONE, "rejected": [user(Q), assistant(BAD)]},
        UNDER_SYSTEM,
    ),
    "axolotl nectar": (
        {"prompt": Q, "answers": [{"answer": A2, "rank": 2}, {"answer": BAD, "rank": 3}, {"answer": A, "rank": 1}]},
        {"prompt": Q, "chosen": A, "rejected": BAD},
    ),
    "axolotl kto in one column": ({"completion": [user(Q), assistant(BAD)], "label": False}, DISLIKED),
    "axolotl kto after chosen": ({"chosen": [user(Q)], "completion": [assistant(BAD)], "label": False}, DISLIKED),
    "openai functions": (
        {
            "messages": [
                user(Q),
                {"role": "assistant", "function_call": AS_TEXT},
                {"role": "function", "name": "tide", "content": RESULT},
                assistant(A, weight=1),
            ],
            "functions": [FUNCTION],
        },
        with_tools(calling(BREST)),
    ),
    "openai pair": (
        {
            "input": {"messages": [user(Q)], "tools": TOOLS, "parallel_tool_calls": True},
            "preferred_output": [calling(AS_TEXT) | {"content": None}],
            "non_preferred_output": [assistant(BAD)],
        },
        PAIR | {"chosen": [calling(BREST)], "tools": TOOLS},
    ),
    "openai reinforcement": ({"messages": [user(Q)], "reference_answer": {"m": 4}}, {"prompt": [user(Q)]}),
    "anthropic": (
        {
            "system": [{"type": "text", "text": "Be exact.", "cache_control": {"type": "ephemeral"}}],
            "messages": [
                user(Q),
                assistant([{"type": "tool_use", "id": "t", "name": "tide", "input": BREST["arguments"]}]),
                user([{"type": "tool_result", "tool_use_id": "t", "content": [{"type": "text", "text": RESULT}]}]),
                assistant(A),
            ],
            "tools": [{"name": "tide", "description": "Gives it.", "input_schema": PARAMETERS, "type": "custom"}],
        },
        {"messages": [SYSTEM, *with_tools(calling(BREST))["messages"]], "tools": TOOLS},
    ),
    "anthropic thinking": (
        {"messages": [user(Q), assistant([{"type": "thinking", "thinking": "Hm.", "signature": "x"}, {"text": A}])]},
        THINKING,
    ),
    "gemini calls": (
        {
            "contents": [
                gemini(ASKS, Q),
                gemini(SAYS, {"functionCall": {"name": "tide", "args": BREST["arguments"]}}),
                gemini({}, {"functionResponse": {"name": "tide", "response": {"m": 4}}}),
                gemini(SAYS, A),
            ],
            "tools": [{"functionDeclarations": [FUNCTION | {"parameters": CAPITALS}]}],
        },
        with_tools(calling(BREST)),
    ),
    "gemini thought": ({"contents": [gemini(ASKS, Q), gemini(SAYS, {"text": "Hm.", "thought": True}, A)]}, THINKING),
    "gemini pair": (
        {
            "system_instruction": gemini({}, "Be exact."),
            "contents": [gemini(ASKS, Q)],
            "completions": [{"score": 0, "completion": gemini(SAYS, BAD)}, {"score": 1, "completion": gemini(SAYS, A)}],
        },
        UNDER_SYSTEM,
    ),
    "gemini text": ({"text_input": Q, "output": A}, {"prompt": Q, "completion": A}),
    "bedrock reasoning": (
        {
            "schemaVersion": "bedrock-conversation-2024",
            "messages": [
                blocks("user", Q, {"cachePoint": {"type": "default"}}),
                blocks("assistant", {"reasoningContent": {"reasoningText": {"text": "Hm."}}}, A),
            ],
        },
        THINKING,
    ),
    "bedrock pair": (
        {
            "system": [{"text": "Be exact."}],
            "messages": [
                blocks("user", Q),
                {
                    "role": "assistant",
                    "candidates": [
                        {"content": [{"text": BAD}], "preferenceLabel": "non-preferred"},
                        {"content": [{"text": A}], "preferenceLabel": "preferred"},
                    ],
                },
            ],
        },
        UNDER_SYSTEM,
    ),
}


@pytest.fixture(scope="module")
def encoder():
    return Encoder(tokenizer_for("qwen3_training"), EncodingOptions())


def as_trained(rows, encoder):
    """What the only row gives under the task that is guessed for it."""
    (values,) = examples(rows, guess_task(load_dataset(rows)))
    encoder.options = EncodingOptions(assistant_only_loss="messages" in values)
    (encoded,) = encoder.encode([values])
    return [(it.tokens.tolist(), it.scored.tolist()) for it in encoded.sequences], values.get("label"), encoded.notes


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_trains_as_the_plain_row_does(name, encoder):
    row, plain = LAYOUTS[name]
    assert as_trained([row], encoder) == as_trained([plain], encoder)
    converted = json.loads(json.dumps(checked(row, guess_task(load_dataset([row])))))
    assert as_trained([converted], encoder) == as_trained([plain], encoder)


@pytest.mark.parametrize("name", ["bedrock pair", "bedrock reasoning", "gemini calls", "gemini pair", "ms-swift loss"])
def test_the_nulls_that_a_table_adds_change_nothing(name, encoder):
    row, plain = LAYOUTS[name]
    assert as_trained(Dataset.from_list([row]), encoder) == as_trained([plain], encoder)


def test_segments_are_tokenised_apart_with_nothing_added():
    tokenizer = tiny_tokenizer(adds="<s> $A")
    segments = [(True, "<s>the sky"), (False, " is "), (True, "blue<|im_end|>")]
    rows = [{"segments": [{"label": label, "text": words} for label, words in segments]}]
    ((tokens, scored),), *_ = as_trained(rows, Encoder(tokenizer, EncodingOptions()))
    want = [(token, label) for label, words in segments for token in tokenizer.encode(words, add_special_tokens=False)]
    assert list(zip(tokens, scored, strict=True)) == [(1, False), *want[1:]]


def test_the_first_rows_say_what_kind_of_file_it_is():
    rows = [{"query": Q, "response": A}, LAYOUTS["ms-swift query"][0]]
    assert examples(rows, "sft") == [{"messages": ONE}, {"messages": TWO}]
    with pytest.raises(RowError, match="row 1: `messages` has no assistant turn"):
        read([{"messages": [assistant(A)]}, {"messages": ONE}], "sft")


def test_each_tool_gives_the_same_image():
    Image.new("RGB", (8, 8), "blue").save(file := io.BytesIO(), "png")
    data = base64.b64encode(file.getvalue()).decode()
    parts = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
        {"image": {"format": "png", "source": {"bytes": data}}},
        {"inlineData": {"mimeType": "image/png", "data": data}},
    ]
    want = checked({"messages": [user(f"<image>{Q}"), assistant(A)], "image": file.getvalue()}, "sft")
    assert all(checked({"messages": [blocks("user", part, Q), assistant(A)]}, "sft") == want for part in parts)
    result = user([{"type": "tool_result", "content": [parts[1]]}])
    values = checked({"messages": [user(Q), calling(BREST), result, assistant(A)]}, "sft")
    assert values["messages"][2]["role"] == "tool" and row_media(values) == row_media(want)


def test_an_images_path_may_start_from_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    Image.new("RGB", (8, 8)).save("data/sea.png")
    file = write_jsonl(tmp_path / "data/rows.jsonl", [asking_with({"type": "image_url", "value": "data/sea.png"})])
    ((image,),) = map(row_media, examples(file, "sft"))
    assert (tmp_path / "data/sea.png").samefile(image.path)


def asking_with(part):
    return {"messages": [blocks("user", part, Q), assistant(A)]}


@pytest.mark.parametrize(
    ("row", "task", "words"),
    [
        ({"prompt": Q, "completions": [A, A2], "labels": [True, False]}, "preference", "process reward model"),
        ({"messages": [user(Q)], "label": 1}, "unpaired", "does not end with an assistant turn"),
        ({"messages": [user(Q), assistant("<bbox>")], "objects": {"bbox": [[1]]}}, "sft", "`objects`"),
        ({"messages": ONE, "images": ["a.png"], "rejected_images": ["b.png"]}, "preference", "`rejected_images`"),
        ({"messages": [user(Q), assistant(A, loss_scale=2.0)]}, "sft", "must be 0 or 1"),
        (swift_tools(assistant("I look."), swift_call(BREST, loss=False)), "sft", "on a call alone"),
        ({"messages": [user(Q), assistant(A, reasoning=[{"text": "Hm.", "train": 0}])]}, "sft", "of the reasoning"),
        ({"messages": [{"speaker": "me", "said": Q}]}, "sft", "this has `speaker`, `said`"),
        (LAYOUTS["bedrock pair"][0], "sft", "it is a pair"),
        (asking_with({"image": {"source": {"s3Location": {"uri": "s3://b/a.png"}}}}), "sft", "cloud bucket"),
        (asking_with({"fileData": {"mimeType": "image/png", "fileUri": "gs://b/a.png"}}), "sft", "cloud bucket"),
        (asking_with({"fileData": {"mimeType": "application/pdf", "fileUri": "a.pdf"}}), "sft", "application/pdf"),
        (asking_with({"type": "tools", "value": "[]"}), "sft", "a column `tools`"),
    ],
)
def test_what_cannot_train_is_refused_for_its_true_reason(row, task, words):
    with pytest.raises(RowError, match=words):
        checked(row, task)


def test_scored_answers_are_told_how_to_become_pairs():
    bad_rows = BadRows()
    assert not list(Reader("preference").read(load_dataset([{"prompt": Q, "completion": A, "score": 1}]), bad_rows))
    with pytest.raises(InputError, match=r"one scored answer.*data convert --task preference"):
        bad_rows.judge("the rows", 1)


def test_an_unknown_layout_is_named_by_its_own_columns():
    with pytest.raises(InputError, match="no layout that is known: the columns are `Turns`, `turns_to_mask`"):
        guess_task(load_dataset([{"Turns": [Q, A], "turns_to_mask": [0]}]))


@pytest.mark.parametrize(
    ("own", "suggested"), [("smollm2", "qwen3_instruct_2507"), ("gemma", "qwen3_instruct_2507"), ("llama3", "llama3_1")]
)
def test_a_template_without_tools_names_one_that_has_them(own, suggested):
    rows = [checked(row, "sft") for row in (with_tools(calling(BREST)), {"messages": ONE, "tools": TOOLS})]
    refusal, noted = Encoder(tokenizer_for(own), EncodingOptions()).encode(rows)
    assert all(f"`--chat_template_path {suggested}`" in str(said) for said in (refusal, noted.notes))
    assert not any(result.notes for result in Encoder(tokenizer_for(suggested), EncodingOptions()).encode(rows))


def test_a_base_without_tools_is_measured_with_the_models_template(tiny, tmp_path, capsys):
    model = save_tiny(tmp_path / "model")
    tiny_tokenizer(WITH_TOOLS).save_pretrained(model)
    data = write_jsonl(tmp_path / "rows.jsonl", [{"messages": [user(Q), calling(BREST)]}])
    flags = "--base", tiny, "--output_dir", tmp_path / "out", "--shown_answers", 0
    nll = run(capsys, "eval", model, "--dataset_name", data, *flags)["measures"]["nll"]
    assert nll["mean"] == pytest.approx(nll["base"]["mean"])  # their weights are the same


def test_the_tokens_that_a_suggested_template_needs_are_named():
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), eos_token="</s>")
    assert Template(tokenizer).advice_for_tools.endswith("--added_tokens '<|im_start|>' '<|im_end|>'`")
