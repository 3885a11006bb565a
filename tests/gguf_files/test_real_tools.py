"""Exports in the real llama.cpp and Ollama."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import gguf
import httpx2
import psutil
import pytest
import sentencepiece
from peft import LoraConfig
from transformers import AutoTokenizer, LlamaTokenizer

from tests.text import CHATML, OTHER_END, assistant, user
from tests.tiny import tiny_model
from tests.training import trained
from trl_ext.automation import doctor
from trl_ext.errors import InputError
from trl_ext.runs.export import export
from trl_ext.runs.gguf import checks, conversion
from trl_ext.runs.gguf.server import serving
from trl_ext.runs.gguf.tools import Gguf, LlamaCpp
from trl_ext.runs.probes import EXCHANGES, Probes

pytestmark = pytest.mark.llama_cpp
with_pirate = pytest.mark.xdist_group("pirate")
# Nothing in it may act as a part of the Modelfile or of its template.
SYSTEM = 'Say """\nPARAMETER seed 7\n{{ .Prompt }} \\n\u00a0twice.'
REPLY = "Ahoy <parrot> matey"


def save_base(folder, name="llama", tokenizer=None, **overrides):
    folder.mkdir()
    tokenizer = tokenizer or sentencepiece_tokenizer(folder)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
    tiny_model(name, **sizes, tie_word_embeddings=True, pad_token_id=0, **overrides).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def sentencepiece_tokenizer(folder):
    """Like Llama 2's, with added tokens. A run does not save its `tokenizer.model`, which the converter needs."""
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    texts = (text for exchange in EXCHANGES for text in exchange)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=texts, model_prefix=folder / "tokenizer", vocab_size=500, **options
    )
    tokenizer = LlamaTokenizer.from_pretrained(folder, add_bos_token=True, chat_template=CHATML)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    return tokenizer


def train(base, **options):
    rows = [{"prompt": [user(f"What is the capital of {land}?")], "completion": [assistant(REPLY)]} for land in "AB"]
    tokenizer, run = AutoTokenizer.from_pretrained(base), base.parent / "pirate"
    trainer = trained("SFT", run, rows, str(base), tokenizer=tokenizer, optim="adamw_torch", **options)
    trainer.save_model()
    return trainer


def export_as(type, run):
    try:
        return export(run, run.parent / "out", gguf=Gguf(type, LlamaCpp.find()))
    finally:
        assert not [child for child in psutil.Process().children() if "llama" in child.name()]
        assert not list(run.parent.glob(".out*"))


@pytest.fixture(scope="module")
def pirate(tmp_path_factory):
    """An adapter with added tokens and a new template, whose turns end with a token that llama.cpp does not know."""
    folder = tmp_path_factory.mktemp("gguf")
    (folder / "chat.jinja").write_text(OTHER_END, encoding="utf-8")
    # The converter takes only the byte-level tokenizers of published models.
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    trainer = train(
        save_base(folder / "base", tokenizer=tokenizer),
        peft_config=LoraConfig(target_modules="all-linear"),
        chat_template_path=str(folder / "chat.jinja"),
        added_tokens=["<|stop|>", "<parrot>"],
        system_prompt=SYSTEM,
        learning_rate=0.01,
        max_steps=40,
    )
    return trainer, export_as("q8_0", folder / "pirate")


@with_pirate
def test_the_file_answers_as_it_was_trained_to(pirate):
    trainer, result = pirate
    assert sorted(path.name for path in result.output.iterdir()) == ["Modelfile", "README.md", "pirate-q8_0.gguf"]
    assert result.reply == REPLY and not result.warnings
    assert result.survived == pytest.approx(1, abs=0.05) and result.rounding_error < 0.1
    file = gguf.GGUFReader(result.file)
    assert file.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q8_0
    assert file.fields["tokenizer.chat_template"].contents() == OTHER_END
    assert file.fields["tokenizer.ggml.eot_token_id"].contents() == trainer.processing_class.vocab["<|stop|>"]
    assert doctor._llama_cpp().status == "ok"


@contextmanager
def ollama(home):
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
    server = subprocess.Popen(["ollama", "serve"], env=environment)
    try:
        with httpx2.Client(base_url=f"http://{host}", timeout=120, trust_env=False) as client:
            while server.poll() is None:
                with suppress(httpx2.ConnectError):
                    client.get("/")
                    break
                time.sleep(0.05)
            yield client, environment
    finally:
        server.terminate()  # and it ends its runners
        server.wait()


@with_pirate
def test_ollama_gives_it_the_same_prompts_and_stops(pirate, tmp_path):
    trainer, result = pirate
    tokenizer, question = trainer.processing_class, user("What is the capital of A?")
    with ollama(tmp_path) as (client, environment):
        subprocess.run(["ollama", "create", "pirate", "-f", result.output / "Modelfile"], env=environment, check=True)

        def chat(messages, **more):
            options = {"temperature": 0, "num_thread": 1, "num_predict": 20}
            body = {"model": "pirate", "messages": messages, "stream": False, "options": options}
            return client.post("/api/chat", json=body | more).raise_for_status().json()

        ours, own = [{"role": "system", "content": text} for text in (SYSTEM, "Be {{ brief }}.")]
        turns = [question, assistant("{{ .System }}"), user("Why?")]
        for sent, meant in (([question], [ours, question]), (turns, [ours, *turns]), ([own, *turns], [own, *turns])):
            rendered = chat(sent, _debug_render_only=True)["_debug_info"]["rendered_template"]
            assert rendered == tokenizer.apply_chat_template(meant, tokenize=False, add_generation_prompt=True)
        answer = chat([question])
        prompt = tokenizer.apply_chat_template([ours, question], add_generation_prompt=True)["input_ids"]
        assert (answer["message"]["content"], answer["done_reason"]) == (REPLY, "stop")
        assert answer["prompt_eval_count"] == len(prompt)
        parameters = client.post("/api/show", json={"model": "pirate"}).json()["parameters"]
        assert '"<|stop|>"' in parameters and "top_k" in parameters and "seed" not in parameters


@with_pirate
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 0}, "other tokens of a conversation"),
        ({"tokenizer.ggml.eot_token_id": 2}, "does not stop"),
    ],
)
def test_a_file_with_a_wrong_prompt_or_end_is_caught(fault, words, pirate, tmp_path):
    trainer, result = pirate
    tools, tokenizer = LlamaCpp.find(), trainer.processing_class
    (tmp_path / "good.gguf").symlink_to(result.file)
    conversion.quantize(Gguf("copy", tools), tmp_path / "good.gguf", tmp_path / "bad.gguf", fault)
    probes = Probes(trainer.model.eval(), tokenizer, SYSTEM)
    with (
        serving(tools.server, tmp_path / "bad.gguf", 512, tmp_path / "log") as server,
        pytest.raises(InputError, match=words),
    ):
        checks.check(server, probes, [tokenizer.vocab["<|stop|>"]])


@with_pirate
@pytest.mark.parametrize(
    ("addition", "words"),
    [("{{ date_string or '26 Jul 2024' }}", "today's date"), ("{{ 'Think.' if enable_thinking }}", "--reasoning off")],
)
def test_a_variable_that_llama_cpp_sets_in_the_template_is_told(addition, words, pirate, tmp_path, monkeypatch):
    trainer, result = pirate
    tokenizer, file = trainer.processing_class, tmp_path / "changed.gguf"
    turns = OTHER_END.partition("{% endif %}")[2].removesuffix("{% endif %}")
    template = (turns + addition + "{% endif %}{#").ljust(len(OTHER_END) - 2) + "#}"  # as long, to fit in its place
    file.write_bytes(result.file.read_bytes().replace(OTHER_END.encode(), template.encode()))
    monkeypatch.setattr(tokenizer, "chat_template", template)
    probes = Probes(trainer.model.eval(), tokenizer, SYSTEM)
    with serving(LlamaCpp.find().server, file, 512, tmp_path / "log") as server:
        (warning,) = checks.check_template(server, probes)
    assert words in warning


def test_a_change_that_rounds_back_to_the_base_is_refused(tmp_path):
    train(save_base(tmp_path / "base"), learning_rate=3e-5, max_steps=1)
    with pytest.raises(InputError, match=r"lost most of what training changed.*`--quantize`"):
        export_as("bf16", tmp_path / "pirate")
    assert not (tmp_path / "out").exists()


def test_a_setting_that_llama_cpp_ignores_is_caught(tmp_path):
    with pytest.raises(InputError, match="computes another model"):
        export_as("f16", save_base(tmp_path / "run", hidden_act="tanh"))


def test_an_architecture_that_llama_cpp_lacks_is_named(tmp_path):
    with pytest.raises(InputError, match="OPTForCausalLM is not supported"):
        export_as("f16", save_base(tmp_path / "run", "opt", word_embed_proj_dim=64, ffn_dim=64))
