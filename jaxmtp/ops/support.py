"""Checks a config's kernels and dtypes against the current device."""

import dataclasses
import logging

import jax
import jax.numpy as jnp

from jaxmtp.config.model import Attention
from jaxmtp.config.schema import Config
from jaxmtp.errors import require
from jaxmtp.ops.attention.api import select_attention_backend
from jaxmtp.platforms import hardware

logger = logging.getLogger(__name__)


def check_backends(config: Config) -> None:
    """Refuses a kernel, dtype, quantization or attention that the current device cannot run."""
    model = config.model
    chip = hardware.get_current_chip()
    dtype = hardware.resolve_compute_dtype(model.dtype)
    is_supported = config.kernel in ("auto", "xla", f"pallas_{chip.platform}")
    config.check_field("kernel", is_supported, f"one that runs on a {chip.platform.upper()}")
    model.check_field(
        "dtype",
        dtype != jnp.bfloat16 or chip.bfloat16 or chip.platform == "cpu",
        f"auto or float32 on a {chip.kind}, which has no bfloat16",
    )
    if config.kernel == "pallas_gpu":
        config.check_field(
            "kernel", chip.is_hopper, f"auto or xla on a {chip.kind}, which is not Hopper"
        )
        config.check_field("kernel", dtype == jnp.bfloat16, f"auto or xla with model.dtype={dtype}")
    if config.kernel == "pallas_tpu":
        model.check_field(
            "quantization", model.quantization == "none", "none with kernel=pallas_tpu"
        )
    if model.quantization == "fp8" and not hardware.has_fp8():
        logger.warning(f"model.quantization=fp8 is emulated on a {chip.kind}, which is slower.")
    select_attention_backend(model.attention, dtype, model.head_dim, config.seq_len)


def stores_attention_scores(attention: Attention, itemsize: int, chip: hardware.Chip) -> bool:
    """Whether attention materializes its T × T scores, as XLA's does on an accelerator."""
    return chip.platform != "cpu" and (attention == "xla" or itemsize == 4)


def replace_cudnn(config: Config) -> Config:
    model = config.model
    dtype = hardware.resolve_compute_dtype(model.dtype)
    if select_attention_backend(model.attention, dtype, model.head_dim, config.seq_len) != "cudnn":
        return config
    reason = f"jax {jax.__version__} compiles cuDNN attention only for an attached GPU"
    require(model.attention == "auto", f"{reason}. Use jax 0.11, or model.attention=auto.")
    attention: Attention = "pallas_gpu" if hardware.is_hopper() else "xla"
    logger.warning(f"{reason}, so this program has model.attention={attention} instead.")
    return dataclasses.replace(config, model=dataclasses.replace(model, attention=attention))
