"""Reads transformers' fused expert tensors as the per-expert tensors of published checkpoints."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Shaped

from jaxmtp.config.model import ModelConfig
from jaxmtp.errors import require


@dataclasses.dataclass(frozen=True)
class _ExpertMatrix:
    """`rows` of one expert's matrix, with the interface of `safe_open(...).get_slice(name)`."""

    fused: Any
    expert_index: int
    rows: range

    def get_shape(self) -> list[int]:
        return [len(self.rows), self.fused.get_shape()[2]]

    def get_dtype(self) -> str:
        return self.fused.get_dtype()

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Shaped[np.ndarray, "rows columns"]:
        row_slice, *column_slices = index if isinstance(index, tuple) else (index,)
        rows = self.rows[row_slice]
        expert = self.expert_index
        return self.fused[expert : expert + 1, rows.start : rows.stop, *column_slices][0]


def split_fused_experts(tensors: Mapping[str, Any], config: ModelConfig) -> Mapping[str, Any]:
    """Replaces `gate_up_proj` [E, 2F, D] and `down_proj` [E, D, F] with views. Reads no data."""
    if not config.experts.count:
        return tensors
    width = config.width
    ffn_width = config.experts.ffn_width
    # For each fused tensor, the matrices that it concatenates and the shape of each.
    layouts = {
        "gate_up_proj": (("gate_proj", "up_proj"), ffn_width, width),
        "down_proj": (("down_proj",), width, ffn_width),
    }
    split_tensors = dict(tensors)
    for name, fused in tensors.items():
        prefix, _, suffix = name.rpartition(".")
        if not prefix.endswith(".mlp.experts") or suffix not in layouts:
            continue
        projections, row_count, column_count = layouts[suffix]
        found = tuple(fused.get_shape())
        expected = (config.experts.count, len(projections) * row_count, column_count)
        require(found == expected, f"{name} has shape {found}, but config.json gives {expected}.")
        del split_tensors[name]
        for index, projection in enumerate(projections):
            rows = range(index * row_count, (index + 1) * row_count)
            for expert in range(config.experts.count):
                view = _ExpertMatrix(fused, expert, rows)
                split_tensors[f"{prefix}.{expert}.{projection}.weight"] = view
    return split_tensors
