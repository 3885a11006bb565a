import json

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from tests.commands import fails, read_jsonl, run, write_jsonl
from tests.text import make_rows, tiny_tokenizer
from tests.tiny import tiny_classifier
from tests.training import StopAt, trained
from trl_ext.evaluation.evaluator import Evaluator
from trl_ext.generation.local_model import LocalModel

FAST = ("--max_new_tokens", 5, "--precision", "float32")
REWARDS = """
def even(completion_ids, **_):
    return [float(tokens[0] % 2 == 0) for tokens in completion_ids]
"""


@pytest.fixture(scope="module")
def tuned(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    trained("DPO", folder, model=tiny, learning_rate=3.0).save_model()
    return folder


@pytest.fixture
def measure(tuned, tmp_path, capsys):
    def measure(rows, *flags, model=tuned):
        data = write_jsonl(tmp_path / "data.jsonl", rows)
        return run(capsys, "eval", model, "--dataset_name", data, "--output_dir", tmp_path / "out", *FAST, *flags)

    return measure


@torch.no_grad()
def plain_scores(model, row, side):
    tokenizer = tiny_tokenizer()
    prompt = tokenizer.encode(row["prompt"])
    tokens = torch.tensor([*prompt, *tokenizer.encode(row[side]), tokenizer.eos_token_id])
    logps = model(tokens[None]).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return logps, logps.gather(1, tokens[len(prompt) :, None])[:, 0]


def test_likelihood_measures_equal_a_plain_forward_pass(measure, tiny, tuned, tmp_path):
    rows = make_rows("pair", 6, seed=5)
    summary = measure(rows)
    model, base = map(AutoModelForCausalLM.from_pretrained, (tuned, tiny))
    assert summary["base"] == tiny
    for row, result in zip(rows, read_jsonl(tmp_path / "out/rows.jsonl"), strict=True):
        ours, theirs = ([plain_scores(it, row, side) for side in ("chosen", "rejected")] for it in (model, base))
        margin, base_margin = (it[0][1].sum() - it[1][1].sum() for it in (ours, theirs))
        kl = torch.cat([(a.exp() * (a - b)).sum(-1) for (a, _), (b, _) in zip(ours, theirs, strict=True)]).mean()
        wanted = {"accuracy": margin > 0, "accuracy_over_base": margin > base_margin}
        wanted |= {"nll": -ours[0][1].mean(), "kl_from_base": kl}
        for name, value in wanted.items():
            assert result["measures"][name] == pytest.approx(float(value), rel=1e-2), name
    assert all(figure["low"] <= figure["mean"] <= figure["high"] for figure in summary["measures"].values())


def test_an_adapter_is_measured_against_its_base(measure, tiny, tmp_path):
    adapter = LoraConfig(target_modules="all-linear")
    trained("DPO", tmp_path / "lora", model=tiny, learning_rate=9.0, peft_config=adapter).save_model()
    assert measure(make_rows("chat_pair", seed=1), model=tmp_path / "lora")["measures"]["kl_from_base"]["low"] > 0


def test_a_run_from_an_adapter_is_measured_against_that_adapter(measure, tiny, tmp_path):
    adapter, seen = LoraConfig(target_modules="all-linear"), make_rows("chat_completion", seed=2)
    trained("SFT", tmp_path / "sft", seen, model=tiny, learning_rate=1.0, peft_config=adapter).save_model()
    trained("DPO", tmp_path / "dpo", model=str(tmp_path / "sft"), learning_rate=1.0).save_model()
    rows = seen[:1] + make_rows("chat_completion", 2, seed=1)
    first, second = (measure(rows, "--shown_answers", 0, model=tmp_path / name) for name in ("sft", "dpo"))
    assert second["measures"]["nll"]["base"]["mean"] == pytest.approx(first["measures"]["nll"]["mean"], rel=1e-5)
    assert first["measures"]["nll"]["mean"] != pytest.approx(first["measures"]["nll"]["base"]["mean"], rel=1e-3)
    assert second["trained_rows_left_out"] == 1 and second["known_held_out"]


def test_pass_at_k(measure, tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS, encoding="utf-8")
    summary = measure(make_rows("chat_prompt", seed=1), "--reward_funcs", f"{tmp_path}/rewards.py:even", "--samples", 4)
    rewards = [[it["reward"] for it in row["answers"]] for row in read_jsonl(tmp_path / "out/rows.jsonl")]
    assert 0 < summary["measures"]["pass@1"]["mean"] == sum(map(sum, rewards)) / 32 < 1
    assert summary["measures"]["pass@4"]["mean"] == sum(map(any, rewards)) / 8


def test_an_interrupted_evaluation_goes_on(measure, tmp_path, monkeypatch):
    rows, real, seen = make_rows("chat_pair", seed=1), Evaluator.measure, []

    def counting(self, model, cases, *rest):
        seen.extend(cases)
        if len(seen) == 6:
            raise KeyboardInterrupt
        return real(self, model, cases, *rest)

    monkeypatch.setattr(Evaluator, "measure", counting)
    with pytest.raises(SystemExit):
        measure(rows, "--generation_rows", 2)
    with (tmp_path / "out/rows.jsonl").open("a", encoding="utf-8") as file:
        file.write('{"row": "cut sh')
    resumed = measure(rows, "--generation_rows", 2)
    assert len(seen) == 6 + 4
    (tmp_path / "out").rename(tmp_path / "resumed")
    assert measure(rows, "--generation_rows", 2) == resumed
    assert measure(rows[:5])["rows"] == 5 and (tmp_path / "out/earlier/1/rows.jsonl").exists()


def test_rows_that_the_run_trained_on_are_left_out(measure, tiny, tuned, tmp_path, capsys):
    seen, fresh = make_rows("chat_pair"), make_rows("chat_pair", 3, seed=1)
    summary = measure(seen[:2] + fresh)
    assert (summary["rows"], summary["trained_rows_left_out"]) == (3, 2)
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "Left out 2 rows" in page and "Held out" in page
    assert summary["measures"] == measure(fresh)["measures"]
    data = write_jsonl(tmp_path / "seen.jsonl", seen)
    assert "No row of" in fails(capsys, "eval", tuned, "--dataset_name", data, "--output_dir", tmp_path / "out")
    assert not measure(fresh, model=tiny)["known_held_out"]
    assert "Held out" not in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_a_users_function_scores_the_kept_answers_again(measure, endpoint, tmp_path, monkeypatch):
    reward = (
        f"def paid(completions, **_):\n    return [float(open({str(tmp_path / 'pay')!r}).read())] * len(completions)"
    )
    (tmp_path / "rewards.py").write_text(reward, encoding="utf-8")

    def pay(amount):
        (tmp_path / "pay").write_text(amount, encoding="utf-8")
        return judged(measure, endpoint, lambda _: "Better: 1", "--reward_funcs", f"{tmp_path}/rewards.py:paid")

    assert pay("1")["measures"]["reward"]["mean"] == 1
    asked = len(endpoint.requests)
    monkeypatch.delattr(LocalModel, "sample")
    reward = pay("3")["measures"]["reward"]
    assert reward["mean"] == reward["base"]["mean"] == 3 and len(endpoint.requests) == asked > 0
    assert read_jsonl(tmp_path / "out/earlier/1/rows.jsonl")[0]["measures"]["reward"] == 1


def test_a_report_drops_the_evaluation_of_an_earlier_step(tiny, tmp_path, capsys):
    trained("SFT", tmp_path, model=tiny, max_steps=2, callbacks=[StopAt(1)])
    data = write_jsonl(tmp_path / "data.jsonl", make_rows("chat_completion", 2, seed=1))
    assert run(capsys, "eval", tmp_path, "--dataset_name", data, *FAST)["known_held_out"]
    trained("SFT", tmp_path, model=tiny, max_steps=2, resume_from_checkpoint=True)
    assert "gone on since step 1" in run(capsys, "report", tmp_path)["warnings"][-1]
    assert "Held out" not in (tmp_path / "report.html").read_text(encoding="utf-8")


def judged(measure, endpoint, reply, *flags):
    endpoint.reply = lambda request: reply(json.loads(request.text))
    return measure(make_rows("chat_prompt", seed=1), "--judge", "big", "--judge_url", endpoint.url, *flags)


def test_a_judge_is_asked_in_both_orders(measure, endpoint, tmp_path):
    summary = judged(measure, endpoint, lambda it: f"Better: {1 + (it['response 2'] > it['response 1'])}")
    texts = [
        (it["answers"][0]["text"], it["base_answers"][0]["text"]) for it in read_jsonl(tmp_path / "out/rows.jsonl")
    ]
    assert any(ours != theirs for ours, theirs in texts)
    assert summary["measures"]["win_rate"]["mean"] == sum((a > b) + (a == b) / 2 for a, b in texts) / 8
    assert summary["measures"]["answer_tokens"]["base"]["mean"] > 0


def test_a_judge_that_goes_by_position_gives_ties(measure, endpoint):
    assert judged(measure, endpoint, lambda _: "Better: 1")["outcomes"]["ties"] == 8


def test_an_unreadable_verdict_is_counted_and_not_guessed(measure, endpoint):
    summary = judged(measure, endpoint, lambda _: "Both are fine.")
    assert summary["outcomes"]["unreadable"] == summary["measures"]["win_rate"]["missing"] > 0
    assert summary["outcomes"]["wins"] == summary["outcomes"]["losses"] == 0
    again = judged(measure, endpoint, lambda _: "Both are fine.")  # which asks the judge nothing
    for result in (summary, again):
        assert any("no `win_rate`" in line and "ended with 'Both are fine.'" in line for line in result["warnings"])


def test_criteria(measure, endpoint):
    summary = judged(measure, endpoint, lambda _: "Score: 3", "--criteria", '{"kind": "It is gentle."}')
    assert summary["measures"]["rubric/kind"]["mean"] == pytest.approx(0.3)
    assert "It is gentle." in endpoint.requests[0].body["messages"][0]["content"]


def test_a_reward_model_or_a_local_model_is_a_judge(measure, tiny, tmp_path):
    tiny_classifier().save_pretrained(tmp_path / "scorer")
    tiny_tokenizer().save_pretrained(tmp_path / "scorer")
    outcomes = measure(make_rows("chat_prompt", seed=1), "--judge", tmp_path / "scorer")["outcomes"]
    assert outcomes["wins"] + outcomes["losses"] > 0 == outcomes["unreadable"]
    assert (
        measure(make_rows("chat_prompt", 2, seed=1), "--judge", tiny)["outcomes"]["unreadable"] > 0
    )  # it writes nonsense


@pytest.mark.parametrize(
    ("kind", "flags", "words"),
    [
        ("chat_prompt", (), "nothing to measure"),
        ("text", ("--reward_funcs", "format"), "need prompts"),
        ("pair", ("--samples", 4), "needs `reward_funcs`"),
        ("pair", ("--judge", "format"), "needs a `base`"),
    ],
)
def test_wrong_input(kind, flags, words, tiny, tmp_path, capsys):
    data = write_jsonl(tmp_path / "data.jsonl", make_rows(kind, seed=1))
    assert words in fails(capsys, "eval", tiny, "--dataset_name", data, "--output_dir", tmp_path / "out", *flags)
