"""Turn checked rows into token sequences."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate, chain, count, groupby, pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np

from trl_ext.data import placeholders, quoting
from trl_ext.data.chat import ChatTemplate, MarkedText
from trl_ext.data.coverage import LOST_TOOLS, Coverage, has_calls
from trl_ext.data.examples import CheckedRow, is_conversational
from trl_ext.data.layouts import Row
from trl_ext.data.lists import each_answer
from trl_ext.data.media_rows import row_media
from trl_ext.data.messages import DETAIL
from trl_ext.data.problems import BadRows, RowError, UnusableRow
from trl_ext.data.prompt_keys import episode_of, joining_episode
from trl_ext.data.shortening import ANSWERS, PARTLY_READ, Shortener
from trl_ext.data.system_prompt import with_system_prompt
from trl_ext.data.tokenised import ANSWER_IDS, is_pair, is_tokenised, without_padding
from trl_ext.media.processing import MediaProcessor, tokenizer_of
from trl_ext.sequences import TokenSequence, batched, common_prefix_length

PROMPT_FIELDS = ("prompt", "tools", "chat_template_kwargs")


@dataclass(frozen=True)
class EncodingOptions:
    max_length: int | None = None
    truncation_mode: str = "keep_start"
    completion_only_loss: bool | None = None
    assistant_only_loss: bool = False
    vocabulary: int | None = None  # the size of the model's
    encoder_decoder: bool = False
    keep_fields: bool = False
    system_prompt: str | None = None


@dataclass
class EncodedRow:
    sequences: list[TokenSequence] = field(default_factory=list)
    uncut_lengths: list[int] = field(default_factory=list)  # too low if `notes` has `PARTLY_READ`
    notes: set[str] = field(default_factory=set)  # things worth telling, which do not stop the row
    where: str = ""
    calls: int = 1  # more for a logged episode

    @property
    def tokens_cut(self) -> int:
        return sum(self.uncut_lengths) - sum(map(len, self.sequences))


class _Draft(NamedTuple):
    """A row that has been rendered and not yet tokenised."""

    row: Row
    texts: list[MarkedText]
    result: EncodedRow | RowError


class Encoder:
    """Renders, tokenises and truncates rows, and marks the tokens that carry loss."""

    cuts_rows: ClassVar[bool] = True

    def __init__(self, processing_class: Any, options: EncodingOptions) -> None:
        self.tokenizer = tokenizer = tokenizer_of(processing_class)
        self.media = MediaProcessor.of(processing_class)
        self.options = options
        self._blanks: dict[int, bool] = {}
        with_special, without = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
        self._bos_tokens = with_special[: with_special.index(without[0])] if without else []
        self._eos = self.find_eos(with_special[len(self._bos_tokens) + len(without) :])

    def find_eos(self, closing: list[int]) -> int | None:
        """The token that ends a plain text. `closing` is what the tokenizer itself puts after a text."""
        return self.tokenizer.eos_token_id

    @cached_property
    def chat(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.media.tags if self.media else None)

    @cached_property
    def _coverage(self) -> Coverage:
        def whole(row: Row) -> list[str]:
            render = self.chat.renderer(row)
            return [render(row.get("prompt", []) + row[name]) for name in ANSWERS if name in row]

        source = str(self.tokenizer.chat_template)
        return Coverage(lambda row: [text.text for text in self.mark(row, set())], whole, source)

    @cached_property
    def _shortener(self) -> Shortener | None:
        limit, keeps_start = self.options.max_length, self.options.truncation_mode == "keep_start"
        return Shortener(self.tokenizer, limit, keeps_start) if limit and self.cuts_rows else None

    def encode(self, rows: list[Row]) -> list[EncodedRow | RowError]:
        """Encode many rows with one call of the tokenizer."""
        drafts = [self._draft(row) for row in rows]
        return self._complete(drafts, self._tokenise(drafts))

    def encode_checked(
        self, rows: Iterable[CheckedRow], bad_rows: BadRows, batch: int = 512
    ) -> Iterator[tuple[CheckedRow, EncodedRow]]:
        """As `encode_each`, but the calls of an episode come as one row, so that they stay in one step."""
        return _joined_by_episode(self.encode_each(rows, bad_rows, batch))

    def encode_each(
        self, rows: Iterable[CheckedRow], bad_rows: BadRows, batch: int = 512, in_full: bool = False
    ) -> Iterator[tuple[CheckedRow, EncodedRow]]:
        """Yield each row with its encoding, and add those that fail to `bad_rows`.

        The tokenizer runs without the GIL, so it works on one batch while the next is read and rendered.
        `in_full` also checks and counts all that `max_length` cuts, however long that takes.
        """
        with ThreadPoolExecutor(1) as pool:

            def start(chunk: list[CheckedRow]) -> tuple[list[CheckedRow], list[_Draft], Future[Any]]:
                drafts = [self._draft(row.values, in_full) for row in chunk]
                return chunk, drafts, pool.submit(self._tokenise, drafts)

            # `pairwise` looks one ahead, so the next batch has been submitted before this one's result is awaited.
            for started, _ in pairwise(chain(map(start, batched(rows, batch)), [None])):
                assert started is not None
                chunk, drafts, tokenised = started
                for row, result in zip(chunk, self._complete(drafts, tokenised.result()), strict=True):
                    if isinstance(result, RowError):
                        bad_rows.add(row.where, result)
                    else:
                        result.where = row.where
                        yield row, result

    def prompt(self, row: Row) -> TokenSequence:
        """A row's `prompt` as it is given to the model for generation, however long it is."""
        row = with_system_prompt(row, self.options.system_prompt)
        if not is_conversational(row):
            return _unscored(self.tokenizer.encode(row["prompt"]))
        row = {name: row[name] for name in PROMPT_FIELDS if name in row}
        (text,) = self._marked(row, set())
        return self._with_media(_unscored(quoting.encode(self.tokenizer, text.text)), row)

    def mark(self, row: Row, notes: set[str]) -> list[MarkedText]:
        """Render a row as one or more texts, with the character ranges that carry loss."""
        if is_tokenised(row):
            return []
        if self.options.assistant_only_loss and not is_conversational(row):
            raise RowError(
                "`assistant_only_loss` needs messages, and this is plain text; `as_chat` makes turns of a prompt and "
                "an answer"
            )
        if self.options.completion_only_loss and "prompt" not in row:
            raise RowError(
                "`completion_only_loss` needs `prompt` and `completion`; for messages use `assistant_only_loss`"
            )
        if self.options.completion_only_loss is False and episode_of(row):
            raise RowError("`completion_only_loss=False` would train each turn again in every later call; leave it out")
        if self.options.encoder_decoder and not isinstance(row.get("prompt"), str):
            raise RowError("an encoder-decoder model needs a plain-text `prompt`")
        answers = [row[name] for name in ("completion", "chosen", "rejected") if name in row]
        if _is_prompt_alone(row):
            prompt = row["prompt"]
            texts = [MarkedText(prompt if isinstance(prompt, str) else self.chat.renderer(row)(prompt, True))]
        elif is_conversational(row):
            texts = self._mark_chat(row, answers, notes)
        elif "text" in row:
            texts = [MarkedText(row["text"], [(0, len(row["text"]))])]
        else:
            prompt = row["prompt"] + (self.tokenizer.eos_token if self.options.encoder_decoder else "")
            start = 0 if self.options.completion_only_loss is False else len(prompt)
            texts = [MarkedText(prompt + answer, [(start, len(prompt + answer))]) for answer in answers]
        return texts

    def _mark_chat(self, row: Row, answers: list[Any], notes: set[str]) -> list[MarkedText]:
        render, options = self.chat.renderer(row), self.options
        prompt = row.get("prompt", [])
        texts = []
        for answer in answers or [row["messages"]]:
            messages = prompt + answer
            first = 0 if options.completion_only_loss is False else len(prompt)
            if first == 0 and not options.assistant_only_loss:
                marked = self.chat.mark_everything(render, messages, notes)
            else:
                marked = self.chat.mark_replies(
                    render, messages, first, notes, to_the_end=not options.assistant_only_loss
                )
            marked = [text for text in marked if text.spans]
            if not marked:
                raise UnusableRow("it has no token to train on")
            if (end := self.chat.end_of_turn) and messages[-1]["content"].rstrip().endswith(end):
                notes.add(f"a reply ends with `{end}`, which is trained as text; the chat template ends turns itself")
            if "chosen" in row and len(marked) > 1:
                raise UnusableRow("the chat template rewrites the earlier turns of an answer; move them to `prompt`")
            texts += marked
        return texts

    def _marked(self, row: Row, notes: set[str]) -> list[MarkedText]:
        if "completions" in row:
            return [text for one in each_answer(row) for text in self._marked(one, notes)]
        media = row_media(row)
        placeholders.check_supported(media, self.media)
        if is_conversational(row):
            texts = self._checked_chat(row, notes)
        else:
            texts = self.mark(row, notes)
            notes.update(f"plain text has no place for `{name}`" for name in PROMPT_FIELDS[1:] if row.get(name))
        return placeholders.expand(texts, media, self.media) if self.media else texts

    def _checked_chat(self, row: Row, notes: set[str]) -> list[MarkedText]:
        try:
            texts = self.mark(row, notes)
            self._coverage.check(row, [text.text for text in texts], notes)
        except RowError:
            if has_calls(row) and (lost := self.chat.lost_of_calls):  # however the template fails, this is the cause
                raise RowError(f"the chat template cannot show {lost}; {self.chat.advice_for_tools}") from None
            raise
        if LOST_TOOLS in notes:
            notes.remove(LOST_TOOLS)
            notes.add(f"{LOST_TOOLS}; {self.chat.advice_for_tools}")
        return texts

    def _with_media(self, sequence: TokenSequence, row: Row) -> TokenSequence:
        if self.media is None:
            return sequence
        # Unlike a tokenizer, a processor adds the BOS that its template leaves out.
        opening = self._bos_tokens
        if is_conversational(row) and sequence.tokens[: len(opening)].tolist() != opening:
            sequence = TokenSequence.of([*opening, *sequence.tokens], [*[False] * len(opening), *sequence.scored])
        return placeholders.locate(sequence, row_media(row), self.media)

    def _draft(self, row: Row, in_full: bool = False) -> _Draft:
        result = EncodedRow()
        # A prompt alone is never cut, and a row with media is refused if any would be.
        in_full = in_full or "completions" in row  # the shortener knows only of two answers
        shortener = None if in_full or _is_prompt_alone(row) or row_media(row) else self._shortener
        try:
            row = with_system_prompt(row, self.options.system_prompt, result.notes)
            if shortener and is_conversational(row):
                row = shortener.turns(row, self.chat, self.options.completion_only_loss is False, result.notes)
            texts = self._marked(row, result.notes)
            for text in [*(marked.text for marked in texts), *(part["text"] for part in row.get("segments", ()))]:
                text.encode()  # raises for half of a surrogate pair, which would fail the tokenizer's whole batch
            return _Draft(row, shortener.texts(row, texts, result.notes) if shortener else texts, result)
        except UnicodeEncodeError:
            return _Draft(
                row, [], RowError("it holds half of a surrogate pair, as from an emoji cut in two; remove it")
            )
        except RowError as error:
            return _Draft(row, [], error)

    def _tokenise(self, drafts: list[_Draft]) -> Any:
        texts = [text.text for draft in drafts for text in draft.texts]
        return texts and self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)

    def _complete(self, drafts: list[_Draft], tokenised: Any) -> list[EncodedRow | RowError]:
        results, indices = [], count()
        for row, texts, result in drafts:
            sequences = [self._sequence(row, text, tokenised, next(indices)) for text in texts]
            try:
                if isinstance(result, EncodedRow):
                    self.finish(row, [self._with_media(sequence, row) for sequence in sequences], result)
            except RowError as error:
                result = error
            results.append(result)
        return results

    def _sequence(self, row: Row, text: MarkedText, tokenised: Any, index: int) -> TokenSequence:
        """A token carries loss if any part of it lies in a span, so a token that straddles the prompt's end does."""
        if is_conversational(row) and quoting.has_marks(text.text):
            ids, encoding = quoting.encode(self.tokenizer, text.text), None
        else:
            ids, encoding = tokenised["input_ids"][index], tokenised.encodings[index] if tokenised.encodings else None
        tokens = np.array(ids, dtype=np.int32)
        scored = np.zeros(len(tokens), dtype=bool)
        for span in text.spans:
            start, end = (self._tokens_before(text.text, position, tokens, encoding) for position in span)
            scored[start:end] = True
        return TokenSequence(tokens, scored)

    def _tokens_before(self, text: str, position: int, tokens: np.ndarray, encoding: Any) -> int:
        if position >= len(text):
            return len(tokens)
        if encoding is None:  # no offsets outside the `tokenizers` library, or with quoted tokens
            return common_prefix_length(tokens, np.array(quoting.encode(self.tokenizer, text[:position])))
        return bisect_left(range(len(tokens)), True, key=lambda index: encoding.token_to_chars(index)[1] > position)

    def finish(self, row: Row, sequences: list[TokenSequence], result: EncodedRow) -> None:
        if _is_prompt_alone(row):
            prompt = sequences[0] if is_conversational(row) else self.prompt(row)
            if (limit := self.options.max_length) and len(prompt) >= limit:
                raise _no_room(len(prompt), limit)
            result.sequences, result.uncut_lengths = [prompt], [len(prompt)]
            return
        if is_tokenised(row):
            sequences = self.given_tokens(row)
        elif not is_conversational(row):
            sequences = [self.with_bos_and_eos(sequence) for sequence in sequences]
        if "chosen" in row and not any(map(_opens_untrained, row.get("completions", (row["chosen"], row["rejected"])))):
            sequences = _with_one_prompt(*sequences)
        for sequence in sequences:
            sequence.scored[:1] = False
        self.check_vocabulary(sequences)
        is_partial = PARTLY_READ in result.notes
        if not is_partial and not any(sequence.num_scored for sequence in sequences):
            raise UnusableRow("it has no token to train on")
        result.sequences = self._truncate(sequences, is_pair(row), is_partial)
        result.uncut_lengths = [len(sequence) for sequence in sequences]

    def check_vocabulary(self, sequences: list[TokenSequence]) -> None:
        vocabulary = self.options.vocabulary
        if vocabulary and any(len(sequence) and sequence.tokens.max() >= vocabulary for sequence in sequences):
            raise RowError(f"it has a token beyond the model's {vocabulary:,}; resize the model's embeddings")

    def given_tokens(self, row: Row) -> list[TokenSequence]:
        """The sequences of a row that `is_tokenised`."""
        if "input_ids" in row:
            row = without_padding(row)
            whole, ends = self._from_ids(row), accumulate(row.get("seq_lengths", [len(row["input_ids"])]), initial=0)
            return [whole[start:end] for start, end in pairwise(ends)]
        if "segments" in row:  # each is tokenised alone, so that no token lies on both sides of a `label`
            encode = partial(self.tokenizer.encode, add_special_tokens=False, verbose=False)
            return [_joined([(encode(segment["text"]), segment["label"]) for segment in row["segments"]])]
        prompt = row["prompt_ids"], self.options.completion_only_loss is False
        return [_joined([prompt, (row[name], True)]) for name in ANSWER_IDS if name in row]

    def _from_ids(self, row: Row) -> TokenSequence:
        scored = np.array(row.get("labels", row["input_ids"])) != -100
        if "completion_mask" in row and self.options.completion_only_loss is not False:
            scored &= np.array(row["completion_mask"], dtype=bool)
        if "assistant_masks" in row:
            scored &= np.array(row["assistant_masks"], dtype=bool)
        return TokenSequence.of(row["input_ids"], scored)

    def with_bos_and_eos(self, sequence: TokenSequence) -> TokenSequence:
        """Give a plain text BOS and EOS exactly once, whether or not it had them.

        An EOS that only whitespace follows counts as the end, since a rendered conversation has a newline after its
        last.
        """
        tokens, scored, end = sequence.tokens, sequence.scored, len(sequence)
        opening = [] if tokens[: len(self._bos_tokens)].tolist() == self._bos_tokens else self._bos_tokens
        closing = [] if self._eos is None else [self._eos]
        for position in reversed(range(len(sequence))):
            token = tokens.item(position)
            if not scored[position] or (token != self._eos and not self._is_blank(token)):
                break
            if token == self._eos:
                end = position
        return TokenSequence(
            np.concatenate([opening, tokens[:end], closing], dtype=np.int32, casting="unsafe"),
            np.concatenate([[False] * len(opening), scored[:end], [True] * len(closing)], dtype=bool, casting="unsafe"),
        )

    def _is_blank(self, token: int) -> bool:
        if token not in self._blanks:
            self._blanks[token] = not self.tokenizer.decode([token]).strip()
        return self._blanks[token]

    def _truncate(self, sequences: list[TokenSequence], are_sides: bool, is_partial: bool) -> list[TokenSequence]:
        limit, longest = self.options.max_length, max(map(len, sequences))
        if limit is not None and longest > limit:
            if self.options.truncation_mode == "keep_start":
                cut = [sequence[:limit] for sequence in sequences]
            else:  # both sides of a pair lose the same start, so that they keep one prompt
                cut = [sequence[max(0, (longest if are_sides else len(sequence)) - limit) :] for sequence in sequences]
                if are_sides and longest - limit >= sequences[0].scored_positions[0]:
                    raise UnusableRow(f"an answer fills `max_length` ({limit:,}) and leaves no prompt; raise it")
            if any(len(part.media) < len(whole.media) for part, whole in zip(cut, sequences, strict=True)):
                raise UnusableRow(
                    f"it has {longest:,} tokens, and `max_length` ({limit:,}) would cut an image or a clip; raise it"
                )
            if not any(sequence.num_scored for sequence in cut):
                if is_partial:  # the length of its prompt is not known
                    raise UnusableRow(f"it leaves no room in `max_length` ({limit:,}) for a trained token; raise it")
                start = min(sequence.scored_positions[0] for sequence in sequences if sequence.num_scored)
                raise _no_room(start, limit)
            if are_sides and np.array_equal(cut[0].tokens, cut[-1].tokens):
                raise UnusableRow(
                    f"`chosen` and `rejected` are the same once cut to `max_length` ({limit:,}); raise it"
                )
            sequences = cut
        if are_sides and not all(sequence.num_scored for sequence in sequences):
            raise UnusableRow(f"one answer has no token within `max_length` ({limit}); raise it")
        if are_sides and np.array_equal(sequences[0].tokens, sequences[-1].tokens):
            raise UnusableRow("`chosen` and `rejected` give the same tokens, so there is nothing to prefer")
        return [sequence for sequence in sequences if sequence.num_scored]


def _joined_by_episode(rows: Iterable[tuple[CheckedRow, EncodedRow]]) -> Iterator[tuple[CheckedRow, EncodedRow]]:
    """The first call stands for an episode. An example has one label, so calls with the other make a second one."""
    for episode, group in groupby(rows, lambda pair: joining_episode(pair[0].values)):
        if not episode:
            yield from group
            continue
        by_label: dict[bool | None, tuple[CheckedRow, EncodedRow]] = {}
        for row, call in group:
            _, whole = by_label.setdefault(row.values.get("label"), (row, EncodedRow(where=row.where, calls=0)))
            whole.calls += 1
            whole.sequences += call.sequences
            whole.uncut_lengths += call.uncut_lengths
            whole.notes |= call.notes
        yield from by_label.values()


def _is_prompt_alone(row: Row) -> bool:
    return "prompt" in row and "completion" not in row and "chosen" not in row


def _opens_untrained(answer: Any) -> bool:
    return isinstance(answer, list) and (answer[0].get("weight") == 0 or DETAIL in answer[0])


def _unscored(tokens: list[int]) -> TokenSequence:
    return TokenSequence.of(tokens, [False] * len(tokens))


def _joined(parts: list[tuple[list[int], bool]]) -> TokenSequence:
    """One sequence of several runs of tokens, each with whether it carries loss."""
    scored = [is_scored for tokens, is_scored in parts for _ in tokens]
    return TokenSequence.of([token for tokens, _ in parts for token in tokens], scored)


def _no_room(prompt_length: int, limit: int) -> UnusableRow:
    return UnusableRow(f"its prompt of {prompt_length:,} tokens leaves no room in `max_length` ({limit:,}); raise it")


def _with_one_prompt(*sides: TokenSequence) -> list[TokenSequence]:
    """Start all sides' loss at the same token, where one answer's first token merges with the prompt's end."""
    starts = [int(side.scored.argmax()) for side in sides]
    shared = min(common_prefix_length(sides[0].tokens, side.tokens) for side in sides[1:])
    if min(starts) <= shared < max(starts):
        for side, start in zip(sides, starts, strict=True):
            side.scored[min(starts) : start] = True
    return list(sides)
