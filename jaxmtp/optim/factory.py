"""Creates the optimizer that a config describes."""

import functools
import re
from typing import Any

import jax
import optax
from jaxtyping import PyTree

from jaxmtp.config.schema import Config
from jaxmtp.config.user_code import import_reference, select_keywords
from jaxmtp.optim.muon import muon
from jaxmtp.optim.schedules import compute_learning_rate
from jaxmtp.parallel import sharding

# By the last name in a parameter's path: whether it gets Muon and weight decay.
_IS_HIDDEN_MATRIX = {
    **dict.fromkeys(("kernel", "expert_gate", "expert_up", "expert_down"), True),
    **dict.fromkeys(("embedding", "readout", "router", "scale", "bias"), False),
    **dict.fromkeys(("markov_embedding", "markov_readout"), False),
    **dict.fromkeys(("confidence_weight", "confidence_bias"), False),
}


def make_optimizer(config: Config) -> optax.GradientTransformation:
    """A built-in optimizer's updates are for a learning rate of 1, and a custom one's are final."""
    optimizer_config = config.optimizer
    if reference := optimizer_config.optimizer_fn:
        function = import_reference(reference, "optimizer.optimizer_fn")
        keywords = select_keywords(function, {}, {"config": config, "custom": config.custom})
        return function(functools.partial(compute_learning_rate, config), **keywords)
    shared_options: dict[str, Any] = {
        "weight_decay": optimizer_config.weight_decay,
        "b1": optimizer_config.b1,
        "b2": optimizer_config.b2,
    }
    if optimizer_config.name == "adamw":
        return optax.adamw(1.0, mask=get_muon_mask, **shared_options)
    return muon(
        1.0,
        momentum=optimizer_config.momentum,
        coefficients=optimizer_config.coefficients,
        use_muon=get_muon_mask,
        **shared_options,
    )


def get_muon_mask(params: PyTree) -> PyTree[bool]:
    """Which of a jaxmtp model's parameters are hidden matrices. Raises on an unknown name."""

    def is_hidden_matrix(path: jax.tree_util.KeyPath, leaf: Any) -> bool:
        names = sharding.get_path_names(path)
        if sharding.CUSTOM_DRAFTER in names:
            return leaf.ndim >= 2 and not re.search("embed|readout|bias|scale", "/".join(names))
        if names[-1] not in _IS_HIDDEN_MATRIX:
            raise KeyError(f"The parameter {'/'.join(names)} has no optimizer role.")
        return _IS_HIDDEN_MATRIX[names[-1]]

    return jax.tree.map_with_path(is_hidden_matrix, params)
