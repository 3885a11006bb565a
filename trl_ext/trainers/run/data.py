"""A run's data: prepared once, kept apart from its evaluation data, and loaded in an order that can be resumed."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from trl_ext import together
from trl_ext.data.collation import Collator
from trl_ext.data.encoding import Encoder, EncodingOptions
from trl_ext.data.examples import Reader
from trl_ext.data.held import HeldData
from trl_ext.data.holdout import hold_out
from trl_ext.data.interface import FixedData
from trl_ext.data.mixing import MixedData, MixedStream, Mixture
from trl_ext.data.prepared import describe_encoder, prepare
from trl_ext.data.raw import as_raw
from trl_ext.data.sources import Source, as_source
from trl_ext.data.streams import StreamedData
from trl_ext.data.table import Collate, Rows, Table
from trl_ext.data.token_identity import hash_of_tokens, parts_of
from trl_ext.errors import InputError, logger
from trl_ext.models.loading import add_stop_token
from trl_ext.runs.card import names_of
from trl_ext.runs.held_out_rows import HeldOutPart, write_held_out
from trl_ext.runs.origin import Origin
from trl_ext.runs.trained_rows import TrainedRows
from trl_ext.sequences import Example, sequences_of
from trl_ext.step.loader import Clock, EndlessLoader, EpochClock, FixedLoader, Loader, StreamLoader
from trl_ext.trainers.config import BaseConfig
from trl_ext.trainers.run import held_out, resuming
from trl_ext.trainers.run.stateful import State, Stateful
from trl_ext.trainers.run_config import RunConfig

LEFT_OUT = "trained_rows_left_out"

Prepare = Callable[["TrainingData", Source, bool], Any]


@dataclass(frozen=True)
class DataSpec:
    """How a method reads its rows.

    Args:
        reader: Makes a reader. Each source gets a new one, since a reader may remember the rows that it has read.
        prepare: Given the data, a source and whether that is for training, returns its examples, usually by `encode`.
        in_memory: Keep the examples in memory, where they can hold their rows' other columns, and not in a file.
        holds_out_prompts: Whether a prompt that is trained on is unfit for evaluation.
        is_raw: The rows go to a collator as they are.
    """

    reader: Callable[[], Reader]
    encoder: Encoder
    prepare: Prepare | None = None
    in_memory: bool = False
    holds_out_prompts: bool = True
    is_raw: bool = False


def encoding_for(model_config: Any, args: BaseConfig) -> EncodingOptions:
    """What a language model and the shared options ask of the encoder."""
    return EncodingOptions(
        args.max_length,
        args.truncation_mode,
        vocabulary=model_config.get_text_config(decoder=True).vocab_size,
        encoder_decoder=model_config.is_encoder_decoder,
        system_prompt=args.system_prompt or None,
    )


def _names_training(label: Any) -> bool:
    return not {"train", "training"}.isdisjoint(re.findall("[a-z]+", str(label).lower()))


class TrainingData(Stateful):
    """All processes call each method together.

    Args:
        model: The model to train.
        given: What the user gave as the model, a name or an object. It tells which rows earlier runs trained on.
    """

    def __init__(self, args: RunConfig, spec: DataSpec, model: Any, given: Any) -> None:
        self.args, self.spec, self.encoder = args, spec, spec.encoder
        self.train: Any = None
        self.eval: Any = None  # one data set, or a dict of them
        self.collate: Collate = Collator("sft", self.pad).batch_of
        self.names: list[str] = []  # of the training data, for the model card
        self._model = model
        self._is_accounted_for = held_out.is_accounted_for(given)
        self._trained_before = held_out.trained_before(given)
        self.trained_rows = TrainedRows()
        self.trained_rows.update(self._trained_before)
        self._held_out: list[HeldOutPart] = []
        self._prepared: list[Any] = []
        self._given: dict[int, Any] = {}  # what each prepared data set was made from, by its id
        self._evaluation_sets: dict[int, held_out.EvaluationSet] = {}  # by the id of each one's prepared data

    # Preparing

    def load(self, train_dataset: Any, eval_dataset: Any) -> None:
        if train_dataset is not None:
            self.names = names_of(train_dataset)
            if isinstance(train_dataset, str | Path) and not self.spec.is_raw:
                train_dataset = as_source(train_dataset, "train_dataset")
            if self.args.eval_split:
                train_dataset, eval_dataset = self._hold_out(train_dataset)
            self.set_train(train_dataset)
        self.eval = self.prepare_eval(eval_dataset, name="eval_dataset")
        if self.args.should_save and not self.spec.is_raw:
            places = self._places_of(eval_dataset, self.eval)
            self._held_out = places or held_out.unread_test_split(train_dataset, self.spec.reader())

    def set_train(self, dataset: Any) -> None:
        dataset = dataset.data if isinstance(dataset, Rows) else dataset
        if dataset is None or self._is_prepared(dataset):
            self.train = dataset
            return
        self.train = self.prepare(self._recording(dataset), "train_dataset", is_training=True)
        self._given[id(self.train)] = dataset
        vars(self).pop("_encoding", None)
        if self.is_stream and self.args.max_steps < 0:
            raise InputError("A stream has no length, so set `max_steps`.")
        if self.train.conversational:
            self.stop_at_end_of_turn()
        is_drawn = isinstance(dataset, Mixture) and dataset.weights
        if self._groups_by_length and (self.is_stream or self.spec.is_raw or is_drawn):
            logger.warning("`group_by_length` has no effect, as these rows' lengths are not known ahead.")

    def encode(self, source: Source) -> Any:
        how = StreamedData if source.is_stream else HeldData if self.spec.in_memory else prepare
        return how(source, self.spec.reader(), self.encoder, self.args.skip_bad_rows)

    def prepare(self, dataset: Any, name: str, is_training: bool = False) -> Any:
        if self._is_prepared(dataset):
            return dataset
        data: Any
        if self.spec.is_raw:
            data = as_raw(dataset, name)
        elif isinstance(dataset, Mixture):
            if dataset.weights and not is_training:
                raise InputError("Evaluation takes each row once, so leave out its mixture's weights.")
            parts = {part: self._prepare_source(source, is_training) for part, source in dataset.sources.items()}
            kind = MixedData if all(isinstance(part, FixedData) for part in parts.values()) else MixedStream
            data = kind(parts, dataset, self.args.seed_of_data, shuffle=self._is_shuffled)
        else:
            data = self._prepare_source(as_source(dataset, name), is_training)
        self._check_processes_agree(data.fingerprint)
        self._prepared.append(data)
        self._given[id(data)] = dataset
        return data

    def prepare_eval(self, dataset: Any, label: str = "", name: str = "the evaluation data") -> Any:
        """Rows that are trained on are left out, unless the `label` of the metrics has the word "train" in it."""
        if isinstance(dataset, dict):
            return {key: self.prepare_eval(part, key, f"{name}[{key!r}]") for key, part in dataset.items()}
        if dataset is None:
            return None
        dataset = dataset.data if isinstance(dataset, Rows) else dataset
        found = self._evaluation_sets.get(id(dataset))
        if found is None:
            can_tell = self.spec.holds_out_prompts and not self.spec.is_raw
            if _names_training(label) or not can_tell or self._is_prepared(dataset):
                return self.prepare(dataset, name)
            source = dataset if isinstance(dataset, Mixture) else as_source(dataset, name)
            found = held_out.EvaluationSet(name, source, self.spec.reader(), self.trained_rows)
        if found.is_stale():
            found.prepared = self.prepare(found.without_trained(), name)
            self._evaluation_sets[id(found.prepared)] = found
            self._given[id(found.prepared)] = None if found.left_out else dataset
        return found.prepared

    def shown(self, data: Any, task: str) -> Any:
        """Prepared data as TRL's trainers show it: tokenised, except for prompts and for a collator's rows."""
        if data is None or isinstance(data, dict):
            return data and {name: self.shown(part, task) for name, part in data.items()}
        given = self._given.get(id(data))
        if self.spec.is_raw or (task == "prompt" and hasattr(given, "column_names")):
            return given
        return Table(data, task) if isinstance(data, FixedData) else Rows(data, task)

    def stop_at_end_of_turn(self) -> None:
        """Have the model's generation end where the chat template ends a turn."""
        if self._model.can_generate() and (end_of_turn := self.encoder.chat.end_of_turn):
            add_stop_token(self._model, self.encoder.tokenizer.convert_tokens_to_ids(end_of_turn))

    def check_same_rows(self, examples: list[Example]) -> None:
        """For the examples of a step that come from a stream or from the user, and so have no fingerprint."""
        if self.args.world_size > 1:
            tokens = b"".join(sequence.identities().tobytes() for sequence in sequences_of(examples))
            self._check_processes_agree(xxhash.xxh3_64_hexdigest(tokens))

    # Loading

    @property
    def is_stream(self) -> bool:
        return not isinstance(self.train, FixedData)

    @property
    def is_all_fixed(self) -> bool:
        """Whether no data set, for training or evaluation, is a stream."""
        return all(isinstance(data, FixedData) for data in (self.train, *self.eval_sets))

    @property
    def eval_sets(self) -> list[Any]:
        if isinstance(self.eval, dict):
            return list(self.eval.values())
        return [] if self.eval is None else [self.eval]

    def train_loader(self, batch_size: int, accumulation: int) -> FixedLoader | EndlessLoader:
        kind: type[FixedLoader | EndlessLoader] = EndlessLoader if self.is_stream else FixedLoader
        seed = self.args.seed_of_data if self._is_shuffled else None
        loader = kind(self.train, batch_size, accumulation, seed, self.args.dataloader_drop_last, collate=self.collate)
        loader.by_length = self._groups_by_length and not self.spec.is_raw
        if isinstance(loader, FixedLoader) and not len(loader):
            raise InputError("The data holds less than one batch, which `dataloader_drop_last` drops.")
        return loader

    def eval_loader(self, dataset: Any) -> Loader:
        data = self.prepare_eval(dataset)
        if data is None:
            raise InputError("There is nothing to evaluate on. Pass an `eval_dataset`.")
        kind = FixedLoader if isinstance(data, FixedData) else StreamLoader
        return kind(data, self.args.per_device_eval_batch_size * self.args.world_size, collate=self.collate)

    def clock(self, steps_per_epoch: int | None) -> Loader:
        """A loader of empty batches, which only makes `Trainer` take steps. It is for methods that generate."""
        sizes = self.train, self.args.rows_per_step, self.args.gradient_accumulation_steps
        return EpochClock(*sizes, steps=steps_per_epoch) if steps_per_epoch else Clock(*sizes)

    # The rows that are trained on

    def left_out(self) -> dict[str, int]:
        """How many rows each evaluation set has lost because they are trained on."""
        return {found.name: found.left_out for found in self._evaluation_sets.values() if found.left_out}

    def left_out_of(self, prepared: Any) -> int:
        found = self._evaluation_sets.get(id(prepared))
        return found.left_out if found else 0

    def note_origin(self, origin: Origin | None) -> None:
        """A model object whose weights are in no files may have been trained on anything."""
        is_as_stored = origin and origin.start and origin.start == origin.named
        if not (self._is_accounted_for or is_as_stored):
            self.trained_rows.has_gaps = True

    def write_trained_rows(self, folder: Path, has_trained: bool) -> None:
        (self.trained_rows if has_trained else self._trained_before).write(folder)
        write_held_out(folder, self._held_out)

    def _places_of(self, given: Any, prepared: Any) -> list[HeldOutPart]:
        """Where `trl-ext eval` will find the evaluation data again."""
        if isinstance(given, dict):
            keys = (key for key in given if not _names_training(key))
            return [place for key in keys for place in self._places_of(given[key], prepared[key])]
        found = self._evaluation_sets.get(id(prepared))
        if found is None and isinstance(given, str | Path | Source | Mixture):
            source = given if isinstance(given, Mixture) else as_source(given, "eval_dataset")
            found = held_out.EvaluationSet("eval_dataset", source, self.spec.reader(), self.trained_rows)
        return found.places() if found else [] if given is None else [HeldOutPart(None)]

    # State

    def describe(self) -> State:
        data = None if self.train is None else {"fingerprint": self.train.fingerprint, **vars(self.train.summary)}
        return {"data": data, LEFT_OUT: self.left_out()}

    def state_dict(self, checkpoint: Path) -> State:
        return {"order": self._order(), "encoding": self._encoding}

    def load_state_dict(self, state: State, checkpoint: Path | None) -> None:
        held_out.remember(self._model, self.trained_rows)
        if checkpoint is None:
            return
        earlier = TrainedRows.read(checkpoint)
        if not self.args.ignore_data_skip:
            if state.get("encoding"):  # format 1 kept none
                resuming.check_encoding(checkpoint, state["encoding"], self._encoding)
            resuming.check_order(checkpoint, state["order"], self._order())
            if self.train is not None and not earlier:  # it kept no record, but was trained on these same rows
                earlier.has_gaps = False
        self.trained_rows.update(earlier)

    @cached_property
    def _encoding(self) -> State:
        tokens = None if self.train is None else hash_of_tokens(self.train)
        return {"tokens": tokens, "settings": describe_encoder(self.encoder)}

    def _order(self) -> State:
        """What decides which rows a step holds."""
        if self.train is None:
            return {"data": "given step by step"}
        parts = parts_of(self.train)
        return {
            "data": self.train.fingerprint,
            "first_rows": [getattr(part, "first_row", None) for part in parts],  # of streams
            "tokens_per_block": getattr(parts[0], "capacity", None),
            "examples": None if self.is_stream else len(self.train),
            **self.args.order_settings(),
        }

    @property
    def pad(self) -> int:
        return self.encoder.tokenizer.pad_token_id or 0

    @property
    def _is_shuffled(self) -> bool:
        return self.args.train_sampling_strategy != "sequential"

    @property
    def _groups_by_length(self) -> bool:
        return self.args.train_sampling_strategy == "group_by_length"

    def _is_prepared(self, dataset: Any) -> bool:
        return any(dataset is known for known in self._prepared)

    def _prepare_source(self, source: Source, is_training: bool) -> Any:
        return self.spec.prepare(self, source, is_training) if self.spec.prepare else self.encode(source)

    def _recording(self, dataset: Any) -> Any:
        """The same rows, which are added to `trained_rows` as they are read."""
        if self.spec.is_raw:
            self.trained_rows.has_gaps = True
            return dataset
        if isinstance(dataset, Mixture):
            return replace(dataset, sources={name: self._recording(part) for name, part in dataset.sources.items()})
        return held_out.recording(as_source(dataset, "train_dataset"), self.spec.reader(), self.trained_rows)

    def _hold_out(self, dataset: Any) -> tuple[Any, Any]:
        if self.spec.is_raw:
            raise InputError("`eval_split` cannot read rows that are for a collator. Use `train_test_split`.")
        sources = dataset.sources if isinstance(dataset, Mixture) else {"": as_source(dataset, "train_dataset")}
        share, seed = self.args.eval_split, self.args.seed_of_data
        assert share is not None
        training, held = hold_out(list(sources.values()), self.spec.reader(), share, seed)
        if not isinstance(dataset, Mixture):
            return training[0], held[0]
        for_training = Mixture(dict(zip(sources, training, strict=True)), dataset.weights, dataset.strategy)
        return for_training, Mixture({name: source for name, source in zip(sources, held, strict=True) if source})

    def _check_processes_agree(self, fingerprint: Any) -> None:
        if self.args.world_size > 1 and any(other != fingerprint for other in together.gather(fingerprint)):
            raise InputError(
                "The processes were given different rows. Give each the whole data set in the same order: "
                "seed any shuffle or split, and do not shard it."
            )
