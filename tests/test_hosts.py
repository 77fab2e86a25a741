"""Tests SIGTERM, SIGKILL and write failures in one- and two-process training runs on loopback."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import time

import pytest

import jaxmtp
from jaxmtp.parallel import distributed
from jaxmtp.runs import checkpoints, metrics_log
from jaxmtp.utils.files import resolve_path
from tests.helpers import assert_close, assert_identical, make_command, make_run_flags
from tests.test_frozen_trunk import write_source

STEP_COUNT = 400
# The pipes are not read while a test polls, so pipesize must be large enough not to block writes.
PIPE_OPTIONS = {
    "stdout": subprocess.PIPE,
    "stderr": subprocess.PIPE,
    "text": True,
    "pipesize": 2**20,
}


@pytest.fixture(scope="module")
def train_flags(corpus):
    # A low learning_rate keeps rounding differences between meshes from being amplified.
    overrides = {
        "steps": STEP_COUNT,
        "checkpoint_every": 40,
        "validate_every": 200,
        "optimizer.learning_rate": 1e-4,
    }
    return make_run_flags(
        {"data.train": corpus, "model.layers": 1, "model.mtp.depth": 1} | overrides
    )


@pytest.fixture(scope="module")
def uninterrupted_workdir(train_flags, tmp_path_factory):
    workdir = resolve_path(tmp_path_factory.mktemp("uninterrupted"))
    stdout, stderr = start_trainer(
        train_flags, workdir, "--json", "--config.sample_prompt=a"
    ).communicate()
    assert json.loads(stdout)["sample"]["text"], stderr
    return workdir


def start_trainer(train_flags, workdir, *extra_flags):
    return subprocess.Popen(
        make_command(*train_flags, f"--workdir={workdir}", *extra_flags), **PIPE_OPTIONS
    )


def start_pair(train_flags, workdir):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    return [
        start_trainer(
            train_flags,
            workdir,
            f"--coordinator={address}",
            "--hosts=2",
            f"--host_index={host_index}",
        )
        for host_index in (0, 1)
    ]


def get_latest_checkpoint_step(workdir):
    return max(map(int, filter(str.isdecimal, list_checkpoint_directory(workdir))), default=0)


def list_checkpoint_directory(workdir):
    return os.listdir(workdir / "checkpoints") if (workdir / "checkpoints").exists() else []


def wait_until(condition, *processes):
    while not condition():
        for process in processes:
            assert process.poll() is None, process.communicate()[1]
        time.sleep(0.002)


def read_losses(workdir):
    records = metrics_log.read_metrics(workdir, "train")
    assert [record["step"] for record in records] == list(range(1, STEP_COUNT + 1))
    return [record["loss"] for record in records]


@pytest.mark.slow
def test_train_resumes_exactly_after_sigkill_and_failed_checkpoint_write(
    train_flags, uninterrupted_workdir, tmp_path
):
    workdir = resolve_path(tmp_path)
    process = start_trainer(train_flags, workdir)
    wait_until(lambda: get_latest_checkpoint_step(workdir), process)
    process.kill()
    process.communicate()

    # Simulate a nearly full disk: the 30 KiB file size limit fits the logs but not a checkpoint.
    file_size_limit_prefix = ["bash", "-c", 'ulimit -f 30; exec "$@"', "-"]
    checkpoint_flags = "--config.keep_checkpoints=1", "--config.checkpoint_every=1"
    expected_steps = checkpoints.list_saved_steps(workdir)
    stderr = subprocess.run(
        [
            *file_size_limit_prefix,
            *make_command(*train_flags, f"--workdir={workdir}", *checkpoint_flags),
        ],
        **PIPE_OPTIONS,
    ).stderr
    assert "earlier ones are intact" in stderr.splitlines()[-1]
    assert "Traceback" not in stderr
    assert checkpoints.list_saved_steps(workdir) == expected_steps

    assert "Resuming" in start_trainer(train_flags, workdir).communicate()[1]
    assert read_losses(workdir) == read_losses(uninterrupted_workdir)
    assert_identical(jaxmtp.load(workdir).params, jaxmtp.load(uninterrupted_workdir).params)


@pytest.mark.slow
def test_two_hosts_store_frozen_trunk_that_one_host_loads(corpus, tmp_path):
    source_tensors = write_source(tmp_path / "source")
    overrides = {"init_from": tmp_path / "source", "freeze": "trunk", "data.train": corpus}
    flags = make_run_flags(overrides | {"steps": 2, "model.mtp.depth": 1})
    for process in start_pair(flags, tmp_path / "run"):
        _, stderr = process.communicate()
        assert process.returncode == 0, stderr
    model = jaxmtp.load(tmp_path / "run", "bfloat16")
    assert_identical(model.readout, source_tensors["lm_head.weight"])


@pytest.mark.slow
def test_two_host_run_propagates_stop_and_failure_and_resumes_on_one_host(
    train_flags, uninterrupted_workdir, tmp_path
):
    workdir = resolve_path(tmp_path)
    processes = start_pair(train_flags, workdir)
    wait_until(lambda: get_latest_checkpoint_step(workdir), *processes)
    processes[1].send_signal(signal.SIGTERM)
    primary_stderr, secondary_stderr = (process.communicate()[1] for process in processes)
    assert [process.returncode for process in processes] == [75, 75], (
        primary_stderr + secondary_stderr
    )
    assert f"saved at step {get_latest_checkpoint_step(workdir)}" in primary_stderr
    assert ("Validation" in primary_stderr, "Validation" in secondary_stderr) == (True, False)
    assert len(list(workdir.glob("tokens/*/tokens.json"))) == 1

    # Delete only process 1's shard of the latest checkpoint.
    stop_step = get_latest_checkpoint_step(workdir)
    shutil.rmtree(workdir / f"checkpoints/{stop_step}/params/ocdbt.process_1")
    processes = start_pair(train_flags, workdir)
    wait_until(lambda: get_latest_checkpoint_step(workdir) > stop_step, *processes)
    processes[1].kill()
    assert "cannot be read" in processes[0].communicate(timeout=200)[1]
    assert processes[0].returncode not in (0, 75)
    processes[1].communicate()

    assert "Resuming" in start_trainer(train_flags, workdir).communicate()[1]
    assert_close(read_losses(workdir), read_losses(uninterrupted_workdir), 1e-5)


@pytest.mark.exhaustive
def test_train_resumes_exactly_after_randomly_timed_sigkills(
    train_flags, uninterrupted_workdir, tmp_path
):
    workdir = resolve_path(tmp_path)
    rng = random.Random(0)
    interrupted_save_count = 0
    checkpoint_flag = "--config.checkpoint_every=4"

    def has_temporary_checkpoint():
        return any("tmp" in name for name in list_checkpoint_directory(workdir))

    for kill_index in range(20):
        process = start_trainer(train_flags, workdir, checkpoint_flag)
        previous_step = get_latest_checkpoint_step(workdir)
        if kill_index % 5 == 0:
            time.sleep(rng.uniform(0, 5))  # Send SIGKILL during startup.
        else:
            wait_until(
                lambda previous_step=previous_step: (
                    get_latest_checkpoint_step(workdir) > previous_step
                ),
                process,
            )
            time.sleep(rng.uniform(0, 0.1))
        assert process.poll() is None
        process.kill()
        process.communicate()
        interrupted_save_count += has_temporary_checkpoint()
    assert interrupted_save_count >= 3
    start_trainer(train_flags, workdir).communicate()
    assert read_losses(workdir) == read_losses(uninterrupted_workdir)
    assert_identical(jaxmtp.load(workdir).params, jaxmtp.load(uninterrupted_workdir).params)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, []),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, []),
        ({"SLURM_STEP_NUM_TASKS": "1"}, []),
        ({"SLURM_STEP_NUM_TASKS": "8"}, ["slurm"]),
    ],
)
def test_initialize_distributed_runs_cluster_detection_only_in_cluster(
    environment, expected, monkeypatch
):
    calls = []
    monkeypatch.setattr("jax.distributed.initialize", lambda *_, **options: calls.append(options))
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    distributed.initialize_distributed()
    assert [options["cluster_detection_method"] for options in calls] == expected


@pytest.mark.slow
def test_two_host_run_stops_both_hosts_on_sigterm_during_setup(train_flags, tmp_path):
    processes = start_pair(train_flags, tmp_path)
    wait_until((tmp_path / "tokens").exists, *processes)
    processes[1].send_signal(signal.SIGTERM)
    stderr_outputs = [process.communicate()[1] for process in processes]
    assert [process.returncode for process in processes] == [75, 75], stderr_outputs
    assert "no unsaved step" in stderr_outputs[0]
