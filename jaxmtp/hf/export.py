"""Writes a model as a Hugging Face directory, for transformers or for vLLM."""

import collections
import dataclasses
import functools
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.typing import DTypeLike

from jaxmtp.config.model import BlockDrafterConfig, HeadsConfig, ModelConfig
from jaxmtp.config.schema import ExportFormat
from jaxmtp.data import frequencies
from jaxmtp.errors import require
from jaxmtp.hf import config_json, drafter_export, model_card, tensors
from jaxmtp.hf.output_directory import check_output_directory, stage_export
from jaxmtp.hf.tensor_writer import SafetensorsWriter, resolve_stored_dtype
from jaxmtp.language_model import Model, Params
from jaxmtp.model.freezing import get_trunk_parts
from jaxmtp.model.layer_iteration import ParamPiece, iterate_pieces
from jaxmtp.model.parameters import get_head_name
from jaxmtp.parallel import sharding
from jaxmtp.utils import files

logger = logging.getLogger(__name__)


def get_export_incompatibility(
    config: ModelConfig, format: ExportFormat = "transformers"
) -> str | None:
    if not config.mtp.depth:
        return None
    if config.custom_drafter:
        return "Serving engines have no custom drafters"
    if config.mtp.kind == "parallel":
        return "Serving engines have no parallel heads"
    if config.mtp.chaining == "pre_norm":
        return "Serving engines chain heads after the final norm, and these are chained before it"
    if format == "vllm" and config.qkv_bias:
        return "vLLM's draft loader would drop these heads' query, key and value biases"
    return None


def check_export(
    config: ModelConfig, out: epath.Path, format: ExportFormat, trunk_only: bool, overwrite: bool
) -> None:
    formats = get_args(ExportFormat)
    require(format in formats, f"format must be one of {', '.join(formats)}, not {format!r}.")
    drafter_export.check_format(config, format, trunk_only)
    config_json.to_hf_config(config)  # Raises for a trunk that has no Hugging Face layout.
    reason = None if trunk_only else get_export_incompatibility(config, format)
    require(not reason, f"{reason}. --trunk_only exports the model without them.")
    check_output_directory(out, overwrite)


def export(
    model: Model,
    out: str | os.PathLike[str],
    format: ExportFormat = "transformers",
    *,
    trunk_only: bool = False,
    dtype: DTypeLike | None = None,
    overwrite: bool = False,
) -> epath.Path:
    """Writes `model` to the directory `out`, in `dtype` or else that of its trunk.

    A shared head is written once for each depth. Heads that the format cannot store are an error,
    unless `trunk_only` omits them. `overwrite` allows a directory that is not empty, and
    replaces only the files of an earlier export. The `dspark` format has only the block drafter,
    in bfloat16 by default.
    """
    if format == "dspark":
        directory = files.resolve_path(out)
        check_export(model.config, directory, format, trunk_only, overwrite)
        drafter_export.write_drafter(model, directory, dtype)
        return directory
    trunk = {part: model.params[part] for part in get_trunk_parts(model.config)}
    # A router is float32 whichever dtype the model was loaded in.
    dtypes = {
        weight.dtype
        for path, weight in jax.tree.leaves_with_path(trunk)
        if sharding.get_path_names(path)[-1] != "router"
    }
    dtype = dtype or jnp.result_type(*dtypes)
    read_pieces = functools.partial(iterate_pieces, layer_count=model.config.layers)
    return export_pieces(
        model, read_pieces, out, format, trunk_only=trunk_only, dtype=dtype, overwrite=overwrite
    )


def export_pieces(
    model: Model,
    read_pieces: Callable[[Params], Iterable[ParamPiece]],
    out: str | os.PathLike[str],
    format: ExportFormat,
    *,
    trunk_only: bool,
    dtype: DTypeLike,
    overwrite: bool,
) -> epath.Path:
    """As `export`, but holds only one of the pieces that `read_pieces` yields at a time.

    `read_pieces` gets the parts of `model.params` to export, which may be `ShapeDtypeStruct`s.
    """
    directory = files.resolve_path(out)
    dtype = resolve_stored_dtype(dtype)
    check_export(model.config, directory, format, trunk_only, overwrite)
    depth = 0 if trunk_only else model.config.mtp.depth
    # For each exported part, the part that has its values. A shared module gets one per depth.
    source_parts = {part: part for part in sorted(get_trunk_parts(model.config))}
    source_parts |= {f"head_{k}": get_head_name(model.config, k) for k in range(1, depth + 1)}
    exported = model.replace(
        params={part: model.params[source] for part, source in source_parts.items()},
        config=dataclasses.replace(
            model.config, mtp=HeadsConfig(depth), drafter=BlockDrafterConfig(), custom_drafter=""
        ),
    )
    pieces = (
        (part, layer_index, params)
        for read_part, layer_index, params in read_pieces(
            {part: model.params[part] for part in source_parts.values()}
        )
        for part, source in source_parts.items()
        if source == read_part
    )
    with stage_export(directory) as staging_directory:
        _write_weights(exported, pieces, staging_directory, format, dtype)
        _write_model_files(exported, staging_directory, format, dtype)
    return directory


def _write_weights(
    model: Model,
    pieces: Iterable[ParamPiece],
    directory: epath.Path,
    format: ExportFormat,
    dtype: jnp.dtype,
) -> None:
    config = model.config
    placeholders = jax.tree.map(lambda weight: np.broadcast_to(0, weight.shape), model.params)
    shapes: dict[str, dict[str, tuple[int, ...]]] = collections.defaultdict(dict)
    for name, placeholder in tensors.from_params(placeholders, config).items():
        for subdirectory, stored_name in _iterate_destinations(name, config, format):
            shapes[subdirectory][stored_name] = placeholder.shape
    writers = {name: SafetensorsWriter(directory / name, shapes[name], dtype) for name in shapes}
    for part, layer_index, params in pieces:
        on_host = jax.device_get(params)
        for name, tensor in tensors.from_params({part: on_host}, config, layer_index).items():
            for subdirectory, stored_name in _iterate_destinations(name, config, format):
                writers[subdirectory].write(stored_name, tensor)
    for writer in writers.values():
        writer.check_complete()


def _iterate_destinations(
    name: str, config: ModelConfig, format: ExportFormat
) -> Iterator[tuple[str, str]]:
    """Yields the subdirectory and the stored name of each copy of the tensor `name`."""
    has_draft = format == "vllm" and config.mtp.depth > 0
    head_prefixes = tuple(f"model.layers.{config.layers + k}." for k in range(config.mtp.depth))
    if has_draft and name.startswith(head_prefixes):
        yield tensors.DRAFT_DIRECTORY, name.replace(*tensors.FINAL_NORM_NAMES)
        return
    yield "", name
    embedding, readout = "model.embed_tokens.weight", "lm_head.weight"
    if has_draft and name in (embedding, readout):
        for draft_name in (embedding, readout) if config.tied_readout else (name,):
            yield tensors.DRAFT_DIRECTORY, draft_name


def _read_generation_defaults(model: Model) -> dict[str, Any]:
    """The generation_config.json of the model's source, which an export copies."""
    if not model.source:
        return {}
    source = files.resolve_path(model.source)
    if not source.exists():
        logger.warning(f"{source} no longer exists, so the export has no sampling defaults.")
    return json.loads(config_json.read_generation_config(source))


def _write_model_files(
    model: Model, directory: epath.Path, format: ExportFormat, dtype: jnp.dtype
) -> None:
    config = model.config
    depth = model.config.mtp.depth
    stop_ids = model.stop_tokens
    prefix = model.tokenizer.prefix if model.tokenizer else []
    defaults = _read_generation_defaults(model)
    token_settings = {
        "bos_token_id": defaults.get("bos_token_id", next(iter(prefix), None)),
        "eos_token_id": stop_ids[0] if len(stop_ids) == 1 else list(stop_ids) or None,
    }
    hf_config: dict[str, Any] = config_json.to_hf_config(config) | token_settings
    hf_config |= {"dtype": dtype.name, "torch_dtype": dtype.name}

    if depth and format == "transformers":
        hf_config["num_mtp_layers"] = depth
        # With this key, vLLM's Llama and Qwen2 loaders skip the heads.
        hf_config["num_nextn_predict_layers"] = depth
        if hf_config["model_type"] in ("qwen2", "qwen3"):
            hf_config["mtp_layer_types"] = ["full_attention"] * depth
    elif depth:
        # vLLM builds the draft's layers from the target's config, so both get these.
        hf_config |= {
            "num_nextn_predict_layers": depth,
            "first_k_dense_replace": config.layers + depth,
            "qk_norm": config.qk_norm,
        }
        draft_overrides = {"model_type": "hy_v3", "architectures": ["HYV3ForCausalLM"]}
        files.write_json(
            directory / tensors.DRAFT_DIRECTORY / "config.json", hf_config | draft_overrides
        )

    files.write_json(directory / config_json.GENERATION_FILE, defaults | token_settings)
    if model.tokenizer:
        model.tokenizer.save(directory)
    if model.token_counts:
        frequencies.write_token_counts(directory, model.token_counts)
    files.write_atomically(directory / model_card.FILE, model_card.format_model_card(model, format))
    files.write_json(directory / "config.json", hf_config)
