"""The XLA options that training and decoding set on each platform."""

import os
import re

import jax

from jaxmtp.platforms import hardware

type CompilerOptions = dict[str, bool | int | str]

_OPTIONS: dict[str, CompilerOptions] = {
    # The default scheduler runs all updates concurrently, so all their buffers are live.
    "cpu": {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"},
    "gpu": {
        # Only cuBLAS accumulates a weight gradient inside its matmul. It also autotunes faster.
        "xla_gpu_enable_triton_gemm": False,
        # The weights are already fused. The merger would concatenate operands in every call.
        "xla_gpu_dot_merger_threshold_mb": 0,
        # Without Triton matmuls, this fusion computes a scanned layer's projections twice.
        "xla_gpu_enable_dynamic_slice_fusion": False,
        # It compiles every elementwise kernel several times, which takes minutes when unrolled.
        "xla_gpu_experimental_enable_fusion_autotuner": False,
    },
}
_MULTI_GPU_OPTIONS: CompilerOptions = {"xla_gpu_enable_latency_hiding_scheduler": True}
_DETERMINISTIC_GPU_OPTIONS: CompilerOptions = {
    "xla_gpu_deterministic_ops": True,
    "xla_gpu_exclude_nondeterministic_ops": True,
}


_DECODING_GPU_OPTIONS: CompilerOptions = {
    "xla_gpu_dot_merger_threshold_mb": 0,
    "xla_gpu_experimental_enable_fusion_autotuner": False,
    # With WHILE, the whole decode loop is one CUDA graph. Otherwise each round synchronizes with
    # the host.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,WHILE",
    "xla_gpu_graph_min_graph_size": 1,
    "xla_gpu_enable_dynamic_slice_fusion": False,  # It would split the graph.
}


def get_compiler_options(deterministic: bool = False) -> CompilerOptions:
    """Options for the current mesh's platform, except those that XLA_FLAGS sets.

    `deterministic` excludes atomics and autotuning, which only GPUs use.
    """
    platform = hardware.get_platform()
    options = dict(_OPTIONS.get(platform, {}))
    if platform == "gpu":
        options |= _MULTI_GPU_OPTIONS if jax.sharding.get_abstract_mesh().size > 1 else {}
        options |= _DETERMINISTIC_GPU_OPTIONS if deterministic else {}
    return _remove_user_options(options)


def get_decoding_options() -> CompilerOptions:
    """Options for decoding on the current mesh's platform, except those that XLA_FLAGS sets."""
    return _remove_user_options(_DECODING_GPU_OPTIONS if hardware.get_platform() == "gpu" else {})


def _remove_user_options(options: CompilerOptions) -> CompilerOptions:
    user_flags = re.findall(r"--(\w+)", os.environ.get("XLA_FLAGS", ""))
    return {name: value for name, value in options.items() if name not in user_flags}


def get_reduction_options() -> CompilerOptions | None:
    """For a program that only reduces. This pass would make a CPU materialize what it sums."""
    is_cpu = hardware.get_platform() == "cpu"
    return {"xla_disable_hlo_passes": "tree_reduction_rewriter"} if is_cpu else None
