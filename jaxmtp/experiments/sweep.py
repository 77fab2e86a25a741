"""Runs a grid's trials. Each command has its own process, which isolates its failures."""

import contextlib
import dataclasses
import logging
import queue
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import filelock
import psutil
from etils import epath

from jaxmtp.config.schema import Config, diff_configs
from jaxmtp.data.corpus import TRAIN_TOKENIZER, get_source_version
from jaxmtp.errors import Stopped, UserError, require
from jaxmtp.experiments.grid import Trial
from jaxmtp.experiments.status import TrialStatus
from jaxmtp.runs import checkpoints
from jaxmtp.utils import files

logger = logging.getLogger(__name__)

LOG_FILE = "log.txt"
_STOP_STATUSES = (Stopped.STATUS, 128 + signal.SIGINT, -signal.SIGINT, -signal.SIGTERM)

# The subcommands, with their flags, that evaluate a trial. Each has a digest of its input files.
type Measurements = Callable[[Trial], list[tuple[list[str], str]]]


def run_sweep(
    trials: Sequence[Trial], out: epath.Path, measurements: Measurements, jobs: int = 1
) -> list[TrialStatus]:
    """Runs every command that has not succeeded yet."""
    require(not files.is_in_bucket(out), "A sweep's --out must be a local path.")
    corpora = {(trial.config.data.train, trial.config.data.validation) for trial in trials}
    # With init_from, the tokenizer is that model's, and is not known yet.
    tokenizers = {_get_tokenizer_key(t.config) for t in trials if not t.config.init_from}
    if len(corpora) > 1 or len(tokenizers) > 1:
        logger.warning("The arms differ in their data or tokenizer. Report on them separately.")
    try:
        with filelock.FileLock(out / ".lock").acquire(blocking=False):
            statuses = [_load_status(trial, out / trial.directory) for trial in trials]
            for trial, status in zip(trials, statuses, strict=True):
                status.write(out / trial.directory)
            return _WorkerPool(out, measurements, jobs).run(trials, statuses)
    except filelock.Timeout as error:
        raise UserError(f"Another sweep is running in {out}.") from error


def _get_tokenizer_key(config: Config) -> tuple[str, int]:
    tokenizer = config.data.tokenizer
    return tokenizer, config.model.vocab_size if tokenizer == TRAIN_TOKENIZER else 0


def _digest_corpus(config: Config) -> str:
    try:
        return files.compute_digest(
            [get_source_version(p) for p in config.data.train + config.data.validation]
        )
    except UserError:  # `train` reports it.
        return "unreadable"


def _load_status(trial: Trial, workdir: epath.Path) -> TrialStatus:
    """Rejects any config change: `train` allows some, but the run would no longer be this trial."""
    stored_status = TrialStatus.read(workdir)
    require(
        stored_status or not files.list_directory(workdir),
        f"{workdir} contains files that no sweep created. Choose another --out.",
    )
    if stored_status is None or not files.list_directory(workdir / checkpoints.DIRECTORY):
        return TrialStatus(trial.arm, trial.config, trial.by_seed)
    changes = diff_configs(stored_status.config, trial.config)
    require(
        not changes, f"{workdir} contains another run: {'; '.join(changes)}. Choose another --out."
    )
    return stored_status


class _WorkerPool:
    def __init__(self, out: epath.Path, measurements: Measurements, jobs: int):
        self._out = out
        self._measurements = measurements
        self._jobs = jobs
        self._stopping = threading.Event()
        # Small steps run faster when each process is pinned to its own cores.
        can_pin = jobs > 1 and hasattr(psutil.Process, "cpu_affinity")
        cores = psutil.Process().cpu_affinity() if can_pin else []
        self._free_cores: queue.SimpleQueue[list[int]] = queue.SimpleQueue()
        for job in range(jobs):
            self._free_cores.put(cores[job::jobs])

    def run(self, trials: Sequence[Trial], statuses: Sequence[TrialStatus]) -> list[TrialStatus]:
        with ThreadPoolExecutor(self._jobs) as pool:
            try:
                statuses = list(pool.map(self._run_trial, trials, statuses))
            except KeyboardInterrupt:
                raise Stopped("The sweep stopped. The same command resumes.") from None
            finally:
                self._stopping.set()
        return statuses

    def _run_trial(self, trial: Trial, status: TrialStatus) -> TrialStatus:
        workdir = self._out / trial.directory
        failures = []
        config_flags = [f"--config.{name}={value}" for name, value in trial.flags.items()]
        # If the corpus's files change, `train` runs again and compares its tokens with the run's.
        train_name = f"train # {_digest_corpus(trial.config)}"
        commands = {
            train_name: ["train", f"--config={trial.source}", f"--workdir={workdir}", *config_flags]
        }
        for arguments, input_digest in self._measurements(trial):
            commands[f"{shlex.join(arguments)} # {input_digest}"] = [
                *arguments,
                f"--model={workdir}",
                "--save",
            ]
        for name, arguments in commands.items():
            if name in status.done:
                continue
            if failure := self._run_command(arguments, workdir):
                failures.append(f"{arguments[0]}: {failure}")
                logger.warning(f"{trial.directory}: {failures[-1]}")
                if name == train_name:
                    break
            else:
                status = dataclasses.replace(status, done=(*status.done, name))
                status.write(workdir)
        status = dataclasses.replace(status, failure="\n".join(failures))
        status.write(workdir)
        return status

    @contextlib.contextmanager
    def _reserve_cores(self) -> Iterator[list[int]]:
        cores = self._free_cores.get()
        try:
            yield cores
        finally:
            self._free_cores.put(cores)

    def _run_command(self, arguments: list[str], workdir: epath.Path) -> str:
        """Returns the error message, or "" on success."""
        if self._stopping.is_set():
            raise KeyboardInterrupt
        logger.info(f"{workdir.relative_to(self._out)}: {arguments[0]}")
        with (workdir / LOG_FILE).open("a") as log, self._reserve_cores() as cores:
            log_offset = log.tell()
            command = [sys.executable, "-m", "jaxmtp.main", *arguments]
            process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            if cores:
                process.cpu_affinity(cores)
            while process.poll() is None and not self._stopping.wait(0.1):
                pass
            if process.returncode is None:
                process.terminate()  # A trainer writes a checkpoint before it exits.
            exit_status = process.wait()
        if exit_status in _STOP_STATUSES:
            raise KeyboardInterrupt
        if exit_status < 0:
            return f"killed by {signal.Signals(-exit_status).name}, possibly out of memory."
        output = (workdir / LOG_FILE).read_bytes()[log_offset:].decode(errors="replace").strip()
        _, separator, message = f"\n{output}".rpartition("\njaxmtp: ")
        if exit_status == 0:
            return ""
        return message if separator else output.rpartition("\n")[2] or "failed"
