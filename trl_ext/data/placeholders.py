"""Give a row's images and clips their tokens, as the model's processor would."""

import re
from dataclasses import replace

import numpy as np

from trl_ext.data.chat import MarkedText
from trl_ext.data.problems import RowError
from trl_ext.media.decoding import MediaError
from trl_ext.media.item import MediaItem
from trl_ext.media.processing import MediaProcessor
from trl_ext.sequences import Attachment, TokenSequence

QUOTED = "its text holds the token that stands for an image or a clip; remove that, or give the image or clip"


def check_supported(media: list[MediaItem], processor: MediaProcessor | None) -> None:
    for item in media:
        if processor is None or item.kind not in processor.kinds:
            raise RowError(
                f"it has {item.kind}, which this model or method does not take; use a model with a processor for "
                "that, or remove it"
            )


def expand(texts: list[MarkedText], media: list[MediaItem], processor: MediaProcessor) -> list[MarkedText]:
    """Replace each media tag with the processor's placeholder text, which carries no loss.

    Each text renders the whole conversation or a prefix of it, so it may have fewer tags than there are media.
    """
    pattern = re.compile("|".join(map(re.escape, processor.tags.values())))
    tags = [list(pattern.finditer(text.text)) for text in texts]
    if (found := max(map(len, tags), default=0)) > len(media):
        raise RowError(QUOTED)
    if found < len(media):
        raise RowError(f"the chat template shows {found} of its {len(media)} images or clips; put them in user turns")
    expansions = []
    for number, item in enumerate(media, 1):
        try:
            expansions.append(processor.expand(item)[0])
        except MediaError as error:
            raise RowError(str(error.naming(f"{item.kind} {number}"))) from None
    return [_replaced(text, own, expansions) for text, own in zip(texts, tags, strict=True)]


def locate(sequence: TokenSequence, media: list[MediaItem], processor: MediaProcessor) -> TokenSequence:
    """Attach each media item to the range of placeholder tokens that stands for it."""
    positions, attachments = np.flatnonzero(np.isin(sequence.tokens, processor.placeholders)), []
    for item in media:
        if len(positions):
            own, positions = np.split(positions, [processor.expand(item)[1]])
            attachments.append(Attachment(int(own[0]), int(own[-1]) + 1, item))
    if len(positions):
        raise RowError(QUOTED)
    return replace(sequence, media=tuple(attachments))


def _replaced(marked: MarkedText, tags: list[re.Match[str]], expansions: list[str]) -> MarkedText:
    text, spans = marked.text, marked.spans
    for tag, expansion in reversed(list(zip(tags, expansions, strict=False))):
        first, last = tag.span()
        text, growth = text[:first] + expansion + text[last:], len(expansion) - len(tag[0])
        before = [(start, min(end, first)) for start, end in spans if start < first]
        spans = before + [(max(start, last) + growth, end + growth) for start, end in spans if end > last]
    return MarkedText(text, spans)
