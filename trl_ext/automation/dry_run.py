"""Check a run's options and all its rows, without loading any weights."""

from dataclasses import replace
from itertools import islice
from typing import Any

from transformers import AutoConfig

from trl_ext.data.encoding import Encoder
from trl_ext.data.examples import Reader
from trl_ext.data.prepared import prepare
from trl_ext.data.sources import Source
from trl_ext.data.streams import StreamedData
from trl_ext.data.summary import DataSummary
from trl_ext.errors import InputError
from trl_ext.media.processing import tokenizer_of
from trl_ext.models.tokenizing import load_tokenizer
from trl_ext.trainers.model_loader import load_options
from trl_ext.trainers.settings import configure, trainer_class
from trl_ext.trainers.setup import processing_class_for, set_up_tokenizer

ROWS_OF_A_STREAM = 1000


def check(method: str, settings: dict[str, Any]) -> dict[str, int]:
    """Refuse or warn of bad rows by the trainer's own rule. Returns counts for `dataset_name`, before any split."""
    trainer = trainer_class(method)
    data, args, model = configure(trainer.config_class, settings)
    if data.is_empty:
        raise InputError("A dry run checks the rows of `--dataset_name`, and there is none.")
    encoder = _encoder(trainer, model.model_name_or_path, args)
    summary = _check_rows(data.load_train(), trainer.reader_for(args), encoder, args)
    if held_out := data.load_eval(args):
        _check_rows(held_out, trainer.reader_for(args), encoder, args)
    return {name: getattr(summary, name) for name in ("rows", "tokens", "scored_tokens", "rows_cut", "tokens_cut")}


def _check_rows(source: Source, reader: Reader, encoder: Encoder, args: Any) -> DataSummary:
    if not source.is_stream:
        return prepare(source, reader, encoder, args.skip_bad_rows).summary
    stream = StreamedData(source, reader, encoder, args.skip_bad_rows)
    for _ in islice(stream, ROWS_OF_A_STREAM):
        pass
    return stream.summary


def _encoder(trainer: Any, model: str, args: Any) -> Encoder:
    loading = load_options(args)
    config = AutoConfig.from_pretrained(model, trust_remote_code=args.trust_remote_code, revision=loading["revision"])
    processing_class = processing_class_for(None, model, config, args, loading, trainer.trains_a_classifier)
    tokenizer = tokenizer_of(processing_class)

    def copy_template(path: str) -> list[int]:
        tokenizer.chat_template = load_tokenizer(path, {}).chat_template
        return []

    options = trainer.encoding_for(args, config)
    if set_up_tokenizer(tokenizer, args, copy_template):  # the model would grow to hold the new tokens
        options = replace(options, vocabulary=None)
    return trainer.encoder_class(processing_class, options)
