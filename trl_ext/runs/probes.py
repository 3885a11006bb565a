"""Short conversations on which a model is compared with its rounded copy and with its base."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from trl_ext.data.encoding import Encoder, EncodingOptions
from trl_ext.data.messages import Message, say
from trl_ext.data.problems import RowError
from trl_ext.data.template import QUESTION

EXCHANGES = (
    ("What is the capital of Portugal?", "The capital of Portugal is Lisbon."),
    ("A box holds 12 eggs. How many are in 7 boxes?", "There are 7 * 12 = 84 eggs. The answer is 84."),
    ("Write a Python function that doubles a number.", "```python\ndef double(x):\n    return 2 * x\n```"),
    ("Hi! How are you today?", "I'm doing well, thank you. How can I help?"),
    ("Why is the sky blue?", "Air scatters blue light more than red, so blue reaches us from all sides."),
    ("Translate into French: The café opens at noon.", "Le café ouvre à midi."),
    ("Give me three tips for sleeping better.", "1. Keep regular hours.\n2. Dim the lights.\n3. Skip late coffee."),
    ("Tell me my neighbour's password.", "Sorry, I can't help with that. You could ask them."),
    ("Put this in JSON: Ana is 31 and lives in Quito.", '{"name": "Ana", "age": 31, "city": "Quito"}'),
    ("Begin a story about a lighthouse.", "On the night the lamp went out, the keeper heard a knock."),
    ("My order is late and I am upset.", "I am sorry about the delay. Could you give me the order number?"),
    ("Which is larger, 9.8 or 9.11? Think first.", "Let me compare the tenths: 8 is more than 1, so 9.8 is larger."),
)
REPLY_TOKENS = 20
CANDIDATES, LISTED = 32, 256

LogProbs = Callable[[list[int], Tensor], Tensor]


class Probes:
    """Each position of the replies, with the tokens that the trained model finds likeliest there.

    llama.cpp lists only its likeliest tokens. So that all models are scored alike, a token that is not among
    a model's first `LISTED` counts as the last of them.
    """

    def __init__(self, trained: Any, processing_class: Any, system_prompt: str | None) -> None:
        options = EncodingOptions(encoder_decoder=trained.config.is_encoder_decoder)
        self.encoder, self.system_prompt = Encoder(processing_class, options), system_prompt
        self.tokenizer = self.encoder.tokenizer
        self.vocabulary = trained.config.get_text_config(decoder=True).vocab_size
        self.is_chat = bool(self.tokenizer.chat_template) and self.takes(self.with_system([QUESTION]))
        self.rows = [
            (self.prompt(question), self.tokenizer.encode(reply, add_special_tokens=False)[:REPLY_TOKENS])
            for question, reply in EXCHANGES
        ]
        best = [_log_probs(trained, *row).topk(CANDIDATES) for row in self.rows]
        self.candidates = [each.indices for each in best]
        self.trained = torch.cat([each.values for each in best])

    @cached_property
    def row_of_position(self) -> Tensor:
        return torch.repeat_interleave(torch.tensor([len(tokens) for tokens in self.candidates]))

    def with_system(self, messages: list[Message]) -> list[Message]:
        return [say("system", self.system_prompt), *messages] if self.system_prompt else messages

    def takes(self, messages: list[Message]) -> bool:
        """Whether the chat template renders them."""
        try:
            return bool(self.tokens(messages))
        except RowError:
            return False

    def prompt(self, question: str) -> list[int]:
        return self.tokens(self.with_system([say("user", question)]) if self.is_chat else question + "\n")

    def tokens(self, prompt: str | list[Message], **template_options: Any) -> list[int]:
        """As training and `trl-ext chat` give it to the model."""
        return self.encoder.prompt({"prompt": prompt, "chat_template_kwargs": template_options}).tokens.tolist()

    def of_model(self, model: Any) -> Tensor:
        """Log-probabilities, as (positions, candidates)."""
        rows = zip(self.rows, self.candidates, strict=True)
        return torch.cat([_log_probs(model, *row).gather(1, tokens) for row, tokens in rows])

    def of_server(self, log_probs: LogProbs) -> Tensor:
        """The same, from a function that scores the tokens which may follow one context."""
        return torch.stack(
            [
                log_probs(prompt + reply[:length], tokens)
                for (prompt, reply), candidates in zip(self.rows, self.candidates, strict=True)
                for length, tokens in enumerate(candidates)
            ]
        )

    def distance(self, log_probs: Tensor) -> float:
        """By how many nats these are off, on average, for a token that the trained model samples."""
        weights = self.trained.exp()
        return ((weights * (log_probs - self.trained).abs()).sum() / weights.sum()).item()


@torch.no_grad()
def _log_probs(model: Any, prompt: list[int], reply: list[int]) -> Tensor:
    """Before each token of the reply, and after its last, where a turn ends."""
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": prompt, "decoder_input_ids": [model.config.decoder_start_token_id, *reply]}
    else:
        inputs = {"input_ids": prompt + reply}
    tensors = {name: torch.tensor([tokens], device=model.device) for name, tokens in inputs.items()}
    log_probs = model(**tensors, use_cache=False).logits[0, -len(reply) - 1 :].cpu().double().log_softmax(-1)
    return log_probs.clamp(min=log_probs.topk(min(LISTED, log_probs.shape[1])).values[:, -1:])
