"""Ask a model behind an OpenAI-compatible chat endpoint."""

import http.client
import json
import os
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from typing import Any

from trl_ext.errors import InputError, printable

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 30.0
LONGEST_REPLY = 2**22


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would send the key on to the new address."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


@dataclass(frozen=True)
class ChatEndpoint:
    base_url: str
    api_key_env: str | None
    timeout: float
    retries: int

    def __post_init__(self) -> None:
        if not self.base_url.startswith(("http://", "https://")):
            raise InputError("`base_url` must start with http:// or https://, as in http://localhost:8000/v1.")
        if self.timeout <= 0 or self.retries < 0:
            raise InputError("`timeout` must be above 0, and `retries` at least 0.")
        self._key()

    def ask(self, body: dict[str, Any]) -> str:
        """The reply's text, which is empty if the model gave none or was cut off."""
        key = self._key()
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        url = f"{self.base_url.rstrip('/')}/chat/completions"
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        for attempt in range(self.retries + 1):
            pause = FIRST_PAUSE * 2**attempt
            try:
                with urllib.request.build_opener(_NoRedirects).open(request, timeout=self.timeout) as response:
                    choice = json.loads(response.read(LONGEST_REPLY))["choices"][0]
                content = choice["message"].get("content")
                return content if isinstance(content, str) and choice.get("finish_reason") != "length" else ""
            except urllib.error.HTTPError as error:
                with error:
                    fault = f"status {error.code}: {error.read(LONGEST_REPLY).decode(errors='replace')}"
                if error.code < 500 and error.code not in (408, 429):
                    break
                if (asked := error.headers.get("Retry-After", "")).isdecimal():
                    pause = float(asked)
            except (OSError, http.client.HTTPException) as error:
                fault = f"{type(error).__name__}: {error}"
            except (ValueError, LookupError, TypeError, AttributeError):
                fault = "its reply is not a chat completion"
            if attempt < self.retries:
                time.sleep(min(pause, LONGEST_PAUSE))
        fault = fault.replace(key, "[key]") if key else fault  # some servers quote a key that they refuse
        raise InputError(f"{url} gave no answer in {attempt + 1} of {self.retries + 1} tries: {printable(fault[:300])}")

    def _key(self) -> str | None:
        """Read on use, so that it is in no object that might be printed or saved."""
        if self.api_key_env is None:
            return None
        key = os.environ.get(self.api_key_env, "").strip()
        if not (key and key.isascii() and key.isprintable()):
            # The name is left out, in case the key itself was given for it.
            raise InputError("`api_key_env` must name an environment variable that holds the key, on one line.")
        return key
