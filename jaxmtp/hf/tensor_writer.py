"""Writes sharded safetensors files one tensor at a time. `save_file` needs a whole shard."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.typing import DTypeLike

from jaxmtp.errors import require
from jaxmtp.hf import copying
from jaxmtp.hf.remote_tensors import DTYPES, LENGTH_BYTES
from jaxmtp.hf.tensors import INDEX_FILE
from jaxmtp.utils import files

_SHARD_BYTES = 5 * 10**9
_DATA_ALIGNMENT = 8


def resolve_stored_dtype(dtype: DTypeLike) -> jnp.dtype:
    dtype = jnp.dtype(dtype)
    require(dtype.name in DTYPES.values(), f"dtype must be one of {', '.join(DTYPES.values())}.")
    return dtype


class SafetensorsWriter:
    """Writes every header first, so that the tensors can arrive in any order."""

    def __init__(
        self, directory: epath.Path, shapes: Mapping[str, tuple[int, ...]], dtype: jnp.dtype
    ):
        from huggingface_hub import split_state_dict_into_shards_factory

        self._dtype = dtype
        self._locations: dict[str, tuple[Path, int]] = {}  # Of the tensors not yet written.
        split = split_state_dict_into_shards_factory(
            dict(shapes),
            get_storage_size=self._count_bytes,
            filename_pattern="model{suffix}.safetensors",
            max_shard_size=_SHARD_BYTES,
        )
        directory.mkdir(exist_ok=True)
        for file, names in split.filename_to_tensors.items():
            self._write_header(Path(directory / file), {name: shapes[name] for name in names})
        if split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            files.write_json(directory / INDEX_FILE, index)

    def write(self, name: str, tensor: np.ndarray) -> None:
        file, offset = self._locations.pop(name)
        (contiguous,) = copying.make_contiguous([tensor], self._dtype)
        with file.open("r+b") as stream:
            stream.seek(offset)
            stream.write(contiguous.view(np.uint8).data)

    def check_complete(self) -> None:
        assert not self._locations, f"The tensors {sorted(self._locations)} were not written."

    def _count_bytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * self._dtype.itemsize

    def _write_header(self, file: Path, shapes: Mapping[str, tuple[int, ...]]) -> None:
        code = next(code for code, name in DTYPES.items() if name == self._dtype.name)
        offsets = {}
        end = 0
        for name, shape in shapes.items():
            offsets[name] = end, end + self._count_bytes(shape)
            end = offsets[name][1]
        entries = {
            name: {"dtype": code, "shape": shapes[name], "data_offsets": offsets[name]}
            for name in shapes
        }
        header = json.dumps({"__metadata__": {"format": "pt"}} | entries).encode()
        header += b" " * (-len(header) % _DATA_ALIGNMENT)
        file.write_bytes(len(header).to_bytes(LENGTH_BYTES, "little") + header)
        for name, (start, _) in offsets.items():
            self._locations[name] = file, LENGTH_BYTES + len(header) + start
