"""The training loop."""

import contextlib
import dataclasses
import logging
import math
import os

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.stages import Compiled
from jaxtyping import PyTree

from jaxmtp.config.parsing import ConfigSource, resolve_config
from jaxmtp.config.schema import Config
from jaxmtp.data.batches import BatchLoader
from jaxmtp.errors import Stopped, require
from jaxmtp.hf.drafter_servers import get_server_incompatibilities
from jaxmtp.hf.export import get_export_incompatibility
from jaxmtp.language_model import Model
from jaxmtp.optim.schedules import compute_learning_rate
from jaxmtp.parallel import distributed, sharding
from jaxmtp.platforms import cpu, hardware
from jaxmtp.runs import metrics_log, results
from jaxmtp.runs.checkpoints import CheckpointWriter
from jaxmtp.runs.metrics_log import MetricsCallback, MetricsRecord, MetricsWriter
from jaxmtp.runs.wandb_log import open_wandb_run
from jaxmtp.training.batch_sharding import BatchSharder
from jaxmtp.training.branching import copy_source_run
from jaxmtp.training.evaluation import Evaluator
from jaxmtp.training.locks import lock_workdir
from jaxmtp.training.monitor import StepMonitor
from jaxmtp.training.preemption import (
    handle_setup_termination,
    handle_stop_signals,
    raise_if_stop_requested,
)
from jaxmtp.training.profiling import Profiler
from jaxmtp.training.setup import RunContext
from jaxmtp.training.step import TrainState
from jaxmtp.training.validation import Validator
from jaxmtp.utils import files, progress

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TrainResult:
    model: Model = dataclasses.field(repr=False)
    workdir: epath.Path
    step: int
    metrics: list[MetricsRecord] = dataclasses.field(repr=False)  # The lines of metrics.jsonl.
    validation: list[MetricsRecord] = dataclasses.field(repr=False)
    evaluation: list[MetricsRecord] = dataclasses.field(repr=False)
    config: Config = dataclasses.field(repr=False)  # With `init_from`'s trunk, and `auto` resolved.


@handle_setup_termination()
def train(
    config: ConfigSource,
    workdir: str | os.PathLike[str],
    *,
    on_metrics: MetricsCallback | None = None,
) -> TrainResult:
    """Trains to `config.steps`, from the latest checkpoint in `workdir` if it has one.

    Args:
      config: A `Config`, a `ConfigDict`, a config file or a preset's name.
      workdir: The run's directory, on a disk or in a gs:// bucket.
      on_metrics: Called on the primary process with "train", "validation" or "evaluation", and
        each record that is logged. An exception from it ends the run without a new checkpoint.
    """
    progress.configure_logging()
    cpu.disable_async_dispatch()
    workdir = files.resolve_path(workdir)
    devices = hardware.get_attached_devices()
    config = resolve_config(config)
    copy_source_run(config, workdir)
    context = RunContext.create(config, workdir, devices)
    _log_config_warnings(context.config)
    if context.source:
        context.source.check_drafter_target()
    context = context.regenerate_data()
    corpus, loader = distributed.run_on_primary_first(context.open_data, raise_if_stop_requested)
    counts = tuple(corpus.token_counts)
    model = Model(
        {}, context.config.trained_model, corpus.tokenizer, counts, str(workdir), config.data
    )
    evaluator = Evaluator(context.config, model)
    with (
        lock_workdir(workdir),
        open_wandb_run(context.config, workdir, context.name) as callbacks,
        jax.set_mesh(sharding.make_mesh(context.config.mesh)),
    ):
        # Another trainer may have modified the workdir while the tokens were being prepared.
        if files.retry_io(context.is_stale) or context.is_frozen_dtype_wrong(config):
            context = RunContext.create(config, workdir, devices)
        resolved, step = context.compile(corpus, loader)
        _log_learning_rate_change(context)  # Before any stop: run.json now has the new schedule.
        raise_if_stop_requested()
        epochs = resolved.steps * resolved.batch_size / loader.sequence_count
        logger.info(
            f"Training {resolved.objective.name} for {resolved.steps:,} steps "
            f"({epochs:.2g} epochs) with kernel={resolved.kernel} and "
            f"accumulate={resolved.accumulate}, in {workdir}."
        )
        completed_steps, state, metrics_writer = _run_steps(
            context, resolved, step, loader, evaluator, [*callbacks, *filter(None, [on_metrics])]
        )
        distributed.wait_at_barrier()  # The primary process has flushed its logs.
    if completed_steps < resolved.steps:
        raise Stopped(f"Stopped and saved at step {completed_steps:,}. The same command resumes.")
    model = model.replace(params=state.params, config=resolved.trained_model)
    train_records, validation, evaluation = map(metrics_writer.get_records, metrics_log.FILES)
    return TrainResult(
        model, workdir, resolved.steps, train_records, validation, evaluation, resolved
    )


def _log_config_warnings(config: Config) -> None:
    if reason := get_export_incompatibility(config.trained_model):
        logger.warning(f"{reason}: jaxmtp will decode with these heads, but export only the trunk.")
    for server, reason in get_server_incompatibilities(config.trained_model).items():
        logger.warning(f"{server} will not run this drafter: {reason}.")
    for name in config.objective.ignored_settings:
        logger.warning(f"objective.{name} has no effect on {config.objective.name}.")


def _log_learning_rate_change(context: RunContext) -> None:
    """The schedule is a function of `steps`, so a longer run resumes at a higher rate."""
    if not context.metadata or context.completed_steps == context.config.steps:
        return
    configs = context.metadata.config, context.config
    previous, current = (
        float(compute_learning_rate(config, context.completed_steps)) for config in configs
    )
    if not math.isclose(previous, current, rel_tol=1e-3):
        logger.warning(
            f"The new schedule changes the learning rate at step {context.completed_steps:,} from "
            f"{previous:.3g} to {current:.3g}."
        )


def _run_steps(
    context: RunContext,
    config: Config,
    train_step: Compiled,
    loader: BatchLoader,
    evaluate: Evaluator,
    callbacks: list[MetricsCallback],
) -> tuple[int, TrainState, MetricsWriter]:
    completed_steps, state = context.load_state()
    if distributed.is_primary_process():
        results.delete_results_after(context.workdir, completed_steps)
    batch_sharder = BatchSharder(config)
    validate = Validator(config, loader, batch_sharder)
    peak_tokens_per_s = context.devices.get_peak_flops() / context.plan.flops_per_token
    # A fragmented heap that is never trimmed can hold a step's temporaries twice.
    has_spare_memory = 2 * context.plan.memory.total <= context.devices.chip.memory
    with (
        handle_stop_signals() as should_stop,  # First, so that no signal interrupts the last save.
        # Closes after the last save frees disk space.
        MetricsWriter(context.workdir, completed_steps, callbacks) as metrics_writer,
        CheckpointWriter(
            context.workdir, config.keep_checkpoints, keep_periods=context.keep_periods
        ) as checkpoint_writer,
        progress.Progress("Step", config.steps) as progress_bar,
        contextlib.closing(
            iter(loader.iterate_training(completed_steps, batch_sharder.rows))
        ) as batches,
        cpu.disable_malloc_trim() if has_spare_memory else contextlib.nullcontext(),
        Profiler(config, context.workdir, completed_steps) as profiler,
    ):
        monitor = StepMonitor(config, metrics_writer, progress_bar, peak_tokens_per_s)
        if completed_steps == 0 and validate.is_due(0):
            with monitor.pause_timer():
                monitor.record_validation(0, validate(state.params, 0))
        for step, batch in enumerate(monitor.time_batches(batches), completed_steps + 1):
            profiler.start_step(step, state, monitor)
            state, metrics = train_step(state, batch_sharder(batch), np.int32(step - 1))
            monitor.record_step(step, metrics)
            profiler.end_step(step, state, monitor)
            if validate.is_due(step):
                with monitor.pause_timer():
                    monitor.record_validation(step, validate(state.params, step))
            is_stopping = should_stop()
            periods = filter(None, (config.checkpoint_every, config.keep_every, config.steps))
            if is_stopping or any(step % period == 0 for period in periods):
                with monitor.pause_timer():
                    items = context.get_saved_items(state)
                    require(
                        _is_finite(items),
                        f"Training stopped at step {step:,}: the weights overflowed, and were not "
                        "saved. Try a lower optimizer.learning_rate.",
                    )
                    metrics_writer.flush()
                    checkpoint_writer.save(step, items)
            # After the save, so that an error here loses no training.
            if evaluate.is_due(step):
                with monitor.pause_timer():
                    monitor.write_record("evaluation", step, evaluate(state.params, step))
            if is_stopping:
                return step, state, metrics_writer
    return config.steps, state, metrics_writer


@jax.jit
def _is_finite(items: PyTree) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(items)]).all()
