"""Answer one episode's requests, and keep their tokens."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import xxhash

from trl_ext.data.problems import RowError
from trl_ext.generation.agents.endpoint import MODEL
from trl_ext.generation.agents.folding import ModelCall
from trl_ext.generation.agents.protocol import ApiError, ChatRequest, Choice, read_request, reply
from trl_ext.generation.episodes import check_tools_are_shown
from trl_ext.generation.interface import Completion, Generator, Prompt, Sampling
from trl_ext.generation.tools import UNREADABLE
from trl_ext.seeds import seed_from

if TYPE_CHECKING:
    from trl_ext.generation.agents.runner import AgentRunner


class Session:
    """Requests may come from several threads at once."""

    def __init__(self, runner: "AgentRunner", seed: int, generator: Generator, sampling: Sampling) -> None:
        self.calls: list[ModelCall] = []
        self.fault: BaseException | None = None  # of ours or of the generator's, which must end the run
        self.ran_out = False  # of tokens
        self._runner, self._seed, self._generator, self._sampling = runner, seed, generator, sampling
        self._lock = threading.Lock()
        self._has_shown_tools = False
        self._asked: Counter[int] = Counter()
        self._answering, self._idle_since, self._idle = 0, time.monotonic(), 0.0

    @property
    def agents_seconds(self) -> float:
        """How long the agent has run, without the time in which it waited for the model."""
        with self._lock:
            return self._idle + (0 if self._answering else time.monotonic() - self._idle_since)

    def answer(self, body: Any) -> dict[str, Any]:
        try:
            with self._off_the_agents_clock():
                return self._answer(read_request(body), body.get("model", MODEL))
        except ApiError:
            raise
        except CancelledError:
            raise ApiError(410, "The episode has ended.") from None
        except Exception as error:
            self.fault = error
            raise ApiError(500, f"The trainer has failed: {error}") from None

    def _answer(self, request: ChatRequest, model: Any) -> dict[str, Any]:
        tokens = self._encode(request)
        room = self._room(request, len(tokens))
        prompts = [Prompt(tokens, self._next_seed(tokens), room) for _ in range(request.choices)]
        sampling = replace(self._sampling, stop_strings=(*self._sampling.stop_strings, *request.stop))
        completions = self._generator.generate(prompts, sampling)
        choices = [self._choice(request, prompt, it) for prompt, it in zip(prompts, completions, strict=True)]
        with self._lock:
            for completion, choice in zip(completions, choices, strict=True):
                self.calls.append(ModelCall(tokens, completion, request.messages, choice.message))
        return reply(model, choices, len(tokens))

    def _encode(self, request: ChatRequest) -> tuple[int, ...]:
        encoder = self._runner.encoder
        row = {
            "prompt": request.messages,
            "chat_template_kwargs": self._runner.template_options | request.template_options,
        }
        try:
            tokens = encoder.prompt(row | ({"tools": request.tools} if request.tools else {})).tokens.tolist()
        except (RowError, UnicodeEncodeError, TypeError) as error:
            raise ApiError(400, f"The messages cannot be given to this model: {error}.") from None
        if request.tools and not self._has_shown_tools:
            schemas = [tool for tool in request.tools if "name" in tool.get("function", ())]
            check_tools_are_shown(encoder.tokenizer.decode(tokens), schemas, encoder.chat)
            self._has_shown_tools = True
        return tuple(tokens)

    def _room(self, request: ChatRequest, prompt_length: int) -> int:
        """The most tokens for each choice. Calls that run side by side each get what is left."""
        limits = self._runner.limits
        left = limits.tokens - sum(len(call.completion.tokens) for call in list(self.calls))
        in_context = limits.context - prompt_length if limits.context else left
        if min(left, in_context) < 1:
            self.ran_out = True
            reason = f"The messages have {prompt_length:,} tokens, and the maximum context length is {limits.context}."
            if left < 1:
                reason = f"The episode has used up its {limits.tokens:,} tokens, which `max_completion_length` sets."
            raise ApiError(400, reason, "context_length_exceeded")
        return min(left, in_context, request.max_tokens or left)

    def _next_seed(self, tokens: tuple[int, ...]) -> int:
        """It goes by the prompt, and not by the order in which calls arrive. A retry draws afresh."""
        key = xxhash.xxh3_64_intdigest(repr(tokens).encode())
        with self._lock:
            self._asked[key] += 1
            return seed_from(self._seed, key, self._asked[key])

    def _choice(self, request: ChatRequest, prompt: Prompt, completion: Completion) -> Choice:
        runner, count = self._runner, len(completion.tokens)
        text = runner.text.decode(completion.tokens, self._sampling.stop_tokens)
        text = text[: min((text.index(stop) for stop in request.stop if stop in text), default=None)]
        if request.tools and request.may_call_tools and completion.stop_reason == "stop":
            message = runner.parse(text, completion.tokens, list(prompt.tokens), request.tools)
            calls = message.get("tool_calls", [])
            if calls and all(call["function"]["name"] != UNREADABLE for call in calls):
                # Some templates show the ids, so they follow from the seed. Mistral's wants nine letters and digits.
                calls = [{"id": f"{seed_from(prompt.seed, n):018x}"[-9:], **call} for n, call in enumerate(calls)]
                return Choice(message | {"tool_calls": calls}, "tool_calls", count)
        return Choice(runner.text.message(text), completion.stop_reason, count)

    @contextmanager
    def _off_the_agents_clock(self) -> Iterator[None]:
        with self._lock:
            self._idle += 0 if self._answering else time.monotonic() - self._idle_since
            self._answering += 1
        try:
            yield
        finally:
            with self._lock:
                self._answering, self._idle_since = self._answering - 1, time.monotonic()
