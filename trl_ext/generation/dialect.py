"""What one endpoint takes. A model's name does not tell, as a deployment may have any, so its refusals do."""

import re
from dataclasses import dataclass, replace

DISPENSABLE = ("temperature", "seed")
# A value that is merely out of range is the user's to correct, and is refused in other words.
NOT_TAKEN = re.compile(
    r"unsupported|(not|n't) support|unknown|unrecogni[sz]ed|deprecated|extra_forbidden|only be set to", re.IGNORECASE
)


@dataclass(frozen=True)
class Dialect:
    limit_name: str = "max_tokens"  # OpenAI's reasoning models refuse this name, and some servers know no other
    left_out: frozenset[str] = frozenset()
    takes_schemas: bool = True

    def after(self, refusal: str) -> "Dialect":
        """Without what `refusal` objects to, if that can be spared."""
        if not NOT_TAKEN.search(refusal):
            return self
        if self.limit_name == "max_tokens" and "max_completion_tokens" in refusal:
            return replace(self, limit_name="max_completion_tokens")
        named = {name for name in DISPENSABLE if re.search(rf"\b{name}\b", refusal)}
        return replace(self, left_out=self.left_out | named)
