"""One entry of a race, in a process of its own so that its memory, its caches and its failure are its own."""

import logging
import math
import pickle
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import AutoProcessor, TrainerCallback

from benchmarks.ahead import PassesAhead
from benchmarks.profiles import Profiler
from benchmarks.results import Entry, Result, Step
from benchmarks.work import GROUP, WITH_REFERENCE, Race, Row

JOB_FILE, RESULT_FILE = "job.pickle", "result.pickle"


class Clock(TrainerCallback):
    """Times each step, and saves the result after it. Its own work is left out."""

    def __init__(self, race: Race, result: Result, save: Callable[[], None]) -> None:
        self.race, self.result, self.save = race, result, save
        self.passes = PassesAhead(race) if race.method in WITH_REFERENCE and not race.has_images else None
        self._ahead: Counter[int] = Counter()
        self._profiler: Profiler | None = None
        self.restart()

    def restart(self) -> None:
        self._step = Step(0.0)
        self._since = self._generating_since = now()

    def elapsed(self) -> float:
        return now() - self._since

    def digits(self, completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        """A reward that varies. In either library it is called as generation ends, which parts a step in two."""
        self._step.generation = now() - self._generating_since
        self._step.sampled += sum(map(len, completion_ids))
        texts = [completion[0]["content"] for completion in completions]
        return [(1 + sum(map(str.isdigit, text))) / (1 + len(text)) for text in texts]

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._generating_since = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._profiler is None:
            self._end_step()
        else:
            self.result.profile = self._profiler.stop()
        self.save()
        if self.race.profiles and self._profiler is None and len(self.result.steps) == self.race.steps - 1:
            self._profiler = Profiler()
        self.restart()

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if self.result.first_gradient_norm is None:
            self.result.first_gradient_norm = logs.get("grad_norm")

    def _end_step(self) -> None:
        self._step.seconds = self.elapsed()
        if self.passes:
            number = len(self.result.steps)
            for_later = self.passes.take(number)
            self._step.ahead = self._ahead[number] - for_later.total()
            self._ahead.update(for_later)
        self.result.steps.append(self._step)
        self.result.gigabytes = torch.cuda.max_memory_allocated() / 1e9
        self.result.reserved_gigabytes = torch.cuda.max_memory_reserved() / 1e9


class Messages(logging.Handler):
    def __init__(self, messages: list[str]) -> None:
        super().__init__()
        self.messages = messages

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def ordered_rows(race: Race, entry: Entry) -> list[Row]:
    if not entry.sorts:
        return race.rows
    steps = (sorted(race.places(step), key=lambda place: race.encoded[place].longest) for step in range(race.steps))
    return [race.rows[place] for places in steps for place in places]


def settings(race: Race, entry: Entry) -> dict[str, Any]:
    batch_size = min(entry.batch_size, race.examples_per_step)
    common = {
        "bf16": race.bf16,
        "use_cpu": not torch.cuda.is_available(),
        "num_train_epochs": 1,
        "per_device_train_batch_size": batch_size,
        "gradient_accumulation_steps": race.examples_per_step // batch_size,
        "save_strategy": "no",
        "logging_first_step": True,
    }
    if race.is_online:
        own = {"max_completion_length": race.new_tokens, "num_generations": GROUP, "shuffle_dataset": False}
    else:
        own = {"max_length": race.max_length, "train_sampling_strategy": "sequential"}
    return common | own | entry.options


def train(race: Race, entry: Entry, clock: Clock, output_dir: str) -> None:
    from datasets import Dataset, Image, List

    library = import_module(entry.library)
    trainer_class, config_class = (getattr(library, race.method + kind) for kind in ("Trainer", "Config"))
    if find_spec("deepspeed"):
        import_module("deepspeed")  # Accelerate would, inside either constructor, though neither uses it
    torch.backends.cuda.enable_cudnn_sdp(entry.cudnn_attention)
    config = config_class(output_dir, **settings(race, entry))
    others: dict[str, Any] = {"reward_funcs": clock.digits} if race.is_online else {}
    if race.lora_targets:
        others["peft_config"] = import_module("peft").LoraConfig(r=16, target_modules=race.lora_targets)
    dataset = Dataset.from_list(ordered_rows(race, entry))
    if race.has_images:  # as one tile each, since TRL's 34 to a pair would not fit in memory
        dataset = dataset.cast_column("images", List(Image()))
        others["processing_class"] = AutoProcessor.from_pretrained(race.model, do_image_splitting=False)
    with ExitStack() as stack:
        for target, value in entry.patches.items():
            stack.enter_context(mock.patch(target, lambda *_, value=value: value))
        if clock.passes:
            stack.enter_context(clock.passes.watching())
        clock.restart()
        trainer = trainer_class(race.model, args=config, train_dataset=dataset, callbacks=[clock], **others)
        if entry.options.get("packing"):  # a batch now counts blocks, so the same rows need fewer for the same steps
            trainer.args.gradient_accumulation_steps = math.ceil(len(trainer.train_dataset) / race.steps)
        output = trainer.train()
    assert output.global_step == race.steps, f"it made {output.global_step} steps of {race.steps}"
    assert math.isfinite(output.training_loss), f"its loss is {output.training_loss}"
    clock.result.seconds = sum(step.seconds for step in clock.result.steps) + clock.elapsed()
    clock.result.loss = output.training_loss


def main(folder: Path) -> None:
    race, entry = pickle.loads((folder / JOB_FILE).read_bytes())
    # The rows of a race with images cannot be told apart by their tokens, so its warm steps could not be trusted.
    result = Result(warm_up=race.steps if race.has_images else race.warm_up)

    def save() -> None:
        """The process may be ended at any moment."""
        (folder / "unfinished").write_bytes(pickle.dumps(result))
        (folder / "unfinished").replace(folder / RESULT_FILE)

    logging.getLogger("trl_ext").addHandler(Messages(result.messages))
    try:
        train(race, entry, Clock(race, result, save), str(folder / "run"))
    except Exception as error:
        result.failure = f"{type(error).__name__}: {error}".splitlines()[0]
        raise
    finally:
        save()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
