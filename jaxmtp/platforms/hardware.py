"""Device specifications, and queries about the device that code is being traced for."""

import dataclasses
import functools
import math
import re
import resource
import sys
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import psutil

from jaxmtp.config.model import Precision
from jaxmtp.errors import UserError

GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Chip:
    """One JAX device."""

    kind: str  # Words of `jax.Device.device_kind`.
    platform: str
    memory: int
    peak_flops: float | None  # Dense bf16, from the vendor's data sheet.
    link_rate: float = 10e9  # Bytes per second that it sends to its neighbors in one ring.
    bfloat16: bool = True
    compute_capability: tuple[int, int] | None = None  # NVIDIA only, as is `core_count`.
    core_count: int = 0  # Streaming multiprocessors.

    @property
    def memory_bandwidth(self) -> float:
        """Bytes per second, from the maker's data sheet. Infinite for a chip that is not listed."""
        row = _find_chip(self.kind)
        name = next((name for name, chip in CHIPS.items() if chip is row), "")
        return _MEMORY_GB_PER_SECOND.get(name, math.inf) * 1e9

    @property
    def is_hopper(self) -> bool:
        return self.compute_capability == (9, 0)

    @property
    def memory_budget(self) -> float:
        """A step's memory limit in bytes. A CPU's `memory` is the host's total."""
        return (0.5 if self.platform == "cpu" else 0.92) * self.memory

    @property
    def max_run_days(self) -> float:
        """A CPU run that is longer than this is almost certainly a misconfiguration."""
        return 30 if self.platform == "cpu" else math.inf


@dataclasses.dataclass(frozen=True)
class Devices:
    chip: Chip
    count: int
    slices: int = 1

    def __str__(self) -> str:
        return f"{self.count} × {self.chip.kind}"

    def count_per_host(self) -> int:
        """A TPU host has four chips, except that a v5e or v6e slice of eight is one host."""
        per_slice = self.count // self.slices
        if self.chip.platform != "tpu":
            return per_slice
        has_eight = self.chip.kind == "TPU7x" or (per_slice == 8 and "lite" in self.chip.kind)
        return min(per_slice, 8 if has_eight else 4)

    def get_link_rate(self) -> float:
        if self.chip.platform == "gpu" and (self.count > _GPUS_PER_NODE or self.slices > 1):
            return min(self.chip.link_rate, _GPU_NETWORK_RATE)
        return self.chip.link_rate

    def get_peak_flops(self) -> float:
        """The total FLOP/s of all devices, from the data sheet or else measured."""
        if self.chip.peak_flops:
            return self.count * self.chip.peak_flops
        # CPU devices of one host share its cores.
        independent_count = jax.process_count() if self.chip.platform == "cpu" else self.count
        return independent_count * measure_peak_flops(resolve_compute_dtype("auto"))


CHIPS = {
    # The T4 has no bf16 and trains in float32, so its peak is the float32 one.
    "t4": Chip("T4", "gpu", 15 * GIB, 8.1e12, 16e9, False, (7, 5), 40),
    "l4": Chip("L4", "gpu", 22 * GIB, 121e12, 32e9, True, (8, 9), 58),
    "a100": Chip("A100", "gpu", 80 * GIB, 312e12, 300e9, True, (8, 0), 108),
    "a100-40gb": Chip("A100 40GB", "gpu", 40 * GIB, 312e12, 300e9, True, (8, 0), 108),
    "h100": Chip("H100", "gpu", 80 * GIB, 989e12, 450e9, True, (9, 0), 132),
    "h100-pcie": Chip("H100 PCIe", "gpu", 80 * GIB, 756e12, 64e9, True, (9, 0), 114),
    # Its NVLink bridges join only pairs, so a ring runs at the rate of PCIe.
    "h100-nvl": Chip("H100 NVL", "gpu", 93 * GIB, 835e12, 64e9, True, (9, 0), 132),
    "h200": Chip("H200", "gpu", 140 * GIB, 989e12, 450e9, True, (9, 0), 132),
    "b200": Chip("B200", "gpu", 179 * GIB, 2250e12, 900e9, True, (10, 0), 148),
    "rtx-pro-6000": Chip("RTX PRO 6000", "gpu", 95 * GIB, 504e12, 64e9, True, (12, 0), 188),
    "v4": Chip("TPU v4", "tpu", 32 * GIB, 275e12, 90e9),
    "v5e": Chip("TPU v5 lite", "tpu", 16 * GIB, 197e12, 90e9),
    "v5p": Chip("TPU v5", "tpu", 95 * GIB, 459e12, 180e9),
    "v6e": Chip("TPU v6 lite", "tpu", 32 * GIB, 918e12, 180e9),
    # A TPU7x chip is two devices, each with half of its memory, FLOP/s and link bandwidth.
    "tpu7x": Chip("TPU7x", "tpu", 96 * GIB, 2307e12 / 2, 90e9),
}
_MEMORY_GB_PER_SECOND = {
    **{"t4": 320, "l4": 300, "a100": 2039, "a100-40gb": 1555, "h100": 3350, "h100-pcie": 2000},
    **{"h100-nvl": 3900, "h200": 4800, "b200": 7700, "rtx-pro-6000": 1597},
    **{"v4": 1200, "v5e": 819, "v5p": 2765, "v6e": 1640, "tpu7x": 7380 / 2},
}
_GPUS_PER_NODE = 8
_GPU_NETWORK_RATE = 50e9
# Google counts TensorCores: v5p-128 is 64 chips and 64 devices, but tpu7x-128 is 128 devices.
TENSOR_CORES_PER_DEVICE = {"v4": 2, "v5p": 2}
_KIND_ALIASES = {"TPU v5e": "TPU v5 lite", "TPU v5p": "TPU v5", "TPU v6e": "TPU v6 lite"}
# Words of a device kind that denote a slower variant, which must not match the base model's entry.
_VARIANT_WORDS = {"lite", "nvl", "max-q", "mig"}
# JAX reserves this fraction of a GPU's memory unless XLA_PYTHON_CLIENT_MEM_FRACTION is set.
GPU_MEMORY_FRACTION = 0.75


def get_platform() -> str:
    """The current mesh's "cpu", "gpu" or "tpu", so that lowering for offline devices works."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    name = device.platform if device else jax.default_backend()
    return "gpu" if name == "cuda" else name


def get_current_chip() -> Chip:
    """The current mesh's device. One that is not attached is looked up in `CHIPS`."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    if not device or device.device_kind == jax.local_devices()[0].device_kind:
        return get_attached_devices().chip
    chip = _find_chip(device.device_kind)
    if chip is None:
        return Chip(
            device.device_kind,
            get_platform(),
            get_host_memory(),
            None,
            bfloat16=get_platform() != "cpu",
        )
    return _limit_to_usable_memory(chip)


def get_compute_capability() -> tuple[int, int] | None:
    return get_current_chip().compute_capability


def is_hopper() -> bool:
    return get_compute_capability() == (9, 0)


def get_core_count() -> int:
    return get_current_chip().core_count


def has_bfloat16() -> bool:
    """Whether bf16 matmuls are native: on TPUs, and on GPUs from Ampere on."""
    return get_current_chip().bfloat16


def has_fp8() -> bool:
    """Whether XLA runs FP8 matmuls natively: on NVIDIA GPUs from Ada on."""
    return (get_compute_capability() or (0, 0)) >= (8, 9)


def resolve_compute_dtype(precision: Precision) -> jnp.dtype:
    if precision == "auto":
        precision = "bfloat16" if has_bfloat16() else "float32"
    return jnp.dtype(precision)


def parse_device_spec(name: str) -> Devices:
    """Parses `[SLICES x]CHIP[-COUNT]`, as in "h100", "v6e-64" or "2xv6e-64".

    COUNT is per TPU slice or GPU node. The chip's memory is the part that JAX would use.
    """
    pattern = rf"(?:([1-9]\d*)x)?({'|'.join(CHIPS)})(?:-([1-9]\d*))?"
    if not (match := re.fullmatch(pattern, name.lower())):
        raise UserError(
            f"Unknown device {name!r}. Use one of {', '.join(CHIPS)}, with an optional count, as "
            "in v6e-64, and an optional number of slices or nodes, as in 2xv6e-64."
        )
    chip = CHIPS[match[2]]
    slice_count = int(match[1] or 1)
    device_count = slice_count * max(
        1, int(match[3] or 1) // TENSOR_CORES_PER_DEVICE.get(match[2], 1)
    )
    if chip.platform == "gpu" and not match[1] and device_count > _GPUS_PER_NODE:
        # JAX reports each node as a slice, and `mesh.data` must span the slices.
        slice_count = device_count // math.gcd(device_count, _GPUS_PER_NODE)
    return Devices(_limit_to_usable_memory(chip), device_count, slice_count)


def _limit_to_usable_memory(chip: Chip) -> Chip:
    fraction = GPU_MEMORY_FRACTION if chip.platform == "gpu" else 1
    return dataclasses.replace(chip, memory=int(chip.memory * fraction))


def get_attached_devices() -> Devices:
    device = jax.local_devices()[0]
    stats = device.memory_stats() or {}
    memory = stats.get("bytes_limit") or get_host_memory() // jax.local_device_count()
    known_chip = _find_chip(device.device_kind) or Chip(
        device.device_kind, device.platform, memory, None
    )
    chip = dataclasses.replace(
        known_chip, kind=device.device_kind, memory=memory, bfloat16=device.platform != "cpu"
    )
    if version := re.fullmatch(r"(\d+)\.(\d+)", getattr(device, "compute_capability", "")):
        chip = dataclasses.replace(
            chip,
            bfloat16=int(version[1]) >= 8,
            compute_capability=(int(version[1]), int(version[2])),
            core_count=getattr(device, "core_count", chip.core_count),
        )
    return Devices(chip, jax.device_count(), count_slices(jax.devices()))


def count_slices(devices: Sequence[jax.Device]) -> int:
    """Groups of devices with fast links among them: TPU slices, or GPUs' NVLink domains."""
    return len({getattr(device, "slice_index", 0) for device in devices})


def _find_chip(device_kind: str) -> Chip | None:
    """The most specific chip whose words all occur in `device_kind`: "L40S" does not match "L4"."""

    def split_words(kind: str) -> set[str]:
        return set(re.findall(r"max-q|\w+", _KIND_ALIASES.get(kind, kind).lower()))

    words = split_words(device_kind)
    matches = [c for c in CHIPS.values() if words & _VARIANT_WORDS <= split_words(c.kind) <= words]
    return max(matches, key=lambda chip: len(chip.kind), default=None)


def format_gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB"


def get_host_memory() -> int:
    """Bytes of RAM, or the container's limit where that is lower."""
    limit_file = Path("/sys/fs/cgroup/memory.max")
    limit = limit_file.read_text().strip() if limit_file.exists() else "max"
    total = psutil.virtual_memory().total
    return min(total, int(limit)) if limit.isdigit() else total


def get_free_memory(device: jax.Device) -> int:
    """The bytes that JAX can still allocate on `device`."""
    if stats := device.memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    unused_bytes = get_host_memory() - psutil.Process().memory_info().rss
    return min(unused_bytes, psutil.virtual_memory().available)


def get_peak_memory() -> int:
    """The most bytes that any local device has held or, on a CPU, the process's peak RSS."""
    all_stats = list(filter(None, (device.memory_stats() for device in jax.local_devices())))
    if all_stats:
        return max(stats["peak_bytes_in_use"] for stats in all_stats)
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


@functools.cache
def measure_peak_flops(dtype: jnp.dtype, cpu_size: int = 1024) -> float:
    """One device's FLOP/s on a square matmul, used as the peak of a chip that has no data sheet."""
    size = cpu_size if jax.default_backend() == "cpu" else 8192
    with jax.set_mesh(None):
        matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
        return 2 * size**3 / measure_min_seconds(lambda: matrix @ matrix)


def measure_min_seconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(lambda: jax.block_until_ready(call()), repeat=5, number=1))
