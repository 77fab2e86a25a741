"""Tests for the command-line interface: output, exit codes and SIGTERM handling."""

import json
import signal
import subprocess
import time

import jax
import numpy as np
import pytest

import jaxmtp
from jaxmtp.main import main
from jaxmtp.runs import checkpoints
from jaxmtp.utils.files import resolve_path
from tests.helpers import ON_CPU, make_command, make_run_flags


@pytest.mark.slow
def test_train_updates_all_params_and_checkpoints_on_sigterm(corpus, tmp_path):
    flags = make_run_flags({"data.train": corpus, "steps": 100_000, "checkpoint_every": 100})
    process = subprocess.Popen(
        make_command(*flags, f"--workdir={tmp_path}"), stderr=subprocess.PIPE, text=True
    )
    while process.poll() is None and not (tmp_path / "checkpoints/100").exists():
        time.sleep(0.01)
    process.send_signal(signal.SIGTERM)
    stderr = process.communicate()[1]
    assert process.returncode == 75, stderr
    assert f"saved at step {checkpoints.list_saved_steps(resolve_path(tmp_path))[0]:,}" in stderr
    trained_model = jaxmtp.load(tmp_path)
    is_unchanged = jax.tree.map(
        np.array_equal, trained_model.params, jaxmtp.Model.create(trained_model.config).params
    )
    assert not any(jax.tree.leaves(is_unchanged))


@pytest.mark.skipif(not ON_CPU, reason="soft_mtp_1b may fit on an accelerator.")
def test_train_reports_requirements_for_1b_preset_on_cpu(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("jaxmtp.training.setup.open_corpus", pytest.fail)
    assert main(["--config=soft_mtp_1b", f"--workdir={tmp_path}"]) == 1
    message = capsys.readouterr().err
    assert "1.3 billion parameters" in message
    assert "--config=quickstart" in message


def test_plan_reports_params_flops_and_memory(capsys):
    flags = ["--config", "soft_mtp_1b", "--config.objective.name", "ntp", "--device=v6e-64"]
    assert main(["plan", *flags, "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["parameters"] == 1_173_861_888
    assert plan["flops_per_token"] > 6 * plan["parameters"]
    assert 12 * plan["parameters"] / 64 < plan["bytes_per_device"] < 32 * 2**30
    assert main(["plan", *flags]) == 0
    assert "1,173,861,888" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--config=missing.py"], "missing.py"),
        (["--config=quickstart", "--config.stepz=3"], "steps"),
        (["--config=quickstart", "--workdir=run[1]"], "must not contain"),
        (["plan", "--config=quickstart", "--device=abacus"], "v6e"),
    ],
)
def test_main_prints_one_line_error_for_invalid_arguments(arguments, expected_message, capsys):
    assert main(arguments) == 1
    output = capsys.readouterr()
    assert expected_message in output.err
    assert len(output.err.splitlines()) == 1
    assert not output.out
