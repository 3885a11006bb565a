import pytest

from tests.reading import checked
from tests.training import assert_same_update, build, trained, weights
from trl_ext.data.problems import RowError

ROWS = [{"input_ids": tokens} for tokens in ([5, 6, 7], [8, 9, 10, 11])]


def padded(row, left=2, right=3):
    tokens = row["input_ids"]
    mask = [0] * left + [1] * len(tokens) + [0] * right
    return {"input_ids": [0] * left + tokens + [0] * right, "attention_mask": mask}


def test_padding_is_neither_trained_nor_seen(tmp_path):
    ours, plain = trained("SFT", tmp_path, list(map(padded, ROWS))), trained("SFT", tmp_path, ROWS)
    assert_same_update(weights(ours.model), weights(plain.model))
    batches = [ours.data_collator(rows) for rows in (list(map(padded, ROWS)), ROWS)]
    assert batches[0]["labels"].tolist() == batches[1]["labels"].tolist()


def test_a_mask_changes_the_cached_tokens_and_not_what_a_run_resumes_on(tmp_path):
    row = padded(ROWS[0])
    unmasked, masked = (build("SFT", tmp_path, [it]) for it in ({"input_ids": row["input_ids"]}, row))
    assert [it.train_dataset[0]["input_ids"] for it in (unmasked, masked)] == [row["input_ids"], [5, 6, 7]]
    assert masked.training_data.train.fingerprint == unmasked.training_data.train.fingerprint


def test_a_collator_gets_columns_that_fit_the_tokens(tmp_path):
    options = {"data_collator": lambda rows: rows[0], "remove_unused_columns": False}
    trainer = build("SFT", tmp_path, [padded(ROWS[0])], **options)
    batch = trainer.training_data.collate(list(trainer.training_data.train))
    assert (batch["input_ids"].tolist(), batch["attention_mask"].tolist()) == ([5, 6, 7], [1, 1, 1])


def test_each_side_of_a_pair_loses_its_padding():
    sides = zip(("chosen", "rejected"), map(padded, ROWS), strict=True)
    values = checked({f"{side}_{name}": cell for side, row in sides for name, cell in row.items()}, "ranking")
    assert (values["chosen_ids"], values["rejected_ids"]) == ([5, 6, 7], [8, 9, 10, 11])


@pytest.mark.parametrize(
    ("mask", "message"),
    [([1, 0, 1], "one run of 1"), ([1, 1, 2], "one run of 1"), ([0, 0, 0], "no token"), ([1], "differ in length")],
)
def test_a_mask_that_is_not_padding_is_refused(mask, message):
    with pytest.raises(RowError, match=message):
        checked(ROWS[0] | {"attention_mask": mask}, "sft")
