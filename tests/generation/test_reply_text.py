import re
from pathlib import Path

import pytest
import trl

from tests.rewards.scoring import score
from tests.text import CHATML, assistant, tiny_tokenizer, user
from trl_ext.generation.reply_text import ReplyText
from trl_ext.rewards import JudgeReward

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
CONTROL = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?think>")
THOUGHT = "The answer is B"


def tokenizer_for(name):
    template = (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer = tiny_tokenizer(template)
    tokenizer.add_tokens(sorted(set(CONTROL.findall(template))), special_tokens=True)
    return tokenizer


@pytest.mark.parametrize(
    ("name", "opening", "closing", "end"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
            "<|return|>",
        ),
        ("muse_glimmer", " to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>", "<|eot|>"),
        ("gemma4", "<|channel>thought\n", "<channel|>", "<turn|>"),
        ("inkling", "<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>", "<|end_message|>"),
        ("mistral_medium_3_5", "[THINK]", "[/THINK]", ""),
        ("qwen3", "<think>", "</think>", "<|im_end|>"),
    ],
)
def test_a_thought_is_never_the_answer(name, opening, closing, end):
    tokenizer = tokenizer_for(name)
    reply = ReplyText(tokenizer)
    whole, unfinished = (
        reply.decode(tokenizer.encode(text), ()) for text in (f"{opening}{THOUGHT}{closing}C{end}", opening + THOUGHT)
    )
    assert whole in (f"<think>{THOUGHT}</think>C", f"[THINK]{THOUGHT}[/THINK]C")
    assert score("mcqa", [whole, whole, unfinished], answer=["C", "B", "B"]) == [1, 0, 0]
    if name in ("gemma4", "qwen3"):  # whose templates may open the thought themselves
        prefilled = [reply.decode(tokenizer.encode(text), ()) for text in (THOUGHT, f"{THOUGHT}{closing}C")]
        assert score("mcqa", prefilled, context={"prompt_texts": [opening] * 2}, answer=["B", "C"]) == [0, 1]


@pytest.mark.parametrize("name", ["gptoss", "muse_glimmer", "inkling"])
def test_what_the_template_writes_is_read_back(name):
    tokenizer, turn = tokenizer_for(name), assistant("C", reasoning_content=THOUGHT, thinking=THOUGHT)
    prompt = tokenizer.apply_chat_template([user("q")], add_generation_prompt=True, tokenize=False)
    written = tokenizer.apply_chat_template([user("q"), turn], tokenize=False).removeprefix(prompt)
    reply = ReplyText(tokenizer)
    assert reply.message(reply.decode(tokenizer.encode(written), ())) == turn


def test_a_reply_only_grows_while_it_is_written():
    tokenizer = tokenizer_for("gptoss")
    tokens = tokenizer.encode("<|channel|>analysis<|message|>a<b<|end|><|start|>assistant<|channel|>final<|message|>C")
    texts = [ReplyText(tokenizer).decode(tokens[:end], ()) for end in range(len(tokens) + 1)]
    assert all(texts[-1].startswith(text) for text in texts) and texts[-1] == "<think>a<b</think>C"


@pytest.mark.parametrize("template", [CHATML, None])
def test_the_users_own_tokens_stay(template):
    tokenizer = tiny_tokenizer(template)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<SOLUTION>", "</SOLUTION>"]})
    tokens = tokenizer.encode("<s><SOLUTION>a ,b</SOLUTION><|im_end|><|stop|>")
    assert ReplyText(tokenizer).decode(tokens, (3,)) == "<SOLUTION>a ,b</SOLUTION>"


def test_a_judge_reads_no_thought():
    seen = []

    def judge(prompts, pairs):
        seen.extend(pairs[0])
        return [0]

    completions = [[assistant("It is B")], [assistant("It is B</think>\n\nC")]]
    score(JudgeReward(judge), completions, context={"prompt_texts": ["<think>\n"] * 2})
    assert sorted(seen) == ["", "C"]
