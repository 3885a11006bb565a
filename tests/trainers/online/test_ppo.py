import copy

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from tests.text import make_rows, tiny_tokenizer
from tests.tiny import tiny_classifier, tiny_model, tiny_t5
from tests.training import SETTINGS, StopAt, assert_same_update, logged, trained, weights
from trl_ext import InputError, PPOConfig, PPOTrainer

QUERIES = [list(range(10, 22)), list(range(10, 25)), [30, 31]]
RESPONSES = [[40, 41, 2], [50], [60, 61, 62, 63]]
MASKS = [[1, 1, 1], [1], [1, 0, 0, 1]]
SCORES = [1.0, -0.5, 0.25]


def by_hand(folder, model, value_model=None, **options):
    config = PPOConfig(str(folder), **SETTINGS | {"per_device_train_batch_size": 3} | options)
    return PPOTrainer(model, args=config, processing_class=tiny_tokenizer(), value_model=value_model)


def plain_pass(model, query, response):
    """Log-probs and values at each token of the response."""
    answer = torch.tensor([response])
    if model.config.is_encoder_decoder:
        seen = []
        with model.lm_head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0])):
            logits = model(torch.tensor([query]), labels=answer).logits[0]
        values = model.critic(seen[0])
    else:
        tokens, at = torch.tensor([query + response]), slice(len(query) - 1, -1)
        logits = model(tokens).logits[0, at]
        body, head = (
            (model.model, model.critic)
            if isinstance(model.critic, torch.nn.Linear)
            else (model.critic.model, model.critic.score)
        )
        values = head(body(tokens).last_hidden_state[0, at])
    return logits.log_softmax(-1).gather(1, answer.T)[:, 0], values[:, 0]


@pytest.mark.parametrize("kind", ["head", "separate", "encoder-decoder"])
def test_a_step_equals_ppo_written_out(kind, tmp_path):
    model = tiny_t5() if kind == "encoder-decoder" else tiny_model()
    critic = tiny_classifier("qwen3") if kind == "separate" else None
    trainer = by_hand(tmp_path, model, critic, num_iterations=1, gamma=0.9, lam=0.8, vf_coef=0.5)
    if critic is None:
        torch.nn.init.normal_(model.critic.weight, std=0.1)
    twin, start = copy.deepcopy(model).eval(), weights(model)
    logps, values, advantages = [], [], []
    for query, response, mask, score in zip(QUERIES, RESPONSES, MASKS, SCORES, strict=True):
        logp, value = (column[torch.tensor(mask).bool()] for column in plain_pass(twin, query, response))
        targets, own = [*(0.9 * value[1:]).tolist(), score], [0.0]
        for target, estimate in zip(targets[::-1], value.tolist()[::-1], strict=True):
            own.append(target - estimate + 0.9 * 0.8 * own[-1])
        logps, values, advantages = [*logps, logp], [*values, value], advantages + own[:0:-1]
    logps, values, advantages = torch.cat(logps), torch.cat(values), torch.tensor(advantages)
    whitened, returns = (advantages - advantages.mean()) / advantages.std(), advantages + values.detach()
    (-whitened * logps + 0.5 * (values - returns) ** 2 / 2).mean().backward()
    torch.optim.SGD(twin.parameters(), lr=SETTINGS["learning_rate"]).step()
    stats = trainer.step(QUERIES, [torch.tensor(row) for row in RESPONSES], SCORES, MASKS)
    assert_same_update(weights(model), weights(twin), start)
    assert (stats["reward"], stats["value"]) == pytest.approx((0.25, values.mean().item()), abs=1e-5)


def test_generate_and_step_raise_a_reward(tmp_path):
    options = {
        "optim": "adamw_torch",
        "learning_rate": 5e-3,
        "max_completion_length": 1,
        "per_device_train_batch_size": 32,
    }
    trainer, rewards = by_hand(tmp_path, tiny_t5(), num_iterations=2, **options), []
    for _ in range(10):
        responses = trainer.generate([[5, 6]] * 32)
        rewards.append(trainer.step([[5, 6]] * 32, responses, [row[0] % 2 for row in responses])["reward"])
    assert rewards[-1] > max(0.8, rewards[0])


def test_the_kl_adapts_and_a_drifting_round_ends_early(tmp_path):
    trainer = by_hand(tmp_path, tiny_model(), kl_target=1e-3, kl_horizon=6, early_stop_kl=1e-6)
    trainer.step(QUERIES, RESPONSES, SCORES)
    assert trainer.state.global_step == 2
    assert trainer.loss.kl.coefficient == pytest.approx(0.05 * (1 - 0.2 * 3 / 6))


@pytest.mark.parametrize("options", [{"peft_config": LoraConfig(r=2)}, {"separate": True}])
def test_the_critic_resumes_and_stays_out_of_the_saved_model(options, tmp_path):
    def run(folder, **more):
        more |= {"value_model": tiny_classifier()} if "separate" in options else options
        settings = {
            "max_steps": 4,
            "num_iterations": 2,
            "kl_target": 1.0,
            "kl_horizon": 16,
            "critic_learning_rate": 1e-3,
        }
        return trained(
            "PPO", tmp_path / folder, make_rows("prompt"), optim="adamw_torch", learning_rate=1e-2, **settings | more
        )

    whole = run("whole", eval_dataset=make_rows("prompt", 2, seed=1), eval_strategy="epoch")
    run("resumed", callbacks=[StopAt(1)])
    resumed = run("resumed", resume_from_checkpoint=True)
    assert torch.equal(weights(resumed.model), weights(whole.model))
    assert logged(resumed, "kl_coef") == logged(whole, "kl_coef") == pytest.approx([0.05, 0.045])
    assert [group["lr"] for group in whole.optimizer.param_groups] == [1e-2, 1e-2, 1e-3, 1e-3]
    if "separate" in options:
        whole.save_model()
        _, report = AutoModelForCausalLM.from_pretrained(tmp_path / "whole", output_loading_info=True)
        assert not any(report.values())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((QUERIES, RESPONSES, SCORES[:2]), "one score for each"),
        ((QUERIES, RESPONSES, [0, 0, float("nan")]), "finite score"),
        ((["some text"], [[3]], [0]), "token ids"),
    ],
)
def test_bad_steps_are_named(arguments, words, tmp_path):
    with pytest.raises(InputError, match=words):
        by_hand(tmp_path, tiny_model()).step(*arguments)
