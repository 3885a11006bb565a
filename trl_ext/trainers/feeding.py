"""A trainer's data: prepared once, and handed to each step whole."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import torch
import xxhash
from accelerate.utils import gather_object
from transformers import TrainingArguments

from trl_ext.data.encoding import Encoder, EncodingOptions
from trl_ext.data.examples import Reader
from trl_ext.data.holdout import hold_out
from trl_ext.data.mixing import MixedData, MixedStream, Mixture
from trl_ext.data.prepared import describe_encoder, prepare
from trl_ext.data.sources import Source, as_source
from trl_ext.data.streams import StreamedData
from trl_ext.data.token_identity import hash_of_tokens, parts_of
from trl_ext.errors import InputError
from trl_ext.models.loading import add_stop_token
from trl_ext.runs.folder import check_writable, explaining_write_errors
from trl_ext.runs.trained_rows import TrainedRows
from trl_ext.sequences import Example, batched, sequences_of
from trl_ext.step.loader import EndlessLoader, FixedLoader, Loader, StreamLoader
from trl_ext.trainers import held_out
from trl_ext.trainers.run import RunTrainer
from trl_ext.trainers.run_config import RunConfig

LEFT_OUT = "trained_rows_left_out"


class DataTrainer(RunTrainer):
    config_class: ClassVar[type[RunConfig]]
    task: ClassVar[str]
    needs_train_dataset: ClassVar[bool] = True
    encoder_class: ClassVar[type[Encoder]] = Encoder

    def holds_out_prompts(self) -> bool:
        """Whether a prompt that is trained on is unfit for evaluation."""
        return True

    def reader(self) -> Reader:
        return Reader(self.task)

    def encoding_options(self) -> EncodingOptions:
        return EncodingOptions(
            self.args.max_length,
            self.args.truncation_mode,
            vocabulary=self.model.config.get_text_config(decoder=True).vocab_size,
            encoder_decoder=self.model.config.is_encoder_decoder,
        )

    def prepare_source(self, source: Source, is_training: bool) -> Any:
        how = StreamedData if source.is_stream else prepare
        return how(source, self.reader(), self.encoder, self.args.skip_bad_rows)

    def prepare_data(self, dataset: Any, name: str, is_training: bool = False) -> Any:
        if any(dataset is known for known in self._prepared):
            return dataset
        if isinstance(dataset, Mixture):
            if dataset.weights and not is_training:
                raise InputError("Evaluation takes each row once, so leave out its mixture's weights.")
            parts = {part: self.prepare_source(source, is_training) for part, source in dataset.sources.items()}
            kind = MixedData if all(hasattr(part, "__len__") for part in parts.values()) else MixedStream
            data = kind(parts, dataset, self.args.seed_of_data, shuffle=self.args.train_sampling_strategy == "random")
        else:
            data = self.prepare_source(as_source(dataset, name), is_training)
        self._check_processes_agree(data.fingerprint)
        self._prepared.append(data)
        return data

    def stop_at_end_of_turn(self) -> None:
        if self.model.can_generate() and (end_of_turn := self.encoder.chat.end_of_turn):
            add_stop_token(self.model, self.encoder.tokenizer.convert_tokens_to_ids(end_of_turn))

    def check_same_rows(self, data: Any, examples: list[Example]) -> None:
        """A stream has no fingerprint, so its rows are compared step by step."""
        if self.args.world_size > 1 and not hasattr(data, "__len__"):
            tokens = b"".join(sequence.identities().tobytes() for sequence in sequences_of(examples))
            self._check_processes_agree(xxhash.xxh3_64_hexdigest(tokens))

    def first_steps(self, count: int) -> list[list[Example]]:
        """The examples of the first steps of the first epoch. Of a stream, only the first step's."""
        loader = self.get_train_dataloader()
        steps = islice(batched(loader, loader.accumulation), count if isinstance(loader, FixedLoader) else 1)
        return [[example for batch in step for example in batch] for step in steps]

    def get_train_dataloader(self) -> Loader:
        args = self.args
        return self.train_loader(args.per_device_train_batch_size * args.world_size, args.gradient_accumulation_steps)

    def train_loader(self, batch_size: int, accumulation: int) -> FixedLoader | EndlessLoader:
        args = self.args
        kind: type[FixedLoader | EndlessLoader] = (
            FixedLoader if hasattr(self.train_dataset, "__len__") else EndlessLoader
        )
        loader = kind(
            self.train_dataset,
            batch_size,
            accumulation,
            self.args.seed_of_data if args.train_sampling_strategy == "random" else None,
            args.dataloader_drop_last,
        )
        if isinstance(loader, FixedLoader) and not len(loader):
            raise InputError("The data holds less than one batch, which `dataloader_drop_last` drops.")
        return loader

    def get_resumed_dataloader(self, dataloader: Loader, num_batches: int) -> Loader:
        return dataloader.skipping(num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Loader:
        data = self._prepare_eval(self._chosen(eval_dataset))
        if data is None:
            raise InputError("There is nothing to evaluate on. Pass an `eval_dataset`.")
        kind = FixedLoader if hasattr(data, "__len__") else StreamLoader
        return kind(data, self.args.per_device_eval_batch_size * self.args.world_size)

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        chosen = self._chosen(eval_dataset)
        if isinstance(chosen, dict):  # `Trainer` comes back here with each of them
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)
        data = self._prepare_eval(chosen, metric_key_prefix)
        metrics = super().evaluate(data, ignore_keys, metric_key_prefix)
        if (found := self._evaluation_sets.get(id(data))) and found.left_out:
            metrics[f"{metric_key_prefix}_{LEFT_OUT}"] = found.left_out
        if self.record and self._left_out():
            self.record.update(**{LEFT_OUT: self._left_out()})
        return metrics

    def get_test_dataloader(self, test_dataset: Any) -> Loader:
        return self.get_eval_dataloader(test_dataset)

    def get_batch_samples(
        self, epoch_iterator: Iterator[list[Example]], num_batches: int, device: Any
    ) -> tuple[list[dict[str, Any]], None]:
        """Hand the whole step to its last micro-batch. The others only keep `Trainer`'s counters right."""
        if self.has_ended():
            return [], None
        batches = list(islice(epoch_iterator, num_batches))
        samples: list[dict[str, Any]] = [{"examples": [], "input_ids": torch.empty(0)} for _ in batches]
        for batch in batches:
            samples[-1]["examples"] += batch
        return samples, None

    def describe_run(self) -> dict[str, Any]:
        data = self.train_dataset
        return super().describe_run() | {
            "data": None if data is None else {"fingerprint": data.fingerprint, **vars(data.summary)},
            LEFT_OUT: self._left_out(),
        }

    def save_model(self, output_dir: str | None = None, *arguments: Any, **options: Any) -> None:
        super().save_model(output_dir, *arguments, **options)
        rows = self.trained_rows if self.state.global_step else self._trained_before
        if self.args.should_save:
            with explaining_write_errors(folder := Path(output_dir or self.args.output_dir)):
                rows.write(folder)

    def save_state(self, checkpoint: Path) -> dict[str, Any]:
        return super().save_state(checkpoint) | {"order": self.data_order(), "encoding": self._encoding}

    def before_training(self, checkpoint: Path | None, state: dict[str, Any]) -> None:
        held_out.remember(self.model, self.trained_rows)
        if checkpoint is None:
            return
        earlier = TrainedRows.read(checkpoint)
        if not self.args.ignore_data_skip:
            self._check_encoding(checkpoint, state.get("encoding"))  # the first release kept none
            self._check_order(checkpoint, state["order"])
            earlier.has_gaps &= bool(earlier)  # if it has no record, it was still trained on these same rows
        self.trained_rows.update(earlier)

    def open_record(self) -> None:
        super().open_record()
        origin = self.origin
        is_as_stored = origin and origin.start and origin.start == origin.named
        if not (self._is_accounted_for or is_as_stored):  # such as with an adapter that the user has loaded
            self.trained_rows.has_gaps = True

    @cached_property
    def _encoding(self) -> dict[str, Any]:
        return {"tokens": hash_of_tokens(self.train_dataset), "settings": describe_encoder(self.encoder)}

    def _check_encoding(self, checkpoint: Path, then: dict[str, Any] | None) -> None:
        """A setting may change if no token does. With the same settings, a template may still write today's date."""
        now = self._encoding
        if then is None or (now["tokens"] and now["tokens"] == then["tokens"]):
            return
        if changed := [name for name, value in now["settings"].items() if then["settings"].get(name, value) != value]:
            raise InputError(
                f"{checkpoint} was trained on other tokens, with another `{'`, `'.join(changed)}`. "
                "Restore that, or start a new run with the checkpoint as the model."
            )

    def _check_order(self, checkpoint: Path, order: dict[str, Any]) -> None:
        for name, now in self.data_order().items():
            if (then := order.get(name, now)) != now:
                is_data = name in ("data", "first_rows")
                difference = "it was trained on other data" if is_data else f"{name} was {then} and is {now}"
                raise InputError(
                    f"Resuming {checkpoint} would repeat or miss rows: {difference}. "
                    "Restore that, or set `ignore_data_skip` to start the data afresh."
                )

    def data_order(self) -> dict[str, Any]:
        """What decides which rows a step holds."""
        args, data = self.args, self.train_dataset
        return {
            "data": data.fingerprint,
            "first_rows": [getattr(part, "first_row", None) for part in parts_of(data)],  # of streams
            "tokens_per_block": getattr(parts_of(data)[0], "capacity", None),
            "examples": len(data) if hasattr(data, "__len__") else None,
            "rows_per_step": args.rows_per_step,
            "seed": self.args.seed_of_data,
            "train_sampling_strategy": args.train_sampling_strategy,
        }

    def _take_config(self, args: TrainingArguments | None, model: Any, train_dataset: Any, eval_dataset: Any) -> None:
        """What can be refused before a model is loaded."""
        if args is None:
            name = Path(model if isinstance(model, str | Path) else model.name_or_path or "").name
            args = self.config_class(f"{name}-{type(self).__name__.removesuffix('Trainer')}".lstrip("-"))
        self.args: Any = self.config_class.adopt(args)
        if train_dataset is None and self.needs_train_dataset:
            raise InputError("`train_dataset` is required.")
        if eval_dataset is not None and self.args.eval_split:
            raise InputError("Give either `eval_split` or an `eval_dataset`.")
        if eval_dataset is None and not self.args.eval_split and self.args.eval_strategy != "no":
            raise InputError("`eval_strategy` is set, but there is no `eval_dataset` or `eval_split`.")
        if self.args.should_save:
            check_writable(Path(self.args.output_dir))
        self._trained_before = held_out.trained_before(model)
        self._is_accounted_for = held_out.is_accounted_for(model)

    def _prepare_all(self, train_dataset: Any, eval_dataset: Any, processing_class: Any) -> tuple[Any, Any]:
        self.encoder = self.encoder_class(processing_class, self.encoding_options())
        self._prepared: list[Any] = []
        self._evaluation_sets: dict[int, held_out.EvaluationSet] = {}  # by the id of each one's prepared data
        self.trained_rows = TrainedRows()
        self.trained_rows.update(self._trained_before)
        if train_dataset is None:
            return None, self._prepare_eval(eval_dataset, name="eval_dataset")
        if self.args.eval_split:
            train_dataset, eval_dataset = self._hold_out(train_dataset)
        data = self.prepare_data(self._noting(train_dataset), "train_dataset", is_training=True)
        if not hasattr(data, "__len__") and self.args.max_steps < 0:
            raise InputError("A stream has no length, so set `max_steps`.")
        if data.conversational:
            self.stop_at_end_of_turn()
        return data, self._prepare_eval(eval_dataset, name="eval_dataset")

    def _noting(self, dataset: Any) -> Any:
        if isinstance(dataset, Mixture):
            return replace(dataset, sources={name: self._noting(part) for name, part in dataset.sources.items()})
        return held_out.noting(as_source(dataset, "train_dataset"), self.reader(), self.trained_rows)

    def _chosen(self, dataset: Any) -> Any:
        if isinstance(dataset, str):
            return self.eval_dataset[dataset]
        return self.eval_dataset if dataset is None else dataset

    def _prepare_eval(self, dataset: Any, label: str = "", name: str = "the evaluation data") -> Any:
        """Without the rows that are trained on, unless `label`, which its metrics bear, says that it holds such."""
        if isinstance(dataset, dict):
            return {key: self._prepare_eval(part, key, f"{name}[{key!r}]") for key, part in dataset.items()}
        if dataset is None:
            return None
        if not (found := self._evaluation_sets.get(id(dataset))):
            is_named_training = not {"train", "training"}.isdisjoint(re.findall("[a-z]+", str(label).lower()))
            if is_named_training or not self.holds_out_prompts() or any(dataset is known for known in self._prepared):
                return self.prepare_data(dataset, name)
            source = dataset if isinstance(dataset, Mixture) else as_source(dataset, name)
            found = held_out.EvaluationSet(name, source, self.reader(), self.trained_rows)
        if found.is_stale():
            found.prepared = self.prepare_data(found.without_trained(), name)
            self._evaluation_sets[id(found.prepared)] = found
        return found.prepared

    def _left_out(self) -> dict[str, int]:
        return {found.name: found.left_out for found in self._evaluation_sets.values() if found.left_out}

    def _hold_out(self, dataset: Any) -> tuple[Any, Any]:
        sources = dataset.sources if isinstance(dataset, Mixture) else {"": as_source(dataset, "train_dataset")}
        training, held = hold_out(list(sources.values()), self.reader(), self.args.eval_split, self.args.seed_of_data)
        if not isinstance(dataset, Mixture):
            return training[0], held[0]
        evaluation = {name: source for name, source in zip(sources, held, strict=True) if source}
        return Mixture(dict(zip(sources, training, strict=True)), dataset.weights, dataset.strategy), Mixture(
            evaluation
        )

    def _check_processes_agree(self, fingerprint: Any) -> None:
        if self.args.world_size > 1 and any(other != fingerprint for other in gather_object([fingerprint])):
            raise InputError(
                "The processes were given different rows. Give each the whole data set in the same order: "
                "seed any shuffle or split, and do not shard it."
            )
