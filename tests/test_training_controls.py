"""Schedules, kept checkpoints, cooldown runs, and what a run records."""

import importlib.metadata
import json
import subprocess
import time

import numpy as np
import pytest

import jaxmtp
from jaxmtp.errors import UserError
from jaxmtp.main import main
from jaxmtp.optim.schedules import compute_learning_rate
from jaxmtp.runs import checkpoints, results
from jaxmtp.runs.wandb_log import open_wandb_run
from jaxmtp.utils.files import resolve_path
from tests.helpers import ROOT, assert_identical, make_run_config

WSD = {"optimizer.schedule": "wsd", "optimizer.warmup": 2, "optimizer.decay": 3}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"optimizer.schedule": "constant"}, [4, 8, 8, 8, 8, 8, 8, 8]),
        ({"optimizer.schedule": "linear"}, [4, 8, 8, 7, 6, 5, 4, 3]),
        (WSD, [4, 8, 8, 8, 8, 8, 6, 4]),
        (WSD | {"optimizer.warmup": 0, "optimizer.decay": 0.25}, [8, 8, 8, 8, 8, 8, 8, 5]),
        (WSD | {"optimizer.decay": 100}, [4, 8, 8, 7, 6, 5, 4, 3]),
        (WSD | {"optimizer.decay": 0}, [4, 8, 8, 8, 8, 8, 8, 8]),
    ],
)
def test_schedule_values(changes, expected):
    rates = {"optimizer.learning_rate": 8, "optimizer.final_learning_rate": 2}
    config = make_run_config({"steps": 8, "optimizer.warmup": 0.25} | rates | changes)
    assert compute_learning_rate(config, np.arange(8)).tolist() == pytest.approx(expected)


@pytest.fixture(scope="module")
def settings(corpus):
    return WSD | {"data.train": corpus, "checkpoint_every": 100, "keep_checkpoints": 1}


@pytest.fixture(scope="module")
def long_run(settings, corpus, tmp_path_factory):
    """Returns its result, and the records that its callback received."""
    directory = tmp_path_factory.mktemp("long")
    (directory / "chat.txt").write_text("the cat\na dog\n")
    (directory / "cloze.jsonl").write_text('{"text": "the cat sat on the mat"}\n')
    changes = {
        "steps": 12,
        "keep_every": 4,
        "name": "stable",
        "validate_every": 12,
        "evaluation.every": 6,
        "evaluation.prompts": directory / "chat.txt",
        "evaluation.max_tokens": 8,
        "evaluation.tasks": "lambada",
        "evaluation.task_data": f"lambada={directory / 'cloze.jsonl'}",
    }
    received = []
    result = jaxmtp.train(
        make_run_config(settings | changes),
        directory / "run",
        on_metrics=lambda *arguments: received.append(arguments),
    )
    return result, received


@pytest.mark.slow
def test_cooldown_from_kept_step_equals_run_scheduled_from_start(long_run, settings, tmp_path):
    source = long_run[0].workdir
    expected = jaxmtp.train(make_run_config(settings | {"steps": 7}), tmp_path / "direct")
    changes = settings | {"steps": 7, "resume_from": source / "checkpoints/4"}
    actual = jaxmtp.train(make_run_config(changes), tmp_path / "cooldown")
    assert_identical(actual.model.params, expected.model.params)
    assert [r["loss"] for r in actual.metrics] == [r["loss"] for r in expected.metrics]
    assert checkpoints.list_saved_steps(source) == [12, 8, 4]
    # It was kept by the source's keep_every, which this config does not have.
    assert checkpoints.list_saved_steps(actual.workdir) == [7, 4]

    for workdir in (actual.workdir, source):
        other_step = changes | {"steps": 12, "resume_from": source / "checkpoints/8"}
        with pytest.raises(UserError, match="resume_from: stored"):
            jaxmtp.train(make_run_config(other_step), workdir)
    for invalid, message in [
        ({"seed": 1}, "seed: stored 0, requested 1"),
        ({"steps": 3}, "already at step 4"),
        (
            {"resume_from": source / "checkpoints/5"},
            r"no checkpoint of step 5. It has \[4, 8, 12\]",
        ),
        ({"resume_from": tmp_path}, "not a run with a checkpoint"),
    ]:
        with pytest.raises(UserError, match=message):
            jaxmtp.train(make_run_config(changes | invalid), tmp_path / "invalid")
        assert not (tmp_path / "invalid").exists()


@pytest.mark.slow
def test_kept_step_loads_and_saves_its_own_results(long_run, settings, corpus, tmp_path):
    workdir = long_run[0].workdir
    changes = settings | {"steps": 4, "optimizer.decay": 0}
    expected = jaxmtp.train(make_run_config(changes), tmp_path).model
    assert_identical(jaxmtp.load(workdir / "checkpoints/4").params, expected.params)
    for model in (workdir, workdir / "checkpoints/4"):
        assert (
            main(["evaluate", f"--model={model}", f"--data={corpus}", "--limit=4", "--save"]) == 0
        )
    (early,), (late,) = (results.read_results(workdir, step) for step in (4, 12))
    assert early.figures != late.figures


@pytest.mark.slow
def test_run_logs_progress_and_calls_back(long_run):
    result, received = long_run
    logs = {
        "train": result.metrics,
        "validation": result.validation,
        "evaluation": result.evaluation,
    }
    for split, records in logs.items():
        assert [record for name, record in received if name == split] == records
    assert [record["tokens_seen"] for record in result.metrics] == list(range(128, 13 * 128, 128))
    for record in result.metrics:
        assert time.time() - 3600 < record["time"] <= time.time()
        assert record["peak_memory_bytes"] > 2**20
        assert 0 < record["data_wait_s"] < 3600


@pytest.mark.slow
def test_evaluation_during_run_equals_evaluation_afterwards(long_run, tmp_path):
    result, _ = long_run
    assert [record["step"] for record in result.evaluation] == [6, 12]
    record = result.evaluation[-1]
    drafts = jaxmtp.evaluate_drafts(result.model, ["the cat", "a dog"], 8)
    assert record["tokens_per_round/chat"] == pytest.approx(drafts["tokens_per_round"])
    task_data = {"lambada": result.workdir.parent / "cloze.jsonl"}
    scores = jaxmtp.evaluate_tasks(result.model, "lambada", task_data)["lambada_openai"]
    assert record["lambada_openai/perplexity"] == pytest.approx(scores["perplexity"]["value"], 1e-4)
    report = jaxmtp.report(result.workdir, tmp_path / "report.html")
    assert report["baseline"] == "stable"
    assert "tokens_per_round/chat" in json.dumps(report["tables"])


@pytest.mark.slow
def test_run_records_its_name_version_and_commit(long_run):
    metadata = json.loads((long_run[0].workdir / "run.json").read_text())
    (provenance,) = metadata["provenance"]
    assert metadata["name"] == "stable"
    assert provenance["package_version"] == importlib.metadata.version("jaxmtp")
    head = subprocess.run(
        ["git", "rev-parse", "--verify", "-q", "HEAD"], cwd=ROOT, capture_output=True, text=True
    )
    assert provenance["commit"].removesuffix("-dirty") == head.stdout.strip()


@pytest.mark.slow
def test_wandb_logs_offline_and_keeps_its_run_id(tmp_path):
    config = make_run_config({"wandb_project": "tests"})
    for step in (1, 2):
        with open_wandb_run(config, resolve_path(tmp_path), "my-run") as (log_record,):
            log_record("train", {"step": step, "loss": 1.25, "depth_loss": [1.0, None, 3.0]})
    run_id = json.loads((tmp_path / "wandb.json").read_text())["id"]
    logs = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {f"run-{run_id}.wandb"}
    for text in (b"my-run", b"train/loss", b"1.25", b"train_depth_loss/depth_2"):
        assert text in logs[0].read_bytes()
