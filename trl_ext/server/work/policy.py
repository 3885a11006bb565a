"""What a request may say. An option that takes text is refused unless it is listed here, so new ones start safe."""

import re
from pathlib import Path
from typing import Any

from trl_ext.cli.flags import Option
from trl_ext.errors import InputError, did_you_mean
from trl_ext.functions import names_function
from trl_ext.rewards.lookup import BUILT_IN
from trl_ext.synthesis.stages import STAGES

MODELS = {
    *("model", "model_name_or_path", "ref_model_name_or_path", "reward_model_name_or_path", "base", "ner_model"),
    *("teacher_model_name_or_path", "value_model_name_or_path", "chat_template_path", "embedding_model"),
    *("teacher", "student", "translator"),
}
DATA = {"dataset_name", "eval_dataset_name", "examples", "eval_file", "hub_datasets", "documents", "images"}
REWARDS = {"reward_funcs", "judge"}
URLS = {"teacher_url", "student_url", "judge_url"}
# Text that is never opened, imported or called.
PLAIN = {
    *("added_tokens", "advantage_estimator", "advantage_kwargs", "answer_instruction", "answer_style", "answer_tag"),
    *("bnb_4bit_quant_type", "chat_template_kwargs", "columns", "criteria", "dataset_config", "dataset_test_split"),
    *("dataset_text_field", "dataset_train_split", "dataset_weights", "distillation", "divergence", "dtype"),
    *("dynamic_sampling_reward", "encoding", "eos_token", "eval_strategy", "f_divergence_type", "format"),
    *(
        "hub_search",
        "importance_sampling_level",
        "keywords",
        "kl_estimator",
        "language",
        "licences",
        "logging_strategy",
    ),
    *("lora_modules_to_save", "lora_target_modules", "lora_target_parameters", "lora_task_type", "loss"),
    *("loss_aggregation", "loss_kwargs", "loss_type", "loss_weights", "lr_scheduler_kwargs", "lr_scheduler_type"),
    *("match", "methods", "metric_for_best_model", "mixing_strategy", "mode", "model_revision"),
    *("multi_objective_aggregation", "nll_reduction", "optim", "packing_strategy", "pad_token", "precision"),
    *("question_style", "rank_by", "reward_clip_range", "reward_weights", "rollout_rejection", "sample_by"),
    *("save_strategy", "scale_rewards", "seeds", "split", "stop_strings", "task", "teacher_api", "truncation_mode"),
    *("fork_at", "system_prompt", "quantize", "ranked_lists", "vllm_importance_sampling_mode"),
}
NEVER = re.compile(
    "trust_remote_code|push_to_hub|hub_(private|always)|private$|vllm_server|local_rank|json$|dry_run|save_only_model"
    "|allow_media_urls|overwrite_output_dir"
)
SAFE_REWARDS = [name for name in BUILT_IN if "unsandboxed" not in name]
MOST_GRID_POINTS = 200
PART = r"\w[\w.=+ -]{0,254}"
IN_THE_WORKSPACE = re.compile(rf"(?:uploads/{PART}|inputs/{PART}|jobs/[0-9a-f]{{12}}/output)(?:/{PART})*")
ON_THE_HUB = re.compile(r"(?!(?:uploads|inputs|jobs)/)\w[\w.-]*/\w[\w.-]*", re.ASCII)


def is_offered(name: str, option: Option) -> bool:
    is_a_number = set(option.members) <= {bool, int, float, type(None)}
    return not NEVER.match(name) and (
        is_a_number or name in {*MODELS, *DATA, *REWARDS, *URLS, *PLAIN, "stages", "grid", "tasks"}
    )


class Policy:
    """Checks a request's values, and collects in `inputs` the workspace paths that they name."""

    def __init__(self, endpoints: dict[str, str | None]) -> None:
        self._endpoints, self.inputs = endpoints, list[str]()
        self.models: list[str] = []  # those of the inputs that will be loaded as models

    def check(self, values: dict[str, Any], options: dict[str, Option]) -> dict[str, Any]:
        """Returns the options that the operator's endpoints add."""
        added: dict[str, str] = {}
        for name, value in values.items():
            if value is None:
                continue
            for item in value if isinstance(value, list) else [value]:
                if name in URLS:
                    added |= self._endpoint(name, item)
                elif name == "stages":
                    _check_stage(item)
                elif name == "tasks":
                    _check_tasks(item)
                elif name == "grid":
                    _check_grid(item, options)
                elif name == "model_revision" and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", item):
                    raise InputError("`model_revision` must be a branch, a tag or a commit.")
                elif (name, item) == ("save_strategy", "no"):
                    raise InputError("`save_strategy` cannot be `no`, as a job must be able to resume.")
                elif name in MODELS | DATA | REWARDS and names_function(item):
                    raise InputError(f"`{name}` names a Python file, and the server imports none.")
                elif values.get(f"{name}_url") or (name in REWARDS and item in SAFE_REWARDS):
                    continue
                elif name in MODELS | DATA | REWARDS:
                    self._check_location(name, item.partition(":")[0] if name == "hub_datasets" else item)
        return added

    def _check_location(self, name: str, text: str) -> None:
        if IN_THE_WORKSPACE.fullmatch(text):
            if not text.startswith("jobs/") and not Path(text).exists():
                raise InputError(f"`{name}`: there is no {text}.")
            self.inputs.append(text)
            if name not in DATA:
                if Path(text).is_file() and name != "chat_template_path":
                    raise InputError(f"`{name}` must be a model, and {text} is a single file.")
                self.models.append(text)
        elif name in REWARDS and "/" not in text:
            raise InputError(
                f"`{name}`: there is no built-in reward {text!r:.80}.{did_you_mean(text, SAFE_REWARDS)} "
                f"Give one of {', '.join(SAFE_REWARDS)}, or a reward model."
            )
        elif not ON_THE_HUB.fullmatch(text) or Path(text).exists() or name in ("documents", "images"):
            built_in = "a built-in reward, " if name in REWARDS else ""
            raise InputError(
                f"`{name}` must be {built_in}an upload, a job's output, something under inputs/, or owner/name on the "
                f"Hub, and not {text!r:.80}."
            )

    def _endpoint(self, name: str, url: str) -> dict[str, str]:
        if url not in self._endpoints:
            raise InputError(
                f"`{name}` must be one of this server's endpoints: {', '.join(self._endpoints) or 'none'}."
            )
        return {name.replace("_url", "_key_env"): key} if (key := self._endpoints[url]) else {}


def _check_stage(stage: Any) -> None:
    for name in stage if isinstance(stage, dict) else [stage]:
        if name not in STAGES:
            raise InputError(f"`stages` may name {', '.join(STAGES)}, and not {name!r:.80}.")


def _check_tasks(names: str) -> None:
    """lm-eval also takes a task's file or folder in place of its name, and such a file can run code."""
    for name in map(str.strip, names.split(",")):
        if not re.fullmatch(r"\w[\w.+-]*", name, re.ASCII) or re.search(r"(?i)\.ya?ml$", name) or Path(name).exists():
            raise InputError(f"`tasks` takes the names of lm-eval's own tasks, such as gsm8k, and not {name!r:.80}.")


def _check_grid(grid: Any, options: dict[str, Option]) -> None:
    points = 1
    for key, values in grid.items() if isinstance(grid, dict) else ():
        name, words = key.rpartition(".")[2], values if isinstance(values, list) else [values]
        points *= max(1, len(words))
        if points > MOST_GRID_POINTS:
            raise InputError(f"Through the server, `grid` may have {MOST_GRID_POINTS} combinations at most.")
        is_simple = (
            name in options and is_offered(name, options[name]) and (name in PLAIN or not options[name].allows(str))
        )
        if (
            not is_simple
            or name in MODELS | DATA | REWARDS
            or not all(re.fullmatch(r"[\w.+-]+", str(word)) for word in words)
        ):
            raise InputError(
                f"`grid` cannot vary `{key}` like that. Through the server it takes numbers and single words."
            )
