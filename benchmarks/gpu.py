"""Race the installed TRL on a GPU, with no network. docs/performance.md gives the method."""

import json
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import torch
import tyro

from benchmarks import processes, tables, tuning
from benchmarks.random_models import MACHINE_FILE, MODELS, SMALL_MODELS
from benchmarks.random_rows import WORKLOADS
from benchmarks.results import OUT_OF_TIME, Entry, Result
from benchmarks.running import run_entry
from benchmarks.tuning import ENTRIES, OURS, TUNED, Runs
from benchmarks.work import Race
from benchmarks.workloads import BF16

PARTS = [f"{model}/{workload}" for model in MODELS for workload in WORKLOADS]
SMALL_PARTS = ("dense-full/pairs", "dense-full/text", "dense-full/grpo", "moe-full/dialogues", "hybrid-lora/system")
SMALL_ENTRIES = (OURS, TUNED)
MOST_FOR_AN_ENTRY = 0.4  # of a part's time, so that one that hangs leaves the others theirs
PACKAGES = ("torch", "transformers", "trl", "peft")


@dataclass
class Output:
    """Each file is added to, so that the parts of several commands can share a folder."""

    folder: Path

    def add(self, name: str, text: str) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / name).open("a", encoding="utf-8") as file:
            file.write(text + "\n")

    def report(self, text: str) -> None:
        print(text + "\n", flush=True)
        self.add("report.md", text + "\n")


@dataclass
class Part:
    """One workload on one model."""

    name: str
    race: Race
    target: float
    is_small: bool
    machine: dict[str, Any]
    output: Output
    deadline: float
    most_seconds: float  # for an entry, other than the last
    last_entry: str
    runs: Runs = field(default_factory=dict)

    def run(self, name: str, entry: Entry) -> Result:
        race, left = self.race, self.deadline - time.monotonic()
        if race.is_online and entry.library == "trl":  # a trace of its decoding would take a minute to read
            race = replace(race, rows=race.rows[: -race.rows_per_step], profiles=False)
        if left > 0:
            seconds = left if name == self.last_entry else min(left, self.most_seconds)
            result, log = run_entry(race, entry, seconds=seconds)
        else:
            result, log = Result(failure=OUT_OF_TIME), ""
        self.runs[name] = entry, result
        figures = tables.figures(self.race, [result], self.machine["matmul_rate"])
        about = {"part": self.name, "entry": name, "small": self.is_small, **self.machine, "setting": asdict(entry)}
        self.output.add("results.jsonl", json.dumps(about | asdict(result) | asdict(figures)))
        self.output.add("log.txt", f"==== {self.name}: {name}\n{log}")
        print(f"{self.name}: {name}: {result.failure or f'{result.warm_seconds:.3f} s a step'}", file=sys.stderr)
        return result

    def report(self) -> None:
        rate, best = self.machine["matmul_rate"], tuning.fastest_of_trl(self.runs)
        size = "Small" if self.is_small else "Full size"
        versions = ", ".join(f"{package} {version(package)}" for package in PACKAGES)
        about = f"{size}, on {self.machine['device']} at {rate / 1e12:.3g} TFLOP/s, with {versions}."
        results = {name: [result] for name, (_, result) in self.runs.items()}
        rivals = [name for name, (entry, _) in self.runs.items() if entry.library == "trl"]
        table = tables.race_table(self.race, results, rivals, rate)
        is_judged = "H100" in self.machine["device"] and not self.is_small
        self.output.report("\n\n".join([f"## {self.name}", about, table, verdict(self.runs, self.target, is_judged)]))
        for name, (_, result) in self.runs.items():
            if name in (OURS, best) and result.profile and result.warm_seconds:
                self.output.add("report.md", tables.profile_table(name, result.profile, result.warm_seconds) + "\n")

    @property
    def has_failed(self) -> bool:
        """A setting of TRL's may fail, as long as another is there to compare with."""
        ours = [result for entry, result in self.runs.values() if entry.library == "trl_ext"]
        if any(result.failure not in (None, OUT_OF_TIME) for result in ours):
            return True
        if OURS in self.runs and not self.runs[OURS][1].warm_seconds:
            return True
        return len(ours) < len(self.runs) and tuning.fastest_of_trl(self.runs) is None


def verdict(runs: Runs, target: float, is_judged: bool) -> str:
    """Our defaults against TRL's best."""
    best = tuning.fastest_of_trl(runs)
    if best is None or OURS not in runs or not runs[OURS][1].warm_seconds:
        return "**No ratio**: it needs warm steps of our defaults, and of one of TRL's entries."
    ours, (entry, theirs) = runs[OURS][1], runs[best]
    ratio = theirs.warm_seconds / ours.warm_seconds
    is_met = ratio >= target and ours.gigabytes <= theirs.gigabytes
    outcome = "**met**" if is_met else "**missed**"
    lines = [
        f"Our defaults are **{ratio:.2f}** times as fast as TRL's best, in {ours.gigabytes:.1f} GB against "
        f"{theirs.gigabytes:.1f}. The target is {target} in no more memory, at full size on an H100: "
        f"{outcome if is_judged else 'not judged here'}.",
        f"TRL's best is `{best}`: batch {entry.batch_size}, `{json.dumps(entry.options)}`.",
    ]
    untimed = [name for name, (other, result) in runs.items() if other.library == "trl" and not result.warm_seconds]
    if untimed:
        lines.append(f"These were not timed, and might be faster: {'; '.join(untimed)}.")
    return " ".join(lines)


def matching(patterns: tuple[str, ...], names: list[str]) -> list[str]:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            print(f"Nothing matches {pattern!r}. Choose from: {'; '.join(names)}.", file=sys.stderr)
            sys.exit(2)
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def race_model(
    model_name: str, parts: list[str], entries: list[str], size: str, seconds: float, output: Output
) -> bool:
    """Write the model once, in its first part's time, and run its parts. Returns whether all went well."""
    is_small = size == "small"
    model = (SMALL_MODELS if is_small else MODELS)[model_name]
    deadline, went_well = time.monotonic() + seconds, True
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        command = [sys.executable, "-m", "benchmarks.random_models", model_name, size, "bf16" if BF16 else "float32"]
        ending = processes.run([*command, folder], Path(scratch), seconds=seconds)
        if ending.failure:
            output.add("log.txt", f"==== {model_name}\n{ending.log}")
            output.report(f"## {model_name}\n\nThe model could not be made: **{ending.failure}**. See log.txt.")
            return False
        machine = json.loads((folder / MACHINE_FILE).read_bytes())
        for name in parts:
            workload = WORKLOADS[name.partition("/")[2]]
            race = workload.race(model, str(folder), is_small, BF16)
            most_seconds = MOST_FOR_AN_ENTRY * seconds
            part = Part(name, race, workload.target, is_small, machine, output, deadline, most_seconds, entries[-1])
            tuning.search(race, tuning.tuned(race, model.batch_tokens), entries, part.run)
            part.report()
            went_well &= not part.has_failed
            deadline = time.monotonic() + seconds
    return went_well


def main(
    parts: tuple[str, ...] = (),
    entries: tuple[str, ...] = (),
    size: Literal["small", "full"] | None = None,
    seconds: float = 450,
    output_dir: Path = Path("outputs/bench-gpu"),
) -> None:
    """Print a table for each part. The exit status is 1 if trl-ext failed in one, or all of TRL's entries did.

    Args:
        parts: Patterns such as dense-full/pairs or '*/grpo'. By default all, or five when small.
        entries: Patterns such as 'trl-ext*'. By default all, or two when small.
        size: By default full on a GPU, and small on a CPU.
        seconds: The time for each part, after which its entries are ended.
        output_dir: Where report.md, results.jsonl and log.txt are added to.
    """
    size = size or ("full" if torch.cuda.is_available() else "small")
    chosen_parts = matching(parts or (SMALL_PARTS if size == "small" else ("*",)), PARTS)
    chosen_entries = matching(entries or (SMALL_ENTRIES if size == "small" else ("*",)), list(ENTRIES))
    went_well = True
    for model in MODELS:
        if own := [part for part in chosen_parts if part.startswith(f"{model}/")]:
            went_well &= race_model(model, own, chosen_entries, size, seconds, Output(output_dir))
    print(f"The profiles and all figures are in {output_dir}.", file=sys.stderr)
    sys.exit(0 if went_well else 1)


if __name__ == "__main__":
    tyro.cli(main)
