"""Questions on pictures, and on the figures of PDFs."""

import io
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from trl_ext.errors import InputError, import_extra
from trl_ext.synthesis.config import SynthConfig
from trl_ext.synthesis.drafting import BLANK, draft, read_examples, some_of
from trl_ext.synthesis.job import Job
from trl_ext.synthesis.progress import Notes
from trl_ext.synthesis.sample import Sample
from trl_ext.synthesis.sources.files import Unreadable, read_all
from trl_ext.synthesis.sources.formats import open_pdf, tidy

PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
MIN_FIGURE_SIDE, MAX_SIDE = 64, 1568  # pixels
NEARBY = 120  # points above and below a figure, whose text is its context
REQUEST = "Write one question that only the image can answer, and its answer."


class Images:
    other_calls = 0

    def __init__(self, config: SynthConfig, notes: Notes) -> None:
        self._examples, self._folder = read_examples(config), Path(config.output_dir).expanduser()
        readers = dict.fromkeys(PICTURES, self._read_picture) | {".pdf": self._read_figures}
        distinct: dict[str | None, Sample] = {}
        for sample in read_all(config.images, readers, notes, config):
            distinct.setdefault(sample.image, sample)
        self._pictures = list(distinct.values())
        if not distinct:
            raise InputError("\n".join(["The `images` have no picture to draw on.", *notes[:10]]))

    def samples(self, job: Job) -> Iterator[Sample]:
        def ask_about(number: int) -> Sample:
            draw, index = divmod(number, len(self._pictures))
            return draft(job, REQUEST, self._pictures[index], some_of(self._examples, draw), draw)

        return job.map(0, ask_about, range(job.config.rows))

    def _read_picture(self, path: Path, _: Notes) -> Iterator[Sample]:
        with import_extra("PIL.Image", "synthesis").open(path) as picture:
            upright = import_extra("PIL.ImageOps", "synthesis").exif_transpose(picture)
            yield replace(BLANK, file=str(path), image=self._keep(upright, is_photo=picture.format == "JPEG"))

    def _read_figures(self, path: Path, _: Notes) -> Iterator[Sample]:
        kind, figures = import_extra("pypdfium2.raw", "synthesis").FPDF_PAGEOBJ_IMAGE, []
        with open_pdf(path) as document:
            for number, page in enumerate(document, 1):
                for figure in page.get_objects(filter=[kind]):
                    if min(figure.get_px_size()) >= MIN_FIGURE_SIDE:
                        bottom, top = figure.get_bounds()[1::2]
                        text = tidy(page.get_textpage().get_text_bounded(bottom=bottom - NEARBY, top=top + NEARBY))
                        image = self._keep(figure.get_bitmap().to_pil(), is_photo=False)
                        figures.append(replace(BLANK, file=str(path), page=number, passage=text or None, image=image))
        if not figures:
            raise Unreadable("it has no pictures. Drawings made of lines and text are not found")
        return iter(figures)

    def _keep(self, picture: Any, is_photo: bool) -> str:
        """Save a picture under the hash of its content, on white, and no larger than APIs take. Returns its name."""
        picture = picture.convert("RGBA")
        picture.thumbnail((MAX_SIDE, MAX_SIDE))
        flat = import_extra("PIL.Image", "synthesis").new("RGB", picture.size, "white")
        flat.paste(picture, mask=picture)
        data = io.BytesIO()
        kind = "jpeg" if is_photo else "png"
        flat.save(data, kind, quality=92)
        name = f"images/{xxhash.xxh3_64_hexdigest(data.getvalue())}.{kind}"
        (self._folder / "images").mkdir(exist_ok=True)
        (self._folder / name).write_bytes(data.getvalue())
        return name
