"""The study's sweeps of λ and K, and its comparison of heads and drafters at equal compute."""

from pathlib import Path

from jaxmtp.config.parsing import resolve_config
from jaxmtp.config.schema import Config
from jaxmtp.planning.costs import count_flops_per_token

type Arms = dict[str, list[str]]

DRAFTER_FRACTION = 0.25  # Of the compute.
# The Soft-MTP paper's values, one at a time. The first is λ = 1 and K = 3.
WEIGHT_SETTINGS = {
    "": [],
    "-weight-0.5": ["objective.weight=0.5"],
    "-weight-0.25": ["objective.weight=0.25"],
    "-depth-5": ["model.mtp.depth=5"],
    "-depth-8": ["model.mtp.depth=8"],
}
WEIGHT_ARMS = {
    name + suffix: [f"objective.name={name}", *overrides]
    for suffix, overrides in WEIGHT_SETTINGS.items()
    for name in ("mtp", "soft_mtp")
}


def create_drafter_arms(config: Config, trunk_directory: Path) -> tuple[Arms, Arms]:
    """Returns the trunks to train first, and three arms that each total `config`'s FLOPs."""

    def allot_compute(fraction: float, *overrides: str) -> list[str]:
        arm = resolve_config(config, dict(override.split("=") for override in overrides))
        cost_ratio = count_flops_per_token(config) / count_flops_per_token(arm)
        return [*overrides, f"steps={round(fraction * config.steps * cost_ratio)}"]

    drafter = allot_compute(
        DRAFTER_FRACTION,
        "objective.name=dspark",
        "objective.kl_weight=1",
        f"objective.anchors={config.seq_len // 2}",
        "freeze=trunk",
        "model.drafter.layers=1",
        f"model.drafter.block_size={config.model.mtp.depth}",
        f"model.drafter.markov_rank={config.model.width // 3}",
    )
    trunks = {
        name: allot_compute(1 - DRAFTER_FRACTION, f"objective.name={name}")
        for name in ("ntp", "soft_mtp")
    }
    drafters = {
        f"{name}_drafter": [*drafter, f"init_from={trunk_directory}/{name}/seed-{{seed}}"]
        for name in trunks
    }
    return trunks, {"soft_mtp_heads": ["objective.name=soft_mtp"]} | drafters
