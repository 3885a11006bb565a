"""A trained reward model as a reward."""

from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trl_ext.errors import InputError
from trl_ext.rewards.calling import NeedsSetUp, Scores
from trl_ext.rewards.texts import Text

if TYPE_CHECKING:  # so that importing a reward does not import torch
    from trl_ext.runtime import Runtime


class RewardModel(NeedsSetUp):
    """Scores prompt and completion with a sequence classifier, encoded as `RewardTrainer` encodes them.

    Args:
        model: A name, a folder, or a loaded model with one output.
        tokenizer: If it is not the one saved with the model.
        max_length: A text with more tokens gets None. It is never cut, since its score would be that of another.
    """

    reads_text_only = True

    def __init__(self, model: Any, tokenizer: Any = None, max_length: int | None = None) -> None:
        self.model, self.tokenizer, self.max_length = model, tokenizer, max_length
        self._origin = str(model) if isinstance(model, str | Path) else model.config.name_or_path
        self.__name__ = Path(self._origin).name or type(model).__name__
        self._engine: Any = None

    def set_up(self, runtime: "Runtime | None", template_options: dict[str, Any]) -> None:
        """Without a `runtime`, the model stays on its device and in its precision."""
        import torch
        from transformers import AutoModelForSequenceClassification

        from trl_ext.data.encoding import EncodingOptions
        from trl_ext.data.whole_texts import WholeTextEncoder
        from trl_ext.engine import ScalarEngine
        from trl_ext.models import loading, tokenizing

        half = torch.bfloat16 if runtime and runtime.mixed_precision == torch.bfloat16 else None
        options = {"trust_remote_code": runtime and runtime.trust_remote_code, "dtype": half}
        if isinstance(self.model, str | Path):
            with loading.unsharded():
                self.model = loading.load_model(self._origin, options, AutoModelForSequenceClassification, trained=True)
            self._origin = tokenizing.tokenizer_home(self._origin, self.model)
            if half and hasattr(self.model, "score"):
                self.model.score.float()  # in bf16, close scores would tie
        if self.tokenizer is None:
            if not self._origin:
                raise InputError(
                    "The reward model is from no folder, so pass its tokenizer in `reward_processing_classes`."
                )
            self.tokenizer = tokenizing.load_tokenizer(self._origin, options)
        loading.set_up_scalar_model(self.model, self.tokenizer)
        if runtime and not (getattr(self.model, "is_quantized", False) or getattr(self.model, "hf_device_map", None)):
            self.model.to(runtime.device)
        vocabulary = self.model.config.get_text_config().vocab_size
        self._encoder = WholeTextEncoder(self.tokenizer, EncodingOptions(self.max_length, vocabulary=vocabulary))
        self._template_options = template_options
        self._engine = ScalarEngine(self.model.eval(), autocast=half, trains=False)

    def __call__(self, prompts: list[Text], completions: list[Text], **_: Any) -> Scores:
        from trl_ext.data.problems import RowError, UnusableRow

        if self._engine is None:
            self.set_up(None, {})
        rows = [
            {"prompt": prompt, "completion": completion, "chat_template_kwargs": self._template_options}
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
        groups: dict[str, dict[int, Any]] = {}
        for index, encoded in enumerate(self._encoder.encode(rows)):
            if not isinstance(encoded, RowError):
                groups.setdefault(repr(prompts[index]), {})[index] = encoded.sequences[0]
            elif not isinstance(encoded, UnusableRow):
                raise InputError(f"Completion {index + 1} cannot be scored, since {encoded}.")
        found = self._engine.score_groups([list(group.values()) for group in groups.values()])
        scores = dict(zip(chain(*groups.values()), (result.values.item() for result in found), strict=True))
        return list(map(scores.get, range(len(rows))))
