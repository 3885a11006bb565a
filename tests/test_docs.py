"""The snippets of the README, the tutorials and CONTRIBUTING.md run as they stand, on a tiny model."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.text import make_rows
from tests.training import SETTINGS, logged, save_tiny
from trl_ext.cli.main import main
from trl_ext.data import layouts, load_dataset
from trl_ext.data.examples import Reader
from trl_ext.data.problems import BadRows
from trl_ext.rewards import lookup
from trl_ext.runs.record import read_run
from trl_ext.synthesis import Drop, Sample, SynthConfig, stages

ROOT = Path(__file__).parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run_snippets(page, monkeypatch, model=MODEL):
    """Returns the names that its Python defines. CI itself runs the make targets."""
    names = {"__name__": __name__}
    text = (ROOT / page).read_text(encoding="utf-8").replace(MODEL, model)
    for language, code in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", text):
        if language == "python":
            exec(compile(code, page, "exec"), names)
            continue
        for line in code.replace("\\\n", "").splitlines():
            match shlex.split(line, comments=True):
                case ["trl-ext", *words]:
                    main(words)
                case ["accelerate", "launch", *words]:
                    monkeypatch.setattr(sys, "argv", words)
                    runpy.run_path(words[0], run_name="__main__")
                case words:
                    assert words[0] == "make"
    return names


@pytest.mark.jobs
@pytest.mark.parametrize("page", ["README.md", *(f"docs/tutorials/{it.name}" for it in ROOT.glob("docs/tutorials/*"))])
def test_a_page_runs(page, tmp_path, monkeypatch):
    for folder in ("examples", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    run_snippets(page, monkeypatch, save_tiny(tmp_path / "tiny"))
    assert {read_run(path.parent)["status"] for path in tmp_path.glob("outputs/**/run.json")} == {"completed"}


def test_each_addition_needs_only_its_own_list(tiny, tmp_path, monkeypatch):
    added = run_snippets("CONTRIBUTING.md", monkeypatch)
    config = added["HuberConfig"](str(tmp_path), **SETTINGS, target=3.0)
    (trainer := added["HuberTrainer"](tiny, args=config, train_dataset=make_rows("pair"))).train()
    assert logged(trainer, "loss") == pytest.approx([10**0.5])

    monkeypatch.setitem(lookup.BUILT_IN, "answered", added["answered"])
    assert lookup.find_reward("answered").start({"completions": [[{"content": "It is 4."}]], "answer": [4]})() == [1]

    monkeypatch.setattr("trl_ext.data.examples.LAYOUTS", [added["_flash_cards"], *layouts.LAYOUTS])
    (row,) = Reader("sft").read(load_dataset([{"front": "a", "back": "b"}]), BadRows())
    assert row.values == {"prompt": "a", "completion": "b"}

    monkeypatch.setitem(stages.STAGES, "short", added["Short"])
    (stage,) = stages.stages_of(SynthConfig(task="Ask.", output_dir=str(tmp_path), stages=[{"short": {"most": 1}}]))
    with pytest.raises(Drop):
        stage(Sample("Why?", "Two words"), None)
