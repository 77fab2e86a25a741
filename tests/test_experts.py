import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice

from jaxmtp.config.model import ExpertsConfig
from jaxmtp.config.schema import MeshConfig
from jaxmtp.model import experts
from jaxmtp.model.experts import Routing, apply_experts, compute_load_balancing_loss
from jaxmtp.ops.grouped_matmul.api import grouped_matmul, select_backend
from jaxmtp.parallel import sharding
from jaxmtp.platforms import hardware
from tests.helpers import assert_close, make_tiny_config
from tests.test_kernels import H100, V6E, output, use_abstract_device, use_interpreter  # noqa: F401

A100 = AbstractDevice("NVIDIA A100-SXM4-80GB", 108, "gpu")
CONFIG = make_tiny_config(experts=ExpertsConfig(count=8, active=2, ffn_width=8))


def assert_matches_ragged_dot(backend, sizes, shape, dtype, tolerance):
    """Compares the output and both gradients. Rows in no group are NaN in both inputs."""
    row_count, input_width, output_width = shape
    rng = np.random.default_rng(0)
    shapes = (
        (row_count, input_width),
        (len(sizes), input_width, output_width),
        (row_count, output_width),
    )
    rows, matrices, cotangent = (jnp.asarray(rng.normal(size=s), dtype) for s in shapes)
    used_row_count = sum(sizes)

    @functools.partial(jax.jit, static_argnums=(0, 1, 2))
    def compute_vjp(matmul, dtype, fill_value):
        def fill_padding(array):
            return array.astype(dtype).at[used_row_count:].set(fill_value)

        multiply = functools.partial(matmul, group_sizes=jnp.array(sizes))
        result, pullback = jax.vjp(multiply, fill_padding(rows), matrices.astype(dtype))
        row_gradient, matrix_gradient = pullback(fill_padding(cotangent))
        return [x.at[used_row_count:].set(0) for x in (result, row_gradient)], matrix_gradient

    def multiply_on_backend(rows, matrices, group_sizes):
        return grouped_matmul(rows, matrices, group_sizes, backend)

    actual = compute_vjp(multiply_on_backend, dtype, np.nan)
    assert_close(actual, compute_vjp(jax.lax.ragged_dot, jnp.float32, 0), tolerance)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("seed", range(5))
def test_grouped_matmul_xla_matches_ragged_dot(seed, platform, monkeypatch):
    monkeypatch.setattr(hardware, "get_platform", lambda: platform)
    rng = np.random.default_rng(seed)
    row_count = int(rng.choice([3, 40, 500]))
    group_count = int(rng.integers(1, 9))
    sizes = rng.multinomial(rng.integers(1, row_count + 1), rng.dirichlet([0.3] * group_count))
    assert_matches_ragged_dot("xla", sizes, (row_count, 5, 7), jnp.float32, 1e-5)


@pytest.mark.parametrize(
    "sizes",
    [(0, 3, 150, 0, 37), (7, 0, 366, 10, 1), (0, 0, 0, 0, 0)],
    ids=["rows_in_no_group", "skewed", "all_empty"],
)
@pytest.mark.parametrize(
    ("backend", "kernel"), [("pallas_gpu", "pallas_gpu"), ("megablox", "pallas_tpu")]
)
def test_grouped_matmul_kernel_matches_ragged_dot(backend, kernel, sizes, output):  # noqa: F811
    # Every GPU kernel gets at least four pipeline steps in one case, so it reuses a buffer.
    with use_interpreter(kernel, output):
        assert_matches_ragged_dot(backend, sizes, (384, 256, 256), jnp.bfloat16, 1e-2)


@pytest.mark.parametrize(
    ("device", "row_count", "width", "dtype", "expected"),
    [
        (H100, 1024, 768, "bfloat16", "pallas_gpu"),
        (V6E, 1024, 768, "bfloat16", "megablox"),
        (A100, 1024, 768, "bfloat16", "xla"),
        (H100, 1024, 768, "float32", "xla"),
        (H100, 8, 768, "bfloat16", "xla"),
        (V6E, 1024, 200, "bfloat16", "xla"),
    ],
)
def test_select_backend_requires_supported_device_and_shape(
    device, row_count, width, dtype, expected
):
    rows = jax.ShapeDtypeStruct((row_count, 1536), dtype)
    matrices = jax.ShapeDtypeStruct((16, 1536, width), dtype)
    with use_abstract_device(device, {"data": 1}):
        assert select_backend(rows, matrices, "pallas_gpu") == expected
        assert select_backend(rows, matrices, "xla") != "pallas_gpu"


def apply_all_experts(weights, x):
    probabilities = jax.nn.softmax(x @ weights["router"])
    routing_weights = jnp.where(
        probabilities >= jnp.sort(probabilities)[..., -2:-1], probabilities, 0
    )
    gate, up = (jnp.einsum("btd,edf->btef", x, weights[f"expert_{n}"]) for n in ("gate", "up"))
    outputs = jnp.einsum("btef,efd->bted", jax.nn.silu(gate) * up, weights["expert_down"])
    return (routing_weights[..., None] * outputs).sum(2) / routing_weights.sum(-1, keepdims=True)


def multiply_with_nan_padding(rows, matrices, sizes, _backend):
    """`grouped_matmul` with NaN wherever its output and gradient are undefined."""

    def fill_padding(array, sizes):
        return jnp.where(jnp.arange(len(array))[:, None] < sizes.sum(), array, jnp.nan)

    fill_both_passes = jax.custom_vjp(fill_padding)
    fill_both_passes.defvjp(
        lambda array, sizes: (fill_padding(array, sizes), sizes),
        lambda sizes, cotangent: (fill_padding(cotangent, sizes), None),
    )
    return fill_both_passes(grouped_matmul(fill_both_passes(rows, sizes), matrices, sizes), sizes)


@pytest.mark.parametrize("shard_count", [1, 2, 8])
@pytest.mark.parametrize("is_skewed", [False, True])
def test_apply_experts_matches_dense_reference(is_skewed, shard_count, monkeypatch):
    if shard_count > jax.device_count():
        pytest.skip(f"Needs {shard_count} devices.")
    monkeypatch.setattr(experts, "grouped_matmul", multiply_with_nan_padding)
    rng = np.random.default_rng(0)
    shapes = {
        "router": (16, 8),
        "expert_gate": (8, 16, 8),
        "expert_up": (8, 16, 8),
        "expert_down": (8, 8, 16),
    }
    weights = {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    x = rng.normal(size=(8, 13, 16)).astype(np.float32)
    if is_skewed:  # All tokens route to expert 4, exceeding its shard's capacity at shard_count=8.
        x[..., 0] = 3
        weights["router"][0, 4] = 1.5

    def compute_gradients(layer):
        return jax.jit(jax.value_and_grad(lambda *x: jnp.sin(layer(*x)).sum(), (0, 1)))(weights, x)

    mesh = sharding.make_mesh(MeshConfig(expert=shard_count), jax.devices()[:shard_count])
    with jax.set_mesh(mesh):
        actual = compute_gradients(lambda weights, x: apply_experts(CONFIG, weights, x)[0])
    assert_close(actual, compute_gradients(apply_all_experts), 2e-5)


def test_load_balancing_loss_matches_manual_calculation():
    uniform_probs = [[0.5, 0.5], [0.5, 0.5], [1, 0]]
    skewed_probs = [[0.9, 0.1], [0.7, 0.3], [0, 1]]
    masked_probs = [[1, 0]] * 3
    expert_indices = [[[0], [1], [0]], [[0], [0], [1]], [[0]] * 3]
    routing = Routing(
        np.array([[uniform_probs, skewed_probs, masked_probs]]), np.array([expert_indices])
    )
    loss, expert_loads = compute_load_balancing_loss(
        routing, np.array([[1, 1, 0], [1, 1, 0], [0, 0, 0]], bool), sequence_count=2
    )
    assert_close((loss, expert_loads), ((1 + 2 * 0.8) / 2, np.array([[0.75, 0.25]])))
