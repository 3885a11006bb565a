"""Translate DataArc's configs to ours. Keys that have no counterpart are reported to the client, and not stored."""

import json
from typing import Any

from trl_ext.server.refusals import Refusal

Values = dict[str, Any]

PROVIDERS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}
MATCHES = {"exact_match": "exact", "semantic": "embedding", "semantic_clustering": "embedding", "llm_judge": "judge"}
SYNTHESIS = {
    "task": "task.task_instruction",
    "rows": "task.num_samples",
    "question_style": "task.input_instruction",
    "answer_style": "task.output_instruction",
    "teacher": "llm.model",
    "workers": "n_workers",
}
TRAINING = {
    "model_name_or_path": "model.path",
    "activation_checkpointing": "model.enable_gradient_checkpointing",
    "num_train_epochs": "trainer.total_epochs",
    "per_device_train_batch_size": "data.train_batch_size",
}
FOR_METHOD = {
    "sft": {"learning_rate": "optim.lr", "max_length": "data.max_length"},
    "grpo": {"learning_rate": "actor.optim.lr", "max_completion_length": "data.max_response_length"},
}


class DataArcConfig:
    """A nested config, read by dotted keys. Each key can be read once, and those never read are `ignored`."""

    def __init__(self, text: str) -> None:
        try:
            self._nested = json.loads(text)
            self._unread = _flat(self._nested)
        except (ValueError, RecursionError, AttributeError):
            raise Refusal(400, "invalid_json", "`config` must be a JSON object.") from None

    def get(self, key: str, default: Any = None) -> Any:
        return self._unread.pop(key, default)

    def text(self, key: str, default: str = "") -> str:
        return str(self.get(key, default))

    def pick(self, names: dict[str, str]) -> Values:
        """Given our option names with DataArc's key for each, the values of the keys that are set."""
        return {ours: self.get(key) for ours, key in names.items() if key in self._unread}

    def section(self, parent: str, names: Any) -> str | None:
        """The first of `names` that is a section under `parent`, even an empty one."""
        found: Any = self._nested
        for part in parent.split("."):
            found = found.get(part) if isinstance(found, dict) else None
        return next((name for name in names if isinstance(found, dict) and found.get(name) is not None), None)

    def ignored(self) -> list[str]:
        return sorted(self._unread)


def _flat(nested: Values, prefix: str = "") -> Values:
    flat: Values = {}
    for key, value in nested.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        elif value not in (None, "", []):
            flat[f"{prefix}{key}"] = value
    return flat


def synthesis_configs(
    theirs: DataArcConfig, files: dict[str, list[str]], endpoints: list[str]
) -> tuple[str, Values, Values]:
    """The type of task, our config for the generation phase, and our config for both phases together."""
    config = theirs.pick(SYNTHESIS) | _teacher(theirs, endpoints) | {"test_share": 0}
    task_type = _add_source(config, theirs, files)
    if theirs.get("answer_extraction.enabled", True):
        config |= theirs.pick(
            {"answer_tag": "answer_extraction.tag", "answer_instruction": "answer_extraction.instruction"}
        )
    stages: list[Any] = ["deduplicate"]
    if "majority_voting" in theirs.text("postprocess.methods"):
        votes = theirs.get("postprocess.majority_voting.n") or theirs.get("postprocess.majority_voting.n_voting", 8)
        stages.append({"vote": {"votes": votes}})
    if "documents" in config:
        stages.append("ground")
    generation = config | {"stages": stages}
    options, later_stages = _refinement(theirs, stages)
    whole = generation | options | {"stages": [*stages, *later_stages]}
    # DataArc compares answers in one way for voting and in another for difficulty. Our `match` serves both.
    voting = theirs.section("postprocess.majority_voting", MATCHES)
    if comparison := voting or theirs.section("evaluation.answer_comparison", MATCHES):
        has_votes = any(isinstance(stage, dict) for stage in stages)
        if has_votes:
            generation["match"] = MATCHES[comparison]
        if has_votes or "student" in options:
            whole["match"] = MATCHES[comparison]
    return task_type, generation, whole


def _refinement(theirs: DataArcConfig, generation_stages: list[Any]) -> tuple[Values, list[Any]]:
    """The options and the stages that the refinement phase adds."""
    options = theirs.pick({"student": "base_model.path"})
    stages: list[Any] = []
    if options:
        scoring = theirs.pick({"samples": "evaluation.scoring.n", "temperature": "evaluation.scoring.temperature"})
        stages.append({"difficulty": scoring})
        if theirs.section("rewrite", ["difficulty_adjust"]):
            keys = {name: f"rewrite.difficulty_adjust.{name}" for name in ("easier_temperature", "harder_temperature")}
            # A rewritten row passes through all the earlier checks again.
            stages += [{"rewrite": theirs.pick(keys)}, *generation_stages, {"difficulty": scoring}]
    language = theirs.text("translation.language", "english")
    if language.lower() != "english":
        options |= {"language": language} | theirs.pick({"translator": "translation.model_path"})
        stages.append("translate")
    return options, stages


def _teacher(theirs: DataArcConfig, endpoints: list[str]) -> Values:
    provider = theirs.text("llm.provider", "openai")
    if provider == "local":
        return theirs.pick({"teacher": "llm.path"})
    default_url = endpoints[0] if len(endpoints) == 1 else PROVIDERS.get(provider, provider)
    api = {"teacher_api": "anthropic"} if provider == "anthropic" else {}
    return {"teacher_url": theirs.get("llm.base_url", default_url)} | api


def _add_source(config: Values, theirs: DataArcConfig, files: dict[str, list[str]]) -> str:
    """Add the options for the source of the rows to `config`, and return DataArc's name for the type of task."""
    if files["examples"]:
        config["examples"] = files["examples"][0]
    words = theirs.text("task.domain").replace(",", " ").split()
    if theirs.section("task.image", ["web"]):
        raise Refusal(400, "invalid_config", "`task.image.web` is not supported. Upload the images.")
    if files["images"] or theirs.section("task.image", ["local"]):
        name, paths = "images", files["images"] + files["documents"]
        config |= theirs.pick({"temperature": "task.image.local.generation.temperature"})
    elif (kind := theirs.section("task.text", ["local", "web", "distill"])) == "local":
        name, paths = "documents", files["documents"]
        if words:
            config["keywords"] = words
        config |= theirs.pick({"temperature": "task.text.local.generation.temperature"})
        config |= theirs.pick({"max_passages": "task.text.local.retrieval.top_k"})
    elif kind == "web" and words:
        config |= {"hub_search": words} | theirs.pick({"hub_limit": "task.text.web.dataset_limit"})
        return kind
    elif kind == "distill":
        config |= theirs.pick({"temperature": "task.text.distill.temperature"})
        if words:
            config["question_style"] = f"{config.get('question_style', '')} The field: {' '.join(words)}."
        return kind
    else:
        raise Refusal(400, "invalid_config", "`task.text` needs `local`, `distill`, or `web` with a `task.domain`.")
    if not paths:
        raise Refusal(400, "invalid_config", f"Upload the {name} with the request. Paths on the server are not read.")
    config[name] = paths
    return "local"


def training_config(theirs: DataArcConfig, method: str) -> Values:
    config = theirs.pick(TRAINING | FOR_METHOD[method])
    prompt, response = theirs.text("data.prompt_key", "input"), theirs.text("data.response_key", "output")
    config |= {"columns": {"prompt": prompt, "completion" if method == "sft" else "answer": response}, "as_chat": True}
    if rank := theirs.get("model.lora_rank"):
        config |= {
            "use_peft": True,
            "lora_r": rank,
            "lora_target_modules": theirs.get("model.target_modules", "all-linear"),
        }
        config |= theirs.pick({"lora_alpha": "model.lora_alpha"})
    if (every := theirs.get("trainer.save_freq", -1)) != -1:
        config["save_steps"] = every
    return config | _online(theirs, config) if method == "grpo" else config


def _online(theirs: DataArcConfig, config: Values) -> Values:
    source = theirs.text("reward.data_source").lower()
    if theirs.get("reward.custom_reward_function.path"):
        raise Refusal(400, "invalid_config", "`reward.custom_reward_function` is refused: the server imports no file.")
    built_in = next((name for name in ("gsm8k", "math") if name in source), None)
    if not (reward := theirs.get("reward_model.model.path") or built_in):
        raise Refusal(400, "invalid_config", "Give a `reward.data_source` of GSM8K or MATH, or a `reward_model`.")
    samples, prompts = theirs.get("rollout.n", 8), config.get("per_device_train_batch_size", 1)
    if not (isinstance(samples, int) and isinstance(prompts, int)):
        raise Refusal(400, "invalid_config", "`rollout.n` and `data.train_batch_size` must be whole numbers.")
    online = {"reward_funcs": [reward], "num_generations": samples, "per_device_train_batch_size": samples * prompts}
    return online | (theirs.pick({"beta": "actor.kl_loss_coef"}) if theirs.get("actor.use_kl_loss") else {})
