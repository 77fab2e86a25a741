"""Memory-maps one file of token ids: nanoGPT's or llm.c's .bin, or NumPy's .npy."""

import dataclasses
import math
import mmap
import sys
from typing import Any, BinaryIO, NamedTuple, Self

import fsspec
import numpy as np
from jaxtyping import Int

from jaxmtp.data.sources import SourceFile, add_file_context
from jaxmtp.errors import UserError, require

EXTENSIONS = (".bin", ".npy")
# llm.c's header is 256 int32 values: a magic number, a version, the token count, and zeros.
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_MAGIC_NUMBERS = range(20240000, 20250000)  # Dates. Its checkpoints have them too.
# Otherwise each of thousands of shards holds a file descriptor.
_MMAP_OPTIONS: dict[str, Any] = {"trackfd": False} if sys.version_info >= (3, 13) else {}
_SAMPLE_BYTES = 2**16
_MAX_HIGH_HALF = 4  # Of a 32-bit id, in a vocabulary of up to 327,680 tokens.
_DTYPE_REMEDY = "Set data.token_dtype to the dtype that it was written with, or save it as .npy."


class _Layout(NamedTuple):
    offset: int  # The header's size in bytes.
    dtype: np.dtype
    shape: tuple[int, ...]
    is_column_major: bool = False


@dataclasses.dataclass(frozen=True)
class TokenFile:
    """A 2-D array is read as its concatenated rows."""

    path: str
    layout: _Layout
    mapping: mmap.mmap
    array: Int[np.ndarray, "..."]  # 1-D, unless the file is column-major.

    @classmethod
    def open(cls, file: SourceFile, token_dtype: str, vocab_size: int) -> Self:
        """Checks the header and the size, but not the ids."""
        with add_file_context(file):
            require(
                not fsspec.utils.infer_compression(file.path.lower()),
                "it is compressed, so it cannot be memory-mapped. Decompress it first.",
            )
            require(
                "file" in file.filesystem.protocol,
                "it is remote, so it cannot be memory-mapped. Copy it to a local or mounted disk.",
            )
            require(file.size, "it is empty.")
            with file.open("rb") as stream:
                if file.format == ".npy":
                    layout = _read_npy_layout(stream)
                else:
                    layout = _read_bin_layout(stream, file.size, token_dtype, vocab_size)
                _check_size(layout, file.size)
                mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ, **_MMAP_OPTIONS)
        array = np.frombuffer(mapping, layout.dtype, offset=layout.offset)
        if layout.is_column_major:
            array = array.reshape(layout.shape, order="F")
        return cls(file.path, layout, mapping, array)

    def __len__(self) -> int:
        return self.array.size

    def prefetch(self, start: int, stop: int) -> None:
        """Starts reading from disk. A page fault would block, and read far more than the range."""
        if self.array.ndim == 1:
            itemsize = self.array.itemsize
            first_byte = self.layout.offset + start * itemsize
            padding = first_byte % mmap.PAGESIZE
            byte_count = padding + (stop - start) * itemsize
            self.mapping.madvise(mmap.MADV_WILLNEED, first_byte - padding, byte_count)

    def read(self, start: int, stop: int) -> Int[np.ndarray, " n"]:
        """Returns the ids in the file's dtype."""
        if self.array.ndim == 1:
            return self.array[start:stop]
        width = self.array.shape[1]
        first_row, column = divmod(start, width)
        rows = self.array[first_row : -(-stop // width)]
        if width > stop - start:  # Copying entire rows would be unbounded.
            head = rows[0, column : column + stop - start]
            return np.concatenate([head, rows[-1, : stop - start - len(head)]])
        return rows.reshape(-1)[column : column + stop - start]


def is_token_file(file: SourceFile) -> bool:
    return file.format in EXTENSIONS


def _read_npy_layout(stream: BinaryIO) -> _Layout:
    """Parses only the header, so nothing is unpickled."""
    npy = np.lib.format
    try:
        is_version_1 = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, is_column_major, dtype = read_header(stream)
    except ValueError as error:
        raise UserError(f"it has no valid .npy header: {error}") from error
    require(
        not dtype.hasobject,
        "it contains pickled objects, which are never loaded. Save one flat integer array.",
    )
    require(dtype.kind in "iu", f"its dtype is {dtype}, but token ids must be integers.")
    require(len(shape) in (1, 2), f"its shape is {shape}, but token ids must be 1-D or 2-D.")
    return _Layout(stream.tell(), dtype, shape, is_column_major)


def _read_bin_layout(stream: BinaryIO, size: int, token_dtype: str, vocab_size: int) -> _Layout:
    sample = stream.read(_SAMPLE_BYTES)
    header = np.frombuffer(sample[:_LLMC_HEADER_BYTES].ljust(_LLMC_HEADER_BYTES, b"\0"), "<i4")
    magic, version, token_count = header[:3].tolist()
    if dtype_name := _LLMC_DTYPES.get((magic, version)):
        return _Layout(_LLMC_HEADER_BYTES, np.dtype(dtype_name), (token_count,))
    require(
        magic not in _LLMC_MAGIC_NUMBERS or header[128:].any(),
        f"its llm.c header has magic number {magic} and version {version}, but a token shard has "
        f"{' or '.join(map(str, _LLMC_DTYPES))}.",
    )
    require(not sample.startswith(b"\x93NUMPY"), "it is a NumPy file. Rename it to .npy.")
    require(not sample.startswith(b"PK\3\4"), "it is a zip archive, as torch.save writes.")
    if token_dtype == "auto":
        _check_uint16(sample, vocab_size)
    dtype = np.dtype("uint16" if token_dtype == "auto" else token_dtype).newbyteorder("<")
    require(
        size % dtype.itemsize == 0,
        f"its size of {size:,} bytes is not a multiple of {dtype.itemsize}, so it is truncated or "
        f"its dtype is not {dtype.name} (data.token_dtype={token_dtype}).",
    )
    return _Layout(0, dtype, (size // dtype.itemsize,))


def _check_uint16(sample: bytes, vocab_size: int) -> None:
    """Wider ids and text both pass a range check when they are read as uint16."""
    require(
        b"\0" in sample or not sample.isascii(),
        f"it has no header and contains text, starting with {sample[:40]!r}, not token ids.",
    )
    pairs = np.frombuffer(sample, "<u2", len(sample) // 4 * 2).reshape(-1, 2)
    is_high_half = (pairs <= _MAX_HIGH_HALF).sum(axis=0) > 0.99 * len(pairs)
    require(
        is_high_half[0] == is_high_half[1],
        "it has no header, and every second uint16 value is near 0, as in uint32 or int64 ids. "
        f"{_DTYPE_REMEDY}",
    )
    require(
        vocab_size <= 2**16,
        f"it has no header, and the default uint16 cannot hold all {vocab_size:,} token ids. "
        f"{_DTYPE_REMEDY}",
    )


def _check_size(layout: _Layout, size: int) -> None:
    token_count = math.prod(layout.shape)
    expected_size = layout.offset + token_count * layout.dtype.itemsize
    require(
        size == expected_size,
        f"it {'is truncated' if size < expected_size else 'has trailing data'}: its header "
        f"declares {token_count:,} {layout.dtype.name} tokens, which take {expected_size:,} "
        f"bytes, but it has {size:,}.",
    )
