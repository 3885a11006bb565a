"""Use what a job has made."""

import shutil
import tempfile
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from trl_ext.errors import InputError
from trl_ext.evaluation.conversation import ChatSettings, stream_reply
from trl_ext.evaluation.report import write_report
from trl_ext.generation.local_model import LocalModel
from trl_ext.runs import export
from trl_ext.server.cards import CARD, named_card
from trl_ext.server.refusals import Refusal
from trl_ext.synthesis.export import LAYOUTS


@lru_cache(1)
def _loaded(model: str) -> LocalModel:
    return LocalModel(model)


def chat(model: str, messages: list[dict[str, Any]], write: Callable[[str], None], **settings: Any) -> dict[str, Any]:
    answer = stream_reply(_loaded(model), messages, ChatSettings(**settings), write)
    return {"text": answer.text, "stop_reason": answer.stop_reason}


def report(output: str, title: str) -> str:
    return str(write_report(Path(output), title=title)[0])


def push(
    kind: str, output: str, names: dict[str, str], repo_id: str, private: bool, token: str | None, message: str | None
) -> str:
    """A model goes as a checked export, and synthesised data with its card. `names` are for the card."""
    options: dict[str, Any] = {"commit_message": message}
    if kind == "synth":
        options |= {"repo_type": "dataset", "allow_patterns": [CARD, *(f"{name}/*" for name in (*LAYOUTS, "images"))]}
    with tempfile.TemporaryDirectory(dir=Path(output).parent, prefix=".push-") as scratch:
        folder = Path(scratch, "output")
        try:
            if kind == "train":
                export.export(Path(output), folder)
            else:  # a copy whose card can be changed, and which takes no room
                shutil.copytree(
                    output, folder, copy_function=lambda file, link: Path(link).symlink_to(Path(file).resolve())
                )
        except InputError as error:
            raise Refusal(500, "merge_failed", str(error)) from None
        if (folder / CARD).exists():
            card = named_card(folder / CARD, names)
            (folder / CARD).unlink()
            (folder / CARD).write_bytes(card)
        try:
            return export.push(folder, repo_id, private, token, **options)
        except OSError as error:
            cause: Any = error.__cause__
            is_client_error = isinstance(cause, ValueError) or (
                hasattr(cause, "response") and cause.response.status_code < 500
            )
            raise Refusal(400 if is_client_error else 500, "upload_failed", f"Pushing failed: {cause}") from None
