"""Models behind an API, through the makers' own clients, which retry and respect `Retry-After`."""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar
from urllib.parse import urlsplit

from trl_ext.errors import InputError, import_extra, logger, printable
from trl_ext.generation.chat import Ask, ChatModel, Reply

ABOUT_THE_REQUEST = (400, 413, 422)
GARBLED_PAUSE = 0.5
PROBE = [{"role": "user", "content": "Say yes, in JSON."}]


class EndpointError(OSError):
    """It may answer later."""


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
    """

    package: ClassVar[str]

    def __init__(
        self,
        model: str,
        base_url: str,
        api_key_env: str | None = None,
        workers: int = 8,
        timeout: float = 120.0,
        retries: int = 4,
        request_options: dict[str, Any] | None = None,
    ) -> None:
        if not base_url.startswith(("http://", "https://")):
            raise InputError("`base_url` must start with http:// or https://, as in http://localhost:8000/v1.")
        if "@" in urlsplit(base_url).netloc or urlsplit(base_url).query:
            raise InputError("`base_url` is saved and shown, so it may hold no login or query. Use `api_key_env`.")
        if workers <= 0 or timeout <= 0 or retries < 0:
            raise InputError("`workers` and `timeout` must be above 0, and `retries` at least 0.")
        self.name, self.base_url, self.workers = model, base_url, workers
        self._api_key_env, self._retries, self._options = api_key_env, retries, request_options or {}
        self._sdk = import_extra(self.package, "endpoints")
        self._client = self.client_class()(
            base_url=base_url,
            api_key=self._key() or "none",  # or the client would find a key that is meant for another server
            timeout=timeout,
            max_retries=retries,
            http_client=self._sdk.DefaultHttpxClient(follow_redirects=False),
        )
        self._takes_schemas = True
        self._probed: set[bool] = set()
        self._probing = threading.Lock()

    def client_class(self) -> Any:
        raise NotImplementedError

    def send(self, ask: Ask) -> Reply:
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
        ask = ask if self._takes_schemas else replace(ask, schema=None)
        try:
            return self._send_patiently(ask)
        except _Refused as refusal:
            self._check_settings(ask)
            return self._reply(ask) if ask.schema and not self._takes_schemas else Reply("", refusal=str(refusal))

    def _check_settings(self, ask: Ask) -> None:
        """Was a request refused for its messages, or would any be? A short one with the same settings tells."""
        with self._probing:
            for schema in [ask.schema, None] if ask.schema else [None]:
                if bool(schema) in self._probed:
                    return
                try:
                    self._send_patiently(replace(ask, messages=PROBE, schema=schema))
                except _Refused as refusal:
                    if not schema:
                        raise InputError(f"{self.base_url} refuses these settings: {refusal}") from None
                    logger.info(f"{self.base_url} has no structured output, so JSON is asked for in words.")
                    self._takes_schemas = False
                self._probed.add(bool(schema))
                if schema and self._takes_schemas:
                    return

    def _send_patiently(self, ask: Ask) -> Reply:
        for attempt in range(self._retries + 1):
            time.sleep(GARBLED_PAUSE * attempt)
            try:
                return self.send(ask)
            except self._sdk.APIStatusError as error:
                status, fault = error.status_code, self._quote(f"status {error.status_code}: {error.response.text}")
                if status in ABOUT_THE_REQUEST:
                    raise _Refused(fault) from None
                kind = EndpointError if status >= 500 or status in (408, 409, 429) else InputError
                raise kind(f"{self.base_url} gave no answer: {fault}") from None
            except self._sdk.APIConnectionError as error:
                fault = self._quote(f"{error} {error.__cause__ or ''}")
                raise EndpointError(f"{self.base_url} gave no answer in {self._retries + 1} tries: {fault}") from None
            except (ValueError, LookupError, TypeError, AttributeError):  # the clients do not retry a garbled body
                continue
        raise EndpointError(f"What {self.base_url} sends is no reply of this API. Check `base_url`.")

    def _quote(self, text: str) -> str:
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

    def send(self, ask: Ask) -> Reply:
        # OpenAI's newer models refuse the old name, and some servers know no other.
        limit = "max_completion_tokens" if urlsplit(self.base_url).hostname == "api.openai.com" else "max_tokens"
        body = {"model": self.name, "messages": ask.messages, "temperature": ask.temperature, "seed": ask.seed}
        body[limit] = ask.max_tokens
        if ask.schema:
            form = {"name": "reply", "schema": ask.schema, "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": form}
        response = self.create(self._client.chat.completions.create, body)
        choice, usage = response.choices[0], response.usage
        text = choice.message.content if isinstance(choice.message.content, str) else ""
        counts = (usage.prompt_tokens or 0, usage.completion_tokens or 0) if usage else _guess_tokens(ask, text)
        refusal = choice.message.refusal or ("a content filter" if choice.finish_reason == "content_filter" else None)
        return Reply(text, choice.finish_reason == "length", *counts, refusal)


class AnthropicEndpoint(Endpoint):
    """Its API takes neither a temperature nor a seed."""

    package = "anthropic"

    def client_class(self) -> Any:
        return self._sdk.Anthropic

    def send(self, ask: Ask) -> Reply:
        body = {
            "model": self.name,
            "max_tokens": ask.max_tokens or 4096,
            "system": "\n\n".join(it["content"] for it in ask.messages if it["role"] == "system") or None,
            "messages": [_for_anthropic(it) for it in ask.messages if it["role"] != "system"],
            "output_config": ask.schema and {"format": {"type": "json_schema", "schema": ask.schema}},
        }
        response = self.create(self._client.messages.create, body)
        return Reply(
            "".join(block.text for block in response.content if block.type == "text"),
            response.stop_reason in ("max_tokens", "model_context_window_exceeded"),
            response.usage.input_tokens,
            response.usage.output_tokens,
            "the model declined" if response.stop_reason == "refusal" else None,
        )


def _for_anthropic(message: dict[str, Any]) -> dict[str, Any]:
    def part_of(part: dict[str, Any]) -> dict[str, Any]:
        if part["type"] != "image_url":
            return part
        kind, _, data = part["image_url"]["url"].removeprefix("data:").partition(";base64,")
        return {"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}}

    content = message["content"]
    return {"role": message["role"], "content": content if isinstance(content, str) else list(map(part_of, content))}


def _guess_tokens(ask: Ask, text: str) -> tuple[int, int]:
    """For a server that does not count, so that a token budget still ends a run."""
    return len(str(ask.messages)) // 4, len(text) // 4
