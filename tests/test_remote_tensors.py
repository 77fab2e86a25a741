"""Hugging Face directories in a bucket, with an in-memory filesystem in place of gcsfs."""

import io

import jax
import pytest
from etils.epath import backend
from fsspec.implementations.memory import MemoryFileSystem

import jaxmtp
from jaxmtp.config.schema import MeshConfig
from jaxmtp.hf import remote_tensors, tensor_writer, tensors
from jaxmtp.loading import open_model
from jaxmtp.parallel import sharding
from tests.helpers import VECTORS, assert_identical

URL = "gs://bucket/model"


@pytest.fixture
def bucket(monkeypatch):
    class RecordingFile(io.BytesIO):
        def read(self, size=-1):
            data = super().read(size)
            Bucket.read_lengths.append(len(data))
            return data

    class Bucket(MemoryFileSystem):
        cachable = False
        store, pseudo_dirs, read_lengths = {}, [""], []

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(str(path).removeprefix("gs://"))

        def _open(self, path, mode="rb", **options):
            file = super()._open(path, mode, **options)
            return RecordingFile(file.getvalue()) if mode == "rb" else file

    filesystem = Bucket()
    monkeypatch.setenv("EPATH_USE_TF", "0")
    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", lambda _: filesystem)
    return filesystem


def test_load_reads_a_sharded_bucket_directory_in_bounded_blocks(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_writer, "_SHARD_BYTES", 30_000)
    monkeypatch.setattr(remote_tensors, "_MAX_READ_BYTES", 500)
    jaxmtp.export(jaxmtp.load(VECTORS), tmp_path, "vllm", dtype="bfloat16")
    bucket.put(f"{tmp_path}/", URL, recursive=True)
    expected = jaxmtp.load(tmp_path)
    with jax.set_mesh(sharding.make_mesh(MeshConfig())):
        assert_identical(jaxmtp.load(URL).params, expected.params)

    stored = open_model(URL)
    assert stored.get_dtype(["blocks"]) == "bfloat16"
    assert len(stored.get_identity()) > 1
    with tensors.open_safetensors(stored.directory) as tensors_by_name:
        bucket.read_lengths.clear()
        embedding = tensors_by_name["model.embed_tokens.weight"][:]
    assert max(bucket.read_lengths) <= 500 < sum(bucket.read_lengths) == embedding.nbytes


@pytest.mark.parametrize("byte_range", [slice(-1), slice(100), slice(0), slice(3, None)])
def test_load_names_a_corrupt_file_in_a_bucket(bucket, byte_range):
    bucket.put(f"{VECTORS}/", URL, recursive=True)
    bucket.pipe(
        f"{URL}/model.safetensors", (VECTORS / "model.safetensors").read_bytes()[byte_range]
    )
    with pytest.raises(jaxmtp.UserError, match=f"Cannot read {URL}/model.safetensors"):
        jaxmtp.load(URL)
