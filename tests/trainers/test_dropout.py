import pytest
import torch
from peft import LoraConfig

from tests.tiny import tiny_model
from tests.training import StopAt, trained, weights
from trl_ext import InputError, SFTConfig
from trl_ext.trainers.settings import configure


def run(folder, rate, own_rate=0.0, **options):
    adapter = LoraConfig(r=2, lora_dropout=rate, init_lora_weights=False)
    model = tiny_model(attention_dropout=own_rate)
    return weights(trained("SFT", folder, model=model, peft_config=adapter, max_steps=2, **options).model)


def test_the_adapters_dropout_applies_and_the_models_own_does_not(tmp_path):
    without, dropped = run(tmp_path / "none", 0.0), run(tmp_path / "half", 0.5)
    assert not torch.allclose(dropped, without, atol=1e-5)
    assert torch.equal(run(tmp_path / "both", 0.5, own_rate=0.5), dropped)
    assert torch.equal(run(tmp_path / "off", 0.5, disable_dropout=True), without)
    run(tmp_path / "resumed", 0.5, callbacks=[StopAt(1)])
    with pytest.raises(InputError, match="dropout"):
        run(tmp_path / "resumed", 0.1, resume_from_checkpoint=True)
    assert torch.equal(run(tmp_path / "resumed", 0.5, resume_from_checkpoint=True), dropped)


@pytest.mark.parametrize(("given", "rate"), [({}, 0), ({"lora_dropout": 0.05}, 0.05)])
def test_a_command_has_only_the_dropout_that_is_asked_for(given, rate, tmp_path):
    values = {"model_name_or_path": "m", "dataset_name": "rows.jsonl", "use_peft": True, "output_dir": str(tmp_path)}
    assert configure(SFTConfig, values | given)[2].lora_dropout == rate
