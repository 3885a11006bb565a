import html
import json
import re
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from transformers.integrations import WandbCallback

from tests.commands import read_jsonl
from tests.text import make_rows, tiny_tokenizer
from tests.training import trained

HOSTILE = "**a** | <b>b</b>\n![c](d) `e` &lt; \x1b[2J"
ROWS = make_rows("chat_prompt", 2)


def rollout(prompts, trainer):
    encode = trainer.processing_class.encode
    return {"prompt_ids": [[5]] * 4, "completion_ids": [[*encode(HOSTILE), 2], encode("no")] * 2}


def first(completions, log_extra, **_):
    log_extra("note", ["x", 3] * 2)
    return [1.0, 0.0] * 2


def second(**_):
    return [2.0, None] * 2


OPTIONS = {"reward_funcs": [first, second], "rollout_func": rollout, "scale_rewards": "none", "log_completions": True}
OPTIONS |= {"num_generations": 2, "per_device_train_batch_size": 4}


def test_the_file_the_console_and_tensorboard_show_what_each_completion_earned(tmp_path, caplog):
    assert tiny_tokenizer().decode(tiny_tokenizer().encode(HOSTILE)) == HOSTILE
    trained("GRPO", tmp_path, ROWS, report_to="tensorboard", logging_steps=10, **OPTIONS)

    lines = map(json.loads, (tmp_path / "completions.jsonl").read_text(encoding="utf-8").splitlines())
    found = [(it["rewards"]["second"], it["reward"], it["advantage"], it["stop_reason"]) for it in lines]
    assert found == [(2, 3, 1.5, "stop"), (None, 0, -1.5, "length")] * 2

    (table,) = [message for message in caplog.messages if message.startswith("Step 1, 2 of 4 completions")]
    assert [" ".join(line.split()) for line in table.splitlines()[3:]] == [
        "first second total note advantage stop_reason completion",
        "1.000 2.000 3.000 x 1.500 stop **a** | <b>b</b>",
        "![c](d) `e` &lt; \\x1b[2J",
        "0.000 - 0.000 3 -1.500 length no",
    ]

    (folder,) = (tmp_path / "runs").iterdir()
    (event,) = EventAccumulator(str(folder)).Reload().Tensors("completions/text_summary")
    page = markdown_to_safe_html(event.tensor_proto.string_val[0])
    assert set(re.findall(r"<(\w+)", page)) == {"table", "thead", "tbody", "tr", "th", "td", "br"}
    cells = [html.unescape(cell.replace("<br>", "\n")) for cell in re.findall("<td>(.*?)</td>", page)]
    assert cells[3:10] == [HOSTILE.replace("\x1b", "\\x1b"), "1.000", "2.000", "3.000", "x", "1.500", "stop"]


@pytest.mark.parametrize(("options", "rows"), [({}, 4), ({"log_unique_prompts": True}, 2)])
def test_wandb_gets_a_table_of_training_and_one_of_evaluation(options, rows, tmp_path):
    class Tracker(WandbCallback):
        """A stand-in for the paid service."""

        def __init__(self):
            self._wandb, self._initialized = SimpleNamespace(log=sent.update, Table=dict), True

        on_train_begin = on_log = on_train_end = lambda *_, **__: None

    sent, held_out = {}, make_rows("chat_prompt", 2, seed=1)
    trained("GRPO", tmp_path, ROWS, eval_dataset=held_out, callbacks=[Tracker()], **OPTIONS | options).evaluate()
    for table in (sent["completions"], sent["eval_completions"]):
        row = dict(zip(table["columns"], table["data"][0], strict=True))
        assert (len(table["data"]), row["completion"], row["second"], row["advantage"]) == (rows, HOSTILE, 2, 1.5)
        assert {type(cells[table["columns"].index("note")]) for cells in table["data"]} == {str}


def test_a_held_out_sample_names_its_set(tmp_path):
    sets = {name: make_rows("chat_prompt", 2, seed=seed) for seed, name in enumerate(("easy", "hard"), 1)}
    trained("GRPO", tmp_path, ROWS, eval_dataset=sets, **OPTIONS).evaluate()
    saved = {(line["set"], line["prompt"][-1]["content"]) for line in read_jsonl(tmp_path / "eval_completions.jsonl")}
    assert saved == {(f"eval_{name}", row["prompt"][-1]["content"]) for name, rows in sets.items() for row in rows}
