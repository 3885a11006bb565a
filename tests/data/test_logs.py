import json
import re
from itertools import groupby

import pytest
from datasets import Dataset
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.commands import run, write_jsonl
from tests.logs import as_row, call, episode, interleaved
from tests.reading import checked, read
from tests.text import assistant, tiny_tokenizer, user
from trl_ext import InputError
from trl_ext.cli.data_text import describe_audit
from trl_ext.cli.main import main
from trl_ext.data import episodes, load_dataset
from trl_ext.data.audit import audit
from trl_ext.data.candidates import CandidateReader
from trl_ext.data.encoding import Encoder, EncodingOptions
from trl_ext.data.examples import Reader
from trl_ext.data.held import HeldData
from trl_ext.data.holdout import hold_out
from trl_ext.data.problems import BadRows, RowError, UnusableRow
from trl_ext.data.streams import StreamedData
from trl_ext.evaluation.cases import Case
from trl_ext.evaluation.tool_calls import good_turns

SYSTEM = {"role": "system", "content": "Be brief."}
FUNCTION = {"name": "look", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]


def looking(identity, place, encode=dict):
    function = {"name": "look", "arguments": encode({"at": place})}
    return assistant("Wait.", tool_calls=[{"id": identity, "type": "function", "function": function}])


def chat_completion():
    result = {"role": "tool", "content": "blue", "tool_call_id": "a"}
    choice = {"index": 0, "finish_reason": "tool_calls", "message": looking("b", "sea", json.dumps)}
    response = ChatCompletion(id="1", choices=[choice], created=0, model="any", object="chat.completion")
    request = {"messages": [SYSTEM, user("why"), looking("a", "sky", json.dumps), result], "tools": TOOLS}
    return {"request": request, "response": response.model_dump()}


def anthropic_message():
    def parts(identity, place):
        use = {"type": "tool_use", "id": identity, "name": "look", "input": {"at": place}}
        return [{"type": "text", "text": "Wait."}, use]

    result = user([{"type": "tool_result", "tool_use_id": "a", "content": "blue"}])
    request = {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [user("why"), assistant(parts("a", "sky")), result],
        "tools": [{"name": "look", "input_schema": {"type": "object"}}],
    }
    response = {"type": "message", "role": "assistant", "content": parts("b", "sea"), "stop_reason": "tool_use"}
    return {"request": request, "response": response}


def openai_response():
    def items(identity, place):
        text = [{"type": "output_text", "text": "Wait.", "annotations": []}]
        return [
            {"type": "reasoning", "id": "r", "summary": []},
            {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": text},
            {"type": "function_call", "call_id": identity, "name": "look", "arguments": json.dumps({"at": place})},
        ]

    asked = [user("why"), *items("a", "sky"), {"type": "function_call_output", "call_id": "a", "output": "blue"}]
    request = {"instructions": "Be brief.", "input": asked, "tools": [{"type": "function", **FUNCTION}]}
    fields = {"id": "1", "created_at": 0, "model": "any", "parallel_tool_calls": True, "tool_choice": "auto"}
    response = Response(object="response", output=items("b", "sea"), status="completed", tools=[], **fields)
    return {"request": request, "response": response.model_dump()}


WRAPPINGS = {
    "as it is": lambda line: [line],
    "as text": lambda line: [{name: json.dumps(body) for name, body in line.items()}],
    "in envelopes": lambda line: [{name: {"status_code": 200, "body": body} for name, body in line.items()}],
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.parametrize("make", [chat_completion, anthropic_message, openai_response])
def test_each_api_gives_the_same_row(make, wrapping):
    (row,) = read(WRAPPINGS[wrapping](make()), "sft")
    result = {"role": "tool", "content": "blue", "tool_call_id": "a"}
    assert row.values["prompt"] == [SYSTEM, user("why"), looking("a", "sky"), result]
    assert (row.values["completion"], row.values["tools"], row.unused) == ([looking("b", "sea")], TOOLS, ())


def test_a_prefill_is_context_within_the_reply():
    line = {"request": {"messages": [user("why"), assistant("the sky")]}, "response": {"content": " is blue"}}
    tokenizer = tiny_tokenizer()
    (sequence,) = Encoder(tokenizer, EncodingOptions()).encode([checked(line, "sft")])[0].sequences
    assert tokenizer.decode(sequence.tokens[~sequence.scored]).endswith("assistant\nthe sky")
    assert tokenizer.decode(sequence.tokens[sequence.scored]) == " is blue<|im_end|>\n"


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"response": None}, UnusableRow, "failed"),
        ({"response": {"error": {"message": "Slow down."}}}, UnusableRow, "failed"),
        ({"response": {"status_code": 502, "body": "<html>Bad gateway"}}, UnusableRow, "failed"),
        ({"error": "timeout"}, UnusableRow, "failed"),
        (call([user("why")], assistant("the"), "length"), UnusableRow, "cut short"),
        ({"response": {"content": "the", "stop_reason": "max_tokens"}}, UnusableRow, "cut short"),
        ({"response": {"output": [], "status": "incomplete"}}, UnusableRow, "incomplete"),
        (call([user("why")], assistant(None)), UnusableRow, "empty"),
        ({"response": [{"choices": []}]}, RowError, "chunks"),
        ({"response": {"choices": [{"delta": {}}]}}, RowError, "chunks"),
        ({"response": {"choices": [{}, {}]}}, RowError, "2 `choices`"),
        ({"response": {"text": "yes"}}, RowError, "whole body"),
        ({"request": {"messages": "why"}}, RowError, "list of objects"),
        ({"request": {"input": "why", "previous_response_id": "1"}, "response": {"output": []}}, RowError, "context"),
    ],
)
def test_a_call_that_cannot_train_is_named_by_its_line(change, kind, message):
    good = call([user("why")], assistant("yes"))
    with pytest.raises(RowError, match=f"row 2: .*{message}") as caught:
        read([good, good | change], "sft")
    assert type(caught.value) is kind


def numbers_by_episode(rows):
    return sorted([row.number for row in calls] for _, calls in groupby(rows, lambda row: row.values["episode"]))


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("has_id", [True, False])
def test_interleaved_calls_are_gathered(has_id, streaming):
    log = Dataset.from_list(interleaved([episode(number, number, has_id, "why") for number in (1, 2, 3)]))
    assert numbers_by_episode(read(log, "sft", streaming=streaming)) == [[1], [2, 4], [3, 5, 6]]


def test_without_ids_twins_stay_apart_and_a_retry_joins():
    first, second = episode(1, 2, has_id=False)
    assert numbers_by_episode(read([first, first, second, second, second], "sft")) == [[1, 3], [2, 4, 5]]


def test_a_stream_gives_up_an_episode_after_a_gap(monkeypatch):
    monkeypatch.setattr(episodes, "LONGEST_GAP", 4)
    early, late = episode(0, 2)
    log = [early, *episode(1, 6), late]
    assert numbers_by_episode(read(log, "sft", streaming=True)) == [[1], [2, 3, 4, 5, 6, 7], [8]]
    assert numbers_by_episode(read(log, "sft")) == [[1, 8], [2, 3, 4, 5, 6, 7]]


def test_a_score_holds_for_its_episode_even_on_a_failed_call():
    log = interleaved([episode(1, reward=1, response=None), episode(2, score=0), episode(3, label="yes", score=0.3)])
    bad_rows = BadRows()
    rows = Reader("unpaired").read(load_dataset(log), bad_rows)
    labels = [(str(row.values["episode"]), row.values["label"]) for row in rows]
    assert labels == [("1", True)] * 2 + [("2", False)] * 3 + [("3", True)] * 3
    assert (bad_rows.count, bad_rows.malformed) == (1, 0)


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (episode(1, score=0.7), "add a `label`"),
        (episode(1), "no `label`"),
        (episode(1, has_id=False, score=1), "no `label`"),
        (episode(1, score=0) + episode(1, score=1), "0 and also 1"),
    ],
)
def test_a_label_is_never_guessed(log, message):
    with pytest.raises(RowError, match=message):
        read(log, "unpaired")


def test_keep_best_chooses_whole_episodes():
    scores = {1: ("why", 0.6), 2: ("why", 0.9), 3: ("what", 0.7), 4: ("sea", 0.1)}
    log = interleaved([episode(number, question=asked, score=score) for number, (asked, score) in scores.items()])
    rows = CandidateReader("scored", threshold=0.5, best=1).read(load_dataset(log), BadRows())
    assert numbers_by_episode(rows) == [[2, 6, 10], [3, 7, 11]]


@pytest.mark.parametrize("question", [None, "yes"])
def test_an_episode_is_held_out_whole(question):
    log = [episode(number, question=question) for number in range(12)]
    for number, lines in enumerate(log):  # a sub-agent's call, which is the same in all episodes
        lines.append(call([user("what colour")], assistant("blue"), episode_id=number))
    splits = set()
    for seed in (0, 1, 2):
        (training,), (held,) = hold_out([load_dataset(interleaved(log))], Reader("sft"), 0.25, seed)
        sides = [numbers_by_episode(Reader("sft").read(side, BadRows())) for side in (training, held)]
        assert [list(map(len, side)) for side in sides] == [[4] * 9, [4] * 3]
        splits.add(str(sides[1]))
    assert len(splits) > 1


def test_other_data_keeps_its_own_episode_column():
    (row,) = read([{"prompt": [user("why")], "completion": [assistant("yes")], "episode": 3}], "sft")
    assert ("episode" in row.values, row.columns["episode"]) == (False, 3)


def test_check_shows_what_sharing_saves(tmp_path, capsys):
    log, tokenizer = [episode(1, 4, score=1), episode(2, 2, score=0)], tiny_tokenizer()
    rows = [[*line["request"]["messages"], line["response"]["choices"][0]["message"]] for line in log[0] + log[1]]
    lengths = [len(tokenizer.apply_chat_template(row, return_dict=False)) for row in rows]
    path = write_jsonl(tmp_path / "log.jsonl", interleaved(log))
    report = audit(load_dataset(path), "sft", Encoder(tokenizer, EncodingOptions()))
    assert report["saved_by_sharing"] == pytest.approx(1 - (lengths[3] + lengths[5]) / sum(lengths))
    assert f"{sum(lengths) / (lengths[3] + lengths[5]):.1f} times as many" in describe_audit(report)
    report = run(capsys, "data", "check", path)
    assert (report["task"], report["episodes"]) == ("sft", {"count": 2, "calls": 6, "most_calls": 4})
    sizes = [sum(len(turn["content"]) for turn in row) for row in rows]
    assert report["saved_by_sharing"] == pytest.approx(1 - (sizes[3] + sizes[5]) / sum(sizes))


def test_an_episode_may_span_files(tmp_path):
    (first, second), (only,) = episode(1, 2), episode(2, 1)
    write_jsonl(tmp_path / "a.jsonl", [first, only])
    write_jsonl(tmp_path / "b.jsonl", [second, only])
    report = audit(load_dataset(tmp_path / "*.jsonl"), "sft")
    assert report["episodes"]["count"] == 2
    assert report["duplicates"]["examples"] == [f"{tmp_path / 'b.jsonl'}, row 2 and {tmp_path / 'a.jsonl'}, row 2"]


@pytest.mark.parametrize("reason", ["abort", "error"])
def test_a_response_that_its_server_gave_up_is_dropped(reason):
    with pytest.raises(UnusableRow, match="cut short"):
        read([call([user("why")], assistant("the"), reason)], "sft")


def test_a_continued_message_is_read_as_a_prefill():
    messages, options = [user("why"), assistant("the sky")], {"chat_template_kwargs": {"enable_thinking": False}}
    line = call(messages, assistant(" is blue"))
    line["request"]["extra_body"] = {"continue_final_message": True, **options}
    prefilled = {"request": {"messages": messages, **options}, "response": {"content": " is blue"}}
    assert checked(line, "sft") == checked(prefilled, "sft")


def test_any_column_may_name_the_episode():
    log = [call([user(word)], assistant("yes"), trace=trace) for word, trace in (("a", 7), ("b", 8), ("c", 7))]
    assert numbers_by_episode(read(log, "sft", columns="episode=trace")) == [[1, 3], [2]]
    with pytest.raises(InputError, match="is no log"):
        read([{"text": "sky", "trace": 7}], "text", columns="episode=trace")


@pytest.mark.parametrize("how", [HeldData, StreamedData])
def test_bad_calls_are_weighed_against_all_calls(how):
    def episodes_kept(calls):
        log = [line for number in range(4) for line in episode(number, calls, error="timeout")]
        return len(list(how(load_dataset(log), Reader("sft"), Encoder(tiny_tokenizer(), EncodingOptions()), False)))

    assert episodes_kept(20) == 4
    with pytest.raises(InputError, match="4 of 40 rows"):
        episodes_kept(10)


def test_each_call_of_a_log_is_scored_once_for_its_tools():
    turns = [turn for row in read(episode(1), "sft") for turn, _ in good_turns(Case(row.where, row.values, {}))]
    assert [len(turn.values["prompt"]) for turn in turns] == [1, 3, 5]


def test_show_names_each_call_by_its_own_line(tiny, tmp_path, capsys):
    path = write_jsonl(tmp_path / "log.jsonl", interleaved([episode(1), episode(2)]))
    main(["data", "show", str(path), "--model", tiny, "--start", "2", "--rows", "2"])
    assert re.findall(r"row \d, episode \d", capsys.readouterr().out) == ["row 3, episode 1", "row 5, episode 1"]


def test_a_run_is_fitted_to_the_number_of_episodes(tiny, tmp_path, capsys):
    def chosen(rows):
        return run(capsys, "train", tiny, "--dataset_name", write_jsonl(tmp_path / "rows.jsonl", rows), "--dry_run")

    log = [episode(number, 6) for number in range(20)]
    of_log, of_rows = chosen(interleaved(log)), chosen([as_row(lines[0]) for lines in log])
    for name in ("per_device_train_batch_size", "num_train_epochs", "warmup_steps", "learning_rate"):
        assert of_log[name] == of_rows[name]


def test_an_id_written_as_a_float_names_the_same_episode():
    assert episodes._given_id({"episode": 12.0}, ()) == episodes._given_id({"episode_id": 12}, ()) == "12"
