"""Estimates a step's FLOPs, memory and communication from a config, without allocating arrays."""

import dataclasses
import math
from collections.abc import Mapping

import jax

from jaxmtp.config.model import ModelConfig
from jaxmtp.config.schema import Config
from jaxmtp.drafters.api import TrainingShape
from jaxmtp.drafters.factory import create_drafter
from jaxmtp.language_model import Params, get_param_shapes
from jaxmtp.model.freezing import apply_frozen_dtype, get_frozen_parts, split_frozen
from jaxmtp.model.parameters import list_draft_parts
from jaxmtp.ops.linear_loss.api import get_chunk_size
from jaxmtp.ops.support import stores_attention_scores
from jaxmtp.optim.factory import get_muon_mask
from jaxmtp.parallel import sharding
from jaxmtp.platforms.formulation import get_formulation, is_native_formulation
from jaxmtp.platforms.hardware import Chip

type MeshSizes = Mapping[str, int]

# Of a device's memory. The rest must hold a micro-batch large enough to be efficient.
_MAX_STATE_FRACTION = 0.65


@dataclasses.dataclass(frozen=True)
class MemoryEstimate:
    """Estimated bytes on each device."""

    weights: int
    frozen_weights: int
    optimizer: int
    gradients: int
    activations: int
    vocabulary: int

    @property
    def total(self) -> int:
        return sum(vars(self).values())


def count_flops_per_token(config: Config) -> int:
    """In the Soft-MTP paper's convention: 6 per matrix parameter, and 14 × width × length per
    attention.

    The readout counts once for each depth. Only active experts count, and a frozen part counts
    only the passes that it needs.
    """
    model = config.trained_model
    frozen = get_frozen_parts(config)
    attention = model.query_head_count * model.head_dim * config.seq_len
    shape = _get_drafter_shape(config)
    row_ratio = shape.row_count / config.seq_len
    draft_parts = list_draft_parts(model)
    stages: list[tuple[str, int, float]] = [("blocks", model.layers, 1)]
    stages += [(part, len(shape.layers) // len(draft_parts), row_ratio) for part in draft_parts]
    flops = 0.0
    needs_backward = "embedding" not in frozen
    for part, layers, ratio in stages:
        needs_backward |= part not in frozen
        weights = count_active_matrix_params(model, part)
        flops += ratio * 2 * (1 + needs_backward + (part not in frozen)) * weights
        flops += ratio * (14 if needs_backward else 4) * layers * attention
    pass_count = 2 + (_get_readout_part(model) not in frozen)
    readout_flops = 2 * pass_count * shape.loss_depths * model.vocab_size * shape.loss_width
    return round(flops + row_ratio * readout_flops)


def count_active_matrix_params(model: ModelConfig, part: str) -> int:
    """The parameters of the trunk's blocks, or of one head, that multiply each token."""
    count = count_params(_select_hidden_matrices({part: get_param_shapes(model)[part]}))
    experts = model.experts
    inactive_experts = model.layers * max(0, experts.count - experts.active) * (part == "blocks")
    return count - inactive_experts * 3 * model.width * experts.ffn_width


def converts_weights_once(config: Config, chip: Chip, mesh: MeshSizes) -> bool:
    """Whether a step holds all weights in the compute layout, gathered along `fsdp`.

    Otherwise each micro-batch converts and gathers one layer at a time.
    """
    if not get_formulation(chip).unroll_layers:
        return False
    if not is_native_formulation(chip):  # It was forced, in order to test it.
        return True
    row_count = config.batch_size // math.prod(
        mesh[axis] for axis in sharding.LOGICAL_AXIS_RULES["batch"]
    )
    min_memory = _estimate_memory(config, chip, mesh, max(1, row_count), converts_once=True)
    state_bytes = (
        min_memory.weights + min_memory.frozen_weights + min_memory.optimizer + min_memory.gradients
    )
    fits = min_memory.total <= chip.memory_budget
    return fits and state_bytes <= _MAX_STATE_FRACTION * chip.memory


def reduces_gradients_once(mesh: MeshSizes) -> bool:
    """Whether converted weights' gradients accumulate on each device before they are reduced."""
    return mesh["data"] * mesh["fsdp"] == math.prod(mesh.values())


def estimate_memory(config: Config, chip: Chip, mesh: MeshSizes, accumulate: int) -> MemoryEstimate:
    converts_once = converts_weights_once(config, chip, mesh)
    return _estimate_memory(config, chip, mesh, accumulate, converts_once)


def _estimate_memory(
    config: Config, chip: Chip, mesh: MeshSizes, accumulate: int, converts_once: bool
) -> MemoryEstimate:
    model = config.trained_model
    itemsize = get_itemsize(config.model, chip)
    trained, frozen = _get_training_shapes(config)
    tokens = _count_tokens_per_device(config, mesh) // accumulate
    shape = _get_drafter_shape(config)
    rows = tokens * shape.row_count // config.seq_len
    depths = shape.loss_depths
    weights, optimizer, gradients = _estimate_state_bytes(config, chip, mesh, converts_once)
    if accumulate > 1 and not converts_once:  # A micro-batch's gradients, and their sum.
        gradients *= 2

    layers = 0 if {"embedding", "blocks"}.isdisjoint(trained) else model.layers
    saved, working_bytes = _estimate_block_bytes(model, config.seq_len, chip, mesh, is_dense=False)
    draft_saved = sum(
        _estimate_block_bytes(layer, config.seq_len, chip, mesh, is_dense=True)[0]
        + 4 * itemsize * model.width  # The merged pair and the final norm, or the context.
        for layer in shape.layers
    )
    # A single tap is the trunk's output. Others are stacked, and then concatenated.
    tap_bytes = 2 * (len(create_drafter(model).tapped_layers) - 1) * itemsize * model.width
    vocab = model.vocab_size // mesh["tensor"]
    chunk = depths * min(rows, get_chunk_size(depths, vocab, chip))
    per_logit = (8 if config.objective.name in ("kl_mtp", "mtp_d", "dspark") else 4) + itemsize
    if itemsize == 2 and get_formulation(chip).float16_logits:
        per_logit = 4  # With its gradient.
    readout_gradient_bytes = 4 * (_get_readout_part(model) in trained)
    states = rows * (4 + 2 * itemsize) * depths * shape.loss_width  # With their float32 gradient.
    transient_bytes = tokens * working_bytes + states
    if not layers:  # The two peak at different times, which matters with no saved trunk layers.
        transient_bytes = max(tokens * working_bytes, states)
    return MemoryEstimate(
        weights=weights,
        frozen_weights=count_param_bytes(frozen, mesh),
        optimizer=optimizer,
        gradients=gradients,
        activations=tokens * (layers * saved + tap_bytes) + rows * draft_saved + transient_bytes,
        vocabulary=vocab
        * (chunk * per_logit + shape.loss_width * (readout_gradient_bytes + itemsize)),
    )


def _estimate_state_bytes(
    config: Config, chip: Chip, mesh: MeshSizes, converts_once: bool
) -> tuple[int, int, int]:
    """Of the weights, the optimizer state and one set of gradients, on each device.

    The weights are the trainable parameters, and every converted or gathered copy.
    """
    model = config.trained_model
    itemsize = get_itemsize(config.model, chip)
    gathered = {**mesh, "fsdp": 1}
    trained, frozen = _get_training_shapes(config)
    shapes = trained | frozen
    compute_copy = 0
    if converts_once:
        # Frozen layers stay as they are stored.
        unstacked = trained | {part: frozen[part] for part in frozen if part != "blocks"}
        converted = _select_converted(unstacked)
        compute_copy += itemsize * count_params(converted, gathered)
        if mesh["fsdp"] > 1:
            compute_copy += count_param_bytes(shapes, gathered)
            compute_copy -= count_param_bytes(converted, gathered)
    if not converts_once or "blocks" in frozen:
        # The current layer, and its gradient or its copy from the stack.
        compute_copy += 2 * itemsize * count_params(shapes["blocks"], gathered) // model.layers
    is_unreduced = converts_once and reduces_gradients_once(mesh)
    muon_count = (
        count_params(_select_hidden_matrices(trained), mesh)
        if config.optimizer.name == "muon"
        else 0
    )
    return (
        4 * count_params(trained, mesh) + compute_copy,
        4 * (2 * count_params(trained, mesh) - muon_count),
        4 * count_params(trained, gathered if is_unreduced else mesh),
    )


def estimate_collective_bytes(
    config: Config, chip: Chip, mesh: MeshSizes, accumulate: int
) -> dict[str, int]:
    """Bytes that each device sends in a step, along each axis, if collectives run in rings."""
    model = config.trained_model
    itemsize = get_itemsize(config.model, chip)
    shapes = get_param_shapes(model)
    param_bytes, trained = (
        itemsize * count_params(tree, mesh) for tree in (shapes, split_frozen(config, shapes)[0])
    )
    state = _count_tokens_per_device(config, mesh) * model.width * itemsize
    blocks = model.layers + len(_get_drafter_shape(config).layers)
    gather_count = 2 * accumulate
    reduction_count = accumulate
    if converts_weights_once(config, chip, mesh):
        trained = 4 * trained // itemsize  # These gradients are float32.
        if reduces_gradients_once(mesh):
            gather_count = reduction_count = 1
    # The bytes that pass through each ring. A device sends all but its own shard.
    ring_bytes = {
        "data": reduction_count * 2 * trained,
        "fsdp": (gather_count * param_bytes + reduction_count * trained) * mesh["fsdp"],
        "expert": 6 * model.layers * state * mesh["expert"],
        "context": reduction_count * 2 * trained + 8 * blocks * state // mesh["tensor"],
        "tensor": 8 * blocks * state,
    }
    return {axis: total * (mesh[axis] - 1) // mesh[axis] for axis, total in ring_bytes.items()}


def count_params(shapes: Params, mesh: MeshSizes | None = None) -> int:
    """The number of parameters in total or, with `mesh`, on each device."""

    def count_shard_params(path: jax.tree_util.KeyPath, shape: jax.ShapeDtypeStruct) -> int:
        axes = [
            axis
            for name in sharding.get_logical_axes(path)
            for axis in sharding.LOGICAL_AXIS_RULES.get(name, ())
        ]
        return math.prod(shape.shape) // (math.prod(mesh[axis] for axis in axes) if mesh else 1)

    return sum(count_shard_params(*leaf) for leaf in jax.tree.leaves_with_path(shapes))


def count_param_bytes(shapes: Params, mesh: MeshSizes | None = None) -> int:
    """As `count_params`, with each top-level part in its own dtype."""
    return sum(
        count_params({part: tree}, mesh) * leaves[0].dtype.itemsize
        for part, tree in shapes.items()
        if (leaves := jax.tree.leaves(tree))
    )


def _estimate_block_bytes(
    model: ModelConfig, length: int, chip: Chip, mesh: MeshSizes, is_dense: bool
) -> tuple[int, int]:
    """Per token: what each block saves for the backward pass, and what the current one needs."""
    itemsize = get_itemsize(model, chip)
    shard_count = mesh["tensor"]
    experts = model.experts
    heads = 2 * (model.query_head_count + model.kv_head_count) * model.head_dim // shard_count
    saved = 2 * model.width + heads + model.qk_norm * heads // 2
    recomputed = 0
    if is_dense or not experts.count:
        saved += 2 * model.ffn_width // shard_count
    else:
        saved += model.width
        row_size = model.width + 3 * experts.ffn_width // shard_count
        recomputed = mesh["expert"] * experts.active * row_size
    saved_by_remat = {"none": saved + recomputed, "elementwise": saved, "full": model.width}
    has_scores = stores_attention_scores(model.attention, itemsize, chip)
    scores = has_scores * 2 * (4 + itemsize) * model.query_head_count * length // shard_count
    return itemsize * saved_by_remat[model.remat], 2 * itemsize * (saved + recomputed) + scores


def _get_drafter_shape(config: Config) -> TrainingShape:
    return create_drafter(config.trained_model).get_training_shape(config.objective, config.seq_len)


def _count_tokens_per_device(config: Config, mesh: MeshSizes) -> int:
    return config.tokens_per_step * mesh["tensor"] // math.prod(mesh.values())


def _get_training_shapes(config: Config) -> tuple[Params, Params]:
    """Of the trainable and the frozen parameters, with the dtypes in which the run holds them."""
    return split_frozen(config, apply_frozen_dtype(config, get_param_shapes(config.trained_model)))


def _get_readout_part(model: ModelConfig) -> str:
    return "embedding" if model.tied_readout else "readout"


def get_itemsize(model: ModelConfig, chip: Chip) -> int:
    return 2 if model.dtype == "bfloat16" or (model.dtype == "auto" and chip.bfloat16) else 4


def _select_converted(shapes: Params) -> Params:
    """The matrices that have a compute layout. Experts are cast where they are used."""
    return jax.tree.map_with_path(
        lambda path, shape: shape if sharding.get_path_names(path)[-1] == "kernel" else None, shapes
    )


def _select_hidden_matrices(shapes: Params) -> Params:
    return jax.tree.map(lambda s, hidden: s if hidden else None, shapes, get_muon_mask(shapes))
