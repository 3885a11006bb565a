"""A loop of the user's gets the gradients of a plain forward pass, and the run folder of a trainer."""

import runpy
from itertools import count
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback

from tests.distributed.launching import metrics_in
from tests.text import make_rows, tiny_tokenizer
from tests.tiny import relative_error, tiny_model
from tests.training import SETTINGS, assert_same_update, build, low_tokens, trained, weights
from trl_ext import InputError, Learner, LearnerConfig, PPOConfig, PPOTrainer, RFTConfig, RFTTrainer, TokenSequence
from trl_ext.runs.record import read_run

LOOPS = Path(__file__).parents[2] / "examples" / "loops"
OWN_SETTINGS = {name: value for name, value in SETTINGS.items() if name != "num_train_epochs"}
ADAM = {"optim": "adamw_torch", "learning_rate": 0.01}
PAD = tiny_tokenizer().pad_token_id
PREFIX = list(range(10, 22))
ROWS = [[*PREFIX, *range(30 + number, 33 + 2 * number)] for number in range(6)]


def make_learner(folder, reference=False, peft_config=None, callbacks=None, model=None, **options):
    config = LearnerConfig(str(folder), **OWN_SETTINGS | {"max_completion_length": 6} | options)
    return Learner(model or tiny_model(), config, tiny_tokenizer(), reference, peft_config, callbacks=callbacks)


def nll(batch):
    return -batch.scores.logps.sum() / batch.step.num_scored


def plain_scores(model, rows):
    """Each token's log-probability and entropy, one row at a time."""
    logps, entropies = [], []
    for row in map(torch.tensor, rows):
        distribution = model(row[None]).logits[0, :-1].log_softmax(-1)
        logps.append(distribution.gather(1, row[1:, None])[:, 0])
        entropies.append(-(distribution.exp() * distribution).sum(1))
    return torch.cat(logps), torch.cat(entropies)


def after_plain_step(loss):
    model = tiny_model()
    loss(*plain_scores(model, ROWS)).backward()
    torch.optim.SGD(model.parameters(), SETTINGS["learning_rate"]).step()
    return weights(model)


@pytest.mark.parametrize("name", ["dpo", "grpo"])
def test_an_example_loop_is_short(name):
    assert len((LOOPS / f"{name}.py").read_text(encoding="utf-8").splitlines()) < 60


@pytest.mark.parametrize("has_adapter", [False, True])
def test_the_dpo_loop_equals_the_trainer(has_adapter, tmp_path):
    def adapter():
        return LoraConfig(r=4, target_modules=["q_proj", "v_proj"]) if has_adapter else None

    rows, options = make_rows("chat_pair", 20), {"train_sampling_strategy": "sequential", "peft_config": adapter()}
    trainer = build("DPO", tmp_path / "trainer", rows, **options)
    start = weights(trainer.model)
    trainer.train()
    with make_learner(tmp_path / "loop", True, adapter(), per_device_train_batch_size=3) as learner:
        runpy.run_path(str(LOOPS / "dpo.py"))["train"](learner, rows)
    assert learner.global_step == 3
    assert_same_update(weights(learner.model), weights(trainer.model), start)


def test_the_grpo_loop_equals_the_trainer(tmp_path):
    rows = make_rows("chat_prompt", 12)
    trainer = trained("GRPO", tmp_path / "trainer", rows, shuffle_dataset=False, per_device_train_batch_size=32)
    with make_learner(tmp_path / "loop") as learner:
        runpy.run_path(str(LOOPS / "grpo.py"))["train"](learner, rows, lambda rollout: low_tokens([rollout.tokens])[0])
    assert learner.global_step == 3
    assert_same_update(weights(learner.model), weights(trainer.model))


@pytest.mark.parametrize(
    ("loss", "coupling"),
    [
        (lambda logps, entropies: -entropies.sum() / 50, "sequence"),
        (lambda logps, entropies: (-logps - 3 * entropies).sum() / 50, "example"),
        (lambda logps, entropies: logps.logsumexp(0) * entropies.mean(), "step"),
    ],
)
def test_any_loss_gets_the_gradient_of_a_plain_pass(loss, coupling, tmp_path):
    learner = make_learner(tmp_path, per_device_train_batch_size=2)
    learner.forward_backward(ROWS, lambda batch: loss(batch.scores.logps, batch.scores.entropies), coupling=coupling)
    learner.step()
    assert_same_update(weights(learner.model), after_plain_step(loss), tolerance=1e-3)


def test_calls_before_a_step_add_up(tmp_path):
    learner = make_learner(tmp_path)
    losses = [
        learner.forward_backward(part, lambda b: -b.scores.logps.sum() / 50).loss for part in (ROWS[:1], ROWS[1:])
    ]
    assert learner.step()["loss"] == pytest.approx(sum(losses).item())
    assert_same_update(weights(learner.model), after_plain_step(lambda logps, _: -logps.sum() / 50))


def test_scores_are_those_of_the_model_or_of_its_first_weights(tmp_path):
    learner = make_learner(tmp_path, reference=True)
    learner.forward_backward(ROWS, nll)
    learner.step()
    for model, is_reference in ((learner.model, False), (tiny_model(), True)):
        scores, (logps, entropies) = learner.score(ROWS, reference=is_reference), plain_scores(model, ROWS)
        assert relative_error(scores.logps, logps) < 1e-5 and relative_error(scores.entropies, entropies) < 1e-5
        assert not scores.table.requires_grad


def test_messages_train_as_they_do_in_sft(tmp_path):
    rows = make_rows("messages", 8)
    learner = make_learner(tmp_path / "loop")
    learner.forward_backward([row["messages"] for row in rows], nll)
    learner.step()
    trainer = trained("SFT", tmp_path / "trainer", rows, assistant_only_loss=True)
    assert_same_update(weights(learner.model), weights(trainer.model))


def test_a_greedy_sample_is_what_transformers_generates(tmp_path):
    ((rollout,),) = make_learner(tmp_path).sample([PREFIX], temperature=0)
    wanted = tiny_model().generate(torch.tensor([PREFIX]), max_new_tokens=len(rollout.tokens), do_sample=False)
    assert rollout.prompt_tokens + rollout.tokens == wanted[0].tolist()


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_loaded_loop_goes_on_bit_for_bit(has_adapter, tmp_path):
    def make(name):
        adapter = LoraConfig(r=4, target_modules=["q_proj"]) if has_adapter else None
        return make_learner(tmp_path / name, True, adapter, **ADAM, max_steps=3, lr_scheduler_type="linear")

    def run(learner, until):
        while learner.global_step < until:
            rollouts = learner.sample([PREFIX], n=4)[0]
            learner.forward_backward(
                rollouts, lambda b: (b.scores.logps - b.reference - 1).square().mean(), reference=True
            )
            learner.step()

    with make("whole") as whole:
        run(whole, 3)
    with make("parts") as first:
        run(first, 1)
        checkpoint = first.save()
    with make("parts") as second:
        second.load(checkpoint)
        run(second, 3)
    assert torch.equal(weights(second.model), weights(whole.model))
    steps = [[line for line in metrics_in(tmp_path / name) if "loss" in line] for name in ("parts", "whole")]
    assert steps[0] == steps[1] and len(steps[0]) == 3


def test_the_run_is_recorded_and_its_model_loads(tmp_path):
    events = []

    class Watch(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            events.append(state.global_step)

    with make_learner(tmp_path, callbacks=[Watch()], save_strategy="steps", save_steps=2) as learner:
        for _ in range(3):
            learner.forward_backward(ROWS, nll)
            line = learner.step({"mine": [1, 2]})
        assert read_run(tmp_path)["status"] == "running"
        learner.save_model()
    record = read_run(tmp_path)
    assert (record["trainer"], record["status"], record["step"]) == ("Learner", "completed", 3)
    assert events == [1, 2, 3] and line["mine"] == 1.5 and (tmp_path / "checkpoint-2").is_dir()
    assert torch.equal(weights(AutoModelForCausalLM.from_pretrained(tmp_path)), weights(learner.model))


@pytest.mark.parametrize(("error", "status"), [(ZeroDivisionError, "failed"), (KeyboardInterrupt, "stopped")])
def test_an_error_in_the_loop_saves_the_last_step(error, status, tmp_path):
    with pytest.raises(error), make_learner(tmp_path) as learner:
        learner.forward_backward(ROWS, nll)
        learner.step()
        learner.forward_backward(ROWS, nll)
        raise error
    assert read_run(tmp_path)["status"] == status
    resumed = make_learner(tmp_path, resume_from_checkpoint="auto")
    assert resumed.global_step == 1
    assert_same_update(weights(resumed.model), after_plain_step(lambda logps, _: -logps.mean()))


def test_a_gradient_that_is_not_finite_is_skipped(tmp_path):
    learner = make_learner(tmp_path)
    learner.forward_backward(ROWS, lambda batch: nll(batch) * torch.inf)
    assert learner.step()["skipped_steps"] == 1
    assert torch.equal(weights(learner.model), weights(tiny_model()))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda learner: learner.forward_backward(ROWS, lambda b: b.scores.mean_logits.sum()), "no gradient"),
        (lambda learner: learner.forward_backward(ROWS, lambda b: b.scores.logps), "one number"),
        (
            lambda learner: learner.forward_backward(ROWS, lambda b: b.scores.logps.mean(), coupling="sequence"),
            "add up",
        ),
        (lambda learner: learner.forward_backward(ROWS, nll, per_sequence={"a": [1.0]}), "6 sequences"),
        (lambda learner: learner.forward_backward(ROWS, nll, reference=True), "no reference"),
        (lambda learner: learner.forward_backward([[5, 10**6]], nll), "token ids"),
        (lambda learner: learner.forward_backward([TokenSequence.of([5, 6], [0, 0])], nll), "no token to score"),
        (lambda learner: learner.sample("A prompt"), "into a list"),
        (
            lambda learner: learner.forward_backward(ROWS, lambda b: nll(b) + learner.model.lm_head.weight.sum()),
            "Detach",
        ),
        (lambda learner: learner.forward_backward([[5, 6, PAD, PAD]], nll), "is padded"),
        (lambda learner: learner.score(make_rows("chat_completion", 1) + make_rows("messages", 1)), "each kind"),
        (lambda learner: learner.sample(learner.encode(make_rows("messages", 2))), "no prompt apart"),
        (lambda learner: [learner.forward_backward(rows, nll) for rows in (ROWS, [[]])], "token ids"),
    ],
)
def test_a_mistake_is_refused_and_leaves_no_gradient(call, words, tmp_path):
    learner = make_learner(tmp_path)
    with pytest.raises(InputError, match=words):
        call(learner)
    with pytest.raises(InputError, match="no gradient to apply"):
        learner.step()
    learner.forward_backward(ROWS, nll)
    learner.step()
    assert_same_update(weights(learner.model), after_plain_step(lambda logps, _: -logps.mean()))


@pytest.mark.parametrize("method", ["RFT", "PPO"])
def test_a_trainers_own_steps_are_a_run_that_resumes(method, tmp_path):
    def run(name, until, **more):
        options = SETTINGS | ADAM | {"save_strategy": "steps", "save_steps": 1} | more
        if method == "RFT":
            trainer = RFTTrainer(
                tiny_model(), RFTConfig(str(tmp_path / name), **options), processing_class=tiny_tokenizer()
            )
        else:
            config = PPOConfig(str(tmp_path / name), **options, num_iterations=2, max_completion_length=4)
            trainer = PPOTrainer(tiny_model(), args=config, processing_class=tiny_tokenizer())
        while trainer.learner.global_step < until:
            if method == "RFT":
                trainer.step(make_rows("chat_completion", 4, seed=trainer.state.global_step))
            else:
                responses = trainer.generate(ROWS)
                trainer.step(ROWS, responses, low_tokens([response.tolist() for response in responses]))
        trainer.end()
        return weights(trainer.model)

    run("parts", 2)
    first = str(tmp_path / "parts" / "checkpoint-1")  # for PPO, in the middle of a round
    assert torch.equal(run("parts", 4, resume_from_checkpoint=first), run("whole", 4))
    record = read_run(tmp_path / "parts")
    assert (record["trainer"], record["status"], record["step"]) == (f"{method}Trainer", "completed", 4)


def test_a_resumed_learner_saves_the_checkpoints_weights_before_any_step(tmp_path):
    with make_learner(tmp_path) as first:
        first.forward_backward(ROWS, nll)
        first.step()
        first.save()
    with make_learner(tmp_path, resume_from_checkpoint="auto") as second:
        second.save_model()
    assert torch.equal(weights(AutoModelForCausalLM.from_pretrained(tmp_path)), weights(first.model))


def test_a_step_has_the_routers_loss_once(tmp_path):
    def after_calls(name, calls, **options):
        learner = make_learner(tmp_path / name, model=tiny_model("qwen3_moe"), router_aux_loss_coef=1.0)
        for _ in range(calls):
            learner.forward_backward(ROWS, lambda batch: nll(batch) / calls, **options)
        return learner.step()["loss"], weights(learner.model)

    (loss, got), (wanted_loss, wanted) = after_calls("two", 2, router_share=0.5), after_calls("one", 1)
    assert loss == pytest.approx(wanted_loss)
    assert_same_update(got, wanted, weights(tiny_model("qwen3_moe")))
    with pytest.raises(InputError, match="router_share"):
        after_calls("refused", 2)


def test_a_metric_cannot_take_the_place_of_the_loss(tmp_path):
    learner = make_learner(tmp_path)
    result = learner.forward_backward(ROWS, nll)
    with pytest.raises(InputError, match="another name"):
        learner.step({"loss": 100})
    assert learner.step()["loss"] == pytest.approx(result.loss.item())


def test_a_loop_that_was_left_open_gives_way_to_the_next(tmp_path):
    first, second = make_learner(tmp_path), make_learner(tmp_path)
    first.score(ROWS)
    second.forward_backward(ROWS, nll)
    assert second.step()["step"] == 1
    with pytest.raises(InputError, match="has ended"):
        first.forward_backward(ROWS, nll)


def test_an_interrupted_step_of_a_trainer_leaves_no_gradient(tmp_path):
    def make(name):
        config = RFTConfig(str(tmp_path / name), **SETTINGS, per_device_train_batch_size=2)
        return RFTTrainer(tiny_model(), config, processing_class=tiny_tokenizer())

    rows, whole, broken, calls = make_rows("chat_completion"), make("whole"), make("broken"), count()
    broken.batch_loss = lambda batch: 1 / 0 if next(calls) == 1 else broken.loss(batch)
    with pytest.raises(ZeroDivisionError):
        broken.step(rows)
    assert broken.step(rows)["grad_norm"] == whole.step(rows)["grad_norm"]
