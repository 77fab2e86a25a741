"""SwiGLU and its gradient, as epilogues of the Hopper matmul."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from jaxmtp.ops import swiglu
from jaxmtp.ops.hopper_matmul import PANEL_WIDTH, TILE_SIZE, Tile, run_matmul
from jaxmtp.ops.operands import Operand

_WGMMA_ROWS = 64


def project_swiglu(
    x: Operand, weights: Sequence[Operand]
) -> tuple[Sequence[Float[Array, "N F"]], Float[Array, " N"] | None]:
    """The gate projection and the activation, from the gate and up weights, each [F, D].

    For FP8 operands, it also returns the largest magnitude in each row of the activation.
    """
    return _run_swiglu(_store_swiglu, x, weights, [], "project_swiglu")


def _store_swiglu(tile: Tile, gate_output: Any, hidden_output: Any, maxima: Any = None) -> None:
    gate, up = tile.compute()
    hidden = swiglu.activate(gate, up)
    tile.store(
        (gate, hidden), [(gate_output, tile.column_index), (hidden_output, tile.column_index)]
    )
    if maxima is not None:
        maxima[tile.column_index, tile.rows] = jnp.abs(hidden).max(axis=1)


def backpropagate_swiglu(
    d_output: Operand, weights: Sequence[Operand], *saved: Float[Array, "N F"]
) -> tuple[Sequence[Float[Array, "N F"]], Float[Array, " N"] | None]:
    """The gate's and up's gradients, from the down weight and the outputs of `project_swiglu`.

    For FP8 operands, it also returns the largest magnitude in each row of either gradient.
    """
    return _run_swiglu(_store_swiglu_gradients, d_output, weights, saved, "backpropagate_swiglu")


def _store_swiglu_gradients(
    tile: Tile, gate: Any, hidden: Any, d_gate: Any, d_up: Any, maxima: Any = None
) -> None:
    first_panel = 2 * tile.column_index
    tile.start_load((gate, hidden), first_panel)
    # Packing the accumulator into 16 bits frees the registers that the loaded panels need.
    for index, d_hidden in enumerate([panel.astype(gate.dtype) for panel in tile.compute()]):
        panel_index = first_panel + index
        if index:
            tile.start_load((gate, hidden), panel_index)
        tile.wait_for_load()
        for start in range(0, TILE_SIZE, _WGMMA_ROWS):  # All rows at once would spill registers.
            rows = slice(start, start + _WGMMA_ROWS)
            inputs = tile.panels[0, rows], tile.panels[1, rows], d_hidden[rows]
            gradients = swiglu.differentiate(*(array.astype(jnp.float32) for array in inputs))
            for output_index, gradient in enumerate(gradients):
                tile.panels[output_index, rows] = gradient.astype(gate.dtype)
            if maxima is not None:
                row_max = jnp.maximum(*map(jnp.abs, gradients)).max(axis=1)
                maxima[panel_index, pl.ds(tile.rows.start + start, _WGMMA_ROWS)] = row_max
        tile.start_store([(d_gate, panel_index), (d_up, panel_index)])


def _run_swiglu(
    epilogue: Any, x: Operand, weights: Sequence[Operand], inputs: Sequence[Array], name: str
) -> tuple[Sequence[Array], Array | None]:
    row_count = len(x.get_values())
    ffn_width = len(weights[0].get_values())
    outputs = [jax.ShapeDtypeStruct((row_count, ffn_width), jnp.bfloat16)] * 2
    if x.scale is not None:
        outputs.append(jax.ShapeDtypeStruct((ffn_width // PANEL_WIDTH, row_count), jnp.float32))
    results = run_matmul(epilogue, x, weights, inputs, outputs, name)
    return results[:2], None if x.scale is None else results[2].max(axis=0)
