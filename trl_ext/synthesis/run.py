"""A whole run, and what one would cost."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trl_ext.data.convert import new_file, write_rows
from trl_ext.errors import InputError
from trl_ext.redaction import redact_values
from trl_ext.runs.files import write_whole
from trl_ext.runs.folder import check_writable, locked
from trl_ext.synthesis.answers import embedder
from trl_ext.synthesis.calls import Caller, OutOfTokens
from trl_ext.synthesis.card import data_card
from trl_ext.synthesis.config import SynthConfig
from trl_ext.synthesis.export import DROPPED, ROWS, export
from trl_ext.synthesis.job import Job
from trl_ext.synthesis.journal import Journal
from trl_ext.synthesis.models import models_of
from trl_ext.synthesis.outputs import CARD, Outputs
from trl_ext.synthesis.progress import Notes, Progress, read_status, warnings_of
from trl_ext.synthesis.sample import Sample
from trl_ext.synthesis.sources import DraftSource, source_of
from trl_ext.synthesis.stages import stages_of
from trl_ext.synthesis.stages.base import Stage

JOURNAL = "calls.sqlite"


def synthesize(config: SynthConfig) -> dict[str, Any]:
    """Make the data, and return what `synthesis.json` holds. Calls that `output_dir` has saved are not made again."""
    folder, notes = Path(config.output_dir).expanduser(), Notes()
    check_writable(folder)
    with locked(folder):
        earlier = read_status(folder)
        outputs = Outputs(folder, earlier, config)
        stages, models, source = _prepared_stages(config), models_of(config), source_of(config, notes)
        if config.matching == "embedding" and any(stage.compares for stage in stages):
            embedder(config.embedding_model)  # load it now, so that it cannot fail after calls were paid for
        record = {"config": redact_values(vars(config)), "notes": notes, "warnings": []}
        record |= {"files": earlier.get("files", {}), "written": outputs.written}
        progress = Progress(folder, record, config.rows, ["draft", *(stage.name for stage in stages)])
        try:
            progress.save("running")
            with outputs.drafts() as drafts:
                with ExitStack() as stack:
                    kept, dropped = (stack.enter_context(new_file(drafts / name)) for name in (ROWS, DROPPED))
                    journal = stack.enter_context(closing(Journal(folder / JOURNAL)))
                    callers = {
                        role: stack.enter_context(Caller(model, journal, progress, config.token_budget))
                        for role, model in models.items()
                    }
                    job = Job(config, callers, progress, dropped, notes)
                    count = write_rows(kept, (sample.known() for sample in _samples(job, source, stages)))
                if not count and job.is_out_of_tokens and record["files"]:
                    raise InputError(
                        "The `token_budget` is spent, so the earlier rows stay. Raise it to make new ones."
                    )
                files, levels = export(drafts, config)
                status = "completed" if count else "empty"
                if job.is_out_of_tokens:
                    status = "stopped"
                summary = progress.save("running", levels=levels, warnings=warnings_of(status, count, config.rows))
                write_whole(drafts / CARD, data_card(drafts, config, summary | {"files": files}))
                written = outputs.publish(progress)
        except BaseException as error:
            progress.save("stopped" if isinstance(error, KeyboardInterrupt) else "failed")
            raise
        return progress.save(status, files=files, written=written)


def estimate(config: SynthConfig) -> dict[str, Any]:
    """The most calls that each stage makes if every reply can be read. Nothing is called, and nothing is written."""
    notes, stages = Notes(), _prepared_stages(config)
    models_of(config)
    with tempfile.TemporaryDirectory() as scratch:
        source = source_of(replace(config, output_dir=scratch), notes)
    calls = [
        ("draft", config.rows + source.other_calls),
        *((stage.name, config.rows * stage.calls(config)) for stage in stages),
    ]
    total = sum(count for _, count in calls)
    by_stage = [{"name": name, "calls": count} for name, count in calls]
    return {"stages": by_stage, "calls": total, "output_tokens": total * config.max_tokens, "notes": notes}


def _prepared_stages(config: SynthConfig) -> list[Stage]:
    stages = stages_of(config)
    for stage in stages:
        stage.prepare(config)
    return stages


def _samples(job: Job, source: DraftSource, stages: list[Stage]) -> Iterator[Sample]:
    """Rows flow through all stages at once, so memory does not grow with their number."""
    try:
        samples = source.samples(job)
    except OutOfTokens:
        job.is_out_of_tokens, samples = True, iter(())
    for number, stage in enumerate(stages, 1):
        samples = job.map(number, partial(stage, job=job), samples, stage.at_once)
    names = job.config.file_names or {}
    return (replace(sample, file=names[sample.file]) if sample.file in names else sample for sample in samples)
