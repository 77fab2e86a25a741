"""Tests for sweeps and comparison reports."""

import base64
import dataclasses
import errno
import html.parser
import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

import jaxmtp
from jaxmtp.experiments import grid, intervals
from jaxmtp.experiments.arms import find_arms
from jaxmtp.experiments.status import TrialStatus
from jaxmtp.experiments.sweep import _WorkerPool
from jaxmtp.main import main
from jaxmtp.runs.metadata import ResolvedSettings, RunMetadata
from jaxmtp.runs.results import Result, read_results
from jaxmtp.utils.files import resolve_path
from tests.helpers import make_run_config, make_run_flags, write_corpus

INJECTION_PAYLOAD = "<script>alert(1)$x^$ _&amp;"


def test_paired_interval_matches_scipy():
    arm_values, baseline_values = np.random.default_rng(0).normal(size=(2, 4))
    actual = intervals.estimate_paired_difference(
        dict(enumerate(arm_values)) | {9: 100.0}, dict(enumerate(baseline_values))
    )
    expected = stats.ttest_rel(arm_values, baseline_values).confidence_interval()
    assert (actual.mean - actual.margin, actual.mean + actual.margin) == pytest.approx(expected)
    assert intervals.estimate_paired_difference({0: 3.0}, {0: 1.0}) == (2, None, 1)
    assert intervals.estimate_paired_difference({0: 3.0}, {1: 1.0}) is None


def test_grid_assigns_unique_directory_to_each_combination():
    arms = [("../[a]", {"objective.name": "mtp"}), (".._[a]", {"init_from": "runs/{seed}"})]
    trials = grid.create_trials(
        "quickstart", {}, arms, [("objective.weight", ["0.5", "1"])], [3, 4]
    )
    assert [
        (trial.config.seed, trial.config.objective.weight, trial.config.init_from)
        for trial in trials[:4]
    ] == [
        (3, 0.5, ""),
        (3, 1, ""),
        (3, 0.5, "runs/3"),
        (3, 1, "runs/3"),
    ]
    assert len({trial.directory for trial in trials}) == 8
    assert not any(
        trial.directory.startswith(".") or "[" in trial.directory or trial.directory.count("/") > 1
        for trial in trials
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--vary", "objective.nam", "mtp"], "Did you mean objective.name"),
        (["--vary", "objective.weight", "1", "-1"], "arm objective.weight=-1"),
        (["--vary", "objective.weight"], "needs values"),
        (["--vary", "seed", "1"], "--seeds"),
        (["--seeds", "1", "1"], "Duplicate trial: base/seed-1"),
        (["--arm", "steps=3"], "name first"),
        (["--evaluate=--limit=3"], "--prompts, --data and --tasks"),
        (["--seeds", *map(str, range(101)), "--vary", "steps", *map(str, range(100))], "at most"),
    ],
)
def test_sweep_rejects_invalid_flags_before_creating_output(flags, message, tmp_path, capsys):
    assert main(["sweep", "--config=quickstart", f"--out={tmp_path}/out", *flags]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_sweep_continues_after_failed_trial_and_retries_it(corpus, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    config_flags = make_run_flags({"data.train": corpus, "steps": 2, "validate_every": 2})
    sweep_arguments = ["sweep", *config_flags, f"--out={tmp_path}/out", "--seeds=5", "--json"]
    sweep_arguments += [
        "--arm",
        "broken",
        f"data.train={tmp_path}/absent",
        "--arm",
        INJECTION_PAYLOAD,
        "objective.name=ntp",
    ]
    held_out_path = write_corpus(tmp_path / "held_out.jsonl")
    sweep_arguments += [f"--evaluate=--data={held_out_path} --prompts={corpus} --limit=2"]
    logs = []
    for _ in range(2):
        assert main(sweep_arguments) == 1
        failed_trial, finished_trial = json.loads(capsys.readouterr().out)["runs"]
        logs.append(
            [
                (resolve_path(trial["workdir"]) / "log.txt").read_text()
                for trial in (failed_trial, finished_trial)
            ]
        )
    assert (finished_trial["failure"], "no files match" in failed_trial["failure"]) == ("", True)
    assert logs[1] == [2 * logs[0][0], logs[0][1]]
    assert main([*sweep_arguments, "--config.optimizer.learning_rate=1"]) == 1
    assert "optimizer.learning_rate: stored 0.01" in capsys.readouterr().err

    assert main(["report", f"{tmp_path}/out", f"--out={tmp_path}/page.html", "--json"]) == 0
    report_data = json.loads(capsys.readouterr().out)
    assert [table["kind"] for table in report_data["tables"]] == ["validation", "data"]
    assert report_data["baseline"] == INJECTION_PAYLOAD
    assert "no files match" in ParsedPage(tmp_path / "page.html").text

    write_corpus(held_out_path, seed=1)
    assert main(sweep_arguments) == 1
    assert len(read_results(resolve_path(finished_trial["workdir"]), 2)) == 2
    assert "differ in their data" in capsys.readouterr().err


class ParsedPage(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.urls = []
        self.text = ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def write_fake_run(workdir, loss, overrides, step=6, digest="corpus"):
    """Writes the metadata, checkpoint directory, metrics and results that `report` reads."""
    workdir = resolve_path(workdir)
    RunMetadata(make_run_config(overrides), digest, 0, ResolvedSettings("", "xla", 1)).write(
        workdir
    )
    (workdir / "checkpoints" / str(step)).mkdir(parents=True)
    metrics = {"step": step, "ntp_loss": loss, "bits_per_byte": 1, "depth_loss": [loss, 5, 6]}
    for log_name in ("metrics.jsonl", "validation.jsonl"):
        (workdir / log_name).write_text(
            json.dumps(metrics | {"kl": [1, 2], "tv": [0.5, 0.6]}) + "\n"
        )
    draft_metrics = {
        "draft": "2",
        "tokens_per_round": 2,
        "speedup": 1,
        "ar": [0.5, None],
        "car": [0.5, 0],
    }
    draft_metrics["sample"] = {
        "prompt": INJECTION_PAYLOAD,
        "pieces": [[INJECTION_PAYLOAD, 0], [INJECTION_PAYLOAD, 1]],
    }
    result = Result("prompts", INJECTION_PAYLOAD, step, {"/a": draft_metrics})
    result.write(workdir)
    dataclasses.replace(result, request="of an older checkpoint", step=1).write(workdir)


@pytest.fixture
def runs_directory(tmp_path):
    for seed, loss in enumerate((3.0, 4.0, 5.0)):
        write_fake_run(
            tmp_path / f"runs/plain-{seed}", loss, {"seed": seed, "objective.name": "mtp"}
        )
        loss_reduction = (0.10, 0.12, 9)[seed]
        step = 2 if seed == 2 else 6
        write_fake_run(
            tmp_path / f"runs/{INJECTION_PAYLOAD}{seed}",
            loss - loss_reduction,
            {"seed": seed},
            step,
        )
    return tmp_path / "runs"


def test_report_pairs_finished_runs_and_escapes_html(runs_directory, tmp_path):
    report_data = jaxmtp.report(runs_directory, tmp_path / "page.html")
    validation_table, _ = report_data["tables"]
    cell = validation_table["figures"]["next-token loss"][f"{INJECTION_PAYLOAD}0"]
    assert report_data["baseline"] == "plain-0"
    assert cell["difference"] == pytest.approx({"mean": -0.11, "margin": 0.127, "seeds": 2}, 1e-3)
    accepted_length = validation_table["figures"]["expected accepted length"]["plain-0"]
    assert accepted_length["mean"] == pytest.approx(0.7)

    page = ParsedPage(tmp_path / "page.html")
    assert "script" not in page.tags
    assert 3 * INJECTION_PAYLOAD in page.text
    assert "-0.11 ± 0.13" in page.text
    assert "at step 2 of 6" in page.text
    assert len(page.urls) == 4
    for url in page.urls:
        svg = base64.b64decode(url.removeprefix("data:image/svg+xml;base64,"), validate=True)
        assert not any("script" in node.tag for node in ElementTree.fromstring(svg).iter())


def test_find_arms_separates_runs_with_different_configs(tmp_path):
    for seed, learning_rate in enumerate((0.1, 0.1, 0.2)):
        workdir = tmp_path / f"a/seed-{seed}"
        overrides = {"seed": seed, "init_from": f"from-{seed}"}
        write_fake_run(workdir, 1.0, overrides | {"optimizer.learning_rate": learning_rate})
        TrialStatus("a", make_run_config(overrides), by_seed=("init_from",)).write(
            resolve_path(workdir)
        )
    assert [len(arm_runs) for arm_runs in find_arms([tmp_path]).values()] == [2, 1]


@pytest.mark.slow
def test_saved_results_merge_and_expire_with_checkpoint(corpus, tmp_path):
    def save_result(metrics):
        Result("diagnostics", "", 2, metrics).write(resolve_path(tmp_path))

    save_result({"overall": 1, "effective_rank": 2})
    save_result({"effective_rank": 3})
    (merged_result,) = read_results(resolve_path(tmp_path), 2)
    assert merged_result.figures == {"overall": 1, "effective_rank": 3}
    RunMetadata(make_run_config({"seed": 9}), "", 0, ResolvedSettings("", "xla", 1)).write(
        resolve_path(tmp_path)
    )
    jaxmtp.train(make_run_config({"data.train": corpus, "steps": 2}), tmp_path)
    assert not read_results(resolve_path(tmp_path), 2)


def test_report_rejects_invalid_inputs(runs_directory, tmp_path):
    def assert_report_raises(message, *arguments):
        with pytest.raises(jaxmtp.UserError, match=message):
            jaxmtp.report(*arguments)

    page_path = tmp_path / "page.html"
    assert_report_raises("contains no runs", tmp_path / "absent", page_path)
    assert_report_raises("one of the arms", runs_directory, page_path, "soft")
    assert_report_raises("is not a report", runs_directory, runs_directory / "plain-0/run.json")
    shutil.copytree(runs_directory / "plain-0", tmp_path / "copy")
    assert_report_raises("same config and seed", [runs_directory, tmp_path / "copy"], page_path)
    write_fake_run(tmp_path / "other", 1.0, {}, digest="another")
    assert_report_raises("different data", [runs_directory, tmp_path / "other"], page_path)
    assert not page_path.exists()


def test_sweep_worker_releases_its_cores_when_a_command_cannot_start(tmp_path, monkeypatch):
    def fail_to_start(*_, **__):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr("psutil.Popen", fail_to_start)
    directory = resolve_path(tmp_path)
    workers = _WorkerPool(directory, lambda trial: [], jobs=1)
    with pytest.raises(OSError, match="Cannot allocate"):
        workers._run_command(["train"], directory)
    assert workers._free_cores.qsize() == 1  # The next trial would otherwise block forever.


@pytest.mark.slow
def test_sweep_fails_when_corpus_changes_after_completion(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    corpus = write_corpus(tmp_path / "a.jsonl")
    config_flags = make_run_flags({"data.train": corpus, "steps": 1, "objective.name": "ntp"})
    sweep_arguments = ["sweep", *config_flags, f"--out={tmp_path}/out", "--seeds=0"]
    assert main(sweep_arguments) == 0
    write_corpus(corpus, seed=1)
    assert main(sweep_arguments) == 1
    assert "the text in its files has changed" in capsys.readouterr().out
