"""End-to-end tests of `profile_steps` in training runs."""

import gzip
import json
import os
import signal
import time

import jax
import pytest

import jaxmtp
from jaxmtp.errors import Stopped, UserError
from jaxmtp.training import profiling
from jaxmtp.training.monitor import StepMonitor
from tests.helpers import make_run_config, make_run_flags
from tests.test_hosts import start_pair

BASE_OVERRIDES = {"model.layers": 1, "model.mtp.depth": 1, "checkpoint_every": 100}


@pytest.fixture
def training_runner(corpus, tmp_path):
    def run_training(workdir_name="run", **overrides):
        config = make_run_config(BASE_OVERRIDES | {"data.train": corpus} | overrides)
        return jaxmtp.train(config, tmp_path / workdir_name)

    return run_training


def read_traced_steps(workdir, first_step, process_index=0):
    session_directory = workdir / f"profile/plugins/profile/step_{first_step}"
    assert (session_directory / f"process_{process_index}.xplane.pb").read_bytes()
    trace = gzip.decompress(
        (session_directory / f"process_{process_index}.trace.json.gz").read_bytes()
    )
    event_args = (event.get("args", {}) for event in json.loads(trace)["traceEvents"])
    return sorted({int(args["step_num"]) for args in event_args if "step_num" in args})


def call_after_step(monkeypatch, target_step, callback):
    original_record_step = StepMonitor.record_step

    def record_step_and_call(self, step, metrics):
        original_record_step(self, step, metrics)
        if step == target_step:
            callback()

    monkeypatch.setattr(StepMonitor, "record_step", record_step_and_call)


@pytest.mark.parametrize(
    ("steps", "resumed_step", "profile_steps", "expected"),
    [
        (100, 0, 0, []),
        (100, 0, 3, [3, 4, 5]),
        (100, 40, 2, [43, 44]),
        (4, 0, 10, [3, 4]),
        (1, 0, 10, [1]),
        (100, 98, 5, [100]),
        (100, 100, 5, []),
    ],
)
def test_get_traced_steps_clips_to_run(steps, resumed_step, profile_steps, expected):
    config = make_run_config({"steps": steps, "profile_steps": profile_steps})
    assert list(profiling.get_traced_steps(config, resumed_step)) == expected


def test_config_rejects_negative_profile_steps():
    with pytest.raises(UserError, match="profile_steps must be at least 0"):
        make_run_config({"profile_steps": -1})


@pytest.mark.slow
def test_profiler_preserves_losses_and_throughput(training_runner, monkeypatch):
    baseline = training_runner("baseline")
    assert not (baseline.workdir / "profile").exists()
    stop_trace = jax.profiler.stop_trace
    perf_counter = time.perf_counter
    delays = []

    def stop_trace_slowly():
        stop_trace()
        delays.append(3600)

    monkeypatch.setattr(jax.profiler, "stop_trace", stop_trace_slowly)
    monkeypatch.setattr(time, "perf_counter", lambda: perf_counter() + sum(delays))
    result = training_runner(profile_steps=2)
    assert read_traced_steps(result.workdir, 3) == [3, 4]
    assert [record["loss"] for record in result.metrics] == [
        record["loss"] for record in baseline.metrics
    ]
    tokens_per_step = make_run_config().tokens_per_step
    assert max(tokens_per_step / record["tokens_per_s"] for record in result.metrics) < sum(delays)


@pytest.mark.slow
def test_profiler_can_be_enabled_on_resume_of_old_run(training_runner):
    metadata_file = training_runner().workdir / "run.json"
    metadata = json.loads(metadata_file.read_text())
    del metadata["config"]["profile_steps"]
    metadata_file.write_text(json.dumps(metadata))
    assert read_traced_steps(training_runner(steps=10, profile_steps=5).workdir, 9) == [9, 10]


def test_profiler_writes_trace_on_stop(training_runner, tmp_path, monkeypatch):
    call_after_step(monkeypatch, 4, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(Stopped):
        training_runner(profile_steps=4)
    assert read_traced_steps(tmp_path / "run", 3) == [3, 4]


def test_profiler_writes_trace_on_error(training_runner, tmp_path, monkeypatch):
    call_after_step(monkeypatch, 4, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        training_runner(profile_steps=4)
    assert read_traced_steps(tmp_path / "run", 3) == [3, 4]


def test_profiler_write_failure_does_not_stop_training(training_runner, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/profile").write_text("not a directory")
    assert training_runner(profile_steps=1).metrics[-1]["step"] == 6


@pytest.mark.slow
def test_profiler_writes_one_trace_per_process(corpus, tmp_path):
    processes = start_pair(
        make_run_flags(BASE_OVERRIDES | {"data.train": corpus, "profile_steps": 2}), tmp_path
    )
    stderr_outputs = [process.communicate()[1] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], stderr_outputs
    assert [read_traced_steps(tmp_path, 3, index) for index in (0, 1)] == [[3, 4], [3, 4]]
