"""Training the block drafter: its loss against the equations, its anchors, and whole runs."""

import dataclasses
import functools
import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jaxmtp
from jaxmtp.data.batches import Batch
from jaxmtp.drafters.anchors import sample_anchors
from jaxmtp.errors import UserError
from jaxmtp.ops.attention import anchored
from jaxmtp.parallel import sharding
from jaxmtp.planning import planner
from jaxmtp.platforms import hardware
from jaxmtp.platforms.formulation import force_formulation
from jaxmtp.training import compilation
from jaxmtp.training.step import compute_batch_gradients, sample_targets
from jaxmtp.utils.files import resolve_path
from tests import block_reference
from tests.helpers import (
    assert_close,
    assert_identical,
    make_model_with_tokenizer,
    make_random_model,
    make_run_config,
    make_tiny_config,
)
from tests.test_meshes import use_mesh

DSPARK = {
    "freeze": "trunk",
    "objective.name": "dspark",
    "model.vocab_size": 304,
    "model.layers": 3,
    "model.head_dim": 4,
    "model.kv_heads": 2,
    "model.drafter.layers": 2,
    "model.drafter.block_size": 3,
    "model.drafter.target_layers": "0,1",
    "model.drafter.markov_rank": 4,
    "model.drafter.mask_token": 2,
}
DFLASH = {
    "model.drafter.markov_rank": 0,
    "model.drafter.confidence_head": False,
    "model.drafter.sample_from_anchor": False,
}
DOCUMENT_LENGTHS = (10, 7)  # In each row.


def make_packed_batch(row_count):
    """Returns the batch and its documents, whose first tokens and some others are unsupervised."""
    rng = np.random.default_rng(0)
    tokens = rng.integers(304, size=(row_count, sum(DOCUMENT_LENGTHS)))
    is_supervised = rng.random(tokens.shape) < 0.8
    boundary = DOCUMENT_LENGTHS[0]
    is_supervised[:, [0, boundary]] = False
    segment_ids = np.tile(np.arange(2).repeat(DOCUMENT_LENGTHS)[:-1], (row_count, 1))
    documents = [
        (tokens[row, span], is_supervised[row, span])
        for row, span in itertools.product(range(row_count), np.s_[:boundary, boundary:])
    ]
    return Batch(tokens[:, :-1], tokens[:, 1:], is_supervised[:, 1:], segment_ids), documents


def compute_gradients(config, params, batch):
    def compute(params, batch):
        return compute_batch_gradients(config, params, sample_targets(config, batch, 5), 0)

    return jax.device_get(jax.jit(compute)(params, batch))


@pytest.mark.parametrize(
    "changes", [{}, DFLASH | {"objective.kl_weight": 0.5}], ids=["dspark", "dflash"]
)
def test_loss_and_gradients_match_reference(changes):
    config = make_run_config(DSPARK | changes | {"batch_size": 1})
    model = make_random_model(config.trained_model)
    batch, documents = make_packed_batch(1)
    gradients, metrics = compute_gradients(config, model.params, batch)

    def compute_loss(drafter):
        params = model.params | {"drafter": drafter}
        return block_reference.compute_loss(
            model.config, params, documents, config.objective.kl_weight
        )

    loss, expected = jax.jit(jax.value_and_grad(compute_loss))(model.params["drafter"])
    assert_close((metrics["loss"], gradients), (loss, {"drafter": expected}), 1e-4)


@functools.cache
def compute_sampled_gradients(accumulate=1, formulation="cpu", quantization="none", **axis_sizes):
    changes = {"objective.anchors": 6, "accumulate": accumulate, "model.quantization": quantization}
    config = make_run_config(DSPARK | changes | {"model.drafter.layers": 1})
    params = make_random_model(config.trained_model).params
    with use_mesh(**axis_sizes), force_formulation(formulation):
        params = jax.device_put(params, sharding.get_shardings(sharding.add_shardings(params)))
        batch = jax.device_put(make_packed_batch(8)[0], sharding.make_partition_spec("batch"))
        return compute_gradients(config, params, batch)


@pytest.mark.parametrize(
    "settings",
    [
        {"fsdp": 2, "context": 2, "tensor": 2, "accumulate": 2},
        {"data": 2, "fsdp": 2, "accumulate": 2, "formulation": "gpu"},
    ],
    ids=["tensor", "gpu"],
)
@pytest.mark.slow
def test_gradients_do_not_depend_on_mesh_or_accumulation(settings):
    assert_close(compute_sampled_gradients(**settings), compute_sampled_gradients(), 1e-4)


@pytest.mark.slow
def test_fp8_gradients_approximate_float32_gradients():
    actual, expected = (
        compute_sampled_gradients(**settings)[0]["drafter"]["markov_readout"].ravel()
        for settings in ({"quantization": "fp8"}, {})
    )
    assert np.corrcoef(actual, expected)[0, 1] > 0.9


def test_sample_anchors_is_uniform_over_eligible_positions():
    is_target = np.array([1, 1, 1, 0, 1, 1, 1, 1, 1, 1], bool)
    rows = np.zeros((4000, 10), int)
    segment_ids = rows + (np.arange(10) >= 7)
    batch = Batch(rows, rows, np.broadcast_to(is_target, rows.shape), segment_ids)
    eligible = [1, 2, 5, 6, 8, 9]
    anchors = np.asarray(sample_anchors(batch, 2, jax.random.key(0)))
    assert (anchors[:, 0] != anchors[:, 1]).all()
    values, counts = np.unique(anchors, return_counts=True)
    assert values.tolist() == eligible
    assert scipy.stats.chisquare(counts).pvalue > 1e-3
    padded = np.sort(sample_anchors(batch, 8, jax.random.key(0)))
    assert (padded == [-1, -1, *eligible]).all()


def test_anchored_attention_does_not_depend_on_chunking(monkeypatch):
    rng = np.random.default_rng(0)
    query, key, value = (
        jnp.asarray(rng.normal(size=(2, length, heads, 4)), jnp.float32)
        for length, heads in ((18, 4), (28, 2), (28, 2))
    )
    spans = np.sort(rng.integers(11, size=(2, 6, 2)))

    def compute_output_and_gradients():
        attend = functools.partial(anchored.compute_anchored_attention, spans=spans)
        output, pullback = jax.vjp(attend, query, key, value)
        return output, pullback(query)

    expected = jax.jit(compute_output_and_gradients)()
    monkeypatch.setattr(anchored, "MAX_CHUNK_SCORES", 800)
    assert_close(jax.jit(lambda: compute_output_and_gradients())(), expected)


@pytest.mark.slow
def test_step_memory_does_not_grow_with_anchors_times_vocabulary():
    def get_peak_bytes(anchors):
        changes = {"model.vocab_size": 32_768, "seq_len": 1024, "batch_size": 1, "accumulate": 1}
        changes |= {"objective.anchors": anchors, "model.drafter.layers": 1, "kernel": "xla"}
        with use_mesh():
            lowered = compilation.lower_step(make_run_config(DSPARK | changes))
            return compilation.get_peak_bytes(lowered.compile())

    added_logit_bytes = 4 * 3 * (512 - 256) * 32_768
    assert get_peak_bytes(512) - get_peak_bytes(256) < added_logit_bytes / 4


@pytest.mark.slow
def test_run_learns_resumes_and_continues_from_its_drafter(corpus, tmp_path):
    trunk_changes = {"objective.name": "ntp", "model.layers": 3, "steps": 60}
    trunk_changes |= {"data.train": corpus, "checkpoint_every": 60, "mesh.fsdp": 8}
    trunk = jaxmtp.train(make_run_config(trunk_changes), tmp_path / "trunk")
    changes = {key: value for key, value in DSPARK.items() if "mask_token" not in key}
    changes |= {"init_from": tmp_path / "trunk", "data.train": corpus, "model.drafter.layers": 1}
    changes |= {"steps": 60, "checkpoint_every": 30, "validate_every": 30}
    config = make_run_config(changes)
    result = jaxmtp.train(config, tmp_path / "drafter")
    first, *_, last = result.validation
    assert all(np.array(last["tv"]) < np.array(first["tv"]) - 0.1)
    assert last["ntp_loss"] == pytest.approx(first["ntp_loss"], 1e-6)
    assert result.model.config.drafter.mask_token == result.model.tokenizer.end_of_text_id
    assert_identical(result.model.params["blocks"], trunk.model.params["blocks"])

    (tmp_path / "drafter" / "checkpoints" / "60").rename(tmp_path / "removed")
    assert_identical(jaxmtp.train(config, tmp_path / "drafter").model.params, result.model.params)

    continued = changes | {"init_from": tmp_path / "drafter", "steps": 1}
    validation = jaxmtp.train(make_run_config(continued), tmp_path / "continued").validation
    assert validation[0]["tv"] == pytest.approx(last["tv"], abs=1e-5)
    with pytest.raises(UserError, match=r"markov_rank must be 4, as in init_from's drafter"):
        jaxmtp.train(make_run_config(continued | {"model.drafter.markov_rank": 8}), tmp_path / "x")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.drafter.target_layers": "0,2"}, "increasing indices from 0 to 1"),
        ({"model.drafter.target_layers": "1,0"}, "increasing indices"),
        ({"model.drafter.target_layers": "-1"}, "increasing indices"),
        ({"model.layers": 1, "model.drafter.target_layers": ""}, "trunk of 1 layers"),
        ({"model.drafter.mask_token": 304}, "below model.vocab_size"),
        ({"model.drafter.kv_heads": 3}, "divisor of the drafter's 4 query heads"),
        ({"model.drafter.layers": 0}, "at least 1 with objective.name=dspark"),
        ({"objective.name": "mtp"}, "and otherwise 0"),
        ({"freeze": ""}, "freeze must be trunk"),
        ({"objective.depth_weights": "1,1"}, "each of the 3 depths"),
    ],
)
def test_invalid_drafter_config_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        planner.plan_run(make_run_config(DSPARK | changes), hardware.parse_device_spec("h100"))


def test_model_create_validates_its_drafter():
    drafter = jaxmtp.BlockDrafterConfig(layers=1, target_layers=(0, 5))
    with pytest.raises(UserError, match="target_layers must be"):
        jaxmtp.Model.create(make_tiny_config(depth=0, drafter=drafter))
    with pytest.raises(UserError, match="depth must be 0 with a block drafter"):
        jaxmtp.Model.create(make_tiny_config(drafter=jaxmtp.BlockDrafterConfig(layers=1)))


@pytest.mark.slow
def test_depth_without_targets_has_no_acceptance(tmp_path):
    def train(reply_length):
        changes = {"data.tokenizer": tmp_path}
        for token, split in enumerate(("train", "validation")):
            changes[f"data.{split}"] = file = tmp_path / f"{split}-{reply_length}.jsonl"
            ids = [token + 3] * 8
            labels = [-100] * (8 - reply_length) + ids[:reply_length]
            file.write_text(f"{json.dumps({'input_ids': ids, 'labels': labels})}\n" * 64)
        config = make_run_config(DSPARK | changes | {"steps": 1, "validate_every": 1})
        return jaxmtp.train(config, tmp_path / f"run-{reply_length}")

    make_model_with_tokenizer().tokenizer.save(resolve_path(tmp_path))
    tv = np.array(train(2).validation[-1]["tv"], float)
    assert np.isnan(tv).tolist() == [False, True, True]
    with pytest.raises(UserError, match="no target for a draft"):
        train(1)


def test_default_taps_are_deepspecs_for_36_layers():
    model = dataclasses.replace(jaxmtp.ModelConfig(), layers=36)
    assert model.drafter_taps == (1, 9, 17, 25, 33)
