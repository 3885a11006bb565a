"""The entries of the GPU race. TRL's best setting is searched for: each change is tried on its fastest so far."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from benchmarks.results import Entry, Result
from benchmarks.work import Race

OURS, TUNED, DEFAULTS = "trl-ext, defaults", "TRL, tuned", "TRL, defaults"
BF16_WEIGHTS = {"model_init_kwargs": {"dtype": "bfloat16"}}
# Flash attention would come from the Hub. TRL would give the cache half of the free memory, which the update needs.
BATCHING = {"auto_switch_to_flash": False, "max_memory_percent": 0.25}

Runs = dict[str, tuple[Entry, Result]]
# Makes an entry from TRL's fastest so far, or `None` where it does not apply.
Change = Callable[[Race, Entry], Entry | None]


def tuned(race: Race, batch_tokens: int) -> Entry:
    """Where the search starts. cuDNN plans attention anew for each shape, which is why TRL would pad to 128 tokens."""
    longest = max(row.longest for row in race.encoded)
    tokens = longest + race.new_tokens if race.is_online else longest * len(race.encoded[0].sequences)
    batch_size = race.examples_per_step
    while batch_size > 1 and batch_size * tokens > batch_tokens:
        batch_size //= 2
    options = BF16_WEIGHTS | {"activation_checkpointing": False, "pad_to_multiple_of": None}
    return Entry("trl", batch_size, options, sorts=True, cudnn_attention=False)


def with_less_memory(entry: Entry) -> Entry | None:
    if entry.batch_size > 1:
        return replace(entry, batch_size=entry.batch_size // 2)
    return None if entry.options["activation_checkpointing"] else _with(entry, activation_checkpointing=True)


def fastest_of_trl(runs: Runs) -> str | None:
    times = {name: result.warm_seconds for name, (entry, result) in runs.items() if entry.library == "trl"}
    return min((name for name in times if times[name]), key=times.get, default=None)


def _with(entry: Entry, **options: Any) -> Entry:
    return replace(entry, options=entry.options | options)


def _continuous_batching(race: Race, entry: Entry, graphs: bool) -> Entry | None:
    config = BATCHING | {"use_cuda_graph": graphs}
    changed = _with(entry, use_transformers_continuous_batching=True, transformers_continuous_batching_config=config)
    return changed if race.is_online else None


def _cudnn(_: Race, entry: Entry) -> Entry:
    return replace(_with(entry, pad_to_multiple_of="auto"), cudnn_attention=True)


def _twice_the_batch(race: Race, entry: Entry) -> Entry | None:
    return replace(entry, batch_size=entry.batch_size * 2) if entry.batch_size < race.examples_per_step else None


def _half_the_batch(_: Race, entry: Entry) -> Entry | None:
    return replace(entry, batch_size=entry.batch_size // 2) if entry.batch_size > 1 else None


def _reference_ahead(race: Race, entry: Entry) -> Entry | None:
    return _with(entry, precompute_ref_log_probs=True) if race.method == "DPO" else None


# A part may run out of time, so those that matter most come first. Compiling takes the longest, and gets what is left.
ENTRIES: dict[str, Change] = {
    OURS: lambda *_: Entry("trl_ext"),
    TUNED: lambda _, entry: entry,
    DEFAULTS: lambda *_: Entry("trl"),
    "TRL, Liger": lambda _, entry: _with(entry, use_liger_kernel=True),
    "TRL, continuous batching in graphs": lambda race, entry: _continuous_batching(race, entry, graphs=True),
    "trl-ext, bf16 weights": lambda *_: Entry("trl_ext", options=BF16_WEIGHTS),
    "TRL, cuDNN": _cudnn,
    "TRL, twice the batch": _twice_the_batch,
    "TRL, twice the batch again": _twice_the_batch,
    "TRL, half the batch": _half_the_batch,
    "TRL, continuous batching": lambda race, entry: _continuous_batching(race, entry, graphs=False),
    "TRL, reference ahead": _reference_ahead,
    "TRL, compiled": lambda _, entry: _with(entry, torch_compile=True, use_liger_kernel=False),
}


def search(race: Race, start: Entry, names: list[str], run: Callable[[str, Entry], Result]) -> None:
    """Call `run` for each of the named entries that applies, and has not been run under another name."""
    tried: list[Entry] = []
    base, base_seconds = start, float("inf")
    for name in names:
        entry = ENTRIES[name](race, base)
        if entry is None or entry in tried:
            continue
        result = run(name, entry)
        while name == TUNED and "OutOfMemory" in (result.failure or "") and with_less_memory(entry):
            tried.append(entry)
            base = entry = with_less_memory(entry)
            cure = "checkpointing" if entry.options["activation_checkpointing"] else f"batch {entry.batch_size}"
            result = run(f"{TUNED}, {cure}", entry)
        tried.append(entry)
        is_tuned = entry.library == "trl" and name != DEFAULTS
        if is_tuned and result.warm_seconds and result.warm_seconds < base_seconds:
            base, base_seconds = entry, result.warm_seconds
