"""Tests `plan --compile` and the HLO cost model in `benchmarks.hlo_cost`."""

import importlib.util
import json
import subprocess

import pytest

from benchmarks import hlo_cost
from jaxmtp.main import main
from tests.helpers import make_command, make_run_flags

HAS_CUDA_PLUGIN = importlib.util.find_spec("jax_cuda13_plugin") is not None
SAMPLE_HLO = """
%fused (p: bf16[4,1000]) -> f32[1,1000] {
  %p = bf16[4,1000]{1,0} parameter(0)
  %wide = f32[4,1000]{1,0} convert(%p)
  ROOT %row = f32[1,1000]{1,0} slice(%wide), slice={[0:1], [0:1000]}
}

%body (x: bf16[4,1000]) -> f32[1,1000] {
  %x = bf16[4,1000]{1,0} parameter(0)
  ROOT %loop_fusion.3 = f32[1,1000]{1,0} fusion(%x), kind=kLoop, calls=%fused
}

ENTRY %main (a: f8e4m3fn[4096,2048]) -> f32[] {
  %a = f8e4m3fn[4096,2048]{1,0} parameter(0)
  %gemm = (bf16[4096,4096]{1,0}, s8[0]{0}) custom-call(%a, %a), \
custom_call_target="__cublas$lt$matmul$f8", backend_config={"lhs_contracting_dimensions":["1"]}
  ROOT %while = f32[] while(%a), condition=%c, body=%body, \
backend_config={"known_trip_count":{"n":"7"}}
}
"""


def test_estimate_kernel_costs_matches_expected_costs():
    matmul, fusion = hlo_cost.estimate_kernel_costs(hlo_cost.parse_module(SAMPLE_HLO))
    assert (matmul.category, fusion.category, fusion.launch_count) == ("matmul", "memory", 7)
    assert matmul.seconds == pytest.approx(2 * 4096 * 4096 * 2048 / 1200e12 + 2e-6)
    assert fusion.seconds == pytest.approx(7 * ((2000 + 4000) / 2.7e12 + 2e-6))


def test_plan_compile_reports_memory_of_attached_devices(tmp_path, capsys):
    hlo_file = tmp_path / "step.hlo"
    assert main(["plan", *make_run_flags(), "--compile", f"--hlo={hlo_file}", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["compiled_fits"]
    assert result["compiled_bytes_per_device"] > result["bytes"]["optimizer"]
    assert hlo_file.read_text().startswith("HloModule jit_train_step")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--hlo=step.hlo"], "--hlo needs --compile"),
        (["--compile", "--hlo=missing/step.hlo"], "existing directory"),
        (["--compile", "--device=v6e"], "NVIDIA --device, not TPU v6 lite"),
        pytest.param(
            ["--compile", "--device=h100"],
            "cuda extra",
            marks=pytest.mark.skipif(HAS_CUDA_PLUGIN, reason="jax_cuda13_plugin is installed."),
        ),
    ],
)
def test_plan_compile_rejects_invalid_flags(flags, message, capsys):
    assert main(["plan", *make_run_flags(), *flags]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.skipif(not HAS_CUDA_PLUGIN, reason="Requires the cuda extra.")
@pytest.mark.parametrize("quantization", ["none", "fp8"])
def test_h100_step_accumulates_weight_gradients_inside_matmuls(quantization, tmp_path):
    hlo_file = tmp_path / "step.hlo"
    overrides = {"layers": 1, "mtp.depth": 1, "quantization": quantization}
    flags = [f"--config.model.{name}={value}" for name, value in overrides.items()]
    flags += ["--config=soft_mtp_1b", "--config.accumulate=32", f"--hlo={hlo_file}"]
    subprocess.run(make_command("plan", "--device=h100", "--compile", *flags), check=True)
    hlo_lines = hlo_file.read_text().splitlines()
    gradient_matmuls = [
        line for line in hlo_lines if "__cublas" in line and "= (f32[1536,4608]" in line
    ]
    assert len(gradient_matmuls) == 2
    assert all('"beta":1' in line for line in gradient_matmuls)
    assert all(("matmul$f8" in line) == (quantization == "fp8") for line in gradient_matmuls)
