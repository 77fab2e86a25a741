"""End-to-end tests of `jaxmtp.train` on an eight-device mesh."""

import errno
import json
import math
import shutil
from unittest import mock

import jax
import numpy as np
import pytest

import jaxmtp
from jaxmtp.errors import Stopped
from jaxmtp.parallel import sharding
from jaxmtp.runs import checkpoints, checksums, metrics_log
from jaxmtp.training import compilation, locks
from jaxmtp.utils import files
from jaxmtp.utils.files import resolve_path
from tests import reference
from tests.helpers import VECTORS, assert_close, assert_identical, make_run_config, write_corpus

BASE_OVERRIDES = {"steps": 30, "checkpoint_every": 10, "validate_every": 20}


@pytest.fixture(scope="module")
def finished_run(corpus, tmp_path_factory):
    return jaxmtp.train(
        make_run_config(BASE_OVERRIDES | {"data.train": corpus}), tmp_path_factory.mktemp("run")
    )


@pytest.fixture
def workdir_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run.workdir, tmp_path / "a copy, é")


@pytest.fixture
def resume_runner(corpus, workdir_copy):
    return lambda overrides=None: jaxmtp.train(
        make_run_config(BASE_OVERRIDES | {"data.train": corpus} | (overrides or {})), workdir_copy
    )


def get_losses_by_step(records):
    return {record["step"]: record["loss"] for record in records}


def read_directory_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_train_reduces_loss_and_logs_metrics(finished_run):
    assert [record["step"] for record in finished_run.metrics] == list(range(1, 31))
    assert {"loss", "ntp_loss", "tokens_per_s", "mfu"} <= set(finished_run.metrics[0])
    first_validation, _, last_validation = finished_run.validation
    assert first_validation["ntp_loss"] == pytest.approx(math.log(300), 0.01)
    assert last_validation["ntp_loss"] < first_validation["ntp_loss"] - 1
    assert [len(last_validation[name]) for name in ("depth_loss", "kl", "tv")] == [3, 2, 2]
    assert any((finished_run.workdir / "tensorboard").iterdir())


def test_validation_metrics_match_reference(finished_run, corpus):
    from jaxmtp.data.batches import BatchLoader
    from jaxmtp.data.corpus import open_corpus

    config = make_run_config({"data.train": corpus})
    model = jaxmtp.load(finished_run.workdir)
    token_losses = []
    text = ""
    for batch in BatchLoader(open_corpus(config.data, 300), config).get_validation_batches():
        logits = model(batch.inputs)[0] @ model.readout.T
        token_losses += reference.compute_cross_entropy(logits, batch.labels)[
            batch.loss_mask
        ].tolist()
        text += model.tokenizer.decode(batch.labels[batch.loss_mask])
    assert finished_run.validation[-1]["ntp_loss"] == pytest.approx(np.mean(token_losses), 1e-5)
    bits_per_byte = sum(token_losses) / math.log(2) / len(text.encode())
    assert finished_run.validation[-1]["bits_per_byte"] == pytest.approx(bits_per_byte, 1e-2)


def test_load_returns_trained_model(finished_run):
    model = jaxmtp.load(finished_run.workdir)
    assert_identical(model.params, finished_run.model.params)
    assert model.tokenizer == finished_run.model.tokenizer
    assert jaxmtp.load(finished_run.workdir, "bfloat16")([[1, 2]]).dtype == "bfloat16"


def test_resume_ignores_incomplete_checkpoint_and_reproduces_run(
    finished_run, workdir_copy, resume_runner
):
    (workdir_copy / "checkpoints/30").rename(workdir_copy / "checkpoints/30.orbax-checkpoint-tmp")
    with (workdir_copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 31, "lo')
    resumed_run = resume_runner()
    assert [record["loss"] for record in resumed_run.metrics] == [
        record["loss"] for record in finished_run.metrics
    ]
    assert resumed_run.validation == finished_run.validation
    assert_identical(resumed_run.model.params, finished_run.model.params)


def test_resume_renames_corrupt_checkpoint_and_restores_previous(
    finished_run, workdir_copy, resume_runner
):
    for file in (workdir_copy / "checkpoints/30/params").rglob("d/*"):
        file.write_bytes(file.read_bytes()[:10])
    with pytest.raises(jaxmtp.UserError, match="30 cannot be read"):
        jaxmtp.load(workdir_copy)
    resume_runner()
    assert_identical(jaxmtp.load(workdir_copy).params, finished_run.model.params)
    assert len(list(workdir_copy.glob("checkpoints/damaged-30*"))) == 1


def test_checkpoint_restore_detects_bit_flip(tmp_path):
    weights = jax.random.normal(jax.random.key(0), (64, 64))
    workdir = resolve_path(tmp_path)
    with checkpoints.CheckpointWriter(workdir, keep=2) as checkpoint_writer:
        for step in (1, 2):
            checkpoint_writer.save(step, {"params": {"embedding": step * weights}})
    row_bytes = np.asarray(2 * weights[7]).tobytes()
    for file in (tmp_path / "checkpoints/2").rglob("d/*"):
        file.write_bytes(
            file.read_bytes().replace(row_bytes, bytes([row_bytes[0] ^ 1]) + row_bytes[1:])
        )
    targets = {"params": sharding.add_shardings({"embedding": weights})}
    with pytest.raises(jaxmtp.UserError, match="do not match the saved checksum"):
        checkpoints.restore_checkpoint(workdir, 2, targets)
    restored = checkpoints.restore_latest(workdir, targets)
    assert_identical(restored, (1, {"params": {"embedding": weights}}))


def test_checksum_depends_on_element_order():
    weights = np.arange(16, dtype=np.float32).reshape(4, 4)
    permutations = (weights, weights.T, weights[::-1], weights[:, ::-1])
    assert len(set(map(checksums.compute_checksum, permutations))) == 4


@pytest.mark.parametrize("error", [ConnectionError("reset"), ValueError("UNAVAILABLE: later")])
def test_resume_keeps_checkpoint_after_transient_read_error(
    error, workdir_copy, resume_runner, monkeypatch
):
    monkeypatch.setattr("orbax.checkpoint.Checkpointer.restore", mock.Mock(side_effect=error))
    with pytest.raises(jaxmtp.UserError, match="30 cannot be read due to a transient error"):
        resume_runner()
    assert checkpoints.list_saved_steps(resolve_path(workdir_copy)) == [30, 20, 10]


def test_resume_reports_line_number_of_corrupt_metrics_record(workdir_copy, resume_runner):
    (workdir_copy / "metrics.jsonl").write_text('{"step": 1}\n\0\0\n')
    with pytest.raises(jaxmtp.UserError, match=r"metrics\.jsonl, line 2"):
        resume_runner()


@pytest.mark.slow
def test_resume_accepts_different_mesh_and_corpus_path(
    finished_run, workdir_copy, resume_runner, corpus, tmp_path
):
    shutil.rmtree(workdir_copy / "checkpoints/30")
    new_corpus_path = shutil.copy(corpus, tmp_path)
    resumed_run = resume_runner(
        {"mesh.data": 2, "mesh.tensor": 2, "accumulate": 2, "data.train": new_corpus_path}
    )
    assert_close(
        get_losses_by_step(resumed_run.metrics), get_losses_by_step(finished_run.metrics), 1e-4
    )


@pytest.mark.slow
def test_resume_of_finished_run_is_noop_unless_steps_increase(
    finished_run, workdir_copy, resume_runner
):
    assert resume_runner().metrics == finished_run.metrics
    assert [
        record["step"]
        for record in resume_runner({"steps": 40, "optimizer.learning_rate": 1e-3}).metrics
    ] == list(range(1, 41))
    assert checkpoints.list_saved_steps(resolve_path(workdir_copy)) == [40, 30, 20]


def test_resume_with_more_steps_logs_both_learning_rates(finished_run, resume_runner, capsys):
    new_rate = resume_runner({"steps": 60}).metrics[30]["learning_rate"]
    final_rate = make_run_config(BASE_OVERRIDES).optimizer.final_learning_rate
    assert f"at step 30 from {final_rate:.3g} to {new_rate:.3g}" in capsys.readouterr().err


def test_resume_logs_both_learning_rates_before_a_stop_in_setup(resume_runner, capsys, monkeypatch):
    monkeypatch.setattr(compilation, "compile_step", lambda config, *_: (config, None))
    monkeypatch.setattr(
        "jaxmtp.training.loop.raise_if_stop_requested", mock.Mock(side_effect=Stopped)
    )
    with pytest.raises(Stopped):
        resume_runner({"steps": 60, "kernel": "xla"})
    assert "changes the learning rate at step 30" in capsys.readouterr().err


def test_train_finishes_when_metrics_cannot_be_written(
    finished_run, workdir_copy, resume_runner, monkeypatch, capsys
):
    def replace_contents(path, contents, original=files.replace_contents):
        if path.suffix == ".jsonl":
            raise OSError(errno.EIO, "Input/output error")
        original(path, contents)

    shutil.rmtree(workdir_copy / "checkpoints/30")
    monkeypatch.setattr(files, "replace_contents", replace_contents)
    assert get_losses_by_step(resume_runner().metrics) == get_losses_by_step(finished_run.metrics)
    assert checkpoints.get_latest_step(resolve_path(workdir_copy)) == 30
    assert "metrics.jsonl is incomplete" in capsys.readouterr().err


def test_resume_rejects_incompatible_config_without_modifying_workdir(
    workdir_copy, resume_runner, tmp_path
):
    original_files = read_directory_files(workdir_copy)
    with pytest.raises(
        jaxmtp.UserError, match=r"(?s)model.layers: stored 2, requested 3.*objective.name"
    ):
        resume_runner({"objective.name": "mtp", "model.layers": 3})
    with pytest.raises(jaxmtp.UserError, match=r"data\.train"):
        resume_runner({"data.train": write_corpus(tmp_path / "other.jsonl", seed=1)})
    with pytest.raises(jaxmtp.UserError, match="at step 30"):
        resume_runner({"steps": 20})
    assert read_directory_files(workdir_copy) == original_files


@pytest.mark.slow
def test_resume_of_finished_run_preserves_metadata(workdir_copy, resume_runner):
    original_metadata = (workdir_copy / "run.json").read_text()
    resume_runner({"optimizer.learning_rate": 0.5})
    assert (workdir_copy / "run.json").read_text() == original_metadata


def test_train_rejects_nonempty_workdir_without_metadata(workdir_copy, resume_runner):
    (workdir_copy / "run.json").unlink()
    with pytest.raises(jaxmtp.UserError, match="not a jaxmtp run"):
        resume_runner()


@pytest.mark.parametrize("filename", ["generation_config.json", "token_counts.json"])
def test_train_does_not_overwrite_existing_file(filename, corpus, tmp_path):
    (tmp_path / filename).write_text("mine")
    with pytest.raises(jaxmtp.UserError, match=filename):
        jaxmtp.train(make_run_config({"data.train": corpus}), tmp_path)
    assert (tmp_path / filename).read_text() == "mine"


def test_train_rejects_locked_workdir(workdir_copy, resume_runner):
    with (
        locks.lock_workdir(resolve_path(workdir_copy)),
        pytest.raises(jaxmtp.UserError, match="Another"),
    ):
        resume_runner()


def test_lease_is_acquired_only_after_expiration(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.01)
    lease_file = resolve_path(tmp_path / "lease")
    renewals = iter(["renewed", "renewed"])
    lease_file.write_text("held")
    monkeypatch.setattr(locks.time, "sleep", lambda _: lease_file.write_text(next(renewals)))
    with pytest.raises(jaxmtp.UserError, match="in use"), locks.hold_lease(lease_file, "in use"):
        pass
    with locks.hold_lease(lease_file, "in use"):
        assert lease_file.read_text() != "renewed"
    assert not lease_file.exists()


def test_metrics_writer_buffers_bucket_writes(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxmtp.utils.files.is_in_bucket", lambda _: True)
    workdir = resolve_path(tmp_path)
    with metrics_log.MetricsWriter(workdir, 0) as metrics_writer:
        metrics_writer.write("train", 1, {"loss": 2.0})
        metrics_writer.flush()
        metrics_writer.write("train", 2, {"loss": 1.0})
        assert get_losses_by_step(metrics_log.read_metrics(workdir, "train")) == {1: 2}
    assert get_losses_by_step(metrics_log.read_metrics(workdir, "train")) == {1: 2, 2: 1}


def test_train_warns_about_unexportable_heads_before_loading_data(tmp_path, capsys):
    with pytest.raises(jaxmtp.UserError, match="no files"):
        jaxmtp.train(
            make_run_config({"model.mtp.kind": "parallel", "data.train": "/no/such"}), tmp_path
        )
    assert "export only the trunk" in capsys.readouterr().err


@pytest.mark.slow
def test_train_stops_on_divergence_and_saves_only_finite_params(corpus, tmp_path):
    overrides = {"data.train": corpus, "steps": 20, "checkpoint_every": 1}
    with pytest.raises(jaxmtp.UserError, match="learning_rate"):
        jaxmtp.train(make_run_config(overrides | {"optimizer.learning_rate": 1e30}), tmp_path)
    assert all(np.isfinite(weight).all() for weight in jax.tree.leaves(jaxmtp.load(tmp_path)))
    for line in (tmp_path / "metrics.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)


def test_resume_rejects_more_steps_than_remote_corpus_prefix_supports(
    corpus, tmp_path, monkeypatch
):
    monkeypatch.setattr("jaxmtp.data.corpus.is_remote", lambda path: path.startswith("file://"))
    overrides = {"data.train": f"file://{corpus}", "steps": 2}
    jaxmtp.train(make_run_config(overrides), tmp_path)
    with pytest.raises(jaxmtp.UserError, match="only the 257 tokens"):
        jaxmtp.train(make_run_config(overrides | {"steps": 30}), tmp_path)


@pytest.mark.slow
def test_init_from_copies_trunk_and_tokenizer_and_cycles_heads(
    finished_run, workdir_copy, corpus, tmp_path
):
    overrides = {
        "init_from": workdir_copy,
        "freeze": "trunk,head_1,head_2,head_4",
        "model.mtp.depth": 4,
    }
    config = make_run_config(overrides | {"data.train": corpus, "model.width": 64, "steps": 2})
    target_model = jaxmtp.train(config, tmp_path / "longer").model
    source_model = finished_run.model
    assert target_model.tokenizer == source_model.tokenizer
    trained_head_params = target_model.params.pop("head_3")
    assert_identical(
        target_model.params, source_model.params | {"head_4": source_model.params["head_2"]}
    )
    assert not any(
        jax.tree.leaves(
            jax.tree.map(np.array_equal, trained_head_params, source_model.params["head_1"])
        )
    )
    shutil.rmtree(workdir_copy)
    assert jaxmtp.train(config, tmp_path / "longer").step == 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.train": "/no/such/*.txt"}, "data.train: no files"),
        ({"data.train": ""}, "data.train is empty"),
        ({"batch_size": 4000}, "data.train is too small"),
        ({"batch_size": 6}, "batch_size"),
        ({"kernel": "pallas_gpu"}, "kernel must be one that runs on a CPU"),
        ({"model.attention": "cudnn"}, "model.attention"),
        ({"mesh.data": 3}, "mesh.data=3"),
        ({"freeze": "head_9"}, "freeze.*head_9"),
        ({"freeze": "trunk,heads"}, "nothing to train"),
        ({"init_from": "/no/such/run"}, "not a model"),
        ({"init_from": VECTORS}, "3 MTP modules"),
        ({"data.tokenizer": "{run}", "model.vocab_size": 200}, "outside model.vocab_size=200"),
    ],
)
def test_train_rejects_invalid_config_before_compilation(
    overrides, message, corpus, finished_run, tmp_path, monkeypatch
):
    monkeypatch.setattr(compilation, "lower_step", pytest.fail)
    overrides = {
        name: str(value).format(run=finished_run.workdir) for name, value in overrides.items()
    }
    with pytest.raises(jaxmtp.UserError, match=message):
        jaxmtp.train(make_run_config({"data.train": corpus} | overrides), tmp_path / "run")
    assert not (tmp_path / "run").exists()
