"""Casts and transposes weights on the host, minimizing page faults and cache misses."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jax.typing import DTypeLike

_ALIGNMENT = 64  # A CPU device adopts a buffer with this alignment, and copies any other.
_BLOCK_WIDTH = 16
_CACHED_BYTES = 2**19
_MAX_THREADS = 8


def stack_arrays(
    read: Callable[[int], np.ndarray], shape: tuple[int, ...], dtype: DTypeLike
) -> np.ndarray:
    """Stacks `read(0)`, `read(1)` and so on, with at most one per thread in memory."""
    stacked = _allocate_aligned(math.prod(shape), dtype).reshape(shape)
    _map_parallel(lambda n: _copy_blocked(stacked[n], read(n)), range(shape[0]))
    return stacked


def make_contiguous(arrays: Sequence[np.ndarray], dtype: DTypeLike) -> list[np.ndarray]:
    """The arrays that need a copy share one buffer, which is large enough to get huge pages."""
    results = list(arrays)
    pending = [n for n, a in enumerate(arrays) if a.dtype != dtype or not a.flags.c_contiguous]
    bounds = np.cumsum([0, *(arrays[n].size for n in pending)])
    for n, destination in zip(
        pending, np.split(_allocate_aligned(bounds[-1], dtype), bounds[1:]), strict=False
    ):
        results[n] = destination.reshape(arrays[n].shape)
    _map_parallel(lambda n: _copy_blocked(results[n], arrays[n]), pending)
    return results


def _map_parallel(function: Callable[[int], None], indices: Iterable[int]) -> None:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        list(pool.map(function, indices))


def _allocate_aligned(size: int, dtype: DTypeLike) -> np.ndarray:
    length = size * np.dtype(dtype).itemsize
    buffer = np.empty(length + _ALIGNMENT, np.uint8)
    return buffer[-buffer.ctypes.data % _ALIGNMENT :][:length].view(dtype)


def _copy_blocked(target: np.ndarray, source: np.ndarray) -> None:
    """Copies a transposed source in column blocks, so that the rows being read stay in the CPU
    cache.
    """
    width = source.shape[-1]
    block_width = (
        width if source.flags.c_contiguous or source.nbytes <= _CACHED_BYTES else _BLOCK_WIDTH
    )
    for start in range(0, width, block_width):
        target[..., start : start + block_width] = source[..., start : start + block_width]
