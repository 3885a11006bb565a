"""Report a failure to start vLLM, or to give it new weights."""

from collections.abc import Iterator
from contextlib import contextmanager

from trl_ext.errors import InputError
from trl_ext.generation.interface import GenerationError


@contextmanager
def as_generation_error() -> Iterator[None]:
    """Turn a failure, such as a full disk, into a `GenerationError`, on which the trainer saves a checkpoint."""
    try:
        yield
    except (InputError, GenerationError):
        raise
    except Exception as error:
        raise GenerationError(f"Cannot make vLLM ready to generate: {type(error).__name__}: {error}") from error
