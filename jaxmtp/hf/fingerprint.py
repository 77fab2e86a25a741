"""Identifies a drafter's target by a sample of its weights, in whichever dtype they are loaded."""

import hashlib
from collections.abc import Callable
from typing import Any, TypedDict

import numpy as np

from jaxmtp.config.model import ModelConfig

# Takes a parameter's dotted name and an index of its first axis. "blocks" takes one layer's index.
type SliceReader = Callable[[str, int | slice], np.ndarray]

_SAMPLE_ROW_COUNT = 512
_NORM_TOLERANCE = 2**-7  # Rounding to bfloat16 changes a value by at most 2**-8 of itself.


class Fingerprint(TypedDict):
    signs: str  # A digest. Rounding keeps every sign bit, and fine-tuning flips some.
    norms: list[float]


def compute_fingerprint(config: ModelConfig, read_slice: SliceReader) -> Fingerprint:
    """Samples attention too, because a merged LoRA leaves the embedding and the norms unchanged."""
    rows = slice(0, min(_SAMPLE_ROW_COUNT, config.vocab_size))
    samples = [
        read_slice("embedding", rows),
        read_slice(get_readout_name(config), rows),
        read_slice("final_norm.scale", slice(None)),
        *(read_slice("blocks.value.kernel", index) for index in (0, config.layers - 1)),
    ]
    samples = [np.asarray(sample, np.float64).ravel() for sample in samples]
    signs = np.packbits(np.signbit(np.concatenate(samples)))
    return Fingerprint(
        signs=hashlib.sha256(signs.tobytes()).hexdigest()[:16],
        norms=[float(f"{np.linalg.norm(sample):.5g}") for sample in samples],
    )


def is_same_fingerprint(actual: Fingerprint, stored: Any) -> bool:
    """`stored` is any JSON value."""
    try:
        are_norms_close = np.allclose(actual["norms"], stored["norms"], _NORM_TOLERANCE, atol=0)
        return are_norms_close and actual["signs"] == stored["signs"]
    except (KeyError, TypeError, ValueError):
        return False


def get_readout_name(config: ModelConfig) -> str:
    return "embedding" if config.tied_readout else "readout"
