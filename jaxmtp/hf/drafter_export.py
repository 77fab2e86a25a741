"""Writes a model's block drafter as a DSpark or DFlash checkpoint."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.typing import DTypeLike

from jaxmtp.config.model import ModelConfig
from jaxmtp.config.schema import ExportFormat
from jaxmtp.errors import require
from jaxmtp.hf import drafter_card, drafter_config, drafter_tensors, fingerprint, model_card
from jaxmtp.hf.output_directory import stage_export
from jaxmtp.hf.tensor_writer import SafetensorsWriter, resolve_stored_dtype
from jaxmtp.language_model import Model, Params
from jaxmtp.model.parameters import DRAFTER
from jaxmtp.utils import files

_ZERO_MARKOV_RANK = 32  # One block of llama.cpp's quantized types.


def check_format(config: ModelConfig, format: ExportFormat, trunk_only: bool) -> None:
    if format == "dspark":
        require(config.drafter.layers, "The model has no block drafter for --format=dspark.")
        require(
            not trunk_only, "--format=dspark exports only the drafter. Omit it or --trunk_only."
        )
    else:
        require(
            trunk_only or not config.drafter.layers,
            f"--format={format} cannot store the model's block drafter. --format=dspark exports "
            "the drafter, and --trunk_only exports its target.",
        )


def write_drafter(
    model: Model,
    directory: epath.Path,
    dtype: DTypeLike | None,
    read_slice: fingerprint.SliceReader | None = None,
) -> None:
    """With `read_slice`, `model.params` needs only the drafter."""
    dtype = resolve_stored_dtype(dtype or jnp.bfloat16)
    read_slice = read_slice or functools.partial(_slice_params, model.params)
    config, params = _add_zero_markov_head(model.config, jax.device_get(model.params[DRAFTER]))
    named_tensors = drafter_tensors.from_params(params, config)
    hf_config = drafter_config.to_drafter_config(config) | {
        "dtype": dtype.name,
        "torch_dtype": dtype.name,
        drafter_config.FINGERPRINT_KEY: fingerprint.compute_fingerprint(config, read_slice),
    }
    card = drafter_card.format_drafter_card(model)
    with stage_export(directory) as staging_directory:
        shapes = {name: tensor.shape for name, tensor in named_tensors.items()}
        writer = SafetensorsWriter(staging_directory, shapes, dtype)
        for name, tensor in named_tensors.items():
            writer.write(name, tensor)
        files.write_atomically(staging_directory / model_card.FILE, card)
        files.write_json(staging_directory / "config.json", hf_config)


def _slice_params(params: Params, name: str, index: int | slice) -> np.ndarray:
    weight: Any = functools.reduce(dict.__getitem__, name.split("."), params)
    return jax.device_get(weight[index])


def _add_zero_markov_head(config: ModelConfig, params: Params) -> tuple[ModelConfig, Params]:
    """The servers' DSpark models require a Markov head. One of zeros changes no output."""
    if config.drafter.markov_rank or drafter_config.has_dflash_layout(config.drafter):
        return config, params
    zeros = np.zeros((config.vocab_size, _ZERO_MARKOV_RANK), np.float32)
    params = params | {"markov_embedding": zeros, "markov_readout": zeros}
    if config.drafter.confidence_head:
        params["confidence_weight"] = np.pad(params["confidence_weight"], (0, _ZERO_MARKOV_RANK))
    drafter = dataclasses.replace(config.drafter, markov_rank=_ZERO_MARKOV_RANK)
    return dataclasses.replace(config, drafter=drafter), params
