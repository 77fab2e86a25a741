"""A Hugging Face directory or a hub model, as a stored model."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import jax.numpy as jnp
from etils import epath

from jaxmtp.errors import UserError
from jaxmtp.hf import config_json, tensors
from jaxmtp.hf.fingerprint import SliceReader
from jaxmtp.language_model import Params
from jaxmtp.loading.stored import StoredModel, list_file_versions
from jaxmtp.model.layer_iteration import ParamPiece
from jaxmtp.utils import hub


class StoredHuggingFaceModel(StoredModel):
    def read_params(self, targets: Params) -> Params:
        with tensors.open_safetensors(self._fetch_weights()) as stored:
            return tensors.to_params(stored, self.config, targets)

    def iterate_params(self, targets: Params) -> Iterator[ParamPiece]:
        with tensors.open_safetensors(self._fetch_weights(), use_mmap=False) as stored:
            yield from tensors.iterate_params(stored, self.config, targets)

    @contextlib.contextmanager
    def open_slices(self) -> Iterator[SliceReader]:
        with tensors.open_safetensors(self._fetch_weights(), use_mmap=False) as stored:
            yield tensors.create_slice_reader(stored, self.config)

    def get_dtype(self, parts: Collection[str]) -> jnp.dtype:
        return self._read_dtype(self._fetch_weights(), parts)

    def estimate_dtype(self, parts: Collection[str]) -> jnp.dtype:
        try:
            return self._read_dtype(self.directory, parts)
        except UserError:
            return jnp.dtype(config_json.read_declared_dtype(self.directory))

    def get_identity(self) -> Any:
        return list_file_versions(self._fetch_weights())

    def _read_dtype(self, directory: epath.Path, parts: Collection[str]) -> jnp.dtype:
        with tensors.open_safetensors(directory) as stored:
            return tensors.get_common_dtype(stored, self.config, parts)

    def _fetch_weights(self) -> epath.Path:
        return hub.fetch_model_files(self.name, tensors.FILES)
