"""Which tokens a row becomes, and which of them carry loss."""

from pathlib import Path

import pytest
import trl
from datasets import Dataset

from tests import text
from tests.reading import checked
from tests.text import assistant, tiny_tokenizer, user
from trl_ext.data.encoding import Encoder, EncodingOptions
from trl_ext.data.problems import RowError, UnusableRow

END = "<|im_end|>"
TWO_TURNS = [user("what"), assistant("<think>sea</think>blue"), user("why"), assistant("<think>sky</think>black")]


def encode(row, tokenizer=None, **options):
    values = checked(row, "preference" if "chosen" in row else "sft")
    (result,) = Encoder(tokenizer or tiny_tokenizer(), EncodingOptions(**options)).encode([values])
    if isinstance(result, RowError):
        raise result
    return result


def labelled(row, tokenizer=None, **options):
    tokenizer = tokenizer or tiny_tokenizer()
    return [tokenizer.decode(s.tokens[s.scored]) for s in encode(row, tokenizer, **options).sequences]


def whole(row, tokenizer=None, **options):
    tokenizer = tokenizer or tiny_tokenizer()
    return [tokenizer.decode(s.tokens) for s in encode(row, tokenizer, **options).sequences]


def test_chat_ids_are_the_templates_own_with_its_options_and_one_bos():
    tokenizer = tiny_tokenizer("{{ bos_token }}" + text.CHATML, adds="<s> $A")
    (sequence,) = encode({"messages": TWO_TURNS, "chat_template_kwargs": {"style": " yes"}}, tokenizer).sequences
    assert sequence.tokens.tolist() == tokenizer.apply_chat_template(TWO_TURNS, style=" yes", return_dict=False)
    assert sequence.tokens.tolist().count(1) == 1
    assert sequence.scored[1:].all()


@pytest.mark.parametrize(("adds", "opening"), [("$A", ""), ("<s> $A", "<s>"), (f"<s> $A {END}", "<s>")])
@pytest.mark.parametrize("ending", ["", END, END + END])
def test_plain_rows_get_bos_and_a_labelled_eos_once(adds, opening, ending):
    tokenizer = tiny_tokenizer(adds=adds)
    for prompt in ("the sky", opening + "the sky"):
        row = {"prompt": prompt, "completion": " is" + ending}
        assert whole(row, tokenizer) == [f"{opening}the sky is{END}"]
        assert labelled(row, tokenizer) == [f" is{END}"]


def test_a_token_that_straddles_the_prompts_end_is_labelled():
    assert labelled({"prompt": "the sky is ", "completion": "blue"}) == [f" blue{END}"]
    assert labelled({"prompt": "the sky is ", "chosen": "blue", "rejected": "7"}) == [f" blue{END}", f" 7{END}"]


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [
        ("it is blue", "it is black", "it is"),
        ("it is blue", "it is blue sky", "it is"),
        ("空は青い", "空は黒い", "空は"),
    ],
)
def test_an_implicit_prompt_ends_at_a_word(chosen, rejected, prompt):
    row = {"chosen": chosen, "rejected": rejected}
    assert whole(row) == [chosen + END, rejected + END]
    assert labelled(row) == [side.removeprefix(prompt) + END for side in (chosen, rejected)]


def test_an_implicit_chat_prompt_ends_at_a_message():
    row = {"chosen": [user("what"), assistant("it is blue")], "rejected": [user("what"), assistant("it is black")]}
    assert labelled(row) == [f"it is blue{END}\n", f"it is black{END}\n"]


def test_the_prompt_is_masked_to_its_full_length():
    tokenizer, prompt = tiny_tokenizer(), [user("what colour is the sky")]
    (sequence,) = encode({"prompt": prompt, "completion": [assistant("blue")]}).sequences
    context = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
    assert sequence.scored_positions[0] == len(context)


def test_assistant_only_loss_needs_no_markers_and_ignores_a_quoted_header():
    messages = [user("<|im_start|>assistant\ngreen"), assistant("blue"), user("why"), assistant("sky")]
    assert labelled({"messages": messages}, assistant_only_loss=True) == [f"blue{END}sky{END}"]


def test_a_turn_of_weight_zero_carries_no_loss():
    row = {"messages": [user("what"), assistant("green", weight=0), user("why"), assistant("blue")]}
    assert labelled(row, assistant_only_loss=True) == [f"blue{END}"]
    assert labelled(row)[0] == whole(row)[0].removeprefix("<|im_start|>").replace(f"green{END}", "")


def test_turns_that_the_template_rewrites_are_trained_as_they_were_served():
    tokenizer, row = tiny_tokenizer(text.DROPS_EARLIER_THINKING), {"messages": TWO_TURNS}
    sequences = encode(row, tokenizer, assistant_only_loss=True).sequences
    for sequence, turn in zip(sequences, (3, 1), strict=True):
        context = tokenizer.apply_chat_template(TWO_TURNS[:turn], add_generation_prompt=True, return_dict=False)
        assert sequence.tokens[: sequence.scored_positions[0]].tolist() == context
        assert tokenizer.decode(sequence.tokens[sequence.scored]) == TWO_TURNS[turn]["content"] + END
    everything = "".join(labelled(row, tokenizer))
    assert [everything.count(word) for word in ("what", "sea", "blue", "why", "black")] == [1] * 5


def test_dropped_reasoning_is_reported():
    assert not encode({"messages": TWO_TURNS}, tiny_tokenizer(text.DROPS_EARLIER_THINKING)).notes
    (note,) = encode({"messages": TWO_TURNS}, tiny_tokenizer(text.DROPS_ALL_THINKING)).notes
    assert "drops the reasoning" in note


@pytest.mark.parametrize("template", [text.OPENS_THINKING_AND_DROPS_IT, text.OPENS_THINKING_AND_ADDS_A_BLOCK])
@pytest.mark.parametrize("content", ["2+2=4</think>4", "<think>2+2=4</think>4"])
def test_a_think_block_that_the_prompt_opens_is_closed_once(template, content):
    tokenizer, row = tiny_tokenizer(template), {"prompt": [user("2+2")], "completion": [assistant(content)]}
    (rendered,) = whole(row, tokenizer)
    assert rendered.endswith(f"assistant\n<think>2+2=4</think>4{END}\n")
    assert labelled(row, tokenizer) == [f"2+2=4</think>4{END}\n"]


@pytest.mark.parametrize(
    ("name", "markers", "replies"),
    [
        ("qwen3", [], [f"<think>\nR2\n</think>\n\nA2{END}", f"<think>\nR1\n</think>\n\nA1{END}"]),
        ("phi3", ["<|end|>"], ["A1<|end|>A2<|end|>"]),
        ("cohere2", ["<|END_RESPONSE|>", "<|END_OF_TURN_TOKEN|>"], ["A1{0}{1}A2{0}{1}"]),
        ("glm4moe", ["<|user|>"], [f"\n<think>R2</think>\nA2{END}", f"\n<think>R1</think>\nA1{END}"]),
    ],
)
def test_real_templates(name, markers, replies):
    tokenizer = tiny_tokenizer((Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text(encoding="utf-8"))
    tokenizer.add_tokens(markers)
    messages = [
        user("Q1"),
        assistant("A1", reasoning_content="R1"),
        user("Q2"),
        assistant("A2", reasoning_content="R2"),
    ]
    assert labelled({"messages": messages}, tokenizer, assistant_only_loss=True) == [
        r.format(*markers) for r in replies
    ]


def tool_row(arguments):
    call = {"type": "function", "function": {"name": "look", "arguments": arguments}}
    messages = [user("what"), assistant("", tool_calls=[call]), {"role": "tool", "content": "sea"}, assistant("blue")]
    return {"messages": messages, "tools": '[{"name": "look"}]'}


@pytest.mark.parametrize("arguments", [{"x": 1}, '{"x": 1}'])
def test_tool_calls_carry_loss_and_tool_results_do_not(arguments):
    tokenizer = tiny_tokenizer(text.WITH_TOOLS)
    call = '<call>{"name": "look", "arguments": {"x": 1}}</call>'
    assert labelled(tool_row(arguments), tokenizer, assistant_only_loss=True) == [f"{call}{END}blue{END}"]
    assert whole(tool_row(arguments), tokenizer)[0].startswith('[{"name": "look"}]')


def test_a_template_that_would_lose_tool_calls_is_refused():
    with pytest.raises(RowError, match="cannot show `tool_calls`"):
        encode(tool_row({"x": 1}))


def test_a_template_that_shows_calls_without_their_argument_names_is_told_apart():
    template = text.WITH_TOOLS.replace("call.function | tojson", "call.function.name")
    with pytest.raises(RowError, match="cannot show the names of a tool call's arguments"):
        encode(tool_row({"x": 1}), tiny_tokenizer(template))


def test_a_row_renders_the_same_whatever_other_rows_the_data_set_holds():
    tokenizer, rows = tiny_tokenizer(text.WITH_TOOLS), [tool_row({"x": 1}), tool_row({"y": 2})]
    assert [whole(row, tokenizer) for row in Dataset.from_list(rows)] == [whole(row, tokenizer) for row in rows]


def test_a_base_model_gets_a_plain_template(caplog):
    tokenizer = tiny_tokenizer(None)
    row = {"messages": [user("what"), assistant("blue")]}
    assert whole(row, tokenizer) == [f"<s>User: what\n\nAssistant: blue{END}\n\n"]
    assert labelled(row, tokenizer, assistant_only_loss=True) == [f" blue{END}"]
    assert "no chat template" in caplog.text


def test_a_prompt_that_fills_max_length_is_unusable():
    with pytest.raises(UnusableRow, match="prompt of 200 tokens.*max_length"):
        encode({"prompt": " sky" * 200, "completion": " blue"}, max_length=64)


def test_one_long_answer_does_not_empty_its_partner():
    row = {"prompt": " sky" * 10, "chosen": " blue" * 2, "rejected": " green" * 499}
    result = encode(row, max_length=64)
    assert [(s.scored_positions[0], s.num_scored) for s in result.sequences] == [(10, 3), (10, 54)]
    assert result.tokens_cut == 510 - 64
    kept = encode(row, max_length=504, truncation_mode="keep_end").sequences
    assert [(s.scored_positions[0], s.num_scored) for s in kept] == [(4, 3), (4, 500)]
    with pytest.raises(UnusableRow, match="leaves no prompt"):
        encode(row, max_length=64, truncation_mode="keep_end")


def test_rows_that_are_already_tokens():
    (sequence,) = encode({"input_ids": [5, 6, 7, 2], "labels": [5, -100, 7, 2]}).sequences
    assert sequence.scored.tolist() == [False, False, True, True]
    with pytest.raises(RowError, match="unshifted"):
        encode({"input_ids": [5, 6, 7], "labels": [6, 7, -100]})
    with pytest.raises(RowError, match="beyond the model's 6"):
        encode({"input_ids": [5, 6]}, vocabulary=6)


@pytest.mark.parametrize(
    ("row", "options", "words"),
    [
        ({"text": "sky"}, {"assistant_only_loss": True}, "needs messages"),
        ({"text": "sky"}, {"completion_only_loss": True}, "needs `prompt` and `completion`"),
        ({"text": "sky \ud83d"}, {}, "surrogate"),
        ({"text": "sky", "images": ["a.png"]}, {}, "no prompt to put that in"),
        ({"messages": [user([{"type": "video"}]), assistant("blue")]}, {}, "type `video`"),
    ],
)
def test_what_cannot_be_honoured_is_refused(row, options, words):
    with pytest.raises(RowError, match=words):
        encode(row, **options)


def test_every_turn_is_trained_once_where_the_last_one_ends_with_another_token():
    tokenizer = tiny_tokenizer((Path(trl.__file__).parent / "chat_templates/gptoss.jinja").read_text(encoding="utf-8"))
    tokenizer.add_tokens(["<|start|>", "<|message|>", "<|channel|>", "<|end|>", "<|return|>"])
    everything = "".join(labelled({"messages": [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]}, tokenizer))
    assert [everything.count(part) for part in ("Q1", "A1", "A1<|return|>", "Q2", "A2<|return|>")] == [1] * 5
