"""Converts between the "drafter" part of the parameter tree and a checkpoint's tensors."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxmtp.config.model import ModelConfig
from jaxmtp.errors import require
from jaxmtp.hf import copying, tensors
from jaxmtp.language_model import Params
from jaxmtp.model.parameters import list_drafter_layers
from jaxmtp.parallel import sharding

# Optional copies of the target's parameters, and the top-level part that each must equal.
SHARED_TENSORS = {"embed_tokens.weight": "embedding", "lm_head.weight": "readout"}
_TOP_LEVEL_NAMES = {
    "merge": "fc.weight",
    "context_norm": "hidden_norm.weight",
    "final_norm": "norm.weight",
    "markov_embedding": "markov_head.markov_w1.weight",
    "markov_readout": "markov_head.markov_w2.weight",
    "confidence_weight": "confidence_head.proj.weight",
    "confidence_bias": "confidence_head.proj.bias",
}
_CONFIDENCE_WEIGHT = _TOP_LEVEL_NAMES["confidence_weight"]


def from_params(params: Params, config: ModelConfig) -> dict[str, np.ndarray]:
    """Views of the drafter's NumPy weights, by their stored names."""
    return {
        _get_tensor_name(path, config): _to_stored_layout(path, weight)
        for path, weight in jax.tree.leaves_with_path(params)
    }


def check_tensors(stored: Mapping[str, Any], config: ModelConfig, shapes: Params) -> None:
    """Checks the names, shapes and dtypes in `stored` against the drafter's `shapes`."""
    placeholders = jax.tree.map(lambda shape: np.broadcast_to(0, shape.shape), shapes)
    expected = {name: view.shape for name, view in from_params(placeholders, config).items()}
    expected |= dict.fromkeys(stored.keys() & SHARED_TENSORS, (config.vocab_size, config.width))
    if _lacks_markov_input(stored, config) and config.drafter.confidence_head:
        expected[_CONFIDENCE_WEIGHT] = 1, config.width
    for name, shape in expected.items():
        tensors.check_tensor(stored, name, shape)
    unexpected = sorted(n for n in stored.keys() - expected if not n.endswith("inv_freq"))
    require(
        not unexpected,
        f"The tensors {', '.join(unexpected[:3])} ({len(unexpected)} in total) are not part of the "
        "DSpark or DFlash drafter that config.json describes.",
    )


def to_params(stored: Mapping[str, Any], config: ModelConfig, targets: Params) -> Params:
    """Reads one tensor at a time, to the dtypes and shardings of `targets`."""

    def read_param(path: jax.tree_util.KeyPath, target: jax.ShapeDtypeStruct) -> jax.Array:
        name = _get_tensor_name(path, config)
        values = stored[name][:]
        if name == _CONFIDENCE_WEIGHT:  # Zero weights equal a head without the Markov input.
            values = np.pad(values[0], (0, target.size - values.size))
        elif _is_kernel(path):
            values = values.T
        (values,) = copying.make_contiguous([values], target.dtype)
        return jax.make_array_from_callback(target.shape, target.sharding, values.__getitem__)

    return jax.tree.map_with_path(read_param, targets)


def _lacks_markov_input(stored: Mapping[str, Any], config: ModelConfig) -> bool:
    weight = stored.get(_CONFIDENCE_WEIGHT)
    return weight is not None and weight.get_shape() == [1, config.width]


def _get_tensor_name(path: jax.tree_util.KeyPath, config: ModelConfig) -> str:
    group = sharding.get_path_names(path)[0]
    if group in _TOP_LEVEL_NAMES:
        return _TOP_LEVEL_NAMES[group]
    trunk_path = (jax.tree_util.DictKey("blocks"), *path[1:])
    names = tensors.get_tensor_names(trunk_path, config.drafter_layer_config)
    return names[list_drafter_layers(config).index(group)].removeprefix("model.")


def _is_kernel(path: jax.tree_util.KeyPath) -> bool:
    return sharding.get_path_names(path)[-1] == "kernel"


def _to_stored_layout(path: jax.tree_util.KeyPath, weight: np.ndarray) -> np.ndarray:
    if sharding.get_path_names(path) == ["confidence_weight"]:
        return weight[None]
    return weight.T if _is_kernel(path) else weight
