"""The commands, on models that see or hear."""

import io
import json

import pytest
import torch
from transformers import AutoModelForMultimodalLM, AutoProcessor

import trl_ext
from tests.commands import fails, read_jsonl, run, write_jsonl
from tests.media.models import picture, plain_inputs, save_multimodal
from tests.text import user
from trl_ext.cli.main import main


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_multimodal(tmp_path_factory.mktemp("llava"), "llava")


@pytest.fixture
def data(tmp_path):
    for number in range(4):
        picture(number).save(tmp_path / f"{number}.png")
    rows = [{"prompt": "what", "chosen": "blue", "rejected": "black", "image": f"{number}.png"} for number in range(4)]
    return write_jsonl(tmp_path / "rows.jsonl", rows)


@pytest.fixture
def held_out(data):
    return write_jsonl(data.with_name("test.jsonl"), [row | {"prompt": "why"} for row in read_jsonl(data)])


def test_an_adapter_is_trained_evaluated_and_exported_with_its_processor(model, data, held_out, tmp_path, capsys):
    flags = "--use_peft", "--learning_rate", 0.02, "--max_steps", 3, "--output_dir", tmp_path / "run"
    run(capsys, "dpo", "--model_name_or_path", model, "--dataset_name", data, *flags)
    run(capsys, "eval", tmp_path / "run", "--dataset_name", held_out, "--output_dir", tmp_path / "eval")
    run(capsys, "export", tmp_path / "run", "--output", merged := tmp_path / "merged")
    inputs, _ = plain_inputs(AutoProcessor.from_pretrained(merged), {"prompt": [user("what")], "images": [picture(0)]})
    logits = [AutoModelForMultimodalLM.from_pretrained(it)(**inputs).logits for it in (merged, tmp_path / "run", model)]
    assert torch.allclose(logits[0], logits[1], atol=1e-4) and not torch.allclose(logits[0], logits[2], atol=1e-2)


def test_data_show_marks_an_image(model, data, capsys):
    main(["data", "show", str(data), "--model", model])
    shown = capsys.readouterr().out
    assert "0.png" in shown and shown.count("<image>") < 16


def test_chat_shows_the_image_to_the_model(model, data, tmp_path, capsys, monkeypatch):
    lines = [f"/image {tmp_path}/{number}.png\nwhat\n/save {tmp_path}/chats.jsonl\n/reset\n" for number in (0, 1)]
    monkeypatch.setattr("sys.stdin", io.StringIO("".join(lines) + "/image 9.png\n"))
    assert "9.png is missing" in fails(capsys, "chat", model, "--temperature", 0, "--max_new_tokens", 12)
    chats = [chat["messages"] for chat in read_jsonl(tmp_path / "chats.jsonl")]
    assert chats[0][0]["content"][0] == {"type": "image", "path": str(tmp_path / "0.png")}
    assert chats[0][1] != chats[1][1]


def test_processor_settings_are_used_and_saved(data, held_out, tmp_path, capsys):
    flags = "--model_name_or_path", save_multimodal(tmp_path / "model", "smolvlm"), "--dataset_name", data
    flags += "--max_steps", 1, "--output_dir", tmp_path / "run", "--processor_init_kwargs"
    assert "has `splitting`" in fails(capsys, "dpo", *flags, '{"splitting": false}')
    run(capsys, "dpo", *flags, '{"do_image_splitting": false}')
    assert not AutoProcessor.from_pretrained(tmp_path / "run").image_processor.do_image_splitting
    assert "kl_from_base" in json.dumps(run(capsys, "eval", tmp_path / "run", "--dataset_name", held_out))
    assert "`processor_init_kwargs` was" in fails(capsys, "dpo", *flags[:-1], "--resume_from_checkpoint")


@pytest.mark.parametrize(("task", "name"), [("vision", "llava"), ("audio", "qwen_audio")])
def test_train_has_a_task_for_each(task, name, tmp_path):
    options = {"max_steps": 1, "max_completion_length": 4, "output_dir": str(tmp_path / "run"), "skip_bad_rows": True}
    trainer = trl_ext.train(save_multimodal(tmp_path / "model", name), task=task, **options)
    assert trainer.steps.scorer.names == ["multimodal"] and all(it.sequences[0].media for it in trainer.train_dataset)
    assert trainer.args.max_length >= 4 + 512 + 16
    sample = read_jsonl(tmp_path / "run/completions.jsonl")[0]
    assert {"vision": ".png", "audio": ".wav"}[task] in json.dumps(sample["prompt"])
