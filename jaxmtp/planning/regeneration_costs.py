"""Estimates the memory, FLOPs and time of `data.own_tokens`, which runs before the first step."""

import dataclasses

from jaxmtp.config.model import HeadsConfig, ModelConfig
from jaxmtp.config.schema import Config
from jaxmtp.decoding.memory import count_weight_bytes, plan_decoding
from jaxmtp.planning import costs
from jaxmtp.planning.planner import ASSUMED_MFU
from jaxmtp.planning.regeneration_shape import get_regeneration_shape
from jaxmtp.platforms.hardware import Devices

ASSUMED_BANDWIDTH_UTILIZATION = 0.6


@dataclasses.dataclass(frozen=True)
class RegenerationPlan:
    tokens: int
    tensor: int  # Devices per replica.
    replicas: int
    slots: int  # Per replica.
    max_length: int
    bytes_per_device: int  # The weights, the KV cache and the temporaries.
    weight_bytes_per_device: int
    flops: int
    seconds: float


def plan_regeneration(config: Config, devices: Devices) -> RegenerationPlan:
    """Raises `UserError` if the weights and one sequence do not fit a host's devices.

    It assumes full slots whose sequences average half of the maximum length, and omits prefill.
    """
    model = dataclasses.replace(config.model, mtp=HeadsConfig(depth=0))
    itemsize = costs.get_itemsize(model, devices.chip)
    batch_size, max_length = get_regeneration_shape(config)
    host_device_count = devices.count_per_host()
    plan = plan_decoding(model, itemsize, devices.chip, host_device_count, batch_size, max_length)
    replica_count = plan.replica_count * (devices.count // host_device_count)
    weight_bytes = count_weight_bytes(model, itemsize) // plan.tensor

    mean_length = max_length // 2
    tokens = config.data.own_tokens
    flops = tokens * _count_decode_flops(model, mean_length)
    busy_fraction = replica_count * plan.tensor / devices.count
    compute_seconds = flops / (ASSUMED_MFU * busy_fraction * devices.get_peak_flops())
    kv_width = max(1, model.kv_head_count // plan.tensor) * model.head_dim
    cache_bytes = plan.slot_count * mean_length * model.layers * 2 * kv_width * itemsize
    step_count = tokens / (replica_count * plan.slot_count)
    bandwidth = ASSUMED_BANDWIDTH_UTILIZATION * devices.chip.memory_bandwidth
    read_seconds = step_count * (weight_bytes + cache_bytes) / bandwidth
    return RegenerationPlan(
        tokens=tokens,
        tensor=plan.tensor,
        replicas=replica_count,
        slots=plan.slot_count,
        max_length=max_length,
        bytes_per_device=plan.bytes_per_device,
        weight_bytes_per_device=weight_bytes,
        flops=flops,
        seconds=max(compute_seconds, read_seconds),
    )


def _count_decode_flops(model: ModelConfig, context_length: int) -> int:
    """Of the trunk's forward pass for one token that attends to `context_length` tokens."""
    matrix_params = costs.count_active_matrix_params(model, "blocks")
    attention = model.layers * model.query_head_count * model.head_dim * context_length
    return 2 * (matrix_params + model.vocab_size * model.width) + 4 * attention
