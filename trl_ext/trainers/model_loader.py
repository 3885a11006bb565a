"""Load a run's models, in one precision, and as shards under FSDP."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from accelerate.utils import broadcast_object_list
from transformers import AutoConfig, AutoModelForSequenceClassification

from trl_ext.errors import InputError
from trl_ext.models import loading, trainable, weights
from trl_ext.models.memory import Shape
from trl_ext.trainers import backends
from trl_ext.trainers.config import BaseConfig
from trl_ext.trainers.precision import OF_FORMAT_1, Precision, Wanted
from trl_ext.trainers.room import require_room
from trl_ext.trainers.setup import load_policy

OF_ONE_REPOSITORY = ("revision", "code_revision", "subfolder", "variant")
NOT_OF_THE_CONFIG = ("dtype", "torch_dtype", "quantization_config", "attn_implementation", "config")


def load_options(args: BaseConfig, quantization_config: Any = None) -> dict[str, Any]:
    options = {"trust_remote_code": args.trust_remote_code, **dict(args.model_init_kwargs or {})}  # type: ignore[arg-type]
    if quantization_config is not None:
        if "quantization_config" in options:
            raise InputError("`quantization_config` is also in `model_init_kwargs`. Give it once.")
        options["quantization_config"] = quantization_config
    return options


@dataclass
class ModelLoader:
    """Loads a run's models, in the precision that it chooses for the run. All processes call it together."""

    args: BaseConfig
    model: Any  # a name, or the model itself
    quantization_config: Any
    peft_config: Any
    is_scalar: bool
    optimiser: Any  # its class, if that is known

    def __post_init__(self) -> None:
        self.options = load_options(self.args, self.quantization_config)
        self._reloaders: WeakKeyDictionary[Any, Callable[[str], Any]] = WeakKeyDictionary()
        wanted = self._wanted()
        self.precision = Precision.choose(self.args, wanted)
        require_room(self.args, wanted, self.precision)

    @property
    def name(self) -> str | None:
        return str(self.model) if isinstance(self.model, str | Path) else None

    def load_policy(self, processing_class: Any) -> tuple[Any, Any]:
        """Under FSDP, only the first process has its weights until `shard_policy`."""
        args = self.args
        # Cloning a template adds tokens, and a second load must find them missing again.
        as_given = deepcopy(processing_class) if args.chat_template_path else processing_class
        model, processing_class = self._policy_in(self.precision.dtype, processing_class, backends.loads_hollow(args))
        self._reloaders[model] = lambda dtype: self._policy_in(dtype, as_given, is_hollow=False)[0]
        self.policy = model
        # DeepSpeed keeps its own float32 copy, and FSDP's shards are raised as they are made.
        if self.precision.float32_weights and not (args.deepspeed_plugin or backends.shards_on_loading(args)):
            trainable.raise_trainable_to_float32(model)
        return model, processing_class

    def shard_policy(self, accelerator: Any) -> None:
        backends.shard_policy(self.policy, accelerator, self.args, self.precision.float32_weights)

    def load_frozen(self, name: str, options: dict[str, Any], accelerator: Any, trained: bool = False) -> Any:
        """A second model, such as a teacher. Under FSDP it comes sharded."""
        model = loading.load_model(name, options, trained=trained, is_hollow=backends.loads_hollow(self.args))
        backends.shard_frozen(model, accelerator, self.args)
        return model

    def load_reference(self, name: str, accelerator: Any, is_given: bool = False) -> Any:
        """In the policy's dtype, so that equal weights give equal scores. FSDP casts both as it gathers them."""
        left_out = OF_ONE_REPOSITORY if is_given and name != self.name else ()

        def load(dtype: Any) -> Any:
            options = {key: value for key, value in self._options_in(dtype).items() if key not in left_out}
            return self.load_frozen(name, options, accelerator)

        if backends.wants_fsdp(self.args):
            return load(None)
        model = load(self.precision.dtype or (None if self.precision.float32_weights else self.policy.dtype))
        self._reloaders[model] = load
        return model

    def resume(self, state: dict[str, Any]) -> None:
        """FSDP computes the same whichever dtype its frozen shards have."""
        if not backends.wants_fsdp(self.args):
            self.precision.resume(self.args, state.get("precision", OF_FORMAT_1), self.policy, self._reloaders)

    def base_of_format_1(self) -> str:
        """The hash of an adapter's base, as such checkpoints have it. Their base was loaded in float32."""

        def hash_of(model: Any) -> str:
            return weights.fingerprint(model, weights.trainable_names(model))

        if self.precision.dtype in (None, "float32"):
            return hash_of(self.policy)
        found = hash_of(self._reloaders[self.policy]("float32")) if self.args.process_index == 0 else None
        return broadcast_object_list([found])[0]

    def _options_in(self, dtype: Any) -> dict[str, Any]:
        return self.options if self._asked_dtype or not dtype else self.options | {"dtype": dtype}

    @property
    def _asked_dtype(self) -> Any:
        return self.options.get("dtype") or self.options.get("torch_dtype")

    def _policy_in(self, dtype: str | None, processing_class: Any, is_hollow: bool) -> tuple[Any, Any]:
        options = self._options_in(dtype)
        return load_policy(
            self.model, self.args, options, processing_class, self.peft_config, self.is_scalar, is_hollow
        )

    def _wanted(self) -> Wanted:
        if not isinstance(self.model, str | Path):
            model = self.model
            is_placed = len(set(getattr(model, "hf_device_map", {}).values())) > 1
            has_adapter = self.peft_config is not None or loading.has_adapter(model)
            is_quantised = getattr(model, "is_quantized", False)
            shape = None if is_placed or is_quantised or loading.has_adapter(model) else Shape.of_model(model)
            return Wanted(shape, model.dtype, has_adapter, is_quantised, False, self.optimiser)
        adapter = loading.adapter_in(str(self.model))
        config, shape = self._config_and_shape(adapter)
        dtype = self._asked_dtype
        dtype = dtype.get("", "float32") if isinstance(dtype, dict) else dtype
        if isinstance(dtype, str):  # a name that is none is for `from_pretrained` to refuse
            dtype = getattr(config, "dtype", None) if dtype == "auto" else getattr(torch, dtype, None)
            dtype = dtype if isinstance(dtype, torch.dtype) else torch.float32
        method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
        is_quantised = "quantization_config" in self.options or method not in (None, *loading.UNPACKED)
        adapter = adapter or self.peft_config
        needs_float32_base = is_quantised or trainable.rewrites_base(adapter)
        return Wanted(shape, dtype, adapter is not None, is_quantised, needs_float32_base, self.optimiser)

    def _config_and_shape(self, adapter: Any) -> tuple[Any, Shape | None]:
        name = adapter.base_model_name_or_path if adapter else str(self.model)
        options = loading.options_for_base(adapter, self.options) if adapter else self.options
        options = {key: value for key, value in options.items() if value is not None and key not in NOT_OF_THE_CONFIG}
        with loading.explaining("a model", name), loading.unsharded():
            config = AutoConfig.from_pretrained(name, **options)
            if self.options.get("device_map") or self.options.get("config"):
                return config, None
            loader = AutoModelForSequenceClassification if self.is_scalar else loading.language_model_loader(config)
            return config, Shape.of_config(config, loader, options["trust_remote_code"])
