"""A run's frozen parameters, which are stored once instead of in every checkpoint.

They are an Orbax checkpoint of step 0 in their own directory. It is complete before the first
checkpoint is saved, and a run without a checkpoint writes it again, so SIGKILL is safe at any time.
"""

import contextlib
import dataclasses
from collections.abc import Iterator

from etils import epath
from jaxtyping import PyTree

from jaxmtp.errors import UserError
from jaxmtp.parallel import distributed
from jaxmtp.runs import checkpoints
from jaxmtp.runs.metadata import RunMetadata
from jaxmtp.utils import files

DIRECTORY = "frozen"
_STEP = 0


def get_checkpoint_directory(workdir: epath.Path) -> epath.Path:
    return workdir / DIRECTORY / str(_STEP)


def save_frozen_params(workdir: epath.Path, params: PyTree) -> None:
    """Replaces what an earlier attempt left, and records the checksum in run.json."""
    if distributed.is_primary_process():
        files.retry_io(lambda: (workdir / DIRECTORY).rmtree(missing_ok=True))
    distributed.wait_at_barrier()
    if not params:
        return
    with checkpoints.CheckpointWriter(workdir, keep=1, directory_name=DIRECTORY) as writer:
        writer.save(_STEP, {"params": params})
    if distributed.is_primary_process():
        metadata = RunMetadata.read(workdir)
        dataclasses.replace(metadata, frozen_checksum=_read_checksum(workdir)).write(workdir)


def restore_frozen_params(workdir: epath.Path, targets: PyTree) -> PyTree:
    """`targets` gives the shardings, and the saved dtypes."""
    if not targets:
        return {}
    checkpoints.check_path(workdir)
    with open_frozen_params(workdir) as directory:
        return checkpoints.restore_items(directory, {"params": targets})["params"]


@contextlib.contextmanager
def open_frozen_params(workdir: epath.Path) -> Iterator[epath.Path]:
    """Yields their checkpoint's directory, and adds the remedy to an error about corruption."""
    directory = get_checkpoint_directory(workdir)
    try:
        if _read_checksum(workdir) != RunMetadata.read(workdir).frozen_checksum:
            raise checkpoints.CorruptCheckpointError(
                f"The checksum of {directory} differs from frozen_checksum in run.json."
            )
        yield directory
    except checkpoints.CorruptCheckpointError as error:
        raise UserError(
            f"The run's frozen parameters are corrupt or missing. {error}\n"
            f"Replace {workdir / DIRECTORY} with a backup, or with that of a run that has the same "
            "init_from, freeze and frozen_dtype."
        ) from error


def _read_checksum(workdir: epath.Path) -> int:
    return checkpoints.ParamReader(get_checkpoint_directory(workdir)).read_saved_checksum()
