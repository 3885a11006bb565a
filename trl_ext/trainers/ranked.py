"""The option `ranked_lists`, with which an example is a list of answers, and what it rules out."""

from typing import TYPE_CHECKING, Any

from trl_ext.errors import InputError
from trl_ext.options import one_of, option

if TYPE_CHECKING:
    from trl_ext.trainers.base import BaseTrainer

BEST_WORST = "best_worst"
MODES = (BEST_WORST, "all_pairs", "lambda", "plackett_luce")


def list_option() -> Any:
    """The field `ranked_lists` of a config."""
    return option(
        BEST_WORST,
        "How a row of scored `completions` trains: best_worst, all_pairs, lambda (LiPO) or plackett_luce.",
        one_of(*MODES),
    )


def check_takes_lists(trainer: "BaseTrainer") -> None:
    if trainer.args.ranked_lists == BEST_WORST:
        return
    hooks = {
        "data_collator": trainer.plain.collation.decides_tokens,
        "compute_loss": trainer.overrides("compute_loss"),
        "compute_loss_func": trainer.compute_loss_func,
        "compute_metrics": trainer.compute_metrics,
        "preprocess_logits_for_metrics": trainer.preprocess_logits_for_metrics,
    }
    if given := [name for name, is_given in hooks.items() if is_given]:
        raise InputError(
            f"`{given[0]}` needs padded batches of pairs, and `ranked_lists` makes none. "
            "Override `batch_loss` or `batch_metrics` instead, or write the pairs out as rows."
        )
    if trainer.args.ranked_lists == "lambda" and trainer.loss.needs.coupling == "step":
        raise InputError(
            "`ranked_lists=lambda` weights each pair's own loss, and this loss compares a step's pairs. "
            "Use `all_pairs`."
        )
