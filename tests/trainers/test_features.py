import json
import math
from importlib.metadata import version

import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, EarlyStoppingCallback, TrainerCallback

from tests.text import OTHER_END, assistant, make_rows, tiny_tokenizer, user
from tests.tiny import assert_matches_plain, random_tree, tiny_model
from tests.training import KINDS, SETTINGS, build, logged, save_tiny, trained, weights
from trl_ext import DPOConfig, InputError, SFTConfig, SFTTrainer
from trl_ext.engine import Engine

PROMPT = torch.tensor([[5, 6, 7]])


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "lm_head"], "use_dora": True},
        {"modules_to_save": ["lm_head"]},
    ],
)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_engine_is_exact_with_adapters(options, checkpointing):
    model = get_peft_model(tiny_model(), LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)).train()
    if checkpointing:
        model.activation_checkpointing_enable()
    engine = Engine(model)
    assert engine.uses_trees
    assert_matches_plain(engine, random_tree(0))


def test_the_engine_takes_quantised_weights_and_a_quantised_head(tmp_path):
    quantisation = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=[])
    path = save_tiny(tmp_path / "model", hidden_size=64, intermediate_size=64, head_dim=16)
    trainer = trained(
        "DPO", tmp_path, model=path, quantization_config=quantisation, peft_config=LoraConfig(), max_steps=3
    )
    assert (
        type(trainer.model.get_output_embeddings()).__name__ == "Linear4bit"
        and trainer.learner.policy.runner.engine.uses_trees
    )
    assert logged(trainer, "loss")[0] == pytest.approx(math.log(2)) and logged(trainer, "loss")[-1] < math.log(2)
    assert_matches_plain(trainer.learner.policy.runner.engine, random_tree(0))


@pytest.mark.parametrize("method", KINDS)
def test_a_tiny_update_reaches_a_model_loaded_in_bf16(method, tmp_path):
    trainer = trained(
        method, tmp_path, model=tiny_model().bfloat16(), bf16=True, optim="adamw_torch", learning_rate=1e-6
    )
    assert (trainer.model.model.norm.weight != 1).all()


def test_an_adapter_with_trained_modules_runs_over_bf16_weights(tmp_path):
    adapter = LoraConfig(modules_to_save=["lm_head"])
    losses = logged(trained("SFT", tmp_path, model=tiny_model().bfloat16(), peft_config=adapter, max_steps=2), "loss")
    assert losses[1] < losses[0]


def test_the_defaults_run_on_a_cpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = SFTTrainer(save_tiny(tmp_path / "tiny"), train_dataset=make_rows("text"))
    assert trainer.train().global_step == 3 and (tmp_path / "tiny-SFT" / "run.json").exists()


def test_the_saved_model_stops_and_keeps_no_training_settings(tmp_path):
    (tmp_path / "chat.jinja").write_text(OTHER_END, encoding="utf-8")
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = None
    model = tiny_model(attention_dropout=0.1)
    trained(
        "SFT", tmp_path, model=model, tokenizer=tokenizer, chat_template_path=str(tmp_path / "chat.jinja")
    ).save_model()
    saved, tokenizer = AutoModelForCausalLM.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert torch.equal(saved(PROMPT).logits, model.eval()(PROMPT).logits)
    assert tokenizer.chat_template == OTHER_END and tokenizer.pad_token == "<|im_end|>"
    assert tokenizer.convert_tokens_to_ids("<|stop|>") in saved.generation_config.eos_token_id
    assert saved.config.use_cache and saved.config.attention_dropout == 0.1


def test_a_saved_adapter_merges_to_the_trained_model(tmp_path):
    trainer = trained(
        "DPO", tmp_path, model=save_tiny(tmp_path / "model"), peft_config=LoraConfig(task_type="CAUSAL_LM")
    )
    trainer.save_model(tmp_path / "adapter")
    merged = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").merge_and_unload()
    torch.testing.assert_close(merged(PROMPT).logits, trainer.model(PROMPT).logits)
    assert not torch.allclose(merged(PROMPT).logits, tiny_model()(PROMPT).logits, atol=1e-4)


def test_a_template_from_another_model_brings_tokens_that_an_adapter_trains(tmp_path):
    donor = tiny_tokenizer(OTHER_END.replace("<|stop|>", "<|new|>"))
    donor.add_special_tokens({"eos_token": "<|new|>"})
    donor.save_pretrained(tmp_path / "donor")
    trainer = build("SFT", tmp_path, chat_template_path=str(tmp_path / "donor"), peft_config=LoraConfig())
    token = trainer.processing_class.eos_token_id
    before = trainer.model.get_output_embeddings().weight[token].clone()
    trainer.train()
    assert not torch.equal(trainer.model.get_output_embeddings().weight[token], before)


def test_the_run_folder_the_loggers_and_the_opening_summary(tmp_path, caplog):
    rows = [{"prompt": " sky" * 20, "chosen": " blue" * 2, "rejected": " green" * 19}]
    trainer = trained("DPO", tmp_path, rows, max_length=30, report_to="tensorboard", hub_token="secret", max_steps=2)
    assert "1 row, with 13 of 53 tokens scored; `max_length` (30) cut 10 tokens from 1 row." in caplog.text
    assert "computes 31 tokens, where padded rows would take 60" in caplog.text
    text = (tmp_path / "run.json").read_text(encoding="utf-8")
    run = json.loads(text)
    assert (run["format_version"], run["status"], run["step"], run["config"]["max_length"]) == (1, "completed", 2, 30)
    assert run["versions"]["torch"] == version("torch") and run["data"]["fingerprint"] and "secret" not in text
    lines = (tmp_path / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    assert [json.loads(line) for line in lines] == trainer.state.log_history
    events = EventAccumulator(str(next(tmp_path.rglob("events.out*")))).Reload()
    assert [event.value for event in events.Scalars("train/rewards/margins")] == pytest.approx(
        logged(trainer, "rewards/margins")
    )


def test_callbacks_fire_once_a_step_and_can_pick_the_best_model(tmp_path):
    class Counter(TrainerCallback):
        begun = 0

        def on_step_begin(self, *_, **__):
            self.begun += 1

    counter, rows = Counter(), make_rows("chat_pair")
    flipped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows]
    trainer = trained(
        "DPO",
        tmp_path,
        rows,
        eval_dataset={"train": rows, "flipped_train": flipped},
        callbacks=[counter, EarlyStoppingCallback(2)],
        num_train_epochs=9,
        per_device_train_batch_size=3,
        gradient_accumulation_steps=4,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=1,
        load_best_model_at_end=True,
        metric_for_best_model="flipped_train_loss",
    )
    assert counter.begun == trainer.state.global_step == 3
    first = logged(trainer, "eval_flipped_train_loss")[0]
    assert trainer.evaluate()["eval_flipped_train_loss"] == pytest.approx(first)
    assert logged(trainer, "eval_train_rewards/accuracies")[2] == 1


def test_evaluation_before_training_changes_nothing(tmp_path):
    rows = Dataset.from_list(make_rows("chat_pair", seed=1))
    trainer = build("DPO", tmp_path, bf16=True)
    for data in (rows, rows.to_iterable_dataset()):
        assert trainer.evaluate(data)["eval_loss"] == pytest.approx(math.log(2), abs=1e-6)
    trainer.train()
    assert torch.equal(weights(trainer.model), weights(trained("DPO", tmp_path, bf16=True).model))


def test_evaluation_generates_answers_for_the_users_function(tmp_path):
    facts = {"sky": "blue", "the grass and the sea": "green"}
    rows = [{"messages": [user(thing), assistant(colour)], "thing": thing} for thing, colour in facts.items()]
    seen = []

    def exact(prompts, completions, references, thing, **_):
        seen.append((prompts, thing))
        return {"exact": [answer == reference for answer, reference in zip(completions, references, strict=True)]}

    options = {
        "optim": "adamw_torch",
        "learning_rate": 1e-2,
        "max_steps": 40,
        "eval_strategy": "steps",
        "eval_steps": 40,
    }
    config = SFTConfig(
        str(tmp_path), **SETTINGS | options, eval_on_start=True, eval_max_new_tokens=8, assistant_only_loss=True
    )
    trainer = SFTTrainer(tiny_model(), config, None, rows, {"train": rows}, tiny_tokenizer(), eval_score_func=exact)
    trainer.train()
    assert logged(trainer, "eval_train_exact") == [0, 1]
    assert seen[0] == ([[user(thing)] for thing in facts], list(facts))


def test_a_formatting_function_and_another_text_column(tmp_path):
    want = weights(trained("SFT", tmp_path, make_rows("text")).model)
    rows = [{"body": row["text"]} for row in make_rows("text")]
    for options in ({"formatting_func": lambda row: row["body"]}, {"dataset_text_field": "body"}):
        assert torch.equal(weights(trained("SFT", tmp_path, rows, **options).model), want)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: DPOConfig(beta=0), "`beta` must be positive"),
        (lambda: DPOConfig(label_smoothing=0.5), "label_smoothing"),
        (lambda: DPOConfig(truncation_mode="keep_strat"), "Did you mean `keep_start`"),
        (lambda: SFTConfig(packing_strategy="wrapped"), "`packing` must be on"),
        (lambda: SFTConfig(fsdp=True, fsdp_config={"version": 1}), "FSDP1"),
        (lambda: DPOConfig(label_smoothing_factor=0.1), "use `label_smoothing`"),
    ],
)
def test_what_would_be_ignored_is_refused(make, words):
    with pytest.raises(InputError, match=words):
        make()


@pytest.mark.parametrize("name", ["eval_max_new_tokens", "eval_num_answers"])
def test_options_for_answers_need_a_function_to_score_them(name, tmp_path):
    with pytest.raises(InputError, match=f"`{name}` needs `eval_score_func`"):
        build("SFT", tmp_path, **{name: 3})
