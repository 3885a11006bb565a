"""What `trl-ext train` fits to the data, and what it says of the result."""

import re
import shutil
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import trl_ext
from tests import training as tiny_training
from tests.calling import short_agent
from tests.commands import fails, read_jsonl, run, write_jsonl
from tests.text import make_rows
from trl_ext.automation import fitting
from trl_ext.automation.verdict import judge
from trl_ext.cli.main import main
from trl_ext.runs.record import read_run

LOW_TOKENS = f"{tiny_training.__file__}:low_tokens"


@pytest.fixture
def flags(tiny, tmp_path):
    def for_rows(rows, *more):
        data = write_jsonl(tmp_path / "rows.jsonl", rows)
        return "train", tiny, "--dataset_name", data, "--output_dir", tmp_path / "run", *more

    return for_rows


@pytest.mark.parametrize(
    ("count", "wanted"),
    [
        (20, {"eval_split": None, "per_device_train_batch_size": 4, "num_train_epochs": 3}),
        (100, {"eval_split": 0.2, "per_device_train_batch_size": 8, "num_train_epochs": 3, "warmup_steps": 3}),
        (1000, {"eval_split": 0.1, "per_device_train_batch_size": 16, "num_train_epochs": 1}),
    ],
)
def test_the_run_fits_the_number_of_rows(count, wanted, flags, capsys):
    chosen = run(capsys, *flags(make_rows("messages", count), "--dry_run"))
    assert {name: chosen.get(name) for name in wanted} == wanted
    assert chosen["assistant_only_loss"] and chosen["data"]["rows"] == count
    assert chosen["data"]["scored_tokens"] < 0.6 * chosen["data"]["tokens"]


def picky_agent(row, url, key):
    return short_agent(row, url, key) if row["answer"] % 4 else row["no such column"]


def test_an_agent_is_trained_and_measured_on_rows_of_its_own(flags, capsys, tmp_path):
    rows = [{"question": f"why {number}", "answer": number} for number in range(50)]
    given = flags(rows, "--agent", f"{__file__}:picky_agent", "--num_generations", 2, "--max_steps", 1)
    chosen = run(capsys, *given, "--dry_run")
    assert (chosen["method"], chosen["data"]["rows"], chosen["eval_split"]) == ("grpo", 50, 0.2)
    assert "reward_funcs" not in chosen
    change = run(capsys, *given, "--log_completions")["held_out"]["measures"]["reward"]["change"]
    saved = read_jsonl(tmp_path / "run/eval_completions.jsonl")
    assert {line["step"] for line in saved} == {0, 1} and 0 < change["rows"] == len(saved) / 4 < 10


class Doubling:
    def reset(self, answer, **_):
        self.answer = answer
        return f"what is {answer}"

    def get_reward(self):
        return 2.0 * self.answer


def test_an_environment_is_the_only_reward_and_its_rows_need_no_prompt(flags, tiny, capsys, tmp_path):
    environment = "--environment_factory", f"{__file__}:Doubling"
    given = flags([{"answer": number} for number in range(50)], *environment, "--num_generations", 2, "--max_steps", 1)
    chosen = run(capsys, *given, "--dry_run")
    assert (chosen["method"], chosen["data"]["rows"], chosen["eval_split"]) == ("grpo", 50, 0.2)
    assert "reward_funcs" not in chosen
    verdict = run(capsys, *given, "--max_completion_length", 2, "--log_completions")["held_out"]
    saved = read_jsonl(tmp_path / "run/eval_completions.jsonl")
    assert verdict["measures"]["reward"]["after"]["mean"] == pytest.approx(fmean(2 * line["answer"] for line in saved))
    assert verdict["answers"][0]["prompt"] == f"what is {saved[0]['answer']}"
    assert "use `trl-ext grpo`" in fails(capsys, "train", tiny, *environment)


def test_rows_without_prompts_are_held_out_by_their_content(flags, tiny, capsys, tmp_path):
    given = "--environment_factory", f"{__file__}:Doubling", "--dry_run"
    assert "eval_split" not in run(capsys, *flags([{"answer": number % 2} for number in range(50)], *given))
    (folder := tmp_path / "splits").mkdir()
    for split, numbers in {"train": range(50), "test": range(50, 70)}.items():
        write_jsonl(folder / f"{split}.jsonl", [{"answer": number} for number in numbers])
    assert run(capsys, "train", tiny, "--dataset_name", folder, *given)["do_eval"]


class OnlyTools:
    def reset(self, **_):
        return None


def test_an_environment_without_a_reward_gets_the_one_that_suits_the_answers(flags, capsys):
    rows = [{"prompt": f"what is {number}", "answer": number} for number in range(8)]
    chosen = run(capsys, *flags(rows, "--environment_factory", f"{__file__}:OnlyTools", "--dry_run"))
    assert chosen["reward_funcs"] == ["gsm8k"]


@pytest.mark.parametrize(
    ("usual", "steps", "width", "lora", "wanted"),
    [
        (1e-6, 5000, 8192, False, 1e-6),
        (1e-6, 250, 1024, False, 4e-6),
        (1e-6, 1, 576, False, 1.5e-5),
        (2e-5, 30, 4096, False, 2.4e-5),
        (2e-5, 30, 576, True, 5e-4),
        (1e-4, 30, 4096, False, 1e-4),
    ],
)
def test_the_rate_rises_for_short_runs_and_narrow_models_within_limits(usual, steps, width, lora, wanted):
    assert fitting.rate(usual, steps, width, lora) == wanted


def test_what_the_user_gives_wins(flags, capsys):
    given = {"eval_split": None, "learning_rate": 0.5, "num_train_epochs": 7, "assistant_only_loss": False}
    given["per_device_train_batch_size"] = 32
    words = [word for name, value in given.items() for word in (f"--{name}", value)]
    chosen = run(capsys, *flags(make_rows("messages", 100), "--dry_run", *words))
    assert given.items() <= chosen.items() and "warmup_steps" not in chosen


def test_dpo_gets_a_loss_on_the_chosen_answers_unless_the_user_names_the_losses(flags, capsys):
    command = flags(make_rows("chat_pair"), "--dry_run")
    assert run(capsys, *command)["loss_type"] == ["sigmoid", "sft"]
    assert run(capsys, *command, "--loss_type", "sigmoid")["loss_type"] == "sigmoid"
    assert run(capsys, *command, "--loss_type", "ipo", "hinge")["loss_type"] == ["ipo", "hinge"]
    assert run(capsys, *command, "--label_smoothing", 0.1, "--ld_alpha", 0.5)["label_smoothing"] == 0.1


@pytest.mark.parametrize(("seed", "wanted"), [(1, "do_eval"), (0, "eval_split")])
def test_a_test_split_serves_unless_it_is_trained_on(seed, wanted, tiny, tmp_path, capsys):
    (data := tmp_path / "data").mkdir()
    write_jsonl(data / "train.jsonl", make_rows("chat_pair", 40))
    write_jsonl(data / "test.jsonl", make_rows("chat_pair", 10, seed))
    assert run(capsys, "train", tiny, "--dataset_name", data, "--dry_run").keys() & {"do_eval", "eval_split"} == {
        wanted
    }


def test_rows_that_the_model_has_met_are_not_held_out(flags, tmp_path, capsys):
    command = flags(make_rows("chat_completion", 40), "--max_steps", 1)
    assert run(capsys, *command, "--eval_split", "none")["held_out"]["outcome"] == "not measured"
    assert "eval_split" not in run(capsys, "train", tmp_path / "run", *command[2:4], "--dry_run")


def test_a_dry_run_finds_what_would_stop_the_run(flags, tmp_path, capsys):
    rows = make_rows("chat_pair", 80)
    assert "row 81" in fails(capsys, *flags([*rows, rows[0] | {"chosen": None}], "--dry_run"))
    assert "max_length" in fails(capsys, *flags(rows, "--dry_run", "--max_length", 8))
    assert "`beta`" in fails(capsys, *flags(rows, "--dry_run", "--beta", -1))
    assert not (tmp_path / "run").exists()


def test_a_dry_run_reads_and_tokenises_as_the_trainer_does(flags, tmp_path, capsys):
    rows = [{"prompt": "why", "completion": "blue sky " * count, "reward": count % 2} for count in range(1, 9)]
    words = "--method", "rft", "--added_tokens", "blue sky ", "--max_steps", 1, "--use_cpu"
    counts = run(capsys, *flags(rows, *words, "--dry_run"))["data"]
    run(capsys, *flags(rows, *words))
    assert counts["rows"] == 4
    assert counts.items() <= read_run(tmp_path / "run")["data"].items()


def test_the_figures_are_those_of_the_plain_models(flags, tiny, tmp_path, capsys):
    held, tokenizer = make_rows("chat_pair", 8, seed=1), AutoTokenizer.from_pretrained(tiny)

    @torch.no_grad()
    def logp(model, messages):
        tokens = torch.tensor([tokenizer.encode(tokenizer.apply_chat_template(messages, tokenize=False))])
        return -model(tokens, labels=tokens).loss.item() * (tokens.shape[1] - 1)

    more = "--eval_dataset_name", write_jsonl(tmp_path / "held.jsonl", held), "--learning_rate", 0.01, "--max_steps", 4
    result = run(capsys, *flags(make_rows("chat_pair", 16), *more))
    for side, folder in (("before", tiny), ("after", tmp_path / "run")):
        model = AutoModelForCausalLM.from_pretrained(folder)
        margins = [logp(model, it["prompt"] + it["chosen"]) - logp(model, it["prompt"] + it["rejected"]) for it in held]
        figures = result["held_out"]["measures"]
        assert figures["margin"][side]["mean"] == pytest.approx(fmean(margins), abs=1e-3)
        assert figures["accuracy"][side]["mean"] == fmean(margin > 0 for margin in margins)
    asked = {" ".join(row["prompt"][0]["content"].split()) for row in held}
    assert len(asked & {answer["prompt"].strip() for answer in result["held_out"]["answers"]}) == 3
    assert "eval_loss" in result and read_run(tmp_path / "run")["held_out"]["measures"] == figures


@pytest.mark.parametrize(
    ("kind", "more", "measure"),
    [
        ("messages", [], "nll"),
        ("text", ["--max_length", 64], "nll"),
        ("chat_labelled", [], "margin"),
        ("chat_pair", ["--method", "reward"], "accuracy"),
        ("chat_prompt", ["--reward_funcs", LOW_TOKENS, "--max_completion_length", 4], "reward"),
    ],
)
def test_a_model_that_has_not_moved_is_not_called_better(kind, more, measure, flags, capsys):
    found = run(capsys, *flags(make_rows(kind, 40), "--learning_rate", 0, "--max_steps", 1, *more))["held_out"]
    name, figure = next(iter(found["measures"].items()))
    assert (found["outcome"], name, figure["change"]["mean"]) == ("within noise", measure, 0)
    assert all(answer["before"] == answer["after"] for answer in found["answers"])


@pytest.mark.parametrize(
    ("changes", "prompts", "words"),
    [
        ([-1] * 8, "abcdefgh", "got better: on 8 held-out prompts, the loss on the good answers went from 2.000 to 1"),
        ([1] * 8, "abcdefgh", "got worse"),
        ([-1, 1, -1, 1, -1, 1, -1, -1], "abcdefgh", "within noise"),
        ([-1] * 8, "aabbccdd", "on 4 held-out prompts.* too few"),
    ],
)
def test_noise_is_not_called_a_change(changes, prompts, words):
    rows = [
        {"prompt": it, "before": {"nll": 2}, "after": {"nll": 2 + by}} for it, by in zip(prompts, changes, strict=True)
    ]
    assert re.search(words, judge(rows).summary)


def test_a_gain_does_not_hide_a_loss():
    row = {"before": {"accuracy": 0, "nll": 1}, "after": {"accuracy": 1, "nll": 3}}
    assert judge([row] * 8).summary.endswith(
        "But the loss on the good answers went from 1.000 to 3.000, which is worse."
    )


def test_measuring_changes_no_weight_and_survives_a_resume(flags, tmp_path, capsys):
    command = flags(make_rows("messages", 40), "--max_steps", 4, "--save_steps", 2, "--learning_rate", 0.01)
    main(list(map(str, command)))
    ending, folder = capsys.readouterr().out.partition("\n\n")[2], tmp_path / "run"
    assert "Before: " in ending and ending.splitlines()[-1].startswith("The model got better: on 8 held-out prompts")
    run(capsys, "sft", "--config", folder / "settings.yaml", "--output_dir", tmp_path / "plain")
    assert (folder / "model.safetensors").read_bytes() == (tmp_path / "plain/model.safetensors").read_bytes()
    shutil.rmtree(folder / "checkpoint-4")
    main([*map(str, command), "--resume_from_checkpoint", "auto"])
    assert capsys.readouterr().out.partition("\n\n")[2] == ending


@pytest.mark.parametrize(("method", "kind"), [("SFT", "messages"), ("DPO", "chat_pair")])
def test_a_run_that_began_with_other_defaults_resumes_with_them(method, kind, tiny, tmp_path):
    data, options = write_jsonl(tmp_path / "rows.jsonl", make_rows(kind, 40)), {"max_steps": 2, "save_steps": 1}
    config = getattr(trl_ext, f"{method}Config")(str(tmp_path), per_device_train_batch_size=16, **options)
    first = getattr(trl_ext, f"{method}Trainer")(tiny, args=config, train_dataset=data)
    first.train()
    checkpoint = str(tmp_path / "checkpoint-1")
    again = trl_ext.train(tiny, dataset=data, output_dir=str(tmp_path), resume_from_checkpoint=checkpoint, **options)
    assert torch.equal(tiny_training.weights(again.model), tiny_training.weights(first.model))
    assert read_run(tmp_path)["held_out"]["outcome"] == "not measured"
