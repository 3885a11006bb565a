from dataclasses import replace

import pytest
import torch

from tests.rewards.scoring import CPU, call, score
from tests.text import OTHER_END, assistant, tiny_tokenizer, user
from tests.tiny import tiny_classifier, tiny_model
from trl_ext import InputError
from trl_ext.rewards import RewardModel, Router
from trl_ext.rewards.reward_set import RewardSet

PROMPTS = [" what colour is the sky and the sea" * 8] * 3 + [" why"]
REPLIES = [" blue", " it is black and green", "", " yes"]
CHATS = [[assistant(text)] for text in REPLIES], [[user(text)] for text in PROMPTS]


def alone(model, tokenizer, texts):
    with torch.no_grad():
        return [model(torch.tensor([tokenizer.encode(text)])).logits.item() for text in texts]


def saved(model, folder, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("name", ["llama", "bloom", "bert"])
def test_a_score_is_that_of_the_text_alone_though_pad_is_eos(name):
    model, tokenizer = tiny_classifier(name).train(), tiny_tokenizer()
    scores = call(RewardSet([model], CPU, [tokenizer]), REPLIES, PROMPTS)[:, 0]
    texts = [prompt + reply + tokenizer.eos_token for prompt, reply in zip(PROMPTS, REPLIES, strict=True)]
    assert scores == pytest.approx(alone(model.eval(), tokenizer, texts), abs=1e-5)


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-5), (True, 0.1)])
def test_a_saved_model_uses_its_own_template(bf16, tolerance, tmp_path):
    model, tokenizer = tiny_classifier().eval(), tiny_tokenizer(OTHER_END)
    folder = saved(model, tmp_path / "judge", tokenizer)
    runtime = replace(CPU, mixed_precision=torch.bfloat16 if bf16 else None)
    rewards = RewardSet([folder, Router("kind", {"chat": folder})], runtime, template_options={"style": " yes"})
    texts = [tokenizer.apply_chat_template(p + c, tokenize=False, style=" yes") for c, p in zip(*CHATS, strict=True)]
    assert rewards.names == ["judge", "by_kind"]
    for scores in call(rewards, *CHATS, kind=["chat"] * 4).T:
        assert scores == pytest.approx(alone(model, tokenizer, texts), abs=tolerance)


def test_a_groups_prompt_is_computed_once():
    model, tokenizer, computed = tiny_classifier(), tiny_tokenizer(), []
    rewards = RewardSet([model], CPU, [tokenizer])
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: computed.append(inputs[0].numel()))
    call(rewards, REPLIES, PROMPTS)
    assert 1 < sum(computed) / len(tokenizer.encode(PROMPTS[0])) < 1.5


def test_a_text_that_is_too_long_is_not_scored():
    scores = score(RewardModel(tiny_classifier(), tiny_tokenizer(), max_length=20), REPLIES, PROMPTS)
    assert [value is None for value in scores] == [True, True, True, False]


def test_a_model_that_cannot_score_is_refused(tmp_path):
    for given, tokenizer, words in [
        (saved(tiny_model(), tmp_path, tiny_tokenizer()), None, "no trained `score.weight`"),
        (tiny_model(), tiny_tokenizer(), "not a language model"),
        (tiny_classifier(), None, "`reward_processing_classes`"),
    ]:
        with pytest.raises(InputError, match=words):
            RewardSet([given], CPU, [tokenizer])
