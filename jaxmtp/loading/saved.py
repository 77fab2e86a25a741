"""`save`, which stores any `Model` exactly, and the stored model that reads it back."""

import contextlib
import dataclasses
import os
from collections.abc import Collection, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
from etils import epath

from jaxmtp.config.model import (
    ModelConfig,
    add_custom_settings,
    get_model_fields,
    remove_custom_drafter,
)
from jaxmtp.config.schema import DataConfig
from jaxmtp.data import frequencies
from jaxmtp.data.tokenizer import FILES as TOKENIZER_FILES
from jaxmtp.data.tokenizer import Tokenizer
from jaxmtp.errors import require
from jaxmtp.hf.fingerprint import SliceReader
from jaxmtp.language_model import Model, Params, get_param_shapes
from jaxmtp.loading.run import get_stored_targets, iterate_checkpoint
from jaxmtp.loading.stored import StoredModel
from jaxmtp.model.layer_iteration import ParamPiece
from jaxmtp.parallel import distributed
from jaxmtp.runs import checkpoints
from jaxmtp.utils import files
from jaxmtp.utils.versioned import read_versioned

FILE = "model.json"
FORMAT_VERSION = 1
_WEIGHTS_DIRECTORY = "weights"
_MARKER_FILE = ".jaxmtp-save"  # Written first, so that an interrupted save can be repeated.


@dataclasses.dataclass(frozen=True)
class _Manifest:
    config: ModelConfig
    custom: dict[str, Any]  # The settings of a custom drafter.
    data: DataConfig
    revision: int  # The directory in weights/. Each save writes a new one before this file.
    version: int = FORMAT_VERSION


def save(model: Model, out: str | os.PathLike[str], *, overwrite: bool = False) -> epath.Path:
    """Writes `model` with its config and tokenizer, for `load` and every command's `--model`.

    Every host must call it. The parameters keep their dtypes.

    Args:
      model: Any model, such as the result of a custom training loop.
      out: A new or empty directory, on a disk or in a gs:// bucket.
      overwrite: Allows a directory that `save` wrote. Its weights are deleted only after the new
        ones are complete.
    """
    directory = files.resolve_path(out)
    checkpoints.check_path(directory)
    require(
        jax.tree.map(jnp.shape, model.params)
        == jax.tree.map(jnp.shape, get_param_shapes(model.config)),
        "model.params differs in names or shapes from the parameters that model.config describes.",
    )
    if is_saved := (directory / FILE).exists():
        require(
            overwrite, f"{directory} contains a saved model. Pass overwrite=True to replace it."
        )
    elif not (directory / _MARKER_FILE).exists():
        require(not files.list_directory(directory), f"{directory} is not empty or a saved model.")
    previous = read_versioned(directory / FILE, _Manifest, FORMAT_VERSION) if is_saved else None
    revision = previous.revision + 1 if previous else 1
    weights = directory / _WEIGHTS_DIRECTORY
    distributed.wait_at_barrier()  # Every host has read the directory.
    if distributed.is_primary_process():
        files.write_atomically(directory / _MARKER_FILE, "")
        # An interrupted save may have left this revision.
        (weights / str(revision)).rmtree(missing_ok=True)
    distributed.wait_at_barrier()
    with checkpoints.CheckpointWriter(directory, 2, _WEIGHTS_DIRECTORY) as writer:
        writer.save(revision, {"params": jax.tree.map(jnp.asarray, model.params)})
    if distributed.is_primary_process():
        _write_model_files(model, directory, revision)
        (weights / str(revision - 1)).rmtree(missing_ok=True)
    distributed.wait_at_barrier()
    return directory


def _write_model_files(model: Model, directory: epath.Path, revision: int) -> None:
    if model.tokenizer:
        model.tokenizer.save(directory)
    else:
        for name in TOKENIZER_FILES:
            (directory / name).unlink(missing_ok=True)
    frequencies.write_token_counts(directory, model.token_counts)
    config = ModelConfig(**get_model_fields(model.config))
    manifest = _Manifest(config, getattr(model.config, "custom", {}), model.data_config, revision)
    files.write_json(directory / FILE, dataclasses.asdict(manifest))


@dataclasses.dataclass(frozen=True)
class SavedModel(StoredModel):
    weights_directory: epath.Path

    @classmethod
    def open(cls, name: str, directory: epath.Path, tokenizer: Tokenizer | None) -> Self:
        manifest = read_versioned(directory / FILE, _Manifest, FORMAT_VERSION)
        config = add_custom_settings(manifest.config, manifest.custom)
        weights = directory / _WEIGHTS_DIRECTORY / str(manifest.revision)
        fields = name, directory, remove_custom_drafter(config), tokenizer, manifest.data
        return cls(*fields, weights, custom_config=config)

    def read_params(self, targets: Params) -> Params:
        reader = checkpoints.ParamReader(self.weights_directory)
        all_targets = get_stored_targets(self, self.weights_directory) | targets
        params = {part: reader.read(part, None, tree) for part, tree in all_targets.items()}
        reader.verify()
        requested = {part: params[part] for part in targets}
        return jax.tree.map(lambda param, target: param.astype(target.dtype), requested, targets)

    def iterate_params(self, targets: Params) -> Iterator[ParamPiece]:
        all_targets = get_stored_targets(self, self.weights_directory) | targets
        return iterate_checkpoint(self.weights_directory, all_targets, targets)

    def open_slices(self) -> contextlib.AbstractContextManager[SliceReader]:
        return contextlib.nullcontext(checkpoints.ParamReader(self.weights_directory).read_slice)

    def get_dtype(self, parts: Collection[str]) -> jnp.dtype:
        shapes = checkpoints.ParamReader(self.weights_directory).read_shapes()
        return jnp.result_type(
            *(leaf.dtype for leaf in jax.tree.leaves([shapes[p] for p in parts]))
        )

    def get_identity(self) -> Any:
        checksum = checkpoints.ParamReader(self.weights_directory).read_saved_checksum()
        return str(self.weights_directory), checksum
