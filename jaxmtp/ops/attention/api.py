"""Causal attention within documents: cuDNN or Pallas on GPUs, splash on TPUs, otherwise XLA."""

import functools
import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxmtp.config.model import Attention
from jaxmtp.errors import require
from jaxmtp.ops.attention import cpu as blocked_attention
from jaxmtp.ops.residuals import RESIDUAL_NAME, mark_residuals
from jaxmtp.parallel import sharding
from jaxmtp.platforms import hardware

MAX_DENSE_PREFILL_LENGTH = 1024
_SPLASH_MIN_BLOCK = 128
_SPLASH_MAX_BLOCK = 1024


def select_attention_backend(
    requested: Attention, dtype: jnp.dtype, head_dim: int, length: int
) -> Attention:
    """Resolves "auto". An unsupported backend that is requested by name raises `UserError`."""
    platform = hardware.get_platform()
    supports_cudnn = (
        platform == "gpu"
        and hardware.has_bfloat16()
        and dtype == jnp.bfloat16
        and head_dim % 8 == 0
        and head_dim <= 128
        and length % 2 == 0
    )
    require(
        requested != "cudnn" or supports_cudnn,
        "model.attention=cudnn needs an Ampere or later GPU, bfloat16, an even seq_len, and a "
        "model.head_dim that is a multiple of 8 up to 128.",
    )
    if requested == "pallas_gpu":
        _check_pallas_gpu_support(dtype, head_dim)
    require(requested != "splash" or platform == "tpu", "model.attention=splash needs a TPU.")
    if requested != "auto":
        return requested
    if platform == "tpu" and length >= _SPLASH_MIN_BLOCK:
        return "splash"
    return "cudnn" if supports_cudnn else "xla"


def _check_pallas_gpu_support(dtype: jnp.dtype, head_dim: int) -> None:
    capability = hardware.get_compute_capability()
    require(
        capability == (9, 0) and dtype == jnp.bfloat16 and head_dim <= 128,
        "model.attention=pallas_gpu requires a Hopper GPU (compute capability (9, 0)), bfloat16 "
        f"and model.head_dim <= 128, but got platform={hardware.get_platform()}, compute "
        f"capability={capability}, dtype={dtype} and head_dim={head_dim}. "
        "Use model.attention=auto.",
    )


def compute_causal_attention(
    query: Float[Array, "B T H d"],
    key: Float[Array, "B T KV d"],
    value: Float[Array, "B T KV d"],
    segment_starts: Int[Array, "B T"] | None,
    backend: Attention = "auto",
) -> Float[Array, "B T H d"]:
    """Position t attends to keys `segment_starts[b, t]` through t.

    `segment_starts` is the result of `get_segment_starts`. With None, each row is one document.
    """
    backend = select_attention_backend(backend, query.dtype, query.shape[-1], query.shape[1])
    kernel: Callable[..., Array] = compute_splash_attention
    if backend == "xla" and hardware.get_platform() == "cpu":
        kernel = blocked_attention.compute_blocked_attention
    elif backend == "pallas_gpu":
        # Imported on demand, so that other backends do not load Mosaic GPU.
        from jaxmtp.ops.attention.pallas_gpu import compute_packed_attention

        kernel = compute_packed_attention
    elif backend != "splash":
        kernel = functools.partial(_run_library_attention, implementation=backend)  # type: ignore[arg-type]
    return run_sharded(kernel, query, key, value, segment_starts)


def compute_prefill_attention(
    query: Float[Array, "B T H d"],
    key: Float[Array, "B T KV d"],
    value: Float[Array, "B T KV d"],
    segment_starts: Int[Array, "B T"] | None,
) -> Float[Array, "B T H d"]:
    """`compute_causal_attention` that never stores the T × T scores of a long prompt."""
    _, length, _, head_dim = query.shape
    backend = select_attention_backend("auto", query.dtype, head_dim, length)
    if backend == "xla" and length > MAX_DENSE_PREFILL_LENGTH:
        kernel = blocked_attention.compute_blocked_attention
        return run_sharded(kernel, query, key, value, segment_starts)
    return compute_causal_attention(query, key, value, segment_starts)


def run_sharded(
    kernel: Callable[..., Array],
    query: Array,
    key: Array,
    value: Array,
    mask_data: Array | None,
) -> Array:
    """Calls `kernel` on each device's heads. `mask_data` is sharded only by its batch axis."""
    # An all-to-all reshards from the sequence axis to the head axis, which balances the load.
    repeat_count = sharding.round_up_to_shards(key.shape[2], "attention") // key.shape[2]
    key = key.repeat(repeat_count, axis=2)
    value = value.repeat(repeat_count, axis=2)
    head_spec = sharding.make_partition_spec("batch", None, "attention")
    in_specs = (head_spec, head_spec, head_spec, sharding.make_partition_spec("batch"))
    return sharding.maybe_shard_map(kernel, in_specs, head_spec)(query, key, value, mask_data)


def _run_library_attention(
    query: Array,
    key: Array,
    value: Array,
    segment_starts: Array | None,
    implementation: Literal["xla", "cudnn"],
) -> Array:
    mask = (
        None
        if segment_starts is None
        else (segment_starts[:, None, :, None] == segment_starts[:, None, None])
    )
    attend = functools.partial(
        jax.nn.dot_product_attention, is_causal=True, implementation=implementation
    )
    if implementation == "cudnn":
        return attend(query, key, value, mask=mask)
    # Like the kernels, this saves the output and not the T × T probabilities.
    return mark_residuals(jax.checkpoint(attend)(query, key, value, mask=mask))


def compute_splash_attention(
    query: Float[Array, "B T H d"],
    key: Float[Array, "B T KV d"],
    value: Float[Array, "B T KV d"],
    segment_starts: Int[Array, "B T"] | None,
    interpret: bool = False,
) -> Float[Array, "B T H d"]:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, head_count, head_dim = query.shape
    # Padding is at the end, so the causal mask excludes it for every unpadded position.
    padding = -length % _SPLASH_MIN_BLOCK
    padded_length = length + padding
    block_size = math.gcd(padded_length, _SPLASH_MAX_BLOCK)
    compute_block_size = min(block_size, _SPLASH_MAX_BLOCK // 2)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((padded_length, padded_length))] * head_count),
        block_sizes=splash.BlockSizes(
            block_q=block_size,
            block_kv=block_size,
            block_kv_compute=compute_block_size,
            block_q_dkv=block_size,
            block_kv_dkv=block_size,
            block_kv_dkv_compute=compute_block_size,
            use_fused_bwd_kernel=True,
        ),
        residual_checkpoint_name=RESIDUAL_NAME,
        interpret=interpret,
    )
    pad = functools.partial(jnp.pad, pad_width=((0, 0), (0, padding), (0, 0), (0, 0)))
    segment_ids = None
    if segment_starts is not None:
        segment_starts = jnp.pad(segment_starts, ((0, 0), (0, padding)), mode="edge")
        segment_ids = splash.SegmentIds(segment_starts, segment_starts)
    head_major = (pad(array).swapaxes(1, 2) for array in (query * head_dim**-0.5, key, value))
    return jax.vmap(kernel)(*head_major, segment_ids).swapaxes(1, 2)[:, :length]
