"""The text of documents. Each reader gives pages, as samples that have a passage and no question yet."""

import re
import unicodedata
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trl_ext.data.files import Hints, limits, read_file
from trl_ext.data.files.text import check_encoding, open_text
from trl_ext.data.problems import RowError
from trl_ext.errors import import_extra
from trl_ext.synthesis.drafting import BLANK
from trl_ext.synthesis.progress import Notes
from trl_ext.synthesis.replies import whole_characters
from trl_ext.synthesis.sample import Sample
from trl_ext.synthesis.sources.files import Unreadable

UNPRINTED = r"\x1b\[[\d;]*m|[\x00\x02\ufffe\ufeff\xad]"  # includes PDFium's marks for a line-break hyphen
UNSEEN_TAGS = ["script", "style", "template", "noscript", "nav", "head", "svg"]
BLOCK_TAGS = re.compile("^(p|div|section|article|pre|blockquote|table|ul|ol|h[1-6])$")


def open_pdf(path: Path) -> Any:
    pdfium = import_extra("pypdfium2", "synthesis")
    try:
        return closing(pdfium.PdfDocument(path))
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise Unreadable("it is encrypted. Save a copy without a password") from None
        raise


def tidy(text: str) -> str:
    text = re.sub(UNPRINTED, "", re.sub("\r\n?", "\n", text)).replace("\xa0", " ")
    text = re.sub("[\ufb00-\ufb06]", lambda ligature: unicodedata.normalize("NFKC", ligature[0]), text)
    lines = (line.rstrip() for line in whole_characters(unicodedata.normalize("NFC", text)).split("\n"))
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()


def _page(path: Path, text: str, number: int | None = None) -> Sample:
    if not (text := tidy(text)):
        raise Unreadable("it has no text")
    return replace(BLANK, file=str(path), page=number, passage=text)


def _read_pdf(path: Path, notes: Notes) -> Iterator[Sample]:
    with open_pdf(path) as document:
        texts = {number: tidy(page.get_textpage().get_text_bounded()) for number, page in enumerate(document, 1)}
    if not any(texts.values()):
        raise Unreadable("it has no text, so it may be a scan. Run it through OCR, or give it as `images`")
    if blank := [str(number) for number, text in texts.items() if not text]:
        notes.add(f"Left out the pages of {path} that have no text, and may be scans: {', '.join(blank)}.")
    return (_page(path, text, number) for number, text in texts.items() if text)


def _read_docx(path: Path, _: Notes) -> Iterator[Sample]:
    def text_of(block: Any) -> str:
        if not hasattr(block, "rows"):
            return block.text
        return "\n".join(" | ".join(cell.text for cell in row.cells) for row in block.rows)

    docx = import_extra("docx", "synthesis")
    with path.open("rb") as file:
        if file.read(4) == b"\xd0\xcf\x11\xe0":
            raise Unreadable("it is encrypted, or an old .doc file. Save a plain .docx copy")
    with zipfile.ZipFile(path) as archive:
        limits.check_unpacked_xml(path, sum(entry.file_size for entry in archive.infolist()))
    yield _page(path, "\n\n".join(map(text_of, docx.Document(str(path)).iter_inner_content())))


def _read_html(path: Path, _: Notes, encoding: str | None) -> Iterator[Sample]:
    markup: str | bytes = path.read_bytes()  # a page usually declares its encoding
    if encoding:
        with open_text(path, Hints(frozenset(), encoding=encoding)) as file:
            markup = file.read()
    soup = import_extra("bs4", "synthesis").BeautifulSoup(markup, "html.parser")
    for tag in soup(UNSEEN_TAGS):
        tag.extract()
    for text in soup(string=True):
        if type(text).__name__ == "NavigableString" and not text.find_parent("pre"):
            text.replace_with(re.sub(r"\s+", " ", text))
    for tag in soup(BLOCK_TAGS):
        tag.insert_after("\n\n")
    # An end tag may be left out, so the gap goes where the next part starts.
    for names, gap in ((BLOCK_TAGS, "\n\n"), (["br", "li", "tr", "dt", "dd"], "\n"), (["td", "th"], " | ")):
        for tag in soup(names):
            tag.insert_before(gap)
    yield _page(path, re.sub(r"(?m)^ +\| +|^ (?=\S)", "", soup.get_text()))


def _read_text(path: Path, _: Notes, encoding: str | None) -> Iterator[Sample]:
    with open_text(path, Hints(frozenset(), encoding=encoding)) as file:
        yield _page(path, file.read())


def _read_passages(path: Path, notes: Notes, encoding: str | None) -> Iterator[Sample]:
    number = 0
    for number, row in enumerate(read_file(path, Hints(frozenset({"text"}), encoding=encoding)), 1):
        if isinstance(row, dict) and isinstance(row.get("text"), str) and tidy(row["text"]):
            yield _page(path, row["text"], number)
        else:
            notes.add(f"Left out {path}, row {number}: {row if isinstance(row, RowError) else 'it has no `text`'}.")
    if not number:
        raise Unreadable("it has no text")


def readers(encoding: str | None) -> dict[str, Callable[[Path, Notes], Iterator[Sample]]]:
    if encoding:
        check_encoding(encoding)
    return {
        ".pdf": _read_pdf,
        ".docx": _read_docx,
        **dict.fromkeys((".html", ".htm"), partial(_read_html, encoding=encoding)),
        **dict.fromkeys((".md", ".markdown", ".txt", ".rst"), partial(_read_text, encoding=encoding)),
        ".jsonl": partial(_read_passages, encoding=encoding),
    }
