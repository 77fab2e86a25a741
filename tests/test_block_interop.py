"""Tests the export and import of block drafters.

`tests.in_speculators` and `tests.in_llama_cpp` run an exported drafter in those programs.
"""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxmtp
from jaxmtp.errors import UserError
from jaxmtp.hf import drafter_import, drafter_servers
from jaxmtp.hf.drafter_card import format_drafter_card
from jaxmtp.main import main
from jaxmtp.parallel import sharding
from jaxmtp.runs import checkpoints
from jaxmtp.utils import hub
from tests import helpers, in_speculators
from tests.helpers import assert_close, assert_identical, make_random_model, make_run_config
from tests.test_interop import copy_model_with_edits
from tests.test_meshes import use_mesh

VECTORS = helpers.VECTORS.with_name("block-drafter")
TARGET = VECTORS / "target"
FINGERPRINT_KEY = "jaxmtp_target_fingerprint"
DFLASH_INPUTS = {"mask_token_id": 5, "target_layer_ids": [0, 2]}


def load_pair(method="dspark"):
    return jaxmtp.load(TARGET, drafter=VECTORS / method)


def read_config(directory):
    return json.loads((directory / "config.json").read_text())


def copy_drafter(tmp_path, settings=None, tensors=None, method="dspark"):
    """A tensor of None is removed."""

    def replace_tensors(stored):
        return {n: value for n, value in (stored | (tensors or {})).items() if value is not None}

    return copy_model_with_edits(tmp_path, settings, replace_tensors, VECTORS / method)


def replace_drafter(config, **changes):
    return dataclasses.replace(config, drafter=dataclasses.replace(config.drafter, **changes))


@pytest.mark.parametrize("method", ["dspark", "dflash"])
def test_logits_loss_and_gradients_match_speculators(method):
    in_speculators.compare_outputs(VECTORS, method)


@pytest.mark.parametrize("method", ["dspark", "dflash"])
def test_export_writes_the_checkpoint_that_speculators_ran(method, tmp_path):
    jaxmtp.export(load_pair(method), tmp_path, "dspark", dtype="float32")
    assert read_config(tmp_path) == read_config(VECTORS / method)
    assert_identical(*(load_file(d / "model.safetensors") for d in (tmp_path, VECTORS / method)))


@pytest.mark.parametrize(("confidence_head", "sample_from_anchor"), [(True, False), (False, True)])
def test_drafter_without_markov_head_exports_with_zeros(
    confidence_head, sample_from_anchor, tmp_path
):
    changes = {"confidence_head": confidence_head, "sample_from_anchor": sample_from_anchor}
    pair = load_pair()
    model = make_random_model(replace_drafter(pair.config, markov_rank=0, **changes))
    model = model.replace(params=pair.params | {"drafter": model.params["drafter"]})
    loaded = jaxmtp.load(TARGET, drafter=jaxmtp.export(model, tmp_path, "dspark", dtype="float32"))
    assert read_config(tmp_path)["architectures"] == ["Qwen3DSparkModel"]
    assert loaded.config == replace_drafter(model.config, markov_rank=32)
    expected = dict.fromkeys(("markov_embedding", "markov_readout"), np.zeros((37, 32)))
    expected |= model.params["drafter"]
    if confidence_head:
        expected["confidence_weight"] = np.pad(expected["confidence_weight"], (0, 32))
    assert_identical(loaded.params["drafter"], expected)


def test_other_formats_do_not_silently_drop_the_drafter(tmp_path):
    model = load_pair()
    for format in ("transformers", "vllm"):
        with pytest.raises(UserError, match=r"--format=dspark.*--trunk_only"):
            jaxmtp.export(model, tmp_path, format)
    with pytest.raises(UserError, match="--trunk_only"):
        jaxmtp.export(model, tmp_path, "dspark", trunk_only=True)
    trunk = jaxmtp.load(jaxmtp.export(model, tmp_path, trunk_only=True))
    assert_identical(trunk.params, jaxmtp.load(TARGET).params)
    with pytest.raises(UserError, match="no block drafter"):
        jaxmtp.export(trunk, tmp_path / "drafter", "dspark")


def test_export_command_follows_the_overwrite_rules(tmp_path, capsys):
    argv = ["export", f"--model={TARGET}", "--format=dspark", f"--out={tmp_path}"]
    assert main([*argv, f"--drafter={VECTORS / 'dspark'}"]) == 0
    stored = load_file(tmp_path / "model.safetensors")
    assert {tensor.dtype.name for tensor in stored.values()} == {"bfloat16"}
    assert main([*argv, f"--drafter={VECTORS / 'dflash'}"]) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert main([*argv, f"--drafter={tmp_path}", "--overwrite"]) == 1
    assert "own directory" in capsys.readouterr().err
    assert main([*argv, f"--drafter={VECTORS / 'dflash'}", "--overwrite"]) == 0
    assert read_config(tmp_path)["architectures"] == ["DFlashDraftModel"]


def test_hub_pair_loads_and_its_card_names_the_target(monkeypatch):
    directories = {"owner/target": TARGET, "owner/drafter": VECTORS / "dspark"}
    fetch = hub.fetch_model_files
    monkeypatch.setattr(hub, "fetch_model_files", lambda name, _: fetch(directories[name], ()))
    card = format_drafter_card(jaxmtp.load("owner/target", drafter="owner/drafter"))
    for expected in (
        "base_model: owner/target\n",
        "only in llama.cpp",
        "--spec-type draft-dspark \\\n  --spec-draft-n-max 4\n",
        "vllm serve owner/target ",
        '"method": "dspark", "model": "DRAFTER_DIRECTORY", "num_speculative_tokens": 4}',
        "--model-path owner/target --speculative-algorithm DSPARK",
        "--speculative-num-draft-tokens 5\n",
        "## vLLM on TPU\n\nNot supported",
    ):
        assert expected in card


@pytest.mark.parametrize(
    ("method", "changes", "expected"),
    [
        ("dspark", {"rope_scaling": (8, 1, 4, 32)}, []),
        ("dspark", {"qkv_bias": True}, ["llama.cpp", "SGLang"]),
        ("dflash", {"rope_base": 100.0}, []),
        ("dflash", {}, ["vLLM on TPU"]),
        ("dflash", {"rope_base": 100.0, "rope_scaling": (8, 1, 4, 32)}, ["vLLM on TPU"]),
    ],
)
def test_card_omits_incompatible_servers(method, changes, expected):
    model = load_pair(method)
    config = dataclasses.replace(model.config, **changes)
    assert list(drafter_servers.get_server_incompatibilities(config)) == expected
    card = format_drafter_card(model.replace(config=config))
    for server in ("llama.cpp", "vLLM", "SGLang", *["vLLM on TPU"] * (method == "dflash")):
        assert (f"## {server}\n\nNot supported" in card) == (server in expected)


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("dspark", {"draft_vocab_size": 20}, "reduced draft vocabulary"),
        ("dspark", {"layer_types": ["sliding_attention"] * 2}, "sliding_attention"),
        ("dspark", {"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "scaled RoPE"),
        ("dspark", {"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "scaled RoPE"),
        ("dspark", {"markov_head_type": "gated"}, "markov_head_type='gated'"),
        ("dspark", {"is_causal": True}, "is_causal=True"),
        ("dspark", {"attention_bias": True}, "attention_bias=True"),
        ("dspark", {"architectures": ["Gemma4DSparkModel"]}, "Gemma4DSparkModel"),
        ("dspark", {"hidden_size": 32}, "another target: hidden_size=32"),
        ("dspark", {"vocab_size": 38}, "another target: vocab_size=38"),
        ("dspark", {"num_target_layers": 5}, "another target: num_target_layers=5"),
        ("dspark", {"target_layer_ids": [0, 3]}, "increasing indices from 0 to 2"),
        ("dspark", {"target_layer_ids": []}, "target_layer_ids must not be empty"),
        ("dspark", {"mask_token_id": None}, "mask_token_id must be an integer"),
        ("dspark", {"markov_rank": 7}, "has shape"),
        ("dspark", {"enable_confidence_head": False}, r"confidence_head\.proj\.bias"),
        ("dspark", {FINGERPRINT_KEY: "text"}, "another target"),
        ("dflash", {"architectures": ["DFlash2DraftModel"]}, "DFlash2DraftModel"),
        ("dflash", {"dflash_config": DFLASH_INPUTS | {"selector_rank": 8}}, "selector_rank"),
        ("dflash", {"dflash_config": DFLASH_INPUTS | {"causal": True}}, "causal=True"),
        ("dflash", {"dflash_config": DFLASH_INPUTS | {"use_swa": True}}, "use_swa=True"),
        ("dflash", {"mask_token_id": 6}, "contradicts"),
        ("dflash", {"dflash_config": {}}, "lacks the key 'mask_token_id'"),
        ("dflash-speculators", {"speculators_model_type": "eagle3"}, "eagle3"),
    ],
)
def test_unsupported_config_is_refused(method, settings, message, tmp_path):
    with pytest.raises(UserError, match=message):
        jaxmtp.load(TARGET, drafter=copy_drafter(tmp_path, settings, method=method))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"fc.weight": None}, "fc.weight is missing"),
        ({"fc.bias": np.zeros(16, np.float32)}, "fc.bias"),
        ({"d2t": np.arange(37)}, "d2t"),
        ({"embed_tokens.weight": np.zeros((37, 16), np.float32)}, "differs from the embedding"),
        ({"lm_head.weight": np.zeros((37, 16), np.float32)}, "differs from the readout"),
        ({"lm_head.weight": np.zeros((20, 16), np.float32)}, "has shape"),
    ],
)
def test_unsupported_tensors_are_refused(tensors, message, tmp_path):
    with pytest.raises(UserError, match=message):
        jaxmtp.load_for_decoding(TARGET, drafter=copy_drafter(tmp_path, tensors=tensors))


def test_deepspec_checkpoint_loads_sharded(tmp_path, monkeypatch):
    """It has rounded copies of the target's tensors, and a confidence head without Markov input."""
    monkeypatch.setattr(drafter_import, "_ROWS_PER_COMPARISON", 10)
    expected = jax.device_get(load_pair().params)
    confidence_weight = expected["drafter"]["confidence_weight"] * (np.arange(22) < 16)
    expected["drafter"]["confidence_weight"] = confidence_weight
    tensors = {
        "embed_tokens.weight": expected["embedding"].astype(jnp.bfloat16),
        "lm_head.weight": expected["readout"].astype(jnp.bfloat16),
        "confidence_head.proj.weight": confidence_weight[None, :16],
    }
    settings = {FINGERPRINT_KEY: None, "confidence_head_with_markov": False}
    drafter = copy_drafter(tmp_path, settings, tensors)
    with use_mesh(fsdp=2):
        params = jaxmtp.load(TARGET, drafter=drafter).params
        assert sharding.get_shardings(params) == sharding.get_shardings(
            sharding.add_shardings(params)
        )
    assert_identical(params, expected)

    tensors["lm_head.weight"][-1, -1] += 1
    with pytest.raises(UserError, match="differs from the readout"):
        jaxmtp.load(TARGET, drafter=copy_drafter(tmp_path / "changed", settings, tensors))


def test_drafter_replaces_the_targets_heads(tmp_path):
    pair = load_pair()
    heads = make_random_model(
        dataclasses.replace(jaxmtp.load(TARGET).config, mtp=jaxmtp.HeadsConfig(1))
    )
    trunk = {part: pair.params[part] for part in pair.params if part != "drafter"}
    jaxmtp.export(heads.replace(params=heads.params | trunk), tmp_path)
    for load in (jaxmtp.load, jaxmtp.load_for_decoding):
        model = load(tmp_path, "float32", drafter=VECTORS / "dspark")
        assert model.config == pair.config
        assert_identical(model.params, pair.params)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_fingerprint_survives_rounding(dtype, tmp_path):
    jaxmtp.export(jaxmtp.load(TARGET), tmp_path / "target", dtype=dtype)
    model = jaxmtp.load(tmp_path / "target", "bfloat16", drafter=VECTORS / "dspark")
    jaxmtp.load(TARGET, drafter=jaxmtp.export(model, tmp_path / "drafter", "dspark"))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("model.embed_tokens.weight", np.flipud),
        ("lm_head.weight", np.flipud),
        ("model.norm.weight", lambda scale: 1.02 * scale),
        ("model.layers.3.self_attn.v_proj.weight", lambda kernel: kernel + 0.01),
    ],
)
def test_fingerprint_rejects_other_weights(name, change, tmp_path):
    target = shutil.copytree(TARGET, tmp_path / "target")
    stored = load_file(target / "model.safetensors")
    save_file(stored | {name: change(stored[name]).copy()}, target / "model.safetensors")
    with pytest.raises(UserError, match=f"another target.*{FINGERPRINT_KEY}"):
        jaxmtp.load(target, drafter=VECTORS / "dspark")


def test_misplaced_checkpoints_are_explained(tmp_path):
    for method in ("dspark", "dflash", "dspark-speculators"):
        with pytest.raises(UserError, match="--model=TARGET --drafter="):
            jaxmtp.load(VECTORS / method)
    with pytest.raises(UserError, match="not a DSpark or DFlash checkpoint"):
        jaxmtp.load(TARGET, drafter=TARGET)
    with pytest.raises(UserError, match=r"no config\.json"):
        jaxmtp.load(TARGET, drafter=tmp_path)
    drafter = copy_drafter(tmp_path)
    (drafter / "mask_embedding.pt").touch()
    with pytest.raises(UserError, match="mask_embedding"):
        jaxmtp.load(TARGET, drafter=drafter)


DRAFTER_RUN = {"freeze": "trunk", "objective.name": "dspark", "model.drafter.layers": 1}


def test_unservable_target_is_refused_before_training(tmp_path):
    config = make_run_config(DRAFTER_RUN | {"model.qkv_bias": True, "model.qk_norm": True})
    with pytest.raises(UserError, match=r"No server.*model\.qkv_bias"):
        jaxmtp.train(config, tmp_path)


def test_plan_takes_the_drafters_shape_from_init_drafter(capsys):
    changes = DRAFTER_RUN | {"init_from": TARGET, "init_drafter": VECTORS / "dspark"}
    assert main(["plan", *helpers.make_run_flags(changes), "--device=h100", "--json"]) == 0
    expected = sum(weight.size for weight in jax.tree.leaves(load_pair()))
    assert json.loads(capsys.readouterr().out)["parameters"] == expected


@pytest.mark.slow
def test_init_drafter_trains_resumes_and_exports(corpus, tmp_path, monkeypatch, capsys, caplog):
    drafter_config = jaxmtp.BlockDrafterConfig(layers=1, block_size=2, markov_rank=4)
    config = helpers.make_tiny_config(0, vocab_size=272, qkv_bias=True, drafter=drafter_config)
    tokenizer = helpers.make_model_with_tokenizer().tokenizer
    model, other = (make_random_model(config, seed).replace(tokenizer=tokenizer) for seed in (0, 1))
    target = jaxmtp.export(model, tmp_path / "target", trunk_only=True)
    drafter = jaxmtp.export(model, tmp_path / "drafter", "dspark", dtype="float32")
    changes = DRAFTER_RUN | {"init_from": target, "init_drafter": drafter, "data.train": corpus}
    changes |= {"steps": 1, "optimizer.learning_rate": 1e-4, "optimizer.warmup": 0}

    other_target = jaxmtp.export(other, tmp_path / "other", trunk_only=True)
    with pytest.raises(UserError, match="another target"):
        jaxmtp.train(make_run_config(changes | {"init_from": other_target}), tmp_path / "refused")
    assert not (tmp_path / "refused" / "run.json").exists()

    run = tmp_path / "run"
    result = jaxmtp.train(make_run_config(changes), run)
    assert "SGLang will not run this drafter" in caplog.text + capsys.readouterr().err
    assert_close(result.model.params, model.params, 1e-2)
    shutil.rmtree(drafter)
    trained = jaxmtp.train(make_run_config(changes), run).model
    assert_identical(trained.params, result.model.params)

    parts = set()
    read = checkpoints.ParamReader.read
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.ParamReader, "read", lambda *a: parts.add(a[1]) or read(*a))
        argv = ["export", f"--model={run}", "--format=dspark", "--dtype=float32"]
        assert main([*argv, f"--out={drafter}"]) == 0
    assert parts == {"drafter"}
    assert f"vllm serve {target} " in (drafter / "README.md").read_text()
    for source in (target, run):
        assert_identical(jaxmtp.load(source, drafter=drafter).params, trained.params)
    with pytest.raises(UserError, match="is a run's workdir"):
        jaxmtp.load(target, drafter=run)

    capsys.readouterr()
    argv = [f"--model={target}", f"--drafter={drafter}", "--draft=2", "--max_tokens=4", "--json"]
    assert main(["generate", *argv, "--prompt=the cat"]) == 0
    assert json.loads(capsys.readouterr().out)["accepted"]
    assert main(["evaluate", *argv, f"--prompts={corpus}", "--save"]) == 1
    assert "cannot be used with --drafter" in capsys.readouterr().err
