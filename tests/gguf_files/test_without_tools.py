"""What a GGUF export does before it runs llama.cpp, and the Modelfile."""

import json
from pathlib import Path

import pytest

from tests.media.models import save_multimodal
from tests.text import CHATML, tiny_tokenizer
from tests.tiny import tiny_classifier, tiny_model, tiny_t5
from tests.training import save_tiny
from trl_ext.automation import doctor
from trl_ext.cli.export import Options
from trl_ext.errors import InputError
from trl_ext.models.tokenizing import read_chat_template, template_of_trl
from trl_ext.runs.export import export
from trl_ext.runs.gguf import conversion
from trl_ext.runs.gguf.modelfile import modelfile
from trl_ext.runs.gguf.tools import TOOLS, Gguf, locate
from trl_ext.runs.probes import Probes


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"format": "onnx"}, "`format` must be one of"),
        ({"format": "gguf", "quantize": "q9"}, "q4_k_m"),
        ({"quantize": "q8_0"}, "`quantize` needs `--format gguf`"),
        ({"llama_cpp": "tools"}, "`llama_cpp` needs `--format gguf`"),
        ({"format": "gguf", "dtype": "float16"}, "set `--quantize`"),
    ],
)
def test_options_that_do_not_go_together_are_refused(options, words):
    with pytest.raises(InputError, match=words):
        Options(output="out", **options)


def test_a_missing_tool_is_named_with_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "build/bin").mkdir(parents=True)
    for program in TOOLS[1:]:
        (tmp_path / "build/bin" / program).touch(0o755)
    with pytest.raises(InputError, match=r"llama.cpp's convert_hf_to_gguf.py, not found in .*conda install"):
        Options(output="out", format="gguf", quantize="Q4_K_M", llama_cpp=str(tmp_path)).check_tools()
    with pytest.raises(InputError, match="llama-server, not found on PATH"):
        Options(output="out", format="gguf").check_tools()
    assert Options(output="out").check_tools() is None and doctor._llama_cpp().status == "absent"
    (tmp_path / TOOLS[0]).touch()
    assert tuple(locate(str(tmp_path))) == TOOLS


@pytest.mark.parametrize("kind", ["reward", "encoder-decoder", "images"])
def test_other_kinds_of_model_are_refused_and_can_be_halved_instead(kind, tmp_path):
    if kind == "images":
        save_multimodal(tmp_path / "run", "smolvlm")
    else:
        (tiny_classifier if kind == "reward" else tiny_t5)().save_pretrained(tmp_path / "run")
        tiny_tokenizer().save_pretrained(tmp_path / "run")
    with pytest.raises(InputError, match=f"text-only language models, and this is .*{kind}"):
        export(tmp_path / "run", tmp_path / "out", gguf=Gguf("f16", tools=None))
    halved = export(tmp_path / "run", tmp_path / "out", "float16")
    assert "reward model" in halved.summary if kind == "reward" else 0 < halved.rounding_error < 0.05


@pytest.mark.parametrize("trusts", [False, True])
def test_the_converter_is_shown_a_models_code_only_if_that_is_trusted(trusts, tmp_path):
    files = [Path(save_tiny(tmp_path), name) for name in ("config.json", "tokenizer_config.json")]
    for file in files:
        file.write_text(json.dumps({"auto_map": {"AutoTokenizer": "own.Tokenizer"}}), encoding="utf-8")
    conversion.prepare(tmp_path, tiny_tokenizer(), [], trusts)
    assert ["auto_map" in json.loads(file.read_bytes()) for file in files] == [trusts, trusts]


def modelfile_for(template, system=None, **sampling):
    probes = Probes(tiny_model().eval(), tiny_tokenizer(template), system)
    return modelfile("a.gguf", probes, [2], sampling, bos="<s>")


@pytest.mark.parametrize(
    ("name", "between_turns"),
    [
        ("qwen3", r"<|im_end|>\n<|im_start|>user\n"),
        ("llama3_1", r"<|eot_id|><|start_header_id|>user<|end_header_id|>\n\n"),
        ("gemma", r"<end_of_turn>\n<start_of_turn>user\n"),
    ],
)
def test_common_templates_have_a_form_in_go(name, between_turns):
    text, warnings = modelfile_for(read_chat_template(template_of_trl(name)), top_k=20)
    assert '{{- if not $last }}{{ "' + between_turns + '" }}' in text and "<s>" not in text and not warnings
    assert "PARAMETER top_k 20\n" in text and "PARAMETER repeat_penalty 1.0\n" in text


def test_a_template_that_go_cannot_follow_is_left_to_a_newer_ollama():
    text, warnings = modelfile_for(CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}"), "Be kind.")
    assert "TEMPLATE" not in text and "REQUIRES 0.30.0\n" in text and "needs Ollama" in warnings[0]
    assert 'SYSTEM """Be kind."""\n' in text


def test_a_model_without_a_template_completes_text():
    assert "TEMPLATE {{ .Prompt }}\n" in modelfile_for(None)[0]
