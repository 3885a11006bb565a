"""Check prompts against the text encoder, which would cut a long one without a word."""

from trl_ext.data.chat import MarkedText
from trl_ext.data.encoding import EncodedRow, Encoder
from trl_ext.data.examples import is_conversational
from trl_ext.data.layouts import Row
from trl_ext.data.problems import RowError, UnusableRow
from trl_ext.sequences import TokenSequence


class PromptEncoder(Encoder):
    def mark(self, row: Row, notes: set[str]) -> list[MarkedText]:
        if is_conversational(row):
            raise RowError("`prompt` holds messages; a diffusion model takes plain text")
        return super().mark(row, notes)

    def finish(self, row: Row, sequences: list[TokenSequence], result: EncodedRow) -> None:
        super().finish(row, sequences, result)
        if (length := len(result.sequences[0])) > (limit := self.tokenizer.model_max_length):
            raise UnusableRow(f"its prompt has {length:,} tokens, and the text encoder reads {limit}; shorten it")
