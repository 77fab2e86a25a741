"""Tests for `align_states`, and for the example in docs/own_model.md."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxmtp
from tests.helpers import ROOT
from tests.test_docs import extract_code_blocks

HEAD_WEIGHT = 0.5
# Includes documents shorter than the depth, a repeated id, and a boundary at the last label.
SEGMENT_IDS = np.array([[0] * 6 + [1] + [2] * 2 + [0] * 8, [5] * 16 + [6]])


def compute_explicit_kl_loss(model, tokens):
    """Soft-MTP from logits and unshifted states, with no jaxmtp code.

    A head's state has the gradient of KL(trunk ‖ head), and the readout that of cross-entropy.
    """
    stop_gradient = jax.lax.stop_gradient
    states = model(tokens[:, :-1], SEGMENT_IDS[:, :-1])
    kernel = model.lm_head.kernel[...]
    loss = 0
    for depth, state in enumerate(states):
        sources = [
            (row, t)
            for row, ids in enumerate(SEGMENT_IDS)
            for t in range(len(ids) - depth - 1)
            if len(set(ids[t : t + depth + 2])) == 1
        ]
        rows, positions = np.array(sources).T
        state = state[rows, positions]
        log_probs = jax.nn.log_softmax((stop_gradient(state) if depth else state) @ kernel)
        cross_entropy = -log_probs[np.arange(len(rows)), tokens[rows, positions + depth + 1]].mean()
        if not depth:
            loss += cross_entropy
            continue
        log_q = stop_gradient(jax.nn.log_softmax(states[0][rows, positions + depth] @ kernel))
        log_p = jax.nn.log_softmax(state @ stop_gradient(kernel))
        kl = (jnp.exp(log_q) * (log_q - log_p)).sum(-1).mean()
        loss += HEAD_WEIGHT / (len(states) - 1) * (cross_entropy + kl)
    return loss


def test_example_gradient_equals_explicit_kl_on_unshifted_states():
    model_code, loss_code, _ = extract_code_blocks(ROOT / "docs/own_model.md", "python")
    example = {"__name__": "example"}
    exec(model_code + loss_code, example)
    rng = np.random.default_rng(0)
    graph, shapes = nnx.split(nnx.eval_shape(lambda: example["Transformer"](nnx.Rngs(0))))
    params = jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype(np.float32), shapes)
    tokens = rng.integers(example["VOCAB_SIZE"], size=SEGMENT_IDS.shape)

    def compute_gradients(loss_function):
        return jax.jit(jax.grad(lambda params: loss_function(nnx.merge(graph, params))))(params)

    actual = compute_gradients(lambda model: example["compute_loss"](model, tokens, SEGMENT_IDS)[0])
    expected = compute_gradients(lambda model: compute_explicit_kl_loss(model, tokens))
    for (path, leaf), expected_leaf in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        scale = np.abs(expected_leaf).max()
        assert scale > 0, path
        np.testing.assert_allclose(leaf, expected_leaf, 0, 1e-4 * scale, err_msg=str(path))


@pytest.mark.parametrize("container", [list, np.array])
def test_align_states_shifts_within_documents_and_discards_the_rest(container):
    trunk = [1, 2, 3, 4, 5]
    head = [11, 12, np.nan, 14, np.nan]
    states = container(np.array([trunk, head], np.float32)[:, None, :, None])
    aligned = jax.jit(jaxmtp.align_states)(states, np.array([[7, 7, 7, 3, 3]]))
    np.testing.assert_array_equal(np.squeeze(aligned), [trunk, [0, 11, 12, 0, 14]])


@pytest.mark.parametrize(
    ("states", "segment_ids", "message"),
    [
        ([], None, "one .B, T, D. array per depth"),
        (np.zeros((2, 5, 4)), None, "one .B, T, D. array per depth"),
        ([np.zeros((2, 5, 4)), np.zeros((2, 4, 4))], None, "all of one shape"),
        (np.zeros((2, 1, 5, 4)), np.zeros((1, 6), int), r"segment_ids of shape \(1, 5\)"),
    ],
)
def test_align_states_rejects_invalid_shapes(states, segment_ids, message):
    with pytest.raises(jaxmtp.UserError, match=message):
        jaxmtp.align_states(states, segment_ids)
