"""`resume_from`: starts a workdir as a copy of another run at one of its checkpoints."""

import dataclasses
import functools
import logging

import numpy as np
from etils import epath

from jaxmtp.config.schema import Config
from jaxmtp.errors import require
from jaxmtp.optim.schedules import compute_learning_rate
from jaxmtp.parallel import distributed
from jaxmtp.runs import checkpoints, metadata
from jaxmtp.runs.metadata import RunMetadata
from jaxmtp.training.locks import lock_workdir
from jaxmtp.training.preemption import raise_if_stop_requested
from jaxmtp.training.setup import RUN_FILES, RunContext
from jaxmtp.utils import files

logger = logging.getLogger(__name__)

_COMMIT_FILE = "commit_success.txt"  # In a bucket, Orbax ignores a checkpoint without it.


def copy_source_run(config: Config, workdir: epath.Path) -> None:
    """Does nothing once `workdir` has a checkpoint. The source run is only read."""
    if not config.resume_from:
        return
    is_started = RunMetadata.exists(workdir) and checkpoints.get_latest_step(workdir)
    if distributed.all_reduce_and(bool(is_started)):
        return
    source, step = checkpoints.split_checkpoint_path(files.resolve_path(config.resume_from))
    step = step or (RunMetadata.exists(source) and checkpoints.get_latest_step(source))
    require(step, f"resume_from={config.resume_from} is not a run with a checkpoint.")
    require(
        step <= config.steps,
        f"steps={config.steps} counts from step 0, and resume_from is already at step {step:,}.",
    )
    source_metadata = RunMetadata.read(source)
    copied_config = dataclasses.replace(source_metadata.config, resume_from=config.resume_from)
    source_metadata = dataclasses.replace(source_metadata, config=copied_config)
    RunContext.resolve_resumed_config(config, source_metadata, source)
    if not RunMetadata.exists(workdir):
        metadata.check_workdir_unused(workdir, RUN_FILES)
    _warn_if_schedule_differs(source_metadata.config, config, step)

    def copy_run() -> None:
        if not distributed.is_primary_process():
            return
        with lock_workdir(workdir):
            logger.info(f"Copying step {step:,} of {source} to {workdir}.")
            source_metadata.write(workdir)
            for name in set(RUN_FILES) - {checkpoints.DIRECTORY}:
                _copy_tree(source / name, workdir / name)
            # Last, so that an interrupted copy starts again.
            checkpoint = checkpoints.get_checkpoint_directory(workdir, step)
            is_atomic = not files.is_in_bucket(workdir)
            staging = (
                checkpoint.with_name(f"{step}.orbax-checkpoint-tmp") if is_atomic else checkpoint
            )
            _copy_tree(checkpoints.get_checkpoint_directory(source, step), staging)
            if is_atomic:
                staging.rename(checkpoint)
            else:
                (checkpoint / _COMMIT_FILE).write_text(f"Copied from {source}.")

    distributed.run_on_primary_first(copy_run, raise_if_stop_requested)


def _copy_tree(source: epath.Path, destination: epath.Path) -> None:
    if source.is_dir():
        destination.rmtree(missing_ok=True)
        destination.mkdir(parents=True)
        for name in set(files.list_directory(source)) - {_COMMIT_FILE}:
            _copy_tree(source / name, destination / name)
    elif source.exists():
        files.retry_io(functools.partial(source.copy, destination, overwrite=True))


def _warn_if_schedule_differs(source: Config, config: Config, step: int) -> None:
    previous, current = (compute_learning_rate(c, np.arange(step)) for c in (source, config))
    if not np.allclose(previous, current, rtol=1e-5, atol=0):
        logger.warning(
            f"The new schedule differs from resume_from's before step {step:,}, so this run will "
            "not equal one that used it from step 0. Give optimizer.warmup and optimizer.decay as "
            "numbers of steps."
        )
