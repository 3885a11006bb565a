from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from peft import LoraConfig

from tests.commands import write_jsonl
from tests.text import make_rows
from tests.training import build, trained
from trl_ext import InputError
from trl_ext.runs.card import model_card
from trl_ext.runs.export import export

TOKEN = "hf_" + "a1" * 17


@pytest.mark.parametrize("adapter", [None, LoraConfig()])
def test_each_saved_model_names_its_base_data_method_and_step(adapter, tiny, tmp_path):
    data, folder = write_jsonl(tmp_path / "pairs.jsonl", make_rows("chat_pair")), tmp_path / "run"
    best = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1, "eval_split": 0.25}
    best |= {"load_best_model_at_end": True, "metric_for_best_model": "eval_num_tokens", "greater_is_better": False}
    trainer = trained("DPO", folder, data, tiny, peft_config=adapter, max_steps=2, hub_token=TOKEN, **best)
    trainer.save_model(str(tmp_path / "saved"))
    export(folder, tmp_path / "exported")
    for name, step in (("run/checkpoint-2", 2), ("saved", 1), ("exported", 1)):
        card = ModelCard.load(tmp_path / name / "README.md")
        facts = "Base model: `tiny`", "Method: DPO (Rafailov", "Data: `pairs.jsonl`", "Rows: 6\n", f"Steps: {step}\n"
        assert all(fact in card.text for fact in facts) and ("2 steps, step 1 was kept" in card.text) == (step == 1)
        assert card.data.library_name == ("peft" if adapter and name != "exported" else "transformers")
        assert not any(private in card.content for private in (TOKEN, str(tmp_path), str(Path(tiny).parent)))


def test_trls_arguments_hold_for_later_saves_and_an_export(tmp_path):
    trainer = trained("SFT", tmp_path / "run", max_steps=1)
    trainer.create_model_card("Polly", "owner/parrots", "birds", license="mit", finetuned_from="owner/base")
    trainer.save_model()
    export(tmp_path / "run", tmp_path / "exported")
    for name, title in (("run", "Polly"), ("exported", "run")):
        card = ModelCard.load(tmp_path / name / "README.md")
        wanted = {"base_model": "owner/base", "datasets": ["owner/parrots"], "license": "mit"}
        assert wanted.items() <= card.data.to_dict().items() and card.data.tags == ["trl-ext", "sft", "trl", "birds"]
        assert f"# `{title}`" in card.text
    with pytest.raises(InputError, match="Did you mean `license`"):
        trainer.create_model_card(licence="mit")


def test_a_readme_that_the_user_wrote_or_edited_stays(tmp_path, caplog):
    trainer, path = build("SFT", tmp_path, peft_config=LoraConfig()), tmp_path / "README.md"
    trainer.save_model()
    ours = path.read_bytes()
    assert b"before any training" in ours
    for theirs in (b"Caf\xe9\r\n", ours.replace(b"SFT", b"Mine"), ours + b"More."):
        path.write_bytes(theirs)
        trainer.save_model()
        trainer.create_model_card(tags="new")
        assert path.read_bytes() == theirs
    assert caplog.text.count("is your own") == 1


def test_names_stay_text_and_secrets_stay_out():
    run = {"trainer": "GRPOTrainer", "model": "/home/ann/base", "warnings": ["`/home/ann/my/judge` was always None."]}
    run["card"] = {"datasets": ["a`\n<script>.csv"], "tags": [TOKEN], "dataset_args": [TOKEN]}
    text = model_card(run, 3, "![x](y)", "transformers")
    assert "ann" not in text and TOKEN not in text and "base_model" not in text
    assert "# `![x](y)`\n" in text and "- Data: `a' <script>.csv`" in text
