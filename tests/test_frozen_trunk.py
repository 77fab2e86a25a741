"""A frozen trunk: its dtype, its storage, its export, and what training displays for it."""

import dataclasses
import functools
import json
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxmtp
from jaxmtp.config.schema import MeshConfig
from jaxmtp.data.tokenizer import Tokenizer
from jaxmtp.main import main
from jaxmtp.parallel import sharding
from jaxmtp.platforms.formulation import force_formulation
from jaxmtp.runs import metrics_log
from jaxmtp.runs.checkpoints import CheckpointWriter
from jaxmtp.training import compilation
from jaxmtp.training.step import compute_batch_gradients
from jaxmtp.utils import progress
from jaxmtp.utils.files import resolve_path
from tests.helpers import (
    assert_close,
    assert_identical,
    make_random_model,
    make_run_config,
    make_run_flags,
    make_tiny_config,
)
from tests.test_step import make_uneven_batch


def write_source(directory, dtype="bfloat16"):
    model = make_random_model(make_tiny_config(depth=0, vocab_size=300, qk_norm=True))
    tokenizer = Tokenizer.train(["the cat sat on the mat. a dog ran in the park"], 270)
    jaxmtp.export(model.replace(tokenizer=tokenizer), directory, dtype=dtype)
    return load_file(directory / "model.safetensors")


def get_overrides(source_directory, corpus):
    overrides = {"init_from": source_directory, "data.train": corpus, "freeze": "trunk"}
    return overrides | {"steps": 4, "validate_every": 2, "objective.name": "kl_mtp"}


@dataclasses.dataclass
class FrozenRun:
    overrides: dict
    source_tensors: dict
    result: object


@pytest.fixture(scope="module")
def frozen_run(corpus, tmp_path_factory):
    """A finished run on a bfloat16 source, which is then deleted."""
    directory = tmp_path_factory.mktemp("frozen")
    source_tensors = write_source(directory / "source")
    overrides = get_overrides(directory / "source", corpus)
    result = jaxmtp.train(make_run_config(overrides), directory / "run")
    shutil.rmtree(directory / "source")
    return FrozenRun(overrides, source_tensors, result)


@pytest.fixture
def workdir(frozen_run, tmp_path):
    return shutil.copytree(frozen_run.result.workdir, tmp_path / "run")


def get_dtype_names(tree):
    return {leaf.dtype.name for leaf in jax.tree.leaves(tree)}


def list_stored_parts(item_directory):
    entries = json.loads((item_directory / "_METADATA").read_text())["tree_metadata"].values()
    return {entry["key_metadata"][0]["key"] for entry in entries}


def test_run_holds_trunk_in_source_dtype_and_stores_it_once(frozen_run, workdir):
    params = frozen_run.result.model.params
    trunk_parts = {"embedding", "blocks", "final_norm", "readout"}
    assert get_dtype_names([params[part] for part in trunk_parts]) == {"bfloat16"}
    assert get_dtype_names(params["head_1"]) == {"float32"}
    assert list_stored_parts(workdir / "frozen/0/params") == trunk_parts
    for step in (2, 4):
        assert list_stored_parts(workdir / f"checkpoints/{step}/params") == {"head_1", "head_2"}


def test_run_loads_and_resumes_without_its_source(frozen_run, workdir):
    expected = frozen_run.result.model.params
    assert_identical(
        jaxmtp.load(workdir).params, jax.tree.map(lambda p: p.astype(jnp.float32), expected)
    )
    shutil.rmtree(workdir / "checkpoints/4")
    assert_identical(
        jaxmtp.train(make_run_config(frozen_run.overrides), workdir).model.params, expected
    )


@pytest.mark.parametrize("export_format", ["transformers", "vllm"])
def test_export_of_run_has_the_bytes_of_the_source(export_format, frozen_run, workdir, tmp_path):
    out = tmp_path / "out"
    assert main(["export", f"--model={workdir}", f"--out={out}", f"--format={export_format}"]) == 0
    exported = load_file(out / "model.safetensors")
    for name, tensor in frozen_run.source_tensors.items():
        assert exported[name].tobytes() == tensor.tobytes(), name
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"
    expected = jax.tree.map(lambda p: p.astype(jnp.bfloat16), frozen_run.result.model.params)
    assert_identical(jaxmtp.load(out, "bfloat16").params, expected)


@pytest.mark.parametrize("corruption", ["bit_flip", "missing", "other_run"])
def test_corrupt_frozen_params_are_named(corruption, frozen_run, workdir, tmp_path, capsys):
    if corruption == "missing":
        shutil.rmtree(workdir / "frozen")
    elif corruption == "other_run":
        shutil.rmtree(workdir / "frozen")
        params = frozen_run.result.model.params
        trunk = {part: params[part] for part in params if not part.startswith("head")}
        with CheckpointWriter(resolve_path(workdir), 1, "frozen") as writer:
            writer.save(0, {"params": jax.tree.map(jnp.negative, trunk)})
    else:
        file = max((workdir / "frozen").rglob("d/*"), key=lambda path: path.stat().st_size)
        contents = bytearray(file.read_bytes())
        contents[len(contents) // 2] ^= 1
        file.write_bytes(contents)
    message = r"frozen parameters are corrupt or missing.*frozen/0"
    with pytest.raises(jaxmtp.UserError, match=message):
        jaxmtp.load(workdir)
    with pytest.raises(jaxmtp.UserError, match=message):
        jaxmtp.train(make_run_config(frozen_run.overrides), workdir)
    assert sorted(path.name for path in (workdir / "checkpoints").iterdir()) == ["2", "4"]
    assert main(["export", f"--model={workdir}", f"--out={tmp_path}/out"]) == 1
    assert re.search(message, capsys.readouterr().err)
    assert not any((tmp_path / "out").iterdir())


@pytest.mark.slow
def test_run_without_checkpoint_rewrites_frozen_params(workdir, corpus, tmp_path):
    """Simulates SIGKILL during and after the write, followed by a change to the source."""
    shutil.rmtree(workdir / "checkpoints")
    shutil.copytree(workdir / "frozen/0", workdir / "frozen/0.orbax-checkpoint-tmp")
    source_tensors = write_source(tmp_path / "source", "float16")
    overrides = get_overrides(tmp_path / "source", corpus) | {"validate_every": 0}
    jaxmtp.train(make_run_config(overrides), workdir)
    assert [path.name for path in (workdir / "frozen").iterdir()] == ["0"]
    assert_identical(jaxmtp.load(workdir).readout, source_tensors["lm_head.weight"])


@pytest.mark.slow
def test_frozen_dtype_follows_tensors_that_arrive_after_planning(corpus, tmp_path, monkeypatch):
    """As for a Hub model whose config.json states bfloat16, and whose tensors are float32."""
    source = tmp_path / "source"
    write_source(source)
    (source / "model.safetensors").unlink()
    source_tensors = write_source(tmp_path / "float32", "float32")

    def download_weights(stored):
        save_file(source_tensors, source / "model.safetensors")
        return stored.directory

    monkeypatch.setattr(
        "jaxmtp.loading.hugging_face.StoredHuggingFaceModel._fetch_weights", download_weights
    )
    overrides = get_overrides(source, corpus) | {"validate_every": 0}
    model = jaxmtp.train(make_run_config(overrides), tmp_path / "run").model
    assert_identical(model.readout, source_tensors["lm_head.weight"])


@pytest.mark.slow
def test_progress_and_summary_show_head_loss_and_acceptance(
    frozen_run, workdir, monkeypatch, capsys
):
    shutil.rmtree(workdir / "checkpoints/4")
    details = []
    monkeypatch.setattr(progress.Progress, "update", lambda _, __, detail: details.append(detail))
    monkeypatch.setattr(
        "jaxmtp.commands.common.parse_config",
        lambda _: make_run_config(frozen_run.overrides | {"sample_prompt": "the"}),
    )
    assert main([*make_run_flags(), f"--workdir={workdir}"]) == 0
    summary = capsys.readouterr().out
    _, first, second = metrics_log.read_metrics(workdir, "train")[-1]["depth_loss"]
    at_resume, at_end = (
        " ".join(f"{1 - distance:.0%}" for distance in record["tv"])
        for record in metrics_log.read_metrics(workdir, "validation")[-2:]
    )
    assert details[-1].startswith(f"head loss {(first + second) / 2:.3f}, acceptance {at_resume},")
    assert re.search(rf"head loss +{(first + second) / 2:.3f}", summary)
    assert re.search(rf"acceptance by depth +{at_end}", summary)
    assert "next-token loss" not in summary
    assert "tokens per round" in summary  # The bfloat16 trunk decodes with the float32 heads.


@pytest.mark.parametrize("formulation", ["cpu", "gpu"])
def test_gradients_do_not_depend_on_frozen_dtype(formulation):
    overrides = {"freeze": "trunk", "accumulate": 2, "model.qkv_bias": True, "model.qk_norm": True}
    config = make_run_config(overrides)
    params = make_random_model(config.model).params
    bfloat16_params = params | {
        part: jax.tree.map(lambda p: p.astype(jnp.bfloat16), params[part])
        for part in ("embedding", "blocks", "final_norm", "readout")
    }
    compute_gradients = jax.jit(functools.partial(compute_batch_gradients, config))
    expected = compute_gradients(
        jax.tree.map(lambda p: p.astype(np.float32), bfloat16_params), make_uneven_batch(), 0
    )
    with force_formulation(formulation):
        assert_close(compute_gradients(bfloat16_params, make_uneven_batch(), 0), expected, 2e-5)


@pytest.mark.parametrize("formulation", ["cpu", "gpu"])
@pytest.mark.slow
def test_step_temporaries_do_not_grow_with_frozen_layer_count(formulation):
    """They would with a converted copy of the trunk, or with its activations."""

    def compile_step(layers):
        overrides = {"freeze": "trunk", "frozen_dtype": "bfloat16", "model.layers": layers}
        config = make_run_config(overrides | {"accumulate": 2, "kernel": "xla", "model.width": 64})
        mesh = sharding.make_mesh(MeshConfig(), jax.devices()[:1])
        with jax.set_mesh(mesh), force_formulation(formulation):
            return compilation.lower_step(config).compile().memory_analysis()

    small, large = map(compile_step, (4, 64))
    added_weight_bytes = large.argument_size_in_bytes - small.argument_size_in_bytes
    assert large.temp_size_in_bytes - small.temp_size_in_bytes < added_weight_bytes / 20
