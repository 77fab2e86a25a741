"""Estimates decoding's memory, and sizes the KV cache and the tensor parallelism from it."""

import bisect
import dataclasses
import functools
import math
from typing import NamedTuple

import jax

from jaxmtp.config.decoding import DraftConfig
from jaxmtp.config.model import ModelConfig
from jaxmtp.config.schema import MeshConfig
from jaxmtp.drafters.factory import create_drafter
from jaxmtp.errors import UserError, require
from jaxmtp.language_model import get_param_shapes
from jaxmtp.ops.attention.api import MAX_DENSE_PREFILL_LENGTH
from jaxmtp.ops.cached_attention.api import CAPACITY_MULTIPLE
from jaxmtp.parallel.divisibility import check_model_divisibility
from jaxmtp.platforms import hardware
from jaxmtp.platforms.formulation import get_formulation
from jaxmtp.utils import integers

_USABLE_FRACTION = 0.9  # Of the free memory. The rest allows for fragmentation.
_MAX_WEIGHT_FRACTION = 0.5  # Of a device's memory, if more devices are available.
_LOGIT_COPIES = 4  # The logits, the trunk's and the drafter's probabilities, and a temporary.


class CacheShape(NamedTuple):
    slot_count: int
    capacity: int  # Tokens per slot.


class DecodingPlan(NamedTuple):
    tensor: int
    replica_count: int
    slot_count: int
    bytes_per_device: int


@dataclasses.dataclass(frozen=True)
class MemoryModel:
    """One device's memory for decoding, apart from the weights."""

    config: ModelConfig
    itemsize: int
    tensor: int = 1
    draft: DraftConfig = DraftConfig()

    def estimate_bytes(self, slot_count: int, capacity: int) -> int:
        config = self.config
        drafter = create_drafter(config)
        draft_layers = drafter.list_cached_layers(self.draft)
        layer_count = config.layers + len(draft_layers)
        entry_bytes = self._count_entry_bytes(config)
        token_bytes = config.layers * entry_bytes + sum(map(self._count_entry_bytes, draft_layers))
        head_count = config.query_head_count // self.tensor
        row_count = self.draft.node_count + self.draft.depth
        # Resizing holds one more layer. XLA's attention holds the scores and the probabilities.
        slot_bytes = capacity * (token_bytes + entry_bytes + 8 * head_count * row_count)
        slot_bytes += 4 * _LOGIT_COPIES * self.draft.node_count * config.vocab_size
        slot_bytes += (
            layer_count
            * self.draft.history_length
            * config.width
            * self.itemsize
            * bool(self.draft.depth)
        )

        pack_tokens = min(get_formulation().prefill_pack_tokens, slot_count * capacity)
        length = integers.round_up_to_half_octave(max(capacity, pack_tokens))
        ffn_width = config.experts.active * config.experts.ffn_width * bool(config.experts.count)
        activation_width = 4 * config.width + 3 * max(config.ffn_width, ffn_width) // self.tensor
        # A single tap is the trunk's output. Others are held, and then concatenated.
        tap_bytes = 2 * (len(drafter.tapped_layers) - 1) * config.width * self.itemsize
        prefill_bytes = length * (token_bytes + tap_bytes + 4 * activation_width)
        # Dense scores for a short pack, and otherwise one head's, an eighth at a time.
        score_count = max(head_count * min(length, MAX_DENSE_PREFILL_LENGTH) ** 2, length**2 // 8)
        return slot_count * slot_bytes + prefill_bytes + 8 * score_count

    def _count_entry_bytes(self, layer: ModelConfig) -> int:
        """Of one token's key and value in one layer."""
        kv_head_count = math.lcm(layer.kv_head_count, self.tensor) // self.tensor
        return 2 * kv_head_count * layer.head_dim * self.itemsize

    def fit_cache(self, free_bytes: int, max_slot_count: int, max_length: int) -> CacheShape:
        """The most slots, up to `max_slot_count`, for sequences of `max_length` tokens."""
        budget = _USABLE_FRACTION * free_bytes
        length = max_length + self.draft.node_count
        # Powers of two let later calls reuse the compiled programs.
        capacity = max(CAPACITY_MULTIPLE, integers.round_up_to_power_of_two(length))
        if self.estimate_bytes(max_slot_count, capacity) <= budget:
            return CacheShape(max_slot_count, capacity)
        capacity = integers.round_up_to_multiple(length, CAPACITY_MULTIPLE)
        slot_count = bisect.bisect_right(
            range(1, max_slot_count + 1), budget, key=lambda n: self.estimate_bytes(n, capacity)
        )
        if slot_count:
            return CacheShape(slot_count, capacity)
        capacities = range(CAPACITY_MULTIPLE, capacity, CAPACITY_MULTIPLE)
        index = bisect.bisect_right(
            capacities, budget, key=functools.partial(self.estimate_bytes, 1)
        )
        longest = max(0, index * CAPACITY_MULTIPLE - self.draft.node_count)
        raise UserError(
            f"A sequence of {max_length:,} tokens (the prompt plus max_tokens) needs "
            f"{hardware.format_gib(self.estimate_bytes(1, capacity) / _USABLE_FRACTION)} on each "
            f"device beside the weights, and {hardware.format_gib(max(0, free_bytes))} is free. "
            f"The longest that fits has {longest:,} tokens. Lower max_tokens, shorten the prompt, "
            "or shard the model over more devices."
        )


@functools.cache
def count_weight_bytes(config: ModelConfig, itemsize: int) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(get_param_shapes(config))) * itemsize


def select_tensor_size(
    config: ModelConfig, itemsize: int, device_bytes: int, device_count: int, minimum: int = 1
) -> int:
    """The fewest devices that leave half of their memory for the cache, or else the most."""
    _check_tensor_size(config, minimum)
    sizes = [
        size
        for size in integers.list_divisors(device_count)
        if size % minimum == 0 and _is_divisible(config, size)
    ]
    weight_bytes = count_weight_bytes(config, itemsize)
    limit = _MAX_WEIGHT_FRACTION * device_bytes
    tensor = next((size for size in sizes if weight_bytes / size <= limit), sizes[-1])
    require(
        weight_bytes / tensor < device_bytes,
        f"The weights take {hardware.format_gib(weight_bytes)}, which does not fit on {tensor} "
        f"device(s) of {hardware.format_gib(device_bytes)}. They need at least "
        f"{weight_bytes // device_bytes + 1}.",
    )
    return tensor


def plan_decoding(
    config: ModelConfig,
    itemsize: int,
    chip: hardware.Chip,
    device_count: int,
    batch_size: int,
    max_length: int,
) -> DecodingPlan:
    """What decoding without drafts would choose on one host's `device_count` idle devices."""
    tensor = select_tensor_size(config, itemsize, chip.memory, device_count)
    weight_bytes = count_weight_bytes(config, itemsize) // tensor
    memory_model = MemoryModel(config, itemsize, tensor)
    shape = memory_model.fit_cache(chip.memory - weight_bytes, batch_size, max_length)
    replica_count = device_count // tensor if get_formulation(chip).uses_replicas else 1
    total = weight_bytes + memory_model.estimate_bytes(*shape)
    return DecodingPlan(tensor, replica_count, shape.slot_count, total)


def _check_tensor_size(config: ModelConfig, tensor: int) -> None:
    check_model_divisibility(config, dataclasses.asdict(MeshConfig(fsdp=1, tensor=tensor)))


def _is_divisible(config: ModelConfig, tensor: int) -> bool:
    try:
        _check_tensor_size(config, tensor)
    except UserError:
        return False
    return True
