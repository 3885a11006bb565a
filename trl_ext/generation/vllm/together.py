"""Let all processes share the outcome of work that may fail in one of them."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from trl_ext.errors import InputError
from trl_ext.generation.interface import GenerationError

T = TypeVar("T")


def on_each(args: Any, work: Callable[[], T], finish: Callable[[], None] | None = None) -> list[T]:
    """Every process's result. If any fails, all raise its error, as an `InputError` or a `GenerationError`.

    Args:
        finish: Runs the collectives that `work` has left undone in this process.
    """
    result, failure = None, None
    try:
        result = work()
    except (InputError, GenerationError) as error:
        failure = error
    except Exception as error:  # such as a full disk, after which the run is still worth a checkpoint
        failure = GenerationError(f"Cannot make vLLM ready to generate: {type(error).__name__}: {error}")
        failure.__cause__ = error
    if finish:
        finish()
    outcomes: list[Any] = [(result, failure)] * args.world_size
    if args.world_size > 1:
        dist.all_gather_object(outcomes, (result, failure))
    for index, (_, other) in enumerate(outcomes):
        if other:
            raise failure if failure and index == args.process_index else other
    return [result for result, _ in outcomes]


def on_main(args: Any, work: Callable[[], T], finish: Callable[[], None] | None = None) -> T:
    results: list[Any] = on_each(args, work if args.process_index == 0 else lambda: None, finish)
    return results[0]


def wait_for_all(args: Any) -> None:
    on_each(args, lambda: None)
