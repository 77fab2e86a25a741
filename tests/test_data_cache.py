"""A corrupt or unwritable cache never stops a run, and never changes its tokens."""

import os
import shutil

import pytest

from jaxmtp import UserError
from jaxmtp.config.schema import DataConfig
from jaxmtp.data.corpus import open_corpus


def describe_corpus(corpus, cache):
    opened = open_corpus(DataConfig((str(corpus),), tokenizer="bpe", cache=str(cache)), 300)
    tokens = opened.stores[0].open_tokens("train").read().result().tolist()
    return opened.digest, opened.token_counts, tokens


@pytest.mark.parametrize("operation", ["delete", "truncate"])
def test_cache_rebuilds_an_entry_with_any_corrupt_file(operation, corpus, tmp_path):
    expected = describe_corpus(corpus, tmp_path)
    cached_files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(cached_files) >= 10
    for path in cached_files:
        if operation == "delete":
            path.unlink()
        else:
            os.truncate(path, path.stat().st_size // 2)
        assert describe_corpus(corpus, tmp_path) == expected, path


def test_cache_that_cannot_be_written_is_bypassed(corpus, tmp_path):
    (tmp_path / "file").touch()
    expected = describe_corpus(corpus, tmp_path / "cache")
    assert describe_corpus(corpus, tmp_path / "file/cache") == expected


def test_named_store_with_a_missing_file_is_an_error_and_is_kept(corpus, tmp_path):
    cached = open_corpus(DataConfig((str(corpus),), tokenizer="bpe"), 300).stores[0]
    shutil.copytree(cached.directory, tmp_path / "store")
    (tmp_path / "store/token_counts.json").unlink()
    opened = open_corpus(DataConfig((f"{tmp_path}/store",), tokenizer="bpe"), 300)
    with pytest.raises(UserError, match=r"store is missing its token_counts\.json"):
        _ = opened.token_counts
    assert (tmp_path / "store/tokens.json").exists()
