"""Draw tokens from logits, and decide when a row ends."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trl_ext.generation.interface import Completion, Prompt, Sampling, StopReason

Watcher = Callable[[list[int]], None]  # is shown a completion each time that it grows


class Drawer:
    """The completions of some prompts, as they grow. A row's draws come from its own seed, whatever its batch."""

    def __init__(self, prompts: list[Prompt], sampling: Sampling, tokenizer: Any, watch: Watcher | None = None) -> None:
        self.prompts, self.sampling, self.tokenizer, self._watch = prompts, sampling, tokenizer, watch
        self.going = list(range(len(prompts)))
        self._tokens: list[list[int]] = [[] for _ in prompts]
        self._logps: list[list[float]] = [[] for _ in prompts]
        self._reasons: dict[int, StopReason] = {}
        self._generators = [torch.Generator().manual_seed(prompt.seed) for prompt in prompts]
        self._tail = max((len(text.encode()) + 1 for text in sampling.stop_strings), default=0)  # in tokens

    def draw(self, logits: Tensor) -> tuple[Tensor, list[int]]:
        """Given logits for the rows still going, returns their tokens, and the places of the rows that go on."""
        temperature = self.sampling.temperature
        logps = (logits / (temperature or 1)).log_softmax(-1)
        adjusted = self._penalised(logits)
        if temperature:
            tokens = self._pick(logps if adjusted is logits else (adjusted / temperature).log_softmax(-1))
        else:
            tokens = adjusted.argmax(-1)
        drawn = zip(self.going, tokens.tolist(), logps.gather(1, tokens[:, None])[:, 0].tolist(), strict=True)
        for row, token, logp in drawn:
            self._tokens[row].append(token)
            self._logps[row].append(logp)
            if self._watch:
                self._watch(self._tokens[row])
            if token in self.sampling.stop_tokens or self._has_stop_string(self._tokens[row]):
                self._reasons[row] = "stop"
            elif len(self._tokens[row]) == self.prompts[row].max_new_tokens:
                self._reasons[row] = "length"
        places = [place for place, row in enumerate(self.going) if row not in self._reasons]
        self.going = [self.going[place] for place in places]
        return tokens, places

    def completions(self) -> list[Completion]:
        return [Completion(self._tokens[row], self._logps[row], self._reasons[row]) for row in range(len(self.prompts))]

    def _penalised(self, logits: Tensor) -> Tensor:
        if banned := self.sampling.banned_tokens:
            logits = logits.index_fill(1, torch.tensor(banned, device=logits.device), -torch.inf)
        if (penalty := self.sampling.repetition_penalty) == 1:
            return logits
        seen = torch.zeros(logits.shape, dtype=torch.bool)
        for place, row in enumerate(self.going):
            seen[place, [*self.prompts[row].tokens, *self._tokens[row]]] = True
        return torch.where(seen.to(logits.device), torch.where(logits < 0, logits * penalty, logits / penalty), logits)

    def _pick(self, logps: Tensor) -> Tensor:
        sampling, weights = self.sampling, logps.exp()
        if 0 < sampling.top_k < weights.shape[1]:
            weights = weights * (weights >= weights.topk(sampling.top_k).values[:, -1:])
        if sampling.top_p < 1:
            ranked = weights.sort(descending=True).values
            needed = (ranked.cumsum(-1) < sampling.top_p * ranked.sum(-1, keepdim=True)).sum(-1, keepdim=True)
            weights = weights * (weights >= ranked.gather(1, needed.clamp(max=ranked.shape[1] - 1)))
        if sampling.min_p:
            weights = weights * (weights >= sampling.min_p * weights.amax(-1, keepdim=True))
        # In float32, a long tail of small weights would vanish from the running sum.
        totals = (weights.cpu() if weights.is_mps else weights).cumsum(-1, dtype=torch.float64)
        if not totals[:, -1].isfinite().all():
            raise FloatingPointError(
                "The model's logits are not finite. Lower the learning rate, or use bf16 for fp16."
            )
        draws = torch.stack([torch.rand(1, generator=self._generators[row], dtype=torch.float64) for row in self.going])
        return torch.searchsorted(totals, (1 - draws.to(totals.device)) * totals[:, -1:])[:, 0].to(logps.device)

    def _has_stop_string(self, tokens: list[int]) -> bool:
        text = self.tokenizer.decode(tokens[-self._tail :]) if self._tail else ""
        return any(stop in text for stop in self.sampling.stop_strings)
