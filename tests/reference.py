"""The objectives from their definitions: full logits, a sort for top-N, and no rerouting."""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.nn import log_softmax, softmax


def compute_cross_entropy(logits, labels):
    return -jnp.take_along_axis(log_softmax(logits), labels[..., None], axis=-1)[..., 0]


def compute_kl(teacher, student):
    return (softmax(teacher) * (log_softmax(teacher) - log_softmax(student))).sum(-1)


def compute_acceptance(teacher, student):
    return jnp.minimum(softmax(teacher), softmax(student)).sum(-1)


DIVERGENCES = {
    "kl": compute_kl,
    "reverse_kl": lambda q, p: compute_kl(p, q),
    "hybrid_kl": lambda q, p: (compute_kl(q, p) + compute_kl(p, q)) / 2,
    "tv": lambda q, p: 1 - compute_acceptance(q, p),
    "log_acceptance": lambda q, p: -jnp.log(compute_acceptance(q, p)),
}


def compute_loss(states, readout, labels, mask, objective, weight_factor=1.0, residual_factor=1.0):
    def compute_masked_mean(values, k):
        return (values * mask[k]).sum() / jnp.maximum(mask[k].sum(), 1)

    logits = states @ readout.T
    depth = len(states) - 1
    total = compute_masked_mean(compute_cross_entropy(logits[0], labels), 0)
    if objective.name == "ntp":
        return total
    depth_weights = objective.depth_weights or (1,) * depth
    for k in range(1, depth + 1):
        depth_fraction = weight_factor * depth_weights[k - 1] / sum(depth_weights)
        teacher = logits[:k].mean(0) if objective.teacher == "ensemble" else logits[0]
        teacher = teacher if objective.teacher == "attached" else stop_gradient(teacher)
        student = logits[k]
        cross_entropy_term = compute_cross_entropy(logits[k], labels)
        if objective.name == "mtp":
            term = objective.weight * cross_entropy_term
        elif objective.name == "kl_mtp":
            term = objective.weight * DIVERGENCES[objective.divergence](teacher, student)
        elif objective.name == "soft_mtp":
            # Cross-entropy into the readout, and a mix of it and KL into the state.
            residual_fraction = (
                residual_factor * objective.residuals[(k - 1) % len(objective.residuals)]
            )
            via_state = states[k] @ stop_gradient(readout).T
            mixed = residual_fraction * compute_cross_entropy(via_state, labels) + (
                1 - residual_fraction
            ) * compute_kl(teacher, via_state)
            via_readout = compute_cross_entropy(stop_gradient(states[k]) @ readout.T, labels)
            term = objective.weight * (via_readout + mixed - stop_gradient(mixed))
        else:
            if 0 < objective.top_n < len(readout):
                teacher, top_indices = jax.lax.top_k(teacher, objective.top_n)
                student = jnp.take_along_axis(student, top_indices, axis=-1)
            divergence_term = DIVERGENCES[objective.divergence](teacher, student)
            term = depth * (objective.alpha * cross_entropy_term + objective.beta * divergence_term)
        total += depth_fraction * compute_masked_mean(term, k)
    return total
