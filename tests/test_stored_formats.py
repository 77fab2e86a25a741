"""Backward compatibility: files written by a released version must load without data loss."""

import dataclasses
import json
import shutil

import pytest

import jaxmtp
from jaxmtp.config.schema import DataConfig, flatten_config
from jaxmtp.data.recipe import Recipe, find_corpus
from jaxmtp.data.store import TokenStore
from jaxmtp.data.tokenizer import Tokenizer
from jaxmtp.experiments.status import TrialStatus
from jaxmtp.main import main
from jaxmtp.runs import metrics_log, results
from jaxmtp.runs.metadata import RunMetadata
from jaxmtp.utils.files import resolve_path
from tests.helpers import VECTORS, assert_close, write_corpus

RUN_DIRECTORY = "sweep/objective.name=soft_mtp/seed-0"


@pytest.fixture(autouse=True)
def extracted_archives(tmp_path, monkeypatch):
    for archive_name in ("format-1.tar.gz", "format-1-settings.tar.gz"):
        shutil.unpack_archive(VECTORS.parent / archive_name, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def test_format_1_run_reproduces_stored_loss(tmp_path):
    (result,) = results.read_results(resolve_path(RUN_DIRECTORY), 4)
    (stored_metrics,) = result.figures.values()
    (actual_metrics,) = jaxmtp.perplexity(
        jaxmtp.load(RUN_DIRECTORY), write_corpus(tmp_path / "text.jsonl", 60)
    ).values()
    assert actual_metrics["loss"] == pytest.approx(stored_metrics["loss"], 1e-5)


def test_format_1_run_resumes_to_same_losses_and_params():
    expected_params = jaxmtp.load(RUN_DIRECTORY).params
    expected_records = metrics_log.read_metrics(resolve_path(RUN_DIRECTORY), "train")
    shutil.rmtree(f"{RUN_DIRECTORY}/checkpoints/4")
    resumed_run = jaxmtp.train("tiny.py", RUN_DIRECTORY)
    assert_close(
        [record["loss"] for record in resumed_run.metrics],
        [record["loss"] for record in expected_records],
    )
    assert_close(resumed_run.model.params, expected_params, 1e-3)


def test_format_1_sweep_is_reported_as_finished(capsys):
    assert main(["report", "sweep", "--json"]) == 0
    assert [run["state"] for run in json.loads(capsys.readouterr().out)["runs"]] == ["finished"]


@pytest.mark.parametrize("run_name", ["chat", "table"])
@pytest.mark.slow
def test_format_1_run_with_non_default_config_resumes_without_cache(run_name):
    workdir = resolve_path(f"{run_name}_run")
    stored_config = json.loads((workdir / "run.json").read_text())["config"]
    parsed_config = json.loads(json.dumps(dataclasses.asdict(RunMetadata.read(workdir).config)))
    assert flatten_config(stored_config).items() <= flatten_config(parsed_config).items()

    expected = [metrics_log.read_metrics(workdir, split) for split in metrics_log.FILES]
    for _ in range(2):  # The first resume rewrites run.json in the current format.
        shutil.rmtree(workdir / "checkpoints/4")
        result = jaxmtp.train(f"{run_name}_config.py", workdir)
        for records, expected_records in zip(
            (result.metrics, result.validation, result.evaluation), expected, strict=True
        ):
            assert_close(
                [record["loss"] for record in records],
                [record["loss"] for record in expected_records],
            )


def test_format_1_unfinished_store_resumes_to_same_tokens(capsys):
    data_config = DataConfig(("chats.jsonl",), holdout=0.2, prompt_field="question")
    preprocessing_spec = Recipe(
        find_corpus(data_config), data_config, Tokenizer.load("./tokenizer"), version=1
    )
    expected_manifest = TokenStore.open(resolve_path("store")).manifest
    assert preprocessing_spec.path_independent_digest == expected_manifest.outline
    # The digest includes absolute paths, which differ after extraction to `tmp_path`.
    state_file = resolve_path("unfinished_store/unfinished.json")
    state_file.write_text(
        json.dumps(json.loads(state_file.read_text()) | {"recipe": preprocessing_spec.digest})
    )
    flags = "--input=chats.jsonl --tokenizer=./tokenizer --holdout=0.2 --prompt_field=question"
    assert main(["prepare", *flags.split(), "--out=unfinished_store", "--json"]) == 0
    output = capsys.readouterr()
    assert "Resuming after" in output.err
    assert json.loads(output.out)["digest"] == expected_manifest.digest


def test_format_1_store_returns_stop_tokens():
    store = TokenStore.open(resolve_path("store"))
    assert list(map(store.tokenizer.get_token_string, store.find_stop_tokens())) == ["<|done|>"]


@pytest.mark.parametrize(
    ("relative_path", "key", "read_fn"),
    [
        ("chat_run/run.json", "rope_base", RunMetadata.read),
        ("chat_run/run.json", "max_tokens", RunMetadata.read),
        ("store/tokens.json", "version", TokenStore.open),
        (f"{RUN_DIRECTORY}/sweep.json", "failure", TrialStatus.read),
    ],
)
def test_stored_json_reader_reports_unknown_key(relative_path, key, read_fn):
    path = resolve_path(relative_path)
    path.write_text(path.read_text().replace(f'"{key}":', f'"renamed": 1, "{key}":'))
    with pytest.raises(jaxmtp.UserError, match=r"unknown keys: \S*renamed"):
        read_fn(path.parent)
