import pytest
import torch
import torch.nn.functional as F
from peft import AutoPeftModelForSequenceClassification, LoraConfig
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.text import make_rows, tiny_tokenizer
from tests.tiny import relative_error, take_gradient, tiny_classifier, tiny_model
from tests.training import build, logged, save_tiny, trained, weights
from trl_ext import InputError
from trl_ext.step.batch import Step


def plain_scores(model, tokenizer, rows):
    """[pairs, 2], from each text alone."""

    def score(text):
        text = (
            text + tokenizer.eos_token if isinstance(text, str) else tokenizer.apply_chat_template(text, tokenize=False)
        )
        return model(**tokenizer(text, return_tensors="pt", return_token_type_ids=False)).logits[0, 0]

    texts = [
        row["prompt"] + row[side] if "prompt" in row else row[side] for row in rows for side in ("chosen", "rejected")
    ]
    return torch.stack(list(map(score, texts))).view(-1, 2)


@pytest.mark.parametrize(
    ("name", "kind", "on_trees"),
    [
        ("llama", "pair", True),
        ("gpt2", "chat_pair", True),
        ("phi3/longrope", "chat_pair", True),
        ("bloom", "pair", False),
        ("bert", "chat_pair", False),
    ],
)
def test_loss_and_gradient_are_those_of_each_text_alone(name, kind, on_trees, tmp_path):
    rows = [row | {"margin": number / 4} for number, row in enumerate(make_rows(kind))]
    model = tiny_classifier(name).eval()
    chosen, rejected = plain_scores(model, tiny_tokenizer(), rows).T
    loss = (F.softplus(rejected - chosen + torch.arange(8) / 4) + 0.3 * (chosen + rejected) ** 2).mean()
    loss.backward()
    gradient, start = take_gradient(model), weights(model)
    trainer = trained("Reward", tmp_path, rows, model, center_rewards_coefficient=0.3, learning_rate=1.0)
    assert trainer.learner.policy.runner.engine.uses_trees == on_trees
    assert logged(trainer, "loss") == pytest.approx([loss.item()], rel=1e-4)
    assert relative_error(start - weights(model), gradient) < 1e-4


@pytest.mark.parametrize("adapter", [None, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")])
def test_the_saved_model_gives_the_same_scores(adapter, tmp_path):
    rows = make_rows("chat_pair")
    trainer = trained("Reward", tmp_path / "run", rows, save_tiny(tmp_path / "base"), peft_config=adapter)
    trainer.save_model()
    ours = trainer.learner.policy.score(Step(list(trainer.train_dataset)), trainer.loss.needs, 8).values.view(-1, 2)
    folder, options = tmp_path / "run", {"num_labels": 1} if adapter else {}
    models = [AutoModelForSequenceClassification.from_pretrained(folder, **options)]
    if adapter:
        models.append(AutoPeftModelForSequenceClassification.from_pretrained(folder, **options).merge_and_unload())
    for model in models:
        torch.testing.assert_close(plain_scores(model, AutoTokenizer.from_pretrained(folder), rows), ours)


def test_texts_need_no_common_prompt(tmp_path):
    rows = [{"chosen": "yes it is", "rejected": "why"}]
    chosen, rejected = plain_scores(tiny_classifier(), tiny_tokenizer(), rows)[0]
    assert logged(trained("Reward", tmp_path, rows), "margin") == pytest.approx([(chosen - rejected).item()], rel=1e-4)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_length": 20}, "row 1: it has .* tokens, over `max_length`"),
        ({"rows": [{"chosen": "a", "rejected": "b", "margin": "wide"}]}, "row 1: `margin` is 'wide'"),
        ({"model": tiny_model()}, "not a language model"),
        ({"model": tiny_classifier(num_labels=2)}, "has 2 outputs"),
    ],
)
def test_bad_input_is_named(options, words, tmp_path):
    with pytest.raises(InputError, match=words):
        build("Reward", tmp_path, **options)
