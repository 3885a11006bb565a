"""Cut text into passages, and rank them."""

import re
from collections.abc import Iterator

from trl_ext.errors import import_extra
from trl_ext.synthesis.terms import terms_of

# Where a text is best cut: paragraphs, sentences, lines, words.
BREAKS = [
    re.compile(pattern) for pattern in (r"\n\n", r"[.!?]\s|[\u3002\uff01\uff1f\u0964]", r"\n", r"\s|[\uff0c\u3001]")
]


def chunks(text: str, size: int, overlap: int) -> Iterator[str]:
    """Cut `text` into passages of at most `size` characters. Each repeats up to `overlap` of the one before."""
    start = 0
    while len(text) - start > size:
        end = _breaks(text, start + size // 2, start + size, otherwise=start + size)[-1]
        yield text[start:end].strip()
        start = _breaks(text, end - overlap, end - overlap // 4 - 1, otherwise=end - overlap)[0]
    yield text[start:].strip()


def _breaks(text: str, start: int, end: int, otherwise: int) -> list[int]:
    """The positions of the best kind of break between `start` and `end`, or `[otherwise]` if there is none."""
    places = ([match.end() for match in kind.finditer(text, start, end)] for kind in BREAKS)
    return next(filter(None, places), [otherwise])


def best_first(passages: list[str], query: str) -> list[int]:
    """The passages' indices, ranked by BM25. Passages of equal score stay in order."""
    index = import_extra("bm25s", "synthesis").BM25()
    index.index(list(map(terms_of, passages)), show_progress=False)
    terms = terms_of(query)
    scores = index.get_scores(terms).tolist() if terms else [0] * len(passages)
    return sorted(range(len(passages)), key=lambda number: -scores[number])
