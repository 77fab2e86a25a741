"""The metrics that a run with a frozen trunk displays, since its next-token loss cannot change."""

import numpy as np

from jaxmtp.runs.metrics_log import MetricsRecord


def format_head_loss(record: MetricsRecord) -> str:
    """The heads' cross-entropy, averaged over their depths."""
    losses = np.array(record["depth_loss"][1:], float)
    has_targets = losses > 0  # Otherwise it is 0 in training, and NaN in validation.
    return f"{losses[has_targets].mean():.3f}" if has_targets.any() else "n/a"


def format_acceptance(validation_record: MetricsRecord) -> str:
    """Per depth, 1 − TV: the probability of accepting a draft that is sampled at temperature 1."""
    rates = 1 - np.array(validation_record["tv"], float)
    return " ".join("n/a" if np.isnan(rate) else f"{rate:.0%}" for rate in rates)
