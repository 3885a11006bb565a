"""All that a job can name, for the page's lists."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trl_ext.server.products import LAYOUTS, layouts_of, makes_a_model, models_of
from trl_ext.server.schemas import Entry
from trl_ext.server.store import UNFINISHED, JobRecord, Upload

ROWS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet", ".arrow", ".jsonl.gz", ".json.gz", ".csv.gz")
ENDINGS = {
    "data": (*ROWS, ".txt", ".md"),
    "documents": (".txt", ".md", ".markdown", ".rst", ".pdf", ".docx", ".html", ".htm"),
    "images": (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".pdf"),
    "template": (".jinja",),
}
DEEPEST, MOST_IN_A_FOLDER = 3, 200  # in `inputs`, which may hold a whole corpus


def entries_of(jobs: list[JobRecord], uploads: list[Upload], root: Path) -> list[Entry]:
    """`jobs` come oldest first, and are listed newest first."""
    uploaded = [
        Entry(path=it.path, name=it.name, detail=f"uploaded {it.created[:10]}", serves_as=_uses(it.path))
        for it in uploads
    ]
    return [*uploaded, *(entry for job in jobs[::-1] for entry in _made_by(job, root)), *_inputs(root / "inputs", root)]


def _uses(*names: str) -> list[Any]:
    return [use for use, endings in ENDINGS.items() if any(name.lower().endswith(endings) for name in names)]


def _made_by(job: JobRecord, root: Path) -> Iterator[Entry]:
    detail = f"{job.method or job.kind}, {job.created[:10] if job.status == 'completed' else job.status}"
    if job.kind == "synth":
        for layout in layouts_of(job, root):
            name = f"{job.title}: {LAYOUTS[layout]}"
            yield Entry(path=f"{job.output}/{layout}", name=name, detail=detail, serves_as=["data"])
    elif job.status in UNFINISHED and makes_a_model(job):
        yield Entry(path=job.output, name=job.title, detail=detail, serves_as=["model"])
    for model in models_of(job, root):
        name = ": ".join(filter(None, [job.title, model.label]))
        yield Entry(path=model.path, name=name, detail=detail, serves_as=["model"])


def _inputs(folder: Path, root: Path) -> Iterator[Entry]:
    for path in _children(folder):
        within = [child.name for child in _children(path)]
        is_model = any((path / name).exists() for name in ("config.json", "adapter_config.json")) if within else False
        uses: list[Any] = ["model"] if is_model else _uses(*within or [path.name])
        if uses:
            name = path.relative_to(root / "inputs").as_posix()
            yield Entry(path=f"inputs/{name}", name=name, detail="on the server", serves_as=uses)
        if within and not is_model and len(path.relative_to(root).parts) <= DEEPEST:
            yield from _inputs(path, root)


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))[:MOST_IN_A_FOLDER]
    except OSError:  # it is a file, or closed to the server
        return []
