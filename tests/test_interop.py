"""Tests Hugging Face model import and export.

`python -m tests.in_transformers` and `python -m tests.in_vllm` run an export in those libraries.
"""

import errno
import json
import os
import re
import shutil
import stat
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxmtp
from jaxmtp.config.model import ExpertsConfig, YarnConfig
from jaxmtp.config.schema import Config, MeshConfig
from jaxmtp.hf import config_json, tensor_writer
from jaxmtp.main import main
from jaxmtp.model.layers import RotaryEmbedding, compute_rope_frequencies
from jaxmtp.parallel.sharding import make_mesh
from jaxmtp.training.initialization import apply_base_model_config, resolve_init_from
from tests.helpers import (
    VECTORS,
    assert_close,
    assert_identical,
    make_random_model,
    make_tiny_config,
    read_tensors,
)

MODEL_FAMILIES = ["qwen2", "qwen3", "llama3", "qwen3-moe", "mistral", "yarn"]
MOE_VECTORS = VECTORS.with_name("qwen3-moe")
MISTRAL_VECTORS = VECTORS.with_name("mistral")
YARN_VARIANTS = (VECTORS.with_name("yarn") / "variants.jsonl").read_text().splitlines()
INPUT_IDS = np.random.default_rng(0).integers(37, size=(1, 12))


def copy_model_with_edits(
    tmp_path,
    config_overrides=None,
    transform_tensors=lambda weights: weights,
    source_directory=VECTORS,
):
    directory = shutil.copytree(source_directory, tmp_path / "model")
    config = json.loads((directory / "config.json").read_text()) | (config_overrides or {})
    (directory / "config.json").write_text(json.dumps(config))
    save_file(
        transform_tensors(load_file(source_directory / "model.safetensors")),
        directory / "model.safetensors",
    )
    return directory


def assert_matches_transformers(directory, family, logits_key="logits"):
    model = jaxmtp.load(directory)
    expected = load_file(VECTORS.with_name(family) / "expected.safetensors")
    position_count = expected["logits"].shape[2]
    assert_close(
        (model(expected["inputs"]) @ model.readout.T)[:, :, -position_count:],
        expected[logits_key],
        1e-4,
    )
    return model, expected["greedy"][0].tolist()


@pytest.mark.parametrize("family", MODEL_FAMILIES)
def test_load_matches_transformers_logits_and_greedy_tokens(family):
    model, token_ids = assert_matches_transformers(VECTORS.with_name(family), family)
    assert jaxmtp.generate(model, [token_ids[:-40]], 40, draft=1).tokens == [token_ids[-40:]]


@pytest.mark.parametrize("family", ["llama3", "yarn"])
@pytest.mark.parametrize("rope_keys", [("rope_parameters",), ("rope_theta", "rope_scaling")])
def test_rope_config_round_trips_in_each_key_format(rope_keys, family, tmp_path):
    output_directory = jaxmtp.export(jaxmtp.load(VECTORS.with_name(family)), tmp_path)
    hf_config = json.loads((output_directory / "config.json").read_text())
    filtered_config = {
        key: value
        for key, value in hf_config.items()
        if key in rope_keys or not key.startswith("rope")
    }
    (output_directory / "config.json").write_text(json.dumps(filtered_config))
    assert_matches_transformers(output_directory, family)


def read_edited_config(directory, source_directory, overrides, removed_key=None):
    hf_config = json.loads((source_directory / "config.json").read_text())
    hf_config.pop(removed_key, None)
    (directory / "config.json").write_text(json.dumps(hf_config | overrides))
    return config_json.read_config(directory)


@pytest.mark.parametrize("variant_index", range(len(YARN_VARIANTS)))
def test_yarn_frequencies_and_scale_match_transformers(variant_index, tmp_path):
    variant = json.loads(YARN_VARIANTS[variant_index])
    config = read_edited_config(tmp_path, VECTORS, variant["config"], "rope_parameters")
    np.testing.assert_allclose(compute_rope_frequencies(config), variant["frequencies"], rtol=1e-6)
    scales = RotaryEmbedding.create(jnp.zeros(1, int), config).cos
    np.testing.assert_allclose(scales, variant["scale"], rtol=1e-6)
    assert config.context_length >= config.yarn.factor * config.yarn.original_length
    assert read_edited_config(tmp_path, VECTORS, config_json.to_hf_config(config)) == config


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"yarn": {"factor": 4}}, "model.yarn.original_length"),
        ({"yarn": {"original_length": 8}}, "model.yarn.factor"),
        ({"yarn": {"beta_fast": 0.5}}, "model.yarn.beta_fast"),
        ({"yarn": {"factor": 4, "original_length": 8}, "rope_scaling": (8, 1, 4, 8)}, "empty with"),
        ({"yarn": {}, "sliding_window": 8, "context_length": 9}, "model.sliding_window"),
    ],
)
def test_model_config_rejects_invalid_position_fields(fields, expected_message):
    with pytest.raises(jaxmtp.UserError, match=expected_message):
        make_tiny_config(**fields | {"yarn": YarnConfig(**fields["yarn"])})


def test_mistral_rejects_sequences_longer_than_its_window():
    model = jaxmtp.load(MISTRAL_VECTORS)
    with pytest.raises(jaxmtp.UserError, match=r"sliding_window \(200\), not 201"):
        model(np.zeros((1, 201), int))
    with pytest.raises(jaxmtp.UserError, match="context length of 200"):
        jaxmtp.generate(model, [[1] * 161], 40)
    with pytest.raises(jaxmtp.UserError, match=r"seq_len must be at most model\.sliding_window"):
        apply_base_model_config(Config(seq_len=201), model.config)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"sliding_window": None}, (0, 512, "llama")),
        ({"sliding_window": 1024}, (1024, 512, "mistral")),
        ({"max_position_embeddings": 32768}, (4096, 4096, "mistral")),
    ],
)
def test_mistral_window_determines_context_length_and_export_type(overrides, expected, tmp_path):
    config = read_edited_config(tmp_path, MISTRAL_VECTORS, overrides, "sliding_window")
    model_type = config_json.to_hf_config(config)["model_type"]
    assert (config.sliding_window, config.context_length, model_type) == expected


def test_load_matches_transformers_without_norm_topk_prob(tmp_path):
    directory = copy_model_with_edits(
        tmp_path, {"norm_topk_prob": False}, source_directory=MOE_VECTORS
    )
    model, _ = assert_matches_transformers(directory, "qwen3-moe", "unnormalized_logits")
    assert jaxmtp.load(jaxmtp.export(model, tmp_path / "out")).config == model.config


def fuse_experts(weights):
    expected = load_file(MOE_VECTORS / "expected.safetensors")
    fused = {name.removeprefix("fused/"): expected[name] for name in expected if "fused/" in name}
    return {name: weights[name] for name in weights if ".experts." not in name} | fused


def test_export_splits_fused_experts(tmp_path):
    directory = copy_model_with_edits(tmp_path, None, fuse_experts, MOE_VECTORS)
    assert main(["export", f"--model={directory}", f"--out={tmp_path}/out"]) == 0
    assert_identical(read_tensors(tmp_path / "out"), load_file(MOE_VECTORS / "model.safetensors"))
    assert "mlp_only_layers = [0]" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize("transform_tensors", [dict, fuse_experts])
def test_load_reads_expert_shards(transform_tensors, tmp_path):
    directory = copy_model_with_edits(tmp_path, None, transform_tensors, MOE_VECTORS)
    expected = jaxmtp.load(MOE_VECTORS).params
    with jax.set_mesh(make_mesh(MeshConfig(expert=2, tensor=2))):
        params = jaxmtp.load(directory).params
    expert_gate = params["blocks"]["experts"]["expert_gate"]
    assert expert_gate.addressable_shards[0].data.shape == (2, 2, 8, 2)
    assert_identical(params, expected)


def test_init_heads_last_block_rejects_a_trunk_with_experts(tmp_path):
    read_edited_config(tmp_path, MOE_VECTORS, {"num_mtp_layers": 0})
    with pytest.raises(jaxmtp.UserError, match="init_heads must be random or gain"):
        resolve_init_from(Config(init_from=str(tmp_path), init_heads="last_block"))


def test_export_of_a_bfloat16_moe_model_is_bfloat16(tmp_path):
    jaxmtp.export(jaxmtp.load(MOE_VECTORS, "bfloat16"), tmp_path)
    assert {tensor.dtype.name for tensor in read_tensors(tmp_path).values()} == {"bfloat16"}


@pytest.mark.parametrize(
    ("config_overrides", "transform_tensors", "expected_message"),
    [
        ({"mlp_only_layers": [0]}, dict, "mlp_only_layers"),
        ({"decoder_sparse_step": 2}, dict, "decoder_sparse_step"),
        ({"model_type": "qwen2_moe"}, dict, "qwen2_moe"),
        ({"moe_intermediate_size": 3}, dict, r"experts\.0\.\w+\.weight has shape"),
        ({"moe_intermediate_size": 3}, fuse_experts, r"experts\.\w+ has shape"),
        ({"num_hidden_layers": 1}, dict, "MTP modules with experts"),
    ],
)
def test_load_rejects_unsupported_experts(
    config_overrides, transform_tensors, expected_message, tmp_path
):
    with pytest.raises(jaxmtp.UserError, match=expected_message):
        jaxmtp.load(
            copy_model_with_edits(tmp_path, config_overrides, transform_tensors, MOE_VECTORS)
        )


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"experts": ExpertsConfig(count=2)}, "requires model.qk_norm"),
        ({"qk_norm": True, "sliding_window": 8, "context_length": 8}, "model.sliding_window"),
        ({"qk_norm": True, "qkv_bias": True}, "model.qkv_bias and model.qk_norm"),
    ],
)
def test_export_rejects_a_trunk_without_a_model_type(fields, expected_message):
    with pytest.raises(jaxmtp.UserError, match=expected_message):
        config_json.to_hf_config(make_tiny_config(**fields))


def test_default_export_names_the_format_for_vllm_and_llama_cpp(tmp_path, capsys):
    assert main(["export", f"--model={VECTORS}", f"--out={tmp_path}"]) == 0
    for text in (capsys.readouterr().out, (tmp_path / "README.md").read_text()):
        assert re.search(r"For vLLM or llama\.cpp, .*--format=vllm", text)
    assert json.loads((tmp_path / "config.json").read_text())["num_nextn_predict_layers"] == 3


def test_load_accepts_an_index_that_includes_the_heads(tmp_path):
    directory = copy_model_with_edits(tmp_path)
    shard_name = "model-00001-of-00001.safetensors"
    shard = (directory / "model.safetensors").rename(directory / shard_name)
    index = {"weight_map": dict.fromkeys(load_file(shard), shard_name)}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_identical(jaxmtp.load(directory).params, jaxmtp.load(VECTORS).params)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("llama-mtp", "bfloat16"),
        ("qwen2", "float32"),
        ("qwen3", "float16"),
        ("qwen3-moe", "bfloat16"),
        ("mistral", "float32"),
    ],
)
def test_export_preserves_imported_tensors(family, dtype, tmp_path):
    source_directory = copy_model_with_edits(
        tmp_path,
        transform_tensors=lambda weights: {
            name: weights[name].astype(jnp.dtype(dtype)) for name in weights
        },
        source_directory=VECTORS.with_name(family),
    )
    assert main(["export", f"--model={source_directory}", f"--out={tmp_path}/out"]) == 0
    source_tensors = load_file(source_directory / "model.safetensors")
    exported_tensors = read_tensors(tmp_path / "out")
    assert_identical(exported_tensors, source_tensors)
    assert {tensor.dtype.name for tensor in exported_tensors.values()} == {dtype}
    assert jaxmtp.load(tmp_path / "out").config == jaxmtp.load(source_directory).config


def test_export_round_trips_shared_heads_in_sharded_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_writer, "_SHARD_BYTES", 5_000)
    model = make_random_model(make_tiny_config(heads={"modules": 2}))
    jaxmtp.export(model, tmp_path)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 3
    assert_close(jaxmtp.load(tmp_path)(INPUT_IDS), model(INPUT_IDS))


@pytest.mark.parametrize(("export_format", "directory"), [("transformers", "."), ("vllm", "draft")])
def test_export_orders_embedding_before_hidden_state_in_eh_proj(export_format, directory, tmp_path):
    model = make_random_model(make_tiny_config(depth=1))
    merge_params = model.params["head_1"]["merge"]
    merge_params["kernel"] = merge_params["kernel"].at[:16].set(0)
    modified_ids = np.c_[INPUT_IDS[:, :-1], 36 - INPUT_IDS[:, -1:]]
    # Depth 1 ignores the changed token, so the 16 zeroed kernel rows multiply the token embedding.
    assert_identical(model(INPUT_IDS)[1], model(modified_ids)[1])
    jaxmtp.export(model, tmp_path, export_format)
    exported_weight = load_file(tmp_path / directory / "model.safetensors")[
        "model.layers.2.eh_proj.weight"
    ]
    assert (exported_weight != 0).all(0).tolist() == [False] * 16 + [True] * 16


def test_export_writes_vllm_tensor_names_and_config(tmp_path):
    model = make_random_model(make_tiny_config(depth=2, layers=1, qk_norm=True, tied_readout=True))
    jaxmtp.export(model, tmp_path, "vllm")
    module_names = [
        "enorm",
        "hnorm",
        "eh_proj",
        "final_layernorm",
        "input_layernorm",
        "post_attention_layernorm",
    ]
    module_names += [
        f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")
    ]
    module_names += [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    layer_tensor_names = {
        f"model.layers.{layer}.{module_name}.weight"
        for layer in (1, 2)
        for module_name in module_names
    }
    shared_tensor_names = {"model.embed_tokens.weight", "lm_head.weight"}
    assert (
        set(load_file(tmp_path / "draft/model.safetensors"))
        == layer_tensor_names | shared_tensor_names
    )
    expected_fields = {
        "num_nextn_predict_layers": 2,
        "first_k_dense_replace": 3,
        "qk_norm": True,
        "head_dim": 4,
    }
    for directory, family in ((".", "qwen3"), ("draft", "hy_v3")):
        hf_config = json.loads((tmp_path / directory / "config.json").read_text())
        assert hf_config.items() >= (expected_fields | {"model_type": family}).items()
    assert_close(jaxmtp.load(tmp_path)(INPUT_IDS), model(INPUT_IDS))


@pytest.mark.parametrize(
    ("config", "export_format"),
    [
        (make_tiny_config(heads={"kind": "parallel"}), "transformers"),
        (make_tiny_config(heads={"chaining": "pre_norm"}), "transformers"),
        (make_tiny_config(qkv_bias=True), "vllm"),
    ],
)
def test_export_requires_trunk_only_for_unsupported_heads(config, export_format, tmp_path):
    model = make_random_model(config)
    with pytest.raises(jaxmtp.UserError, match="trunk_only"):
        jaxmtp.export(model, tmp_path, export_format)
    assert not any(tmp_path.iterdir())
    assert set(
        jaxmtp.load(jaxmtp.export(model, tmp_path, export_format, trunk_only=True)).params
    ) == {
        "embedding",
        "readout",
        "blocks",
        "final_norm",
    }


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_export_overwrite_replaces_only_previous_export(tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    model = make_random_model(make_tiny_config())
    with pytest.raises(jaxmtp.UserError, match="Add --overwrite"):
        jaxmtp.export(model, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(tensor_writer, "_SHARD_BYTES", 10_000)
        jaxmtp.export(model, tmp_path, "vllm", overwrite=True)
    for filename in ("model.safetensors.bak", "draft/tokenizer.json"):
        (tmp_path / filename).write_text("mine")
    jaxmtp.export(model, tmp_path, overwrite=True)
    assert list(read_files(tmp_path).values()).count(b"mine") == 3
    assert list(tmp_path.rglob("*.safetensors")) == [tmp_path / "model.safetensors"]
    assert main(["export", f"--model={tmp_path}", f"--out={tmp_path}", "--overwrite"]) == 1


@pytest.mark.parametrize(
    ("filename", "has_export"),
    [
        ("README.md", False),
        ("config.json", False),
        ("tokenizer.json", False),
        ("generation_config.json", False),
        ("model-00001-of-00002.safetensors", False),
        ("draft/config.json", False),
        ("README.md", True),
        ("config.json", True),
    ],
)
def test_export_overwrite_rejects_replacing_user_files(filename, has_export, tmp_path):
    model = make_random_model(make_tiny_config())
    if has_export:
        jaxmtp.export(model, tmp_path)
    (tmp_path / filename).parent.mkdir(exist_ok=True)
    (tmp_path / filename).write_text('{"project": "uses jaxmtp"}')
    expected = read_files(tmp_path)
    with pytest.raises(jaxmtp.UserError, match=f"not an earlier jaxmtp export.*{filename}"):
        jaxmtp.export(model, tmp_path, overwrite=True)
    assert read_files(tmp_path) == expected


def test_export_overwrite_accepts_the_first_release_model_card(tmp_path):
    (copy_model_with_edits(tmp_path) / "README.md").write_text(
        "---\nlibrary_name: transformers\npipeline_tag: text-generation\ntags: [jaxmtp]\n---\n\n"
        "A language model of 9 parameters, without MTP heads, exported by jaxmtp.\n"
    )
    model = make_random_model(make_tiny_config())
    directory = jaxmtp.export(model, tmp_path / "model", overwrite=True)
    assert_identical(jaxmtp.load(directory).params, model.params)


def test_export_overwrite_recovers_from_an_interrupted_move(tmp_path, monkeypatch):
    model = make_random_model(make_tiny_config())
    replace_file = Path.replace

    def interrupt_second_move(source, target):
        if any(tmp_path.glob("[!.]*")):
            raise KeyboardInterrupt
        return replace_file(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", interrupt_second_move)
        with pytest.raises(KeyboardInterrupt):
            jaxmtp.export(model, tmp_path)
    jaxmtp.export(model, tmp_path, overwrite=True)
    assert_identical(jaxmtp.load(tmp_path).params, model.params)


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_export_files_have_the_umask_mode(umask, model_with_tokenizer, tmp_path):
    previous_umask = os.umask(umask)
    try:
        jaxmtp.export(model_with_tokenizer, tmp_path, "vllm")
    finally:
        os.umask(previous_umask)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


def test_export_reports_disk_full_error(tmp_path, monkeypatch, capsys):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tensor_writer.SafetensorsWriter, "write", raise_disk_full)
    assert main(["export", f"--model={VECTORS}", f"--out={tmp_path}"]) == 1
    assert "No space left" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_export_leaves_destination_unchanged_when_interrupted(tmp_path, monkeypatch):
    old_model, new_model = (make_random_model(make_tiny_config(), seed) for seed in (0, 1))
    jaxmtp.export(old_model, tmp_path / "old")

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("jaxmtp.hf.model_card.format_model_card", raise_interrupt)
    for directory_name in ("old", "new"):
        with pytest.raises(KeyboardInterrupt):
            jaxmtp.export(new_model, tmp_path / directory_name, overwrite=True)
    assert_identical(jaxmtp.load(tmp_path / "old").params, old_model.params)
    assert not any((tmp_path / "new").iterdir())


def test_export_preserves_generation_config(tmp_path):
    generation_config = {"do_sample": True, "top_p": 0.8, "bos_token_id": 1, "eos_token_id": [2, 3]}
    (copy_model_with_edits(tmp_path) / "generation_config.json").write_text(
        json.dumps(generation_config)
    )
    output_directory = jaxmtp.export(jaxmtp.load(tmp_path / "model"), tmp_path / "out")
    assert (
        json.loads((output_directory / "generation_config.json").read_text()) == generation_config
    )


@pytest.mark.parametrize(
    ("generation_config", "expected"),
    [
        ({"eos_token_id": [5, 6]}, [5, 6]),
        ({"eos_token_id": 0}, [0]),
        ({"eos_token_id": []}, []),
        ({"top_p": 0.5}, [2]),
    ],
)
def test_load_prefers_the_stop_ids_of_generation_config(generation_config, expected, tmp_path):
    directory = copy_model_with_edits(tmp_path, {"eos_token_id": 2})
    (directory / "generation_config.json").write_text(json.dumps(generation_config))
    model = jaxmtp.load(directory)
    assert list(model.stop_tokens) == expected
    assert jaxmtp.load(jaxmtp.export(model, tmp_path / "out")).stop_tokens == model.stop_tokens


def test_export_of_a_run_overrides_inherited_stop_ids(tmp_path):
    shutil.unpack_archive(VECTORS.parent / "format-1.tar.gz", tmp_path, filter="data")
    workdir = tmp_path / "sweep/objective.name=soft_mtp/seed-0"
    run_metadata = json.loads((workdir / "run.json").read_text())
    run_metadata["config"]["model"]["stop_tokens"] = [7, 9]
    (workdir / "run.json").write_text(json.dumps(run_metadata))
    (workdir / "generation_config.json").write_text('{"eos_token_id": 7, "top_p": 0.5}')
    model = jaxmtp.load(workdir)
    expected = [model.tokenizer.end_of_text_id, 7, 9]
    assert list(model.stop_tokens) == expected
    directory = jaxmtp.export(model, tmp_path / "out")
    generation_config = json.loads((directory / "generation_config.json").read_text())
    assert (generation_config["eos_token_id"], generation_config["top_p"]) == (expected, 0.5)


def test_load_accepts_a_tied_checkpoint_with_only_lm_head(tmp_path):
    model = make_random_model(make_tiny_config(tied_readout=True))
    weights_path = Path(jaxmtp.export(model, tmp_path, "vllm")) / "model.safetensors"
    weights = load_file(weights_path)
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    save_file(weights, weights_path)
    assert_identical(jaxmtp.load(tmp_path).params, model.params)


def test_load_reports_missing_tensor_name(tmp_path):
    missing_name = "model.layers.3.eh_proj.weight"
    with pytest.raises(jaxmtp.UserError, match=missing_name):
        jaxmtp.load(
            copy_model_with_edits(
                tmp_path,
                transform_tensors=lambda weights: {
                    name: weights[name] for name in weights if name != missing_name
                },
            )
        )


def test_load_rejects_pickle_checkpoint(tmp_path):
    directory = copy_model_with_edits(tmp_path)
    (directory / "model.safetensors").rename(directory / "pytorch_model.bin")
    with pytest.raises(jaxmtp.UserError, match="pickles"):
        jaxmtp.load(directory)


@pytest.mark.parametrize(
    ("config_overrides", "expected_message"),
    [
        ({"num_mtp_layers": 2}, "num_mtp_layers"),
        ({"model_type": "gemma"}, "gemma"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Llama"}}, "own.Llama"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "lacks the key 'factor'"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 0}}, "factor must be at least 1"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "attn_factor": 0.9}}, "attn_factor"),
        ({"rope_scaling": "yarn"}, "JSON object"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
        ({"intermediate_size": 57}, "mlp"),
    ],
)
def test_load_rejects_unsupported_or_inconsistent_config(
    tmp_path, config_overrides, expected_message
):
    with pytest.raises(jaxmtp.UserError, match=expected_message):
        jaxmtp.load(copy_model_with_edits(tmp_path, config_overrides))
