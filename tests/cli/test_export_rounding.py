"""How much of what training changed survives an export's rounding."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.text import tiny_tokenizer
from tests.tiny import tiny_model
from tests.training import NEW_TOKENS, save_tiny, trained
from trl_ext.cli.main import main
from trl_ext.errors import InputError
from trl_ext.runs import survival
from trl_ext.runs.card import run_title
from trl_ext.runs.export import export
from trl_ext.runs.probes import Probes


def train(folder, learning_rate, stored_as=torch.bfloat16, **options):
    """Adam's one step moves each weight by the learning rate. Around 0.15, bfloat16 has steps of 0.001."""
    tiny_model(hidden_size=64, intermediate_size=64).to(stored_as).save_pretrained(folder / "base")
    tiny_tokenizer().save_pretrained(folder / "base")
    settings = {"optim": "adamw_torch", "learning_rate": learning_rate, "max_steps": 1}
    trained("SFT", folder / "run", model=str(folder / "base"), **settings, **options).save_model()


def exported(folder, capsys, *flags):
    capsys.readouterr()
    main(["export", str(folder / "run"), "--output", str(folder / "out"), "--dtype", "bfloat16", "--json", *flags])
    return json.loads(capsys.readouterr().out)


def test_a_large_change_survives_and_the_card_says_so(tmp_path, capsys):
    train(tmp_path, 0.01, added_tokens=NEW_TOKENS, run_name="Polly")
    result = exported(tmp_path, capsys)
    assert result["survived"] == pytest.approx(1, abs=0.03) and not result["warnings"]
    assert result["rounding_error"] < result["training_change"] / 10
    card = (tmp_path / "out/README.md").read_text("utf-8")
    assert "# `Polly`" in card and f"{result['survived']:.0%} ± " in card


def test_a_change_that_rounds_back_to_the_base_is_refused_unless_allowed(tmp_path, capsys):
    train(tmp_path, 2e-5)
    with pytest.raises(SystemExit, match="2"):
        exported(tmp_path, capsys)
    assert "`--allow_loss`" in capsys.readouterr().err and not list(tmp_path.glob("*out*"))
    result = exported(tmp_path, capsys, "--allow_loss")
    base, out = (AutoModelForCausalLM.from_pretrained(tmp_path / name).state_dict() for name in ("base", "out"))
    assert torch.cat([(base[name] == out[name]).flatten() for name in base]).float().mean() > 0.9
    assert result["survived"] < 0.2 and "lost most" in result["warnings"][0]
    assert "lost most" in (tmp_path / "out/README.md").read_text("utf-8")


def test_a_model_that_rounding_damages_is_refused(tmp_path):
    """Adding one number to the whole head changes no probability, but leaves bfloat16 no digits for the rest."""
    model = tiny_model(tie_word_embeddings=False, initializer_range=0.5)
    model.lm_head.weight.data += 600
    model.save_pretrained(tmp_path / "run")
    tiny_tokenizer().save_pretrained(tmp_path / "run")
    with pytest.raises(InputError, match=r"Rounding has damaged the model.*`--dtype float32`"):
        export(tmp_path / "run", tmp_path / "out", dtype="bfloat16")
    assert not (tmp_path / "out").exists()


def test_the_rounding_of_the_base_itself_is_not_taken_for_a_loss(tmp_path, capsys):
    """Weights that lie between the steps are pushed over them as often as the change asks for."""
    train(tmp_path, 2e-5, stored_as=torch.float32)
    result = exported(tmp_path, capsys)
    assert result["rounding_error"] > result["training_change"] and "further than training" in result["warnings"][0]
    assert result["survived"] == pytest.approx(1, abs=0.3)


def test_the_quantisation_of_an_adapters_base_is_not_taken_for_a_change(tmp_path, capsys):
    train(tmp_path, 1e-12, peft_config=LoraConfig(), quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    result = exported(tmp_path, capsys)
    assert result["survived"] is None and "next to nothing" in result["summary"]


def test_without_its_base_a_model_is_exported_and_no_share_is_claimed(tmp_path):
    train(tmp_path, 0.01)
    shutil.rmtree(tmp_path / "base")
    gone = export(tmp_path / "run", tmp_path / "gone", "bfloat16")
    save_tiny(tmp_path / "plain")
    unnamed = export(tmp_path / "plain", tmp_path / "unnamed", "float16")
    assert gone.survived is unnamed.survived is None and gone.rounding_error > unnamed.rounding_error > 0
    assert "cannot be loaded" in gone.summary and "no record" in unnamed.summary


def test_the_share_is_that_of_the_change_which_the_weights_hold():
    def moved(distance):
        model, generator = tiny_model(pad_token_id=None).eval(), torch.Generator().manual_seed(1)
        for weight in model.parameters():
            weight.data += distance * torch.randn(weight.shape, generator=generator)
        return model

    probes = Probes(moved(1e-3), tiny_tokenizer(), None)
    base, part = probes.of_model(moved(0)), probes.of_model(moved(3e-4))
    assert survival.compare(probes, part, base, base).share == pytest.approx(0.3, abs=0.01)
    noisy = part + torch.randn(part.shape, generator=torch.Generator().manual_seed(0))
    drowned = survival.compare(probes, noisy, base, base)
    assert drowned.share is None and "too small" in drowned.summary


@pytest.mark.parametrize(("folder", "title"), [("pirate", "pirate"), ("output", "small-dpo")])
def test_a_card_has_the_runs_name(folder, title, tmp_path):
    run = {"trainer": "DPOTrainer", "model": "owner/small", "config": {"run_name": None}}
    assert run_title(run, tmp_path / folder) == title
