"""Find out what a run begins with, and save what of it is in no files. All processes call each function together."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list
from transformers import TrainingArguments

from trl_ext.errors import InputError, logger
from trl_ext.models import base_weights, loading, stored, trainable, weights
from trl_ext.models.stored import StoredModel
from trl_ext.runs.folder import explaining_write_errors
from trl_ext.runs.origin import Origin
from trl_ext.runs.record import read_run


@dataclass
class Beginning:
    model: Any
    processing_class: Any
    args: TrainingArguments
    name: str | None  # that it was loaded by, if it has not been trained or in the user's hands since
    options: dict[str, Any]  # that it was loaded with

    def of_new_run(self) -> Origin:
        named = self._named()
        if not loading.has_adapter(self.model):
            return Origin(named, named if named and (self.name or self._is_as_stored()) else None)
        continues = self.name is not None and stored.holds_adapter(Path(self.name))
        base = self._by_first(lambda: StoredModel.of(self.model.name_or_path, self._options)) if continues else named
        is_trusted = self.name and not trainable.rewrites_base(self._adapter)
        if hasattr(self.model, "get_base_model") and not (base and (is_trusted or self._is_as_stored())):
            base = self._keep("base", lambda folder: base_weights.save(self.model, folder))
            logger.info(f"The adapter's base is in no files as it is now, so it is saved in {base.name}.")
        origin = Origin(named, named if continues else base, base)
        self._point_adapter_at(base)
        if continues or self._adapter_changes_nothing():
            return origin
        return replace(origin, start=self._keep("start", lambda folder: self._save_adapter(folder, origin)))

    def of_resumed_run(self, checkpoint: Path, description: dict[str, Any] | None, has_trained: bool) -> Origin:
        """The model may be the one that the run began with, or one that the run has made."""
        name = self.name or self.model.name_or_path
        is_the_runs = has_trained or bool(name and Path(name).resolve().is_relative_to(checkpoint.parent.resolve()))
        if description is None:
            return self._of_format_1(checkpoint, is_the_runs)
        then, now = description["named"], self._named()
        contents = {model["content"] for model in description.values() if model}
        if not is_the_runs and (now.content not in contents if now else then):
            began = f"the weights that `{then['name']}` had then" if then else "a model that was in no files"
            raise _another_model(checkpoint, began, name)
        others = [str(name), str(self.model.name_or_path)]
        origin = self._by_first(lambda: Origin.recorded(description, checkpoint, *others))
        if loading.has_adapter(self.model):
            self._point_adapter_at(origin.base)
        return origin

    def _of_format_1(self, checkpoint: Path, is_the_runs: bool) -> Origin:
        """It knows its model by name alone."""
        then, now = read_run(checkpoint.parent).get("model"), self.model.name_or_path
        if then and not is_the_runs and Path(then).name != Path(now).name:
            raise _another_model(checkpoint, f"`{then}`", now)
        origin = self.of_new_run()
        return replace(origin, named=origin.base, start=None) if is_the_runs else origin

    @property
    def _adapter(self) -> Any:
        return self.model.peft_config[loading.active_adapter(self.model)]

    @property
    def _options(self) -> dict[str, Any]:
        has_revision = loading.has_adapter(self.model) and self._adapter.revision
        return self.options | ({"revision": self._adapter.revision} if has_revision else {})

    def _named(self) -> StoredModel | None:
        return self._by_first(lambda: StoredModel.of(self.name or self.model.name_or_path, self._options))

    def _is_as_stored(self) -> bool:
        def compare() -> bool:
            folder = stored.folder_of(self.model.name_or_path, self._options)
            return base_weights.are_in(self.model, folder or Path(self.args.output_dir, "none"))

        found = compare() if weights.is_partitioned(self.model) or self.args.process_index == 0 else None
        return broadcast_object_list([found])[0]

    def _adapter_changes_nothing(self) -> bool:
        """LoRA starts with a factor of zero. Other kinds are known to be new only if this trainer added them."""
        names = [name for name in weights.trainable_names(self.model) if ".lora_B." in name]
        if not names:
            return self.name is not None
        return not any(values.any() for values in weights.read(self.model, names).values())

    def _point_adapter_at(self, base: StoredModel | None) -> None:
        """For PEFT's own loading, which would also run an initialisation such as PiSSA's on the base again."""
        if base and Path(base.name).name == f"base-{base.content[:8]}":
            self._adapter.base_model_name_or_path, self._adapter.revision = base.name, None
            if trainable.rewrites_base(self._adapter):
                self._adapter.init_lora_weights = True
        else:
            self._adapter.base_model_name_or_path = self.model.name_or_path or None

    def _save_adapter(self, folder: Path | None, origin: Origin) -> None:
        sharded = weights.is_partitioned(self.model)
        tensors = weights.read(self.model, weights.trainable_names(self.model), "cpu") if sharded else None
        if folder:
            self.model.save_pretrained(folder, state_dict=tensors)
            loading.describe_base(self.model, folder, replace(origin, start=origin.base).describe(folder))

    def _keep(self, label: str, save: Callable[[Path | None], None]) -> StoredModel:
        """Save into a folder that is named for its content, so that it replaces nothing which another model needs."""
        run, kept = Path(self.args.output_dir), None
        if self.args.process_index == 0:
            with explaining_write_errors(run), tempfile.TemporaryDirectory(dir=run, prefix=f".{label}-") as temporary:
                save(draft := Path(temporary))
                self.processing_class.save_pretrained(draft)
                kept = StoredModel.of(temporary)
                assert kept is not None
                target = run.resolve() / f"{label}-{kept.content[:8]}"
                target.mkdir(exist_ok=True)
                for file in list(draft.iterdir()):
                    if not (file.is_dir() and (target / file.name).exists()):
                        file.replace(target / file.name)
                kept = replace(kept, name=str(target))
        elif weights.is_partitioned(self.model):
            save(None)
        return broadcast_object_list([kept])[0]

    def _by_first(self, work: Callable[[], Any]) -> Any:
        return broadcast_object_list([work() if self.args.process_index == 0 else None])[0]


def _another_model(checkpoint: Path, began: str, name: str) -> InputError:
    return InputError(
        f"The run of {checkpoint} began with {began}, and {f'`{name}`' if name else 'this'} is another model. "
        "Resume with the same one, or choose another `output_dir`."
    )
