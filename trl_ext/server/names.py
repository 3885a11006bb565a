"""What people call the things that the workspace keeps under ids."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from trl_ext.server.store import JobRecord, Upload

PATH = r"uploads/[0-9a-f]{12}(?:\.[a-z]+)+|jobs/[0-9a-f]{12}/output"


class Names:
    def __init__(self, jobs: list[JobRecord], uploads: list[Upload], root: Path) -> None:
        self.by_path = {job.output: job.title for job in jobs} | {upload.path: upload.name for upload in uploads}
        self._jobs = {job.output: job for job in jobs}
        self._pattern = re.compile(f"{re.escape(str(root))}/({PATH})?|({PATH})")

    def put_into(self, text: str, escape: Callable[[str], str] = str) -> str:
        """Replace the workspace's paths in `text` by names."""

        def name(match: re.Match[str]) -> str:
            path = match[1] or match[2] or ""
            return escape(self.by_path.get(path, path))

        return self._pattern.sub(name, text)

    def of(self, path: str) -> str:
        return self.put_into(path).removeprefix("inputs/")

    def words_of(self, job: JobRecord) -> str:
        """What a search for this job may say."""
        inputs = map(self.of, [job.model or "", *job.data])
        return " ".join(
            [job.title, job.id, job.kind, job.method or "", *job.config.get("methods", ()), *inputs]
        ).casefold()

    def file_stem(self, job: JobRecord, part: str) -> str:
        """A name for a download, in the letters that every system and header takes."""
        name = "-".join(re.findall(r"\w+", job.name, re.ASCII))[:80] or f"{job.method or job.kind}-{job.id}"
        return "-".join([name, *re.findall(r"\w+", part, re.ASCII)])

    def for_card(self, job: JobRecord) -> dict[str, str]:
        """The names for what this job's cards know only by the last part of a path. The key "" has the title."""
        names = {Path(path).name: name for path, name in self.by_path.items() if path.startswith("uploads/")}
        trainer = self._jobs.get("/".join((job.model or "").split("/")[:3]), job) if job.kind == "export" else job
        paths = {trainer.model or "", *trainer.data}
        ends = Counter(Path(path).name for path in paths)  # one that two paths share could get the other's name
        made = [path for path in paths if path.startswith("jobs/") and ends[Path(path).name] == 1]
        return names | {Path(path).name: self.of(path) for path in made} | {"": job.title}
