"""Traces the user's code on shapes, so that its errors precede data preparation and compilation."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxmtp.config.schema import Config
from jaxmtp.config.user_code import import_reference, translate_errors
from jaxmtp.data.batches import Batch
from jaxmtp.errors import require
from jaxmtp.language_model import get_param_shapes
from jaxmtp.model.freezing import split_frozen
from jaxmtp.optim.factory import make_optimizer
from jaxmtp.training.step import compute_batch_gradients, sample_targets


def check_user_code(config: Config) -> None:
    if not (references := config.user_code):
        return
    for field, reference in references.items():
        import_reference(reference, field)
    labels = {field: f"{field}={reference}" for field, reference in references.items()}
    if label := labels.get("model.custom_drafter"):
        with translate_errors(label):
            _trace_gradients(config, loss_fn="")
    if label := labels.get("objective.loss_fn"):
        with translate_errors(label):
            _trace_gradients(config, config.objective.loss_fn)
    if label := labels.get("optimizer.optimizer_fn"):
        with translate_errors(label):
            _trace_update(config)


def _trace_gradients(config: Config, loss_fn: str) -> None:
    model_changes: dict = {"attention": "xla"}
    config = dataclasses.replace(
        config,
        accumulate=1,
        kernel="xla",
        model=dataclasses.replace(config.model, **model_changes),
        objective=dataclasses.replace(config.objective, loss_fn=loss_fn),
    )

    def compute_gradients(params: dict) -> object:
        tokens = jnp.zeros((config.batch_size, config.seq_len), jnp.int32)
        batch = sample_targets(config, Batch(tokens, tokens, tokens == 0), 0)
        return compute_batch_gradients(config, params, batch, 0.0)

    jax.eval_shape(compute_gradients, get_param_shapes(config.trained_model))


def _trace_update(config: Config) -> None:
    params, _ = split_frozen(config, get_param_shapes(config.trained_model))
    optimizer = make_optimizer(config)
    require(hasattr(optimizer, "update"), "It must return an optax GradientTransformation.")
    state = jax.eval_shape(optimizer.init, params)
    leaves = jax.tree.leaves(state)
    has_key = any(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) for leaf in leaves)
    require(
        leaves and not has_key,
        "To be checkpointed, its state must contain an array, and no PRNG key.",
    )
    updates, _ = jax.eval_shape(optimizer.update, params, state, params)
    get_shapes = functools.partial(jax.tree.map, jnp.shape)
    require(get_shapes(updates) == get_shapes(params), "Its updates must match the parameters.")
