import io

import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM

from tests.commands import fails, read_jsonl
from tests.text import assistant, make_rows, tiny_tokenizer, user
from tests.training import StopAt, build, logged, low_tokens, save_tiny, trained, weights
from trl_ext import BestOfN, InputError, WinRateCallback
from trl_ext.cli.main import main

QUESTIONS = ["why", "what colour is the sky", "is it green"]


def plain_reply(folder, messages, length):
    tokenizer = tiny_tokenizer()
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    tokens = AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=length, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def test_a_chat_remembers_resets_and_saves(tiny, tmp_path, monkeypatch, capsys):
    other, saved = save_tiny(tmp_path / "other", "qwen3"), tmp_path / "chats.jsonl"
    lines = f"forgotten\n/reset\n/set max_new_tokens 4\nwhy\nand\n/save {saved}\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(lines))
    flags = "--temperature 0 --system yes --max_new_tokens 2 --precision float32"
    main(["chat", tiny, "--against", other, *flags.split()])
    assert capsys.readouterr().out.count(f"[{other}]") == 3
    for folder, row in zip((tiny, other), read_jsonl(saved), strict=True):
        wanted = [{"role": "system", "content": "yes"}]
        for question in ("why", "and"):
            wanted += [user(question), assistant(plain_reply(folder, [*wanted, user(question)], 4))]
        assert row["messages"] == wanted


def test_a_wrong_setting_in_a_chat(tiny, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("/set top_p 7\n"))
    assert "`top_p` must be" in fails(capsys, "chat", tiny)


def test_best_of_n_takes_the_best_whatever_the_other_prompts(tiny):
    best_of = BestOfN(tiny, low_tokens, n=6, max_new_tokens=6)
    ranked = best_of.rank(QUESTIONS)
    assert all(len(group) == 6 and group[0]["reward"] == max(it["reward"] for it in group) for group in ranked)
    assert best_of(QUESTIONS[1:]) == [group[0]["text"] for group in ranked[1:]]


@pytest.mark.parametrize(("task", "method"), [("sft", "SFT"), ("preference", "DPO")])
def test_best_of_n_writes_what_trains(task, method, tiny, tmp_path):
    best_of = BestOfN(tiny, low_tokens, n=24, max_new_tokens=100)
    assert best_of.write(QUESTIONS, tmp_path / "rows.jsonl", task) == 3
    assert trained(method, tmp_path / "run", tmp_path / "rows.jsonl").state.global_step == 1
    with pytest.raises(InputError, match="already exists"):
        best_of.write(QUESTIONS, tmp_path / "rows.jsonl", task)
    assert best_of.write(QUESTIONS, tmp_path / "rows.jsonl", task, min_reward=2, overwrite=True) == 0


def with_win_rate(folder, *callbacks, judged=True):
    held_out = Dataset.from_list(make_rows("chat_completion", 2, seed=1))
    options = {"eval_strategy": "steps", "eval_steps": 1, "per_device_train_batch_size": 2, "learning_rate": 0.5}
    trainer = build("SFT", folder, eval_dataset=held_out, eval_on_start=True, callbacks=list(callbacks), **options)
    if judged:
        trainer.add_callback(WinRateCallback(has_words, trainer, QUESTIONS, max_new_tokens=6))
    return trainer


def has_words(completions, **_):
    return [completion[0]["content"].count(" ") for completion in completions]


def test_the_win_rate_rises_survives_a_resume_and_leaves_training_alone(tmp_path):
    whole, unjudged = with_win_rate(tmp_path / "a"), with_win_rate(tmp_path / "b", judged=False)
    for trainer in (whole, unjudged, with_win_rate(tmp_path / "c", StopAt(2))):
        trainer.train()
    (resumed := with_win_rate(tmp_path / "c")).train(resume_from_checkpoint=True)
    rates = logged(whole, "eval_win_rate")
    assert rates[0] == 0.5 < rates[-1]
    assert logged(resumed, "eval_win_rate") == rates
    assert weights(whole.model).equal(weights(unjudged.model))
