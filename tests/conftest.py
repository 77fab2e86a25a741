import os
import tempfile

import pytest

# Set before JAX loads, and inherited by the commands that tests start.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="jaxmtp-tests-")
    os.environ["JAXMTP_CACHE"] = _cache.name
# Many tests compile the same small programs.
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ.setdefault("JAX_PLATFORMS", "cpu")
if os.environ["JAX_PLATFORMS"] == "cpu":  # Compiling takes far longer than running, at these sizes.
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
        "--xla_cpu_parallel_codegen_split_count=1",
    )

import jax

from tests import helpers

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", None if helpers.ON_CPU else "highest")
jax.config.update("jax_compilation_cache_dir", os.path.join(os.environ["JAXMTP_CACHE"], "compiled"))


@pytest.fixture(scope="session")
def model_with_tokenizer():
    """A model with random weights that reads and writes text."""
    return helpers.make_model_with_tokenizer()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return helpers.write_corpus(tmp_path_factory.mktemp("corpus") / "text.jsonl")
