"""Tests FP8 training, which is emulated on devices without FP8 support."""

import functools
import shutil

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jaxmtp
from jaxmtp.ops.linear import Linear, linear
from jaxmtp.ops.operands import FP8_FORWARD, FP8_GRADIENT, quantize
from jaxmtp.training.step import compute_batch_gradients, init_train_state, train_step
from tests.helpers import assert_close, assert_identical, make_random_model, make_run_config
from tests.test_formulation import compute_gpu_gradients
from tests.test_layers import make_arrays
from tests.test_meshes import DENSE
from tests.test_objectives import (
    OBJECTIVES,
    compute_fused_loss,
    compute_reference_loss,
    make_loss_inputs,
)
from tests.test_step import make_uneven_batch

FP8_OVERRIDES = {"model.quantization": "fp8"}


def round_to_fp8(values, dtype):
    scale = 2 ** (np.floor(np.log2(np.abs(values).max() / float(ml_dtypes.finfo(dtype).max))) + 1)
    return (values / scale).astype(dtype).astype(np.float64) * scale


def compute_relative_error(actual, expected):
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


@pytest.mark.parametrize("dtype", [FP8_FORWARD, FP8_GRADIENT])
@pytest.mark.parametrize("magnitude", [1e-12, 1, 1e30])
def test_quantize_matches_numpy_at_any_magnitude(dtype, magnitude):
    values = make_arrays((3, 5, 16))[0] * np.float32(magnitude)
    operand = jax.jit(quantize, static_argnums=1)(values, dtype)
    dequantized = np.asarray(operand.values, np.float64) * float(operand.scale)
    assert_identical(dequantized, round_to_fp8(values.astype(np.float64), dtype))
    assert_identical(operand.transposed, np.moveaxis(operand.values, -1, 0))


def test_quantize_preserves_zeros():
    operand = quantize(jnp.zeros((2, 2)), FP8_GRADIENT)
    assert not (operand.values.astype(jnp.float32) * operand.scale).any()


def test_fp8_linear_uses_e4m3_forward_and_e5m2_gradients():
    x, kernel, cotangent = make_arrays((40, 16), (16, 24), (40, 24))
    cotangent *= 1e-9
    output, pullback = jax.vjp(lambda x, w: linear(x, Linear.create(w, FP8_FORWARD)), x, kernel)
    actual = output, *pullback(cotangent)
    x, kernel = (round_to_fp8(array, FP8_FORWARD) for array in (x, kernel))
    cotangent = round_to_fp8(cotangent, FP8_GRADIENT)
    assert_close(actual, (x @ kernel, cotangent @ kernel.T, x.T @ cotangent))


@pytest.mark.parametrize("weight", [0.7, 1.0, 1.3])
def test_fp8_soft_mtp_cancels_label_gradient(weight):
    """With small logits, the label term that must cancel is much larger than the KL gradient."""
    hidden_states, readout, *other_inputs = make_loss_inputs(width=64, vocab=1000)
    inputs = hidden_states, readout / 4, *other_inputs
    expected = compute_reference_loss(inputs, jaxmtp.Objective("kl_mtp", weight=weight))[1][0][1:]
    actual = compute_fused_loss(inputs, jaxmtp.Objective(weight=weight), quantization="fp8")[1][0][
        1:
    ]
    assert compute_relative_error(actual, expected) < 0.15


@pytest.mark.parametrize("objective_name", ["mtp", "kl_mtp", "mtp_d"])
def test_fp8_loss_is_close_to_reference(objective_name):
    inputs = make_loss_inputs(width=64, length=40)
    loss, gradients = compute_fused_loss(
        inputs, OBJECTIVES[objective_name], quantization="fp8", chunk_size=30
    )
    expected_loss, expected_gradients = compute_reference_loss(inputs, OBJECTIVES[objective_name])
    assert_close(loss, expected_loss, 0.01)
    assert 1e-3 < max(map(compute_relative_error, gradients, expected_gradients)) < 0.15


@pytest.mark.parametrize("mesh_sizes", [{"fsdp": 2}, {"context": 2, "tensor": 2}], ids=str)
@pytest.mark.slow
def test_fp8_gradients_are_close_to_unquantized_on_mesh(mesh_sizes):
    overrides = DENSE | {"accumulate": 2, "objective.name": "mtp"}
    config = make_run_config(overrides)
    params = jaxmtp.Model.create(config.model).params
    expected, _ = jax.jit(functools.partial(compute_batch_gradients, config))(
        params, make_uneven_batch(), 0
    )
    config = make_run_config(overrides | FP8_OVERRIDES)
    actual, _ = compute_gpu_gradients(config, params, make_uneven_batch(), **mesh_sizes)
    relative_errors = jax.tree.leaves(jax.tree.map(compute_relative_error, actual, expected))
    assert min(relative_errors) > 1e-3
    assert max(relative_errors) < 0.25


def test_fp8_train_step_skips_update_on_overflow():
    config = make_run_config(FP8_OVERRIDES)
    jitted_step = jax.jit(functools.partial(train_step, config))
    params = make_random_model(config.model).params

    def run_with_scaled_weights(factor):
        blocks = params["blocks"] | {"up": {"kernel": params["blocks"]["up"]["kernel"] * factor}}
        old_state = init_train_state(config, params | {"blocks": blocks})
        return old_state, *jitted_step(old_state, make_uneven_batch(), 0)

    # factor=1e6 exceeds the E4M3 maximum of 448, but per-tensor scaling keeps values in range.
    _, new_state, metrics = run_with_scaled_weights(1e6)
    assert not metrics["skipped"]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(new_state))
    # factor=2e38 overflows the float32 activation. FP8 saturation must not mask the overflow.
    old_state, new_state, metrics = run_with_scaled_weights(2e38)
    assert metrics["skipped"]
    assert_identical(new_state, old_state)


@pytest.mark.slow
def test_fp8_run_resumes_exactly(corpus, tmp_path):
    config = make_run_config(
        FP8_OVERRIDES | {"data.train": corpus, "model.layers": 1, "model.mtp.depth": 1}
    )
    expected = jaxmtp.train(config, tmp_path)
    for step in (4, 6):
        shutil.rmtree(tmp_path / "checkpoints" / str(step))
    resumed = jaxmtp.train(config, tmp_path)
    assert expected.metrics[-1]["loss"] < expected.metrics[0]["loss"]
    assert [record["loss"] for record in resumed.metrics] == [
        record["loss"] for record in expected.metrics
    ]
    assert_identical(resumed.model.params, expected.model.params)
    assert_identical(jaxmtp.load(tmp_path).params, expected.model.params)
