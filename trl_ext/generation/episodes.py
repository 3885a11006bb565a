"""From a prompt to a whole answer: one turn, or several with tools and an environment between them."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from trl_ext.data import quoting
from trl_ext.data.chat import ChatTemplate
from trl_ext.data.encoding import Encoder
from trl_ext.data.layouts import Row
from trl_ext.data.messages import Message, is_empty, say
from trl_ext.data.problems import RowError
from trl_ext.data.template import MARKER
from trl_ext.errors import InputError, RewardError
from trl_ext.generation import tools
from trl_ext.generation.interface import Completion, Generator, Prompt, Sampling, StopReason
from trl_ext.generation.reply_text import ReplyText
from trl_ext.generation.tools import CallParser, Tool
from trl_ext.generation.waiting import Call
from trl_ext.seeds import seed_from
from trl_ext.sequences import Attachments, TokenSequence

ENVIRONMENT = "environment"  # the name of its reward
NOT_TOOLS = ("reset", "step", "get_reward")
NO_PROMPT = "<left to the environment>"  # it stands for an empty prompt until `reset`, since readers refuse those


class Fork(NamedTuple):
    root: int  # the episode that this one branches off, by its place in their group
    place: int  # of its first own token, counted from the prompt's end


class Failure(NamedTuple):
    """What ended an agent."""

    summary: str
    traceback: str


class HoldsSession(ABC):
    """An environment that must be told when its episode is given up. The method is private, or it would be a tool."""

    @abstractmethod
    def _give_up(self) -> None: ...


@dataclass
class Episode:
    fields: Row  # the data's row, with its `prompt`
    prompt_tokens: list[int]
    seed: int = 0
    media: Attachments = ()  # in the prompt
    tokens: list[int] = field(default_factory=list)  # all after the prompt
    sampled: list[bool] = field(default_factory=list)  # which of those the model wrote
    logps: list[float] = field(default_factory=list)  # the generator's, for the sampled ones
    messages: list[Message] = field(default_factory=list)
    stop_reason: StopReason = "stop"
    tool_calls: int = 0
    tool_failures: int = 0
    environment: Any = None
    environment_reward: float | None = None
    is_stepped: bool = False  # whether the environment has seen the last turn
    earlier: tuple[TokenSequence, ...] = ()  # an agent's other branches, whose `logps` come first
    model_calls: int = 0
    asked: list[Message] | None = None  # in an agent's first call. Its row's `prompt` is only a name.
    failure: Failure | None = None
    fork: Fork | None = None
    opening: int = 0  # how many of `tokens` are the start of the turn that is to be generated

    @property
    def turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages)

    @property
    def completion(self) -> str | list[Message]:
        return self.messages if isinstance(self.fields["prompt"], list) else self.messages[0]["content"]

    @property
    def sequence(self) -> TokenSequence:
        return TokenSequence.of(
            self.prompt_tokens + self.tokens, [False] * len(self.prompt_tokens) + self.sampled, self.media
        )


@dataclass(frozen=True)
class Limits:
    tokens: int  # after the prompt, over all turns
    context: int | None  # with the prompt
    replies: int | None = None  # how often tools or the environment may answer
    seconds: float = 60.0  # for each of their calls
    reply_length: int = 4000  # in characters


@dataclass
class EpisodeRunner:
    """Runs episodes. Sampled tokens are kept as they are, and only replies are tokenised."""

    encoder: Encoder
    limits: Limits
    tools: list[Tool] = field(default_factory=list)
    environment_factory: Callable[[Row], Any] | None = None

    @property
    def reward_name(self) -> str | None:
        """Of the reward that episodes bring with them, if they do."""
        return ENVIRONMENT if self.environment_factory else None

    def close(self) -> None:
        """Free what `run` has set up."""

    def run(self, episodes: list[Episode], generator: Generator, sampling: Sampling) -> list[Episode]:
        try:
            return self._play(episodes, generator, sampling)
        except BaseException:
            for episode in episodes:
                if isinstance(episode.environment, HoldsSession):
                    episode.environment._give_up()
            raise

    def _play(self, episodes: list[Episode], generator: Generator, sampling: Sampling) -> list[Episode]:
        if self.environment_factory:
            self._reset(episodes, self.environment_factory)
        active = episodes
        while active:
            prompts = [self._next_prompt(episode) for episode in active]
            for episode, completion in zip(active, generator.generate(prompts, sampling), strict=True):
                self.add_turn(episode, completion, sampling)
            stopped = [episode for episode in active if episode.stop_reason == "stop"]
            # Start all tool and environment calls before waiting for any, so that they overlap.
            pending = [self._start_replies(episode) for episode in stopped]
            active = []
            for episode, wait_for_replies in zip(stopped, pending, strict=True):
                if self._add_replies(episode, wait_for_replies(), sampling):
                    active.append(episode)
        # The environment must also see a turn that a limit cut off, or hitting the limit would escape every penalty.
        unseen = [episode for episode in episodes if hasattr(episode.environment, "step") and not episode.is_stepped]
        for finish in [self._start_step(episode, may_reply=False) for episode in unseen]:
            finish()
        for episode in episodes:
            if hasattr(episode.environment, "get_reward"):
                call = Call(episode.environment.get_reward, self.limits.seconds)
                _add_reward(episode, _result_of(call, "get_reward"))
        return episodes

    def room(self, episode: Episode) -> int:
        """How many more tokens the episode may have."""
        in_context = self.limits.context - len(episode.prompt_tokens) if self.limits.context else self.limits.tokens
        return min(self.limits.tokens, in_context) - len(episode.tokens)

    def add_turn(self, episode: Episode, completion: Completion, sampling: Sampling) -> None:
        start, episode.opening = len(episode.tokens) - episode.opening, 0
        completion = self._up_to_a_stop(episode.tokens[start:], completion, sampling.stop_strings)
        turn = episode.tokens[start:] + completion.tokens
        text = self.text.decode(turn, sampling.stop_tokens)
        message = say("assistant", text)
        if self._tools_of(episode):
            message = self.parse(text, turn, episode.prompt_tokens + episode.tokens[:start], episode.fields["tools"])
        episode.messages.append(message)
        episode.tokens += completion.tokens
        episode.sampled += [True] * len(completion.tokens)
        episode.logps += completion.logps
        episode.stop_reason, episode.is_stepped = completion.stop_reason, False

    @cached_property
    def parse(self) -> CallParser:
        return CallParser(self.encoder.tokenizer)

    @cached_property
    def text(self) -> ReplyText:
        return ReplyText(self.encoder.tokenizer)

    def _next_prompt(self, episode: Episode) -> Prompt:
        tokens = (*episode.prompt_tokens, *episode.tokens)
        return Prompt(tokens, seed_from(episode.seed, episode.turns), self.room(episode), episode.media)

    def _up_to_a_stop(self, opening: list[int], completion: Completion, stops: tuple[str, ...]) -> Completion:
        """A generator looks only at its own tokens, and so misses a stop string that began before a fork."""
        reach = max((len(stop.encode()) for stop in stops), default=0) if opening else 0  # in tokens
        for count in range(1, reach + 1):
            text = self.encoder.tokenizer.decode(opening[-reach:] + completion.tokens[:count])
            if any(stop in text for stop in stops):
                return Completion(completion.tokens[:count], completion.logps[:count], "stop")
        return completion

    def _tools_of(self, episode: Episode) -> dict[str, Tool]:
        methods = inspect.getmembers(type(episode.environment), inspect.isfunction)
        environment_tools = {
            name: getattr(episode.environment, name) for name, _ in methods if name[0] != "_" and name not in NOT_TOOLS
        }
        return {tool.__name__: tool for tool in self.tools} | environment_tools

    def _reset(self, episodes: list[Episode], factory: Callable[[Row], Any]) -> None:
        """Create and reset each environment. What `reset` returns is appended to the prompt's last message."""
        for episode in episodes:
            *earlier, last = episode.fields["prompt"]
            if last["content"].startswith(NO_PROMPT):
                episode.fields = episode.fields | {"prompt": [*earlier, last | {"content": ""}]}
            episode.environment = factory(episode.fields)
            if not hasattr(episode.environment, "reset"):
                raise InputError("An environment needs a `reset` method, which is given the row's columns.")
        calls = [
            Call(partial(episode.environment.reset, **episode.fields), self.limits.seconds) for episode in episodes
        ]
        for episode, call in zip(episodes, calls, strict=True):
            *earlier, last = episode.fields["prompt"]
            prompt = [*earlier, last | {"content": f"{last['content']}{_result_of(call, 'reset') or ''}"}]
            if all(map(is_empty, prompt)):
                raise InputError("A row has no `prompt`, so the environment's `reset` must return one.")
            schemas = [tools.schema_of(tool) for tool in self._tools_of(episode).values()]
            episode.fields = episode.fields | {"prompt": prompt} | ({"tools": schemas} if schemas else {})
            sequence = self.encoder.prompt(episode.fields)
            episode.prompt_tokens, episode.media = sequence.tokens.tolist(), sequence.media
            check_tools_are_shown(self.encoder.tokenizer.decode(episode.prompt_tokens), schemas, self.encoder.chat)
            if self.room(episode) < 1:
                raise InputError("What the environment's `reset` returned fills the model's context. Shorten it.")

    def _start_replies(self, episode: Episode) -> Callable[[], list[Message]]:
        """Returns a function that waits for the replies to the last turn. With none, the episode ends."""
        message, limits = episode.messages[-1], self.limits
        may_reply = limits.replies is None or episode.turns <= limits.replies
        if calls := message.get("tool_calls"):
            running = [
                (call, tools.start(call, self._tools_of(episode), limits.seconds)) for call in calls if may_reply
            ]
            return lambda: [self._tool_reply(episode, *pair) for pair in running]
        if hasattr(episode.environment, "step"):
            return self._start_step(episode, may_reply)
        return lambda: []

    def _start_step(self, episode: Episode, may_reply: bool) -> Callable[[], list[Message]]:
        limits = self.limits
        episode.is_stepped = True
        step = Call(partial(episode.environment.step, episode.messages[-1]["content"]), limits.seconds)

        def observe() -> list[Message]:
            result = _result_of(step, "step")
            if not (isinstance(result, tuple) and len(result) == 3):
                raise InputError("An environment's `step` must return (observation, reward, done).")
            observation, reward, is_done = result
            _add_reward(episode, reward)
            if not may_reply or is_done:
                return []
            return [say("user", tools.shortened(str(observation), limits.reply_length))]

        return observe

    def _tool_reply(self, episode: Episode, call: dict[str, Any], running: Call) -> Message:
        episode.tool_calls += 1
        try:
            text = str(running.result())
        except Exception as error:  # the model is shown the error, and may try again
            episode.tool_failures += 1
            tools.show_first_failure(call["function"]["name"], error)
            kind = ValueError if isinstance(error, tools.NoSuchTool) else type(error)
            text = f"Error: {kind.__name__}: {error}"
        return say("tool", tools.shortened(text, self.limits.reply_length)) | {"name": call["function"]["name"]}

    def _add_replies(self, episode: Episode, replies: list[Message], sampling: Sampling) -> bool:
        """Returns whether the model has another turn."""
        if not replies:
            return False
        tokens = self._tokens_between_turns(episode, replies, sampling)
        if len(tokens) >= self.room(episode):
            episode.stop_reason = "length"
            return False
        episode.messages += replies
        episode.tokens += tokens
        episode.sampled += [False] * len(tokens)
        return True

    def _tokens_between_turns(self, episode: Episode, replies: list[Message], sampling: Sampling) -> list[int]:
        """What the template writes from the end of the model's turn to the start of its next one."""
        tokenizer, turn = self.encoder.tokenizer, say("assistant", MARKER)
        if calls := episode.messages[-1].get("tool_calls"):  # some templates show the calls and not the content
            turn["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": {"a": MARKER}}} for call in calls
            ]
        replies = [reply | {"content": reply["content"].replace(MARKER[0], "")} for reply in replies]
        render = self.encoder.chat.renderer(episode.fields, is_foreign=True)
        try:
            text = render([*episode.fields["prompt"], turn, *replies], True)
        except RowError as error:
            raise InputError(f"A reply to the model cannot be added: {error}. Set `chat_template_path`.") from None
        tokens = quoting.encode(tokenizer, text.rpartition(MARKER)[2])
        end = next((index for index, token in enumerate(tokens) if token in sampling.stop_tokens), None)
        if end is None:
            return tokens
        if episode.tokens[-1] in sampling.stop_tokens:
            return tokens[end + 1 :]
        return tokens[end:]  # a stop string ended the turn, so the template's end-of-turn token is still needed


def check_tools_are_shown(prompt: str, schemas: list[dict[str, Any]], chat: ChatTemplate) -> None:
    if any(schema["function"]["name"] not in prompt for schema in schemas):
        raise InputError(f"The chat template does not show tools to the model; {chat.advice_for_tools}.")


def _result_of(call: Call, method: str) -> Any:
    try:
        return call.result()
    except Exception as error:
        raise RewardError(f"The environment's `{method}` failed: {type(error).__name__}: {error}") from error


def _add_reward(episode: Episode, reward: Any) -> None:
    if reward is None:
        return
    if not (isinstance(reward, int | float | np.number) and np.isfinite(reward)):
        raise InputError(f"An environment gave the reward {reward!r:.40}. It must be a finite number, or None.")
    episode.environment_reward = (episode.environment_reward or 0.0) + float(reward)
