"""Tests Pallas kernel outputs in interpret mode, and kernel lowering at full model size."""

import contextlib
import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import jaxmtp
from jaxmtp.config.parsing import resolve_config
from jaxmtp.model.masks import get_segment_starts
from jaxmtp.objectives.losses import create_loss_op
from jaxmtp.ops.attention import api as attention
from jaxmtp.ops.attention.cpu import compute_blocked_attention
from jaxmtp.ops.linear_loss import autotune, xla
from jaxmtp.parallel import sharding
from jaxmtp.planning import planner
from jaxmtp.platforms import hardware
from jaxmtp.platforms.formulation import force_formulation
from jaxmtp.platforms.offline import assume_cudnn
from jaxmtp.training.compilation import lower_step
from jaxmtp.training.initialization import resolve_init_from
from tests.helpers import ON_CPU, assert_close
from tests.test_objectives import (
    OBJECTIVES,
    compute_fused_loss,
    compute_reference_loss,
    make_loss_inputs,
)
from tests.test_plan_frozen import write_trunk_config

V6E = AbstractDevice("TPU v6 lite", 1, "tpu")
V5P = AbstractDevice("TPU v5p", 2, "tpu")
H100 = AbstractDevice("NVIDIA H100 80GB HBM3", 132, "gpu")


@pytest.fixture
def output(capfd, caplog):
    """Returns a reader of stdout and logs: JAX 0.11 prints data races and JAX 0.12 logs them."""
    return lambda: capfd.readouterr().out + caplog.text


@contextlib.contextmanager
def use_interpreter(kernel, read_output):
    """Runs `kernel` natively if its platform is attached, else interpreted with race detection."""
    if kernel == f"pallas_{jax.default_backend()}":
        yield
        return
    if kernel == "pallas_tpu":
        from jax.experimental.pallas import tpu

        interpret_mode = tpu.force_tpu_interpret_mode(tpu.InterpretParams(detect_races=True))
    else:
        from jax.experimental.pallas import mosaic_gpu as gpu

        interpret_mode = gpu.force_gpu_interpret_mode(gpu.InterpretGPUParams(detect_races=True))
    with interpret_mode:
        yield
    assert "RACE DETECTED" not in read_output()


@pytest.mark.parametrize("objective_name", ["soft_mtp", "mtp_d"])
def test_tpu_kernel_matches_reference(objective_name, output):
    inputs = make_loss_inputs(depth=2, length=70, width=24, vocab=1100)
    with use_interpreter("pallas_tpu", output):
        actual = jax.block_until_ready(
            compute_fused_loss(inputs, OBJECTIVES[objective_name], kernel="pallas_tpu")
        )
    assert_close(actual, compute_reference_loss(inputs, OBJECTIVES[objective_name]))


@pytest.mark.parametrize("objective_name", ["soft_mtp", "kl_mtp"])
def test_gpu_kernel_matches_reference(objective_name, output):
    # width=330 takes 6 contraction steps, so the 5 pipeline stages are reused.
    hidden_states, readout, *other_inputs = make_loss_inputs(
        depth=1, length=20, width=330, vocab=200
    )
    hidden_states = hidden_states.astype(jnp.bfloat16)
    readout = readout.astype(jnp.bfloat16).astype(np.float32)
    with force_formulation("gpu"), use_interpreter("pallas_gpu", output):
        actual = compute_fused_loss(
            (hidden_states, readout, *other_inputs), OBJECTIVES[objective_name], kernel="pallas_gpu"
        )
        jax.block_until_ready(actual)
    expected = compute_reference_loss(
        (hidden_states.astype(np.float32), readout, *other_inputs), OBJECTIVES[objective_name]
    )
    assert_close(actual[0], expected[0], 1e-4)
    assert_close(actual[1], expected[1], 1e-2)  # The logit gradient is rounded to bfloat16.


def test_gpu_kernel_matches_xla_in_fp8(output):
    hidden_states, *other_inputs = make_loss_inputs(depth=1, length=20, width=130, vocab=200)
    compute_loss = functools.partial(
        compute_fused_loss,
        (hidden_states.astype(jnp.bfloat16), *other_inputs),
        OBJECTIVES["kl_mtp"],
    )
    with force_formulation("gpu"), use_interpreter("pallas_gpu", output):
        actual = jax.block_until_ready(compute_loss(kernel="pallas_gpu", quantization="fp8"))
        assert_close(
            actual, compute_loss(kernel="xla", quantization="fp8", float16_logits=True), 1e-2
        )


def test_splash_attention_gradients_match_xla():
    rng = np.random.default_rng(0)
    query, key, value = (
        rng.normal(size=(2, 200, head_count, 64)).astype(np.float32) for head_count in (4, 2, 2)
    )
    segment_starts = get_segment_starts((rng.random((2, 200)) < 0.02).cumsum(1, dtype=np.int32))

    def compute_gradients(attention_fn):
        return jax.grad(lambda *qkv: jnp.sin(attention_fn(*qkv, segment_starts)).sum(), (0, 1, 2))(
            query, key, value
        )

    splash_fn = functools.partial(
        attention.compute_splash_attention, interpret=jax.default_backend() != "tpu"
    )
    xla_fn = functools.partial(attention.compute_causal_attention, backend="xla")
    assert_close(compute_gradients(splash_fn), compute_gradients(xla_fn), 1e-4)


def use_abstract_device(device, mesh_sizes):
    axis_types = (AxisType.Auto,) * len(mesh_sizes)
    mesh = AbstractMesh(
        tuple(mesh_sizes.values()), tuple(mesh_sizes), axis_types, abstract_device=device
    )
    return jax.sharding.use_abstract_mesh(mesh)


@pytest.mark.parametrize("preset", ["soft_mtp_1b", "mtp_d_2b", "mtp_d_moe"])
@pytest.mark.parametrize(("device_spec", "device"), [("v6e-256", V6E), ("v5p-128", V5P)])
@pytest.mark.slow
def test_train_step_lowers_for_tpu_pod_on_proposed_mesh(preset, device_spec, device):
    config = resolve_config(preset, {"kernel": "pallas_tpu"})
    plan = planner.propose_mesh(config, hardware.parse_device_spec(device_spec))
    assert plan.fits
    with use_abstract_device(device, plan.mesh):
        hlo_text = lower_step(
            dataclasses.replace(config, accumulate=plan.accumulate), "tpu"
        ).as_text()
    assert "project_vocabulary" in hlo_text
    assert "splash_mha" in hlo_text
    assert ("@tgmm" in hlo_text) == (preset == "mtp_d_moe")


@pytest.mark.slow
def test_drafter_step_for_qwen3_8b_lowers_for_v6e_8(tmp_path):
    write_trunk_config(tmp_path, "qwen3-8b")
    flags = {"kernel": "pallas_tpu", "init_from": str(tmp_path)}
    config, _ = resolve_init_from(resolve_config("add_drafter_8b", flags))
    assert (config.seq_len, config.objective.anchors) == (4096, 512)
    plan = planner.propose_mesh(config, hardware.parse_device_spec("v6e-8"))
    assert plan.fits
    with use_abstract_device(V6E, plan.mesh):
        lowered = lower_step(dataclasses.replace(config, accumulate=plan.accumulate), "tpu")
    assert "project_vocabulary" in lowered.as_text()


@pytest.mark.parametrize(
    ("device", "overrides", "expected_calls"),
    [
        (
            V6E,
            {"kernel": "pallas_tpu", "mesh.tensor": "2", "mesh.context": "2"},
            ["project_vocabulary", "splash_mha"],
        ),
        (
            V6E,
            {
                "kernel": "pallas_tpu",
                "objective.name": "mtp_d",
                "model.vocab_size": "50257",
                "data.document_masking": "true",
            },
            ["project_vocabulary", "nth_largest", "splash_mha"],
        ),
        (H100, {"kernel": "pallas_gpu", "model.attention": "xla"}, ["mosaic_gpu"]),
        (
            H100,
            {"kernel": "xla", "model.attention": "pallas_gpu", "data.document_masking": "true"},
            ["packed_attention_forward", "packed_attention_key_value_grad"],
        ),
    ],
)
def test_train_step_lowers_1b_preset_with_selected_kernels(device, overrides, expected_calls):
    config = resolve_config("soft_mtp_1b", {"accumulate": "8", **overrides})
    with use_abstract_device(device, config.mesh.resolve_sizes(8)):
        hlo_text = lower_step(config, "tpu" if device is V6E else "cuda").as_text()
    assert [call for call in expected_calls if call in hlo_text] == expected_calls


@pytest.mark.parametrize("document_masking", ["false", "true"])
def test_train_step_lowers_1b_preset_without_recomputing_cudnn_forward(
    document_masking, monkeypatch
):
    overrides = {"accumulate": "8", "kernel": "xla", "data.document_masking": document_masking}
    config = resolve_config("soft_mtp_1b", overrides)
    # cuDNN lowering requires concrete devices, so mock the CPU devices as A100s.
    chip = hardware.parse_device_spec("a100").chip
    monkeypatch.setattr(hardware, "get_platform", lambda: "gpu")
    monkeypatch.setattr(hardware, "get_current_chip", lambda: chip)
    with assume_cudnn(chip), jax.set_mesh(sharding.make_mesh(config.mesh)):
        hlo_text = lower_step(config, "cuda").as_text()
    call_suffixes = re.findall(r"__cudnn\$fmha\w*?Softmax(Backward)?\b", hlo_text)
    assert call_suffixes.count("") == call_suffixes.count("Backward") > 0


@pytest.mark.parametrize(
    ("device", "dtype", "seq_len", "expected"),
    [
        (V6E, "bfloat16", 2048, "splash"),
        (V6E, "bfloat16", 16, "xla"),
        (H100, "bfloat16", 2048, "cudnn"),
        (H100, "float32", 2048, "xla"),
    ],
)
def test_select_attention_backend_depends_on_device_dtype_and_length(
    device, dtype, seq_len, expected
):
    with use_abstract_device(device, {"data": 1}):
        assert attention.select_attention_backend("auto", jnp.dtype(dtype), 64, seq_len) == expected


@pytest.mark.skipif(not ON_CPU, reason="Requires a CPU, where these backends are unsupported.")
def test_explicit_backend_raises_instead_of_falling_back():
    for backend in ("cudnn", "pallas_gpu", "splash"):
        with pytest.raises(jaxmtp.UserError, match=backend):
            attention.select_attention_backend(backend, jnp.dtype("float32"), 64, 2048)
    for backend in ("pallas_tpu", "pallas_gpu"):
        with pytest.raises(ValueError, match=r"pallas_gpu|interpret"):
            compute_fused_loss(make_loss_inputs(), jaxmtp.Objective(), kernel=backend)


@pytest.mark.parametrize(
    ("logsumexp_offset", "candidate_seconds", "expected"),
    [(0, 0.5, "pallas_tpu"), (0, 2, "xla"), (1, 0.5, "xla"), (None, 0.5, "xla")],
    ids=["faster", "slower", "incorrect", "raises"],
)
@pytest.mark.slow
def test_autotune_selects_and_caches_fastest_correct_kernel(
    logsumexp_offset, candidate_seconds, expected, monkeypatch, tmp_path
):
    def project_with_offset(hidden_states, readout, vocab_size):
        logits, logsumexp = xla.project_logits(hidden_states, readout, vocab_size)
        return logits, logsumexp + logsumexp_offset

    def select_kernel():
        shape = (4, 2, 11, 8)
        return create_loss_op(jaxmtp.Objective(), shape, 53, "float32", "auto").kernel

    jax.clear_caches()
    monkeypatch.setenv("JAXMTP_CACHE", str(tmp_path))
    monkeypatch.setitem(autotune.CANDIDATES, jax.default_backend(), ("xla", "pallas_tpu"))
    monkeypatch.setattr(
        "jaxmtp.ops.linear_loss.pallas_tpu.BACKEND",
        dataclasses.replace(xla.BACKEND, project_logits=project_with_offset),
    )
    timings = iter([1, candidate_seconds])
    monkeypatch.setattr(hardware, "measure_min_seconds", lambda function: next(timings))
    traced_kernels = []
    jax.eval_shape(lambda: traced_kernels.append(select_kernel()))
    assert [*traced_kernels, select_kernel()] == [expected, expected]
    jax.clear_caches()


@pytest.mark.parametrize(("seq_len", "document_masking"), [(5, False), (150, True), (520, False)])
def test_blocked_attention_matches_dot_product_attention(seq_len, document_masking):
    rng = np.random.default_rng(seq_len)
    inputs = [
        rng.normal(size=(2, seq_len, head_count, 8)).astype(np.float32) for head_count in (4, 2, 2)
    ]
    segment_ids = np.sort(rng.integers(3, size=(2, seq_len))) if document_masking else None
    mask = segment_ids[:, None, :, None] == segment_ids[:, None, None] if document_masking else None

    def compute_with_gradients(attention_fn):
        attention_output, pullback = jax.vjp(attention_fn, *inputs)
        return attention_output, pullback(jnp.cos(attention_output))

    compute_actual = jax.jit(
        lambda: compute_with_gradients(lambda *qkv: compute_blocked_attention(*qkv, segment_ids))
    )
    reference_fn = functools.partial(jax.nn.dot_product_attention, mask=mask, is_causal=True)
    assert_close(compute_actual(), jax.jit(lambda: compute_with_gradients(reference_fn))())
