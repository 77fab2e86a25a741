"""Splits a token store or a stream of token files into fixed-length training sequences."""

import abc
import dataclasses
import logging
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import tensorstore
from jaxtyping import Int

from jaxmtp.data import store
from jaxmtp.data.store import Split, TokenStore
from jaxmtp.data.token_files import TokenStream

logger = logging.getLogger(__name__)

PADDING_FLAGS = store.STARTS_DOCUMENT | store.IS_PROMPT

type TokenSource = TokenStore | TokenStream
type Row = Int[np.ndarray, " T+1"]


class TokenSpan(NamedTuple):
    source: TokenSource
    split: Split
    positions: range  # Within `source.get_range(split)`.

    @classmethod
    def from_split(cls, source: TokenSource, split: Split) -> Self:
        return cls(source, split, source.get_range(split))


@dataclasses.dataclass(frozen=True)
class SequenceDataset(abc.ABC):
    """Each sequence has up to seq_len + 1 tokens: seq_len inputs, and as many labels."""

    source: TokenSource
    starts: range | Int[np.ndarray, " W"]
    stops: range | Int[np.ndarray, " W"]

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, part: slice) -> Self:
        return dataclasses.replace(self, starts=self.starts[part], stops=self.stops[part])

    @abc.abstractmethod
    def read_async(
        self, index: int, tokens: Row, token_flags: Row, reads_flags: bool
    ) -> Callable[[], None]:
        """Starts a read into the zeroed rows. The returned function completes it."""

    def _prepare_row(self, index: int, token_flags: Row) -> tuple[int, int]:
        """Marks the row's padding, and returns the sequence's start and stop."""
        start = int(self.starts[index])
        stop = int(self.stops[index])
        if stop - start < len(token_flags):
            token_flags[stop - start :] = PADDING_FLAGS
        return start, stop


@dataclasses.dataclass(frozen=True)
class StoreDataset(SequenceDataset):
    source: TokenStore
    tokens: tensorstore.TensorStore
    token_flags: tensorstore.TensorStore

    def read_async(
        self, index: int, tokens: Row, token_flags: Row, reads_flags: bool
    ) -> Callable[[], None]:
        start, stop = self._prepare_row(index, token_flags)
        arrays = (self.tokens, self.token_flags)[: 1 + reads_flags]
        reads = [array[start:stop].read() for array in arrays]

        def complete_read() -> None:
            with self.source.report_corruption():
                for row, read in zip((tokens, token_flags), reads, strict=False):
                    row[: stop - start] = read.result()

        return complete_read


@dataclasses.dataclass(frozen=True)
class StreamDataset(SequenceDataset):
    source: TokenStream

    def read_async(
        self, index: int, tokens: Row, token_flags: Row, reads_flags: bool
    ) -> Callable[[], None]:
        parts = self.source.locate(*self._prepare_row(index, token_flags))
        for shard, start, stop in parts:
            shard.prefetch(start, stop)

        def complete_read() -> None:
            count = 0
            for shard, start, stop in parts:
                tokens[count : count + stop - start] = shard.read(start, stop)
                count += stop - start
            if reads_flags:  # True is `STARTS_DOCUMENT`.
                token_flags[1:count] = self.source.find_document_starts(tokens[:count])

        return complete_read


def create_dataset(
    span: TokenSpan, length: int, has_prompts: bool, pads_short_span: bool = False
) -> SequenceDataset:
    """Slices the span at a fixed stride or, if it has prompts, packs whole documents.

    With `pads_short_span`, a span that is shorter than a sequence gives one instead of none.
    """
    source, split, positions = span
    if pads_short_span and 1 < len(positions) <= length:
        length = len(positions) - 1
    starts = range(positions.start, positions.stop - length, length)
    stops = range(positions.start + length + 1, positions.stop + 1, length)
    if isinstance(source, TokenStream):
        return StreamDataset(source, starts, stops)
    tokens = source.open_tokens(split)
    token_flags = source.open_token_flags(split)
    if not has_prompts:
        return StoreDataset(source, starts, stops, tokens, token_flags)
    span_flags = token_flags[positions.start : positions.stop].translate_to[0]
    packed_starts, packed_stops = positions.start + np.stack(_pack_documents(span_flags, length))
    return StoreDataset(source, packed_starts, packed_stops, tokens, token_flags)


def _pack_documents(
    token_flags: tensorstore.TensorStore, length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Packs consecutive documents into each sequence, so that no completion is split from its
    prompt.
    """
    document_starts = (
        start + np.flatnonzero(flags & store.STARTS_DOCUMENT)
        for start, flags in store.iterate_blocks(token_flags)
    )
    bounds = np.concatenate([*document_starts, [token_flags.size]])
    if long_count := np.count_nonzero(np.diff(bounds) > length + 1):
        logger.info(
            f"{long_count:,} documents are longer than seq_len, and span several sequences."
        )
    starts = []
    stops = []
    start = 0
    while start < token_flags.size:
        stop = bounds[bounds.searchsorted(start + length + 1, "right") - 1]
        starts.append(start)
        stops.append(stop if stop > start else start + length + 1)
        start = stop if stop > start else start + length
    return np.array(starts, int), np.array(stops, int)
