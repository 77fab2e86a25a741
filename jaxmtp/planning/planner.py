"""Selects a mesh that divides the model, and a micro-batch count that fits in memory."""

import contextlib
import dataclasses
import itertools
import math

import humanize

from jaxmtp.config.schema import Config, MeshConfig
from jaxmtp.errors import UserError
from jaxmtp.language_model import get_param_shapes
from jaxmtp.model.freezing import get_trunk_parts
from jaxmtp.parallel import sharding
from jaxmtp.parallel.divisibility import check_divisibility, check_model_divisibility
from jaxmtp.planning import costs
from jaxmtp.planning.costs import MemoryEstimate, MeshSizes
from jaxmtp.platforms import hardware
from jaxmtp.platforms.hardware import Devices
from jaxmtp.utils.integers import list_divisors

ASSUMED_MFU = 0.5  # Typical of public trainers at this size.
# Parameter and gradient collectives overlap with matmuls. Activation collectives block them.
_LATENCY_WEIGHTS = {"data": 1, "fsdp": 1, "expert": 4, "context": 4, "tensor": 4}


@dataclasses.dataclass(frozen=True)
class Plan:
    parameters: int
    trunk_parameters: int
    flops_per_token: int
    mesh: MeshSizes
    accumulate: int
    memory: MemoryEstimate
    fits: bool
    collective_bytes: dict[str, int]

    def estimate_step_seconds(self, config: Config, devices: Devices) -> float:
        """Matmul time at the assumed MFU plus communication time, with no overlap."""
        compute_seconds = (
            config.tokens_per_step * self.flops_per_token / devices.get_peak_flops() / ASSUMED_MFU
        )
        return compute_seconds + sum(self.collective_bytes.values()) / devices.get_link_rate()


def plan_run(config: Config, devices: Devices) -> Plan:
    config.model.check_drafter()
    microbatch_counts = get_valid_microbatch_counts(config, devices)
    mesh = config.mesh.resolve_sizes(devices.count, devices.slices)
    budget = devices.chip.memory_budget
    memory = {
        count: costs.estimate_memory(config, devices.chip, mesh, count)
        for count in microbatch_counts
    }
    min_memory_count = min(microbatch_counts, key=lambda count: memory[count].total)
    accumulate = next(
        (count for count in microbatch_counts if memory[count].total <= budget), min_memory_count
    )
    shapes = get_param_shapes(config.trained_model)
    trunk = {part: shapes[part] for part in get_trunk_parts(config.model)}
    return Plan(
        parameters=costs.count_params(shapes),
        trunk_parameters=costs.count_params(trunk),
        flops_per_token=costs.count_flops_per_token(config),
        mesh=mesh,
        accumulate=accumulate,
        memory=memory[accumulate],
        fits=memory[accumulate].total <= devices.chip.memory,
        collective_bytes=costs.estimate_collective_bytes(config, devices.chip, mesh, accumulate),
    )


def propose_mesh(config: Config, devices: Devices) -> Plan:
    """The plan with the lowest communication cost, among all meshes that fit."""
    plans = []
    factors = list_divisors(devices.count)
    for axis_sizes in itertools.product(factors, repeat=4):
        if devices.count % math.prod(axis_sizes) == 0:
            with contextlib.suppress(UserError):
                mesh = MeshConfig(-1, *axis_sizes)
                plans.append(plan_run(dataclasses.replace(config, mesh=mesh), devices))
    if not plans:
        return plan_run(config, devices)  # Raises the divisibility error.
    feasible_plans = [plan for plan in plans if plan.fits]
    if not feasible_plans:
        return min(plans, key=lambda plan: plan.memory.total)
    return min(
        feasible_plans,
        key=lambda plan: sum(
            _LATENCY_WEIGHTS[a] * size for a, size in plan.collective_bytes.items()
        ),
    )


def get_valid_microbatch_counts(config: Config, devices: Devices) -> list[int]:
    """The micro-batch counts that the config and the mesh allow, fewest first."""
    mesh = config.mesh.resolve_sizes(devices.count, devices.slices)
    check_model_divisibility(config.model, mesh)
    check_divisibility("seq_len", config.seq_len, mesh, "length")
    if config.objective.anchors < config.seq_len and config.model.drafter.layers:
        check_divisibility("objective.anchors", config.objective.anchors, mesh, "length")
    check_divisibility("batch_size", config.batch_size, mesh, "batch")
    microbatch_counts = list_divisors(
        config.batch_size // math.prod(mesh[a] for a in sharding.LOGICAL_AXIS_RULES["batch"])
    )
    config.check_field(
        "accumulate",
        config.accumulate in (0, *microbatch_counts),
        f"one of {microbatch_counts} on this mesh",
    )
    return [config.accumulate] if config.accumulate else microbatch_counts


def check_feasible(config: Config, devices: Devices, plan: Plan) -> None:
    """Raises `UserError` if the run does not fit in memory, or would take too long on a CPU."""
    tokens = config.steps * config.tokens_per_step
    violations = []
    if not plan.fits:
        violations.append(
            f"it needs about {hardware.format_gib(plan.memory.total)} on each device, and they "
            f"have {hardware.format_gib(devices.chip.memory)}"
        )
    if math.isfinite(devices.chip.max_run_days):
        days = tokens * plan.flops_per_token / devices.get_peak_flops() / 86_400
        if days > devices.chip.max_run_days:
            duration = f"{days:,.0f} days" if days < 730 else f"{days / 365:,.0f} years"
            violations.append(f"it would take at least {duration}")
    if violations:
        raise UserError(
            f"This run trains {humanize.intword(plan.parameters)} parameters on "
            f"{humanize.intword(tokens) if tokens > 1e6 else tokens} tokens, and cannot work on "
            f"{devices}: {', and '.join(violations)}.\n"
            "Try --config=quickstart, which takes minutes on a laptop. Or lower steps, batch_size "
            "or seq_len, set model.remat=full, or size it with `jaxmtp plan --device=h100`."
        )
