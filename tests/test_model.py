import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxmtp
from jaxmtp.config.model import ExpertsConfig
from jaxmtp.language_model import get_param_shapes
from tests.helpers import (
    assert_close,
    assert_identical,
    compute_relative_error,
    make_random_model,
    make_tiny_config,
)

HEAD_CONFIGS = {
    "sequential": {},
    "pre_norm": {"chaining": "pre_norm"},
    "parallel": {"kind": "parallel"},
    "shared": {"modules": 1},
}
TOKENS = np.random.default_rng(0).integers(37, size=(1, 20))


@pytest.mark.parametrize("head_variant", HEAD_CONFIGS)
def test_model_is_causal_at_each_depth(head_variant):
    model = make_random_model(make_tiny_config(heads=HEAD_CONFIGS[head_variant]))
    changed_position = 9
    changed_tokens = TOKENS.copy()
    changed_tokens[0, changed_position] = (changed_tokens[0, changed_position] + 1) % 37
    is_affected = np.asarray(model(TOKENS) != model(changed_tokens)).any(-1)[:, 0]
    for depth in range(4):
        first_affected_position = changed_position + (depth if head_variant == "parallel" else 0)
        assert is_affected[depth].tolist() == [
            position >= first_affected_position for position in range(20)
        ]


@jax.jit
def compute_loss_and_gradients(model, inputs, labels, loss_mask, segment_ids, target_counts):
    def compute_loss(model):
        mask = jaxmtp.depth_mask(loss_mask, 3, segment_ids)
        hidden_states = model(inputs, segment_ids)
        objective = jaxmtp.Objective()
        return jaxmtp.mtp_loss(
            hidden_states, model.readout, labels, mask, objective, counts=target_counts
        )[0]

    return jax.value_and_grad(compute_loss)(model)


@pytest.mark.parametrize("head_variant", ["sequential", "parallel"])
def test_model_packed_documents_match_unpacked_documents(head_variant):
    model = make_random_model(make_tiny_config(heads=HEAD_CONFIGS[head_variant]))
    document_lengths = [1, 2, 3, 4, 9]
    inputs = TOKENS[:, :-1]
    labels = TOKENS[:, 1:]
    segment_ids = np.repeat(np.arange(5), document_lengths)[None]
    target_counts = np.array([19, 14, 10, 7])

    def compute_packed(segment_ids):
        return compute_loss_and_gradients(
            model, inputs, labels, segment_ids > -9, segment_ids, target_counts
        )

    # Each document starts at position 0 of a separate row; the remaining positions are masked.
    document_offsets = np.cumsum([0, *document_lengths[:-1]])
    rows = [
        np.stack([np.roll(token_ids[0], -start) for start in document_offsets])
        for token_ids in (inputs, labels)
    ]
    unpacked_result = compute_loss_and_gradients(
        model, *rows, np.arange(19) < np.c_[document_lengths], None, target_counts
    )
    assert_close(compute_packed(segment_ids), unpacked_result, 2e-5)
    assert_identical(
        compute_packed(np.array([7, 0, 7, -3, 1000])[segment_ids]), compute_packed(segment_ids)
    )


def test_model_loss_and_gradients_ignore_padding_tokens():
    model = make_random_model(make_tiny_config())
    loss_mask = np.arange(19)[None] < 12
    padded_tokens = np.where(np.arange(20) <= 12, TOKENS, 36 - TOKENS)
    results = (
        compute_loss_and_gradients(
            model, token_ids[:, :-1], token_ids[:, 1:], loss_mask, None, None
        )
        for token_ids in (TOKENS, padded_tokens)
    )
    assert_identical(*results)


def test_model_gradient_propagates_to_earlier_mtp_modules():
    model = make_random_model(make_tiny_config())
    grads = jax.jit(jax.grad(lambda model: model(TOKENS)[2].sum()))(model).params
    modules_with_gradient = {
        module_name
        for module_name in grads
        if all(leaf.any() for leaf in jax.tree.leaves(grads[module_name]))
    }
    assert modules_with_gradient == {"embedding", "blocks", "final_norm", "head_1", "head_2"}


def test_model_shared_heads_match_cyclic_copies():
    shared_model = make_random_model(make_tiny_config(heads={"modules": 2}))
    unshared_model = jaxmtp.Model(
        shared_model.params | {"head_3": shared_model.params["head_1"]}, make_tiny_config()
    )
    assert_close(shared_model(TOKENS), unshared_model(TOKENS))


def test_model_pre_norm_heads_ignore_final_norm_scale():
    for chaining, depends_on_scale in [("pre_norm", False), ("post_norm", True)]:
        model = make_random_model(make_tiny_config(heads={"chaining": chaining}))
        unit_scale_model = model.replace(
            params=model.params | {"final_norm": {"scale": jnp.ones(16)}}
        )
        assert bool((model(TOKENS)[1:] != unit_scale_model(TOKENS)[1:]).any()) == depends_on_scale


def test_model_tied_readout_aliases_embedding():
    model = make_random_model(make_tiny_config(tied_readout=True))
    assert "readout" not in model.params
    assert model.readout is model.params["embedding"]


def lower_gradient(config):
    def compute_gradient(params):
        return jax.grad(lambda params: (jaxmtp.Model(params, config)(TOKENS) ** 3).sum())(params)

    return jax.jit(compute_gradient).lower(get_param_shapes(config))


@pytest.mark.slow
def test_remat_reduces_memory_and_preserves_gradients():
    # Only MoE layers have intermediates that remat="elementwise" recomputes.
    overrides = {"depth": 1, "layers": 6, "experts": ExpertsConfig(4, 2, 24)}
    params = make_random_model(make_tiny_config(**overrides)).params
    executables = [
        lower_gradient(make_tiny_config(**overrides, remat=remat)).compile()
        for remat in ("none", "elementwise", "full")
    ]
    temp_bytes = [executable.memory_analysis().temp_size_in_bytes for executable in executables]
    assert temp_bytes[0] > temp_bytes[1] > temp_bytes[2]
    for executable in executables[1:]:
        assert_close(executable(params), executables[0](params), 1e-4)


@pytest.mark.parametrize("overrides", [{}, {"qk_norm": True, "experts": ExpertsConfig(4, 2, 24)}])
def test_scanned_layers_do_not_save_cast_weights(overrides):
    config = make_tiny_config(depth=0, layers=7, dtype="bfloat16", **overrides)
    params = get_param_shapes(config)
    pullback = jax.eval_shape(
        lambda params: jax.vjp(lambda p: jaxmtp.Model(p, config)(TOKENS), params)[1], params
    )
    seq_len = TOKENS.shape[1]
    stacked_residuals = [leaf for leaf in jax.tree.leaves(pullback) if leaf.shape[:1] == (7,)]
    param_signatures = {(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(params)}
    assert any(seq_len in leaf.shape for leaf in stacked_residuals)
    assert all(
        seq_len in leaf.shape or (leaf.shape, leaf.dtype) in param_signatures
        for leaf in stacked_residuals
    )


def test_model_hessian_vector_product_matches_finite_differences():
    model = make_random_model(make_tiny_config(depth=1, layers=1))
    direction = make_random_model(model.config, seed=1)
    compute_gradient = jax.jit(jax.grad(lambda model: jnp.sin(model(TOKENS)).sum()))
    grads_plus, grads_minus = (
        compute_gradient(optax.tree.add_scale(model, step_size, direction))
        for step_size in (1e-3, -1e-3)
    )
    expected = optax.tree.scale(500, optax.tree.sub(grads_plus, grads_minus))
    assert_close(jax.jvp(compute_gradient, (model,), (direction,))[1], expected, 1e-2)


def test_model_hlo_size_is_independent_of_layer_count():
    shallow_line_count, deep_line_count = (
        lower_gradient(make_tiny_config(layers=layer_count)).as_text().count("\n")
        for layer_count in (3, 48)
    )
    assert shallow_line_count == deep_line_count


def test_model_computes_in_bfloat16_with_float32_params():
    float32_model = jaxmtp.Model.create(make_tiny_config())
    bfloat16_model = float32_model.replace(
        config=dataclasses.replace(float32_model.config, dtype="bfloat16")
    )
    assert bfloat16_model(TOKENS).dtype == jnp.bfloat16
    assert {weight.dtype for weight in jax.tree.leaves(bfloat16_model)} == {jnp.dtype("float32")}
    assert compute_relative_error(bfloat16_model(TOKENS), float32_model(TOKENS)) < 0.03


def test_model_create_initializes_trunk_independently_of_mtp_depth():
    trunk_params, mtp_params = (
        jaxmtp.Model.create(make_tiny_config(depth), seed=5).params for depth in (0, 3)
    )
    assert_identical(
        trunk_params, {module_name: mtp_params[module_name] for module_name in trunk_params}
    )


@pytest.mark.parametrize(
    ("inputs", "message"), [([[37]], "vocab_size"), ([[-1]], "vocab_size"), ([1, 2], "batch")]
)
def test_model_rejects_invalid_inputs(inputs, message):
    with pytest.raises(jaxmtp.UserError, match=message):
        make_random_model(make_tiny_config())(inputs)
