"""Marks the activations that a block saves for its backward pass, and a remat policy for them."""

from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

RESIDUAL_NAME = "block_residual"


def mark_residuals[T](arrays: T) -> T:
    return jax.tree.map(lambda array: checkpoint_name(array, RESIDUAL_NAME), arrays)


def is_residual(primitive: Any, *args: Any, **params: Any) -> bool:
    """A `jax.checkpoint` policy that saves marked arrays and cuDNN attention's outputs."""
    is_marked = jax.checkpoint_policies.save_only_these_names(RESIDUAL_NAME)
    is_cudnn = primitive.name.startswith("dot_product_attention_fwd")
    return is_cudnn or bool(is_marked(primitive, *args, **params))
