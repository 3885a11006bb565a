"""Which request fields an endpoint accepts. They are learnt from its errors, since a model's name does not tell."""

import re
from dataclasses import dataclass, replace

OPTIONAL_FIELDS = ("temperature", "seed")
# This does not match errors about a value that is out of range, which the user must correct.
UNSUPPORTED = re.compile(
    r"unsupported|(not|n't) support|unknown|unrecogni[sz]ed|deprecated|extra_forbidden|only be set to", re.IGNORECASE
)


@dataclass(frozen=True)
class Dialect:
    limit_name: str = "max_tokens"  # OpenAI's reasoning models refuse this name, and some servers know no other
    left_out: frozenset[str] = frozenset()
    takes_schemas: bool = True

    def after(self, refusal: str) -> "Dialect":
        """This dialect without the field that the error message `refusal` rejects, if requests can do without it."""
        if not UNSUPPORTED.search(refusal):
            return self
        if self.limit_name == "max_tokens" and "max_completion_tokens" in refusal:
            return replace(self, limit_name="max_completion_tokens")
        named = {name for name in OPTIONAL_FIELDS if re.search(rf"\b{name}\b", refusal)}
        return replace(self, left_out=self.left_out | named)
