"""NVIDIA devices that are not attached, for which XLA can compile but not run."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import jax
from jax.experimental import topologies

from jaxmtp.errors import UserError, require
from jaxmtp.platforms.hardware import Chip, Devices

# The CUDA programming guide's limits: shared memory in KiB and threads, on each multiprocessor.
_MULTIPROCESSOR_LIMITS = {
    (7, 5): (64, 1024),
    (8, 0): (164, 2048),
    (8, 9): (100, 1536),
    (9, 0): (228, 2048),
    (10, 0): (228, 2048),
    (12, 0): (100, 1536),
}
_CUDNN_VERSION = (9, 20)
# From jax 0.12 on, XLA builds cuDNN's attention graphs only with a device attached.
CAN_COMPILE_CUDNN = jax.__version_info__ < (0, 12)


@contextlib.contextmanager
def open_offline_devices(devices: Devices) -> Iterator[list[jax.Device]]:
    """Yields compile-only devices for `devices`, and patches JAX's cuDNN checks to match them."""
    chip = devices.chip
    require(
        chip.platform == "gpu",
        f"--compile needs an NVIDIA --device, not {chip.kind}. "
        "Without --device, it compiles for the attached devices.",
    )
    jax.devices()  # Loads the CUDA plugin.
    try:
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=_describe_target(chip), topology=f"1x1x{devices.count}"
        )
    except (NotImplementedError, jax.errors.JaxRuntimeError) as error:
        raise UserError(
            f"--compile needs the cuda extra: pip install 'jax[cuda13]' ({error})"
        ) from error
    with assume_cudnn(chip):
        yield topology.devices


def assume_cudnn(chip: Chip) -> contextlib.AbstractContextManager[object]:
    """JAX's cuDNN attention queries the attached GPU, and has no public API to override it."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    def compare_capability(version: str) -> int:
        actual = chip.compute_capability or ()
        other = tuple(map(int, version.split(".")))
        return (actual > other) - (actual < other)

    return mock.patch.multiple(
        cudnn,
        check_cudnn_version=lambda: 10_000 * _CUDNN_VERSION[0] + 100 * _CUDNN_VERSION[1],
        check_compute_capability=lambda version: compare_capability(version) >= 0,
        is_cuda_compute_capability_equal=lambda version: compare_capability(version) == 0,
    )


def _describe_target(chip: Chip) -> str:
    """XLA's GpuTargetConfigProto, as text. The rates affect only its fusion cost model."""
    assert chip.compute_capability
    major, minor = chip.compute_capability
    shared_kib, thread_count = _MULTIPROCESSOR_LIMITS[major, minor]
    fields = {
        "core_count": chip.core_count,
        "fpus_per_core": 128 if (major, minor) > (8, 0) else 64,
        "clock_rate_ghz": 1.98,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": thread_count,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "shared_memory_per_block": 48 * 2**10,
        "shared_memory_per_block_optin": (shared_kib - (major >= 8)) * 2**10,
        "shared_memory_per_core": shared_kib * 2**10,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        # XLA rematerializes above this size. `plan` reports a step that does not fit instead.
        "device_memory_size": 2**40,
        "memory_bandwidth": 3_352_320_000_000,
        "l2_cache_size": 50 * 2**20,
        # With older versions, XLA excludes loops and library calls from its CUDA graphs.
        "driver_version": '"13.0.0"',
        "runtime_version": '"13.0.0"',
    }
    return (
        f'platform_name: "CUDA" device_description_str: "NVIDIA {chip.kind}" '
        f"dnn_version_info {{ major: {_CUDNN_VERSION[0]} minor: {_CUDNN_VERSION[1]} }} "
        # Without a runtime version, the compiler silently runs FP8 matmuls in bfloat16.
        "runtime_version { major: 13 } "
        f"gpu_device_info {{ cuda_compute_capability {{ major: {major} minor: {minor} }} "
        + " ".join(f"{name}: {value}" for name, value in fields.items())
        + " }"
    )
