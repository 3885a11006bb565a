"""The text of a prompt or a completion, whether it is a string or a list of messages."""

import re
from collections.abc import Sequence
from typing import Any

from trl_ext.generation.reply_text import GEMMA_THOUGHT

Text = str | list[dict[str, Any]]

THOUGHT_TAG = "think|thought"
# How other models, such as Mistral's, Cohere's, Kimi and Seed, spell <think> and </think>.
OTHER_OPENINGS = re.compile(
    rf"<thinking>|<\w+:think>|\[THINK\]|<\|START_THINKING\|>|◁think▷|{re.escape(GEMMA_THOUGHT)}"
)
OTHER_CLOSINGS = re.compile(r"</thinking>|</\w+:think>|\[/THINK\]|<\|END_THINKING\|>|◁/think▷")


def content_of(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def reply_of(completion: Text) -> str:
    """The model's last turn, with its reasoning. What a tool or a user said is not the model's answer."""
    if isinstance(completion, str):
        return completion
    last = next((message for message in reversed(completion) if message.get("role", "assistant") == "assistant"), {})
    thought = last.get("reasoning_content") or last.get("reasoning") or last.get("thinking")
    return f"<think>{thought}</think>{content_of(last)}" if thought else content_of(last)


def with_prefill(reply: str, prompt_text: str | None) -> str:
    """Put back the opening `<think>` tag, if the chat template wrote it at the end of the prompt."""
    reply, ending = _with_usual_tags(reply), _with_usual_tags((prompt_text or "")[-100:])
    opened = re.search(rf"<(?:{THOUGHT_TAG})>\Z", ending.rstrip())
    return opened[0] + reply if opened and not reply.lstrip().startswith(opened[0]) else reply


def replies_of(completions: list[Text], prompt_texts: list[str] | None) -> list[str]:
    prompts = prompt_texts or [""] * len(completions)
    return [with_prefill(reply_of(completion), prompt) for completion, prompt in zip(completions, prompts, strict=True)]


def after_thought(reply: str) -> str:
    """What the model says once it has thought. A thought that never ends has no answer."""
    return re.split(rf"<(?:{THOUGHT_TAG})>", re.split(rf"</(?:{THOUGHT_TAG})>", _with_usual_tags(reply))[-1])[0]


def for_judges(completions: Sequence[Text], prompt_texts: Sequence[str] | None = None) -> list[str]:
    """The completions without their reasoning. A judge that read it could reward an answer that is never given."""

    def said(text: str, prompt_text: str) -> str:
        answer = after_thought(with_prefill(text, prompt_text))
        return text if answer == text else answer.lstrip()

    def shown(completion: Text, prompt_text: str) -> str:
        if isinstance(completion, str):
            return said(completion, prompt_text)
        return transcript(
            [
                turn | {"content": said(content_of(turn), prompt_text)} if turn.get("role") == "assistant" else turn
                for turn in completion
            ]
        )

    return [shown(*row) for row in zip(completions, prompt_texts or [""] * len(completions), strict=True)]


def transcript(text: Text) -> str:
    """A prompt or a conversation as plain text, for a judge to read."""
    if isinstance(text, str):
        return text
    return (
        content_of(text[0]) if len(text) == 1 else "\n\n".join(f"{turn['role']}: {content_of(turn)}" for turn in text)
    )


def _with_usual_tags(text: str) -> str:
    return OTHER_CLOSINGS.sub("</think>", OTHER_OPENINGS.sub("<think>", text))
