"""The device mesh, and the partition rules for parameters and activations."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from jaxmtp.config.schema import MeshConfig
from jaxmtp.platforms.hardware import count_slices

CUSTOM_DRAFTER = "custom_drafter"  # The top-level part of a user's drafter. It is replicated.
# Logical axis -> the mesh axes that shard it. Any other logical axis is replicated.
LOGICAL_AXIS_RULES = {
    "batch": ("data", "fsdp", "expert"),
    "length": ("context",),
    "width": ("fsdp",),  # Activations do not shard their width.
    "heads": ("tensor",),
    "ffn": ("tensor",),
    "vocab": ("tensor",),
    "experts": ("expert",),
    "attention": ("tensor", "context"),  # Attention heads. Each device has the full sequence.
    # Muon's stacks of unsharded matrices.
    "matrices": ("data", "fsdp", "expert", "context", "tensor"),
}
# The last axes of each weight, by its name or, for a kernel, by its module's name.
WEIGHT_AXES = {
    "embedding": ("vocab", "width"),
    "readout": ("vocab", "width"),
    "query": ("width", "heads"),
    "key": ("width", "heads"),
    "value": ("width", "heads"),
    "output": ("heads", "width"),
    "gate": ("width", "ffn"),
    "up": ("width", "ffn"),
    "down": ("ffn", "width"),
    "merge": ("inputs", "width"),
    "markov_embedding": ("vocab", "rank"),
    "markov_readout": ("vocab", "rank"),
    "confidence_weight": (),
    "confidence_bias": (),
    "bias": ("heads",),
    "scale": (),
    "router": (),
    "expert_gate": ("experts", "width", "ffn"),
    "expert_up": ("experts", "width", "ffn"),
    "expert_down": ("experts", "ffn", "width"),
}


def make_mesh(config: MeshConfig, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """Arranges `devices` by their physical topology. Only the data axis crosses slices."""
    devices = devices or jax.devices()
    slice_count = count_slices(devices)
    sizes = config.resolve_sizes(len(devices), slice_count)
    slice_shape = [size // slice_count if axis == "data" else size for axis, size in sizes.items()]
    # Without allow_split_physical_axes, each mesh axis must be a product of whole axes of the TPU
    # torus, which excludes tensor=2 on an 8x8 slice. `jax.make_mesh` sets it only for v5e.
    if slice_count == 1:
        device_array = mesh_utils.create_device_mesh(
            slice_shape, devices, allow_split_physical_axes=True
        )
    else:
        dcn_shape = [slice_count if axis == "data" else 1 for axis in sizes]
        device_array = mesh_utils.create_hybrid_device_mesh(
            slice_shape, dcn_shape, devices, allow_split_physical_axes=True
        )
    return Mesh(device_array, tuple(sizes), (AxisType.Auto,) * len(sizes))


def get_current_mesh() -> Mesh | AbstractMesh:
    """The current mesh, which is abstract when lowering for hardware that is not attached."""
    mesh = jax.sharding.get_mesh()
    return jax.sharding.get_abstract_mesh() if mesh.empty else mesh


def get_mesh_axes(*logical_axes: str | None) -> tuple[str, ...]:
    """The current mesh's axes of size above 1 that shard `logical_axes`. Empty outside a mesh."""
    mesh = jax.sharding.get_abstract_mesh()
    axes = (axis for name in logical_axes for axis in LOGICAL_AXIS_RULES.get(name or "", ()))
    return tuple(axis for axis in axes if axis in mesh.auto_axes and mesh.shape[axis] > 1)


def count_shards(*logical_axes: str) -> int:
    return math.prod(
        jax.sharding.get_abstract_mesh().shape[axis] for axis in get_mesh_axes(*logical_axes)
    )


def round_up_to_shards(head_count: int, logical_axis: str) -> int:
    """The smallest multiple of `head_count` that `logical_axis` shards evenly."""
    return math.lcm(head_count, count_shards(logical_axis))


def make_partition_spec(*logical_axes: str | None) -> PartitionSpec:
    return PartitionSpec(*(get_mesh_axes(name) or None for name in logical_axes))


def constrain_sharding(array: Array, *logical_axes: str | None) -> Array:
    """Constrains the sharding of `array`'s leading axes."""
    if not get_mesh_axes(*LOGICAL_AXIS_RULES):
        return array
    return jax.lax.with_sharding_constraint(array, make_partition_spec(*logical_axes))


def maybe_shard_map[F: Callable[..., Any]](function: F, in_specs: Any, out_specs: Any) -> F:
    """Wraps `function` in `shard_map` if the current mesh has more than one device."""
    if not get_mesh_axes(*LOGICAL_AXIS_RULES):
        return function
    # Pallas kernels do not declare their varying mesh axes, so `check_vma` must be off.
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def get_path_names(path: jax.tree_util.KeyPath) -> list[str]:
    return jax.tree_util.keystr(path, simple=True, separator="/").split("/")


def get_logical_axes(path: jax.tree_util.KeyPath) -> tuple[str, ...]:
    names = get_path_names(path)
    if CUSTOM_DRAFTER in names:
        return ()
    name = names[-2] if names[-1] == "kernel" and len(names) > 1 else names[-1]
    if name not in WEIGHT_AXES:
        raise KeyError(f"The parameter {'/'.join(names)} has no partition rule in WEIGHT_AXES.")
    return WEIGHT_AXES[name]


def _get_leaf_axes(path: jax.tree_util.KeyPath, leaf: Array) -> tuple[str | None, ...]:
    axes = get_logical_axes(path) if leaf.ndim else ()  # Optimizers have scalar counters.
    return *[None] * (leaf.ndim - len(axes)), *axes


def constrain_params(params: PyTree[Array]) -> PyTree[Array]:
    return jax.tree.map_with_path(
        lambda path, leaf: constrain_sharding(leaf, *_get_leaf_axes(path, leaf)), params
    )


def add_shardings(tree: PyTree) -> PyTree[jax.ShapeDtypeStruct]:
    """Adds shardings to the shapes of parameters.

    Outside a mesh, every array is on the first device.
    """
    mesh = get_current_mesh()

    def add_sharding(path: jax.tree_util.KeyPath, leaf: Array) -> jax.ShapeDtypeStruct:
        axes = _get_leaf_axes(path, leaf)
        leaf_sharding = (
            jax.sharding.make_single_device_sharding(jax.local_devices()[0])
            if mesh.empty
            else NamedSharding(mesh, make_partition_spec(*axes))
        )
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf_sharding)

    return jax.tree.map_with_path(add_sharding, tree)


def mirror_shardings(state: PyTree, params: PyTree) -> PyTree[jax.ShapeDtypeStruct]:
    """Shards each array of any optimizer's `state` as the parameter with its name and shape.

    Other arrays, such as factored moments, are replicated.
    """
    by_path = dict(jax.tree.leaves_with_path(params))
    replicated = add_shardings(jax.ShapeDtypeStruct((), "int32")).sharding

    def add_sharding(path: jax.tree_util.KeyPath, leaf: Array) -> jax.ShapeDtypeStruct:
        param = next((by_path[path[i:]] for i in range(len(path)) if path[i:] in by_path), None)
        is_mirror = param is not None and param.shape == leaf.shape
        leaf_sharding = param.sharding if param is not None and is_mirror else replicated
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf_sharding)

    return jax.tree.map_with_path(add_sharding, state)


def get_shardings(shapes: PyTree[jax.ShapeDtypeStruct]) -> PyTree[jax.sharding.Sharding]:
    return jax.tree.map(lambda shape: shape.sharding, shapes)
