"""Where drafts come from. A source reads what is local when it is made, and calls the teacher in `samples`."""

from collections.abc import Iterator
from typing import Protocol

from trl_ext.synthesis.config import SynthConfig
from trl_ext.synthesis.job import Job
from trl_ext.synthesis.progress import Notes
from trl_ext.synthesis.sample import Sample
from trl_ext.synthesis.sources.distillation import Distillation
from trl_ext.synthesis.sources.documents import Documents
from trl_ext.synthesis.sources.hub import Hub
from trl_ext.synthesis.sources.images import Images


class DraftSource(Protocol):
    other_calls: int  # calls to the teacher besides the one for each draft

    def samples(self, job: Job) -> Iterator[Sample]: ...


def source_of(config: SynthConfig, notes: Notes) -> DraftSource:
    if config.documents:
        return Documents(config, notes)
    if config.images:
        return Images(config, notes)
    return Hub(config, notes) if config.hub_datasets or config.hub_search else Distillation(config)
