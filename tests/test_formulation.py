"""Tests the GPU formulation of the train step, forced on CPU, and its XLA compiler options."""

import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice

import jaxmtp
from jaxmtp.config.parsing import resolve_config
from jaxmtp.config.schema import MeshConfig
from jaxmtp.data.batches import Batch
from jaxmtp.hf import tensors
from jaxmtp.parallel import sharding
from jaxmtp.planning import costs, planner
from jaxmtp.platforms import hardware
from jaxmtp.platforms.compiler import get_compiler_options
from jaxmtp.platforms.formulation import force_formulation, get_formulation
from jaxmtp.training import compilation
from jaxmtp.training.step import compute_batch_gradients
from tests import reference, test_vectors
from tests.helpers import VECTORS, assert_close, make_random_model, make_run_config
from tests.test_kernels import H100, V6E, use_abstract_device
from tests.test_meshes import DENSE, EXPERTS, use_mesh
from tests.test_meshes import compute_gradients as compute_default_gradients
from tests.test_objectives import (
    OBJECTIVES,
    compute_fused_loss,
    compute_reference_loss,
    make_loss_inputs,
)
from tests.test_step import make_uneven_batch

MTP, SOFT_MTP, KL_MTP, MTP_D = test_vectors.OBJECTIVES


def compute_gpu_gradients(config, params, batch, **mesh_sizes):
    with force_formulation("gpu"), use_mesh(**mesh_sizes):
        params = jax.device_put(params, sharding.get_shardings(sharding.add_shardings(params)))
        batch = jax.device_put(batch, sharding.make_partition_spec("batch"))
        return jax.device_get(
            jax.jit(functools.partial(compute_batch_gradients, config))(params, batch, 0)
        )


@pytest.mark.parametrize(
    ("objective", "mesh_sizes"),
    [
        (MTP, {}),
        (KL_MTP, {"data": 2}),
        (SOFT_MTP, {"fsdp": 2}),
        (MTP_D, {"context": 2}),
        (SOFT_MTP, {"tensor": 2}),
    ],
    ids=lambda value: getattr(value, "name", None) or "-".join(value),
)
def test_gpu_formulation_matches_stored_vectors(objective, mesh_sizes):
    model = jaxmtp.load(VECTORS)
    expected = test_vectors.EXPECTED
    # vocab_size=131 is not divisible by the tensor axis size, so tile the vocabulary. This adds
    # log(copy_count) to each cross-entropy, and the copies' gradients sum to the original gradient.
    copy_count = mesh_sizes.get("tensor", 1)
    table_names = ("embedding", "readout")
    params = model.params | {
        name: jnp.tile(model.params[name], (copy_count, 1)) for name in table_names
    }
    model_config = dataclasses.replace(model.config, vocab_size=131 * copy_count)
    config = jaxmtp.Config(seq_len=24, accumulate=2, model=model_config, objective=objective)
    token_arrays = (np.tile(expected[name], (2, 1)) for name in ("inputs", "labels"))
    batch = Batch(*token_arrays, np.tile(expected["loss_mask"], (2, 1)).astype(bool))

    gradients, metrics = compute_gpu_gradients(config, params, batch, **mesh_sizes)
    gradients |= {name: gradients[name].reshape(copy_count, 131, -1).sum(0) for name in table_names}
    prefix = f"{objective.name}/grad/"
    expected_gradients = {
        key.removeprefix(prefix): tensor
        for key, tensor in expected.items()
        if key.startswith(prefix)
    }
    loss = metrics["loss"] - (1 + objective.weight) * math.log(copy_count)
    assert_close(loss, expected[f"{objective.name}/loss"], 1e-4)
    assert_close(tensors.from_params(gradients, model.config), expected_gradients, 1e-4)


@pytest.mark.parametrize(
    "mesh_sizes", [{"fsdp": 2, "expert": 2, "tensor": 2}, {"fsdp": 2}], ids=str
)
@pytest.mark.slow
def test_gpu_formulation_matches_default_with_experts(mesh_sizes):
    config = make_run_config(EXPERTS | {"objective.top_n": 20, "accumulate": 2})
    params = make_random_model(config.model).params
    actual = compute_gpu_gradients(config, params, make_uneven_batch(), **mesh_sizes)
    assert_close(actual, compute_default_gradients("soft_mtp", True), 2e-5)


@pytest.mark.parametrize(
    "overrides",
    [
        {"model.qkv_bias": True, "model.qk_norm": True, "model.tied_readout": True},
        {"model.mtp.modules": 1, "model.remat": "full", "freeze": "trunk"},
    ],
    ids=["qwen", "shared_frozen"],
)
def test_gpu_formulation_matches_default_for_model_variants(overrides):
    config = make_run_config(overrides | {"accumulate": 2})
    params = make_random_model(config.model).params
    expected = jax.jit(functools.partial(compute_batch_gradients, config))(
        params, make_uneven_batch(), 0
    )
    assert_close(compute_gpu_gradients(config, params, make_uneven_batch()), expected, 2e-5)


@pytest.mark.parametrize(
    "objective_name", ["mtp_d", "hybrid_kl", "attached", "ensemble", "log_acceptance"]
)
def test_float16_logits_match_objective_definition(objective_name):
    hidden_states, *other_inputs = make_loss_inputs(width=32)
    hidden_states = hidden_states.astype(jnp.bfloat16)
    with force_formulation("gpu"):
        actual = compute_fused_loss(
            (hidden_states, *other_inputs),
            OBJECTIVES[objective_name],
            chunk_size=5,
            float16_logits=True,
        )
    expected = compute_reference_loss(
        (hidden_states.astype(np.float32), *other_inputs), OBJECTIVES[objective_name]
    )
    assert_close(actual[0], expected[0], 1e-3)
    assert_close(actual[1], expected[1], 1e-2)


@pytest.mark.parametrize(("logit_std", "offset"), [(1, 0), (3, 0), (6, 0), (3, -100)])
def test_float16_logits_keep_soft_mtp_gradient_accuracy(logit_std, offset):
    """Compares with float32 logits when heads approximate the teacher and CE gradients cancel."""
    rng = np.random.default_rng(0)
    width = 64
    vocab_size = 4096
    teacher_states = rng.normal(size=(1, 1, 256, width))
    hidden_states = np.concatenate(
        [teacher_states, teacher_states + 0.2 * rng.normal(size=(3, 1, 256, width))]
    )
    readout = logit_std * rng.normal(size=(vocab_size, width)) / width**0.5
    hidden_states[..., 0] = 1
    readout[:, 0] = offset
    hidden_states = jnp.asarray(hidden_states, jnp.bfloat16)
    # Round readout to bfloat16, the precision of imported checkpoints.
    readout = jnp.asarray(readout, jnp.bfloat16).astype(jnp.float32)
    labels = jax.random.categorical(
        jax.random.key(0), hidden_states[0].astype(jnp.float32) @ readout.T
    )
    other_inputs = readout, labels, jnp.ones(hidden_states.shape[:3], bool)
    expected = jax.grad(reference.compute_loss)(
        hidden_states.astype(jnp.float32), *other_inputs, OBJECTIVES["kl_mtp"]
    )

    def measure_error(platform):
        with force_formulation(platform):
            _, gradients = compute_fused_loss(
                (hidden_states, *other_inputs), OBJECTIVES["soft_mtp"], float16_logits=True
            )
        actual = gradients[0].astype(jnp.float32) / 3
        return jnp.linalg.norm((actual - expected)[1:, ..., 1:]) / jnp.linalg.norm(expected[1:])

    baseline_error = measure_error("tpu")
    assert baseline_error < 0.05
    assert measure_error("gpu") <= 1.5 * baseline_error


@pytest.mark.parametrize(("platform", "has_collectives"), [("gpu", False), ("cpu", True)])
@pytest.mark.slow
def test_gpu_formulation_has_no_collectives_in_microbatch_loop(platform, has_collectives):
    with force_formulation(platform), use_mesh(data=2, fsdp=2):
        hlo_text = (
            compilation.lower_step(make_run_config(DENSE | {"accumulate": 2})).compile().as_text()
        )
    non_entry_hlo = hlo_text[: hlo_text.index("\nENTRY")]
    assert bool(re.search(r" (all-\w+|reduce-scatter)\(", non_entry_hlo)) == has_collectives


@pytest.mark.parametrize(
    ("preset", "device_spec", "expected"),
    [
        ("soft_mtp_1b", "h100", True),
        ("mtp_d_2b", "h100-8", True),
        ("mtp_d_moe", "h100-8", False),
        ("soft_mtp_1b", "l4-8", True),
        ("soft_mtp_1b", "l4", False),
        ("soft_mtp_1b", "v6e-8", False),
    ],
)
def test_converts_weights_once_requires_sufficient_memory(preset, device_spec, expected):
    devices = hardware.parse_device_spec(device_spec)
    mesh_sizes = MeshConfig().resolve_sizes(devices.count)
    assert costs.converts_weights_once(resolve_config(preset), devices.chip, mesh_sizes) == expected


def test_converts_weights_once_reserves_memory_for_one_sequence():
    config = resolve_config("soft_mtp_1b", {"seq_len": "16384"})
    assert planner.plan_run(config, hardware.parse_device_spec("a100-40gb-8")).fits


def test_mtp_loss_preserves_bfloat16_range_on_gpu():
    hidden_states, readout, *other_inputs = make_loss_inputs()
    inputs = (1e6 * hidden_states).astype(jnp.bfloat16), readout / 1e6, *other_inputs
    with force_formulation("gpu"):
        loss, _ = compute_fused_loss(inputs, OBJECTIVES["mtp"])
    assert_close(loss, compute_reference_loss(make_loss_inputs(), OBJECTIVES["mtp"])[0], 1e-2)


def test_get_formulation_reads_environment_variable(monkeypatch):
    monkeypatch.setenv("JAXMTP_FORMULATION", "gpu")
    assert get_formulation("cpu").unroll_layers
    monkeypatch.setenv("JAXMTP_FORMULATION", "cuda")
    with pytest.raises(jaxmtp.UserError, match="JAXMTP_FORMULATION must be one of cpu, gpu, tpu"):
        get_formulation()


def test_compiler_options_omit_options_set_in_xla_flags(monkeypatch):
    with use_abstract_device(H100, {"data": 1}):
        default_options = get_compiler_options()
        monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=/tmp --xla_gpu_enable_triton_gemm=true")
        assert set(default_options) - set(get_compiler_options()) == {"xla_gpu_enable_triton_gemm"}
    with use_abstract_device(V6E, {"data": 1}):
        assert get_compiler_options(deterministic=True) == {}


def test_compiler_options_exist_in_installed_xla():
    with use_abstract_device(H100, {"data": 8}):
        options = get_compiler_options(deterministic=True)
    assert options["xla_gpu_deterministic_ops"]
    assert options["xla_gpu_enable_latency_hiding_scheduler"]
    assert jax.jit(jnp.negative, compiler_options=options)(1) == -1


@pytest.mark.parametrize(
    ("device_kind", "overrides", "message"),
    [
        ("Tesla T4", {"model.dtype": "bfloat16"}, "model.dtype must be auto or float32 on a T4"),
        ("NVIDIA A100", {"kernel": "pallas_gpu"}, "kernel .* A100, which is not Hopper"),
        ("NVIDIA B200", {"kernel": "pallas_gpu"}, "kernel .* B200, which is not Hopper"),
        ("NVIDIA H100", {"kernel": "pallas_gpu", "model.dtype": "float32"}, "dtype=float32"),
        ("NVIDIA H100", {"kernel": "pallas_tpu"}, "kernel must be one that runs on a GPU"),
        ("TPU v6 lite", {"kernel": "pallas_tpu", "model.quantization": "fp8"}, "quantization"),
    ],
)
def test_check_backends_rejects_unsupported_config(device_kind, overrides, message):
    abstract_device = AbstractDevice(device_kind, 1, "tpu" if "TPU" in device_kind else "gpu")
    with (
        use_abstract_device(abstract_device, {"data": 1}),
        pytest.raises(jaxmtp.UserError, match=message),
    ):
        compilation.check_backends(make_run_config(overrides))
