"""Compiles the decode loop for an H100 that need not be attached, and writes its HLO."""

import argparse
import dataclasses
import functools
import sys
from pathlib import Path

import jax
import numpy as np

from jaxmtp.config.decoding import DraftConfig, SamplingParams
from jaxmtp.config.model import ModelConfig
from jaxmtp.config.parsing import resolve_config
from jaxmtp.decoding import step
from jaxmtp.decoding.engine import Request, create_request_arrays
from jaxmtp.decoding.placement import create_mesh
from jaxmtp.decoding.programs import jit_program
from jaxmtp.drafters.api import DraftVocabulary
from jaxmtp.language_model import get_param_shapes
from jaxmtp.model.inference import InferenceParams, convert_inference_block, convert_inference_part
from jaxmtp.model.layer_iteration import iterate_targets
from jaxmtp.ops.decode_kernels import use_decode_kernel
from jaxmtp.platforms import hardware
from jaxmtp.platforms.offline import open_offline_devices


def trace_rounds(
    config: ModelConfig,
    draft: DraftConfig,
    slot_count: int,
    capacity: int,
    sampling: SamplingParams,
) -> jax.stages.Traced:
    """Traces `run_rounds` from shapes alone, on the current mesh of one device."""
    mesh = jax.sharding.get_abstract_mesh()
    shapes = jax.tree.map(lambda shape: shape.update(dtype=config.dtype), get_param_shapes(config))
    parts = {
        part: jax.eval_shape(functools.partial(convert_inference_part, config, part), params)
        for part, _, params in iterate_targets(shapes)
    }
    blocks = [convert_inference_block.eval_shape(config, parts.pop("blocks"))] * config.layers
    weights = InferenceParams(blocks, parts, config, config.vocab_size, mesh)
    vocabulary = DraftVocabulary(draft)
    if draft.vocabulary:
        vocabulary = vocabulary.replace(
            tokens=np.zeros(draft.vocabulary, np.int32),
            readout=weights.readout.update(shape=(draft.vocabulary, config.width)),
        )
    state = jax.eval_shape(lambda w: step.init_state(w, draft, slot_count, capacity), weights)
    requests = create_request_arrays({0: Request([0], 1, sampling=sampling)}, slot_count, [0])
    arguments = state, weights, vocabulary, requests, np.zeros(2, np.int32)
    return jit_program(step.run_rounds, donate=True).trace(*arguments)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.decode_program", description=__doc__)
    parser.add_argument("--config", default="soft_mtp_1b")
    parser.add_argument("--layers", type=int, help="default: the config's")
    parser.add_argument("--kernel", choices=("xla", "pallas_gpu"), default="pallas_gpu")
    parser.add_argument("--draft", type=DraftConfig.parse, default=DraftConfig())
    parser.add_argument("--batch_size", type=int, default=1)
    parser.add_argument("--capacity", type=int, default=1024)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--top_k", type=int, default=0)
    parser.add_argument("--top_p", type=float, default=1.0)
    parser.add_argument("--hlo", type=Path, required=True, help="for benchmarks.hlo_cost")
    flags = parser.parse_args()
    config = resolve_config(flags.config).trained_model
    config = dataclasses.replace(config, dtype="bfloat16", layers=flags.layers or config.layers)
    sampling = SamplingParams(flags.temperature, flags.top_k, flags.top_p)
    with (
        open_offline_devices(hardware.parse_device_spec("h100")) as devices,
        jax.set_mesh(create_mesh(devices, tensor=1)),
        use_decode_kernel(flags.kernel),
    ):
        traced = trace_rounds(config, flags.draft, flags.batch_size, flags.capacity, sampling)
        compiled = traced.lower().compile()
    flags.hlo.write_text(compiled.as_text())
    temporary_bytes = compiled.memory_analysis().temp_size_in_bytes
    print(f"Wrote {flags.hlo}. Temporaries: {temporary_bytes / 2**20:,.1f} MiB.", file=sys.stderr)


if __name__ == "__main__":
    main()
