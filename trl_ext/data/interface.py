"""The two kinds of prepared data that trainers read. Tell them apart with `isinstance(data, FixedData)`."""

from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

from trl_ext.data.summary import DataSummary
from trl_ext.sequences import Example


class _Described(Protocol):
    @property
    def summary(self) -> DataSummary:
        """Counts of rows and tokens. For a stream, they cover the rows read so far in this pass."""

    @property
    def conversational(self) -> bool:
        """Whether the rows are messages, as opposed to plain text."""

    @property
    def fingerprint(self) -> Any:
        """A JSON value that identifies the rows before tokenising. The rows of a stream have `None`."""


@runtime_checkable
class FixedData(_Described, Protocol):
    """A known number of examples, read by index: `PreparedData`, `HeldData`, `PackedData` and `MixedData`."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Example: ...


@runtime_checkable
class Stream(_Described, Protocol):
    """Examples that are encoded as they are read, in order: `StreamedData`, `PackedStream` and `MixedStream`."""

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass, if the source shuffles."""

    def __iter__(self) -> Iterator[Example]: ...
