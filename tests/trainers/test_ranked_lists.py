import math
import random
import re
from itertools import permutations

import pytest
import torch
import torch.nn.functional as F
import trl
from datasets import Dataset

from tests.commands import fails, read_jsonl, run, write_jsonl
from tests.text import WORDS, assistant, make_rows, tiny_tokenizer, user
from tests.tiny import relative_error, take_gradient, tiny_classifier, tiny_model
from tests.training import StopAt, assert_same_update, build, logged, save_tiny, trained, weights
from trl_ext import InputError, objectives
from trl_ext.cli.main import main

# Lists of several sizes, out of order, and with ties at the top, in the middle and at the bottom.
SCORES = [[0.2, 0.9, 0.5, 0.5, 0.0], [1.0, 3.0], [7.0, 7.0, 2.0], [-1.0, -3.0, -2.0, -3.0]]
ONE_STEP = {"per_device_train_batch_size": 32}


def make_lists(is_chat=False):
    rng = random.Random(0)

    def words(turn):
        text = "".join(f" {word}" for word in rng.choices(WORDS, k=rng.randint(3, 9)))
        return [turn(text)] if is_chat else text

    return [{"prompt": words(user), "completions": [words(assistant) for _ in own], "scores": own} for own in SCORES]


def written_out(lists):
    return [
        {name: row[name] for name in ("prompt", "margin") if name in row}
        | {"chosen": better, "rejected": worse, "score_chosen": high, "score_rejected": low}
        for row in lists
        for (better, high), (worse, low) in permutations(zip(row["completions"], row["scores"], strict=True), 2)
        if high > low
    ]


@pytest.mark.parametrize(
    ("method", "is_chat", "options"),
    [
        ("DPO", True, {}),
        ("DPO", False, {"loss_type": ["sigmoid", "sft"], "ld_alpha": 0.5, "max_length": 14}),
        ("Reward", False, {"center_rewards_coefficient": 0.1, "learning_rate": 0.01}),
    ],
)
def test_all_pairs_equal_trl_on_the_pairs_as_rows(method, is_chat, options, tmp_path):
    lists, path = make_lists(is_chat), save_tiny(tmp_path / "model")
    if method == "Reward":
        lists = [row | {"margin": number / 4} for number, row in enumerate(lists)]
    options = options | ONE_STEP | {"num_train_epochs": 2}
    ours = build(method, tmp_path, lists, path, ranked_lists="all_pairs", **options)
    theirs = build(method, tmp_path, written_out(lists), path, trl, **options)
    start = weights(ours.model)
    ours.train()
    theirs.train()
    assert_same_update(weights(ours.model), weights(theirs.model), start, tolerance=1e-3)
    for key in {key for line in theirs.state.log_history for key in line} - {"num_tokens"}:
        if not any(word in key for word in ("time", "second", "flos")):
            assert logged(ours, key) == pytest.approx(logged(theirs, key), rel=1e-4, abs=1e-5), key


@pytest.mark.parametrize("method", ["ODPO", "ORPO", "AOT"])
def test_a_loss_that_reads_scores_or_the_step_gets_those_of_the_pairs(method, tmp_path):
    lists, options = make_lists(), {"num_train_epochs": 2}
    split = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    split |= {"max_tokens_per_pack": 24} if method == "ODPO" else {}  # less than a list
    reference = {"ref_model": tiny_model("qwen3")} if method == "AOT" else {}  # so that no two margins are equal
    ours = trained(method, tmp_path, lists, ranked_lists="all_pairs", **options | split | reference)
    rows = trained(method, tmp_path, written_out(lists), **options | ONE_STEP | reference)
    assert_same_update(weights(ours.model), weights(rows.model))


def list_loss(mode, rewards, scores):
    """From the papers' formulas, one term at a time."""
    places = range(len(scores))
    if mode == "plackett_luce":
        rivals = [[j for j in places if j == i or scores[j] < scores[i]] for i in places]
        return -sum((rewards[i].exp() / sum(rewards[j].exp() for j in rivals[i])).log() for i in places)
    if min(scores) < 0 or max(scores) > 1:
        scores = [(score - min(scores)) / (max(scores) - min(scores)) for score in scores]
    gains = [2**score - 1 for score in scores]
    discounts = [1 / math.log(1 + sum(other >= own for other in rewards)) for own in rewards]
    return sum(
        abs(gains[i] - gains[j]) * abs(discounts[i] - discounts[j]) * F.softplus(rewards[j] - rewards[i])
        for i, j in permutations(places, 2)
        if scores[i] > scores[j]
    )


def plain_reward(model, reference, prompt, answer):
    tokenizer = tiny_tokenizer()
    tokens, start = (
        torch.tensor([tokenizer.encode(prompt + answer + tokenizer.eos_token)]),
        len(tokenizer.encode(prompt)),
    )
    if reference is None:
        return model(tokens).logits[0, 0]
    own, other = (
        F.cross_entropy(it(tokens).logits[0, start - 1 : -1], tokens[0, start:], reduction="sum")
        for it in (model, reference)
    )
    return 0.5 * (other.detach() - own)


@pytest.mark.parametrize("mode", ["lambda", "plackett_luce"])
@pytest.mark.parametrize(
    ("method", "split"), [("DPO", {"max_tokens_per_pack": 24}), ("Reward", {"per_device_train_batch_size": 4})]
)
def test_a_listwise_gradient_is_that_of_the_formula_on_each_text_alone(method, split, mode, tmp_path):
    lists = make_lists()
    model, reference = (tiny_classifier(), None) if method == "Reward" else (tiny_model(), tiny_model("qwen3").eval())
    rewards = [[plain_reward(model, reference, row["prompt"], text) for text in row["completions"]] for row in lists]
    loss = sum(list_loss(mode, own, scores) for own, scores in zip(rewards, SCORES, strict=True)) / len(lists)
    loss.backward()
    gradient, start = take_gradient(model), weights(model)
    options = split | ({"ref_model": reference, "beta": 0.5} if reference else {})
    trainer = trained(method, tmp_path, lists, model, ranked_lists=mode, learning_rate=1.0, **options)
    assert logged(trainer, "loss") == pytest.approx([loss.item()], rel=1e-4)
    assert relative_error(start - weights(model), gradient) < 1e-4


def test_the_listwise_objectives_give_values_worked_by_hand():
    rewards, scores = torch.tensor([[1.0, 3.0, 2.0, 9.0]]).log(), torch.tensor([[1.0, 0.5, 0.0, math.nan]])
    assert objectives.plackett_luce(rewards, scores).item() == pytest.approx(-math.log(1 / 6 * 3 / 5))
    # The ranks by reward are 3, 1 and 2, and the gains 1, 0.41421 and 0.
    found = objectives.lambda_weights(rewards, scores)[0]
    assert found.nonzero().tolist() == [[0, 1], [0, 2], [1, 2]]
    assert found[found > 0].tolist() == pytest.approx([0.58579 * 0.72135, 0.18889, 0.41421 * 0.53246], rel=1e-4)


def test_rounding_does_not_rank_the_answers_of_the_first_step(tmp_path, monkeypatch):
    runs = []
    for split in ({}, {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "max_tokens_per_pack": 20}):
        monkeypatch.setenv("TRL_EXT_CACHE", str(tmp_path / f"cache{len(runs)}"))
        runs.append(trained("DPO", tmp_path, make_lists(), ranked_lists="lambda", **split))
    assert_same_update(*(weights(run.model) for run in runs))


def test_the_model_is_given_each_prompt_and_each_answer_once(tmp_path):
    trainer, sizes = build("SimPO", tmp_path, make_lists(is_chat=True), ranked_lists="all_pairs"), []
    assert trainer.learner.policy.runner.engine.uses_trees  # which runs the self-check before the count
    trainer.model.get_input_embeddings().register_forward_hook(lambda _, given, __: sizes.append(given[0].numel()))
    trainer.train()
    once = sum(len(row["prompt_ids"]) + sum(map(len, row["completions_ids"])) for row in trainer.train_dataset)
    assert once / 2 < sum(sizes) <= once


def test_a_cut_leaves_all_answers_one_prompt(tmp_path):
    answers = [" yes", " blue sky blue sky blue", " why"]
    row = {"prompt": " green black" * 10, "completions": answers, "scores": [3, 2, 1]}
    options = {"ranked_lists": "all_pairs", "max_length": 16, "truncation_mode": "keep_end"}
    shown, tokenizer = build("SimPO", tmp_path, [row], **options).train_dataset[0], tiny_tokenizer()
    assert tokenizer.batch_decode(shown["completions_ids"]) == [text + tokenizer.eos_token for text in answers]
    assert len(shown["prompt_ids"]) + len(shown["completions_ids"][1]) == 16


def test_by_default_a_list_is_its_best_and_worst_answer(tmp_path, caplog):
    row = make_lists()[0]
    pair = {"prompt": row["prompt"], "chosen": row["completions"][1], "rejected": row["completions"][4]}
    assert build("DPO", tmp_path, [row]).train_dataset[0] == build("DPO", tmp_path, [pair]).train_dataset[0]
    assert "Only the best and the worst" in caplog.text


def test_each_layout_shows_its_answers_with_the_best_first(tmp_path):
    answers = [" blue sky", " blue green", " black"]
    layouts = [
        {"prompt": " yes", "completions": answers[::-1], "scores": [-3, -2, -1]},
        {"prompt": " yes", "answers": [{"answer": text, "rank": rank} for rank, text in enumerate(answers, 1)]},
        {"completions": [f" yes{text}" for text in answers], "scores": [-1, -2, -3]},
    ]
    tokenizer = tiny_tokenizer()
    for layout in layouts:
        row = build("SimPO", tmp_path, [layout], ranked_lists="all_pairs").train_dataset[0]
        assert row["prompt_ids"] == tokenizer.encode(" yes")
        assert tokenizer.batch_decode(row["completions_ids"]) == [text + tokenizer.eos_token for text in answers]
        assert row["scores"] == [-1, -2, -3]


def test_a_run_resumes_and_is_evaluated_on_lists_and_on_pairs(tmp_path):
    held_out = {"pairs": Dataset.from_list(make_rows("pair", 3, seed=1)), "train": Dataset.from_list(make_lists())}
    options = {"ranked_lists": "plackett_luce", "per_device_train_batch_size": 2}
    whole = trained("DPO", tmp_path / "whole", make_lists(), **options)
    trained("DPO", tmp_path / "run", make_lists(), callbacks=[StopAt(1)], **options)
    resumed = build("DPO", tmp_path / "run", make_lists(), eval_dataset=held_out, **options)
    resumed.train(resume_from_checkpoint=True)
    assert_same_update(weights(resumed.model), weights(whole.model))
    metrics = resumed.evaluate()
    assert metrics["eval_train_rewards/margins"] > 0
    plain = build("DPO", tmp_path, written_out(make_lists()), resumed.model, ref_model=tiny_model())
    assert metrics["eval_pairs_loss"] == pytest.approx(plain.evaluate(held_out["pairs"])["eval_loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("method", "mode", "options", "message"),
    [
        ("DPO", "all", {}, "must be one of best_worst, all_pairs"),
        ("DPO", "all_pairs", {"data_collator": print}, "`data_collator` needs padded batches"),
        ("Reward", "all_pairs", {"compute_metrics": print}, "`compute_metrics` needs padded batches"),
        ("DPO", "all_pairs", {"overrides": {"compute_loss": print}}, "`compute_loss` needs padded batches"),
        ("DPO", "plackett_luce", {"loss_type": "ipo"}, "`loss_type` must be sigmoid"),
        ("DPO", "plackett_luce", {"label_smoothing": 0.1}, "`label_smoothing` does not apply"),
        ("DPO", "plackett_luce", {"overrides": {"pair_loss": print}}, "would replace this loss"),
        ("SimPO", "plackett_luce", {}, "would replace this loss"),
        ("Reward", "plackett_luce", {"center_rewards_coefficient": 0.1}, "`center_rewards_coefficient` does not"),
        ("AOT", "lambda", {}, "compares a step's pairs"),
        *((method, "all_pairs", {}, "`ranked_lists` is not supported") for method in ("FPO", "OnlineDPO", "SPIN")),
    ],
)
def test_what_cannot_take_lists_is_refused_by_name(method, mode, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        build(method, tmp_path, make_lists(), ranked_lists=mode, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"completions": [" yes", "", " why"]}, "answer 2 of `completions` as `chosen`, `chosen` is empty"),
        ({"completions": [" yes", None, " why"]}, "answer 2 of `completions` as `chosen`, `chosen` is null"),
        ({"scores": [1, 1, 1]}, "no two of its `completions` differ in score"),
        ({"margin": 1.0}, "`margin` has no place in plackett_luce"),
    ],
)
def test_a_bad_list_is_named(change, message, tmp_path):
    row = {"prompt": " sky", "completions": [" yes", " blue", " why"], "scores": [3, 2, 1]}
    with pytest.raises(InputError, match=message):
        build("Reward", tmp_path, [row | change], ranked_lists="plackett_luce")


def test_a_collator_that_is_set_later_is_refused_too(tmp_path):
    trainer = build("SimPO", tmp_path, make_lists(), ranked_lists="all_pairs")
    trainer.data_collator = print
    with pytest.raises(InputError, match="`data_collator` needs padded batches"):
        trainer.train()


def one_answer_a_row(lists):
    return [
        {"prompt": row["prompt"], "completion": answer, "score": score}
        for row in lists
        for answer, score in zip(row["completions"], row["scores"], strict=True)
    ]


@pytest.mark.parametrize("layout", [list, one_answer_a_row])
def test_the_commands_see_every_answer_that_the_trainer_does(layout, tiny, tmp_path, capsys):
    lists, flag = make_lists(is_chat=True), ("--ranked_lists", "all_pairs")
    path, output = write_jsonl(tmp_path / "rows.jsonl", layout(lists)), tmp_path / "out.jsonl"
    shown = list(build("SimPO", tmp_path, lists, ranked_lists="all_pairs").train_dataset)
    scored = sum(len(answer) for row in shown for answer in row["completions_ids"])
    assert run(capsys, "data", "check", path, "--model", tiny, *flag)["scored_tokens"] == scored
    assert run(capsys, "train", tiny, "--dataset_name", path, "--dry_run", *flag)["data"]["scored_tokens"] == scored
    run(capsys, "data", "convert", path, "--output", output, *flag)
    assert list(build("SimPO", tmp_path, read_jsonl(output), ranked_lists="all_pairs").train_dataset) == shown
    main(["data", "show", str(path), "--model", tiny, "--rows", "1", *flag])
    assert re.findall(r"score ([\d.]+) ", capsys.readouterr().out) == ["0.9", "0.5", "0.5", "0.2", "0"]


def test_check_weighs_all_pairs_and_the_whole_tree(tmp_path, capsys):
    row = {"prompt": "ab", "completions": ["x", "yyy", "yy"], "scores": [3, 2, 1]}
    command = "data", "check", write_jsonl(tmp_path / "rows.jsonl", [row]), "--ranked_lists", "lambda"
    report = run(capsys, *command)
    assert (report["longer_answer_wins"], report["saved_by_sharing"]) == (1 / 3, 6 / 12)
    assert "needs `--task preference`" in fails(capsys, *command, "--task", "unpaired")


def test_a_pairs_own_scores_win_over_those_of_its_row(tmp_path):
    row = {"prompt": " sky", "completions": [" yes", " blue", " why"], "scores": [4, 3, 1]}
    trainer = build("ODPO", tmp_path, [row | {"chosen_score": 4, "rejected_score": 1}], ranked_lists="all_pairs")
    assert trainer.train_dataset[0].numbers[3:] == (1, 3, 2)
