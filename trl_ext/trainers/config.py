"""The options that all trainers share."""

import os
import re
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from transformers import TrainingArguments
from transformers.integrations import INTEGRATION_TO_CALLBACK

from trl_ext.errors import InputError, did_you_mean, logger
from trl_ext.models.devices import cpu_has_bf16
from trl_ext.options import POSITIVE, needless, option, refuse_idle, refused
from trl_ext.trainers.backends import check_request

NO_PADDING = "nothing is padded"
NO_WORKERS = "rows are tokenised in batches, on all cores, and then read from a mapped file"
NO_LOGITS = "evaluation keeps no logits"
OPERATIONAL = re.compile(
    "^(eval|log|ref_model_name)_|vllm(?!_importance)|_(eval|timeout|to_print|init_kwargs)$|^max_generation"
)
# A checkpoint restores these with the optimiser, so a new value would be ignored.
OF_THE_OPTIMISER = ("optim", "learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")


@dataclass
class BaseConfig(TrainingArguments):
    """transformers' `TrainingArguments` with TRL's defaults, except that precision follows the device."""

    _VALID_DICT_FIELDS: ClassVar = [*TrainingArguments._VALID_DICT_FIELDS, "model_init_kwargs", "processor_init_kwargs"]

    max_length: int | None = option(1024, "Rows are cut to this many tokens. None keeps them whole.")
    truncation_mode: str = option("keep_start", "Which end of a long row to keep: keep_start or keep_end.")
    skip_bad_rows: bool = option(False, "Drop and name bad rows, however many, instead of stopping.")
    eval_split: float | None = option(
        None, "Hold out this share of the rows for evaluation, with no prompt on both sides."
    )
    max_tokens_per_pack: int | None = option(
        None, "The most tokens in a forward pass; it leaves the update as it is. None lowers it if memory runs out."
    )
    chat_template_path: str | None = option(None, "A .jinja file, or a model whose chat template to take.")
    added_tokens: list[str] | None = option(None, "New tokens. Their embeddings are trained, under an adapter too.")
    eos_token: str | None = option(None, "The token that ends a completion, if not the tokenizer's.")
    pad_token: str | None = option(None, "The pad token to save with the model. Training never uses one.")
    disable_dropout: bool = option(True, "Switch dropout off in the model and its adapter while training.")
    float32_weights: bool = option(True, "Keep trainable weights in float32, so that small updates are not lost.")
    router_aux_loss_coef: float | None = option(
        None, "The weight of a mixture of experts' load-balancing loss. None takes the model's."
    )
    model_init_kwargs: dict[str, Any] | str | None = option(None, "Passed to `from_pretrained`.")
    processor_init_kwargs: dict[str, Any] | str | None = option(
        None, "Settings to change in the processor of images or audio, such as its `size`. They are saved with it."
    )
    freeze_encoders: bool = option(False, "Leave the encoders of images and audio as they are.")
    trust_remote_code: bool = option(False, "Run code that comes with the model.")
    bf16: bool | None = option(None, "Compute in bf16. None does so on accelerators that support it.")
    activation_checkpointing: bool | None = option(
        None, "Trade a third more compute for memory. None does so as far as memory needs."
    )
    activation_offloading: bool = option(False, "Hold what checkpointing keeps in main memory, not on the device.")
    max_skipped_steps: int = option(3, "Stop after this many steps in a row that are not finite.", POSITIVE)
    logging_steps: float = option(10, "Log after this many steps, or after this share of them if below 1.")

    padding_free: bool = needless(False, NO_PADDING)
    pad_to_multiple_of: int | str | None = needless("auto", NO_PADDING)
    dataset_num_proc: int | None = needless(None, NO_WORKERS)
    dataloader_num_workers: int = needless(0, NO_WORKERS)
    remove_unused_columns: bool = needless(True, "only the columns that the method uses reach the model")
    eval_accumulation_steps: int | None = needless(None, NO_LOGITS)

    auto_find_batch_size: bool = refused(False, "`max_tokens_per_pack` is found by itself, and keeps the batch.")
    average_tokens_across_devices: bool = refused(True, "Token counts are always those of the whole step.")
    batch_eval_metrics: bool = refused(False, f"{NO_LOGITS.capitalize()}.")
    ddp_static_graph: bool | None = refused(None, "The graph changes from pack to pack.")
    enable_jit_checkpoint: bool = refused(False, "SIGTERM always finishes the step and saves.")
    label_smoothing_factor: float = refused(0.0, "For noisy preferences, use `label_smoothing`.")
    neftune_noise_alpha: float | None = refused(None, "Its noise would depend on how rows are packed.")
    torch_compile: bool = refused(False, "Packs change shape from step to step.")
    use_liger_kernel: bool = refused(False, "The engine has its own chunked head.")

    def __post_init__(self) -> None:
        if not torch.accelerator.is_available():
            self.use_cpu = True  # without it, transformers refuses bf16 and runs several processes unconnected
        if self.bf16 is None:
            wants_fp16 = self.fp16 or os.environ.get("ACCELERATE_MIXED_PRECISION") == "fp16"
            self.bf16 = (
                not (wants_fp16 or self.use_cpu) and torch.cuda.is_available() and torch.cuda.is_bf16_supported(False)
            )
        if self.bf16 and self.use_cpu and not cpu_has_bf16():
            logger.warning("This CPU has no bf16 instructions, so `bf16` will be many times slower than float32.")
        self.checkpoints_as_needed = False
        if self.gradient_checkpointing is None and self.activation_checkpointing is None:
            self.activation_checkpointing = True
            self.checkpoints_as_needed = not (
                self.activation_offloading or vars(self)["activation_checkpointing_kwargs"]
            )
        self.torch_compile |= bool(self.torch_compile_backend or self.torch_compile_mode)
        self._check_declared_options()
        try:
            super().__post_init__()
        except ValueError as error:
            raise InputError(str(error)) from error
        self.validate()

    def validate(self) -> None:
        """Refuse invalid values. Subclasses extend this."""
        self.require("max_length", self.max_length is None or self.max_length > 1, "at least 2, or None")
        self.require(
            "max_tokens_per_pack", self.max_tokens_per_pack is None or self.max_tokens_per_pack > 0, "positive"
        )
        for name in ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"):
            self.require(name, getattr(self, name) > 0, "positive")
        self.require("eval_split", self.eval_split is None or 0 < self.eval_split < 1, "between 0 and 1")
        self.require("learning_rate", self.learning_rate >= 0, "zero or more")
        self.require("num_train_epochs", self.num_train_epochs > 0 or self.max_steps > 0, "positive")
        self.require("max_steps", self.max_steps != 0, "positive, or -1 to go by epochs")
        for name in ("model_init_kwargs", "processor_init_kwargs"):
            self.require(name, not isinstance(getattr(self, name), str), "a JSON object")
        self.require("output_dir", not Path(self.output_dir).is_file(), "a folder")
        for name in self.report_to:
            self.require_one_of("report_to", tuple(INTEGRATION_TO_CALLBACK), name)
        self.require_one_of("truncation_mode", ("keep_start", "keep_end"))
        self.require_one_of("train_sampling_strategy", ("random", "sequential"))
        steps_in_backward = "lomo" in self.optim.value or "layerwise" in self.optim.value
        self.require("optim", not steps_in_backward, "one that steps after the backward pass, as a step has several")
        check_request(self)
        self._settle_offloading()
        is_sent_early = self.push_to_hub and "checkpoint" in self.hub_strategy.value
        self.require("hub_strategy", not is_sent_early, "end or every_save, as checkpoints would go before their seal")
        if self.accelerator_config.split_batches or self.include_for_metrics:
            name = "include_for_metrics" if self.include_for_metrics else "accelerator_config.split_batches"
            raise InputError(f"`{name}` is not supported. Leave it out.")
        if "selective" in (self.activation_checkpointing_kwargs or {}):
            raise InputError(
                "`selective` checkpointing is not supported. `every_n_layers` trades memory for speed too."
            )

    @property
    def rows_per_step(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps * self.world_size

    def objective(self) -> dict[str, Any]:
        """The optimiser's and the method's own options, less those that only say how to run it."""
        shared = {item.name for item in fields(BaseConfig)} - {*OF_THE_OPTIMISER, "freeze_encoders"}
        own = [item.name for item in fields(self) if not {"needless", "refused"} & item.metadata.keys()]
        values = {name: getattr(self, name) for name in own if name not in shared and not OPERATIONAL.search(name)}
        return {"method": type(self).__name__.removesuffix("Config"), **values}

    def require(self, name: str, holds: bool, what: str) -> None:
        if not holds:
            raise InputError(f"`{name}` must be {what}, not {getattr(self, name)!r}.")

    def refuse_idle(self, is_idle: bool, *names: str) -> None:
        refuse_idle(self, is_idle, "does not apply to this method with these options. Leave it out", *names)

    def require_one_of(self, name: str, choices: tuple[str, ...], item: str | None = None) -> None:
        """`item` is one member of an option that is a list."""
        if (value := item or getattr(self, name)) not in choices:
            raise InputError(
                f"`{name}` must be one of {', '.join(choices)}, not {value!r}.{did_you_mean(str(value), choices)}"
            )

    @classmethod
    def adopt(cls, args: TrainingArguments) -> Self:
        """Take over a config of TRL or transformers."""
        if isinstance(args, cls):
            return args
        known, values = {item.name for item in fields(cls)}, {}
        for item in fields(args):
            value = getattr(args, item.name)
            default = item.default if item.default_factory is MISSING else item.default_factory()
            if item.name in known:
                values[item.name] = value
            elif value != default:
                raise InputError(
                    f"`{item.name}` is set in the {type(args).__name__}, and {cls.__name__} has no such option."
                )
        return cls(**values)

    def _settle_offloading(self) -> None:
        options = vars(self)["activation_checkpointing_kwargs"] or {}
        if self.activation_offloading or options.get("offload"):
            self.require("activation_checkpointing", bool(self.activation_checkpointing), "on to offload activations")
            self.activation_checkpointing_kwargs = options | {"offload": not self.use_cpu}
            if self.use_cpu:
                logger.info("Offloading activations has no effect on a CPU, where they are in main memory already.")

    def _check_declared_options(self) -> None:
        for item in fields(self):
            if (value := getattr(self, item.name)) in (item.default, None):
                continue
            if check := item.metadata.get("check"):
                self.require(item.name, check[0](value), check[1])
            if item.metadata.get("refused"):
                raise InputError(f"`{item.name}` is n{item.metadata['help'][1:]}")
            if item.metadata.get("needless"):
                logger.info(f"`{item.name}` h{item.metadata['help'][1:]}")


def given_once(name: str, argument: Any, args: TrainingArguments | None, field: str) -> Any:
    """What may be a constructor's argument, or be named in the config for the command line's sake."""
    named = getattr(args, field, None)
    if named and argument is not None:
        raise InputError(f"`{name}` is given as an argument, and as `{field}` in the config. Give it once.")
    return named or argument
