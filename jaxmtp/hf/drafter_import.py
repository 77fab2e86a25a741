"""Opens a DSpark or DFlash checkpoint, and checks that it belongs to a target."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from etils import epath

from jaxmtp.config.model import ModelConfig
from jaxmtp.errors import UserError, require
from jaxmtp.hf import config_json, drafter_config, drafter_tensors, fingerprint, tensors
from jaxmtp.language_model import Params, get_param_shapes
from jaxmtp.model.parameters import DRAFTER
from jaxmtp.runs.metadata import RunMetadata
from jaxmtp.utils import hub

_MASK_EMBEDDING_FILE = "mask_embedding.pt"  # Servers use it instead of the target's embedding.
_ROWS_PER_COMPARISON = 2**12


@dataclasses.dataclass(frozen=True)
class DrafterCheckpoint:
    """A drafter whose weights have not been read, or even downloaded, yet."""

    name: str
    config: ModelConfig  # The target's, with this drafter.
    target_fingerprint: Any  # None unless jaxmtp exported it.

    @classmethod
    def open(cls, drafter: str | os.PathLike[str], target: ModelConfig) -> Self:
        name = os.fspath(drafter)
        directory = hub.fetch_model_files(name, ("config.json", _MASK_EMBEDDING_FILE))
        require(
            not RunMetadata.exists(directory),
            f"The drafter {name} is a run's workdir, which includes its target. Pass it as the "
            "model, or export it with --format=dspark.",
        )
        file = directory / "config.json"
        require(file.exists(), f"{name} is not a drafter checkpoint: it has no config.json.")
        hf_config = config_json.read_object(file)
        require(
            drafter_config.is_drafter_config(hf_config),
            f"{name} is not a DSpark or DFlash checkpoint: its architectures are "
            f"{hf_config.get('architectures')}.",
        )
        require(
            not (directory / _MASK_EMBEDDING_FILE).exists(),
            f"{name} has its own {_MASK_EMBEDDING_FILE}, which is not supported.",
        )
        with config_json.add_error_context(file):
            config = drafter_config.attach_drafter_config(target, hf_config)
        return cls(name, config, hf_config.get(drafter_config.FINGERPRINT_KEY))

    def fetch_weights(self) -> epath.Path:
        return hub.fetch_model_files(self.name, tensors.FILES)

    def read_params(self, targets: Params) -> Params:
        """`targets` has the `ShapeDtypeStruct`s of the "drafter" part."""
        with self._open_tensors() as stored:
            return drafter_tensors.to_params(stored, self.config, targets)

    def check_target(self, target_name: str, read_slice: fingerprint.SliceReader) -> None:
        """Raises unless the target has the weights that the checkpoint copies or fingerprints."""
        if self.target_fingerprint is not None:
            actual = fingerprint.compute_fingerprint(self.config, read_slice)
            require(
                fingerprint.is_same_fingerprint(actual, self.target_fingerprint),
                f"The drafter {self.name} is for another target: the weights of {target_name} do "
                f"not match {drafter_config.FINGERPRINT_KEY} in its config.json. Its README.md "
                "names the target. To pair it with a fine-tuned version, delete that key.",
            )
        with self._open_tensors() as stored:
            for name, part in drafter_tensors.SHARED_TENSORS.items():
                source = fingerprint.get_readout_name(self.config) if part == "readout" else part
                require(
                    name not in stored or _is_copy(stored[name], source, read_slice),
                    f"The drafter {self.name} stores {name}, which differs from the {part} of "
                    f"{target_name}. It is for another target, or has its own {part}, which is "
                    "not supported.",
                )

    @contextlib.contextmanager
    def _open_tensors(self) -> Iterator[Mapping[str, Any]]:
        with tensors.open_safetensors(self.fetch_weights(), use_mmap=False) as stored:
            stored = {name.removeprefix("model."): tensor for name, tensor in stored.items()}
            shapes = get_param_shapes(self.config)[DRAFTER]
            try:
                drafter_tensors.check_tensors(stored, self.config, shapes)
            except UserError as error:
                raise UserError(f"The drafter {self.name}: {error}") from error
            yield stored


def _is_copy(tensor: Any, name: str, read_slice: fingerprint.SliceReader) -> bool:
    """Compares in bfloat16, because either file may store the other's values rounded."""
    row_count = tensor.get_shape()[0]
    for start in range(0, row_count, _ROWS_PER_COMPARISON):
        rows = slice(start, min(start + _ROWS_PER_COMPARISON, row_count))
        actual = tensor[rows]
        expected = read_slice(name, rows).astype(actual.dtype)
        if not np.array_equal(actual.astype(jnp.bfloat16), expected.astype(jnp.bfloat16)):
            return False
    return True
