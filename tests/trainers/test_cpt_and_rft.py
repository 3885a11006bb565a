import json
from collections import Counter
from itertools import pairwise

import pytest
import torch
from datasets import Dataset

from tests.text import make_rows, tiny_tokenizer
from tests.tiny import plain_logps, tiny_model
from tests.training import SETTINGS, assert_same_update, build, logged, trained, weights
from trl_ext import InputError, RFTConfig, RFTTrainer
from trl_ext.sequences import sequences_of

DOCUMENTS = [{"text": row["text"] * (number % 5 + 1)} for number, row in enumerate(make_rows("text", 20))]
CANDIDATES = [
    {"prompt": prompt, "completion": answer, "reward": reward}
    for prompt, answer, reward in [
        ("sky", " blue", 0.5),
        ("sea", " why", 0.4),
        ("sky", " is blue", 1),
        ("sea", " it", 0),
    ]
]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("max_length", [2, 7, 16])
def test_cpt_predicts_each_token_once_from_its_own_document(max_length, streamed, tmp_path):
    data = Dataset.from_list(DOCUMENTS)
    trainer = build(
        "CPT", tmp_path, data.to_iterable_dataset() if streamed else data, max_length=max_length, max_steps=1
    )
    blocks = list(trainer.train_dataset)
    assert all(sum(map(len, block.sequences)) <= max_length for block in blocks)
    documents = [[*tiny_tokenizer().encode(row["text"]), 2] for row in DOCUMENTS]
    pieces = sequences_of(blocks)
    got = Counter((piece.tokens[at - 1], piece.tokens[at]) for piece in pieces for at in piece.scored_positions)
    assert got == Counter(pair for tokens in documents for pair in pairwise(tokens))


def test_cpt_pieces_do_not_see_each_other(tmp_path):
    trainer = trained("CPT", tmp_path, DOCUMENTS, max_length=24, per_device_train_batch_size=100)
    logps = torch.cat([plain_logps(tiny_model(), piece) for piece in sequences_of(trainer.train_dataset)])
    assert logged(trainer, "loss") == pytest.approx([-logps.mean().item()], rel=1e-5)


@pytest.mark.parametrize("as_lists", [False, True])
@pytest.mark.parametrize(
    ("options", "kept"),
    [({}, [0, 2]), ({"keep_best": 1}, [2]), ({"keep_best": 1, "reward_threshold": None}, [1, 2])],
)
def test_rft_is_sft_on_the_answers_kept(options, kept, as_lists, tmp_path):
    lists = [
        {"prompt": a["prompt"], "responses": [a["completion"], b["completion"]], "rewards": [a["reward"], b["reward"]]}
        for a, b in (CANDIDATES[0::2], CANDIDATES[1::2])
    ]
    ours = trained("RFT", tmp_path, lists if as_lists else CANDIDATES, **options)
    assert_same_update(weights(ours.model), weights(trained("SFT", tmp_path, [CANDIDATES[n] for n in kept]).model))


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        (CANDIDATES, {"reward_threshold": 2}, "No answer .* reaches"),
        (make_rows("completion"), {}, "`reward` is missing"),
    ],
)
def test_rft_names_what_is_wrong(rows, options, words, tmp_path):
    with pytest.raises(InputError, match=words):
        build("RFT", tmp_path, rows, **options)


def test_steps_by_hand_equal_train(tmp_path):
    options = {"optim": "adamw_torch", "learning_rate": 1e-3, "max_grad_norm": 1.0, "lr_scheduler_type": "linear"}
    options |= {"max_steps": 3, "train_sampling_strategy": "sequential"}
    rows = make_rows("chat_completion", 24)
    config = RFTConfig(str(tmp_path / "by hand"), **SETTINGS | options)
    trainer = RFTTrainer(tiny_model(), config, processing_class=tiny_tokenizer())
    assert trainer.step(rows[:2], rewards=[0, 0]) == {"kept": 0}
    results = [trainer.step(rows[:8]), trainer.step(rows[:16], [0] * 8 + [1] * 8), trainer.step(rows[16:])]
    whole = trained("SFT", tmp_path, rows, **options)
    assert_same_update(weights(trainer.model), weights(whole.model))
    lines = [json.loads(line) for line in (tmp_path / "by hand" / "metrics.jsonl").read_bytes().splitlines()]
    for key in ("loss", "grad_norm", "learning_rate"):
        assert [it[key] for it in results] == [it[key] for it in lines] == pytest.approx(logged(whole, key))
    with pytest.raises(InputError, match="max_steps"):
        trainer.step(rows)
