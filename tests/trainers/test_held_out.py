"""Rows that are trained on stay out of evaluation, and a resumed run has the tokens that it had."""

import json

import pytest
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.text import CHATML, assistant, make_rows, tiny_tokenizer, user
from tests.training import StopAt, build, logged, trained
from trl_ext import InputError
from trl_ext.data import mix
from trl_ext.evaluation.report import write_report
from trl_ext.runs.trained_rows import TRAINED_ROWS, TrainedRows

ROWS, FRESH = make_rows("chat_completion"), make_rows("chat_completion", 3, seed=1)


def stream(rows):
    return Dataset.from_list(rows).to_iterable_dataset()


def test_trained_rows_are_left_out_and_counted(tmp_path, caplog):
    trainer = trained("SFT", tmp_path, ROWS, eval_dataset=ROWS[:2] + FRESH)
    metrics = trainer.evaluate()
    assert metrics["eval_trained_rows_left_out"] == 2 and "Left 2 of 5 rows out" in caplog.text
    assert metrics["eval_loss"] == trainer.evaluate(FRESH)["eval_loss"]
    assert trainer.evaluate(mix([ROWS, FRESH]))["eval_loss"] == metrics["eval_loss"]
    assert any("2 rows" in warning for warning in write_report(tmp_path)[1])


def test_training_rows_are_measured_only_under_that_name(tmp_path):
    with pytest.raises(InputError, match="No row of eval_dataset is held out"):
        build("GRPO", tmp_path, eval_dataset=make_rows("chat_prompt", 2))
    trainer = build("SFT", tmp_path, ROWS, eval_dataset={"train": ROWS})
    assert trainer.evaluate()["eval_train_loss"] == trainer.evaluate(ROWS, metric_key_prefix="train")["train_loss"]


def test_a_run_knows_the_rows_of_the_runs_before_it(tmp_path):
    first = trained("SFT", tmp_path / "first", ROWS)
    first.save_model()
    for number, model in enumerate((str(tmp_path / "first"), first.model)):
        second = trained("SFT", tmp_path / str(number), FRESH[:1], model, eval_dataset=ROWS[:3] + FRESH)
        second.save_model()
        assert len(second.eval_dataset) == 2 and len(TrainedRows.read(tmp_path / str(number))) == 9


def test_an_adapter_that_the_user_loaded_is_a_gap_in_the_record(tiny, tmp_path):
    for is_new in (True, False):
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny), LoraConfig(r=2, init_lora_weights=is_new))
        trained("SFT", folder := tmp_path / str(is_new), ROWS, model).save_model()
        assert TrainedRows.read(folder).has_gaps is not is_new


def test_a_streams_rows_are_left_out_once_they_have_come(tmp_path):
    rows = [{"text": f"it is {number}"} for number in range(400)]
    options = {"max_steps": 2, "per_device_train_batch_size": 200, "eval_strategy": "steps", "eval_steps": 2}
    trainer = trained("SFT", tmp_path, stream(rows), eval_dataset=[rows[-1], {"text": "why"}], **options)
    assert logged(trainer, "eval_loss") == [trainer.evaluate([{"text": "why"}])["eval_loss"]]


def test_formatted_rows_are_known_by_their_prompts(tmp_path):
    rows = make_rows("completion", 10)
    trainer = build("SFT", tmp_path, rows, formatting_func=lambda row: "".join(row.values()), eval_split=0.2)
    assert sum(row in trainer.training_data.trained_rows for row in rows) == len(trainer.train_dataset) == 8


def test_the_stored_record(tmp_path):
    chat = [user("Hi"), assistant("Hello"), user("Why?"), assistant("So.")]
    TrainedRows([{"messages": chat}, {"text": "sky"}]).write(tmp_path)
    stored = json.loads((tmp_path / TRAINED_ROWS).read_bytes())
    assert stored["prompts"] == "mm7q17sAIyq+H+rpeciKw4jOqWJGVKzD", "Saved models hold these keys. Raise the format."
    rows = TrainedRows.read(tmp_path)
    assert {"prompt": "hi"} in rows and {"prompt": chat[:3]} in rows
    assert {"messages": [*chat[:2], user("How?"), chat[3]]} not in rows
    (tmp_path / TRAINED_ROWS).write_text(json.dumps(stored | {"prompts": stored["prompts"][::-1]}), encoding="utf-8")
    with pytest.raises(InputError, match="damaged"):
        TrainedRows.read(tmp_path)


@pytest.mark.parametrize(("method", "wrap"), [("SFT", list), ("SFT", stream), ("GRPO", list)])
def test_resuming_needs_the_same_tokens(method, wrap, tmp_path):
    def resume(rows=ROWS, **options):
        return trained(method, tmp_path, wrap(rows), max_steps=2, resume_from_checkpoint="auto", **options)

    resume(callbacks=[StopAt(1)])
    with pytest.raises(InputError, match="other tokens, with another `chat_template`"):
        resume(tokenizer=tiny_tokenizer("Be brief." + CHATML))
    with pytest.raises(InputError, match="other data"):
        resume(ROWS[::-1])
    if method == "SFT":
        with pytest.raises(InputError, match="`max_length`"):
            resume(max_length=24, skip_bad_rows=True)
    harmless = {"max_length": 500} if wrap is list else {}
    assert resume(**harmless).state.global_step == 2


def test_rows_given_to_step_are_known_as_trained(tmp_path):
    trainer = build("RFT", tmp_path)
    trainer.step(ROWS)
    scored = [row | {"reward": 1.0} for row in ROWS[:2] + FRESH]
    assert trainer.evaluate(scored)["eval_trained_rows_left_out"] == 2
