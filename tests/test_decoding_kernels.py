"""The decoding kernels: numerics and data races in interpret mode, and lowering at full size."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmtp
from benchmarks.suite.check_decoding import ATTENTION_SHAPES, MATMUL_SHAPES, SWIGLU_SHAPES
from jaxmtp.ops import skinny_matmul_gpu
from jaxmtp.ops.cached_attention import pallas_gpu, pallas_tpu, xla
from jaxmtp.ops.decode_kernels import use_decode_kernel
from jaxmtp.ops.skinny_matmul_gpu import multiply_skinny, project_swiglu_skinny
from jaxmtp.platforms import hardware
from tests.helpers import assert_close, assert_identical, make_random_model, make_tiny_config
from tests.test_kernels import H100, V5P, V6E, use_abstract_device, use_interpreter

requires_gpu_interpreter = pytest.mark.skipif(
    jax.__version_info__ < (0, 12) and jax.default_backend() != "gpu",
    reason="The interpreter of jax 0.11 lacks operations that these kernels use.",
)


@pytest.fixture
def interpret(capfd, caplog, monkeypatch):
    """Returns a caller that interprets a kernel as if its device had 4 multiprocessors."""
    monkeypatch.setattr(hardware, "get_core_count", lambda: 4)

    def call_kernel(backend, kernel_fn, *args):
        with use_interpreter(backend, lambda: capfd.readouterr().out + caplog.text):
            return jax.block_until_ready(kernel_fn(*args))

    return call_kernel


def make_inputs(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(jnp.bfloat16) for shape in shapes]


def describe_arrays(*shapes, dtype=jnp.bfloat16):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def lower_for_device(device, function, *args):
    platform = "cuda" if device is H100 else "tpu"
    with use_abstract_device(device, {"data": 1}):
        return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


@requires_gpu_interpreter
@pytest.mark.parametrize(
    ("row_count", "feature_count", "width", "dtype", "tolerance"),
    [
        (1, 72, 448, "float32", 1e-5),
        (11, 64, 1408, "float32", 1e-5),
        (16, 256, 64, "bfloat16", 4e-3),
    ],
    ids=["split_with_partial_tiles", "reused_stages_and_odd_rows", "bfloat16_output"],
)
def test_multiply_skinny_matches_reference(
    row_count, feature_count, width, dtype, tolerance, interpret
):
    x, weight = make_inputs((row_count, width), (feature_count, width))
    actual = interpret("pallas_gpu", multiply_skinny, x, weight, dtype)
    assert actual.dtype == dtype
    assert_close(actual.astype(np.float32), x.astype(float) @ weight.astype(float).T, tolerance)


@requires_gpu_interpreter
def test_project_swiglu_skinny_matches_reference(interpret):
    x, gate_up = make_inputs((3, 576), (2, 40, 576))
    x = (x / 16).astype(jnp.bfloat16)
    gate, up = np.einsum("rk,pfk->prf", x.astype(float), gate_up.astype(float))
    actual = interpret("pallas_gpu", project_swiglu_skinny, x, gate_up)
    assert_close(actual.astype(np.float32), gate / (1 + np.exp(-gate)) * up, 4e-3)


def attend_cache_naively(query, key, value, keys, values, starts, tree_mask):
    """Returns NaN for a node that attends to nothing."""
    batch_size, node_count, head_count, head_dim = query.shape
    output = np.full(query.shape, np.nan)
    updated_keys, updated_values = keys.copy(), values.copy()
    for batch, node in np.ndindex(batch_size, node_count):
        if 0 <= (index := starts[batch] + node) < keys.shape[2]:
            updated_keys[batch, :, index] = key[batch, node]
            updated_values[batch, :, index] = value[batch, node]
        for head in range(head_count):
            kv_head = head // (head_count // keys.shape[1])
            visible_keys, visible_values = (
                np.concatenate(
                    [
                        cache[batch, kv_head, : max(starts[batch], 0)],
                        new[batch, tree_mask[batch, node], kv_head],
                    ]
                ).astype(float)
                for cache, new in ((keys, key), (values, value))
            )
            if len(visible_keys):
                weights = np.exp(
                    visible_keys @ query[batch, node, head].astype(float) / head_dim**0.5
                )
                output[batch, node, head] = weights @ visible_values / weights.sum()
    return output, updated_keys, updated_values


def check_attention(attention_fn, starts, node_count, head_counts, head_dim, capacity):
    batch_size = len(starts)
    head_count, kv_head_count = head_counts
    query, key, value, keys, values = make_inputs(
        (batch_size, node_count, head_count, head_dim),
        *[(batch_size, node_count, kv_head_count, head_dim)] * 2,
        *[(batch_size, kv_head_count, capacity, head_dim)] * 2,
    )
    # Stale entries are large, so that attending to one cannot stay within the tolerance.
    for batch, start in enumerate(starts):
        values[batch, :, max(start, 0) :] = 1e6
    tree_mask = np.random.default_rng(1).random((batch_size, node_count, node_count)) < 0.6
    tree_mask[:, 1:2] = False
    indices = np.add.outer(starts, np.arange(node_count))
    tree_mask &= ((indices >= 0) & (indices < capacity))[:, None]
    inputs = (query, key, value, keys, values, np.int32(starts), tree_mask)
    expected, *expected_cache = attend_cache_naively(*inputs)
    actual, *actual_cache = attention_fn(*inputs)
    assert actual.dtype == query.dtype
    actual = np.asarray(actual, np.float32)
    assert np.isfinite(actual).all()
    assert_identical(actual_cache, expected_cache)
    # One leaf for each sequence, because the outputs of long sequences are small.
    assert_close(list(actual), list(np.where(np.isnan(expected), actual, expected)), 1e-2)


# (starts, node_count, head_counts, head_dim, capacity)
ATTENTION_CASES = {
    "one_node": ([0, 64, 321], 1, (2, 2), 64, 384),
    "dropped_indices": ([-64, -2, 126, 128], 5, (3, 1), 64, 128),
    "split_with_partial_query_tile": ([190], 11, (7, 1), 128, 1152),
    "two_mask_words": ([40], 64, (2, 1), 64, 128),
    "split_sequence": ([-1, 500], 2, (4, 2), 64, 1152),
}


@requires_gpu_interpreter
@pytest.mark.parametrize("case", ATTENTION_CASES)
def test_gpu_attend_cache_matches_reference(case, interpret):
    attention_fn = functools.partial(interpret, "pallas_gpu", pallas_gpu.attend_cache)
    check_attention(attention_fn, *ATTENTION_CASES[case])


@pytest.mark.parametrize("case", ["dropped_indices", "split_sequence"])
def test_tpu_attend_cache_matches_reference(case, interpret):
    attention_fn = functools.partial(interpret, "pallas_tpu", pallas_tpu.attend_cache)
    check_attention(attention_fn, *ATTENTION_CASES[case])


@pytest.mark.parametrize("case", ["one_node", "dropped_indices"])
def test_xla_attend_cache_matches_reference(case):
    check_attention(jax.jit(xla.attend_cache), *ATTENTION_CASES[case])


@pytest.mark.parametrize(
    "kernel", ["pallas_tpu", pytest.param("pallas_gpu", marks=requires_gpu_interpreter)]
)
@pytest.mark.slow
def test_generate_with_kernels_selects_tokens_near_float32_max_logit(kernel, interpret):
    config = make_tiny_config(1, vocab_size=64, width=64, ffn_width=64, head_dim=64, kv_heads=1)
    model = make_random_model(dataclasses.replace(config, layers=1))
    bfloat16_model = model.replace(config=dataclasses.replace(model.config, dtype="bfloat16"))
    with use_decode_kernel(kernel):
        result = interpret(kernel, lambda: jaxmtp.generate(bfloat16_model, [[1, 2]], 4, draft=1))
    (tokens,) = result.tokens
    logits = np.asarray(model([[1, 2, *tokens]])[0, 0, 1:-1] @ model.readout.T)
    assert (logits.max(-1) - logits[np.arange(4), tokens]).max() < 0.1 * logits.std()


def test_skinny_matmuls_lower_at_model_shapes():
    for row_count, feature_count, width in MATMUL_SHAPES.values():
        assert skinny_matmul_gpu.supports_shape(row_count, feature_count, width)
        inputs = describe_arrays((row_count, width), (feature_count, width))
        kernel_fn = functools.partial(multiply_skinny, dtype=jnp.bfloat16)
        assert "skinny_matmul" in lower_for_device(H100, kernel_fn, *inputs)
    for row_count, feature_count, width in SWIGLU_SHAPES.values():
        inputs = describe_arrays((row_count, width), (2, feature_count, width))
        assert "skinny_swiglu" in lower_for_device(H100, project_swiglu_skinny, *inputs)


@pytest.mark.parametrize("device", [H100, V6E, V5P], ids=["h100", "v6e", "v5p"])
@pytest.mark.parametrize("model", ["1.2B", "Llama-3.1-8B"])
def test_attend_cache_lowers_at_model_shapes(model, device):
    batch_size, node_count, head_count, kv_head_count, head_dim, capacity = ATTENTION_SHAPES[model]
    module = pallas_gpu if device is H100 else pallas_tpu
    assert module.supports_shape(node_count, head_count // kv_head_count, head_dim, capacity)
    hlo_text = lower_for_device(
        device,
        module.attend_cache,
        *describe_arrays(
            (batch_size, node_count, head_count, head_dim),
            *[(batch_size, node_count, kv_head_count, head_dim)] * 2,
            *[(batch_size, kv_head_count, capacity, head_dim)] * 2,
        ),
        *describe_arrays((batch_size,), dtype=jnp.int32),
        *describe_arrays((batch_size, node_count, node_count), dtype=bool),
    )
    assert "cached_attention" in hlo_text
    if device is H100:
        assert hlo_text.count("stablehlo.output_operand_alias") == 2
        assert ("cached_attention_combine" in hlo_text) == (capacity > 1024)


def test_supports_shape_rejects_unsupported_sizes():
    for shape in [(0, 64, 64), (33, 64, 64), (1, 50_257, 64), (1, 64, 96)]:
        assert not skinny_matmul_gpu.supports_shape(*shape)
    for shape in [(0, 1, 64, 128), (129, 1, 64, 128), (1, 1, 80, 128), (1, 1, 64, 100)]:
        assert not pallas_gpu.supports_shape(*shape)
        assert not pallas_tpu.supports_shape(*shape)
