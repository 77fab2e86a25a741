"""Reading a stored model one layer at a time."""

import shutil

import jax
import jax.numpy as jnp
import pytest

import jaxmtp
from jaxmtp.config.schema import MeshConfig
from jaxmtp.language_model import get_param_shapes
from jaxmtp.loading import open_model
from jaxmtp.parallel import sharding
from tests.helpers import VECTORS, assert_identical


@pytest.fixture
def run_directory(tmp_path):
    shutil.unpack_archive(VECTORS.parent / "format-1-settings.tar.gz", tmp_path, filter="data")
    return tmp_path / "table_run"


@pytest.mark.parametrize("kind", ["run", "hugging_face"])
def test_iterate_params_yields_each_layer_with_its_dtype_and_sharding(kind, run_directory):
    stored = open_model(run_directory if kind == "run" else VECTORS)
    shapes = jax.tree.map(lambda s: s.update(dtype=jnp.bfloat16), get_param_shapes(stored.config))
    with jax.set_mesh(sharding.make_mesh(MeshConfig(data=-1, fsdp=2))):
        targets = sharding.add_shardings(shapes)
        expected = stored.read_params(targets)
        del targets["head_1"]
        pieces = list(stored.iterate_params(targets))
    assert [(part, index) for part, index, _ in pieces] == [
        *(("blocks", index) for index in range(stored.config.layers)),
        *((part, None) for part in sorted(targets.keys() - {"blocks"})),
    ]
    for part, index, params in pieces:
        selection = ... if index is None else index
        assert_identical(params, jax.tree.map(lambda a, s=selection: a[s], expected[part]))
        assert {leaf.dtype.name for leaf in jax.tree.leaves(params)} == {"bfloat16"}
    assert pieces[0][2]["output"]["kernel"].sharding.spec == jax.P(None, "fsdp")


def test_iterate_params_verifies_checksum_of_run(run_directory):
    file = run_directory / "checkpoints/4/_CHECKPOINT_METADATA"
    file.write_text(file.read_text().replace('"params": ', '"params": 1, "saved": '))
    stored = open_model(run_directory)
    with pytest.raises(jaxmtp.UserError, match=r"checkpoints/4 .* do not match the saved checksum"):
        list(stored.iterate_params(sharding.add_shardings(get_param_shapes(stored.config))))
