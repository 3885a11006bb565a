"""Turn the files that a command writes into events. Its log is never read for them."""

from pathlib import Path
from typing import Any

from trl_ext.evaluation.stored import ROWS, read_comparison, read_evaluation
from trl_ext.runs.files import read_versioned, write_versioned
from trl_ext.runs.record import read_run
from trl_ext.server.events import EventWriter, lines_after

PROGRESS, FORMAT_VERSION = "progress.json", 1


class Watcher:
    def __init__(self, folder: Path, events: EventWriter) -> None:
        self._folder, self._output, self._events = folder, folder / "output", events
        self._offsets: dict[tuple[Path, int], int] = {}
        self._step, self._last = 0, dict[str, Any]()

    def poll(self) -> None:
        for path in [*self._output.glob("metrics.jsonl"), *sorted(self._output.glob("runs/*/metrics.jsonl"))]:
            file = path, path.stat().st_ino  # a resumed run replaces the file, so the inode is part of the key
            while lines := lines_after(path, self._offsets.get(file, 0)):
                for _, line in lines:
                    self._events.write_metrics(
                        line if path.parent == self._output else line | {"run": path.parent.name}
                    )
                self._offsets[file], self._step = lines[-1][0], lines[-1][1].get("step", 0)
        if (progress := self._progress()) != self._last:
            self._last = progress
            write_versioned(self._folder / PROGRESS, FORMAT_VERSION, {"progress": progress})
            self._events.write("progress", progress)

    def _progress(self) -> dict[str, Any]:
        if run := read_run(self._output):
            return {"done": max(self._step, run["step"]), "total": run.get("max_steps"), "unit": "steps"}
        if comparison := read_comparison(self._output):
            statuses = [run["status"] for run in comparison["runs"]]
            done = len(statuses) - statuses.count("waiting") - statuses.count("training")
            return {"done": done, "total": len(statuses), "unit": "runs"}
        if evaluation := read_evaluation(self._output):
            done = (self._output / ROWS).read_bytes().count(b"\n")
            return {"done": done, "total": evaluation["rows"], "unit": "rows"}
        if synthesis := read_versioned(self._output / "synthesis.json", FORMAT_VERSION):
            progress = {"done": synthesis["settled"], "total": synthesis["rows"], "unit": "rows"}
            progress["tokens"] = synthesis["input_tokens"] + synthesis["output_tokens"]
            return progress | {name: synthesis[name] for name in ("seconds", "seconds_left", "stages")}
        return {}


def read_progress(folder: Path) -> dict[str, Any] | None:
    return read_versioned(folder / PROGRESS, FORMAT_VERSION).get("progress")
