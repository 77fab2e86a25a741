"""Compiles the training step for the current mesh, and resolves the `auto` fields."""

import contextlib
import dataclasses
import functools
import logging

import jax
import jax.numpy as jnp
from jax.stages import Compiled, Lowered

from jaxmtp.config.schema import Config, MeshConfig
from jaxmtp.data.batches import Batch
from jaxmtp.drafters.factory import create_drafter
from jaxmtp.errors import UserError
from jaxmtp.language_model import get_param_shapes
from jaxmtp.model.freezing import apply_frozen_dtype
from jaxmtp.objectives.losses import create_loss_op
from jaxmtp.ops.linear_loss.api import get_operand_dtype
from jaxmtp.ops.support import check_backends, replace_cudnn
from jaxmtp.parallel import sharding
from jaxmtp.planning import planner
from jaxmtp.platforms import hardware
from jaxmtp.platforms.compiler import get_compiler_options
from jaxmtp.platforms.hardware import Devices
from jaxmtp.platforms.offline import CAN_COMPILE_CUDNN, open_offline_devices
from jaxmtp.training.step import TrainState, init_train_state, train_step

logger = logging.getLogger(__name__)


def get_state_shapes(config: Config) -> TrainState:
    shapes = apply_frozen_dtype(config, get_param_shapes(config.trained_model))
    params = sharding.add_shardings(shapes)
    state = jax.eval_shape(functools.partial(init_train_state, config), shapes)
    return TrainState(params, sharding.mirror_shardings(state.optimizer, params))


def get_batch_shapes(config: Config) -> Batch:
    batch_sharding = jax.NamedSharding(
        sharding.get_current_mesh(), sharding.make_partition_spec("batch")
    )
    make_shape = functools.partial(
        jax.ShapeDtypeStruct, (config.batch_size, config.seq_len), sharding=batch_sharding
    )
    segments = make_shape(jnp.int32) if config.data.document_masking else None
    return Batch(make_shape(jnp.int32), make_shape(jnp.int32), make_shape(jnp.bool), segments)  # type: ignore[arg-type]


def lower_step(config: Config, platform: str | None = None) -> Lowered:
    """The step as (state, batch, update count) -> (state, metrics). It donates its state."""
    state = get_state_shapes(config)
    replicated_sharding = jax.NamedSharding(
        sharding.get_current_mesh(), sharding.make_partition_spec()
    )
    step = jax.jit(
        functools.partial(train_step, config),
        out_shardings=(sharding.get_shardings(state), replicated_sharding),
        donate_argnums=0,
        compiler_options=get_compiler_options(config.deterministic),
    )
    traced = step.trace(state, get_batch_shapes(config), jax.ShapeDtypeStruct((), jnp.int32))
    return traced.lower(lowering_platforms=(platform,) if platform else None)


def compile_step(config: Config, devices: Devices, accumulate: int) -> tuple[Config, Compiled]:
    """Returns the resolved config and the step, with as many micro-batches as it needs to fit."""
    microbatch_counts = [
        n for n in planner.get_valid_microbatch_counts(config, devices) if n >= accumulate
    ]
    for count in microbatch_counts:
        resolved = _resolve_kernel(dataclasses.replace(config, accumulate=count))
        try:
            compiled = lower_step(resolved).compile()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            continue
        if get_peak_bytes(compiled) <= devices.chip.memory:
            return resolved, compiled
        logger.info(
            f"With accumulate={count}, a step takes "
            f"{hardware.format_gib(get_peak_bytes(compiled))}."
        )
    raise UserError(
        f"With accumulate={microbatch_counts[-1]}, a step does not fit the "
        f"{hardware.format_gib(devices.chip.memory)} of each device. Set model.remat=full, lower "
        "seq_len, leave accumulate at 0, or use more devices."
    )


def compile_plan(config: Config, plan: planner.Plan, offline_spec: Devices | None) -> Compiled:
    """Compiles the training step for `offline_spec`, or for the attached devices if it is None."""
    config = dataclasses.replace(config, accumulate=plan.accumulate, mesh=MeshConfig(**plan.mesh))
    offline_devices = (
        open_offline_devices(offline_spec) if offline_spec else contextlib.nullcontext()
    )
    with offline_devices as devices, jax.set_mesh(sharding.make_mesh(config.mesh, devices)):
        check_backends(config)
        if offline_spec and not CAN_COMPILE_CUDNN:
            config = replace_cudnn(config)
        return lower_step(_resolve_kernel(config)).compile()


def get_peak_bytes(compiled: Compiled) -> int:
    """The peak bytes on each device. The new state reuses the donated buffers."""
    sizes = compiled.memory_analysis()
    return sizes.argument_size_in_bytes + sizes.temp_size_in_bytes  # type: ignore[union-attr]


def _resolve_kernel(config: Config) -> Config:
    model = config.trained_model
    drafter_shape = create_drafter(model).get_training_shape(config.objective, config.seq_len)
    shape = (
        drafter_shape.loss_depths,
        config.batch_size // config.accumulate,
        drafter_shape.row_count,
        drafter_shape.loss_width,
    )
    dtype = get_operand_dtype(hardware.resolve_compute_dtype(model.dtype))
    loss_op = create_loss_op(
        config.objective,
        shape,
        model.vocab_size,
        dtype,
        config.kernel,
        quantization=model.quantization,
    )
    return dataclasses.replace(config, kernel=loss_op.kernel)
