"""Orbax checkpoints: one directory per step, with the parameters and the optimizer state."""

import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from etils import epath
from jaxtyping import PyTree

from jaxmtp.errors import UserError, require
from jaxmtp.parallel import distributed
from jaxmtp.runs import checksums
from jaxmtp.runs.metadata import FORMAT_VERSION, RunMetadata
from jaxmtp.runs.orbax_reports import suppress_duplicate_reports
from jaxmtp.utils import files, retries
from jaxmtp.utils.error_messages import summarize_error

logger = logging.getLogger(__name__)

DIRECTORY = "checkpoints"
# The read granularity, so that a device fetches little more than its own shard.
_CHUNK_BYTES = 2**22
# Errors that do not imply corruption. TensorStore reports its status codes only as text.
_TRANSIENT_ERRORS = (
    MemoryError,
    ConnectionError,
    TimeoutError,
    PermissionError,
    jax.errors.JaxRuntimeError,
)
_TRANSIENT_STATUS_PATTERN = (
    "UNAVAILABLE|DEADLINE_EXC|ABORTED|RESOURCE_EXH|PERMISSION_DEN|UNAUTHENTICATED"
)


class CorruptCheckpointError(UserError):
    """A checkpoint's files differ from what was saved."""


def list_saved_steps(workdir: epath.Path) -> list[int]:
    """The steps of the complete checkpoints, latest first."""
    import orbax.checkpoint as ocp  # Slow to import, and Hugging Face models do not need it.

    directory = workdir / DIRECTORY
    if not files.retry_io(directory.exists):
        return []
    return sorted(files.retry_io(lambda: ocp.utils.checkpoint_steps(directory)), reverse=True)


def get_latest_step(workdir: epath.Path) -> int:
    """0 if nothing is saved."""
    return max(list_saved_steps(workdir), default=0)


def get_checkpoint_directory(workdir: epath.Path, step: int) -> epath.Path:
    return workdir / DIRECTORY / str(step)


def split_checkpoint_path(path: epath.Path) -> tuple[epath.Path, int | None]:
    """Splits WORKDIR/checkpoints/STEP into the workdir and the step. Other paths have no step."""
    workdir = path.parent.parent
    if not (
        path.parent.name == DIRECTORY and path.name.isdecimal() and RunMetadata.exists(workdir)
    ):
        return path, None
    steps = list_saved_steps(workdir)
    require(
        int(path.name) in steps,
        f"{workdir} has no checkpoint of step {path.name}. It has {sorted(steps)}. keep_every "
        "retains earlier ones.",
    )
    return workdir, int(path.name)


def check_path(workdir: epath.Path) -> None:
    # Orbax would save successfully, but then treat the path as a glob and fail to restore.
    require(
        not set("[]*?") & set(str(workdir)),
        f"Checkpoints cannot be stored under {workdir}: the path must not contain [, ], * or ?.",
    )


def restore_checkpoint(
    workdir: epath.Path, step: int, targets: Mapping[str, PyTree]
) -> dict[str, PyTree]:
    """The named items of a checkpoint. `targets` gives their shardings, and their saved dtypes."""
    check_path(workdir)
    return restore_items(get_checkpoint_directory(workdir, step), targets)


def restore_items(directory: epath.Path, targets: Mapping[str, PyTree]) -> dict[str, PyTree]:
    import orbax.checkpoint as ocp

    suppress_duplicate_reports()
    # Each host restores independently, so that one that hits corruption blocks no other.
    host = jax.process_index()
    failure = "it failed on another host"
    is_transient = False
    single_host_options = ocp.options.MultiprocessingOptions(
        primary_host=host, active_processes={host}
    )
    try:
        saved_checksums = _read_checksums(directory)
        with ocp.Checkpointer(
            ocp.StandardCheckpointHandler(), multiprocessing_options=single_host_options
        ) as reader:
            items = {
                n: reader.restore(directory / n, ocp.args.StandardRestore(t))
                for n, t in targets.items()
            }
    except Exception as error:  # Corruption can raise any exception type.
        items = {}
        failure = summarize_error(error)
        is_transient = _is_transient(error)
    prefix = f"The checkpoint {directory} cannot be read"
    require(
        distributed.all_reduce_and(not is_transient),
        f"{prefix} due to a transient error, and may be intact: {failure}",
    )
    if not distributed.all_reduce_and(bool(items)):
        raise CorruptCheckpointError(f"{prefix}: {failure}")
    for name, tree in items.items():
        if not distributed.all_reduce_and(
            checksums.compute_checksum(tree) == saved_checksums.get(name)
        ):
            raise CorruptCheckpointError(
                f"{prefix}: the values in {name} do not match the saved checksum."
            )
    return items


class ParamReader:
    """Reads a checkpoint's parameters by layer, from the TensorStore arrays that Orbax wrote.

    Orbax itself restores only whole arrays.
    """

    def __init__(self, directory: epath.Path):
        self._directory = directory
        self._checksum = 0
        self._error_prefix = f"The checkpoint {directory} cannot be read"

    def read(self, part: str, layer_index: int | None, targets: PyTree) -> PyTree:
        """Returns arrays with the shardings of `targets`, in their saved dtypes."""

        def read_array(path: jax.tree_util.KeyPath, target: jax.ShapeDtypeStruct) -> jax.Array:
            with self._translate_errors():
                stored = self._open_array(jax.tree_util.keystr(path, simple=True, separator="."))
                values = stored[... if layer_index is None else layer_index].read().result()
                return jax.make_array_from_callback(
                    target.shape, target.sharding, values.__getitem__
                )

        params = jax.tree.map_with_path(read_array, {part: targets})[part]
        self._checksum += checksums.compute_checksum(params, layer_index)
        return params

    def read_slice(self, name: str, index: int | slice) -> np.ndarray:
        """Indexes the first axis of the parameter with the dotted `name`. `verify` ignores it."""
        with self._translate_errors():
            return self._open_array(name)[index].read().result()

    def read_shapes(self) -> PyTree[jax.ShapeDtypeStruct]:
        import orbax.checkpoint as ocp

        with self._translate_errors():
            metadata = ocp.PyTreeCheckpointHandler().metadata(self._directory / "params")
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), metadata.tree
        )

    def verify(self) -> None:
        """Call after every parameter has been read once."""
        if self._checksum % checksums.MODULUS != self.read_saved_checksum():
            raise CorruptCheckpointError(
                f"{self._error_prefix}: the values in params do not match the saved checksum."
            )

    def read_saved_checksum(self) -> int:
        with self._translate_errors():
            return _read_checksums(self._directory)["params"]

    def _open_array(self, name: str) -> Any:
        import tensorstore

        location = f"{self._directory / 'params'}/"
        is_in_bucket = files.is_in_bucket(self._directory)
        base = location if is_in_bucket else {"driver": "file", "path": location}
        kvstore = {"driver": "ocdbt", "base": base, "path": name}
        return tensorstore.open({"driver": "zarr", "kvstore": kvstore}, read=True).result()

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Corruption can raise any exception type.
            prefix = self._error_prefix
            failure = summarize_error(error)
            require(
                not _is_transient(error),
                f"{prefix} due to a transient error, and may be intact: {failure}",
            )
            raise CorruptCheckpointError(f"{prefix}: {failure}") from error


def _read_checksums(directory: epath.Path) -> dict[str, int]:
    return files.read_json(directory / "_CHECKPOINT_METADATA")["custom_metadata"]["checksums"]


def _is_transient(error: Exception) -> bool:
    return retries.is_transient(error) or any(
        isinstance(cause, _TRANSIENT_ERRORS) or re.search(_TRANSIENT_STATUS_PATTERN, str(cause))
        for cause in (error, error.__cause__)
    )


def restore_latest(
    workdir: epath.Path, targets: Mapping[str, PyTree]
) -> tuple[int, dict[str, Any]]:
    """Restores the latest readable checkpoint. Later ones are renamed, so their steps can be saved
    again.
    """
    failures: dict[int, CorruptCheckpointError] = {}
    for step in list_saved_steps(workdir):
        try:
            items = restore_checkpoint(workdir, step, targets)
        except CorruptCheckpointError as error:
            failures[step] = error
            continue
        for corrupt_step, failure in failures.items() if distributed.is_primary_process() else ():
            quarantine_path = (
                workdir / DIRECTORY / f"damaged-{corrupt_step}-at-{time.time_ns()}.kept"
            )
            get_checkpoint_directory(workdir, corrupt_step).rename(quarantine_path)
            logger.warning(f"{failure}\nIt was renamed to {quarantine_path.name}.")
        distributed.wait_at_barrier()
        return step, items
    raise failures[max(failures)]


class CheckpointWriter:
    """Saves in the background. An old checkpoint is removed only after a newer one is complete."""

    def __init__(
        self,
        workdir: epath.Path,
        keep: int,
        directory_name: str = DIRECTORY,
        keep_periods: Sequence[int] = (),
    ):
        """Retains the latest `keep` checkpoints, and those at multiples of `keep_periods`."""
        suppress_duplicate_reports()
        self._directory = workdir / directory_name
        self._max_to_keep = keep
        self._keep_periods = keep_periods
        self._manager: Any = None
        self._latest_save: dict[str, Any] | None = None
        # A host that retried alone would wait forever at Orbax's barriers.
        self._retry_seconds = files.RETRY_SECONDS if jax.process_count() == 1 else 0
        self._run_with_retries(lambda manager: None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            self._latest_save = None  # A later step may have donated its arrays.
            self._retry_seconds = 0
        # After a failure in a multi-host run, waiting for the other hosts would deadlock.
        if self._manager and (error_type is None or jax.process_count() == 1):
            self._run_with_retries(lambda manager: manager.close())  # It waits for the save.

    def save(self, step: int, items: Mapping[str, PyTree]) -> None:
        """Supersedes a previous save that failed in the background with a transient error."""
        import orbax.checkpoint as ocp

        chunked = ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES)
        saves = {
            name: ocp.args.PyTreeSave(tree, jax.tree.map(lambda _: chunked, tree))
            for name, tree in items.items()
        }
        item_checksums = {name: checksums.compute_checksum(tree) for name, tree in items.items()}
        self._latest_save = {
            "step": step,
            "args": ocp.args.Composite(**saves),
            "force": True,
            "custom_metadata": {"version": FORMAT_VERSION, "checksums": item_checksums},
        }
        self._run_with_retries(self._start_latest_save)

    def _start_latest_save(self, manager: Any) -> None:
        if self._latest_save and self._latest_save["step"] not in manager.all_steps():
            manager.save(**self._latest_save)

    def _run_with_retries(self, operation: Callable[[Any], None]) -> None:
        def run_attempt() -> None:
            manager = self._manager
            self._manager = None
            if manager is None:  # A new manager deletes what a failed save has left.
                manager = _create_manager(self._directory, self._max_to_keep, self._keep_periods)
                self._start_latest_save(manager)
            operation(manager)
            self._manager = manager

        try:
            retries.retry_call(run_attempt, self._retry_seconds)
        except Exception as error:  # TensorStore and a bucket's client have their own errors.
            raise UserError(
                "A checkpoint could not be written, and earlier ones are intact: "
                f"{summarize_error(error)}"
            ) from error


def _create_manager(directory: epath.Path, keep: int, keep_periods: Sequence[int]) -> Any:
    import orbax.checkpoint as ocp

    policies = ocp.checkpoint_managers
    policy = policies.AnyPreservationPolicy(
        [policies.LatestN(keep), *map(policies.EveryNSteps, keep_periods)]
    )
    options = ocp.CheckpointManagerOptions(preservation_policy=policy, cleanup_tmp_directories=True)
    # Compression would save 10% of the bytes, at several times the CPU time.
    handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
    handlers.add(None, ocp.args.PyTreeSave, ocp.PyTreeCheckpointHandler(use_compression=False))
    return ocp.CheckpointManager(directory, options=options, handler_registry=handlers)
