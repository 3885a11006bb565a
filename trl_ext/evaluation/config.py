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
    score_tool_calls: bool = option(False, "Compare the model's tool calls with those of the data's conversations.")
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
        refuse_idle(self, not self.has_rewards, "needs `reward_funcs`", "samples", "pass_reward")
        refuse_idle(self, self.needs_answers, "has no use where every row is answered", "shown_answers")
        if self.samples > 1 and self.sampling_temperature == 0:
            raise InputError("Greedy `samples` would all be the same. Raise `sampling_temperature`.")
        criteria = self.criteria or {}
        if not isinstance(criteria, dict) or not all(
            isinstance(text, str) and text.strip() for text in criteria.values()
        ):
            raise InputError("""Write `criteria` as '{"brief": "It says no more than it must."}'.""")

    @property
    def has_rewards(self) -> bool:
        return bool(self.reward_funcs)

    @property
    def needs_answers(self) -> bool:
        return self.has_rewards or bool(self.judge)

    @property
    def rows_at_once(self) -> int:
        return max(1, self.generation_rows // self.samples)

    @property
    def temperature(self) -> float:
        if self.sampling_temperature is not None:
            return self.sampling_temperature
        return 1.0 if self.samples > 1 else 0.0


@dataclass
class EpisodeConfig(EvalConfig):
    """An evaluation by whole episodes. Its own options are those of the online trainers."""

    agent: str | None = option(None, "Your agent, as file.py:function, or verifiers:TASKSET.")
    agent_timeout: float = option(600.0, "Seconds for an agent's episode, without its waits for the model.", POSITIVE)
    agent_failure_reward: float | None = option(None, "For an agent that raises or hangs. None leaves it unscored.")
    environment_factory: str | None = option(None, "file.py:name, reasoning_gym:TASK or openenv:URL.")
    tools: list[str] | None = option(None, "Functions that the model may call, as file.py:function.")
    max_tool_calling_iterations: int | None = option(None, "How often tools or the environment may reply.", POSITIVE)
    tool_timeout: float = option(60.0, "Seconds for each call of a tool or the environment.", POSITIVE)
    max_tool_reply_length: int = option(4000, "Longer replies lose their middle. In characters.", POSITIVE)
    chat_template_kwargs: dict[str, Any] | None = option(None, "For the chat template in episodes, as in training.")

    def __post_init__(self) -> None:
        is_interactive = bool(self.tools or self.environment_factory)
        if self.agent and is_interactive:
            raise InputError("An `agent` runs its own tools, so leave out `tools` and `environment_factory`.")
        refuse_idle(self, not self.agent, "needs an `agent`", "agent_timeout", "agent_failure_reward")
        limits = "max_tool_calling_iterations", "tool_timeout", "max_tool_reply_length"
        refuse_idle(self, not is_interactive, "needs `tools` or an `environment_factory`", *limits)
        refuse_idle(self, True, "is for single answers, and not for episodes", "judge", "score_tool_calls")
        if not (self.agent or self.environment_factory or (self.tools and self.reward_funcs)):
            raise InputError("Episodes need an `agent`, an `environment_factory`, or `tools` with `reward_funcs`.")
        super().__post_init__()

    @property
    def has_rewards(self) -> bool:
        return True


@dataclass
class BenchmarkConfig:
    """Which of lm-eval's tasks to run, and how to prompt the models."""

    tasks: list[str] | None = option(None, "Standard benchmarks, by their names in lm-eval: gsm8k,hellaswag.")
    num_fewshot: int | None = option(None, "Examples before each question. None takes the task's own.", NOT_NEGATIVE)
    task_limit: int | None = option(None, "Measure only the first documents of each task.", POSITIVE)
    apply_chat_template: bool = option(False, "Put the tasks to both models as chats, and not as plain text.")
    task_path: str | None = option(None, "A folder of your own task files. They can run code.")

    def __post_init__(self) -> None:
        check_options(self)
        if self.tasks is not None:
            names = (name.strip() for words in self.tasks for name in words.split(","))
            self.tasks = list(dict.fromkeys(filter(None, names)))
        refuse_idle(
            self, not self.tasks, "needs `tasks`", "num_fewshot", "task_limit", "apply_chat_template", "task_path"
        )
