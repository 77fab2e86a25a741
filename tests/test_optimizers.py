import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmtp
from jaxmtp.config.model import ExpertsConfig
from jaxmtp.config.schema import MeshConfig
from jaxmtp.language_model import get_param_shapes
from jaxmtp.optim import muon as optimizers
from jaxmtp.optim.schedules import compute_learning_rate
from jaxmtp.parallel import sharding
from tests.helpers import assert_close, make_run_config, make_tiny_config


def make_random_tree(shapes, seed):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def run_three_steps(optimizer, shapes, convert_tree=lambda tree: tree):
    params = convert_tree(make_random_tree(shapes, 0))
    optimizer_state = optimizer.init(params)
    compute_updates = jax.jit(optimizer.update)
    for seed in (1, 2, 3):
        updates, optimizer_state = compute_updates(
            convert_tree(make_random_tree(shapes, seed)), optimizer_state, params
        )
        params = optax.apply_updates(params, updates)
    return updates


def test_muon_matches_optax_muon_on_matrices_and_adam_on_other_params():
    matrix_shapes = {"wide": (8, 24), "tall": (24, 8), "square": (12, 12)}
    shapes = matrix_shapes | {"embedding": (30, 8), "scale": (8,)}
    actual = run_three_steps(jaxmtp.muon(0.01, dtype="float32"), shapes)
    # optax bias-corrects the Nesterov term and jaxmtp.muon does not, so the reference runs
    # optax with beta=0 on the uncorrected term from `apply_nesterov`.
    momentum = dict.fromkeys(shapes, 0)

    def apply_nesterov(gradients, _):
        momentum.update({name: 0.95 * momentum[name] + gradients[name] for name in shapes})
        return {name: gradients[name] + 0.95 * momentum[name] for name in shapes}

    optax_muon = optax.contrib.muon(0.01, beta=0, weight_decay=0.1, consistent_rms=0.2)
    with jax.disable_jit():
        muon_updates = run_three_steps(
            optax.chain(optax.stateless(apply_nesterov), optax_muon), shapes
        )
    adam_updates = run_three_steps(optax.adam(0.01, 0.9, 0.95), shapes)
    assert_close(
        actual,
        {name: (muon_updates if name in matrix_shapes else adam_updates)[name] for name in shapes},
        1e-4,
    )


@pytest.mark.parametrize("coefficients_name", optimizers.COEFFICIENTS)
@pytest.mark.parametrize("shape", [(40, 130), (513, 520), (1100, 515)])
def test_newton_schulz_matches_scalar_iteration_on_singular_values(shape, coefficients_name):
    left_vectors, _, right_vectors = np.linalg.svd(
        np.random.default_rng(0).normal(size=shape), False
    )
    singular_values = np.logspace(0, -8, min(shape))
    matrix = (left_vectors * singular_values) @ right_vectors
    singular_values = singular_values / np.linalg.norm(singular_values)
    for a, b, c in (coefficients := optimizers.COEFFICIENTS[coefficients_name]):
        singular_values = a * singular_values + b * singular_values**3 + c * singular_values**5
    result = optimizers.orthogonalize_newton_schulz(
        jax.numpy.asarray(matrix, "float32"), coefficients
    )
    assert np.linalg.norm(result - (left_vectors * singular_values) @ right_vectors, 2) < 1e-3


def test_muon_mask_selects_hidden_kernels():
    mask_leaves = jax.tree.leaves_with_path(
        optimizers.get_hidden_matrix_mask(get_param_shapes(make_tiny_config()))
    )
    muon_layer_names = {
        sharding.get_path_names(path)[-2] for path, uses_muon in mask_leaves if uses_muon
    }
    assert muon_layer_names == {"query", "key", "value", "output", "gate", "up", "down", "merge"}
    assert all(
        uses_muon == (sharding.get_path_names(path)[-1] == "kernel")
        for path, uses_muon in mask_leaves
    )


def make_linen_shapes(apply_layers):
    class Network(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            return apply_layers(nn.Embed(50, 16)(tokens))

    return jax.eval_shape(Network().init, jax.random.key(0), np.zeros((1, 4), np.int32))


class PreNormBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(16)(nn.LayerNorm()(x))


@pytest.mark.parametrize(
    ("apply_layers", "message"),
    [
        (lambda x: nn.MultiHeadDotProductAttention(2)(x), r"key/kernel of shape \(16, 2, 8\)"),
        (lambda x: nn.MultiHeadDotProductAttention(2, name="layers")(x), "stack of matrices"),
        (lambda x: nn.Conv(16, (3,))(x), "Conv_0/kernel"),
        (lambda x: nn.Dense(50)(PreNormBlock()(x)), "params/Dense_0/kernel.*output layer"),
        (lambda x: nn.Dense(3, name="out")(x), "out/kernel.*output layer"),
    ],
)
def test_muon_requires_mask_for_ambiguous_linen_parameters(apply_layers, message):
    shapes = make_linen_shapes(apply_layers)
    with pytest.raises(jaxmtp.UserError, match=f"{message}.*use_muon="):
        jax.eval_shape(jaxmtp.muon(0.01).init, shapes)
    masked_optimizer = jaxmtp.muon(0.01, use_muon=lambda tree: jax.tree.map(lambda _: False, tree))
    assert jax.tree.leaves(jax.eval_shape(masked_optimizer.init, shapes))


def test_infer_muon_mask_rejects_unnamed_nnx_output_layer():
    model = nnx.eval_shape(
        lambda: nnx.Sequential(*(nnx.Linear(4, 4, rngs=nnx.Rngs(0)) for _ in range(2)))
    )
    with pytest.raises(jaxmtp.UserError, match=r"output layer.*use_muon="):
        optimizers.infer_muon_mask(nnx.state(model))


@pytest.mark.parametrize("layer_name", ["lm_head", "head", "logits", "classifier"])
def test_infer_muon_mask_excludes_named_output_layer(layer_name):
    shapes = make_linen_shapes(
        lambda x: nn.Dense(50, name=layer_name)(nn.Dense(16)(PreNormBlock()(x)))
    )
    mask_leaves = jax.tree.leaves_with_path(optimizers.infer_muon_mask(shapes))
    hidden_paths = {
        "/".join(sharding.get_path_names(path)[1:]) for path, is_hidden in mask_leaves if is_hidden
    }
    assert hidden_paths == {"Dense_0/kernel", "PreNormBlock_0/Dense_0/kernel"}


@pytest.mark.parametrize(
    "overrides",
    [
        {"tied_readout": True, "vocab_size": 16, "qkv_bias": True, "qk_norm": True},
        {"experts": ExpertsConfig(count=4, active=2, ffn_width=8)},
    ],
)
def test_infer_muon_mask_selects_model_kernels_for_any_trainable_module(overrides):
    shapes = get_param_shapes(make_tiny_config(depth=1, **overrides))
    for trainable_shapes in (
        shapes,
        *({module_name: shapes[module_name]} for module_name in shapes),
    ):
        for path, is_hidden in jax.tree.leaves_with_path(
            optimizers.infer_muon_mask(trainable_shapes)
        ):
            assert is_hidden == sharding.get_path_names(path)[-1].startswith(("kernel", "expert_"))


def test_muon_updates_match_for_stacked_and_unstacked_layers():
    shapes = {"layers": (3, 16, 8), "other": (8, 16)}
    stacked_updates = run_three_steps(jaxmtp.muon(0.01), shapes)
    unstacked_updates = run_three_steps(
        jaxmtp.muon(0.01), shapes, lambda tree: tree | {"layers": list(tree["layers"])}
    )
    assert_close(
        stacked_updates, unstacked_updates | {"layers": np.stack(unstacked_updates["layers"])}, 1e-4
    )


def test_muon_updates_on_mesh_match_single_device():
    shapes = {"layers": (3, 16, 8), "other": (8, 16), "square": (8, 8)}
    expected = run_three_steps(jaxmtp.muon(0.01), shapes)
    with jax.set_mesh(sharding.make_mesh(MeshConfig())):
        assert_close(run_three_steps(jaxmtp.muon(0.01), shapes), expected, 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("coefficients_name", "min_singular_value", "tolerance"),
    [("paper", 1e-2, 0.35), ("polar_express", 3e-3, 0.2)],
)
def test_newton_schulz_approximates_polar_factor(
    coefficients_name, min_singular_value, tolerance, dtype
):
    left_vectors, _, right_vectors = np.linalg.svd(
        np.random.default_rng(0).normal(size=(16, 40)), full_matrices=False
    )
    matrix = jax.numpy.asarray(
        left_vectors * np.geomspace(min_singular_value, 1, 16) @ right_vectors, dtype
    )
    result = optimizers.orthogonalize_newton_schulz(
        matrix, optimizers.COEFFICIENTS[coefficients_name]
    )
    singular_values = np.diag(left_vectors.T @ np.asarray(result, np.float64) @ right_vectors.T)
    assert abs(singular_values - 1).max() < tolerance


def test_muon_returns_zero_update_for_zero_gradient():
    optimizer = jaxmtp.muon(0.01)
    zeros = {"matrix": np.zeros((4, 4), np.float32)}
    assert not optimizer.update(zeros, optimizer.init(zeros), zeros)[0]["matrix"].any()


def test_learning_rate_matches_warmup_cosine_schedule():
    config = make_run_config({"steps": 300})
    expected_schedule = optax.warmup_cosine_decay_schedule(0, 0.01, 10, 300, 1e-5)
    assert_close(compute_learning_rate(config, np.arange(10)), expected_schedule(np.arange(1, 11)))
    assert_close(
        compute_learning_rate(config, np.arange(10, 300)), expected_schedule(np.arange(10, 300))
    )
