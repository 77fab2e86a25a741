"""Puts a model's weights on the devices that decode with them."""

import itertools
import os
import typing
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh
from jax.typing import DTypeLike

from jaxmtp.config.model import Precision
from jaxmtp.decoding.memory import select_tensor_size
from jaxmtp.errors import require
from jaxmtp.language_model import Model
from jaxmtp.loading import StoredModel, open_model
from jaxmtp.model.inference import InferenceParams
from jaxmtp.model.layer_iteration import iterate_pieces
from jaxmtp.platforms import hardware


def get_inference_params(model: Model) -> InferenceParams:
    """The model's weights in decoding's layout. They are converted once, and stay with it."""
    if weights := model.get_inference_params():
        return weights
    with jax.set_mesh(None):
        source: Any = jnp.asarray(model.readout).sharding
        is_meshed = isinstance(source, jax.NamedSharding)
        devices = list(np.ravel(source.mesh.devices) if is_meshed else source.device_set)
        minimum = source.mesh.shape.get("tensor", 1) if is_meshed else 1
        dtype = hardware.resolve_compute_dtype(model.config.dtype)
        memory = hardware.get_attached_devices().chip.memory
        tensor = select_tensor_size(model.config, dtype.itemsize, memory, len(devices), minimum)
        # Every host runs the same programs on a model that spans them.
        mesh = create_mesh(devices[:tensor] if source.is_fully_addressable else devices, tensor)
        pieces = iterate_pieces(model.params, model.config.layers)
        weights = InferenceParams.create(model.config, model.token_count, mesh, pieces)
    model.set_inference_params(weights)
    return weights


def load_for_decoding(
    model: str | os.PathLike[str] | StoredModel,
    dtype: DTypeLike = "auto",
    tensor: int = 0,
    *,
    drafter: str | os.PathLike[str] | None = None,
) -> Model:
    """Loads a model one layer at a time, straight into decoding's layout on this host's devices.

    Args:
      model: A run's workdir, a Hugging Face directory or a hub name.
      dtype: float32, bfloat16, or "auto" for bfloat16 on devices that support it.
      tensor: The number of devices to shard it over. 0 is the fewest on which it takes at most half
        of the memory.
      drafter: As for `load`.
    """
    stored = model if isinstance(model, StoredModel) else open_model(model)
    stored = stored.attach_drafter(drafter) if drafter else stored
    dtype = hardware.resolve_compute_dtype(typing.cast(Precision, dtype))
    devices = jax.local_devices()
    require(0 <= tensor <= len(devices), f"tensor must be from 0 to {len(devices)}, not {tensor}.")
    memory = hardware.get_attached_devices().chip.memory
    itemsize = jnp.dtype(dtype).itemsize
    tensor = select_tensor_size(
        stored.config, itemsize, memory, tensor or len(devices), tensor or 1
    )
    mesh = create_mesh(devices[:tensor], tensor)
    with jax.set_mesh(mesh):
        loaded = stored.describe(dtype)
        pieces = stored.iterate_params(loaded.params)
        weights = InferenceParams.create(loaded.config, loaded.token_count, mesh, pieces)
    loaded.set_inference_params(weights)
    return loaded


def list_replica_meshes(mesh: Mesh) -> list[Mesh]:
    """Meshes of the same shape on this host's other devices."""
    if mesh.is_multi_process:
        return []
    others = [device for device in jax.local_devices() if device not in mesh.local_devices]
    groups = itertools.batched(others, mesh.size)
    return [create_mesh(group, mesh.size) for group in groups if len(group) == mesh.size]


def create_mesh(devices: Sequence[jax.Device], tensor: int) -> Mesh:
    # No partition rule names the first axis, so its devices compute the same values.
    array = np.reshape(np.array(devices), (-1, tensor))
    return Mesh(array, ("duplicate", "tensor"), (AxisType.Auto,) * 2)
