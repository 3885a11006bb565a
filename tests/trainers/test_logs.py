import numpy as np
import pytest
import torch
import trl

from tests.logs import as_row, call, episode, interleaved
from tests.text import DROPS_EARLIER_THINKING, assistant, tiny_tokenizer, user
from tests.tiny import tiny_model
from tests.training import SETTINGS, assert_same_update, build, logged, save_tiny, trained, weights
from trl_ext import InputError
from trl_ext.data import load_dataset

EPISODES = [episode(number, calls, score=number % 2) for number, calls in enumerate((2, 3, 4))]
LOG = load_dataset(interleaved(EPISODES))
ROWS = [as_row(line, label=bool(number % 2)) for number, lines in enumerate(EPISODES) for line in lines]
IN_ONE_STEP = {"per_device_train_batch_size": 3}


def test_the_gradient_is_that_of_each_response_after_its_own_request(tmp_path):
    thought, question = assistant("<think>why</think>the sky"), user("what is blue")
    log = [
        call([question], thought),
        call([question], assistant("the sea")),  # a retry
        call([question, thought, user("and")], assistant("<think>yes</think>it")),  # the template drops a thought
        call([user("it is blue and"), assistant("green"), user("why")], assistant("grass")),  # after a summary
    ]
    tokenizer, model, losses = tiny_tokenizer(DROPS_EARLIER_THINKING), tiny_model(), []
    for row in map(as_row, log):
        start = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False))
        tokens = torch.tensor(tokenizer.apply_chat_template(row["prompt"] + row["completion"], return_dict=False))
        logits = model(tokens[None]).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits[start - 1 : -1], tokens[start:], reduction="none"))
    torch.cat(losses).mean().backward()
    torch.optim.SGD(model.parameters(), SETTINGS["learning_rate"]).step()
    log = [line | {"episode_id": "a"} for line in log]
    trainer = trained("SFT", tmp_path, log, tokenizer=tokenizer, per_device_train_batch_size=1)
    assert_same_update(weights(trainer.model), weights(model))


@pytest.mark.parametrize("method", ["SFT", "KTO"])
def test_an_episode_trains_as_its_calls_do_in_trl(method, tmp_path):
    path, log = save_tiny(tmp_path / "model"), [episode(number, label=bool(number)) for number in range(2)]
    options = {"num_train_epochs": 3, "learning_rate": 0.5 if method == "KTO" else 0.05}
    ours = trained(method, tmp_path, load_dataset(interleaved(log)), path, per_device_train_batch_size=2, **options)
    # KTO's estimate of the KL depends on the order, so TRL gets the rows such that its shuffle gives ours.
    first, second = (np.random.default_rng(ours.args.seed).permutation(count) for count in (2, 6))
    rows = interleaved([[as_row(line, label=bool(number)) for line in log[number]] for number in first])
    rows = [rows[place] for place in second.argsort()]
    theirs = build(method, tmp_path, rows, path, trl, per_device_train_batch_size=6, **options)
    theirs.train()
    assert_same_update(weights(ours.model), weights(theirs.model), tolerance=1e-3)
    assert logged(ours, "loss") == pytest.approx(logged(theirs, "loss"), rel=1e-4)


@pytest.mark.parametrize(
    ("method", "options"),
    [("KD", {}), ("BCO", {}), ("KTO", {"loss_type": "apo_zero_unpaired", "max_tokens_per_pack": 40})],
)
def test_episodes_train_as_their_calls_do_as_rows(method, options, tmp_path):
    ours = trained(method, tmp_path, LOG, **IN_ONE_STEP, **options)
    as_rows = trained(method, tmp_path, ROWS, per_device_train_batch_size=len(ROWS), **options)
    assert_same_update(weights(ours.model), weights(as_rows.model))


def test_rft_trains_on_all_calls_of_the_good_episodes(tmp_path):
    good = [as_row(line) for line in EPISODES[1]]
    ours, plain = trained("RFT", tmp_path, LOG, per_device_train_batch_size=1), trained("SFT", tmp_path, good)
    assert_same_update(weights(ours.model), weights(plain.model))


def test_a_kto_collator_gets_every_call(tmp_path):
    trainer, seen = build("KTO", tmp_path, LOG, **IN_ONE_STEP), []
    default = trainer.data_collator
    trainer.data_collator = lambda rows: seen.extend(rows) or default(rows)
    trainer.train()
    assert sorted(row["label"] for row in seen) == [False] * 6 + [True] * 3
    assert_same_update(weights(trainer.model), weights(trained("KTO", tmp_path, LOG, **IN_ONE_STEP).model))


def test_kto_metrics_get_every_call(tmp_path):
    def count(prediction):
        return {"calls": len(prediction.predictions)}

    trainer = build("KTO", tmp_path, LOG, compute_metrics=count, per_device_eval_batch_size=2)
    assert trainer.evaluate({"train": LOG})["eval_train_calls"] == len(ROWS)


def test_calls_without_ids_keep_their_own_labels(tmp_path):
    log = [line | {"label": number != 1} for number, line in enumerate(episode(1, has_id=False))]
    examples = build("BCO", tmp_path, log).training_data.train
    assert [(len(example.sequences), example.numbers) for example in examples] == [(2, (1.0,)), (1, (0.0,))]


def test_evaluation_gets_whole_episodes(tmp_path):
    log = load_dataset(interleaved([episode(number) for number in range(8)]))
    data = build("SFT", tmp_path, log, eval_split=0.25).training_data
    sizes = [[len(side[index].sequences) for index in range(len(side))] for side in (data.train, data.eval)]
    assert sizes == [[3] * 6, [3] * 2]


def test_requests_are_never_trained(tmp_path):
    with pytest.raises(InputError, match="completion_only_loss=False"):
        build("SFT", tmp_path, LOG, completion_only_loss=False)


def test_a_row_is_shown_for_each_labelled_call(tmp_path):
    shown, as_rows = (build("BCO", tmp_path, rows).train_dataset for rows in (LOG, ROWS))
    assert (len(shown), list(shown), shown[-1]) == (len(ROWS), list(as_rows), as_rows[-1])


def test_predict_says_how_to_make_rows_of_a_log(tmp_path):
    with pytest.raises(InputError, match="is a log.*data convert"):
        build("SFT", tmp_path, LOG).predict(LOG)
