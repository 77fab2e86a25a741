"""Which parameters `config.freeze` excludes from training."""

from collections.abc import Collection

import jax
import jax.numpy as jnp

from jaxmtp.config.model import ModelConfig
from jaxmtp.config.schema import Config
from jaxmtp.errors import require
from jaxmtp.model.parameters import list_draft_parts
from jaxmtp.model.weights import Params


def get_trunk_parts(model: ModelConfig) -> set[str]:
    """The top-level groups of weights other than the heads."""
    return {"embedding", "blocks", "final_norm"} | (set() if model.tied_readout else {"readout"})


def get_frozen_parts(config: Config) -> set[str]:
    """The top-level groups of weights that `config.freeze` names."""
    model = config.trained_model
    heads = set(list_draft_parts(model))
    parts = get_trunk_parts(model) | heads
    groups = {part: {part} for part in sorted(parts)} | {"trunk": parts - heads, "heads": heads}
    groups.setdefault("readout", {"embedding"})  # They are tied.
    for name in config.freeze:
        require(name in groups, f"freeze: there is no part {name!r}. Use {', '.join(groups)}.")
    frozen = set().union(*(groups[name] for name in config.freeze))
    require(frozen != parts, f"freeze={','.join(config.freeze)} leaves nothing to train.")
    return frozen


def split_frozen(config: Config, params: Params) -> tuple[Params, Params]:
    """Returns the trainable and the frozen parameters."""
    return split_parts(get_frozen_parts(config), params)


def split_parts(parts: Collection[str], params: Params) -> tuple[Params, Params]:
    """Returns the parameters outside the top-level `parts`, and those in them."""
    return (
        {part: weights for part, weights in params.items() if part not in parts},
        {part: weights for part, weights in params.items() if part in parts},
    )


def get_frozen_trunk_parts(config: Config) -> set[str]:
    return get_trunk_parts(config.trained_model) & get_frozen_parts(config)


def is_trunk_frozen(config: Config) -> bool:
    return get_frozen_trunk_parts(config) == get_trunk_parts(config.trained_model)


def get_part_dtype(config: Config, part: str) -> jnp.dtype:
    """The dtype in which a run holds and stores a top-level part."""
    is_resolved = config.frozen_dtype != "auto"
    uses_frozen_dtype = is_resolved and part in get_frozen_trunk_parts(config)
    return jnp.dtype(config.frozen_dtype if uses_frozen_dtype else "float32")


def apply_frozen_dtype(config: Config, shapes: Params) -> Params:
    """Gives a tree of `ShapeDtypeStruct`s the dtypes in which a run holds it."""
    return jax.tree.map_with_path(
        lambda path, shape: shape.update(dtype=get_part_dtype(config, path[0].key)), shapes
    )


def count_frozen_depths(config: Config) -> int:
    """The number of leading depths whose hidden states depend on no trainable parameter."""
    model = config.trained_model
    frozen = get_frozen_parts(config)
    if not {"embedding", "blocks", "final_norm"} <= frozen:
        return 0
    parts = list_draft_parts(model)
    return next((k for k, part in enumerate(parts, 1) if part not in frozen), len(parts) + 1)
