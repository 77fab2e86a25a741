"""The interface of a stored model, and a stored trunk with another checkpoint's drafter."""

import abc
import contextlib
import dataclasses
import logging
import os
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath
from jax.typing import DTypeLike

from jaxmtp.config.model import ModelConfig
from jaxmtp.config.schema import DataConfig
from jaxmtp.config.user_code import is_reference
from jaxmtp.data import frequencies
from jaxmtp.data.tokenizer import Tokenizer
from jaxmtp.errors import require
from jaxmtp.hf.drafter_import import DrafterCheckpoint
from jaxmtp.hf.fingerprint import SliceReader
from jaxmtp.language_model import Model, Params, get_param_dtype, get_param_shapes
from jaxmtp.model.freezing import split_parts
from jaxmtp.model.layer_iteration import ParamPiece
from jaxmtp.model.parameters import DRAFTER
from jaxmtp.parallel import sharding
from jaxmtp.utils import hub

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class StoredModel(abc.ABC):
    """A model whose weights have not been read, or even downloaded, yet."""

    name: str
    directory: epath.Path
    config: ModelConfig
    tokenizer: Tokenizer | None
    data_config: DataConfig
    # As stored. `config` omits a custom drafter, so that opening a model imports no code.
    custom_config: ModelConfig | None = dataclasses.field(default=None, kw_only=True)

    @abc.abstractmethod
    def read_params(self, targets: Params) -> Params:
        """Takes a `ShapeDtypeStruct` for each weight, with the dtype and sharding it should get."""

    @abc.abstractmethod
    def iterate_params(self, targets: Params) -> Iterator[ParamPiece]:
        """As `read_params`, but holds one top-level part or trunk layer at a time.

        Yields `(part, layer_index, params)` in no fixed order of parts. "blocks" comes one
        unstacked layer at a time, and other parts have a `layer_index` of None. `targets` may omit
        parts. Exhaust the iterator: a run's checksum is verified at its end.
        """

    @abc.abstractmethod
    def open_slices(self) -> contextlib.AbstractContextManager[SliceReader]:
        """Reads slices of the trunk's parameters in their stored dtype, without a checksum."""

    @abc.abstractmethod
    def get_dtype(self, parts: Collection[str]) -> jnp.dtype:
        """The narrowest dtype that represents every parameter of the top-level `parts` exactly."""

    def estimate_dtype(self, parts: Collection[str]) -> jnp.dtype:
        """As `get_dtype`, but downloads nothing, and is exact only if the weights are present."""
        return self.get_dtype(parts)

    @abc.abstractmethod
    def get_identity(self) -> Any:
        """A value that changes when the parameters do."""

    @property
    def custom_drafter(self) -> str:
        """The class that the stored config names, which is not imported."""
        return self.custom_config.custom_drafter if self.custom_config else ""

    def check_drafter_target(self) -> None:
        """Raises if an attached drafter is for other weights. It may download both models."""
        return

    def detach_drafter(self) -> "StoredModel":
        """The model that `attach_drafter` was called on, if it was."""
        return self

    def attach_drafter(self, drafter: str | os.PathLike[str]) -> "StoredModel":
        if self.custom_drafter and is_reference(os.fspath(drafter)):
            changes: dict[str, Any] = {"custom_drafter": os.fspath(drafter)}
            assert self.custom_config
            config = dataclasses.replace(self.custom_config, **changes)
            return dataclasses.replace(self, config=config)
        checkpoint = DrafterCheckpoint.open(drafter, self.config)
        fields = self.name, self.directory, checkpoint.config, self.tokenizer, self.data_config
        return _StoredPair(*fields, self.detach_drafter(), checkpoint)

    def load(self, dtype: DTypeLike) -> Model:
        model = self.describe(dtype)
        return model.replace(params=self.read_params(model.params))

    def describe(self, dtype: DTypeLike) -> Model:
        """The model, with a sharded `ShapeDtypeStruct` for each parameter."""
        if self.custom_drafter and not self.config.custom_drafter:
            logger.info(
                f"Loading {self.name} without its custom drafter. If you trust that code, pass "
                f"--drafter={self.custom_drafter!r}."
            )
        dtype = jnp.dtype(dtype)
        require(
            dtype in (jnp.float32, jnp.bfloat16), f"dtype must be float32 or bfloat16, not {dtype}."
        )
        changes: dict[str, Any] = {"dtype": dtype.name, "attention": "auto"}
        config = dataclasses.replace(self.config, **changes)
        shapes = jax.tree.map_with_path(
            lambda path, shape: shape.update(dtype=get_param_dtype(path, dtype)),
            get_param_shapes(config),
        )
        params = sharding.add_shardings(shapes)
        counts = tuple(frequencies.read_token_counts(self.directory))
        hub_name = self.name if hub.is_hub_name(self.name) else ""
        return Model(
            params, config, self.tokenizer, counts, str(self.directory), self.data_config, hub_name
        )


@dataclasses.dataclass(frozen=True)
class _StoredPair(StoredModel):
    """One stored model's trunk, with the block drafter of another checkpoint."""

    target: StoredModel
    drafter: DrafterCheckpoint

    def read_params(self, targets: Params) -> Params:
        self.check_drafter_target()
        trunk_targets, _ = split_parts([DRAFTER], targets)
        # A run's checksum covers its own heads too.
        own_targets = sharding.add_shardings(get_param_shapes(self.target.config))
        _, trunk = split_parts(trunk_targets, self.target.read_params(own_targets | trunk_targets))
        return trunk | {DRAFTER: self.drafter.read_params(targets[DRAFTER])}

    def iterate_params(self, targets: Params) -> Iterator[ParamPiece]:
        self.check_drafter_target()
        trunk_targets, drafter_targets = split_parts([DRAFTER], targets)
        if drafter_targets:
            yield DRAFTER, None, self.drafter.read_params(targets[DRAFTER])
        yield from self.target.iterate_params(trunk_targets)

    def open_slices(self) -> contextlib.AbstractContextManager[SliceReader]:
        return self.target.open_slices()

    def get_dtype(self, parts: Collection[str]) -> jnp.dtype:
        return jnp.dtype("float32") if DRAFTER in parts else self.target.get_dtype(parts)

    def estimate_dtype(self, parts: Collection[str]) -> jnp.dtype:
        return self.get_dtype(parts) if DRAFTER in parts else self.target.estimate_dtype(parts)

    def get_identity(self) -> Any:
        return self.target.get_identity(), list_file_versions(self.drafter.fetch_weights())

    def check_drafter_target(self) -> None:
        with self.target.open_slices() as read_slice:
            self.drafter.check_target(self.name, read_slice)

    def detach_drafter(self) -> StoredModel:
        return self.target


def list_file_versions(directory: epath.Path) -> list[tuple[str, float]]:
    return [(str(file), file.stat().mtime) for file in sorted(directory.glob("*.safetensors"))]
