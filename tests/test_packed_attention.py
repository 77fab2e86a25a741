"""Hopper attention kernels: numerics and data races in interpret mode, lowering and selection."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmtp
from jaxmtp.model.masks import get_segment_starts
from jaxmtp.ops.attention import api as attention
from jaxmtp.ops.attention.pallas_gpu import Tile, Tiling, compute_packed_attention
from tests.helpers import assert_close
from tests.test_kernels import H100, V6E, use_abstract_device, use_interpreter

A100 = jax.sharding.AbstractDevice("NVIDIA A100-SXM4-80GB", 108, "gpu")
RECTANGULAR_TILING = Tiling(Tile(64, 128, 2), Tile(128, 64, 3), Tile(64, 128, 2))


def make_segment_starts(*document_lengths):
    """Returns each token's segment start index, given one list of document lengths per row."""
    segment_ids = [np.repeat(np.arange(len(lengths)), lengths) for lengths in document_lengths]
    return get_segment_starts(jnp.array(segment_ids))


def compute_output_and_grads(attention_fn, query, key, value, d_output):
    output, pullback = jax.vjp(attention_fn, query, key, value)
    return [array.astype(jnp.float32) for array in (output, *pullback(d_output))]


@pytest.mark.skipif(
    jax.__version_info__ < (0, 12) and jax.default_backend() != "gpu",
    reason="The interpreter of jax 0.11 has no run_state and no wgmma operands in registers.",
)
@pytest.mark.parametrize(
    ("document_lengths", "head_counts", "head_dim", "tiling"),
    [
        # A document that spans an unmasked block, and boundaries at and adjacent to block edges.
        ([[1, 193, 61, 1]], (1, 1), 64, None),
        ([[64, 1, 35], [1] * 100], (4, 2), 24, None),
        ([[70, 186]], (1, 1), 128, RECTANGULAR_TILING),
        (None, (1, 1), 64, None),
    ],
    ids=["long_document", "grouped_and_padded", "rectangular_tiles", "no_documents"],
)
def test_packed_attention_matches_reference(
    document_lengths, head_counts, head_dim, tiling, capfd, caplog
):
    segment_starts = document_lengths and make_segment_starts(*document_lengths)
    shape = (1, 100) if segment_starts is None else segment_starts.shape
    rng = np.random.default_rng(0)
    inputs = [
        jnp.asarray(rng.normal(size=(*shape, head_count, head_dim)), jnp.bfloat16)
        for head_count in (*head_counts, *head_counts[::-1])
    ]
    mask = (
        None
        if segment_starts is None
        else segment_starts[:, None, :, None] == segment_starts[:, None, None]
    )
    reference_fn = functools.partial(jax.nn.dot_product_attention, mask=mask, is_causal=True)
    expected = jax.jit(functools.partial(compute_output_and_grads, reference_fn))(
        *(array.astype(jnp.float32) for array in inputs)
    )
    kernel_fn = functools.partial(
        compute_packed_attention, segment_starts=segment_starts, tiling=tiling
    )
    with use_interpreter("pallas_gpu", lambda: capfd.readouterr().out + caplog.text):
        actual = jax.block_until_ready(compute_output_and_grads(kernel_fn, *inputs))
    assert_close(actual, expected, 1e-2)


def test_packed_attention_lowers_under_shard_map_checkpoint_and_scan():
    def compute_loss(hidden_states, segment_starts):
        @jax.checkpoint
        def apply_layer(hidden_states, _):
            key = hidden_states[:, :, :2]
            return attention.compute_causal_attention(
                hidden_states, key, key, segment_starts, "pallas_gpu"
            ), None

        return jax.lax.scan(apply_layer, hidden_states, length=2)[0].astype(jnp.float32).sum()

    hidden_states = jax.ShapeDtypeStruct((4, 1000, 8, 64), jnp.bfloat16)
    segment_starts = jax.ShapeDtypeStruct((4, 1000), jnp.int32)
    with use_abstract_device(H100, {"data": 2, "tensor": 2}):
        traced = jax.jit(jax.grad(compute_loss)).trace(hidden_states, segment_starts)
        hlo_text = traced.lower(lowering_platforms=("cuda",)).as_text()
    for kernel_name in ("forward", "query_grad", "key_value_grad"):
        assert f"packed_attention_{kernel_name}_kernel" in hlo_text
    assert "1000x1000" not in hlo_text


@pytest.mark.parametrize(
    ("device", "dtype", "head_dim"),
    [(V6E, "bfloat16", 64), (A100, "bfloat16", 64), (H100, "float32", 64), (H100, "bfloat16", 256)],
)
def test_select_attention_backend_rejects_unsupported_pallas_gpu(device, dtype, head_dim):
    with (
        use_abstract_device(device, {"data": 1}),
        pytest.raises(jaxmtp.UserError, match="pallas_gpu"),
    ):
        attention.select_attention_backend("pallas_gpu", jnp.dtype(dtype), head_dim, 2048)
