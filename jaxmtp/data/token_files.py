"""An entry's token files as one stream of ids, which is read in place."""

import bisect
import dataclasses
import itertools
import logging
import math
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxmtp.config.schema import DataConfig
from jaxmtp.data import sources, token_scans
from jaxmtp.data.source_names import get_pattern
from jaxmtp.data.sources import SourceFile
from jaxmtp.data.store import Split
from jaxmtp.data.token_formats import TokenFile, is_token_file
from jaxmtp.data.tokenizer import Tokenizer
from jaxmtp.errors import UserError
from jaxmtp.utils import files, progress

logger = logging.getLogger(__name__)

_BLOCK_TOKENS = 2**18
_MAX_SCAN_THREADS = 16


class TokenChunk(NamedTuple):
    """Part of a document, without its begin-of-text and end-of-text tokens."""

    ids: list[int]
    starts_document: bool
    ends_document: bool

    @property
    def is_empty(self) -> bool:
        return not self.ids and self.starts_document and self.ends_document


@dataclasses.dataclass(frozen=True, eq=False)
class TokenStream:
    """The concatenated files. The training split is a prefix, and the rest is held out."""

    shards: list[TokenFile]
    offsets: list[int]  # Of each shard's first token, followed by the total count.
    train_count: int
    tokenizer: Tokenizer
    digest: str
    token_counts: Int[np.ndarray, " V"]  # In the training split.

    def get_range(self, split: Split) -> range:
        boundary = self.train_count
        return range(boundary) if split == "train" else range(boundary, self.offsets[-1])

    def read_token_counts(self) -> list[int]:
        return self.token_counts.tolist()

    def locate(self, start: int, stop: int) -> list[tuple[TokenFile, int, int]]:
        """The shards that the range overlaps, each with its own start and stop."""
        parts = []
        while start < stop:
            index = bisect.bisect_right(self.offsets, start) - 1
            offset = self.offsets[index]
            part_stop = min(stop, self.offsets[index + 1])
            parts.append((self.shards[index], start - offset, part_stop - offset))
            start = part_stop
        return parts

    def find_document_starts(self, ids: Int[np.ndarray, " n"]) -> Bool[np.ndarray, " n-1"]:
        """Whether each token after the first starts a document."""
        starts = ids[:-1] == self.tokenizer.end_of_text_id
        # llm.c's Llama 3 shards have only begin-of-text between documents.
        if self.tokenizer.start_id != self.tokenizer.end_of_text_id:
            starts |= ids[1:] == self.tokenizer.start_id
        return starts

    def iterate_chunks(self) -> Iterator[TokenChunk]:
        """Yields the documents of both splits, in bounded memory."""
        starts_document = True
        for shard in self.shards:
            for start in range(0, len(shard), _BLOCK_TOKENS):
                ids = shard.read(start, min(start + _BLOCK_TOKENS, len(shard))).tolist()
                first = 0
                for index in np.flatnonzero(np.isin(ids, _get_delimiters(self.tokenizer))):
                    yield TokenChunk(ids[first:index], starts_document, True)
                    starts_document = True
                    first = int(index) + 1
                if first < len(ids):
                    yield TokenChunk(ids[first:], starts_document, False)
                    starts_document = False
        yield TokenChunk([], starts_document, True)

    def summarize(self) -> str:
        held_out_count = len(self.get_range("validation"))
        summary = f"{self.offsets[-1]:,} tokens in {len(self.shards):,} file(s)"
        return summary + f", {held_out_count:,} of them held out" * bool(held_out_count)


def find_token_files(entry: str, option: str) -> list[SourceFile]:
    """The entry's files if they are local token files. Empty if they are text or records."""
    pattern = get_pattern(entry)
    matches = [] if sources.is_remote(pattern) else sources.find_files(pattern, option)
    token_files = list(filter(is_token_file, matches))
    if token_files and (other := next(itertools.filterfalse(is_token_file, matches), None)):
        raise UserError(
            f"{option}: {pattern} matches the token file {token_files[0].path} and also "
            f"{other.path}. Select one kind with a glob, such as *{token_files[0].format}."
        )
    return token_files


def open_token_stream(
    source_files: Sequence[SourceFile],
    data: DataConfig,
    tokenizer: Tokenizer,
    vocab_size: int,
    holdout: float,
) -> TokenStream:
    """Checks every id, and holds out the last `holdout` of the tokens.

    Args:
      source_files: The shards, in order.
      data: Supplies `token_dtype` and the cache directory.
      tokenizer: The one that wrote the files.
      vocab_size: The number of rows in the model's embedding.
      holdout: A fraction from 0 to 1.
    """
    id_count = min(tokenizer.vocab_size, vocab_size)
    shards = [TokenFile.open(file, data.token_dtype, id_count) for file in source_files]
    offsets = list(itertools.accumulate(map(len, shards), initial=0))
    train_count = offsets[-1] - math.floor(holdout * offsets[-1])
    cancel = threading.Event()

    def scan_shard(shard: TokenFile, offset: int) -> token_scans.Scan:
        shard_train_count = min(max(0, train_count - offset), len(shard))
        return token_scans.get_scan(shard, shard_train_count, id_count, data, cancel)

    digests = []
    token_counts = np.zeros(tokenizer.vocab_size, np.int64)
    with (
        ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_SCAN_THREADS)) as pool,
        progress.Progress("Checking token files", len(shards)) as progress_bar,
    ):
        try:
            for scan in pool.map(scan_shard, shards, offsets):
                digests.append(scan.digest)
                token_counts[:id_count] += scan.token_counts
                progress_bar.update(len(digests), "")
        finally:
            cancel.set()  # After an error or a signal, the pool would wait for the running scans.
    if data.document_masking and train_count and not token_counts[_get_delimiters(tokenizer)].any():
        logger.warning(
            f"{shards[0].path} has no end-of-text token (id {tokenizer.end_of_text_id}), so "
            "data.document_masking treats it as one document."
        )
    digest = files.compute_digest(tokenizer.fingerprint, tokenizer.start_id, train_count, digests)
    return TokenStream(shards, offsets, train_count, tokenizer, digest, token_counts)


def _get_delimiters(tokenizer: Tokenizer) -> list[int]:
    return [tokenizer.start_id, tokenizer.end_of_text_id]
