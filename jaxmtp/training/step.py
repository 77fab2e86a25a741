"""One training step and one validation step, as pure functions of a config, weights and a batch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxmtp.config.schema import Config, MeshConfig
from jaxmtp.data.batches import Batch
from jaxmtp.drafters.api import LossOptions
from jaxmtp.drafters.api import Metrics as Metrics
from jaxmtp.drafters.factory import create_drafter
from jaxmtp.drafters.network import run_trunk
from jaxmtp.language_model import Params, get_readout
from jaxmtp.model.experts import compute_load_balancing_loss
from jaxmtp.model.freezing import count_frozen_depths, split_frozen
from jaxmtp.model.weights import WeightFormat, Weights, convert_params, detach_operands
from jaxmtp.ops.operands import FP8_FORWARD, is_fp8
from jaxmtp.optim.factory import make_optimizer
from jaxmtp.optim.schedules import compute_learning_rate
from jaxmtp.parallel import sharding
from jaxmtp.planning.costs import converts_weights_once, reduces_gradients_once
from jaxmtp.platforms import hardware


class TrainState(NamedTuple):
    params: Params
    optimizer: optax.OptState  # Only for the trainable parameters.


class TargetCounts(NamedTuple):
    """A global batch's denominators."""

    targets: Int[Array, " K+1"]
    sequences: Int[Array, ""]  # The number of sequences that have any target.


def init_train_state(config: Config, params: Params) -> TrainState:
    return TrainState(params, make_optimizer(config).init(split_frozen(config, params)[0]))


def train_step(
    config: Config, state: TrainState, batch: Batch, step: ArrayLike
) -> tuple[TrainState, Metrics]:
    """Applies update number `step`, counted from 0. A non-finite update is skipped."""
    trained, frozen = split_frozen(config, state.params)
    batch = sample_targets(config, batch, step)
    gradients, metrics = compute_batch_gradients(config, state.params, batch, step / config.steps)
    norm = optax.tree.norm(gradients)
    rate = compute_learning_rate(config, step)
    is_finite = jnp.isfinite(metrics["loss"]) & jnp.isfinite(norm)

    with jax.named_scope("optimizer"):
        if max_norm := config.optimizer.clip_norm:
            gradients = optax.tree.scale(max_norm / jnp.maximum(norm, max_norm), gradients)
        updates, optimizer = make_optimizer(config).update(gradients, state.optimizer, trained)
        updated = optax.tree.add_scale(
            trained, 1.0 if config.optimizer.optimizer_fn else rate, updates
        )
        trained, optimizer = optax.tree.where(
            is_finite, (updated, optimizer), (trained, state.optimizer)
        )
    metrics |= {"gradient_norm": norm, "learning_rate": rate, "skipped": ~is_finite}
    return TrainState(trained | frozen, optimizer), summarize_expert_load(metrics)


def compute_batch_gradients(
    config: Config, params: Params, batch: Batch, progress: ArrayLike
) -> tuple[Params, Metrics]:
    """The gradients of the trainable parameters, over the global batch."""
    trained, frozen = split_frozen(config, params)
    counts = count_targets(config, batch)
    model = config.trained_model
    mesh = _get_mesh_sizes()
    convert_once = converts_weights_once(config, hardware.get_current_chip(), mesh)
    dtype = hardware.resolve_compute_dtype(model.dtype)
    weight_format = WeightFormat(
        FP8_FORWARD if model.quantization == "fp8" else dtype,
        # Per-layer gradients cross the mesh in every micro-batch, so they stay narrow.
        jnp.dtype(jnp.float32) if convert_once else dtype,
        config.kernel,
    )

    # Unstacking frozen layers would hold them twice, and they have no gradient that it would fuse.
    unstack = convert_once and "blocks" in trained

    def convert(params: Params) -> Weights:
        return detach_operands(convert_params(model, weight_format, params, unstack=unstack))

    def sum_gradients(batch: Batch, trained: Weights, frozen: Weights, *scalars: Any) -> Any:
        def compute_loss(trained: Weights, microbatch: Batch) -> tuple[Array, Metrics]:
            return _compute_loss(config, weight_format, trained | frozen, microbatch, *scalars)

        compute_gradients = functools.partial(jax.grad(compute_loss, has_aux=True), trained)
        return _accumulate_microbatches(compute_gradients, batch, config)

    trained_weights, pullback = jax.vjp(convert, trained)
    run = sum_gradients
    if convert_once and reduces_gradients_once(mesh):
        run = _gather_weights_once(sum_gradients)
    gradients, metrics = run(batch, trained_weights, convert(frozen), counts, progress)
    return pullback(gradients)[0], metrics


def validation_step(
    config: Config, params: Params, batch: Batch, counts: TargetCounts, step: ArrayLike
) -> Metrics:
    """This batch's contribution to the metrics of a validation set that has `counts` targets."""
    model = config.trained_model
    weight_format = WeightFormat.from_config(model)
    weights = convert_params(model, weight_format, params)

    def compute_metrics(microbatch: Batch) -> Metrics:
        return _compute_loss(
            config,
            weight_format,
            weights,
            microbatch,
            counts,
            step / config.steps,
            is_validation=True,
        )[1]

    return _accumulate_microbatches(compute_metrics, batch, config)


def summarize_expert_load(metrics: Metrics) -> Metrics:
    """Reduces the expert loads in a global batch's metrics to two scalars."""
    if "loads" not in metrics:
        return metrics
    relative = metrics["loads"] * metrics["loads"].shape[-1]
    other_metrics = {name: value for name, value in metrics.items() if name != "loads"}
    return other_metrics | {
        "peak_expert_load": relative.max(),
        "idle_experts": (relative == 0).mean(),
    }


def sample_targets(config: Config, batch: Batch, step: ArrayLike) -> Batch:
    """Adds the drafter's random choices, which depend only on the seed and `step`."""
    key = jax.random.fold_in(jax.random.key(config.seed), step)
    return create_drafter(config.trained_model).sample_targets(config.objective, batch, key)


def count_targets(config: Config, batch: Batch) -> TargetCounts:
    targets = create_drafter(config.trained_model).count_targets(batch)
    return TargetCounts(targets, batch.loss_mask.any(1).sum())


def _compute_loss(
    config: Config,
    weight_format: WeightFormat,
    weights: Weights,
    batch: Batch,
    counts: TargetCounts,
    progress: ArrayLike,
    is_validation: bool = False,
) -> tuple[Float[Array, ""], Metrics]:
    model = config.trained_model
    trunk = run_trunk(model, weight_format, weights, batch.inputs, batch.segment_ids)
    options = LossOptions(
        config.objective,
        custom=config.custom,
        counts=counts.targets,
        progress=progress,
        agreement=is_validation and model.draft_depth > 0,
        is_validation=is_validation,
        fixed_depths=count_frozen_depths(config),
        kernel=config.kernel,
        float16_logits=True,
        quantization="fp8" if is_fp8(weight_format.operand_dtype) else "none",
    )
    readout = get_readout(model, weights)
    loss, metrics = create_drafter(model).compute_loss(weights, readout, trunk, batch, options)
    if routing := trunk.routing:
        metrics["balance_loss"], metrics["loads"] = compute_load_balancing_loss(
            routing, batch.loss_mask, counts.sequences
        )
        loss += config.model.experts.balance_weight * metrics["balance_loss"]
    return loss, {"loss": loss, **metrics}


def _get_mesh_sizes() -> dict[str, int]:
    return dataclasses.asdict(MeshConfig(fsdp=1)) | dict(jax.sharding.get_abstract_mesh().shape)


def _gather_weights_once[T](sum_over_batch: Callable[..., T]) -> Callable[..., T]:
    """Gathers every argument after the batch once, and reduces the results once.

    Under automatic sharding, both would happen in every micro-batch.
    """
    axes = sharding.get_mesh_axes("batch")

    def run_on_shard(*arguments: Any) -> T:
        return jax.lax.psum(sum_over_batch(*arguments), axes)

    def run(batch: Batch, *replicated: Any) -> T:
        in_specs = sharding.make_partition_spec("batch"), *[jax.P()] * len(replicated)
        return sharding.maybe_shard_map(run_on_shard, in_specs, jax.P())(batch, *replicated)

    return run


def _accumulate_microbatches[T](function: Callable[[Batch], T], batch: Batch, config: Config) -> T:
    """Sums the micro-batches' results. Each is already divided by the global batch's counts."""
    if config.accumulate <= 1:
        return function(batch)

    def get_microbatch(index: ArrayLike) -> Batch:
        def take_rows(rows: Array) -> Array:
            # Every micro-batch takes rows from each device, so that no data is resharded.
            interleaved = jnp.reshape(rows, (-1, config.accumulate, rows.shape[-1]))
            return sharding.constrain_sharding(interleaved[:, index], "batch")

        return jax.tree.map(take_rows, batch)

    def add_microbatch(index: Array, total: T) -> T:
        return optax.tree.add(total, function(get_microbatch(index)))

    zeros = optax.tree.zeros_like(jax.eval_shape(function, get_microbatch(0)))
    return jax.lax.fori_loop(0, config.accumulate, add_microbatch, zeros)
