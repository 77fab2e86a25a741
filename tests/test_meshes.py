"""Loss and gradients on each mesh axis match a single device, on packed and masked batches."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest

import jaxmtp
from jaxmtp.config.schema import MeshConfig
from jaxmtp.parallel import sharding
from jaxmtp.planning import planner
from jaxmtp.platforms import hardware
from jaxmtp.training import compilation
from jaxmtp.training.initialization import create_initial_params
from jaxmtp.training.step import compute_batch_gradients
from tests.helpers import assert_close, assert_identical, make_random_model, make_run_config
from tests.test_objectives import (
    OBJECTIVES,
    compute_fused_loss,
    compute_reference_loss,
    make_loss_inputs,
)
from tests.test_step import make_uneven_batch

DENSE = {
    "model.width": 32,
    "model.head_dim": 4,
    "model.kv_heads": 2,
    "model.vocab_size": 304,
    "model.layers": 1,
}
EXPERTS = DENSE | {
    "model.experts.count": 8,
    "model.experts.ffn_width": 16,
    "model.experts.balance_weight": 1,
}
SINGLE_AXIS_MESHES = [{axis: 8} for axis in ("data", "fsdp", "expert", "context", "tensor")]
MULTI_AXIS_MESHES = [
    {"fsdp": 2, "context": 2, "tensor": 2},
    {"data": 2, "expert": 2, "tensor": 2},
    {"fsdp": 2, "expert": 2, "context": 2},
]


def use_mesh(**axis_sizes):
    device_count = np.prod(list(axis_sizes.values()), dtype=int)
    return jax.set_mesh(
        sharding.make_mesh(MeshConfig(**{"fsdp": 1} | axis_sizes), jax.devices()[:device_count])
    )


@functools.cache
def compute_gradients(objective_name, has_experts, **axis_sizes):
    overrides = {
        "objective.name": objective_name,
        "objective.top_n": 20,
        "accumulate": 2 if len(axis_sizes) > 1 else 1,
    }
    config = make_run_config((EXPERTS if has_experts else DENSE) | overrides)
    params = make_random_model(config.model).params
    with use_mesh(**axis_sizes):
        params = jax.device_put(params, sharding.get_shardings(sharding.add_shardings(params)))
        batch = jax.device_put(make_uneven_batch(), sharding.make_partition_spec("batch"))
        return jax.device_get(
            jax.jit(functools.partial(compute_batch_gradients, config))(params, batch, 0)
        )


def generate_mesh_cases():
    """Yields one default case per mesh; other models and objectives are marked `exhaustive`."""
    for index, axis_sizes in enumerate(SINGLE_AXIS_MESHES + MULTI_AXIS_MESHES):
        for has_experts in [True] if "expert" in axis_sizes else [False, True]:
            for objective_name in ("soft_mtp", "mtp_d"):
                is_default_model = has_experts == ("expert" in axis_sizes)
                is_default_objective = (objective_name == "mtp_d") == (index % 2 == 0)
                is_default = is_default_model and is_default_objective
                case_id = "-".join([objective_name, "moe" if has_experts else "dense", *axis_sizes])
                yield pytest.param(
                    objective_name,
                    has_experts,
                    axis_sizes,
                    id=case_id,
                    marks=[] if is_default else pytest.mark.exhaustive,
                )


@pytest.mark.parametrize(
    ("objective_name", "has_experts", "axis_sizes"), list(generate_mesh_cases())
)
@pytest.mark.slow
def test_batch_gradients_on_mesh_match_single_device(objective_name, has_experts, axis_sizes):
    assert_close(
        compute_gradients(objective_name, has_experts, **axis_sizes),
        compute_gradients(objective_name, has_experts),
        1e-5,
    )


@pytest.mark.parametrize(
    "objective_name",
    ["hybrid_kl", "attached", "attached_whole", "ensemble", "tv", "log_acceptance"],
)
def test_mtp_loss_divergences_match_reference_with_sharded_vocabulary(objective_name):
    inputs = make_loss_inputs(vocab=56)
    with use_mesh(tensor=4):
        actual = compute_fused_loss(inputs, OBJECTIVES[objective_name], chunk_size=5)
    assert_close(actual, compute_reference_loss(inputs, OBJECTIVES[objective_name]))


def test_model_hidden_states_match_single_device_under_context_parallelism():
    model = make_random_model(make_run_config(DENSE).model)
    batch = make_uneven_batch()
    expected = model(batch.inputs, batch.segment_ids)
    with use_mesh(context=8):
        assert_close(model(batch.inputs, batch.segment_ids), expected)


def test_initial_params_are_sharded_and_independent_of_mesh():
    config = make_run_config(EXPERTS)
    with use_mesh(fsdp=2, expert=2, tensor=2):
        sharded_params = create_initial_params(config, None)
    expert_up = sharded_params["blocks"]["experts"]["expert_up"]
    assert expert_up.addressable_shards[0].data.shape == (1, 4, 16, 8)
    assert_identical(sharded_params, create_initial_params(config, None))


def test_train_step_has_no_collectives_in_chunk_loop_under_fsdp():
    with use_mesh(fsdp=8):
        config = make_run_config(DENSE | {"seq_len": 512})
        hlo_text = compilation.lower_step(config).compile().as_text()
    collective_op_names = re.findall(
        r" (?:all-\w+|reduce-scatter|collective-permute)\(.*op_name=\"(.*?)\"", hlo_text
    )
    assert any("vocabulary_pass" in op_name for op_name in collective_op_names)
    assert "vocabulary_pass/shard_map/while" in hlo_text
    assert not any(re.search("vocabulary_pass.*while", op_name) for op_name in collective_op_names)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"mesh.data": 3}, "8 device.*nearest are 2 and 4"),
        ({"batch_size": 12}, "batch_size=8 or 16, and .*=4"),
        ({"mesh.tensor": 4, "model.query_heads": 6}, r"query_heads=4 or 8, and .*=2\."),
        ({"mesh.context": 4, "seq_len": 18}, r"seq_len=16 or 20, and mesh.context=2\."),
        ({"mesh.expert": 2}, "mesh.expert must be 1"),
        ({"accumulate": 2}, r"accumulate must be one of \[1\]"),
    ],
)
def test_plan_run_reports_nearest_valid_values_for_indivisible_mesh(overrides, message):
    with pytest.raises(jaxmtp.UserError, match=message):
        planner.plan_run(make_run_config(DENSE | overrides), hardware.parse_device_spec("h100-8"))


def test_mesh_config_data_axis_spans_slices():
    assert MeshConfig(tensor=2).resolve_sizes(16, slice_count=2) == dataclasses.asdict(
        MeshConfig(2, 4, tensor=2)
    )
    with pytest.raises(jaxmtp.UserError, match="4 slices"):
        MeshConfig(data=2).resolve_sizes(16, slice_count=4)


@pytest.mark.slow
def test_generate_on_mesh_matches_greedy_decoding_for_moe_model():
    model = make_random_model(make_run_config(EXPERTS).model)
    tokens = [5, 6, 7]
    with use_mesh(fsdp=2, expert=2, tensor=2):
        sharded_model = model.replace(
            params=jax.device_put(
                model.params, sharding.get_shardings(sharding.add_shardings(model.params))
            )
        )
        tokens += jaxmtp.generate(sharded_model, [tokens], 20, draft="2,1@99").tokens[0]
    assert (model([tokens])[0, 0] @ model.readout.T).argmax(-1)[2:-1].tolist() == tokens[3:]
