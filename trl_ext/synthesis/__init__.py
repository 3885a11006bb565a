"""Make training data from documents, images, examples or the description of a task. See docs/synthesis.md."""

from trl_ext.synthesis.config import SynthConfig
from trl_ext.synthesis.job import Job
from trl_ext.synthesis.run import estimate, synthesize
from trl_ext.synthesis.sample import Drop, Sample

__all__ = ["Drop", "Job", "Sample", "SynthConfig", "estimate", "synthesize"]
