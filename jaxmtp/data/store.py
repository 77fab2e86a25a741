"""The token store: flat Zarr arrays for each split, a manifest and the tokenizer."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import tensorstore
from etils import epath
from jaxtyping import Int

from jaxmtp.data import frequencies
from jaxmtp.data.stop_tokens import StopTokenCounter
from jaxmtp.data.tokenizer import Tokenizer
from jaxmtp.errors import UserError, require
from jaxmtp.utils import files
from jaxmtp.utils.error_messages import summarize_error
from jaxmtp.utils.versioned import read_versioned

type Split = Literal["train", "validation"]

FORMAT_VERSION = 2
SPLITS: tuple[Split, ...] = ("train", "validation")
# The bit flags that the `marks` array stores for each token.
STARTS_DOCUMENT = 1
IS_PROMPT = 2
_MANIFEST = "tokens.json"
_FILE_TOKENS = 2**22  # The writer buffers one entire file.
_READ_TOKENS = 2**12  # The unit that is read and checksummed: about one training window.


@dataclasses.dataclass(frozen=True)
class Manifest:
    documents: int
    empty_documents: int  # Skipped.
    tokens: dict[Split, int]
    prompt_tokens: int  # Tokens without a loss.
    cut_short: bool  # Whether the corpus was truncated at `max_tokens`.
    tokenizer: str  # Its fingerprint.
    recipe: str  # A digest of the files and settings that it was made from.
    outline: str  # Like `recipe`, but without the files' directories and versions.
    digest: str  # Of the tokenizer, the tokens and their flags.
    # Format 1 has none of these four.
    duplicate_documents: int = 0  # Excluded from `train` as duplicates of validation documents.
    # For each kind of content, the number of conversations from which the template omits it.
    omissions: dict[str, int] = dataclasses.field(default_factory=dict)
    stop_tokens: tuple[int, ...] | None = None  # The ids that end a reply.
    # For each split, the number of its tokens from each source file.
    file_tokens: dict[Split, list[int]] = dataclasses.field(default_factory=dict)
    version: int = FORMAT_VERSION


@dataclasses.dataclass(frozen=True)
class TokenStore:
    directory: epath.Path
    manifest: Manifest

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.directory)

    @property
    def digest(self) -> str:
        return self.manifest.digest

    def get_range(self, split: Split) -> range:
        return range(self.manifest.tokens[split])

    @staticmethod
    def exists(directory: epath.Path) -> bool:
        """The manifest is written last, so a store that has one is complete."""
        return (directory / _MANIFEST).exists()

    @classmethod
    def open(cls, directory: epath.Path) -> "TokenStore":
        manifest = read_versioned(directory / _MANIFEST, Manifest, FORMAT_VERSION)
        return cls(directory, manifest)

    def open_tokens(self, split: Split) -> tensorstore.TensorStore:
        return self._open_array(split, "tokens")

    def open_token_flags(self, split: Split) -> tensorstore.TensorStore:
        return self._open_array(split, "marks")

    def count_prompt_tokens(self, split: Split) -> int:
        if not self.manifest.prompt_tokens:
            return 0
        blocks = iterate_blocks(self.open_token_flags("validation"))
        held_out = sum(int(np.count_nonzero(flags & IS_PROMPT)) for _, flags in blocks)
        return held_out if split == "validation" else self.manifest.prompt_tokens - held_out

    def find_stop_tokens(self) -> tuple[int, ...]:
        if self.manifest.stop_tokens is not None or not self.manifest.prompt_tokens:
            return self.manifest.stop_tokens or ()
        counter = StopTokenCounter(self.tokenizer)
        open_fns = (self.open_tokens, self.open_token_flags)
        for (_, ids), (_, flags) in zip(
            *(iterate_blocks(open_fn("train")) for open_fn in open_fns), strict=True
        ):
            counter.update(ids, flags)
        return counter.get_stop_tokens()

    def read_token_counts(self) -> list[int]:
        counts = frequencies.read_token_counts(self.directory)
        require(
            counts,
            f"The token store {self.directory} is missing its {frequencies.FILE}. Delete the "
            "store, and prepare it again.",
        )
        return counts

    def find_max_token(self) -> int:
        held_out = (int(ids.max()) for _, ids in iterate_blocks(self.open_tokens("validation")))
        return max([int(np.flatnonzero(self.read_token_counts())[-1]), *held_out])

    def verify(self) -> None:
        """Raises `UserError` if one of its files is missing or truncated."""
        self.read_token_counts()
        require(self.tokenizer.fingerprint == self.manifest.tokenizer, "Its tokenizer has changed.")
        # A bucket's objects are written atomically, and an outage must not count as corruption.
        for split in () if files.is_in_bucket(self.directory) else SPLITS:
            for array in self.open_tokens(split), self.open_token_flags(split):
                # Any read checks the index at the end of its file.
                with self.report_corruption():
                    array[::_FILE_TOKENS].read().result()

    @contextlib.contextmanager
    def report_corruption(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise UserError(
                f"The token store {self.directory} cannot be read. If it is corrupt, delete it and "
                f"prepare it again. {summarize_error(error)}"
            ) from error

    def _open_array(self, split: Split, name: str) -> tensorstore.TensorStore:
        spec = _make_spec(self.directory / split / name) | {
            "fill_missing_data_reads": False,  # A missing file must raise, and not read as zeros.
            # Keeps each file's index in memory, so that a window costs one read.
            "context": {"cache_pool": {"total_bytes_limit": 2**27}},
            "recheck_cached_data": False,
        }
        with self.report_corruption():
            return tensorstore.open(spec, read=True).result()[: self.manifest.tokens[split]]


def iterate_blocks(array: tensorstore.TensorStore) -> Iterator[tuple[int, np.ndarray]]:
    """Iterates over `array` in bounded memory, yielding each block's offset and values."""
    for start in range(0, array.size, size := _FILE_TOKENS // 4):
        yield start, array[start : min(start + size, array.size)].read().result()


@contextlib.contextmanager
def _report_write_failure() -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # TensorStore's type for a full disk too.
        raise OSError(
            f"The tokens could not be written: {summarize_error(error)}\nThe same command resumes."
        ) from error


class StoreWriter:
    """Appends to an unfinished store, after the first `counts` tokens of each split."""

    def __init__(self, directory: epath.Path, tokenizer: Tokenizer, counts: dict[Split, int]):
        self._directory = directory
        self._tokenizer = tokenizer
        self.counts = dict(counts)
        self.dtype = np.dtype(np.uint16 if tokenizer.vocab_size <= 2**16 else np.uint32)
        self._arrays = {
            split: [
                _open_for_writing(directory / split / "tokens", self.dtype, []),
                _open_for_writing(
                    directory / split / "marks", np.dtype(np.uint8), [{"name": "zstd"}]
                ),
            ]
            for split in SPLITS
        }
        self._pending: dict[Split, list[tuple[np.ndarray, np.ndarray]]] = {s: [] for s in SPLITS}

    def append(
        self, split: Split, tokens: Int[np.ndarray, " n"], token_flags: Int[np.ndarray, " n"]
    ) -> None:
        self._pending[split].append((tokens, token_flags))
        self.counts[split] += len(tokens)

    @_report_write_failure()
    def flush(self) -> None:
        for split, arrays in self._arrays.items():
            count = self.counts[split]
            arrays[:] = [array.resize(exclusive_max=[count]).result() for array in arrays]
            for array, parts in zip(arrays, zip(*self._pending[split], strict=True), strict=False):
                values = np.concatenate(parts)
                array[count - len(values) : count].write(values).result()
            self._pending[split].clear()

    def finish(self, **manifest_fields: Any) -> None:
        """Computes the digest from the stored arrays, so that resuming cannot affect it."""
        self.flush()
        digest = hashlib.sha256(f"{self._tokenizer.fingerprint} {self.counts['train']}".encode())
        token_counts = np.zeros(self._tokenizer.vocab_size, np.int64)
        prompt_tokens = 0
        stop_counter = StopTokenCounter(self._tokenizer)
        for split, (tokens, token_flags) in self._arrays.items():
            for (_, ids), (_, flags) in zip(
                iterate_blocks(tokens), iterate_blocks(token_flags), strict=True
            ):
                digest.update(np.stack([ids, flags], axis=1).data)
                prompt_tokens += int(np.count_nonzero(flags & IS_PROMPT))
                if split == "train":
                    token_counts += np.bincount(ids, minlength=len(token_counts))
                    stop_counter.update(ids, flags)
        frequencies.write_token_counts(self._directory, token_counts.tolist())
        manifest = Manifest(
            tokens=self.counts,
            prompt_tokens=prompt_tokens,
            tokenizer=self._tokenizer.fingerprint,
            digest=digest.hexdigest(),
            stop_tokens=stop_counter.get_stop_tokens(),
            **manifest_fields,
        )
        files.write_json(self._directory / _MANIFEST, dataclasses.asdict(manifest))


@_report_write_failure()
def _open_for_writing(
    directory: epath.Path, dtype: np.dtype, compression: list[Any]
) -> tensorstore.TensorStore:
    codecs = [
        {"name": "bytes", "configuration": {"endian": "little"}},
        *compression,
        {"name": "crc32c"},
    ]
    shards = {"chunk_shape": [_READ_TOKENS], "codecs": codecs}
    metadata = {
        "shape": [0],
        "data_type": dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [_FILE_TOKENS]}},
        "codecs": [{"name": "sharding_indexed", "configuration": shards}],
    }
    spec = _make_spec(directory) | {"store_data_equal_to_fill_value": True}
    if (directory / "zarr.json").exists():
        return tensorstore.open(spec).result()
    return tensorstore.open(spec | {"metadata": metadata}, create=True).result()


def _make_spec(directory: epath.Path) -> dict[str, Any]:
    location = f"{directory}/"
    kvstore = location if "://" in location else {"driver": "file", "path": location}
    return {"driver": "zarr3", "kvstore": kvstore}
