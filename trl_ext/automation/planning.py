"""Find the most thorough way of training that fits the hardware."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import psutil
import torch
import yaml

from trl_ext.automation.fake_step import FakePass, fake_peak
from trl_ext.errors import DoesNotFit, InputError
from trl_ext.methods import METHODS, method_named
from trl_ext.models.devices import has_bf16, has_fast_fp16_alone
from trl_ext.models.loading import is_multimodal
from trl_ext.models.memory import GB, LORA_RANK, MAPPED, Setup, Shape, Work, expected_memory, rough_pass_bytes
from trl_ext.options import NOT_NEGATIVE, POSITIVE, check_options, one_of, option
from trl_ext.trainers.online.policy_config import PolicyConfig
from trl_ext.trainers.precision import HALF
from trl_ext.trainers.settings import trainer_class

USABLE = 0.9  # the share of a device's memory that a plan may fill
ROWS_PER_STEP, COMPLETIONS_PER_STEP = 16, 64
GPU_BUDGETS, CPU_BUDGET = (16384, 8192, 4096, 2048), 1024
TUNINGS = ("full", "lora", "qlora")
LORA_RATE_FACTOR = 10
FAR_OFF = 3  # times the activations


@dataclass
class PlanConfig:
    method: str = option("sft", "The training method.")
    max_length: int = option(1024, "The longest row in tokens, with any generated answer.", POSITIVE)
    tuning: str | None = option(None, "full, lora or qlora. None takes the first that fits.", one_of(*TUNINGS))
    gpus: int | None = option(None, "Plan for this many GPUs, or 0 for the CPU. None counts those here.", NOT_NEGATIVE)
    gpu_memory: float | None = option(None, "Of each GPU, in GB.", POSITIVE)
    cpu_memory: float | None = option(None, "In GB, for training on the CPU. None takes what is free.", POSITIVE)
    precision: str | None = option(
        None,
        "bf16, fp16 or float32. None takes that of the device here, and bf16 for a GPU that is not here.",
        one_of(*HALF, "float32"),
    )
    beta: float | None = option(
        None, "Of a policy method, which keeps a reference unless it is 0. None takes the method's.", NOT_NEGATIVE
    )
    trust_remote_code: bool = option(False, "Run code that comes with the model.")

    def __post_init__(self) -> None:
        check_options(self)
        self.method = method_named(self.method)
        if self.beta is not None and not has_optional_reference(self.method):
            raise InputError("`beta` changes only a policy method's memory. Leave it out.")


@dataclass(frozen=True)
class TrainingPlan:
    method: str
    settings: dict[str, Any]  # the method's options
    memory: dict[str, float]  # GB on each device
    summary: str
    processes: int
    is_encoder_decoder: bool
    width: int  # the model's hidden size

    def to_yaml(self, name: str) -> str:
        launcher = f"accelerate launch --num_processes {self.processes} -m trl_ext" if self.processes > 1 else "trl-ext"
        parts = ", ".join(f"{part} {size:.1f}" for part, size in self.memory.items())
        return (
            f"# {self.summary}\n# Expected peak: {sum(self.memory.values()):.1f} GB ({parts}).\n"
            f"# {launcher} {self.method} --config {name} --dataset_name DATA --output_dir DIR\n"
        ) + yaml.safe_dump(self.settings, sort_keys=False)


def plan(model: str, config: PlanConfig, needs_figures: bool = True) -> TrainingPlan:
    """Without `needs_figures`, a setup that has room to spare is not measured, and the plan's `memory` is empty."""
    shape, method = Shape.of(model, config.trust_remote_code), METHODS[config.method]
    device, devices, memory = _hardware(config)
    precision = config.precision or _precision(device)
    generated = config.max_length * max(1, COMPLETIONS_PER_STEP // devices) if method.is_online else 0
    has_reference = method.reference if config.beta is None else config.beta > 0
    work = Work(device, devices, precision in HALF, method.is_online and has_reference, generated)
    estimator, setups = _Estimator(shape, config, work), list(_setups(shape, config, work, precision))
    setup = next((setup for setup in setups if estimator.fits(setup, USABLE * memory)), None)
    gpus = f"{devices} GPUs" if devices > 1 else "1 GPU"
    place = gpus if device == "cuda" else "the CPU"
    if setup is None:
        least = _needed(estimator.parts(min(setups, key=estimator.roughly)))
        raise DoesNotFit(
            f"`{model}` needs at least {least / GB:.1f} GB on each device, "
            f"and {USABLE * memory / GB:.1f} GB can be used on {place}. Lower `max_length`, or take a smaller model."
        )
    sharding = f" under ZeRO-{setup.zero_stage}" if setup.zero_stage else ""
    how = {"full": "Full training", "lora": "LoRA", "qlora": "QLoRA"}[setup.tuning]
    summary = f"{how} of {shape.weights / 1e9:.2f}B parameters{sharding}, on {place} with {memory / GB:.0f} GB."
    if not setup.float32_weights:
        summary += " The weights stay in bf16."
    if needs_figures and estimator.measured(setup) is None:
        summary += " This could not be run on fake tensors, so the activations are a rougher estimate."
    if is_multimodal(shape.config):
        summary += " The activations of its encoders are not counted."
    settings = {"model_name_or_path": model} | _settings(config, shape, setup, work, precision)
    gigabytes = {part: size / GB for part, size in estimator.parts(setup).items()} if needs_figures else {}
    width = shape.text_config.hidden_size
    return TrainingPlan(config.method, settings, gigabytes, summary, devices, shape.config.is_encoder_decoder, width)


class _Estimator:
    def __init__(self, shape: Shape, config: PlanConfig, work: Work) -> None:
        self._shape, self._config, self._work = shape, config, work
        self._peaks: dict[FakePass, int | None] = {}

    def fits(self, setup: Setup, room: float) -> bool:
        """Measuring takes seconds, so the formula decides wherever it could be far off and still be right."""
        if self.roughly(setup, share=1 / FAR_OFF) > room:
            return False
        return self.roughly(setup, share=FAR_OFF) <= room or _needed(self.parts(setup)) <= room

    def parts(self, setup: Setup) -> dict[str, float]:
        for_a_pass = self.measured(setup) or rough_pass_bytes(self._shape, setup, self._work)
        return expected_memory(self._shape, setup, self._work, for_a_pass)

    def roughly(self, setup: Setup, share: float = 1.0) -> float:
        for_a_pass = share * rough_pass_bytes(self._shape, setup, self._work)
        return _needed(expected_memory(self._shape, setup, self._work, for_a_pass))

    def measured(self, setup: Setup) -> int | None:
        work, has_adapter = self._work, setup.tuning != "full"
        in_half = work.bf16 and bool(has_adapter or setup.zero_stage or not setup.float32_weights)
        fake = FakePass(
            work.device, has_adapter, in_half, work.bf16, setup.checkpointing, setup.tokens, self._config.max_length
        )
        if fake not in self._peaks:
            self._peaks[fake] = fake_peak(self._shape, fake, self._config.trust_remote_code)
        return self._peaks[fake]


def _needed(parts: dict[str, float]) -> float:
    """The system drops the pages of mapped files when memory is short."""
    return sum(parts.values()) - parts.get(MAPPED, 0)


def has_optional_reference(method: str) -> bool:
    """Whether the method's `beta` decides that."""
    return issubclass(trainer_class(method).config_class, PolicyConfig)


def _hardware(config: PlanConfig) -> tuple[str, int, float]:
    """The kind of device, the number of devices, and the memory of each in bytes."""
    installed = torch.cuda.device_count()
    gpus = config.gpus
    if gpus is None:
        gpus = installed or (1 if config.gpu_memory else 0)
    if (gpus and config.cpu_memory) or (not gpus and config.gpu_memory):
        raise InputError("`gpu_memory` is for a plan with GPUs, and `cpu_memory` for one without.")
    if not gpus:
        memory = config.cpu_memory * GB if config.cpu_memory else psutil.virtual_memory().available
        return "cpu", 1, memory
    if config.gpu_memory:
        return "cuda", gpus, config.gpu_memory * GB
    if not installed:
        raise InputError("There is no GPU here to measure, so give `gpu_memory` too.")
    return "cuda", gpus, torch.cuda.get_device_properties(0).total_memory


def _precision(device: str) -> str:
    if device == "cpu":
        return "bf16" if not torch.accelerator.is_available() and has_bf16(torch.device("cpu")) else "float32"
    if not torch.cuda.device_count() or has_bf16(torch.device("cuda")):
        return "bf16"
    return "fp16" if has_fast_fp16_alone() else "float32"


def _setups(shape: Shape, config: PlanConfig, work: Work, precision: str) -> Iterator[Setup]:
    """The setups to try, best first.

    Recomputing activations costs less than sharding, and both are better than a cheaper kind of tuning.
    """
    usual = GPU_BUDGETS if work.device == "cuda" else (CPU_BUDGET,)
    # A pack must hold both sides of a preference pair, or their prompt is computed twice.
    least = config.max_length * (2 if METHODS[config.method].data == "preference" else 1)
    budgets = [*dict.fromkeys(max(least, budget) for budget in usual)]
    if config.tuning:
        tunings = [config.tuning]
    elif getattr(shape.config, "quantization_config", None):
        tunings = ["lora"]
    else:
        tunings = list(TUNINGS)
    for tuning in tunings:
        zero_stages = (0, 2, 3) if work.devices > 1 and tuning != "qlora" else (0,)
        for stage in zero_stages:
            yield from (Setup(tuning, stage, False, tokens) for tokens in budgets[:3])
            yield from (Setup(tuning, stage, True, tokens) for tokens in [*budgets, config.max_length])
        if tuning == "full" and work.device == "cuda" and precision == "bf16":
            yield from (Setup(tuning, 0, False, tokens, float32_weights=False) for tokens in budgets[:3])
            yield from (
                Setup(tuning, 0, True, tokens, float32_weights=False) for tokens in [*budgets, config.max_length]
            )


def _settings(config: PlanConfig, shape: Shape, setup: Setup, work: Work, precision: str) -> dict[str, Any]:
    rate = trainer_class(config.method).config_class.learning_rate
    settings: dict[str, Any] = {
        "max_length": config.max_length,
        "per_device_train_batch_size": max(1, ROWS_PER_STEP // work.devices),
        "max_tokens_per_pack": setup.tokens,
        "activation_checkpointing": setup.checkpointing,
        "bf16": precision == "bf16",
        "learning_rate": rate if setup.tuning == "full" else float(f"{LORA_RATE_FACTOR * rate:g}"),
    }
    if precision == "fp16":
        settings["fp16"] = True
    if config.beta is not None:
        settings["beta"] = config.beta
    if work.generated_tokens:  # a whole number of groups
        settings["per_device_train_batch_size"] = 8 * max(1, COMPLETIONS_PER_STEP // work.devices // 8)
    if setup.tuning == "full" and work.device == "cuda" and not setup.zero_stage:
        settings["float32_weights"] = setup.float32_weights
    if setup.tuning != "full":
        settings |= {"use_peft": True, "lora_r": LORA_RANK, "lora_target_modules": [shape.targets]}
        if precision in HALF:
            settings["dtype"] = HALF[precision]
    if setup.tuning == "qlora":
        settings["load_in_4bit"] = True
    if setup.zero_stage:
        automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
        half = "fp16" if precision == "fp16" else "bf16"
        settings["deepspeed"] = {"zero_optimization": {"stage": setup.zero_stage}, half: {"enabled": "auto"}}
        settings["deepspeed"] |= dict.fromkeys(automatic, "auto") | {"zero_allow_untested_optimizer": True}
    if config.trust_remote_code:
        settings["trust_remote_code"] = True
    return settings
