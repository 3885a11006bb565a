"""A trainer whose checkpoints are whole or absent, and whose saved model is in one piece."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer
from transformers.integrations import is_deepspeed_zero3_enabled

from trl_ext.errors import logger
from trl_ext.media.processing import tokenizer_of
from trl_ext.models import loading, outputs, stored, weights
from trl_ext.runs import checkpoints, folder
from trl_ext.runs.origin import Origin
from trl_ext.trainers.backends import loading_optimizer, saving_whole


class SavingTrainer(Trainer):
    checkpoint_limit: int | None = None
    saved_step: int | None = None  # that of the last whole checkpoint
    kept_step: int | None = None  # that of the checkpoint which `load_best_model_at_end` has loaded
    origin: Origin | None = None
    _unfinished: Path | None = None

    def save_state(self, checkpoint: Path) -> dict[str, Any]:
        """Called on all processes. Returns what must survive a restart, as JSON values."""
        return {}

    def save_model(self, output_dir: str | None = None, *arguments: Any, **options: Any) -> None:
        target = Path(output_dir or self.args.output_dir)
        is_checkpoint = self.is_in_train and target == self._checkpoint()
        with ExitStack() as stack:
            if is_checkpoint:
                self._begin_checkpoint()
            else:
                stack.enter_context(folder.explaining_write_errors(target))
            # `Trainer` resumes by the names in memory alone. Under ZeRO-3, transformers undoes renamings that it
            # never made, which gives a multimodal model's weights names that no other program reads.
            if is_checkpoint or (is_deepspeed_zero3_enabled() and loading.encoders_of(self.model)):
                self._keep_weight_names(stack)
            self.write_model(target, is_checkpoint, partial(super().save_model, output_dir, *arguments, **options))

    def write_model(self, target: Path, is_checkpoint: bool, write_as_usual: Callable[[], None]) -> None:
        """Called on all processes."""
        has_adapter = loading.has_adapter(self.model)
        measured = self._measure_outputs()
        with saving_whole(self.model_wrapped, self.accelerator) if has_adapter or not is_checkpoint else nullcontext():
            if self.args.should_save:
                for name in (outputs.FILE, stored.BASE_FILE):  # those of a model that this one replaces
                    (target / name).unlink(missing_ok=True)
            if self.args.should_save and (has_adapter or is_checkpoint):
                loading.describe_base(self.model, target, self.origin.describe(target) if self.origin else None)
            write_as_usual()
        if self.args.should_save:
            outputs.write(target, measured, with_checksums=not is_checkpoint)  # a seal has its own
        if self.args.should_save and is_checkpoint and not (target / "tokenizer_config.json").exists():
            self.model.config.save_pretrained(target)  # FSDP writes its shards alone, and an export needs more
            self.processing_class.save_pretrained(target)

    def check_outputs(self, checkpoint: Path) -> None:
        """Call this on all processes, once the checkpoint is loaded."""
        outputs.check(checkpoint, self.model, self._model_to_call(), self.autocast_dtype)

    def _measure_outputs(self) -> dict[str, Any]:
        if not (self.args.should_save or weights.is_partitioned(self.model)):
            return {}
        try:
            tokenizer = tokenizer_of(self.processing_class)
            return outputs.measure(self.model, self._model_to_call(), tokenizer, self.autocast_dtype)
        except (RuntimeError, ValueError) as error:  # the weights matter more
            logger.warning(f"The model is saved without test outputs, so loading cannot check it: {error}")
            return {}

    def _model_to_call(self) -> Any:
        """DDP's wrapper would wait for the other processes, which need not save."""
        return self.model_wrapped if weights.is_partitioned(self.model) else self.model

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        if self.is_deepspeed_enabled:
            return None
        if self.accelerator.mixed_precision in ("bf16", "fp16"):
            return torch.bfloat16 if self.accelerator.mixed_precision == "bf16" else torch.float16
        # Frozen half-precision weights beside float32 trainable ones can only run together under autocast.
        dtypes = {parameter.dtype for parameter in self.model.parameters()}
        return next(iter(dtypes & {torch.bfloat16, torch.float16}), None) if torch.float32 in dtypes else None

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with loading_optimizer(self.optimizer, self.accelerator):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_best_model(self) -> None:
        best = Path(self.state.best_model_checkpoint)
        checkpoints.verify(best)
        self.kept_step = checkpoints.step_of(best)
        if stored.adapter_folder(best) == best or self.is_deepspeed_enabled or self.is_fsdp_enabled:
            super()._load_best_model()
        else:  # `Trainer` looks only for an adapter named `default`
            self.model.load_adapter(stored.adapter_folder(best), loading.active_adapter(self.model), is_trainable=True)
        self.check_outputs(best)

    def create_model_card(self, dataset_name: str | None = None, **options: Any) -> None:
        """Takes TRL's `dataset_name` as well."""
        super().create_model_card(**({"dataset": dataset_name} if dataset_name else {}) | options)

    @contextmanager
    def checkpointing(self) -> Iterator[None]:
        """The context for training. `Trainer` would delete old checkpoints before the new one is sealed."""
        self.checkpoint_limit, self.args.save_total_limit = self.args.save_total_limit, None
        try:
            yield
        except Exception as error:
            if self._unfinished is None or not folder.is_write_error(error):
                raise
            message = folder.cannot_write(self._unfinished, error)
            checkpoints.discard(self._unfinished)
            whole = f" checkpoint-{self.saved_step} is whole: make room, and resume from it." if self.saved_step else ""
            raise OSError(message + whole) from error
        finally:
            self.args.save_total_limit, self._unfinished = self.checkpoint_limit, None

    @property
    def can_save_a_new_step(self) -> bool:
        """Not if saving is what has failed, or the weights are by now those of an earlier step."""
        return self._unfinished is None and self.kept_step is None and self.state.global_step != self.saved_step

    def save_checkpoint(self) -> None:
        """Outside `Trainer`'s own schedule. All processes call this together."""
        self._save_checkpoint(self.model_wrapped, None)
        self.seal_checkpoint()

    def seal_checkpoint(self) -> None:
        checkpoint = self._checkpoint()
        state = self.save_state(checkpoint)
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            checkpoints.seal(checkpoint, {"weights_only": self.args.save_only_model, **state})
        self.saved_step, self._unfinished = self.state.global_step, None
        if self.args.should_save:
            checkpoints.rotate(checkpoint, self.checkpoint_limit, self.state.best_model_checkpoint)
        self.accelerator.wait_for_everyone()  # a launcher ends all processes as soon as one of them stops

    def _checkpoint(self) -> Path:
        return Path(self.args.output_dir) / f"checkpoint-{self.state.global_step}"

    def _begin_checkpoint(self) -> None:
        self._unfinished = self._checkpoint()
        if self.args.should_save:
            checkpoints.discard(self._unfinished)  # a killed run may have left it, or one that got further
        self.accelerator.wait_for_everyone()

    def _keep_weight_names(self, stack: ExitStack) -> None:
        if isinstance(self.model, PreTrainedModel):
            self.model.save_pretrained = partial(self.model.save_pretrained, save_original_format=False)
            stack.callback(delattr, self.model, "save_pretrained")
