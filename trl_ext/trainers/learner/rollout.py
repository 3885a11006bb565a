"""Finished episodes, in a form that is cheap to hand to every process."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trl_ext.data.layouts import Row
from trl_ext.data.messages import Message
from trl_ext.generation.episodes import Episode, Failure, Fork
from trl_ext.generation.interface import StopReason
from trl_ext.sequences import Attachments, TokenSequence


@dataclass(slots=True)
class Rollout:
    """A prompt with its sampled completion.

    This is an `Episode` that has ended. Its lists are arrays, so that no process handles its tokens one by one.
    """

    sequence: TokenSequence
    logps: np.ndarray  # the generator's, for the sampled tokens
    prompt_length: int
    fields: Row
    messages: list[Message]
    stop_reason: StopReason
    tool_calls: int
    tool_failures: int
    environment_reward: float | None  # or the agent's
    earlier: tuple[TokenSequence, ...] = ()  # an agent's other branches. `sequence` has its last call.
    model_calls: int = 0  # of an agent
    failure: Failure | None = None
    fork: Fork | None = None
    asked: list[Message] | None = None  # in an agent's first call

    @property
    def sequences(self) -> tuple[TokenSequence, ...]:
        """All that is to be trained, as one answer."""
        first, *others = *self.earlier, self.sequence
        return first, *(replace(branch, joins=True) for branch in others)

    @property
    def num_sampled(self) -> int:
        return sum(branch.num_scored for branch in (*self.earlier, self.sequence))

    @property
    def prompt_tokens(self) -> list[int]:
        return self.sequence.tokens[: self.prompt_length].tolist()

    @property
    def tokens(self) -> list[int]:
        return self.sequence.tokens[self.prompt_length :].tolist()

    @property
    def text(self) -> str:
        """The model's last turn, without the token that ended it."""
        return next(message["content"] for message in reversed(self.messages) if message["role"] == "assistant")

    @property
    def completion(self) -> str | list[Message]:
        """As rewards take it: messages if the prompt is a conversation, and else text."""
        return self.messages if isinstance(self.fields["prompt"], list) else self.messages[0]["content"]

    def __reduce__(self) -> tuple[Any, ...]:
        """numpy's own pickles take several times as long to load as plain bytes."""
        arrays = self.sequence.tokens, self.sequence.scored, self.logps
        others = (getattr(self, name) for name in self.__slots__[2:])
        return _unpickled, (*(array.tobytes() for array in arrays), self.sequence.media, *others)


def compact(episodes: list[Episode]) -> list[Rollout]:
    return [
        Rollout(
            episode.sequence,
            np.array(episode.logps, dtype=np.float32),
            len(episode.prompt_tokens),
            episode.fields,
            episode.messages,
            episode.stop_reason,
            episode.tool_calls,
            episode.tool_failures,
            episode.environment_reward,
            episode.earlier,
            episode.model_calls,
            episode.failure,
            episode.fork,
            episode.asked,
        )
        for episode in episodes
    ]


def _unpickled(tokens: bytes, scored: bytes, logps: bytes, media: Attachments, *others: Any) -> Rollout:
    sequence = TokenSequence(np.frombuffer(tokens, np.int32), np.frombuffer(scored, np.bool_), media)
    return Rollout(sequence, np.frombuffer(logps, np.float32), *others)
