"""Tests that a model holds one copy of its weights, in whichever layout was last needed."""

import copy
import dataclasses
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmtp
from benchmarks.decode_program import trace_rounds
from jaxmtp.config.decoding import DraftConfig, SamplingParams
from jaxmtp.config.model import ExpertsConfig
from jaxmtp.config.parsing import resolve_config
from jaxmtp.decoding.placement import get_inference_params
from jaxmtp.model.layers import RotaryEmbedding
from jaxmtp.model.trunk import Positions, apply_trunk
from jaxmtp.model.weights import WeightFormat, convert_params
from jaxmtp.ops.decode_kernels import use_decode_kernel
from tests.helpers import (
    VECTORS,
    assert_close,
    assert_identical,
    make_random_model,
    make_tiny_config,
)
from tests.test_kernels import H100, V6E, use_abstract_device
from tests.test_vectors import EXPECTED


def count_live_bytes():
    gc.collect()
    buffers = {
        shard.data.unsafe_buffer_pointer(): shard.data.nbytes
        for array in jax.live_arrays()
        for shard in array.addressable_shards
    }
    return sum(buffers.values())


def test_model_holds_one_copy_of_its_weights_in_either_layout():
    initial_bytes = count_live_bytes()
    model = jaxmtp.load(VECTORS)
    model_bytes = count_live_bytes() - initial_bytes
    expected = EXPECTED["greedy"][0].tolist()
    for _ in range(2):
        assert jaxmtp.generate(model, [expected[:9]], 40, draft=0).tokens == [expected[9:]]
        assert count_live_bytes() - initial_bytes < 1.05 * model_bytes
        assert_identical(model.params, jaxmtp.load(VECTORS).params)
        assert count_live_bytes() - initial_bytes < 1.05 * model_bytes


@pytest.mark.parametrize(
    "changes",
    [
        {"qkv_bias": True, "qk_norm": True, "tied_readout": True},
        {"experts": ExpertsConfig(4, ffn_width=8), "heads": {"kind": "parallel"}},
    ],
)
def test_params_are_restored_exactly(changes):
    model = make_random_model(make_tiny_config(**changes))
    expected = jax.device_get(model.params)
    get_inference_params(model)
    assert "params" not in vars(model)
    assert_identical(copy.copy(model).params, expected)
    assert_identical(jax.jit(lambda: model.params)(), expected)  # Restored during tracing.
    assert_identical(model.params, expected)


def test_decoding_in_bfloat16_preserves_float32_params():
    model = make_random_model(make_tiny_config(dtype="bfloat16"))
    expected = jax.device_get(model.params)
    weights = get_inference_params(model)
    assert weights.dtype == jnp.bfloat16
    assert_identical(model.params, expected)
    assert get_inference_params(model) is weights
    model.params["readout"] *= 2
    assert_identical(get_inference_params(model).readout, 2 * weights.readout)


@pytest.mark.parametrize("tensor", [0, 2])
def test_load_for_decoding_reads_the_same_weights(tensor, model_with_tokenizer, tmp_path):
    jaxmtp.export(model_with_tokenizer, tmp_path)
    model = jaxmtp.load_for_decoding(tmp_path, "bfloat16", tensor)
    weights = model.get_inference_params()
    assert len(weights.blocks[0].qkv.matrix.devices()) == max(1, tensor)
    assert_identical(model.params, jaxmtp.load(tmp_path, "bfloat16").params)


@pytest.mark.parametrize("unstack", [False, True])
def test_trunk_taps_equal_the_outputs_of_a_truncated_trunk(unstack):
    model = make_random_model(make_tiny_config(layers=3))
    weight_format = WeightFormat.from_config(model.config)
    x = np.random.default_rng(0).normal(size=(1, 5, 16)).astype(np.float32)

    @jax.jit(static_argnums=(0, 1))
    def run_layers(layer_count, tapped_layers):
        config = dataclasses.replace(model.config, layers=layer_count)
        params = {"blocks": jax.tree.map(lambda w: w[:layer_count], model.params["blocks"])}
        blocks = convert_params(config, weight_format, params, unstack)["blocks"]
        positions = Positions(RotaryEmbedding.create(jnp.arange(5), config), None)
        return apply_trunk(config, weight_format, blocks, positions, x, tapped_layers)

    assert_close(run_layers(3, (0, 1))[1], [run_layers(1, ())[0], run_layers(2, ())[0]])


@pytest.mark.parametrize(
    ("device", "kernel", "expected_calls"),
    [
        (H100, "pallas_gpu", ["skinny_matmul", "skinny_swiglu", "cached_attention"]),
        (V6E, "pallas_tpu", ["cached_attention"]),
    ],
)
def test_decode_loop_lowers_1b_preset_with_its_kernels(device, kernel, expected_calls):
    config = resolve_config("soft_mtp_1b", {"model.dtype": "bfloat16"}).trained_model
    with use_abstract_device(device, {"tensor": 1}), use_decode_kernel(kernel):
        traced = trace_rounds(config, DraftConfig.parse(3), 1, 1024, SamplingParams())
        text = traced.lower(lowering_platforms=("tpu" if device is V6E else "cuda",)).as_text()
    assert [call for call in expected_calls if call in text] == expected_calls
