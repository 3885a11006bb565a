"""Read the sectioned YAML files of oxRL as our options. docs/from-oxrl.md has the same map."""

from collections.abc import Collection
from typing import Any

from trl_ext.errors import InputError, did_you_mean, logger, printable
from trl_ext.methods import ALIASES, METHODS

Settings = dict[str, Any]

RENAMED = {
    "run.seed": "seed",
    "run.experiment_id": "run_name",
    "run.checkpoint_dir": "output_dir",
    "run.keep_last_n_checkpoints": "save_total_limit",
    "run.tracker": "report_to",
    "train.lr": "learning_rate",
    "train.adam_epsilon": "adam_epsilon",
    "train.weight_decay": "weight_decay",
    "train.warmup_steps_ratio": "warmup_steps",
    "train.clip_grad_norm": "max_grad_norm",
    "train.train_batch_size_per_gpu": "per_device_train_batch_size",
    "train.val_batch_size_per_gpu": "per_device_eval_batch_size",
    "train.gradient_accumulation_steps": "gradient_accumulation_steps",
    "train.beta": "beta",
    "train.reward_threshold": "reward_threshold",
    "model.name": "model_name_or_path",
    "model.dtype": "dtype",
    "model.gradient_checkpointing": "activation_checkpointing",
    "data.train_files_path": "dataset_name",
    "data.val_files_path": "eval_dataset_name",
    "data.max_seq_len": "max_length",
}
ONLINE = {
    "train.kl_coeff": "beta",
    "train.clip_low": "epsilon",
    "train.clip_high": "epsilon_high",
    "train.entropy_coeff": "entropy_coef",
    "train.train_steps_per_epoch": "num_iterations",
    "train.loss_variant": "loss_type",
    "reward.reward_func": "reward_funcs",
    "reward.reward_model.model_path": "reward_model_name_or_path",
    "train.reward_model_path": "reward_model_name_or_path",
    "rollout.temperature": "temperature",
    "rollout.top_p": "top_p",
    "rollout.top_k": "top_k",
    "rollout.max_tokens": "max_completion_length",
    "rollout.stop": "stop_strings",
}
LORA = {
    "r": "lora_r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "target_modules": "lora_target_modules",
}
# oxRL names a method's own settings `<alg_name>_<our option>`. These are the exceptions.
OWN_SETTINGS = {
    **dict.fromkeys(("cpo_alpha", "cposimpo_alpha", "dpnll_alpha"), "nll_weight"),
    **dict.fromkeys(("dpop_lambda", "c2dpo_lambda"), "penalty_weight"),
    **dict.fromkeys(("cpo_loss_type", "gpo_loss_type"), "loss"),
    **dict.fromkeys(("betadpo_ema_gamma", "alpha_dpo_ema_decay"), "momentum"),
    "caldpo_lambda": "cal_weight",
    "dposhift_lambda": "shift",
    "odpo_delta": "offset",
    "exo_epsilon": "label_smoothing",
    "bpo_balance_factor": "alpha",
    "ppo_tau": "lam",
    "ppo_vf_clip": "cliprange_value",
}
SCHEDULES = {"WarmupCosineLR": "cosine", "WarmupDecayLR": "linear", "WarmupLR": "constant_with_warmup"}


def is_oxrl(settings: Settings) -> bool:
    return isinstance(settings.get("train"), dict) and "alg_name" in settings["train"]


def translate(settings: Settings, method: str | None, options: Collection[str], file: str) -> Settings:
    """Translate oxRL's settings to our options, and warn of each key that has no counterpart among `options`.

    Each helper below removes the keys that it translates from `unread`.
    """
    unread = {key: value for key, value in _flatten(settings).items() if value not in (None, "")}
    algorithm = str(unread.pop("train.alg_name", "")).lower()
    meant = ALIASES.get(algorithm, algorithm)
    if meant not in METHODS:
        hint = did_you_mean(algorithm, [*METHODS, *ALIASES])
        raise InputError(
            printable(f"The `alg_name` of {file}, {algorithm!r}, is no method.{hint} See `trl-ext methods`.")
        )
    if method and meant != method:
        raise InputError(
            printable(f"{file} is for `{algorithm}`. Run `trl-ext {algorithm}`, or change its `alg_name`.")
        )
    try:
        translated = _rounds(unread, algorithm) if "num_generations" in options else {}
        translated |= _schedule(unread) | _columns(unread) | _adapter(unread) | _reference(unread, options)
        translated |= _method(unread, algorithm, options)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"{file} has a number of steps, `betas` or a ratio that cannot be read: {error}") from None
    translated |= {
        name: unread.pop(key)
        for key, name in RENAMED.items()
        if key in unread and name in options and name not in translated
    }
    if unread.get("model.trust_remote_code") is False:
        del unread["model.trust_remote_code"]
    if unread:
        logger.warning(printable(f"These keys of {file} have no counterpart, and are not used: {', '.join(unread)}."))
    return translated


def _flatten(settings: Settings, prefix: str = "") -> Settings:
    flat: Settings = {}
    for key, value in settings.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _rounds(unread: Settings, algorithm: str) -> Settings:
    """oxRL's round is the whole data set. Ours is one of its batches of prompts, with a step for each pass."""
    # oxRL's CISPO takes the clip as a distance from 1. Ours, like TRL's, takes the largest ratio.
    skipped = ("train.clip_low",) if algorithm == "cispo" else ()
    translated = {name: unread.pop(key) for key, name in ONLINE.items() if key in unread and key not in skipped}
    if skipped and "epsilon_high" in translated:
        translated["epsilon_high"] = 1 + float(translated["epsilon_high"])
    if translated.get("top_k") == -1:
        translated["top_k"] = 0
    if translated.get("reward_funcs") == "rm_reward_func":
        del translated["reward_funcs"]
    samples, prompts = unread.pop("rollout.n_samples", 8), unread.pop("rollout.rollout_batch_size_per_gpu", 2)
    sizes = {"num_generations": samples, "per_device_train_batch_size": samples, "gradient_accumulation_steps": prompts}
    return translated | sizes


def _schedule(unread: Settings) -> Settings:
    """oxRL's epoch is a fixed number of steps, and ends with a checkpoint and an evaluation."""
    translated: Settings = {}
    steps = unread.pop("train.train_steps_per_epoch", None)
    if "train.micro_batches_per_epoch" in unread:
        steps = int(unread.pop("train.micro_batches_per_epoch")) // int(
            unread.get("train.gradient_accumulation_steps", 1)
        )
    if steps is not None:
        translated["max_steps"] = int(steps) * int(unread.pop("train.total_number_of_epochs", 1))
        translated["save_steps"] = int(steps) * int(unread.pop("run.checkpoint_every_n_epochs", 1))
        if "data.val_files_path" in unread:
            translated |= {"eval_strategy": "steps", "eval_steps": steps}
    elif "train.total_number_of_epochs" in unread:
        translated["num_train_epochs"] = unread.pop("train.total_number_of_epochs")
    if "train.betas" in unread:
        translated["adam_beta1"], translated["adam_beta2"] = unread.pop("train.betas")
    if str(unread.get("train.lr_scheduler")) in SCHEDULES:
        translated["lr_scheduler_type"] = SCHEDULES[unread.pop("train.lr_scheduler")]
    if str(unread.get("train.optimizer_name")).lower() == "adamw":
        del unread["train.optimizer_name"]
    return translated


def _columns(unread: Settings) -> Settings:
    columns = {field: unread.pop(f"data.{field}_key", field) for field in ("prompt", "answer", "chosen", "rejected")}
    columns = {field: column for field, column in columns.items() if column != field}
    return {"columns": columns} if columns else {}


def _adapter(unread: Settings) -> Settings:
    values = {name: unread.pop(f"lora.{key}") for key, name in LORA.items() if f"lora.{key}" in unread}
    return {"use_peft": True, **values} if unread.pop("lora.enabled", False) else {}


def _reference(unread: Settings, options: Collection[str]) -> Settings:
    name = next((name for name in ("teacher_model_name_or_path", "ref_model_name_or_path") if name in options), None)
    if name is None or "model.ref_model" not in unread:
        return {}
    reference = unread.pop("model.ref_model")
    return {} if reference == unread.get("model.name") and name.startswith("ref") else {name: reference}


def _method(unread: Settings, algorithm: str, options: Collection[str]) -> Settings:
    translated: Settings = {"paired": False} if algorithm == "aot" else {}
    if algorithm == "alpha_dpo" and "train.alpha_dpo_gamma_beta_ratio" in unread:
        translated["gamma"] = float(unread.pop("train.alpha_dpo_gamma_beta_ratio")) * float(
            unread.get("train.beta", 2.0)
        )
    for key in [key for key in unread if key.startswith(f"train.{algorithm}_")]:
        setting = key.removeprefix("train.")
        if (name := OWN_SETTINGS.get(setting, setting.removeprefix(f"{algorithm}_"))) in options:
            value = unread.pop(key)
            translated[name] = value.removesuffix("_divergence") if isinstance(value, str) else value
    return translated
