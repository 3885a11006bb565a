"""Check a run's options and all its rows, without loading any weights."""

from itertools import islice
from typing import Any

from transformers import AutoConfig

from trl_ext.automation.fitting import FOR_AN_AGENT, rows_as
from trl_ext.data.chat import ensure_chat_template
from trl_ext.data.encoding import Encoder, EncodingOptions
from trl_ext.data.examples import Reader, is_conversational
from trl_ext.data.problems import BadRows
from trl_ext.data.sources import Source
from trl_ext.data.summary import DataSummary
from trl_ext.errors import InputError
from trl_ext.media.processing import tokenizer_of
from trl_ext.models import tokenizing
from trl_ext.trainers.settings import configure, trainer_class

ROWS_OF_A_STREAM = 1000


def check(method: str, settings: dict[str, Any]) -> dict[str, int]:
    """Refuse or warn of bad rows by the trainer's own rule. Returns counts for `dataset_name`, before any split."""
    trainer = trainer_class(method)
    data, args, model = configure(trainer.config_class, settings)
    if data.is_empty:
        raise InputError("A dry run checks the rows of `--dataset_name`, and there is none.")
    encoder = _encoder(trainer.encoder_class, model.model_name_or_path, args)
    task = FOR_AN_AGENT if getattr(args, "agent", None) else trainer.task
    summary = _check_rows(data.load_train(), task, encoder, args)
    if held_out := data.load_eval(args):
        _check_rows(held_out, task, encoder, args)
    return {name: getattr(summary, name) for name in ("rows", "tokens", "scored_tokens", "rows_cut", "tokens_cut")}


def _check_rows(source: Source, task: str, encoder: Encoder, args: Any) -> DataSummary:
    def read(bad_rows: BadRows) -> Any:
        if task in ("sft", "text"):
            text_field = getattr(args, "dataset_text_field", "text")
            return Reader(task, text_field, needs_turns=encoder.options.assistant_only_loss).read(source, bad_rows)
        return rows_as(task, source, bad_rows)

    if (first := next(read(BadRows()), None)) and is_conversational(first.values):
        ensure_chat_template(encoder.tokenizer)
    bad_rows, summary = BadRows(args.skip_bad_rows), DataSummary()
    rows = islice(read(bad_rows), ROWS_OF_A_STREAM if source.is_stream else None)
    for _, encoded in encoder.encode_checked(rows, bad_rows):
        summary.add(encoded)
    bad_rows.judge(source.name, summary.rows + bad_rows.count)
    summary.warn(source.name)
    return summary


def _encoder(encoder_class: type[Encoder], model: str, args: Any) -> Encoder:
    loading = {"trust_remote_code": args.trust_remote_code, "revision": args.model_init_kwargs["revision"]}
    config = AutoConfig.from_pretrained(model, **loading)
    processing_class = tokenizing.load_processing_class(model, loading, config, args.processor_init_kwargs)
    if path := args.chat_template_path:
        file = path if path.endswith((".jinja", ".j2")) else tokenizing.template_of_trl(path)
        template = tokenizing.read_chat_template(file) if file else tokenizing.load_tokenizer(path, {}).chat_template
        tokenizer_of(processing_class).chat_template = template
    splits_rows = getattr(args, "packing_strategy", "bfd") != "bfd"
    longest = args.longest_sequence(config) if hasattr(args, "longest_sequence") else args.max_length
    options = EncodingOptions(
        None if splits_rows else longest,
        args.truncation_mode,
        completion_only_loss=getattr(args, "completion_only_loss", None),
        assistant_only_loss=getattr(args, "assistant_only_loss", False),
        encoder_decoder=config.is_encoder_decoder,
        system_prompt=args.system_prompt or None,
    )
    return encoder_class(processing_class, options)
