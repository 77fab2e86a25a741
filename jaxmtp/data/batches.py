"""Samples batches from a corpus. Batch n is a function of the seed and n only."""

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import grain
import numpy as np
from grain.experimental import index_shuffle
from jaxtyping import Array, Bool, Int

from jaxmtp.config.option_names import get_option_name
from jaxmtp.config.schema import Config
from jaxmtp.data import store, tail_split
from jaxmtp.data.corpus import Corpus
from jaxmtp.data.source_names import derive_names
from jaxmtp.data.windows import SequenceDataset, TokenSpan, create_dataset
from jaxmtp.errors import require

type SequenceIndex = tuple[SequenceDataset, int]


class Batch(NamedTuple):
    """`BatchLoader` returns NumPy arrays in these fields."""

    inputs: Int[Array, "B T"]
    labels: Int[Array, "B T"]
    loss_mask: Bool[Array, "B T"]
    segment_ids: Int[Array, "B T"] | None = None
    anchors: Int[Array, "B A"] | None = None  # A block drafter samples them. -1 is padding.


class _ConcatDataset:
    """The concatenated sequences of several stores or streams."""

    def __init__(self, parts: Sequence[SequenceDataset]):
        self._parts = parts
        self._starts = list(itertools.accumulate(map(len, parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def locate(self, index: int) -> SequenceIndex:
        part = bisect.bisect_right(self._starts, index) - 1
        return self._parts[part], index - self._starts[part]

    def sample_evenly(self, max_count: int) -> list[SequenceIndex]:
        count = min(len(self), max_count)
        return [self.locate(index * len(self) // count) for index in range(count)]


@dataclasses.dataclass(frozen=True)
class _ShuffledDataset:
    """The order of grain's `shuffle(seed).repeat()`, whose wrappers cost as much as reading a row
    from a token file.
    """

    source: _ConcatDataset
    seed: int
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> SequenceIndex:
        count = len(self.source)
        epoch, index = divmod(index, count)
        seed = (self.seed + epoch) % 2**32
        return self.source.locate(index_shuffle(index, max_index=count - 1, seed=seed, rounds=4))


class BatchLoader:
    def __init__(self, corpus: Corpus, config: Config):
        self._config = config
        self._corpus = corpus
        self._masks_documents = {
            split: config.data.document_masking
            or any(corpus.has_prompts(source, split) for source in corpus.sources)
            for split in store.SPLITS
        }
        if corpus.has_separate_validation:
            self._masks_documents["validation"] = any(
                corpus.has_prompts(span.source, span.split) for span in corpus.validation_spans
            )
        # Validation masks attention across documents whenever training does.
        self.masks_documents = self._masks_documents["train"]
        self._masks_documents["validation"] |= self.masks_documents
        self._weights = np.array(config.data.weights or [1.0])
        self._train, self._validation, self._tails = _create_sources(corpus, config)
        self.sequence_count = sum(map(len, self._train))
        require(
            self.sequence_count >= config.batch_size and all(self._train),
            f"{get_option_name('data.train')} is too small: it gives "
            f"{' + '.join(str(len(w)) for w in self._train)} sequences of "
            f"seq_len={config.seq_len}, and batch_size is {config.batch_size}.",
        )

    def iterate_training(
        self, first_step: int = 0, rows: Sequence[int] | None = None
    ) -> grain.IterDataset[Batch]:
        """Iterates from `first_step`, optionally over only `rows` of each batch. Each epoch is
        shuffled.
        """
        config = self._config
        batch_size = self._config.batch_size

        def read_step_batch(step: int) -> Batch:
            indices: Any = [mixture[step * batch_size + row] for row in rows or range(batch_size)]
            return self._read_batch(indices, "train")

        shuffled: Any = [
            _ShuffledDataset(source, config.seed + index, config.steps * batch_size)
            for index, source in enumerate(self._train)
        ]
        mixture = shuffled[0]
        if len(shuffled) > 1:
            datasets = list(map(grain.MapDataset.source, shuffled))
            mixture = grain.MapDataset.mix(datasets, self._weights.tolist())
        batches = grain.MapDataset.range(config.steps)[first_step:].map(read_step_batch)
        # TensorStore reads without the GIL. Threads that copy from token files contend for it.
        thread_count = 2 if self._corpus.stores else 1
        return batches.to_iter_dataset(
            grain.ReadOptions(num_threads=thread_count, prefetch_buffer_size=4)
        )

    def get_validation_batches(self) -> list[Batch]:
        """Evenly spaced sequences of all the held-out data."""
        config = self._config
        # data.validation is one source, whatever the weights.
        weights = self._weights[: 1 if config.data.validation else None]
        counts = np.ceil(weights / weights.sum() * config.validation_batches * config.batch_size)
        indices = []
        for source, count in zip(self._validation, counts, strict=True):
            indices += source.sample_evenly(int(count))
        return self._read_validation_batches(
            indices[: config.validation_batches * config.batch_size]
        )

    @property
    def source_names(self) -> list[str]:
        """For each entry of `data.validation` or, without any, of `data.train`."""
        return derive_names(self._config.data.validation or self._config.data.train)

    def get_source_batches(self) -> dict[str, list[Batch]]:
        """Evenly spaced sequences of each named source's held-out data.

        They are sampled apart from the pooled batches, in which a small source may have no row.
        """
        datasets: dict[str, list[SequenceDataset]] = collections.defaultdict(list)
        for name, spans in zip(self.source_names, self._corpus.entry_spans, strict=True):
            datasets[name] += self._create_held_out_datasets(spans)
        max_count = self._config.validation_batches * self._config.batch_size
        return {
            name: self._read_validation_batches(_ConcatDataset(parts).sample_evenly(max_count))
            for name, parts in datasets.items()
        }

    def count_label_bytes(self, batches: Sequence[Batch]) -> int:
        """The UTF-8 length of the batches' decoded targets."""
        rows = (row for b in batches for row in zip(b.labels, b.loss_mask, strict=True))
        texts = [self._corpus.tokenizer.decode(ids[mask].tolist()) for ids, mask in rows]
        return len("".join(texts).encode())

    def _create_held_out_datasets(self, spans: list[TokenSpan]) -> list[SequenceDataset]:
        if not self._config.data.validation:
            tails = [
                tail[slice(*np.searchsorted(tail.starts, (positions.start, positions.stop)))]
                for source, split, positions in spans
                for tail in self._tails
                if split == "train" and tail.source is source
            ]
            if any(tails):
                return tails
            spans = [span for span in spans if span.split == "validation"]
        length = self._config.seq_len
        datasets = [_create_dataset(self._corpus, span, length) for span in spans]
        if any(datasets):
            return datasets
        return [_create_dataset(self._corpus, s, length, pads_short_span=True) for s in spans]

    def _read_validation_batches(self, indices: Sequence[SequenceIndex]) -> list[Batch]:
        """The last batch is padded with masked rows."""
        batch_size = self._config.batch_size
        batches = []
        for batch_indices in itertools.batched(indices, batch_size):
            batch = self._read_batch((batch_indices * batch_size)[:batch_size], "validation")
            is_valid = (np.arange(batch_size) < len(batch_indices))[:, None]
            batches.append(batch._replace(loss_mask=batch.loss_mask & is_valid))
        return batches

    def _read_batch(self, indices: Sequence[SequenceIndex], split: store.Split) -> Batch:
        masks_documents = self._masks_documents[split]
        tokens: Any = np.zeros((len(indices), self._config.seq_len + 1), np.int32)
        token_flags: Any = np.zeros(tokens.shape, np.uint8)
        requests = [
            windows.read_async(index, token_row, flag_row, masks_documents)
            for (windows, index), token_row, flag_row in zip(
                indices, tokens, token_flags, strict=True
            )
        ]
        for complete_read in requests:
            complete_read()
        # A document's first token cannot be predicted from the document before it.
        batch = Batch(tokens[:, :-1], tokens[:, 1:], token_flags[:, 1:] == 0)
        if not masks_documents:
            return batch
        # In place, because the page faults of a temporary array cost more than the sum.
        starts = np.bitwise_and(token_flags[:, :-1], store.STARTS_DOCUMENT, dtype=np.int32)
        return batch._replace(segment_ids=starts.cumsum(axis=1, dtype=np.int32, out=starts))


def _create_sources(
    corpus: Corpus, config: Config
) -> tuple[list[_ConcatDataset], list[_ConcatDataset], list[SequenceDataset]]:
    """Returns the training and the validation windows of each source that is mixed, and the
    validation windows that were taken from the end of a training split.
    """
    groups = corpus.entries if config.data.weights else [corpus.sources]

    def create_datasets(split: store.Split) -> list[list[SequenceDataset]]:
        return [
            [_create_dataset(corpus, TokenSpan.from_split(s, split), config.seq_len) for s in group]
            for group in groups
        ]

    train = create_datasets("train")
    tails = []
    if config.data.validation:
        spans = corpus.validation_spans
        validation = [[_create_dataset(corpus, span, config.seq_len) for span in spans]]
        require(
            any(validation[0]),
            f"{get_option_name('data.validation')} is too small: it gives "
            f"{' + '.join(f'{len(span.positions):,}' for span in spans) or 0} tokens, and one "
            f"sequence (seq_len + 1) takes {config.seq_len + 1:,}.",
        )
    else:
        validation = create_datasets("validation")
        for index, held_out in enumerate(validation):
            if not any(held_out):
                train, tail = tail_split.split_tail(train, index, config, corpus.version > 1)
                validation[index] = [tail]
                tails.append(tail)
    return list(map(_ConcatDataset, train)), list(map(_ConcatDataset, validation)), tails


def _create_dataset(
    corpus: Corpus, span: TokenSpan, length: int, pads_short_span: bool = False
) -> SequenceDataset:
    has_prompts = corpus.has_prompts(span.source, span.split)
    return create_dataset(span, length, has_prompts, pads_short_span)
