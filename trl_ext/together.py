"""Share one process's result or failure with all the others.

Every function here is a collective: all processes must call it. A process that raised alone would leave the others
waiting in their next collective, so a failure in one is raised in all.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from trl_ext.errors import InputError, RewardError
from trl_ext.runtime import Runtime

T = TypeVar("T")


def gather(value: T) -> list[T]:
    """Every process's value, in the order of their ranks."""
    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def on_each(
    runtime: Runtime,
    work: Callable[[], T],
    finish: Callable[[], None] | None = None,
    error_type: type[Exception] = OSError,
) -> list[T]:
    """Run `work` in every process, and return all the results. If it fails in any, all raise the same error.

    Args:
        finish: Runs after `work`, even if that failed, to join the collectives that `work` has left undone.
        error_type: What several processes raise for a failure that is neither an `InputError` nor a `RewardError`.
            A single process raises the original.
    """
    result: Any = None
    error = None
    try:
        result = work()
    except Exception as raised:
        error = raised
    if finish:
        finish()
    if runtime.world_size == 1:
        if error is not None:
            raise error
        return [result]
    outcomes = gather((result, None if error is None else _portable(error, error_type)))
    for _, failure in outcomes:
        if failure is not None:
            # The process that failed raises the copy too, so that all have the same type and the same traceback.
            raise failure from error
    return [result for result, _ in outcomes]


def on_main(
    runtime: Runtime,
    work: Callable[[], T],
    finish: Callable[[], None] | None = None,
    error_type: type[Exception] = OSError,
) -> T:
    """As `on_each`, but only the main process runs `work`, and all get its result."""
    results: list[Any] = on_each(runtime, work if runtime.is_main else lambda: None, finish, error_type)
    return results[0]


def wait_for_all(runtime: Runtime) -> None:
    on_each(runtime, lambda: None)


def _portable(error: Exception, error_type: type[Exception]) -> Exception:
    """A copy that holds only the message, since an arbitrary exception may not survive pickling."""
    for kind in (InputError, RewardError, error_type):
        if isinstance(error, kind):
            return kind(str(error))
    return error_type(f"{type(error).__name__}: {error}")
