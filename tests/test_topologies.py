"""`make_mesh` on fake devices that have the coordinates of real TPU slices."""

import dataclasses
import itertools

import numpy as np
import pytest

from jaxmtp.config.parsing import resolve_config
from jaxmtp.config.schema import MeshConfig
from jaxmtp.parallel import sharding
from jaxmtp.planning import planner
from jaxmtp.platforms import hardware

# Slice name -> chip counts along x, y and z.
TOPOLOGIES = {
    "v4-8": (2, 2, 1),
    "v4-32": (2, 2, 4),
    "v4-256": (4, 4, 8),
    "v5e-8": (2, 4, 1),
    "v5e-16": (4, 4, 1),
    "v5e-256": (16, 16, 1),
    "v5p-16": (2, 2, 2),
    "v5p-128": (4, 4, 4),
    "v5p-384": (4, 4, 12),
    "v5p-1024": (8, 8, 8),
    "v6e-4": (2, 2, 1),
    "v6e-32": (4, 8, 1),
    "v6e-64": (8, 8, 1),
    "v6e-256": (16, 16, 1),
    "tpu7x-8": (2, 2, 1),
    "tpu7x-32": (2, 2, 4),
    "tpu7x-128": (4, 4, 4),
    "tpu7x-256": (4, 4, 8),
}
EXPLICIT_MESHES = [
    MeshConfig(),
    MeshConfig(tensor=2),
    MeshConfig(context=2),
    MeshConfig(expert=4),
    MeshConfig(context=2, tensor=2),
    MeshConfig(data=-1, fsdp=2, expert=2),
]
LARGE_PRESETS = ["soft_mtp_1b", "mtp_d_2b", "mtp_d_moe"]
PLANNED_DEVICES = ["v4-256", "v5e-256", "v5p-128", "v6e-64", "tpu7x-128", "2xv6e-32"]


@dataclasses.dataclass(frozen=True)
class FakeDevice:
    id: int
    platform: str
    device_kind: str
    slice_index: int
    coords: tuple[int, int, int] = (0, 0, 0)
    core_on_chip: int = 0


def make_tpu_devices(device_spec):
    """Returns fake devices for `device_spec` in `jax.devices()` order: slice, z, y, x, core."""
    slice_name = device_spec.split("x", 1)[1] if device_spec[0].isdigit() else device_spec
    devices = hardware.parse_device_spec(device_spec)
    cores_per_chip = 2 if slice_name.startswith("tpu7x") else 1
    grid_shape = (devices.slices, *reversed(TOPOLOGIES[slice_name]), cores_per_chip)
    return [
        FakeDevice(index, "tpu", devices.chip.kind, slice_index, (x, y, z), core)
        for index, (slice_index, z, y, x, core) in enumerate(
            itertools.product(*map(range, grid_shape))
        )
    ]


def assert_valid_mesh(mesh, devices, expected_sizes):
    assert dict(mesh.shape) == expected_sizes
    assert mesh.auto_axes == mesh.axis_names
    assert sorted(device.id for device in mesh.devices.flat) == list(range(len(devices)))
    # Only the data axis may cross slices.
    assert all(len({device.slice_index for device in row.flat}) == 1 for row in mesh.devices)


@pytest.mark.parametrize("slice_count", [1, 2, 3])
@pytest.mark.parametrize("slice_name", TOPOLOGIES)
def test_make_mesh_builds_explicit_meshes(slice_name, slice_count):
    device_spec = f"{slice_count}x{slice_name}"
    devices = make_tpu_devices(device_spec)
    assert len(devices) == hardware.parse_device_spec(device_spec).count
    for config in EXPLICIT_MESHES:
        mesh = sharding.make_mesh(config, devices)
        assert_valid_mesh(mesh, devices, config.resolve_sizes(len(devices), slice_count))


@pytest.mark.parametrize("preset", LARGE_PRESETS)
@pytest.mark.parametrize(
    "device_spec",
    [
        pytest.param(
            device_spec, marks=() if device_spec in PLANNED_DEVICES else pytest.mark.exhaustive
        )
        for slice_name in TOPOLOGIES
        for device_spec in (slice_name, f"2x{slice_name}")
        if slice_name != "v5p-384"  # The presets' batch sizes are not multiples of 3.
    ],
)
@pytest.mark.slow
def test_make_mesh_builds_proposed_mesh(device_spec, preset):
    axis_sizes = planner.propose_mesh(
        resolve_config(preset), hardware.parse_device_spec(device_spec)
    ).mesh
    devices = make_tpu_devices(device_spec)
    assert_valid_mesh(sharding.make_mesh(MeshConfig(**axis_sizes), devices), devices, axis_sizes)


@pytest.mark.parametrize(
    ("device_spec", "expected_hops"), [("v6e-64", 1), ("2xv5p-128", 1), ("tpu7x-128", 0)]
)
def test_make_mesh_assigns_nearest_devices_to_tensor_axis(device_spec, expected_hops):
    mesh = sharding.make_mesh(MeshConfig(tensor=2), make_tpu_devices(device_spec))
    device_pairs = mesh.devices.reshape(-1, 2)
    hop_counts = {np.abs(np.subtract(a.coords, b.coords)).sum() for a, b in device_pairs}
    assert hop_counts == {expected_hops}


@pytest.mark.parametrize("node_count", [1, 4])
def test_make_mesh_keeps_gpu_model_axes_within_node(node_count):
    devices = [FakeDevice(i, "gpu", "NVIDIA H100", i // 8) for i in range(8 * node_count)]
    config = MeshConfig(tensor=2)
    mesh = sharding.make_mesh(config, devices)
    assert_valid_mesh(mesh, devices, config.resolve_sizes(len(devices), node_count))
