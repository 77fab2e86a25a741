"""The trunk's forward pass in training, with unrolled or scanned layers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxmtp.config.model import ModelConfig
from jaxmtp.model.experts import Routing
from jaxmtp.model.layers import RotaryEmbedding, apply_block
from jaxmtp.model.weights import WeightFormat, convert_block
from jaxmtp.ops.attention.api import compute_causal_attention
from jaxmtp.ops.residuals import is_residual


class Positions(NamedTuple):
    rotary: RotaryEmbedding
    segment_starts: Int[Array, "B T"] | None


def apply_trunk(
    config: ModelConfig,
    weight_format: WeightFormat,
    blocks: Any,
    positions: Positions,
    x: Float[Array, "B T D"],
    tapped_layers: Sequence[int] = (),
) -> tuple[Float[Array, "B T D"], list[Float[Array, "B T D"]], Routing | None]:
    """Returns the last layer's output, those of `tapped_layers`, and the experts' routing."""
    if isinstance(blocks, list):
        outputs = []
        routings = []
        for block in blocks:
            x, routing = call_layer(config, positions, apply_block, block, x)
            outputs.append(x)
            routings.append(routing)
        routing = jax.tree.map(lambda *layers: jnp.stack(layers), *routings)
        return x, [outputs[layer] for layer in tapped_layers], routing

    def apply_stored_block(carry: tuple[Array, Array], layer: Any) -> tuple[Any, Any]:
        x, taps = carry
        params, tap_index = layer
        block = convert_block(config, weight_format, params)
        attend = _bind_attention(config, positions)
        x, routing = apply_block(config, block, attend, positions.rotary, x)
        if tapped_layers:
            taps = jax.lax.dynamic_update_index_in_dim(taps, x, tap_index, 0)
        return (x, taps), routing

    # Taps are carried, because a scanned output would store every layer's. Each layer overwrites
    # the next tap, so the last write to a tap is its own layer's.
    tap_indices = np.searchsorted(tapped_layers, np.arange(config.layers)).astype(np.int32)
    taps = jnp.zeros((len(tapped_layers) + 1, *x.shape) if tapped_layers else (0,), x.dtype)
    (x, taps), routing = jax.lax.scan(
        apply_remat(config, apply_stored_block, in_scan=True),
        (x, taps),
        (blocks, tap_indices),
    )
    return x, [taps[index] for index in range(len(tapped_layers))], routing


# Jitted, so that unrolled layers are traced and differentiated once.
@functools.partial(jax.jit, static_argnums=(0, 2))
def call_layer(
    config: ModelConfig,
    positions: Positions,
    apply_layer: Callable[..., Any],
    weights: Any,
    *inputs: Any,
) -> Any:
    """Calls `apply_block` or `apply_head` with causal attention and the config's remat policy."""
    attend = _bind_attention(config, positions)
    bound = functools.partial(apply_layer, config, weights, attend, positions.rotary)
    return apply_remat(config, bound)(*inputs)


def _bind_attention(config: ModelConfig, positions: Positions) -> Callable[..., Array]:
    return functools.partial(
        compute_causal_attention, segment_starts=positions.segment_starts, backend=config.attention
    )


def apply_remat(
    config: ModelConfig, layer: Callable[..., Any], in_scan: bool = False
) -> Callable[..., Any]:
    if config.remat == "full":
        return jax.checkpoint(layer, prevent_cse=not in_scan)
    # A dense block recomputes no activation, but a scan must not stack its converted weights.
    is_recomputed = config.remat == "elementwise" if config.experts.count else in_scan
    if is_recomputed:
        return jax.checkpoint(layer, policy=is_residual, prevent_cse=not in_scan)
    return layer
