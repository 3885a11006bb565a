"""Stored benchmark results as tables and in words. This needs no lm-eval."""

from typing import Any

from trl_ext.evaluation.measures import Figure, describe_all, describe_row, measure_of


def benchmark_table(record: dict[str, Any], parts: bool = False) -> list[list[str]]:
    """The tasks and groups that were asked for, or else the groups' `parts`. Empty if there are none."""
    rows = [
        [it["task"], it["metric"], _shots(it), *describe_row(it)] for it in record["figures"] if it["is_part"] == parts
    ]
    table = [["Benchmark", "Metric", "Shots", "Model", "Base", "Change", "Documents"], *rows] if rows else []
    return table if record["base"] else [[*row[:4], row[6]] for row in table]


def benchmark_warnings(record: dict[str, Any]) -> list[str]:
    warnings = list(record["warnings"])
    if worse := [it for it in record["figures"] if not it["is_part"] and _moved(it, it["sign"]) < 0]:
        losses = "; ".join(f"{it['task']} {_from_to(it['metric'], it)}" for it in worse)
        warnings.append(f"It has forgotten some of what its base could do: {losses}.")
    if bare := {it["metric"]: None for it in record["figures"] if it["low"] is None and it["rows"] > 1}:
        warnings.append(
            f"There is no interval for {', '.join(f'`{name}`' for name in bare)}, which lm-eval does not compute as a "
            "mean over documents. A change there may be noise."
        )
    if limit := record["settings"]["task_limit"]:
        warnings.append(f"Each task was cut to its first {limit:,} documents, so do not compare with published scores.")
    return warnings


def balance(evaluation: dict[str, Any], record: dict[str, Any]) -> list[dict[str, Any]]:
    """The change on the user's rows, and that on the benchmarks: a heading, a verdict and lines for each."""
    measures = evaluation.get("measures", {}).items()
    own = [(name, _against_base(name, it), measure_of(name).sign) for name, it in measures]
    standard = [(f"{it['task']} {it['metric']}", it, it["sign"]) for it in record["figures"] if not it["is_part"]]
    sides = _side("On your task", own), _side("On the benchmarks", standard)
    return [side for side in sides if side["lines"]]


def _against_base(name: str, figure: Figure) -> Figure:
    """A win rate has no figure for the base, which would tie with itself."""
    if name != "win_rate" or figure["low"] is None:
        return figure
    change = {"mean": figure["mean"] - 0.5, "within_noise": figure["low"] <= 0.5 <= figure["high"]}
    return figure | {"base": {"mean": 0.5}, "change": change}


def _side(heading: str, figures: list[tuple[str, Figure, int]]) -> dict[str, Any]:
    lines = [
        {"text": _from_to(name, figure), "moved": _moved(figure, sign), "is_tested": _is_tested(figure)}
        for name, figure, sign in figures
        if sign and figure.get("change", {}).get("mean") is not None
    ]
    moves = {line["moved"] for line in lines} - {0}
    verdict = "mixed" if len(moves) > 1 else "better" if 1 in moves else "worse" if moves else "no clear change"
    return {"heading": heading, "verdict": verdict, "lines": lines}


def _is_tested(figure: Figure) -> bool:
    return figure.get("change", {}).get("within_noise") is not None


def _moved(figure: Figure, sign: int) -> int:
    """1 if the model is better than its base by more than chance, -1 if it is worse, and otherwise 0."""
    if not _is_tested(figure) or figure["change"]["within_noise"]:
        return 0
    return sign if figure["change"]["mean"] > 0 else -sign


def _from_to(name: str, figure: Figure) -> str:
    before, after = describe_all([figure["base"], figure], intervals=False)
    return f"{name} went from {before} to {after}"


def _shots(figure: Figure) -> str:
    return "several" if figure["shots"] is None else str(figure["shots"])
