"""A checkpoint of a run, as a stored model."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from jaxmtp.errors import UserError, require
from jaxmtp.hf.fingerprint import SliceReader
from jaxmtp.language_model import Params, get_param_shapes
from jaxmtp.loading.stored import StoredModel
from jaxmtp.model.freezing import apply_frozen_dtype, get_part_dtype, split_parts
from jaxmtp.model.layer_iteration import ParamPiece, iterate_targets
from jaxmtp.parallel import sharding
from jaxmtp.parallel.sharding import CUSTOM_DRAFTER
from jaxmtp.runs import checkpoints, frozen_params
from jaxmtp.runs.metadata import RunMetadata


@dataclasses.dataclass(frozen=True)
class StoredRun(StoredModel):
    metadata: RunMetadata
    step: int | None  # None is the latest.

    def read_params(self, targets: Params) -> Params:
        step = self._get_step()
        saved_shapes = apply_frozen_dtype(
            self.metadata.config, self._add_other_parts(targets, step)
        )
        checkpointed, frozen = split_parts(self.metadata.frozen_parts, saved_shapes)
        with _advise_on_corruption():
            items = checkpoints.restore_checkpoint(self.directory, step, {"params": checkpointed})
        params = items["params"] | frozen_params.restore_frozen_params(self.directory, frozen)
        return jax.tree.map(_cast_and_free, {part: params[part] for part in targets}, targets)

    def iterate_params(self, targets: Params) -> Iterator[ParamPiece]:
        step = self._get_step()
        all_targets = self._add_other_parts(targets, step)
        checkpointed, frozen = split_parts(self.metadata.frozen_parts, all_targets)
        if frozen.keys() & targets.keys():
            with frozen_params.open_frozen_params(self.directory) as directory:
                yield from iterate_checkpoint(directory, frozen, targets)
        if checkpointed.keys() & targets.keys():
            with _advise_on_corruption():
                directory = checkpoints.get_checkpoint_directory(self.directory, step)
                yield from iterate_checkpoint(directory, checkpointed, targets)

    @contextlib.contextmanager
    def open_slices(self) -> Iterator[SliceReader]:
        step = self._get_step()

        def read_slice(name: str, index: int | slice) -> np.ndarray:
            if name.partition(".")[0] in self.metadata.frozen_parts:
                with frozen_params.open_frozen_params(self.directory) as directory:
                    return checkpoints.ParamReader(directory).read_slice(name, index)
            with _advise_on_corruption():
                directory = checkpoints.get_checkpoint_directory(self.directory, step)
                return checkpoints.ParamReader(directory).read_slice(name, index)

        yield read_slice

    def get_dtype(self, parts: Collection[str]) -> jnp.dtype:
        return jnp.result_type(*(get_part_dtype(self.metadata.config, part) for part in parts))

    def get_identity(self) -> Any:
        return RunMetadata.read(self.directory), self._get_step()

    def _add_other_parts(self, targets: Params, step: int) -> Params:
        """A checksum covers the parts that `targets` omits too."""
        directory = checkpoints.get_checkpoint_directory(self.directory, step)
        if CUSTOM_DRAFTER in self.metadata.frozen_parts:
            directory = frozen_params.get_checkpoint_directory(self.directory)
        return get_stored_targets(self, directory) | targets

    def _get_step(self) -> int:
        step = self.step or checkpoints.get_latest_step(self.directory)
        require(step, f"The run in {self.directory} has no checkpoint yet.")
        return step


def get_stored_targets(model: StoredModel, directory: epath.Path) -> Params:
    """Every part. A custom drafter's shapes come from the checkpoint in `directory`."""
    shapes = get_param_shapes(model.config)
    if model.custom_drafter:
        stored_shapes = checkpoints.ParamReader(directory).read_shapes()[CUSTOM_DRAFTER]
        require(
            CUSTOM_DRAFTER not in shapes
            or jax.tree.map(jnp.shape, shapes[CUSTOM_DRAFTER])
            == jax.tree.map(jnp.shape, stored_shapes),
            f"The parameters of {model.config.custom_drafter} differ in name or shape from those "
            f"that {model.name} stores.",
        )
        shapes = shapes | {CUSTOM_DRAFTER: stored_shapes}
    return sharding.add_shardings(shapes)


def iterate_checkpoint(
    directory: epath.Path, targets: Params, requested_parts: Collection[str]
) -> Iterator[ParamPiece]:
    reader = checkpoints.ParamReader(directory)
    for part, layer_index, piece_targets in iterate_targets(targets):
        params = reader.read(part, layer_index, piece_targets)
        if part in requested_parts:
            yield part, layer_index, jax.tree.map(_cast_and_free, params, piece_targets)
    reader.verify()


@contextlib.contextmanager
def _advise_on_corruption() -> Iterator[None]:
    try:
        yield
    except checkpoints.CorruptCheckpointError as error:
        advice = "Move a corrupt checkpoint away, and the one before it is used."
        raise UserError(f"{error}\n{advice}") from error


def _cast_and_free(weight: jax.Array, target: jax.ShapeDtypeStruct) -> jax.Array:
    """Frees `weight` after the cast, so that memory never holds two copies of the model."""
    converted = weight.astype(target.dtype).block_until_ready()
    if weight.dtype != target.dtype:
        weight.delete()
    return converted
