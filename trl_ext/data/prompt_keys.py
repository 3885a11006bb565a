"""Hashes that tell whether two rows ask the same."""

from dataclasses import dataclass
from typing import Self

import xxhash

from trl_ext.data.layouts import Row
from trl_ext.data.messages import media_of

TOKEN_FIELDS = ("input_ids", "prompt_ids", "chosen_ids", "segments")


@dataclass(frozen=True)
class Episode:
    """What each call of a logged episode holds under `episode`. All are known by the episode's keys."""

    name: str
    prompt_key: int
    opening_key: int

    @classmethod
    def of(cls, name: str, calls: list[Row]) -> Self:
        """It is known as a conversation would be that had the questions of all its calls."""
        turns = [turn for call in calls for turn in call["prompt"]]
        questions = {ascii(turn): turn for turn in turns if turn["role"] == "user"}
        whole = {"messages": list(questions.values()) or turns}
        return cls(name, prompt_key(whole), opening_key(whole))

    def __str__(self) -> str:
        return self.name


def episode_of(values: Row) -> Episode | None:
    """Data that is no log may have a column of this name too."""
    return episode if isinstance(episode := values.get("episode"), Episode) else None


def joining_episode(values: Row) -> Episode | None:
    """The episode whose calls are one example with this row. A call that is read as a prompt stays alone."""
    return episode_of(values) if "completion" in values else None


def prompt_key(values: Row, seed: int = 0) -> int:
    """Equal for rows that ask the same, whatever their layout, system prompt, letter case and spacing.

    A conversation is known by all its questions, so two that only open alike are different prompts.
    """
    if episode := episode_of(values):
        return _reseeded(episode.prompt_key, seed)
    return _key(values, seed, None)


def prompt_keys(values: Row) -> list[int]:
    """The keys of all that a row trains an answer to: for a conversation, each question with those before it."""
    if episode := episode_of(values):
        return [_key(values, 0, None), episode.prompt_key]
    questions = sum(message["role"] == "user" for message in values.get("messages") or ())
    return [*(_key(values, 0, turns) for turns in range(1, questions)), prompt_key(values)]


def opening_key(values: Row, seed: int = 0) -> int:
    """Like `prompt_key`, but a conversation is known by its first question, whose answer is trained too."""
    if episode := episode_of(values):
        return _reseeded(episode.opening_key, seed)
    return _key(values, seed, 1 if "messages" in values else None)


def _reseeded(key: int, seed: int) -> int:
    return xxhash.xxh3_64_intdigest(key.to_bytes(8, "little"), seed % 2**64) if seed else key


def _key(values: Row, seed: int, turns: int | None) -> int:
    # A reward model's pair may have no prompt, and is then known by its chosen side.
    fields = (values.get(name) for name in ("prompt", "messages", "text", "chosen"))
    asked = next(filter(None, fields), None) or str(next(filter(None, map(values.get, TOKEN_FIELDS))))
    if isinstance(asked, list):
        questions = [message["content"] for message in asked if message["role"] == "user"] or [asked[0]["content"]]
        asked = " ".join([*questions[:turns], *(item.digest for item in media_of(asked))])
    return xxhash.xxh3_64_intdigest(" ".join(asked.casefold().split()).encode(errors="replace"), seed % 2**64)
