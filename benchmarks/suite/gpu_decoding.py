"""Times a round of decoding at two model shapes, against torch.compile with a CUDA graph.

Cases compile concurrently and run serially. The weights are random, so no draft is accepted.
"""

import dataclasses
import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from benchmarks.bench import SMALL_CONFIG, BenchmarkContext, BenchmarkResult
from benchmarks.kernel_profile import profile_kernels
from jaxmtp import HeadsConfig, Model, ModelConfig
from jaxmtp.config.decoding import DraftConfig, SamplingParams
from jaxmtp.config.parsing import resolve_config
from jaxmtp.decoding.decoder import BatchRequest, BatchResult, Decoder
from jaxmtp.decoding.placement import create_mesh
from jaxmtp.language_model import get_param_shapes
from jaxmtp.model.inference import InferenceParams
from jaxmtp.model.layer_iteration import iterate_targets
from jaxmtp.ops.decode_kernels import DecodeKernel, use_decode_kernel
from jaxmtp.parallel import sharding
from jaxmtp.platforms import hardware

LLAMA_8B_CONFIG = ModelConfig(
    128_256, 4096, 32, 14_336, head_dim=128, kv_heads=8, mtp=HeadsConfig(depth=3, modules=1)
)
_PROMPT_LENGTH = 64
_TOKEN_COUNT = 129
_CAPACITY = 256


@dataclasses.dataclass(frozen=True)
class Case:
    kernel: DecodeKernel
    batch_size: int = 1
    draft: str = "0"
    sampling: SamplingParams = SamplingParams()
    is_streaming: bool = False

    def __str__(self) -> str:
        options = [self.kernel, f"batch {self.batch_size}", f"draft={self.draft}"]
        options += ["sampled"] * (not self.sampling.is_greedy)
        options += ["top-k and top-p"] * bool(self.sampling.top_k)
        return ", ".join(options + ["streaming"] * self.is_streaming)

    def run(self, model: Model) -> BatchResult:
        shape = self.batch_size, _PROMPT_LENGTH
        prompts = np.random.default_rng(0).integers(1000, size=shape).tolist()
        batch = BatchRequest(
            prompts, range(len(prompts)), _TOKEN_COUNT, self.sampling, batch_size=len(prompts)
        )
        with use_decode_kernel(self.kernel):
            draft = DraftConfig.parse(self.draft)
            return Decoder(model).run(batch, draft, is_streaming=self.is_streaming)


def run_benchmarks(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    has_pallas = hardware.is_hopper() and not context.has_failed("check_decoding")
    kernels: list[DecodeKernel] = ["xla", "pallas_gpu"] if has_pallas else ["xla"]
    cases = [Case(kernel, batch_size) for kernel in kernels for batch_size in (1, 32, 256)]
    cases += [Case(kernel, draft="3@4096") for kernel in kernels]
    extra_cases = [
        Case(kernels[-1], draft="3"),
        Case(kernels[-1], is_streaming=True),
        Case(kernels[-1], sampling=SamplingParams(1.0)),
        Case(kernels[-1], sampling=SamplingParams(1.0, 50, 0.9)),
    ]
    config = context.select_size(SMALL_CONFIG, resolve_config("soft_mtp_1b").trained_model)
    yield from _measure_cases(context, config, cases + extra_cases)
    if context.size == "large":
        yield from _measure_cases(context, LLAMA_8B_CONFIG, cases)


def create_random_model(config: ModelConfig) -> Model:
    """A model that exists only in decoding's layout, in `config.dtype`."""

    def create_weight(shape: jax.ShapeDtypeStruct) -> jax.Array:
        normal = jax.random.normal(jax.random.key(shape.size), shape.shape, shape.dtype)
        return 0.02 * normal + (shape.ndim == 1)

    shapes = jax.tree.map(lambda shape: shape.update(dtype=config.dtype), get_param_shapes(config))
    model = Model(sharding.add_shardings(shapes), config)
    pieces = (
        (part, index, jax.tree.map(create_weight, targets))
        for part, index, targets in iterate_targets(model.params)
    )
    mesh = create_mesh(jax.local_devices()[:1], tensor=1)
    model.set_inference_params(InferenceParams.create(config, config.vocab_size, mesh, pieces))
    return model


def _measure_cases(
    context: BenchmarkContext, config: ModelConfig, cases: list[Case]
) -> Iterator[BenchmarkResult]:
    config = dataclasses.replace(config, dtype=context.dtype)
    baseline_process = _start_baseline(context, config)
    model = create_random_model(config)
    weights = model.get_inference_params()
    weight_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves((weights.blocks, weights.readout)))
    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(lambda case: case.run(model), cases))
    baselines = {}
    if baseline_process:
        output, _ = baseline_process.communicate("start\n")
        if baseline_process.returncode:
            print(f"torch.compile exited with {baseline_process.returncode}.", file=sys.stderr)
        else:
            baselines["torch.compile"] = json.loads(output.splitlines()[-1])["seconds"]

    for case in cases:
        results = [case.run(model) for _ in range(context.flags.rounds)]
        round_count = max(map(len, results[0].accepted))
        seconds = statistics.median(result.round_seconds for result in results) / round_count
        prefill_seconds = statistics.median(result.prefill_seconds for result in results)
        is_baseline_case = case == Case(case.kernel)
        profile = profile_kernels(lambda case=case: case.run(model)) if is_baseline_case else {}
        yield BenchmarkResult(
            f"A round, {case}",
            f"{config.layers} × {config.width}",
            seconds,
            baselines if is_baseline_case else {},
            context.estimate_read_seconds(weight_bytes),
            f"{case.batch_size / seconds:,.0f} rounds/s, weights at "
            f"{weight_bytes / seconds / 1e9:,.0f} GB/s, prefill {prefill_seconds * 1e3:.1f} ms",
            profile,
        )


def _start_baseline(context: BenchmarkContext, config: ModelConfig) -> subprocess.Popen[str] | None:
    if not context.flags.torch:
        return None
    settings = dataclasses.asdict(config) | {
        "query_heads": config.query_head_count,
        "kv_heads": config.kv_head_count,
        "batch_size": 1,
        "capacity": _CAPACITY,
        "rounds": context.flags.rounds,
    }
    command = [context.flags.torch, "-m", "benchmarks.peers.pytorch_decode", json.dumps(settings)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
