"""What to measure, and how."""

from dataclasses import dataclass
from typing import Any

from trl_ext.errors import InputError
from trl_ext.options import NOT_NEGATIVE, POSITIVE, check_options, one_of, option, refuse_idle


@dataclass
class EvalConfig:
    """What an evaluation measures.

    Likelihoods are measured wherever the data has answers. With rewards or a judge, the model also generates answers,
    and those are scored.
    """

    reward_funcs: list[str] | None = option(None, "Built-in rewards, reward models, or file.py:function. They add up.")
    judge: str | None = option(None, "A model at `judge_url`; or else a local language model, or any reward.")
    judge_url: str | None = option(None, "An OpenAI-compatible endpoint, such as http://localhost:8000/v1.")
    judge_key_env: str | None = option(None, "The environment variable that holds the endpoint's key.")
    criteria: dict[str, str] | None = option(None, "What a language model judge grades, as name: description.")
    samples: int = option(1, "Answers to each prompt, for pass@k.", POSITIVE)
    sampling_temperature: float | None = option(None, "None is greedy for one sample, and 1 for more.", NOT_NEGATIVE)
    max_new_tokens: int = option(256, "The longest answer.", POSITIVE)
    pass_reward: float = option(1.0, "An answer passes if the first reward reaches this.")
    shown_answers: int = option(8, "Rows to answer for the report, if no measure needs answers.", NOT_NEGATIVE)
    max_rows: int | None = option(None, "Measure only the first rows.", POSITIVE)
    precision: str = option(
        "mixed", "mixed is bf16 on float32 weights, where the device has it.", one_of("mixed", "bfloat16", "float32")
    )
    generation_rows: int = option(32, "Answers in one batch. Results are saved after each.", POSITIVE)
    sampling_seed: int = option(0, "For sampled answers.")
    skip_bad_rows: bool = option(False, "Drop and name bad rows, however many, instead of stopping.")
    trust_remote_code: bool = option(False, "Run code that comes with the models.")

    def __post_init__(self) -> None:
        check_options(self)
        given: Any = self.reward_funcs
        self.reward_funcs = given if given is None or isinstance(given, list) else [given]
        refuse_idle(self, not self.judge, "needs a `judge`", "judge_url", "criteria")
        refuse_idle(self, not self.judge_url, "needs `judge_url`", "judge_key_env")
        refuse_idle(self, not self.reward_funcs, "needs `reward_funcs`", "samples", "pass_reward")
        refuse_idle(self, self.needs_answers, "has no use where every row is answered", "shown_answers")
        if self.samples > 1 and self.sampling_temperature == 0:
            raise InputError("Greedy `samples` would all be the same. Raise `sampling_temperature`.")
        criteria = self.criteria or {}
        if not isinstance(criteria, dict) or not all(
            isinstance(text, str) and text.strip() for text in criteria.values()
        ):
            raise InputError("""Write `criteria` as '{"brief": "It says no more than it must."}'.""")

    @property
    def needs_answers(self) -> bool:
        return bool(self.reward_funcs or self.judge)

    @property
    def rows_at_once(self) -> int:
        return max(1, self.generation_rows // self.samples)

    @property
    def temperature(self) -> float:
        if self.sampling_temperature is not None:
            return self.sampling_temperature
        return 1.0 if self.samples > 1 else 0.0
