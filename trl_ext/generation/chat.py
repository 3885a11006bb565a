"""Messages in, text out: what judges and teachers need from a model, wherever it runs."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Ask:
    messages: list[dict[str, Any]]
    temperature: float = 0.0
    max_tokens: int | None = None
    seed: int | None = None
    schema: dict[str, Any] | None = None  # a JSON schema that the reply must follow


@dataclass(frozen=True)
class Reply:
    text: str
    is_cut: bool = False
    input_tokens: int = 0
    output_tokens: int = 0
    refusal: str | None = None  # why there is no answer to this one request, such as its length


class ChatModel:
    """`reply` takes up to `batch_size` requests, and `workers` threads may call it at once."""

    name: str
    batch_size = workers = 1
    reasoning_tokens = 0  # what a reply may take for reasoning, beyond its request's `max_tokens`

    def reply(self, asks: list[Ask]) -> list[Reply]:
        raise NotImplementedError

    def identity(self) -> Any:
        """What the replies depend on besides the request, as a JSON value without secrets."""
        raise NotImplementedError
