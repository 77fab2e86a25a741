"""The block drafter from its equations: stored parameters, one block at a time, and no cache."""

import jax
import jax.numpy as jnp
import numpy as np


def normalize(x, params, config):
    return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + config.norm_epsilon) * params["scale"]


def rotate(heads, positions, config):
    half = config.head_dim // 2
    angles = positions[:, None, None] * config.rope_base ** (-np.arange(half) / half)
    pairs = (heads[..., :half] + 1j * heads[..., half:]) * jnp.exp(1j * angles)
    return jnp.concatenate([pairs.real, pairs.imag], -1)


def apply_layer(config, params, x, positions, context, mask):
    """The rows `x` attend to `context`, which starts at position 0, and then to themselves."""
    normalized = normalize(x, params["attention_norm"], config)
    sources = jnp.concatenate([context, normalized])
    query, key, value = (
        (inputs @ params[name]["kernel"]).reshape(len(inputs), -1, config.head_dim)
        for name, inputs in (("query", normalized), ("key", sources), ("value", sources))
    )
    if "query_norm" in params:
        query = normalize(query, params["query_norm"], config)
        key = normalize(key, params["key_norm"], config)
    query = rotate(query, positions, config)
    key = rotate(key, jnp.concatenate([jnp.arange(len(context)), positions]), config)
    key, value = (array.repeat(query.shape[1] // array.shape[1], 1) for array in (key, value))
    scores = jnp.einsum("qhd,khd->hqk", query, key) / config.head_dim**0.5
    probs = jax.nn.softmax(jnp.where(mask, scores, -jnp.inf))
    x += jnp.einsum("hqk,khd->qhd", probs, value).reshape(len(x), -1) @ params["output"]["kernel"]
    normalized = normalize(x, params["ffn_norm"], config)
    gate, up = (normalized @ params[name]["kernel"] for name in ("gate", "up"))
    return x + (jax.nn.silu(gate) * up) @ params["down"]["kernel"]


def run_trunk(config, params, tokens):
    """Returns one document's logits, and the drafter's context."""
    x = params["embedding"][tokens]
    outputs = []
    for index in range(config.layers):
        layer = jax.tree.map(lambda stack, index=index: stack[index], params["blocks"])
        x = apply_layer(config, layer, x, jnp.arange(len(x)), x[:0], np.tri(len(x), dtype=bool))
        outputs.append(x)
    drafter = params["drafter"]
    taps = jnp.concatenate([outputs[index] for index in config.drafter.target_layers], -1)
    context = normalize(taps @ drafter["merge"]["kernel"], drafter["context_norm"], config)
    return normalize(x, params["final_norm"], config) @ params["readout"].T, context


def run_block(config, params, context, anchor, anchor_token, depth):
    """Returns the hidden state for each of `depth` drafts after position `anchor`."""
    row_count = depth + (not config.drafter.sample_from_anchor)
    x = params["embedding"][jnp.full(row_count, config.drafter.mask_token).at[0].set(anchor_token)]
    mask = jnp.concatenate([jnp.arange(len(context)) < anchor, jnp.ones(row_count, bool)])
    for index in range(config.drafter.layers):
        layer = params["drafter"][f"layer_{index}"]
        x = apply_layer(config, layer, x, anchor + jnp.arange(row_count), context, mask)
    return normalize(x, params["drafter"]["final_norm"], config)[-depth:]


def apply_heads(params, states, previous_tokens):
    """Returns the drafts' logits and confidence logits."""
    drafter = params["drafter"]
    logits = states @ params["readout"].T
    if "markov_embedding" not in drafter:
        return logits, None
    embedded = drafter["markov_embedding"][previous_tokens]
    confidence = jnp.concatenate([states, embedded], -1) @ drafter["confidence_weight"]
    return logits + embedded @ drafter["markov_readout"].T, confidence + drafter["confidence_bias"]


def compute_loss(config, params, documents, kl_weight=0):
    """With every eligible anchor. A document is its tokens, and which of them are supervised."""
    depth = config.draft_depth
    total = total_weight = 0
    for tokens, is_supervised in documents:
        teacher_logits, context = run_trunk(config, params, tokens)
        anchors = np.flatnonzero(is_supervised[:-1] & is_supervised[1:])
        positions = anchors[:, None] + np.arange(depth)
        states = jax.vmap(run_block, (None, None, None, 0, 0, None))(
            config, params, context, anchors, tokens[anchors], depth
        )
        padded_tokens = np.pad(tokens, (0, depth))
        logits, confidence = apply_heads(params, states, padded_tokens[positions])
        p = jax.nn.softmax(logits)
        q = jax.nn.softmax(teacher_logits)[positions]
        l1 = jnp.abs(p - q).sum(-1)
        label_probs = jnp.take_along_axis(p, padded_tokens[positions + 1, None], -1)[..., 0]
        losses = -0.1 * jnp.log(label_probs) + 0.9 * l1 + kl_weight * (q * jnp.log(q / p)).sum(-1)
        if confidence is not None:
            acceptance = jax.lax.stop_gradient(1 - l1 / 2)
            losses -= acceptance * jax.nn.log_sigmoid(confidence)
            losses -= (1 - acceptance) * jax.nn.log_sigmoid(-confidence)
        weights = np.pad(is_supervised, (0, depth))[positions + 1].cumprod(-1)
        weights = weights * np.exp(-np.arange(depth) / 4)
        total += (weights * losses).sum()
        total_weight += weights.sum()
    return total / total_weight
