"""Our model gives the scores of lm-eval's own `hf` model, and `eval --tasks` sets them against the base's."""

import html
import json
import shutil
import sys
from pathlib import Path
from statistics import fmean

import lm_eval
import numpy as np
import pytest
import torch
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

from tests.commands import fails, read_jsonl, run, write_jsonl
from tests.evaluation.tasks import write_tasks
from tests.text import make_rows, tiny_tokenizer
from tests.tiny import tiny_model
from tests.training import trained
from trl_ext import InputError
from trl_ext.cli.eval import check, groups
from trl_ext.evaluation.benchmarks.model import EngineLM
from trl_ext.evaluation.benchmarks.summary import balance, benchmark_warnings
from trl_ext.evaluation.statistics import difference, difference_of, estimate, estimate_of


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """`datasets` would report each load to the Hub."""
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(scope="module")
def tuned(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    data = write_jsonl(folder / "data.jsonl", make_rows("completion", 40))
    trainer = trained("SFT", folder / "colours", str(data), model=tiny, learning_rate=0.3, eval_split=0.25)
    trainer.save_model()
    return folder / "colours"


@pytest.fixture
def measure(tuned, tasks, tmp_path, capsys):
    def measure(names, *flags, model=tuned):
        options = "--task_path", tasks, "--output_dir", tmp_path / "out", "--precision", "float32"
        return run(capsys, "eval", model, "--tasks", names, *options, *flags)

    return measure


def harness(kind, folder, tasks, names, arguments=None, num_fewshot=0, **options):
    """What `simple_evaluate` does, without its slow survey of the machine."""
    exact = {"dtype" if kind == "hf" else "precision": "float32"}
    model = get_model(kind)(str(folder), device="cpu", **exact, **(arguments or {}))
    loaded = TaskManager(include_path=tasks, include_defaults=False).load(names)
    for task in loaded["tasks"].values():
        task.set_fewshot_seed(1234)
        if task.get_config("num_fewshot") != 0:
            task.set_config("num_fewshot", num_fewshot)
    return lm_eval.evaluate(lm=model, task_dict=loaded, bootstrap_iters=0, fewshot_as_multiturn=True, **options)


def flat(responses):
    return [it for part in responses for it in flat(part)] if isinstance(responses, list | tuple) else [responses]


@pytest.mark.parametrize(
    ("names", "arguments", "options"),
    [
        (["pick", "pick_after_the_same", "write"], {}, {"num_fewshot": 5, "limit": 6}),
        pytest.param(["pick", "next_word", "write", "read"], {}, {}, marks=pytest.mark.jobs),
        pytest.param(["pick", "write"], {"max_length": 40}, {"num_fewshot": 5}, marks=pytest.mark.jobs),
        pytest.param(["read"], {"max_length": 16}, {}, marks=pytest.mark.jobs),
        pytest.param(["pick", "write"], {}, {"num_fewshot": 2, "apply_chat_template": True}, marks=pytest.mark.jobs),
    ],
    ids=["5-shot", "0-shot", "long contexts", "long texts", "chats"],
)
def test_each_document_has_the_scores_of_the_hf_model(names, arguments, options, tasks, tmp_path):
    model = tiny_model()
    model.generation_config.repetition_penalty = 1.2
    model.save_pretrained(tmp_path)
    tiny_tokenizer(adds="<s> $A").save_pretrained(tmp_path)
    ours, theirs = (harness(name, tmp_path, tasks, names, arguments, **options) for name in ("trl-ext", "hf"))
    for name in names:
        for own, other in zip(ours["samples"][name], theirs["samples"][name], strict=True):
            assert own["arguments"] == other["arguments"]
            wanted = [pytest.approx(it, rel=1e-5) if isinstance(it, float) else it for it in flat(other["resps"])]
            assert flat(own["resps"]) == wanted
        scores = {key: value for key, value in theirs["results"][name].items() if isinstance(value, float)}
        assert scores and {key: ours["results"][name][key] for key in scores} == pytest.approx(scores, rel=1e-3)
    if "write" in names:
        assert len({len(sample["resps"][0][0]) for sample in ours["samples"]["write"]}) > 2  # so stop strings were met


@pytest.mark.jobs
def test_a_greedy_continuation_is_known_and_a_context_is_computed_once(tiny):
    lm, context, seen = EngineLM(tiny, precision="float32"), list(range(10, 110)), []
    greedy = lm.local.model.generate(torch.tensor([context]), max_new_tokens=3, do_sample=False)[0, 100:].tolist()
    _ = lm.local.engine
    lm.local.model.get_input_embeddings().register_forward_hook(lambda _, given, __: seen.append(given[0].numel()))
    choices = [greedy, [*greedy[:2], greedy[2] + 1], [5, 6], [7, 8]]
    scores = lm._loglikelihood_tokens([(None, context, choice) for choice in choices])
    assert [is_greedy for _, is_greedy in scores] == [True, False, False, False] and 100 <= sum(seen) < 120


@pytest.mark.jobs
def test_the_command_gives_lm_evals_scores_for_the_model_and_its_base(measure, tuned, tiny, tasks, tmp_path):
    names = ["alike", "next_word", "read", "translate"]
    result = measure(",".join(names), "--num_fewshot", 1)
    ours, theirs = (harness("hf", it, tasks, names, num_fewshot=1) for it in (tuned, tiny))
    figures = {(it["task"], it["metric"]): it for it in result["benchmarks"]}
    assert len(figures) == 9
    for (task, metric), figure in figures.items():
        own, base = (side["results"][task][f"{metric},none"] for side in (ours, theirs))
        assert (figure["mean"], figure["base"]["mean"]) == pytest.approx((own, base), rel=1e-3)
        assert figure["change"]["mean"] == pytest.approx(figure["mean"] - figure["base"]["mean"], abs=1e-9)
        assert metric == "chrf" or figure["low"] <= figure["mean"] <= figure["high"]
    paired = ([sample["acc"] for sample in side["samples"]["pick"]] for side in (ours, theirs))
    assert figures["pick", "acc"]["change"] == difference(*paired, comparisons=2)
    assert figures["translate", "chrf"]["low"] is None
    warnings = " ".join(result["warnings"])
    assert "no interval for `chrf`" in warnings and "does not apply to pick_few" in warnings
    assert {row[0] for row in result["tables"][1][1:]} == set(names)
    assert len(read_jsonl(tmp_path / "out/benchmark_rows.jsonl")) == 6 + 4 * 12


def test_the_report_sets_the_runs_own_rows_beside_the_benchmarks(measure, tmp_path):
    result = measure("by_size", "--title", "<b>Colours</b>", "--task_limit", 8)
    group, large, _, small = result["benchmarks"]
    assert group["rows"] == 14 and group["mean"] == pytest.approx((8 * large["mean"] + 6 * small["mean"]) / 14)
    assert [table[1][0] for table in result["tables"]] == ["answer_tokens", "by_size"] and result["rows"] == 10
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "On your task: better" in page and "On the benchmarks: " in page and "pick_few" in page
    assert f"<h1>{html.escape('<b>Colours</b>')}</h1>" in page and "first 8 documents" in result["warnings"][-1]


@pytest.mark.jobs
def test_benchmarks_are_added_to_an_evaluation_and_are_computed_once(measure, tuned, tmp_path, capsys, monkeypatch):
    data = write_jsonl(tmp_path / "other.jsonl", make_rows("completion", 3, seed=9))
    run(capsys, "eval", tuned, "--dataset_name", data, "--output_dir", tmp_path / "out", "--shown_answers", 0)
    first = measure("pick,write")
    assert first["rows"] == 3
    monkeypatch.setattr("trl_ext.engine.Engine.score_groups", None)
    monkeypatch.setattr("trl_ext.generation.local.LocalGenerator.generate", None)
    assert measure("pick,write")["benchmarks"] == first["benchmarks"] and not (tmp_path / "out/earlier").exists()
    measure("pick")
    assert (tmp_path / "out/earlier/1/benchmarks.json").exists()
    assert "Evaluation of colours" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


@pytest.mark.jobs
def test_a_model_alone_and_one_without_a_template(measure, tiny, tuned, tasks, tmp_path, capsys):
    result = measure("pick", "--apply_chat_template", "--system_prompt", "Be kind.", model=tiny)
    assert result["tables"][0][0] == ["Benchmark", "Metric", "Shots", "Model", "Documents"]
    assert "Only the benchmarks" in result["warnings"][0]
    assert "<|im_start|>system\nBe kind." in read_jsonl(tmp_path / "out/benchmark_rows.jsonl")[0]["prompt"]
    (shutil.copytree(Path(tiny), tmp_path / "plain") / "chat_template.jinja").unlink()
    flags = "--tasks", "pick", "--task_path", tasks, "--apply_chat_template", "--base", tmp_path / "plain"
    assert "plain has no chat template" in fails(capsys, "eval", tuned, *flags)


@pytest.mark.jobs
def test_a_metric_from_the_hub_needs_trust(tiny, tasks, tmp_path, capsys):
    (tmp_path / "scoring.py").write_text("import evaluate\nscore = evaluate.load('rouge')\n", encoding="utf-8")
    text = f"include: {tasks / 'write.yaml'}\ntask: hub\nprocess_results: !function scoring.score\n"
    (tmp_path / "hub.yaml").write_text(text, encoding="utf-8")
    assert "`rouge` runs code from the Hub" in fails(capsys, "eval", tiny, "--tasks", "hub", "--task_path", tmp_path)


@pytest.mark.jobs
def test_lm_evals_own_command(tiny, tasks, tmp_path, monkeypatch):
    from trl_ext.evaluation.benchmarks.__main__ import cli_evaluate

    monkeypatch.setattr("lm_eval.tasks._index.TaskIndex._iter_yaml_files", lambda _: sorted(tasks.glob("*.yaml")))
    flags = "--model", "trl-ext", "--model_args", f"pretrained={tiny},precision=float32", "--tasks", "pick"
    monkeypatch.setattr(sys, "argv", ["lm-eval", *flags, "--output_path", str(tmp_path / "out")])
    cli_evaluate()
    (written,) = (tmp_path / "out").rglob("results*.json")
    wanted = harness("hf", tiny, tasks, ["pick"])["results"]["pick"]["acc,none"]
    assert json.loads(written.read_bytes())["results"]["pick"]["acc,none"] == wanted


@pytest.mark.jobs
def test_the_names_of_lm_evals_own_tasks(tmp_path):
    check({"tasks": ["gsm8k,hellaswag", "mmlu"]})
    (tmp_path / "broken.yaml").write_text("task: [", encoding="utf-8")
    refusals = {"gsm8": "Did you mean `gsm8k`", "ruler": "trust_remote_code", "mmmu_val": "images"}
    for name, words in (refusals | dict.fromkeys(("humaneval", "mbpp", "score_robustness"), "sandbox")).items():
        with pytest.raises(InputError, match=words):
            check({"tasks": [name]})
    with pytest.raises(InputError, match="cannot read .*broken.yaml"):
        check({"tasks": ["mine"], "task_path": str(tmp_path)})


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"tasks": ["unsafe"]}, "outside the sandbox"),
        ({"tasks": ["partly_unsafe"], "trust_remote_code": True}, "outside the sandbox"),
        ({"tasks": ["pick"], "task_path": "nowhere"}, "must be a folder"),
        ({"tasks": ["pick"], "task_limit": 0}, "must be positive"),
        ({"num_fewshot": 5}, "needs `tasks`"),
    ],
)
def test_wrong_options(given, words, tasks):
    with pytest.raises(InputError, match=words):
        check({"task_path": str(tasks)} | given)
    assert not any("task_path" in group for group in groups().values())


def test_a_corpus_score_that_is_a_mean_has_the_intervals_of_a_mean():
    first, second = np.random.default_rng(0).normal([[0.3], [0]], size=(2, 60)).tolist()
    assert estimate_of(fmean, first) == pytest.approx(estimate(first), abs=0.04)
    assert difference_of(fmean, first, second) == pytest.approx(difference(first, second), abs=0.05)


@pytest.mark.parametrize(("sign", "verdict"), [(1, "worse"), (-1, "better")])
def test_only_a_loss_beyond_noise_counts_as_forgotten(sign, verdict):
    def figure(task, ours, theirs):
        scores = estimate(ours) | {"base": estimate(theirs), "change": difference(ours, theirs)}
        return {"task": task, "metric": "score", "sign": sign, "is_part": False} | scores

    figures = [figure("clear", [0] * 9 + [1], [1] * 10), figure("noisy", [0] + [1] * 9, [1] * 10)]
    record = {"figures": figures, "warnings": [], "settings": {"task_limit": None}}
    forgotten = ["It has forgotten some of what its base could do: clear score went from 1.000 to 0.100."]
    assert benchmark_warnings(record) == (forgotten if sign > 0 else [])
    assert [side["verdict"] for side in balance({}, record)] == [verdict]
