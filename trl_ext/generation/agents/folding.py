"""Fold an episode's calls into the branches of one tree."""

from typing import NamedTuple

from trl_ext.data.messages import Message
from trl_ext.generation.episodes import Episode
from trl_ext.generation.interface import Completion
from trl_ext.sequences import TokenSequence


class ModelCall(NamedTuple):
    """One completion, with the very tokens that it was drawn after."""

    prompt: tuple[int, ...]
    completion: Completion
    asked: list[Message]
    reply: Message


class _Branch(NamedTuple):
    tokens: tuple[int, ...]
    sampled: list[bool]
    logps: list[float]


def fold_into(episode: Episode, calls: list[ModelCall]) -> None:
    """A call whose prompt continues a branch token for token extends it, and any other starts a branch of its own.

    So each sampled token is scored once, in the context that it had. The engine shares what the branches have in
    common. The branch with the last call comes last.
    """
    branches: list[_Branch] = []
    for prompt, completion, _, _ in calls:
        continued = [branch for branch in branches if prompt[: len(branch.tokens)] == branch.tokens]
        stem = max(continued, key=lambda branch: len(branch.tokens), default=_Branch((), [], []))
        sampled = stem.sampled + [False] * (len(prompt) - len(stem.tokens)) + [True] * len(completion.tokens)
        branches = [branch for branch in branches if branch is not stem]
        branches.append(_Branch((*prompt, *completion.tokens), sampled, stem.logps + completion.logps))
    *earlier, last = branches
    start = last.sampled.index(True)
    episode.earlier = tuple(TokenSequence.of(branch.tokens, branch.sampled) for branch in earlier)
    episode.prompt_tokens, episode.tokens = list(last.tokens[:start]), list(last.tokens[start:])
    episode.sampled = last.sampled[start:]
    episode.logps = [logp for branch in branches for logp in branch.logps]
    episode.asked, episode.messages = calls[0].asked, _transcript(calls)
    episode.stop_reason = calls[-1].completion.stop_reason
    episode.model_calls = len(calls)
    episode.tool_calls = sum(len(call.reply.get("tool_calls", ())) for call in calls)


def _transcript(calls: list[ModelCall]) -> list[Message]:
    """For rewards and for people: each reply, and after the first what its call has added to the conversation."""
    messages = [calls[0].reply]
    for call in calls[1:]:
        replies = [place for place, message in enumerate(call.asked) if message["role"] == "assistant"]
        messages += [*call.asked[replies[-1] + 1 if replies else -1 :], call.reply]
    return messages
