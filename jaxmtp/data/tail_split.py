"""Holds out the last windows of a source that has too few documents for a split by hash."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

from jaxmtp.config.schema import Config
from jaxmtp.data import store
from jaxmtp.data.windows import SequenceDataset, StoreDataset

# Bounds the search for duplicates. Only a store that was prepared with `holdout` 0 has more.
_MAX_DOCUMENTS = 100_000
_KEY_TOKENS = 2**16


def split_tail(
    sources: list[list[SequenceDataset]], index: int, config: Config, removes_duplicates: bool
) -> tuple[list[list[SequenceDataset]], SequenceDataset]:
    """Returns the training windows of all `sources`, and those held out from source `index`."""
    last_dataset = sources[index][-1]
    max_count = max(0, len(last_dataset) - config.batch_size)
    requested_count = count = min(math.ceil(config.data.holdout * len(last_dataset)), max_count)
    while count:
        train = [list(parts) for parts in sources]
        tail = last_dataset[len(last_dataset) - count :]
        train[index][-1] = last_dataset[: len(last_dataset) - count]
        if not removes_duplicates:
            return train, tail
        train = _remove_duplicates(train, tail)
        old_count, new_count = (sum(len(w) for parts in s for w in parts) for s in (sources, train))
        # Each held-out window also removes its duplicates from training, so reduce `count`.
        if count > 1 and old_count - new_count > 2 * requested_count:
            count = max(1, count * requested_count // (old_count - new_count))
        elif new_count >= max(config.batch_size, old_count // 2) and all(map(any, train)):
            return train, tail
        else:
            break
    return sources, last_dataset[len(last_dataset) :]


def _remove_duplicates(
    train: list[list[SequenceDataset]], tail: SequenceDataset
) -> list[list[SequenceDataset]]:
    """Returns `train` without the windows that repeat a document or a prompt of `tail`."""
    stores = [w.source for parts in train for w in parts if isinstance(w, StoreDataset)]
    document_count = sum(source.manifest.documents for source in stores)
    if not (isinstance(tail, StoreDataset) and 1 < document_count <= _MAX_DOCUMENTS):
        return train
    documents = _Documents.scan(tail)
    start = int(tail.starts[0])
    # For each held-out document, the offset at which its held-out part starts.
    offsets: dict[tuple[int, bytes], int] = {}
    for index in np.flatnonzero((documents.stops > start) & (documents.starts < tail.stops[-1])):
        has_prompt = documents.key_lengths[index] < documents.stops[index] - documents.starts[index]
        offset = 0 if has_prompt else max(0, start - int(documents.starts[index]))
        offsets[documents.read_key(index)] = offset
    return [[_remove_matches(windows, offsets) for windows in parts] for parts in train]


@dataclasses.dataclass(frozen=True)
class _Documents:
    windows: StoreDataset
    starts: Int[np.ndarray, " N"]
    stops: Int[np.ndarray, " N"]
    key_lengths: Int[np.ndarray, " N"]  # Of the prompt, or of the whole document if it has none.

    @classmethod
    def scan(cls, windows: StoreDataset) -> "_Documents":
        start_blocks = []
        target_blocks = []
        for offset, token_flags in store.iterate_blocks(windows.token_flags):
            is_start = token_flags & store.STARTS_DOCUMENT > 0
            is_target = token_flags & store.IS_PROMPT == 0
            follows_prompt = np.append(True, ~is_target[:-1])
            start_blocks.append(offset + np.flatnonzero(is_start))
            target_blocks.append(offset + np.flatnonzero(is_target & (is_start | follows_prompt)))
        end = [windows.token_flags.size]
        starts = np.concatenate(start_blocks)
        first_targets = np.concatenate([*target_blocks, end])
        stops = np.append(starts[1:], end)
        prompt_lengths = first_targets[first_targets.searchsorted(starts)] - starts
        return cls(
            windows, starts, stops, np.where(prompt_lengths > 1, prompt_lengths, stops - starts)
        )

    def read_key(self, index: np.integer) -> tuple[int, bytes]:
        start = int(self.starts[index])
        length = int(self.key_lengths[index])
        tokens = self.windows.tokens[start : start + min(length, _KEY_TOKENS)]
        return length, tokens.read().result().tobytes()

    def find_matches(self, offsets: dict[tuple[int, bytes], int]) -> Iterator[tuple[int, int]]:
        for index in np.flatnonzero(np.isin(self.key_lengths, [length for length, _ in offsets])):
            if (offset := offsets.get(self.read_key(index))) is not None:
                yield self.starts[index] + offset, self.stops[index]


def _remove_matches(
    windows: SequenceDataset, offsets: dict[tuple[int, bytes], int]
) -> SequenceDataset:
    if not isinstance(windows, StoreDataset):  # Token files have no index of their documents.
        return windows
    starts = np.asarray(windows.starts, int)
    stops = np.asarray(windows.stops, int)
    is_kept = np.ones(len(windows), bool)
    for start, stop in _Documents.scan(windows).find_matches(offsets):
        # A window's last token is also the next window's first.
        is_kept[stops.searchsorted(start + 1, "right") : starts.searchsorted(stop)] = False
    return dataclasses.replace(windows, starts=starts[is_kept], stops=stops[is_kept])
