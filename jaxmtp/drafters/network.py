"""The trunk's training forward pass, from token ids to the inputs of its drafter."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmtp.config.model import ModelConfig
from jaxmtp.drafters.api import TrunkOutput
from jaxmtp.drafters.factory import create_drafter
from jaxmtp.model.layers import RotaryEmbedding, apply_final_norm
from jaxmtp.model.masks import get_segment_starts
from jaxmtp.model.trunk import Positions, apply_trunk
from jaxmtp.model.weights import WeightFormat, Weights
from jaxmtp.parallel import sharding
from jaxmtp.platforms import hardware


def run_trunk(
    config: ModelConfig,
    weight_format: WeightFormat,
    weights: Weights,
    inputs: Int[Array, "B T"],
    segment_ids: Int[Array, "B T"] | None = None,
    perturbation: Float[Array, "B T D"] | None = None,
) -> TrunkOutput:
    """Runs the result of `convert_params`. `perturbation` is added to the trunk's hidden state."""
    # Look up before casting, so that the gradients of a repeated token add up in float32.
    embedded = jnp.take(weights["embedding"], inputs, axis=0)
    embedded = embedded.astype(hardware.resolve_compute_dtype(config.dtype))
    embedded = sharding.constrain_sharding(embedded, "batch", "length")
    positions = Positions(
        RotaryEmbedding.create(jnp.arange(inputs.shape[1]), config),
        None if segment_ids is None else get_segment_starts(segment_ids),
    )
    drafter = create_drafter(config)
    inner_layers = [layer for layer in drafter.tapped_layers if layer < config.layers - 1]
    trunk_state, taps, routing = apply_trunk(
        config, weight_format, weights["blocks"], positions, embedded, inner_layers
    )
    x = trunk_state if perturbation is None else trunk_state + perturbation
    state, _ = apply_final_norm(config, weights["final_norm"], x)

    features = drafter.extract_features(weights, state, [*taps, x][: len(drafter.tapped_layers)])
    return TrunkOutput(embedded, trunk_state, state, features, positions, routing)
