"""Converts between the parameter tree and a Hugging Face directory's safetensors files.

MTP modules are stored as further layers, after the trunk's. Each expert has its own tensors.
"""

import contextlib
import functools
import itertools
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from etils import epath
from jaxtyping import Shaped

from jaxmtp.config.model import ModelConfig
from jaxmtp.errors import UserError, require
from jaxmtp.hf import copying
from jaxmtp.hf.fingerprint import SliceReader
from jaxmtp.hf.fused_experts import split_fused_experts
from jaxmtp.hf.remote_tensors import DTYPES, open_remote_tensors
from jaxmtp.language_model import Params, get_param_shapes
from jaxmtp.model.layer_iteration import ParamPiece, iterate_targets
from jaxmtp.parallel import sharding
from jaxmtp.utils import files

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
FILES = ("model*.safetensors", INDEX_FILE)
DRAFT_DIRECTORY = "draft"  # The subdirectory for the heads in the vLLM layout.
FINAL_NORM_NAMES = ("shared_head.norm", "final_layernorm")  # For transformers, and for vLLM.
_TOP_LEVEL_NAMES = {
    "embedding": "model.embed_tokens",
    "readout": "lm_head",
    "final_norm": "model.norm",
}
_LAYER_NAMES = {
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "token_norm": "enorm",
    "state_norm": "hnorm",
    "merge": "eh_proj",
    "final_norm": "shared_head.norm",
}
_EXPERT_NAMES = {"expert_gate": "gate_proj", "expert_up": "up_proj", "expert_down": "down_proj"}


def get_tensor_names(path: jax.tree_util.KeyPath, config: ModelConfig) -> list[str]:
    """The names of the tensors that store a parameter: one per layer and expert, layer-major."""
    part, *inner = sharding.get_path_names(path)
    if part in _TOP_LEVEL_NAMES:
        return [f"{_TOP_LEVEL_NAMES[part]}.weight"]
    is_trunk = part == "blocks"
    layers = range(config.layers) if is_trunk else [config.layers + int(part.split("_")[1]) - 1]
    if inner[-1] in _EXPERT_NAMES:
        return [
            f"model.layers.{layer}.mlp.experts.{expert}.{_EXPERT_NAMES[inner[-1]]}.weight"
            for layer, expert in itertools.product(layers, range(config.experts.count))
        ]
    module = "mlp.gate" if inner[-1] == "router" else _LAYER_NAMES[inner[-2]]
    role = "bias" if inner[-1] == "bias" else "weight"
    return [f"model.layers.{layer}.{module}.{role}" for layer in layers]


def _get_storage_layout(
    path: jax.tree_util.KeyPath, config: ModelConfig, layer_index: int | None = None
) -> tuple[Shaped[np.ndarray, "*stack"], int]:
    """A parameter's tensor names, and the order of a tensor's axes: -1 if it is transposed.

    The names have the parameter's leading axes: layers, unless `layer_index` selects one, then
    experts.
    """
    path_names = sharding.get_path_names(path)
    part, leaf = path_names[0], path_names[-1]
    stack_shape = [config.layers] * (part == "blocks")
    stack_shape += [config.experts.count] * (leaf in _EXPERT_NAMES)
    names = np.array(get_tensor_names(path, config), object).reshape(stack_shape)
    order = -1 if leaf in ("kernel", "router", *_EXPERT_NAMES) else 1
    return names if layer_index is None else names[layer_index, ...], order


@contextlib.contextmanager
def open_safetensors(directory: epath.Path, use_mmap: bool = True) -> Iterator[dict[str, Any]]:
    """Every stored tensor by name, to be read by slicing.

    With `use_mmap`, the pages of a local file that are read stay resident until it is closed.
    """
    with contextlib.ExitStack() as open_files:
        tensors: dict[str, Any] = {}
        for file in (directory / name for name in _list_weight_files(directory)):
            try:
                tensors |= _open_file(file, open_files, use_mmap)
            except (OSError, UserError, safetensors.SafetensorError) as error:
                raise UserError(f"Cannot read {file}: {error}") from error
        if (directory / DRAFT_DIRECTORY / "config.json").exists():
            heads = open_files.enter_context(
                open_safetensors(directory / DRAFT_DIRECTORY, use_mmap)
            )
            tensors = {
                name.replace(*FINAL_NORM_NAMES[::-1]): heads[name] for name in heads
            } | tensors
        yield tensors


def _list_weight_files(directory: epath.Path) -> list[str]:
    if (directory / SINGLE_FILE).exists():
        return [SINGLE_FILE]
    require(
        (directory / INDEX_FILE).exists(),
        f"{directory} contains no {SINGLE_FILE}. Other formats, such as pickles, are never read.",
    )
    return sorted(set(files.read_json(directory / INDEX_FILE)["weight_map"].values()))


def _open_file(
    file: epath.Path, exit_stack: contextlib.ExitStack, use_mmap: bool
) -> Mapping[str, Any]:
    if files.is_in_bucket(file) or not use_mmap:
        return open_remote_tensors(file)
    reader = exit_stack.enter_context(safetensors.safe_open(os.fspath(file), "numpy"))
    return {name: reader.get_slice(name) for name in reader.keys()}  # noqa: SIM118


def get_common_dtype(
    tensors: Mapping[str, Any], config: ModelConfig, parts: Collection[str]
) -> jnp.dtype:
    """The narrowest dtype that represents the tensors of `parts` exactly."""
    tensors = _normalize_names(tensors, config)
    shapes = {part: get_param_shapes(config)[part] for part in parts}
    paths = (path for path, _ in jax.tree.leaves_with_path(shapes))
    names = [name for path in paths for name in get_tensor_names(path, config)]
    # Reading the parameters reports a tensor that is missing or has an unsupported dtype.
    codes = {tensors[name].get_dtype() if name in tensors else None for name in names}
    return jnp.result_type(*{DTYPES.get(code or "", "float32") for code in codes})


def to_params(tensors: Mapping[str, Any], config: ModelConfig, targets: Params) -> Params:
    """Reads the parameters from `open_safetensors`' result, with the shardings of `targets`."""
    tensors = _normalize_names(tensors, config)
    _check_tensors(tensors, config)
    return jax.tree.map_with_path(functools.partial(_read_param, tensors, config, None), targets)


def iterate_params(
    tensors: Mapping[str, Any], config: ModelConfig, targets: Params
) -> Iterator[ParamPiece]:
    """As `to_params`, for one top-level part or trunk layer at a time."""
    tensors = _normalize_names(tensors, config)
    _check_tensors(tensors, config)
    for part, layer_index, piece_targets in iterate_targets(targets):
        read = functools.partial(_read_param, tensors, config, layer_index)
        yield part, layer_index, jax.tree.map_with_path(read, {part: piece_targets})[part]


def create_slice_reader(tensors: Mapping[str, Any], config: ModelConfig) -> SliceReader:
    tensors = _normalize_names(tensors, config)
    _check_tensors(tensors, config)

    def read_slice(name: str, index: int | slice) -> np.ndarray:
        path = tuple(map(jax.tree_util.DictKey, name.split(".")))
        names, order = _get_storage_layout(path, config)
        values = tensors[str(names[index])][:] if names.ndim else tensors[names.item()][index]
        return values.T if order < 0 else values

    return read_slice


def _read_param(
    tensors: Mapping[str, Any],
    config: ModelConfig,
    layer_index: int | None,
    path: jax.tree_util.KeyPath,
    target: jax.ShapeDtypeStruct,
) -> jax.Array:
    names, order = _get_storage_layout(path, config, layer_index)

    def read_shard(index: Any) -> np.ndarray:
        shard_names = names[*index[: names.ndim], ...].ravel()

        def read_tensor(name_index: int) -> np.ndarray:
            values = tensors[shard_names[name_index]][index[names.ndim :][::order]]
            return values.T if order < 0 else values

        if not names.ndim:  # Stacking would copy the embedding, the largest tensor.
            return copying.make_contiguous([read_tensor(0)], target.dtype)[0]
        shape = target.sharding.shard_shape(target.shape)
        stacked_shape = (len(shard_names), *shape[names.ndim :])
        return copying.stack_arrays(read_tensor, stacked_shape, target.dtype).reshape(shape)

    return jax.make_array_from_callback(target.shape, target.sharding, read_shard)


def _normalize_names(tensors: Mapping[str, Any], config: ModelConfig) -> Mapping[str, Any]:
    """Maps the alternative layouts to the names that `get_tensor_names` returns."""
    return split_fused_experts(_restore_embedding_name(tensors, config), config)


def _restore_embedding_name(tensors: Mapping[str, Any], config: ModelConfig) -> Mapping[str, Any]:
    """A tied embedding may be stored under either name."""
    embedding, readout = (f"{_TOP_LEVEL_NAMES[part]}.weight" for part in ("embedding", "readout"))
    if not config.tied_readout or embedding in tensors:
        return tensors
    return {embedding if name == readout else name: tensors[name] for name in tensors}


def check_tensor(tensors: Mapping[str, Any], name: str, expected: tuple[int, ...]) -> None:
    require(name in tensors, f"The tensor {name} is missing.")
    found = tuple(tensors[name].get_shape())
    require(found == expected, f"{name} has shape {found}, but config.json gives {expected}.")
    require(
        tensors[name].get_dtype() in DTYPES,
        f"{name} is {tensors[name].get_dtype()}, which is not supported.",
    )


def _check_tensors(tensors: Mapping[str, Any], config: ModelConfig) -> None:
    head_router = f"model.layers.{config.layers}.mlp.gate.weight"
    require(
        not config.mtp.depth or head_router not in tensors,
        f"MTP modules with experts are not supported, and {head_router} is the router of one.",
    )
    unused = set(tensors)
    for path, target in jax.tree.leaves_with_path(get_param_shapes(config)):
        names, order = _get_storage_layout(path, config)
        for name in names.flat:
            check_tensor(tensors, name, target.shape[names.ndim :][::order])
            unused.remove(name)
    # Some writers repeat the tensors that the heads, or a tied readout, share with the trunk.
    readout = f"{_TOP_LEVEL_NAMES['embedding' if config.tied_readout else 'readout']}.weight"
    shared = {"embed_tokens.weight": "model.embed_tokens.weight", "head.weight": readout}
    for name, (suffix, original) in itertools.product(sorted(unused), shared.items()):
        if name.endswith(suffix):
            is_copy = np.array_equal(tensors[name][:], tensors[original][:])
            require(is_copy, f"{name} differs from {original}, which config.json says it shares.")
            unused.remove(name)
    unexpected = sorted(name for name in unused if not name.endswith("rotary_emb.inv_freq"))
    require(
        not unexpected,
        f"config.json does not account for the tensors {', '.join(unexpected[:3])} "
        f"({len(unexpected)} in total). If they are MTP modules, set num_mtp_layers.",
    )


def from_params(
    params: Params, config: ModelConfig, layer_index: int | None = None
) -> dict[str, np.ndarray]:
    """Views of NumPy weights, by their stored names.

    With `layer_index`, `params` contains only that layer of "blocks", unstacked.
    """
    named_tensors: dict[str, np.ndarray] = {}
    for path, weight in jax.tree.leaves_with_path(params):
        names, order = _get_storage_layout(path, config, layer_index)
        for index, name in np.ndenumerate(names):
            named_tensors[name] = weight[index].T if order < 0 else weight[index]
    return named_tensors
