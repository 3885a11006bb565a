"""Models behind an API, through the makers' own clients, which retry and respect `Retry-After`."""

import os
import re
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar
from urllib.parse import urlsplit

from trl_ext.errors import InputError, import_extra, logger, printable
from trl_ext.generation.chat import Ask, ChatModel, Reply
from trl_ext.generation.dialect import Dialect

BAD_REQUEST_STATUSES = (400, 413, 422)
GARBLED_PAUSE = 0.5
PROBE = [{"role": "user", "content": "Say yes, in JSON."}]
REASONING_TOKENS = 25_000  # the room that OpenAI's guide to reasoning advises
TIMEOUT = 600.0  # the official clients' default. A call that times out while the model reasons is still billed.
MIN_REASONING_ROOM = 256
MAX_UNANSWERED = 4  # give up after this many replies that are all reasoning, if none has had an answer
LIMIT_NAMES = ("max_tokens", "max_completion_tokens")
LENGTH_ERROR = re.compile("token|context", re.IGNORECASE)
OUT_OF_TOKENS = "max_tokens or model output limit was reached"  # OpenAI may send this with 400, in place of a cut reply


class EndpointError(OSError):
    """The endpoint failed in a way that may be temporary."""


class _Refused(Exception):
    pass


class Endpoint(ChatModel):
    """A model at `base_url`.

    Args:
        model: Its name there.
        api_key_env: The environment variable that holds the key. Without it, none is sent.
        workers: Requests at a time.
        timeout: Seconds for one request.
        retries: Further tries of a request that fails.
        request_options: More fields for each request. One set to None is left out.
        reasoning_tokens: Added to a request's limit once the model is seen to reason, since that counts against it.
    """

    package: ClassVar[str]

    def __init__(
        self,
        model: str,
        base_url: str,
        api_key_env: str | None = None,
        workers: int = 8,
        timeout: float = TIMEOUT,
        retries: int = 4,
        request_options: dict[str, Any] | None = None,
        reasoning_tokens: int = REASONING_TOKENS,
    ) -> None:
        if not base_url.startswith(("http://", "https://")):
            raise InputError("`base_url` must start with http:// or https://, as in http://localhost:8000/v1.")
        if "@" in urlsplit(base_url).netloc or urlsplit(base_url).query:
            raise InputError("`base_url` is saved and shown, so it may hold no login or query. Use `api_key_env`.")
        if workers <= 0 or timeout <= 0 or retries < 0:
            raise InputError("`workers` and `timeout` must be above 0, and `retries` at least 0.")
        self.name, self.base_url, self.workers = model, base_url, workers
        self._api_key_env, self._retries, self._options = api_key_env, retries, request_options or {}
        has_own_limit = any(self._options.get(name) for name in LIMIT_NAMES)
        self.reasoning_tokens = 0 if has_own_limit else reasoning_tokens
        self._sdk = import_extra(self.package, "endpoints")
        self._client = self.client_class()(
            base_url=base_url,
            api_key=self._key() or "none",  # or the client would find a key that is meant for another server
            timeout=timeout,
            max_retries=retries,
            http_client=self._sdk.DefaultHttpxClient(follow_redirects=False),
        )
        is_openai = urlsplit(base_url).hostname == "api.openai.com"
        wants_new_name = is_openai or bool(self._options.get("max_completion_tokens"))
        self._dialect = Dialect("max_completion_tokens") if wants_new_name else Dialect()
        self._probed: set[tuple[bool, float]] = set()
        self._is_reasoning_model = self._has_answered = False
        self._unanswered = 0
        self._lock = threading.Lock()

    def client_class(self) -> Any:
        raise NotImplementedError

    def send(self, ask: Ask, dialect: Dialect) -> tuple[Reply, bool]:
        """The reply, and whether the server says that the model reasoned."""
        raise NotImplementedError

    def identity(self) -> Any:
        return [self.package, self.base_url, self.name, self._options]

    def reply(self, asks: list[Ask]) -> list[Reply]:
        return [self._reply(ask) for ask in asks]

    def create(self, method: Callable[..., Any], body: dict[str, Any]) -> Any:
        """Fields that the client does not know pass through `extra_body`."""
        body = {name: value for name, value in (body | self._options).items() if value is not None}
        named = {name: body.pop(name) for name in ("model", "messages", "max_tokens") if name in body}
        headers = {} if self._api_key_env else {"Authorization": self._sdk.Omit()}
        return method(**named, extra_body=body, extra_headers=headers)

    def _reply(self, ask: Ask) -> Reply:
        has_room = self._is_reasoning_model
        reply = self._exchange(ask, self.reasoning_tokens if has_room else 0)
        if reply.is_cut and self._is_reasoning_model and not has_room and ask.max_tokens and self.reasoning_tokens:
            first, reply = reply, self._exchange(ask, self.reasoning_tokens)
            reply = replace(
                reply,
                input_tokens=first.input_tokens + reply.input_tokens,
                output_tokens=first.output_tokens + reply.output_tokens,
            )
        if is_all_reasoning(reply):
            return replace(reply, refusal=self._count_unanswered(ask, reply))
        self._has_answered |= not reply.refusal
        return reply

    def _exchange(self, ask: Ask, room: int) -> Reply:
        """Send a request with `room` extra tokens for reasoning, halving that while the context is too short."""
        while True:
            dialect = self._dialect
            limit = ask.max_tokens + room if ask.max_tokens else ask.max_tokens
            try:
                reply, has_reasoned = self._send_with_retries(replace(ask, max_tokens=limit), dialect)
            except _Refused as refusal:
                if self._adapt(ask, dialect):
                    continue
                if not (limit and room and LENGTH_ERROR.search(str(refusal))):
                    return Reply("", refusal=str(refusal))
                room = room // 2 if room > MIN_REASONING_ROOM else 0
                continue
            if has_reasoned or "</think>" in reply.text or is_all_reasoning(reply):
                self._note_reasoning(ask)
            return reply

    def _note_reasoning(self, ask: Ask) -> None:
        with self._lock:
            if not self._is_reasoning_model and ask.max_tokens and self.reasoning_tokens:
                logger.info(
                    f"`{self.name}` reasons, so each call may take {self.reasoning_tokens:,} `reasoning_tokens` more."
                )
            self._is_reasoning_model = True

    def _count_unanswered(self, ask: Ask, reply: Reply) -> str:
        """Count a reply that is all reasoning, and return why it has no answer. Raises if only such replies come."""
        limit = "`reasoning_tokens`" if ask.max_tokens and self.reasoning_tokens else "its limit on tokens"
        reason = (
            f"`{self.name}` ran out of tokens while it reasoned, after {reply.output_tokens:,}. "
            f"Raise {limit}, or have it reason less through `request_options`."
        )
        with self._lock:
            self._unanswered += 1
            if self._unanswered >= MAX_UNANSWERED and not self._has_answered:
                raise InputError(f"{self._unanswered} calls have brought no answer. {reason}")
        return reason

    def _adapt(self, ask: Ask, dialect: Dialect) -> bool:
        """After a refusal, send a short probe with the same settings, to learn whether they or the messages caused it.

        Returns whether there is now another dialect to try.
        """
        settings = bool(ask.schema), ask.temperature
        with self._lock:
            if self._dialect == dialect and settings not in self._probed:
                try:
                    self._send_with_retries(replace(ask, messages=PROBE), dialect)
                    self._probed.add(settings)
                except _Refused as refusal:
                    self._dialect = self._next_dialect(ask, str(refusal))
            return self._dialect != dialect

    def _next_dialect(self, ask: Ask, refusal: str) -> Dialect:
        old, new = self._dialect, self._dialect.after(refusal)
        if new != old:
            for name in sorted(new.left_out - old.left_out - self._options.keys()):
                logger.warning(f"`{self.name}` takes no `{name}`, so its own default applies.")
            return new
        if ask.schema and old.takes_schemas:
            logger.info(f"{self.base_url} has no structured output, so JSON is asked for in words.")
            return replace(old, takes_schemas=False)
        raise InputError(f"{self.base_url} refuses these settings: {refusal}") from None

    def _send_with_retries(self, ask: Ask, dialect: Dialect) -> tuple[Reply, bool]:
        ask = ask if dialect.takes_schemas else replace(ask, schema=None)
        for attempt in range(self._retries + 1):
            time.sleep(GARBLED_PAUSE * attempt)
            try:
                return self.send(ask, dialect)
            except self._sdk.APIStatusError as error:
                status, fault = (
                    error.status_code,
                    self._safe_excerpt(f"status {error.status_code}: {error.response.text}"),
                )
                if status == 400 and OUT_OF_TOKENS in error.response.text:
                    return Reply("", True, _guess_tokens(ask, "")[0], ask.max_tokens or 0), True
                if status in BAD_REQUEST_STATUSES:
                    raise _Refused(fault) from None
                kind = EndpointError if status >= 500 or status in (408, 409, 429) else InputError
                raise kind(f"{self.base_url} gave no answer: {fault}") from None
            except self._sdk.APIConnectionError as error:
                fault = self._safe_excerpt(f"{error} {error.__cause__ or ''}")
                raise EndpointError(f"{self.base_url} gave no answer in {self._retries + 1} tries: {fault}") from None
            except (ValueError, LookupError, TypeError, AttributeError):  # the clients do not retry a garbled body
                continue
        raise EndpointError(f"What {self.base_url} sends is no reply of this API. Check `base_url`.")

    def _safe_excerpt(self, text: str) -> str:
        key = self._key()  # some servers quote a key that they refuse
        return printable((text.replace(key, "[key]") if key else text)[:300].strip())

    def _key(self) -> str | None:
        if self._api_key_env is None:
            return None
        key = os.environ.get(self._api_key_env, "").strip()
        if not (key and key.isascii() and key.isprintable()):
            # The name is left out, in case the key itself was given for it.
            raise InputError("`api_key_env` must name an environment variable that holds the key, on one line.")
        return key


class OpenAIEndpoint(Endpoint):
    """OpenAI, and what speaks its protocol: vLLM, llama.cpp, Ollama and most hosted services."""

    package = "openai"

    def client_class(self) -> Any:
        return self._sdk.OpenAI

    def send(self, ask: Ask, dialect: Dialect) -> tuple[Reply, bool]:
        body = {"model": self.name, "messages": ask.messages, "temperature": ask.temperature, "seed": ask.seed}
        body |= {dialect.limit_name: ask.max_tokens} | dict.fromkeys(dialect.left_out)
        if ask.schema:
            form = {"name": "reply", "schema": ask.schema, "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": form}
        response = self.create(self._client.chat.completions.create, body)
        choice, usage = response.choices[0], response.usage
        text = _text_of(choice.message.content)
        has_reasoned = any(getattr(choice.message, name, None) for name in ("reasoning", "reasoning_content"))
        if usage:
            read, written = usage.prompt_tokens or 0, usage.completion_tokens or 0
            hidden = max((usage.total_tokens or 0) - read - written, 0)  # some count reasoning in the total alone
            has_reasoned |= bool(hidden or getattr(usage.completion_tokens_details, "reasoning_tokens", 0))
            written += hidden
        else:
            read, written = _guess_tokens(ask, text)
        refusal = choice.message.refusal or ("a content filter" if choice.finish_reason == "content_filter" else None)
        return Reply(text, choice.finish_reason == "length", read, written, refusal), has_reasoned


class AnthropicEndpoint(Endpoint):
    """Anthropic's Messages API. Neither a temperature nor a seed is sent."""

    package = "anthropic"

    def client_class(self) -> Any:
        return self._sdk.Anthropic

    def send(self, ask: Ask, dialect: Dialect) -> tuple[Reply, bool]:
        body = {
            "model": self.name,
            "max_tokens": ask.max_tokens or 4096,
            "system": "\n\n".join(message["content"] for message in ask.messages if message["role"] == "system")
            or None,
            "messages": [_for_anthropic(message) for message in ask.messages if message["role"] != "system"],
            "output_config": ask.schema and {"format": {"type": "json_schema", "schema": ask.schema}},
        }
        response = self.create(self._client.messages.create, body)
        reply = Reply(
            "".join(block.text for block in response.content if block.type == "text"),
            response.stop_reason in ("max_tokens", "model_context_window_exceeded"),
            response.usage.input_tokens,
            response.usage.output_tokens,
            "the model declined" if response.stop_reason == "refusal" else None,
        )
        return reply, any(block.type in ("thinking", "redacted_thinking") for block in response.content)


def is_all_reasoning(reply: Reply) -> bool:
    is_thought = reply.text.lstrip().startswith("<think>") and "</think>" not in reply.text
    return reply.is_cut and (is_thought or not reply.text.strip())


def _text_of(content: Any) -> str:
    """Some services give a reasoning model's reply as parts, of which one is its thinking."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part["type"] == "text")
    return content if isinstance(content, str) else ""


def _for_anthropic(message: dict[str, Any]) -> dict[str, Any]:
    def part_of(part: dict[str, Any]) -> dict[str, Any]:
        if part["type"] != "image_url":
            return part
        kind, _, data = part["image_url"]["url"].removeprefix("data:").partition(";base64,")
        return {"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}}

    content = message["content"]
    return {"role": message["role"], "content": content if isinstance(content, str) else list(map(part_of, content))}


def _guess_tokens(ask: Ask, text: str) -> tuple[int, int]:
    """Estimate input and output tokens for a server that reports no usage, so that a token budget still applies."""
    return len(str(ask.messages)) // 4, len(text) // 4
