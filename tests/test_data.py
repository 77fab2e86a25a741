import csv
import gzip
import io
import itertools
import json
import pickle
import shutil
from collections import Counter

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import jaxmtp
from jaxmtp.config.schema import DataConfig
from jaxmtp.data import examples, prepare, sources, store
from jaxmtp.data.batches import BatchLoader
from jaxmtp.data.corpus import open_corpus
from jaxmtp.data.tokenizer import Tokenizer
from jaxmtp.main import main
from tests.helpers import assert_identical, make_run_config

TEXTS = ['Café, "quoted"\nsecond line', "NA", "007", "before <|endoftext|> after"]
JSON_LINES = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in TEXTS)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train(TEXTS * 3, 290)


def prepare_store(path, tokenizer, **overrides):
    data_config = DataConfig(train=(str(path),), **({"holdout": 0} | overrides))
    return open_corpus(data_config, 400, tokenizer).stores[0]


def read_documents(token_store, split="train"):
    tokens = token_store.open_tokens(split).read().result()
    end_indices = np.flatnonzero(tokens == token_store.tokenizer.end_of_text_id)
    return [
        token_store.tokenizer.decode(document_tokens)
        for document_tokens in np.split(tokens, end_indices + 1)[:-1]
    ]


def encode_csv(delimiter):
    rows = [("id", "text"), *enumerate(TEXTS)]
    csv.writer(buffer := io.StringIO(), delimiter=delimiter).writerows(rows)
    return buffer.getvalue().encode("utf-8-sig")


def encode_parquet():
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS}), buffer := io.BytesIO())
    return buffer.getvalue()


FILE_CONTENTS = {
    "clean.jsonl": JSON_LINES.encode(),
    "windows.jsonl": JSON_LINES.replace("\n", "\r\n").encode("utf-8-sig"),
    "gaps é [1].jsonl": JSON_LINES.replace("\n", "\n\n").rstrip().encode(),
    "packed.JSONL.gz": gzip.compress(JSON_LINES.encode(), mtime=0),
    "crlf_inside.jsonl": JSON_LINES.replace("\\n", "\\r\\n").encode(),
    "list.json": json.dumps([{"text": text} for text in TEXTS], indent=2).encode(),
    "lines.json": JSON_LINES.encode(),
    "excel.csv": encode_csv(","),
    "european.csv": encode_csv(";"),
    "spaced.csv": b"\r\n" + encode_csv(",")[3:],
    "merged.jsonl": JSON_LINES.replace('"id": 1', '"messages": null').encode(),
    "packed.jsonl.zst": pyarrow.compress(JSON_LINES.encode(), "zstd", asbytes=True),
    "table.parquet": encode_parquet(),
    "table.parquet.gz": gzip.compress(encode_parquet(), mtime=0),
}


@pytest.mark.parametrize("filename", FILE_CONTENTS)
def test_open_corpus_reads_same_documents_from_all_formats(filename, tmp_path, tokenizer):
    (tmp_path / filename).write_bytes(FILE_CONTENTS[filename])
    assert read_documents(prepare_store(tmp_path / filename, tokenizer)) == TEXTS


def test_open_corpus_reads_directory_of_text_files(tmp_path, tokenizer):
    for index, text in enumerate([*TEXTS, " \n"]):
        (tmp_path / f"{index}.txt").write_text(text + "\n" * index, "utf-8-sig", newline="\r\n")
    (tmp_path / ".DS_Store").write_bytes(b"\0\xff")
    token_store = prepare_store(tmp_path, tokenizer)
    assert read_documents(token_store) == [f"{text}\n" for text in TEXTS]
    assert (token_store.manifest.documents, token_store.manifest.empty_documents) == (4, 1)


@pytest.mark.parametrize(
    ("filename", "contents", "message"),
    [
        ("a.jsonl", b'{"body": "x"}\n', "a.jsonl.*line 1.*body"),
        ("a.jsonl", b'{"text": "x"}\n{"text": \n', "a.jsonl.*line 2"),
        ("a.jsonl", b'{"text": 5}\n', "not text"),
        ("a.jsonl", b'{"input_ids": [1, 999]}', "line 1: input_ids"),
        ("a.jsonl", b'{"input_ids": [1, 2], "labels": [2, 3]}', "line 1: labels"),
        ("a.jsonl", b'{"completion": "x"}', "data.prompt_field"),
        ("a.jsonl", b'{"messages": ["x"]}', "line 1: messages"),
        ("a.txt", "café".encode("latin-1"), "a.txt.*UTF-8"),
        ("a.txt", "text".encode("utf-16"), "a.txt.*UTF-8"),
        ("a.txt.gz", gzip.compress(b"some text" * 99, mtime=0)[:-9], "a.txt.gz"),
        ("a.csv", b"text\none, two\n", "a.csv.*line 2"),
        ("a.csv", b"text\n", "no text to train on"),
        ("a.tsv", b'id\ttext\n1\t"open\n2\tfive"\n', "line 3.*several rows"),
        ("a.zip", b"PK", "a.zip.*Unpack"),
        ("a.jsonl", b'{"messages": [{"role": "narrator", "content": ""}]}', "line 1.*'narrator'"),
        ("a.parquet", b"not parquet", "a.parquet"),
    ],
    ids=range(16),
)
def test_open_corpus_error_names_malformed_file(filename, contents, message, tmp_path, tokenizer):
    (tmp_path / filename).write_bytes(contents)
    with pytest.raises(jaxmtp.UserError, match=message):
        prepare_store(tmp_path / filename, tokenizer)


def test_open_corpus_tokens_are_independent_of_chunk_and_file_size(
    tmp_path, tokenizer, monkeypatch
):
    monkeypatch.setattr(examples, "CHUNK_CHARACTERS", 64)
    monkeypatch.setattr(store, "_FILE_TOKENS", 2**12)
    words = np.random.default_rng(0).choice([*TEXTS, " ", "  ", "\n", "\n\n", "\t"], size=4000)
    (tmp_path / "long.txt").write_text(text := "".join(words) + "end\n")
    tokens = prepare_store(tmp_path / "long.txt", tokenizer).open_tokens("train").read().result()
    assert len(tokens) > 2 * 2**12
    assert tokens.tolist() == [*tokenizer.encode(text), tokenizer.end_of_text_id]


def test_tokenizer_encodes_special_tokens_as_text_after_serialization(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    for restored in (pickle.loads(pickle.dumps(tokenizer)), Tokenizer.load(tmp_path)):
        assert restored == tokenizer
        assert restored.end_of_text_id not in restored.encode("<|endoftext|>")


def test_holdout_splits_at_document_boundaries(tmp_path, tokenizer):
    documents = [f"document {index}" for index in range(40)]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in documents))
    token_store = prepare_store(tmp_path / "a.jsonl", tokenizer, holdout=0.1)
    assert 1 <= len(read_documents(token_store, "validation")) <= 10
    assert sorted(
        read_documents(token_store) + read_documents(token_store, "validation")
    ) == sorted(documents)


def test_find_files_skips_hidden_files_and_follows_symlinks(tmp_path):
    for name in ("a.txt", ".ipynb_checkpoints/a.txt", "README.md", "../elsewhere/b.txt"):
        (tmp_path / "texts" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "texts" / name).write_text("text")
    (tmp_path / "texts/link").symlink_to(tmp_path / "elsewhere")
    for pattern in ("texts", "texts/*", "elsewhere/../texts"):
        actual_paths = [file.path for file in sources.find_files([f"{tmp_path}/{pattern}"], "")]
        assert actual_paths == [f"{tmp_path}/texts/a.txt", f"{tmp_path}/texts/link/b.txt"]


def test_open_corpus_rebuilds_store_when_file_changes(tmp_path, tokenizer):
    for text in ("first", "other"):
        (tmp_path / "a.txt").write_text(text)
        assert read_documents(prepare_store(tmp_path / "a.txt", tokenizer)) == [f"{text}\n"]


def test_open_corpus_rejects_different_tokenizer_or_newer_format(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text("text")
    store_directory = prepare_store(tmp_path / "a.txt", tokenizer).directory
    with pytest.raises(jaxmtp.UserError, match="another tokenizer"):
        prepare_store(store_directory, Tokenizer.train(["other"], 260))
    (store_directory / "tokens.json").write_text('{"version": 99}')
    with pytest.raises(jaxmtp.UserError, match="format version 99"):
        prepare_store(store_directory, tokenizer)


def make_store_and_loader(path, tokenizer, overrides=None):
    config = make_run_config({"data.train": path, "steps": 10_000} | (overrides or {}))
    opened_corpus = open_corpus(config.data, 400, tokenizer)
    return opened_corpus.stores[0], BatchLoader(opened_corpus, config)


def take_batches(batches, count):
    return [batch for _, batch in zip(range(count), batches, strict=False)]


def test_loader_batch_depends_only_on_seed_and_step(corpus, tokenizer):
    _, loader = make_store_and_loader(corpus, tokenizer)
    assert_identical(
        take_batches(loader.iterate_training(0), 300)[297:],
        take_batches(loader.iterate_training(297), 3),
    )
    _, reseeded_loader = make_store_and_loader(corpus, tokenizer, {"seed": 1})
    assert (
        take_batches(reseeded_loader.iterate_training(), 1)[0].inputs
        != take_batches(loader.iterate_training(), 1)[0].inputs
    ).any()


def test_loader_epoch_covers_each_token_once(corpus, tokenizer):
    token_store, loader = make_store_and_loader(corpus, tokenizer, {"batch_size": 1})
    tokens = token_store.open_tokens("train").read().result().tolist()
    expected = [tokens[16 * i : 16 * i + 17] for i in range(loader.sequence_count)]
    batches = take_batches(loader.iterate_training(), loader.sequence_count)
    assert all((batch.inputs[:, 1:] == batch.labels[:, :-1]).all() for batch in batches)
    assert sorted([b.inputs[0, 0], *b.labels[0]] for b in batches) == sorted(expected)


def test_document_masking_ends_segments_at_end_of_text(corpus, tokenizer):
    _, loader = make_store_and_loader(
        corpus, tokenizer, {"data.document_masking": True, "batch_size": 64}
    )
    (batch,) = take_batches(loader.iterate_training(), 1)
    is_end_of_text = batch.inputs == tokenizer.end_of_text_id
    assert is_end_of_text.any()
    assert_identical(
        (np.diff(batch.segment_ids) != 0, batch.loss_mask),
        (is_end_of_text[:, :-1], ~is_end_of_text),
    )


def test_holdout_uses_suffix_of_single_document(tmp_path, tokenizer):
    (tmp_path / "book.txt").write_text("x" * 1400 + "y" * 199)
    _, loader = make_store_and_loader(tmp_path / "book.txt", tokenizer)
    assert loader.sequence_count == 90
    assert {
        tokenizer.decode(batch.inputs.ravel()).strip("y\n")
        for batch in loader.get_validation_batches()
    } == {""}
    assert loader.count_label_bytes(loader.get_validation_batches()) == 159


def test_loader_raises_on_missing_token_chunks(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text("some text " * 100)
    token_store, _ = make_store_and_loader(tmp_path / "a.txt", tokenizer)
    (token_store.directory / "train" / "tokens" / "c").rmtree()
    with pytest.raises(jaxmtp.UserError, match="cannot be read"):
        take_batches(
            make_store_and_loader(token_store.directory, tokenizer)[1].iterate_training(), 1
        )


def test_loader_mixes_sources_by_weight(tmp_path, tokenizer):
    (tmp_path / "x.txt").write_text("x" * 9000)
    (tmp_path / "y.txt").write_text("y" * 200)
    source_paths = f"{tmp_path}/x.txt,{tmp_path}/y.txt"
    _, loader = make_store_and_loader(source_paths, tokenizer, {"data.weights": "1,3"})
    batches = take_batches(loader.iterate_training(), 50)
    assert Counter(tokenizer.decode(np.concatenate([batch.inputs[:, 0] for batch in batches]))) == {
        "x": 100,
        "y": 300,
    }
    assert_identical(take_batches(loader.iterate_training(49), 1), batches[49:])


def run_prepare(capsys, *flags):
    exit_code = main(["prepare", "--json", *map(str, flags)])
    output = capsys.readouterr()
    return output.err if exit_code else json.loads(output.out)


def test_prepare_resume_matches_uninterrupted_run(corpus, tokenizer, tmp_path, capsys, monkeypatch):
    tokenizer.save(tmp_path)
    (input_directory := tmp_path / "texts").mkdir()
    (input_directory / "a.jsonl").write_bytes(corpus.read_bytes())
    (input_directory / "b.txt").write_text("one long document\n" * 500)
    flags = f"--input={input_directory}", f"--tokenizer={tmp_path}", "--holdout=0.1"
    expected = run_prepare(capsys, *flags, f"--out={tmp_path}/whole")
    assert expected["documents"] == 201

    monkeypatch.setattr(examples, "CHUNK_CHARACTERS", 500)
    monkeypatch.setattr(prepare, "_BATCH_CHARACTERS", 700)
    monkeypatch.setattr(prepare, "_RESUME_INTERVAL_TOKENS", 1000)
    original_flush = store.StoreWriter.flush
    flush_counter = itertools.count(1)

    def flush_and_fail_every_third_call(writer):
        original_flush(writer)
        if next(flush_counter) % 3 == 0:
            raise OSError("killed")

    # Each attempt fails after flushing tokens that its resume state does not yet record.
    monkeypatch.setattr(store.StoreWriter, "flush", flush_and_fail_every_third_call)
    attempts = (run_prepare(capsys, *flags, f"--out={input_directory}/inside") for _ in range(20))
    failure_count, resumed = next(
        (index, result) for index, result in enumerate(attempts) if isinstance(result, dict)
    )
    assert failure_count >= 4
    assert resumed | {"out": ""} == expected | {"out": ""}
    resumed_counts, expected_counts = (
        json.loads((directory / "tokens.json").read_text())["file_tokens"]
        for directory in (input_directory / "inside", tmp_path / "whole")
    )
    assert resumed_counts == expected_counts


def test_prepare_does_not_overwrite_existing_output(corpus, tokenizer, tmp_path, capsys):
    tokenizer.save(tmp_path)
    flags = f"--input={corpus}", f"--tokenizer={tmp_path}"
    assert "not empty" in run_prepare(capsys, *flags, f"--out={tmp_path}")
    summary = run_prepare(capsys, *flags, f"--out={tmp_path}/store", "--max_tokens=1000")
    assert summary["cut_short"]
    assert 1000 <= summary["tokens"] - summary["validation_tokens"] < 1200
    assert run_prepare(capsys, *flags, f"--out={tmp_path}/store", "--max_tokens=1000") == summary
    assert "other files or settings" in run_prepare(capsys, *flags, f"--out={tmp_path}/store")


def test_prepare_shards_partition_corpus_and_must_all_exist(tokenizer, tmp_path, capsys):
    tokenizer.save(tmp_path)
    for digit in range(5):
        (tmp_path / f"{digit}.txt").write_text(f"{digit}" * 16 * (digit + 2) + "\n")
    flags = (
        f"--input={tmp_path}/*.txt",
        f"--tokenizer={tmp_path}",
        f"--out={tmp_path}/out",
        "--holdout=0",
    )
    for index in (0, 2):
        run_prepare(capsys, *flags, f"--shard={index}/3")
    with pytest.raises(jaxmtp.UserError, match="lacks the shards 1/3"):
        make_store_and_loader(tmp_path / "out", tokenizer)
    copied_directory = shutil.copytree(tmp_path, tmp_path / "elsewhere", copy_function=shutil.copy)
    run_prepare(capsys, f"--input={copied_directory}/*.txt", *flags[1:], "--shard=1/3")
    _, loader = make_store_and_loader(
        tmp_path / "out", tokenizer, {"batch_size": 1, "data.holdout": 0}
    )
    epoch_tokens = np.concatenate(
        [
            batch.inputs[0]
            for batch in take_batches(loader.iterate_training(), loader.sequence_count)
        ]
    )
    character_counts = Counter(tokenizer.decode(epoch_tokens))
    assert [round(character_counts[str(digit)] / 16) for digit in range(5)] == [2, 3, 4, 5, 6]


def test_loader_reads_local_rows_of_global_batch(corpus, tokenizer):
    _, loader = make_store_and_loader(corpus, tokenizer)
    global_batch, local_batch = (
        take_batches(loader.iterate_training(7, rows), 1)[0] for rows in (None, [2, 3, 6])
    )
    assert_identical(local_batch.inputs, global_batch.inputs[[2, 3, 6]])


def test_find_files_applies_same_exclusions_to_globs_and_directories(tmp_path):
    data_files = ["a.txt", "deep/b.txt"]
    run_files = ["runs/x/run.json", "runs/x/tokenizer.json", "runs/x/own_text/0/0.jsonl"]
    for name in (*data_files, *run_files, "deep/README.md", ".git/c.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for pattern, expected_names in (
        ("", data_files),
        ("**/*.*", data_files),
        ("*/README.md", ["deep/README.md"]),
    ):
        actual_files = sources.find_files(tmp_path / pattern, "data.train")
        assert [file.path for file in actual_files] == [
            str(tmp_path / name) for name in expected_names
        ]


def test_open_corpus_detects_source_overlap_through_symlink(corpus, tokenizer, tmp_path):
    (link := tmp_path / "link.jsonl").symlink_to(corpus)
    with pytest.raises(jaxmtp.UserError, match="takes every file"):
        prepare_store(corpus, tokenizer, validation=(str(link),))
    with pytest.raises(jaxmtp.UserError, match="in 2 entries"):
        open_corpus(DataConfig((str(corpus), str(link)), weights=(1, 2)), 400, tokenizer)


@pytest.mark.parametrize("extension", ["gz", "bz2", "xz", "zst"])
def test_open_corpus_error_names_file_that_fails_decompression(extension, tokenizer, tmp_path):
    (path := tmp_path / f"plain.jsonl.{extension}").write_text(JSON_LINES)
    with pytest.raises(jaxmtp.UserError, match=path.name):
        prepare_store(path, tokenizer)
