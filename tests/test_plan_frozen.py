"""`plan` for drafters on large frozen trunks, from a config.json without weights."""

import json
import subprocess

import pytest

from jaxmtp.main import main
from tests.helpers import make_command
from tests.test_plan_compile import HAS_CUDA_PLUGIN

SHAPE_KEYS = (
    *("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "intermediate_size"),
    "num_attention_heads",
)
SHAPES = {
    "qwen3-8b": ("qwen3", 151_936, 4096, 36, 12_288, 32),
    "qwen3-32b": ("qwen3", 151_936, 5120, 64, 25_600, 64),
    "llama-70b": ("llama", 128_256, 8192, 80, 28_672, 64),
}
# The model, its published parameter count, and the devices.
TARGETS = [
    ("qwen3-8b", 8_190_735_360, "h100"),
    ("qwen3-32b", 32_762_123_264, "h100-8"),
    ("llama-70b", 70_553_706_496, "h100-8"),
]
H100_BYTES = 60 * 2**30  # JAX's default memory fraction, 75%, of 80 GiB.


def write_trunk_config(directory, name, dtype="bfloat16"):
    hf_config = dict(zip(SHAPE_KEYS, SHAPES[name], strict=True))
    hf_config |= {"num_key_value_heads": 8, "head_dim": 128, "torch_dtype": dtype}
    (directory / "config.json").write_text(json.dumps(hf_config))


def make_plan_arguments(directory, name, device, dtype="bfloat16", preset="add_heads_8b"):
    write_trunk_config(directory, name, dtype)
    flags = [f"--config={preset}", f"--config.init_from={directory}", f"--device={device}"]
    return ["plan", *flags, "--json"]


def run_plan(arguments, capsys):
    assert main(arguments) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(("name", "parameter_count", "device"), TARGETS)
def test_plan_fits_heads_and_regeneration(name, parameter_count, device, tmp_path, capsys):
    plan = run_plan(make_plan_arguments(tmp_path, name, device), capsys)
    assert plan["fits"]
    assert plan["bytes_per_device"] <= H100_BYTES
    shard_count = plan["mesh"]["fsdp"] * plan["mesh"]["tensor"]
    assert plan["bytes"]["frozen_weights"] == pytest.approx(2 * parameter_count / shard_count, 1e-3)

    regeneration = plan["regeneration"]
    assert regeneration["tensor"] * regeneration["replicas"] == plan["devices"]
    layers = SHAPES[name][3]
    cache_bytes = regeneration["slots"] * 2048 * layers * 2 * 8 * 128 * 2
    minimum = (2 * parameter_count + cache_bytes) / regeneration["tensor"]
    assert minimum <= regeneration["bytes_per_device"] <= H100_BYTES
    assert regeneration["flops"] == pytest.approx(2 * parameter_count * 1e8, 0.05)
    assert plan["seconds"] > regeneration["seconds"] > regeneration["flops"] / (8 * 989e12)


@pytest.mark.parametrize(
    ("dtype", "flags", "itemsize"),
    [("float32", [], 4), ("float32", ["--config.frozen_dtype=bfloat16"], 2), ("float16", [], 2)],
)
def test_plan_counts_frozen_weights_in_their_dtype(dtype, flags, itemsize, tmp_path, capsys):
    plan = run_plan(make_plan_arguments(tmp_path, "qwen3-8b", "h100", dtype) + flags, capsys)
    assert plan["bytes"]["frozen_weights"] == itemsize * 8_190_735_360


def test_plan_does_not_fit_if_only_regeneration_does_not(tmp_path, capsys):
    """Training shards over all 64 chips, and regeneration only over one host's four."""
    arguments = make_plan_arguments(tmp_path, "llama-70b", "v6e-64")
    plan = run_plan([*arguments, "--config.batch_size=64"], capsys)
    assert plan["bytes_per_device"] < 32 * 2**30
    assert not plan["fits"]
    assert "does not fit on 4 device(s)" in plan["regeneration"]["error"]


@pytest.mark.skipif(not HAS_CUDA_PLUGIN, reason="Requires the cuda extra.")
@pytest.mark.parametrize(
    ("name", "device", "preset"),
    [
        *((name, device, "add_heads_8b") for name, _, device in TARGETS),
        ("qwen3-8b", "h100", "add_drafter_8b"),
    ],
)
def test_plan_agrees_with_h100_compiler(name, device, preset, tmp_path):
    arguments = make_plan_arguments(tmp_path, name, device, preset=preset)
    command = make_command(*arguments, "--compile")
    plan = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert plan["compiled_fits"]
    assert plan["bytes_per_device"] == pytest.approx(plan["compiled_bytes_per_device"], 0.15)
