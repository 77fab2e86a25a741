"""Logs, leases, caches, signals and full disks."""

import asyncio
import errno
import os
import shutil
import signal
import struct
import subprocess
import sys
import threading
import types
from unittest import mock

import jax
import pytest
from tensorboardX.proto.event_pb2 import Event

import jaxmtp
from jaxmtp.commands.startup import configure_jax
from jaxmtp.decoding.autotune import DraftProfile
from jaxmtp.errors import Stopped
from jaxmtp.main import main
from jaxmtp.parallel import distributed
from jaxmtp.runs import checkpoints, log_files, metrics_log
from jaxmtp.runs.orbax_reports import suppress_duplicate_reports
from jaxmtp.training import locks
from jaxmtp.training.setup import RunContext
from jaxmtp.utils import files, retries
from jaxmtp.utils.autotune_cache import get_or_measure
from tests.data_helpers import make_tokenizer
from tests.helpers import make_command, make_run_config, write_corpus

DISK_FULL = OSError(errno.ENOSPC, "No space left on device")


class BucketError(Exception):
    """Like gcsfs's `HttpError`, it is not an `OSError`."""

    code = 503


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """A local directory that simulates a bucket. Writes run `before_write` first."""
    state = types.SimpleNamespace(path=files.resolve_path(tmp_path), before_write=lambda: None)
    path_type = type(state.path)
    for name in ("write_bytes", "write_text"):

        def write(path, data, original=getattr(path_type, name)):  # noqa: B008
            state.before_write()
            return original(path, data)

        monkeypatch.setattr(path_type, name, write)
    monkeypatch.setattr(files, "is_in_bucket", lambda _: True)
    monkeypatch.setattr(retries, "time", types.SimpleNamespace(sleep=lambda _: None))
    return state


def make_failure_injector(count):
    failures = iter(range(count))

    def inject_failure():
        if next(failures, None) is not None:
            raise BucketError

    return inject_failure


def read_logged_steps(workdir):
    """From metrics.jsonl, and from the TensorBoard events."""
    (path,) = (workdir / "tensorboard").iterdir()
    data = path.read_bytes()
    events = []
    while data:
        (length,) = struct.unpack("<Q", data[:8])
        events.append(Event.FromString(data[12 : 12 + length]))
        data = data[16 + length :]
    tensorboard_steps = [event.step for event in events if event.summary.value]
    return [row["step"] for row in metrics_log.read_metrics(workdir, "train")], tensorboard_steps


def test_event_file_has_the_framing_of_tensorboardx(tmp_path, monkeypatch):
    from tensorboardX.record_writer import RecordWriter

    from jaxmtp.runs import tensorboard

    monkeypatch.setattr(tensorboard, "time", types.SimpleNamespace(time=lambda: 5.0))
    event = Event(wall_time=5, step=3)
    event.summary.value.add(tag="train/loss", simple_value=1.5)
    writer = RecordWriter(str(tmp_path / "events"))
    writer.write(event.SerializeToString())
    writer.close()
    assert tensorboard.encode_scalars(3, {"train/loss": 1.5}) == (tmp_path / "events").read_bytes()


def test_metrics_are_written_once_after_a_disk_recovers(tmp_path, monkeypatch):
    def open_full_disk(path, mode):
        with open(path, mode) as stream:
            stream.write(b"{partial")
        raise DISK_FULL

    workdir = files.resolve_path(tmp_path)
    with metrics_log.MetricsWriter(workdir, 0) as writer:
        writer.write("train", 1, {"loss": 1.0})
        with monkeypatch.context() as patch:
            patch.setattr(log_files, "open", open_full_disk, raising=False)
            for step in range(2, 40):  # tensorboardX's queue holds 10 events.
                writer.write("train", step, {"loss": 1.0, "depth_loss": [1.0, 2.0]})
            writer.flush()
    assert read_logged_steps(workdir) == ([*range(1, 40)],) * 2


def test_metrics_writer_restores_deleted_log_files(tmp_path):
    workdir = files.resolve_path(tmp_path)
    with metrics_log.MetricsWriter(workdir, 0) as writer:
        writer.write("train", 1, {"loss": 1.0})
        (tmp_path / "metrics.jsonl").unlink()
        shutil.rmtree(tmp_path / "tensorboard")
        writer.write("train", 2, {"loss": 1.0})
    assert read_logged_steps(workdir) == ([1, 2],) * 2


def test_metrics_writer_resumes_while_writes_fail(tmp_path, monkeypatch):
    workdir = files.resolve_path(tmp_path)
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2}\n{"step": 3}\n')
    with monkeypatch.context() as patch:
        for name in ("write_bytes", "mkdir"):
            patch.setattr(type(workdir), name, mock.Mock(side_effect=DISK_FULL))
        writer = metrics_log.MetricsWriter(workdir, 1)
        writer.write("train", 2, {"loss": 1.0})
    with writer:
        writer.write("train", 3, {"loss": 1.0})
    assert read_logged_steps(workdir) == ([1, 2, 3], [2, 3])


def test_write_json_retries_bucket_errors(bucket):
    bucket.before_write = make_failure_injector(2)
    files.write_json(bucket.path / "run.json", [1])
    assert files.read_json(bucket.path / "run.json") == [1]


@pytest.mark.parametrize("error", [DISK_FULL, KeyboardInterrupt()])
def test_write_atomically_leaves_no_temporary_file(error, tmp_path, monkeypatch):
    path = files.resolve_path(tmp_path / "run.json")
    path.write_text("old")
    monkeypatch.setattr(type(path), "replace", mock.Mock(side_effect=error))
    with pytest.raises(type(error)):
        files.write_atomically(path, "new")
    assert (os.listdir(tmp_path), path.read_text()) == (["run.json"], "old")


@pytest.mark.parametrize(("failing_step", "expected_steps"), [(1, [2]), (2, [2, 1])])
def test_checkpoint_writer_retries_bucket_errors(failing_step, expected_steps, bucket, monkeypatch):
    """The failure is in the background, so it surfaces at the next save or at the exit."""
    from orbax.checkpoint import PyTreeCheckpointHandler

    fail_once = make_failure_injector(1)

    def finalize(handler, directory, original=PyTreeCheckpointHandler.finalize):
        if directory.parent.name.startswith(str(failing_step)):
            fail_once()
        original(handler, directory)

    monkeypatch.setattr(PyTreeCheckpointHandler, "finalize", finalize)
    weights = jax.numpy.arange(4.0)
    with checkpoints.CheckpointWriter(bucket.path, keep=2) as writer:
        for step in (1, 2):
            writer.save(step, {"params": {"weights": step * weights}})
    assert checkpoints.list_saved_steps(bucket.path) == expected_steps
    restored = checkpoints.restore_checkpoint(bucket.path, 2, {"params": {"weights": weights}})
    assert restored["params"]["weights"].tolist() == [0, 2, 4, 6]


def test_failed_save_and_restore_print_no_traceback(tmp_path):
    program = """
import gc, resource, sys
import jax.numpy as jnp
from jaxmtp import UserError
from jaxmtp.utils import files
from jaxmtp.runs import checkpoints

workdir = files.resolve_path(sys.argv[1])
items = {"params": {str(index): jnp.arange(8192.0) + index for index in range(30)}}
try:
    with checkpoints.CheckpointWriter(workdir, keep=2) as writer:
        writer.save(1, items)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    with checkpoints.CheckpointWriter(workdir, keep=2) as writer:
        writer.save(2, items)
except UserError as error:
    print(error)
(workdir / "checkpoints/1/params/ocdbt.process_0").rmtree()
try:
    checkpoints.restore_checkpoint(workdir, 1, items)
except UserError as error:
    print(error)
gc.collect()
"""
    result = subprocess.run(
        [sys.executable, "-c", program, tmp_path], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert "File too large" in result.stdout
    assert "1 cannot be read" in result.stdout


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (BucketError("Backend error, 503"), "Backend error, 503"),
        (ValueError("Disk quota exceeded [source locations='a.cc:1']"), "Disk quota exceeded"),
        (
            Exception("No space left on device (os error 28)"),
            "No space left on device (os error 28)",
        ),
    ],
)
def test_main_prints_one_message_for_a_storage_error(error, expected, monkeypatch, capsys):
    monkeypatch.setattr("jaxmtp.commands.plan.run_command", mock.Mock(side_effect=error))
    assert main(["plan", "--config=quickstart"]) == 1
    assert capsys.readouterr().err == f"jaxmtp: {expected}\n"


def test_main_keeps_the_traceback_of_a_bug(monkeypatch):
    monkeypatch.setattr(
        "jaxmtp.commands.plan.run_command", mock.Mock(side_effect=ValueError("shape"))
    )
    with pytest.raises(ValueError, match="shape"):
        main(["plan", "--config=quickstart"])


@pytest.mark.parametrize("redirection", [">&-", "2>&-", "2>/dev/full"])
def test_main_keeps_its_exit_status_when_a_stream_is_unwritable(redirection):
    program = (
        "import sys; from unittest import mock; from jaxmtp import errors, main;"
        "main.plan.run_command = mock.Mock(side_effect=errors.{});"
        "sys.exit(main.main(['plan', '--config=quickstart']))"
    )
    for error_name, expected_status in (("Stopped", 75), ("UserError", 1)):
        arguments = [sys.executable, "-c", program.format(error_name)]
        result = subprocess.run(
            ["bash", "-c", f'exec "$@" {redirection}', "-", *arguments],
            env=os.environ | {"PYTHONUNBUFFERED": ""},
            capture_output=True,
        )
        assert (result.returncode, result.stdout) == (expected_status, b"")
        assert b"Traceback" not in result.stderr


def test_metrics_are_uploaded_after_bucket_errors(bucket):
    bucket.before_write = make_failure_injector(1)
    with metrics_log.MetricsWriter(bucket.path, 0) as writer:
        bucket.before_write = make_failure_injector(6)
        for step in (1, 2):
            writer.write("train", step, {"loss": 1.0})
            writer.flush()
    assert read_logged_steps(bucket.path) == ([1, 2],) * 2


def test_stalled_upload_does_not_block_training(bucket, monkeypatch):
    monkeypatch.setattr(log_files, "_UPLOAD_INTERVAL_SECONDS", -1)
    recovered = threading.Event()
    with metrics_log.MetricsWriter(bucket.path, 0) as writer:
        bucket.before_write = recovered.wait
        for step in (1, 2, 3):
            writer.write("train", step, {"loss": 1.0})
        assert not metrics_log.read_metrics(bucket.path, "train")
        recovered.set()
    assert read_logged_steps(bucket.path) == ([1, 2, 3],) * 2


def test_lease_is_renewed_after_bucket_errors(bucket, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.01)
    fail = make_failure_injector(3)
    renewed = threading.Event()
    bucket.before_write = make_failure_injector(2)
    with locks.hold_lease(bucket.path / "lease", ""):
        bucket.before_write = lambda: (fail(), renewed.set())
        assert renewed.wait(60)


def test_autotune_cache_measures_again_after_corruption_and_without_a_cache(tmp_path, monkeypatch):
    choices = (DraftProfile(str(depth)) for depth in range(9))

    def get_draft():
        return get_or_measure("drafts", "key", DraftProfile, lambda: next(choices)).draft

    monkeypatch.setenv("JAXMTP_CACHE", str(tmp_path))
    assert [get_draft(), get_draft()] == ["0", "0"]
    (entry,) = (tmp_path / "drafts").iterdir()
    os.truncate(entry, 5)
    assert [get_draft(), get_draft()] == ["1", "1"]
    monkeypatch.setenv("JAXMTP_CACHE", str(entry / "unwritable"))
    assert [get_draft(), get_draft()] == ["2", "3"]
    with files.lock_directory(files.resolve_path(tmp_path)):
        assert not (entry / "unwritable").exists()


def test_lock_directory_runs_its_block_when_no_directory_is_writable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXMTP_CACHE", str(tmp_path / "file/cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "file/tmp"))
    with (
        pytest.raises(OSError, match="from the block"),
        files.lock_directory(files.resolve_path(tmp_path)),
    ):
        raise OSError("from the block")


@pytest.mark.parametrize(("cache_name", "expected"), [("cache", None), ("file/cache", "none")])
def test_configure_jax_disables_xla_caches_if_unwritable(
    cache_name, expected, tmp_path, monkeypatch
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXMTP_CACHE", str(tmp_path / cache_name))
    options = {}
    config = types.SimpleNamespace(jax_compilation_cache_dir=None, update=options.__setitem__)
    monkeypatch.setattr(jax, "config", config)
    configure_jax()
    assert options.get("jax_persistent_cache_enable_xla_caches") == expected


def test_compilation_cache_replaces_a_truncated_entry(tmp_path):
    program = (
        "import jax; from jaxmtp.commands.startup import configure_jax; configure_jax();"
        "print(jax.jit(lambda x: x + 1)(1))"
    )

    def run_program(cache):
        environment = os.environ | {"JAXMTP_CACHE": str(cache)}
        result = subprocess.run(
            [sys.executable, "-c", program], env=environment, capture_output=True
        )
        assert (result.stdout, result.stderr) == (b"2\n", b"")

    run_program(tmp_path)
    (entry,) = (tmp_path / "compiled").iterdir()
    os.truncate(entry, 9)
    run_program(tmp_path)
    assert entry.stat().st_size > 9
    run_program(entry / "unwritable")


def test_full_disk_and_closed_pipe_give_one_message(tmp_path):
    make_tokenizer().save(tmp_path)
    corpus = write_corpus(tmp_path / "a.jsonl", 2000)
    prepare_command = make_command(
        "prepare", f"--input={corpus}", f"--tokenizer={tmp_path}", f"--out={tmp_path}/out"
    )
    limited_command = ["bash", "-c", 'ulimit -f 50; exec "$@"', "-", *prepare_command]
    result = subprocess.run(limited_command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("jaxmtp: The tokens could not be written")
    assert "File too large" in result.stderr

    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(prepare_command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, "jaxmtp: [Errno 32] Broken pipe\n")
    assert (tmp_path / "out/tokens.json").exists()


@pytest.mark.parametrize("is_distributed", [False, True])
def test_sigterm_during_setup_raises_stopped(is_distributed, corpus, tmp_path, monkeypatch):
    open_data = RunContext.open_data

    def open_data_after_signal(context):
        signal.raise_signal(signal.SIGTERM)
        return open_data(context)

    monkeypatch.setattr(RunContext, "open_data", open_data_after_signal)
    monkeypatch.setattr(RunContext, "compile", lambda context, *_: (context.config, None))
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: is_distributed)
    with pytest.raises(Stopped, match="no unsaved step"):
        jaxmtp.train(make_run_config({"data.train": corpus}), tmp_path)


@pytest.mark.parametrize(
    ("task_counts", "node_gpu_count", "visible", "local_id", "expected"),
    [
        ("1(x2)", "", "0,1,2,3,4,5,6,7", 0, "all"),
        ("8(x2)", "", "0,1,2,3,4,5,6,7", 5, "5"),
        ("1,2", "", "0,1,2,3,4,5,6,7", 1, "4,5,6,7"),
        ("8(x2)", "", "3", 3, "all"),
        ("2(x2)", "8", "4,5,6,7", 1, "all"),  # --gpu-bind=per_task:4
        ("8(x2)", "8", "4,5,6,7", 5, "1"),  # --gpu-bind=closest
        ("2(x2)", "8", "", 1, "4,5,6,7"),
    ],
)
def test_initialize_distributed_divides_node_gpus_among_slurm_tasks(
    task_counts, node_gpu_count, visible, local_id, expected, monkeypatch
):
    environment = {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_TASKS_PER_NODE": task_counts,
        "SLURM_GPUS_ON_NODE": node_gpu_count,
        "SLURM_NODEID": "1",
        "SLURM_LOCALID": str(local_id),
        "CUDA_VISIBLE_DEVICES": visible,
    }
    options = {}
    monkeypatch.setattr(os, "environ", os.environ | environment)
    monkeypatch.setattr(jax.config, "update", options.__setitem__)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: None)
    distributed.initialize_distributed()
    assert options["jax_cuda_visible_devices"] == expected


def test_abandoned_checkpoint_write_is_not_reported_twice(caplog):
    suppress_duplicate_reports()
    loop = asyncio.new_event_loop()
    for message in ('OUT_OF_RANGE: Error writing "a/0" in OCDBT database at local file', "other"):
        loop.call_exception_handler(
            {"message": "Never retrieved", "exception": ValueError(message)}
        )
    loop.close()
    assert [str(record.exc_info[1]) for record in caplog.records] == ["other"]
