"""Exports a block drafter, runs it in the speculators library, and compares with jaxmtp.

    python -m tests.in_speculators --python=PYTHON_WITH_SPECULATORS [--model=MODEL]

Asserts that the logits, the confidence logits, the training loss and its gradients match, and that
the checkpoint that speculators saves loads unchanged. Without --model, it checks tiny random DSpark
and DFlash models, and --output_directory keeps their files as test vectors.

`--python` imports this module too, so jaxmtp is imported only inside functions.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

PROMPT_LENGTH = 8
ANCHOR_COUNT = 9
TOLERANCE = 1e-4
GRADIENT_PREFIX = "grad/"


def run_speculators(method, tokens):
    """Runs in `--python`, in the directory of the exports `target` and `method`."""
    import torch
    import transformers
    from speculators.losses import resolve_loss_config
    from speculators.models import DFlashDraftModel, DSparkDraftModel

    settings = json.loads(Path(method, "config.json").read_text())
    settings |= settings.get("dflash_config", {})
    is_dspark = settings["architectures"] == ["Qwen3DSparkModel"]
    # speculators does not load either exported layout, so the model is built from their keys.
    head_keys = ("markov_rank", "enable_confidence_head", "confidence_head_with_markov")
    model_keys = ("block_size", "mask_token_id", "sample_from_anchor", *head_keys)
    taps = [index + 1 for index in settings["target_layer_ids"]]
    layer_config = transformers.Qwen3Config.from_pretrained(method)
    for key in settings.keys() - vars(transformers.Qwen3Config()).keys():
        vars(layer_config).pop(key, None)  # Its checkpoint would repeat the drafter's keys.
    model = (DSparkDraftModel if is_dspark else DFlashDraftModel).from_training_args(
        layer_config,
        verifier_name_or_path="target",
        draft_vocab_size=settings["vocab_size"],
        target_layer_ids=taps,
        draft_attn_impl="eager",
        **{key: settings[key] for key in model_keys if key in settings},
    )
    weights = {}
    for file in Path(method).glob("*.safetensors"):
        weights |= {name: torch.tensor(value) for name, value in load_file(file).items()}
    trained = {name: value for name, value in model.named_parameters() if value.requires_grad}
    assert trained.keys() == weights.keys(), f"Unmatched tensors: {trained.keys() ^ weights.keys()}"
    model.load_state_dict(weights, strict=False)

    target = transformers.AutoModel.from_pretrained("target", dtype=torch.float32)
    target.norm = torch.nn.Identity()  # speculators takes the last state before the final norm.
    ids = torch.tensor([tokens])
    with torch.no_grad():
        output = target(ids, output_hidden_states=True)
    features = torch.cat([output.hidden_states[index] for index in taps], dim=-1)
    loss_mask = (torch.arange(len(tokens)) >= PROMPT_LENGTH)[None].float()
    batch = features, ids, loss_mask, output.last_hidden_state, 0 * ids

    outputs = {}
    for name in ("lm_head", "markov_head.markov_w2", "confidence_head"):
        if module := dict(model.named_modules()).get(name):
            module.register_forward_hook(lambda *call, name=name: outputs.update({name: call[2]}))
    # Its "tv" is half of the L1 distance.
    options = {"loss_config": resolve_loss_config('{"ce": 0.1, "tv": 1.8}', "eager")}
    if is_dspark:
        options["tv_loss_fn"] = resolve_loss_config("tv", "eager")["tv"][0]
    _, loss, _ = model(*batch, max_anchors=ANCHOR_COUNT, **options)
    loss.backward()

    logits = outputs["lm_head"].reshape(ANCHOR_COUNT, settings["block_size"], -1)
    first_row = int(not model.config.sample_from_anchor)
    results = {
        "tokens": ids[0],
        "logits": (logits + outputs.get("markov_head.markov_w2", 0))[:, first_row:],
        "loss": loss,
        **{GRADIENT_PREFIX + name: parameter.grad for name, parameter in trained.items()},
    }
    if "confidence_head" in outputs:
        results["confidence_logits"] = outputs["confidence_head"][:, first_row:]
    arrays = {name: value.detach().numpy().copy() for name, value in results.items()}
    save_file(arrays, f"{method}-expected.safetensors")
    model.save_pretrained(f"{method}-speculators")
    Path(f"{method}-speculators", "config.py").unlink()  # A copy of the library's source.


def compute_outputs(model, tokens):
    """Returns jaxmtp's values for what `run_speculators` saves, normalized as speculators does."""
    import jax
    import jax.numpy as jnp

    import jaxmtp
    from jaxmtp.data.batches import Batch
    from jaxmtp.drafters.api import LossOptions
    from jaxmtp.drafters.factory import create_drafter
    from jaxmtp.drafters.network import run_trunk
    from jaxmtp.hf import drafter_tensors
    from jaxmtp.model.weights import WeightFormat, convert_params

    config = model.config
    drafter = create_drafter(config)
    weight_format = WeightFormat.from_config(config)
    loss_mask = np.arange(1, len(tokens))[None] >= PROMPT_LENGTH
    anchors = PROMPT_LENGTH + np.arange(ANCHOR_COUNT)[None]
    batch = Batch(tokens[None, :-1], tokens[None, 1:], loss_mask, anchors=anchors)

    def compute_loss(drafter_params, params, batch):
        weights = convert_params(config, weight_format, params | {"drafter": drafter_params})
        trunk = run_trunk(config, weight_format, weights, batch.inputs)
        readout = model.replace(params=params).readout
        options = LossOptions(jaxmtp.Objective("dspark"))
        loss, _ = drafter.compute_loss(weights, readout, trunk, batch, options)
        blocks = drafter.predict_blocks(weights, trunk, batch)
        readout = jnp.hstack([readout, drafter_params.get("markov_readout", readout[:, :0])])
        outputs = {"logits": blocks.states[0] @ readout.T}
        if blocks.confidence_logits is not None:
            outputs["confidence_logits"] = blocks.confidence_logits[0]
        # speculators divides by the row count, and jaxmtp by the sum of the rows' weights.
        return loss * np.exp(-np.arange(config.draft_depth) / 4).mean(), outputs

    compute = jax.jit(jax.value_and_grad(compute_loss, has_aux=True))
    (loss, outputs), grads = jax.device_get(compute(model.params["drafter"], model.params, batch))
    grads = drafter_tensors.from_params(grads, config)
    return outputs | {"loss": loss} | {GRADIENT_PREFIX + name: grads[name] for name in grads}


def compare_outputs(directory, method):
    """Returns the relative errors, with the largest of the gradients' as one entry."""
    import jaxmtp
    from tests.helpers import assert_close, assert_identical, compute_relative_error

    expected = load_file(directory / f"{method}-expected.safetensors")
    model = jaxmtp.load(directory / "target", drafter=directory / method)
    saved = jaxmtp.load(directory / "target", drafter=directory / f"{method}-speculators")
    assert_identical(saved, model)
    actual = compute_outputs(model, expected.pop("tokens"))
    assert_close(actual, expected, TOLERANCE)
    errors = {}
    for name in expected:
        group = "gradients" if name.startswith(GRADIENT_PREFIX) else name
        error = compute_relative_error(actual[name], expected[name])
        errors[group] = max(error, errors.get(group, 0))
    return errors


def make_tiny_models():
    """A DSpark and a DFlash drafter for one target. Their shapes and RoPE differ from its own."""
    from jaxmtp import BlockDrafterConfig
    from tests.helpers import make_random_model, make_tiny_config

    shape = {"layers": 2, "block_size": 4, "target_layers": (0, 2), "mask_token": 5}
    shape |= {"ffn_width": 20, "head_dim": 8, "query_heads": 2, "kv_heads": 1, "rope_base": 100.0}
    no_heads = {"markov_rank": 0, "confidence_head": False, "sample_from_anchor": False}
    trunk_config = {"depth": 0, "layers": 4, "context_length": 64}
    trunk = make_random_model(make_tiny_config(**trunk_config)).params
    models = {}
    for method, heads in (("dspark", {"markov_rank": 6}), ("dflash", no_heads)):
        config = make_tiny_config(**trunk_config, drafter=BlockDrafterConfig(**shape, **heads))
        model = make_random_model(config, seed=1)
        models[method] = model.replace(params=model.params | trunk)
    return models


def compare_with_speculators(models, directory, python_executable):
    import jaxmtp
    from tests.helpers import ROOT

    target = next(iter(models.values()))
    jaxmtp.export(target, directory / "target", trunk_only=True, dtype="float32")
    for method, model in models.items():
        jaxmtp.export(model, directory / method, "dspark", dtype="float32")
        # speculators' labels are the target's argmax, and its anchors exclude the last block.
        prompt = np.random.default_rng(0).integers(model.token_count, size=PROMPT_LENGTH).tolist()
        max_tokens = ANCHOR_COUNT + model.config.drafter.block_size
        result = jaxmtp.generate(model, [prompt], max_tokens, draft=0, stop_tokens=())
        tokens = json.dumps(prompt + result.tokens[0])
        command = [os.path.abspath(python_executable), ROOT / "tests" / "in_speculators.py"]
        subprocess.run([*command, "--run", method, tokens], cwd=directory, check=True)
        errors = compare_outputs(directory, method)
        print(f"Equal for {method}: " + ", ".join(f"{n} to {e:.1e}" for n, e in errors.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a run with a block drafter")
    parser.add_argument("--output_directory", type=Path, help="default: a temporary directory")
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--python", help="Python executable with speculators installed")
    mode.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.run:
        run_speculators(flags.run[0], json.loads(flags.run[1]))
        return
    import jaxmtp

    models = {"drafter": jaxmtp.load(flags.model)} if flags.model else make_tiny_models()
    with tempfile.TemporaryDirectory() as directory:
        compare_with_speculators(models, flags.output_directory or Path(directory), flags.python)


if __name__ == "__main__":
    main()
