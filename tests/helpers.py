"""Tiny models, corpora and comparisons that the tests share."""

import json
import os
import random
import sys
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import load_file

from jaxmtp import HeadsConfig, Model, ModelConfig
from jaxmtp.config.parsing import resolve_config
from jaxmtp.config.schema import Config

ON_CPU = os.environ.get("JAX_PLATFORMS") == "cpu"
ROOT = Path(__file__).parent.parent
VECTORS = ROOT / "tests" / "vectors" / "llama-mtp"
TINY_RUN = {
    "steps": 6,
    "batch_size": 8,
    "seq_len": 16,
    "log_every": 1,
    "checkpoint_every": 2,
    "validate_every": 0,
    "sample_prompt": "",
    "model.vocab_size": 300,
    "model.width": 16,
    "model.head_dim": 8,
    "model.layers": 2,
    "model.ffn_width": 24,
    "model.mtp.depth": 2,
    "optimizer.learning_rate": 0.01,
    "data.tokenizer": "bpe",
    "data.holdout": 0.1,
}


def make_run_config(changes=None):
    return resolve_config(Config(), {k: str(v) for k, v in (TINY_RUN | (changes or {})).items()})


def make_run_flags(changes=None):
    """The command line for `make_run_config`, up to settings that the quickstart has of its own."""
    settings = TINY_RUN | (changes or {})
    return ["--config=quickstart", *(f"--config.{k}={v}" for k, v in settings.items())]


def make_command(*arguments):
    return [sys.executable, "-m", "jaxmtp.main", *map(str, arguments)]


def write_corpus(path, documents=200, seed=0):
    rng = random.Random(seed)
    phrases = ["the cat sat on the mat", "a dog ran in the park", "birds sing at dawn", "café é"]
    texts = (". ".join(rng.choices(phrases, k=rng.randint(1, 8))) for _ in range(documents))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def make_tiny_config(depth=3, heads=None, **changes):
    shape = {"vocab_size": 37, "width": 16, "layers": 2, "ffn_width": 24, "head_dim": 4}
    mtp = HeadsConfig(depth=depth, **(heads or {}))
    return ModelConfig(**(shape | {"kv_heads": 2, "dtype": "float32", "mtp": mtp} | changes))


def make_random_model(config, seed=0):
    """Large weights and norm scales far from 1, so that every parameter affects the output."""
    from jaxmtp.language_model import get_param_shapes

    rng = np.random.default_rng(seed)

    def sample_param(path, shape):
        is_norm_scale = "scale" in jax.tree_util.keystr(path)
        values = (
            rng.uniform(0.4, 1.6, shape.shape) if is_norm_scale else rng.normal(0, 0.3, shape.shape)
        )
        return jax.numpy.asarray(values, shape.dtype)

    return Model(jax.tree.map_with_path(sample_param, get_param_shapes(config)), config)


def make_model_with_tokenizer():
    from jaxmtp.data.tokenizer import Tokenizer

    tokenizer = Tokenizer.train(["the cat sat on the mat. a dog ran in the park"], 270)
    config = make_tiny_config(depth=2, vocab_size=270, context_length=48)
    return make_random_model(config).replace(tokenizer=tokenizer)


def read_tensors(directory):
    """The tensors of all of an export's top-level files."""
    files = directory.glob("model*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def compute_relative_error(actual, expected):
    actual = np.asarray(actual, np.float64)
    expected = np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / max(np.abs(expected).max(), 1e-12)


def assert_close(actual, expected, tolerance=1e-5):
    """Each leaf agrees, relative to its own largest value."""

    def check_leaf(path, actual, expected):
        error = compute_relative_error(actual, expected)
        assert error <= tolerance, f"{jax.tree_util.keystr(path)} is off by {error:.2g}"

    jax.tree.map_with_path(check_leaf, actual, expected)


def assert_identical(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
