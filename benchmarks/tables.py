"""A race's results as figures, and those as Markdown."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

from benchmarks.profiles import Profile
from benchmarks.results import Result
from benchmarks.work import Race


@dataclass
class Figures:
    """Medians over an entry's runs. What they did not measure is `None`."""

    warm_seconds: float | None
    tokens_a_second: float | None
    warm_share: float | None  # of the matmul rate
    start_up: float | None
    seconds: float | None
    share: float | None
    gigabytes: float
    loss: float | None
    first_gradient_norm: float | None
    generation: float | None
    sampled: float | None


def figures(race: Race, runs: list[Result], rate: float) -> Figures:
    warm = [(number, step) for run in runs for number, step in run.warm_steps.items()]
    whole = [run for run in runs if run.seconds]
    counted = [] if race.has_images else whole
    online = whole if race.is_online else []
    return Figures(
        warm_seconds=_median(step.cost for _, step in warm),
        tokens_a_second=_median(race.tokens(number, step.sampled) / step.cost for number, step in warm),
        warm_share=_median(race.flop(number, step.sampled) / step.cost / rate for number, step in warm),
        start_up=_median(run.steps[0].seconds for run in runs if run.steps),
        seconds=_median(run.seconds for run in whole),
        share=_median(_flop(race, run) / run.seconds / rate for run in counted),
        gigabytes=max(run.gigabytes for run in runs),
        loss=_median(run.loss for run in whole),
        first_gradient_norm=_median(run.first_gradient_norm for run in runs if run.first_gradient_norm is not None),
        generation=_median(sum(step.generation for step in run.steps) for run in online),
        sampled=_median(sum(step.sampled for step in run.steps) for run in online),
    )


def race_table(race: Race, results: dict[str, list[Result]], rivals: Iterable[str], rate: float) -> str:
    """`rivals` names TRL's entries. Failures and trl-ext's messages follow the table."""
    all_figures = {name: figures(race, runs, rate) for name, runs in results.items()}
    best_warm = min(filter(None, (all_figures[name].warm_seconds for name in rivals)), default=None)
    best_whole = min(filter(None, (all_figures[name].seconds for name in rivals)), default=None)
    rows, notes = [], []
    for name, runs in results.items():
        own = all_figures[name]
        warm = [step.cost for run in runs for step in run.warm_steps.values()]
        row = {
            "Entry": name,
            "Warm step, s": _with_range(warm, ".3f"),
            "Against TRL's best": _ratio(best_warm, own.warm_seconds),
            "Tokens a second": _cell(own.tokens_a_second, ",.0f"),
            "Share of matmul rate": _cell(own.warm_share, ".0%"),
            "Peak GB": _cell(own.gigabytes or None, ".1f"),
            "Start-up, s": _cell(own.start_up, ".1f"),
            "In all, s": _with_range([run.seconds for run in runs if run.seconds], ".1f"),
            "In all, against TRL's best": _ratio(best_whole, own.seconds),
            "In all, share": _cell(own.share, ".0%"),
        }
        if race.is_online:
            row |= {"In all, generating, s": _cell(own.generation, ".1f"), "Sampled": _cell(own.sampled, ",.0f")}
        else:
            row |= {"Loss": _cell(own.loss, ".4f"), "First gradient's norm": _cell(own.first_gradient_norm, ".4g")}
        rows.append(row)
        notes += [f"- {name}: **{run.failure}**, after {len(run.steps)} steps" for run in runs if run.failure]
        notes += [f"- {name} said: {message}" for message in dict.fromkeys(runs[0].messages)]
    return "\n\n".join(filter(None, [_table(rows), "\n".join(notes)]))


def profile_table(name: str, profile: Profile, warm_seconds: float) -> str:
    rows = [
        {"Name": f"`{kernel[:110]}`", "ms": f"{seconds * 1000:.1f}", "Calls": str(calls)}
        for kernel, seconds, calls in profile.longest
    ]
    busy = f"{profile.calls:,} calls take {profile.seconds:.3f} s, and a warm step {warm_seconds:.3f} s."
    return f"### A step of {name}\n\n{busy}\n\n{_table(rows)}"


def _table(rows: list[dict[str, str]]) -> str:
    if not rows:
        return ""
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _flop(race: Race, run: Result) -> float:
    return sum(race.flop(number, step.sampled) for number, step in enumerate(run.steps))


def _median(values: Iterable[float]) -> float | None:
    values = list(values)
    return median(values) if values else None


def _cell(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _ratio(best: float | None, own: float | None) -> str:
    return f"{best / own:.2f}" if best and own else ""


def _with_range(values: list[float], form: str) -> str:
    middle = _cell(_median(values), form)
    return f"{middle} ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else middle
