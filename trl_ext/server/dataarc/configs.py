"""DataArc's configs, as ours. What has no counterpart here is named to the client, and kept nowhere."""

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


class Theirs:
    """A nested config, which remembers what has not been asked for."""

    def __init__(self, text: str) -> None:
        try:
            self._nested = json.loads(text)
            self._left = _flat(self._nested)
        except (ValueError, RecursionError, AttributeError):
            raise Refusal(400, "invalid_json", "`config` must be a JSON object.") from None

    def get(self, key: str, default: Any = None) -> Any:
        return self._left.pop(key, default)

    def text(self, key: str, default: str = "") -> str:
        return str(self.get(key, default))

    def pick(self, names: dict[str, str]) -> Values:
        return {ours: self.get(key) for ours, key in names.items() if key in self._left}

    def section(self, parent: str, names: Any) -> str | None:
        """The first of these that it has, even if empty."""
        found: Any = self._nested
        for part in parent.split("."):
            found = found.get(part) if isinstance(found, dict) else None
        return next((name for name in names if isinstance(found, dict) and found.get(name) is not None), None)

    def ignored(self) -> list[str]:
        return sorted(self._left)


def _flat(nested: Values, prefix: str = "") -> Values:
    flat: Values = {}
    for key, value in nested.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        elif value not in (None, "", []):
            flat[f"{prefix}{key}"] = value
    return flat


def synthesis_configs(theirs: Theirs, files: dict[str, list[str]], endpoints: list[str]) -> tuple[str, Values, Values]:
    """The type of task, and the configs of its two phases."""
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
    stages += ["ground"] * ("documents" in config)
    first, scoring = config | {"stages": stages}, {"samples": "evaluation.scoring.n"}
    later = theirs.pick({"student": "base_model.path"})
    checks = [{"difficulty": theirs.pick(scoring | {"temperature": "evaluation.scoring.temperature"})}] * bool(later)
    if later and theirs.section("rewrite", ["difficulty_adjust"]):
        heats = {name: f"rewrite.difficulty_adjust.{name}" for name in ("easier_temperature", "harder_temperature")}
        checks += [{"rewrite": theirs.pick(heats)}, *stages, *checks]
    if (language := theirs.text("translation.language", "english")).lower() != "english":
        later |= {"language": language} | theirs.pick({"translator": "translation.model_path"})
        checks.append("translate")  # type: ignore[arg-type]
    # One way of comparing serves both voting and difficulty here.
    voting, grading = (
        theirs.section(it, MATCHES) for it in ("postprocess.majority_voting", "evaluation.answer_comparison")
    )
    matching = {"match": MATCHES[voting or grading or "exact_match"]} if voting or grading else {}
    has_votes = any(isinstance(stage, dict) for stage in stages)
    whole = first | later | {"stages": [*stages, *checks]} | (matching if has_votes or "student" in later else {})
    return task_type, first | (matching if has_votes else {}), whole


def _teacher(theirs: Theirs, endpoints: list[str]) -> Values:
    provider = theirs.text("llm.provider", "openai")
    if provider == "local":
        return theirs.pick({"teacher": "llm.path"})
    usual = endpoints[0] if len(endpoints) == 1 else PROVIDERS.get(provider, provider)
    api = {"teacher_api": "anthropic"} if provider == "anthropic" else {}
    return {"teacher_url": theirs.get("llm.base_url", usual)} | api


def _add_source(config: Values, theirs: Theirs, files: dict[str, list[str]]) -> str:
    config |= {"examples": files["examples"][0]} if files["examples"] else {}
    words = theirs.text("task.domain").replace(",", " ").split()
    if theirs.section("task.image", ["web"]):
        raise Refusal(400, "invalid_config", "`task.image.web` is not supported. Upload the images.")
    if files["images"] or theirs.section("task.image", ["local"]):
        name, paths = "images", files["images"] + files["documents"]
        config |= theirs.pick({"temperature": "task.image.local.generation.temperature"})
    elif (kind := theirs.section("task.text", ["local", "web", "distill"])) == "local":
        name, paths = "documents", files["documents"]
        config |= {"keywords": words} if words else {}
        config |= theirs.pick({"temperature": "task.text.local.generation.temperature"})
        config |= theirs.pick({"max_passages": "task.text.local.retrieval.top_k"})
    elif kind == "web" and words:
        config |= {"hub_search": words} | theirs.pick({"hub_limit": "task.text.web.dataset_limit"})
        return kind
    elif kind == "distill":
        config |= theirs.pick({"temperature": "task.text.distill.temperature"})
        config |= (
            {"question_style": f"{config.get('question_style', '')} The field: {' '.join(words)}."} if words else {}
        )
        return kind
    else:
        raise Refusal(400, "invalid_config", "`task.text` needs `local`, `distill`, or `web` with a `task.domain`.")
    if not paths:
        raise Refusal(400, "invalid_config", f"Upload the {name} with the request. Paths on the server are not read.")
    config[name] = paths
    return "local"


def training_config(theirs: Theirs, method: str) -> Values:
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


def _online(theirs: Theirs, config: Values) -> Values:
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
