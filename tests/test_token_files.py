"""Training data in .bin, .npy and Arrow files."""

import gzip
import io
import json
import os
import pickle
import re
import shutil

import grain
import numpy as np
import pyarrow
import pytest

import jaxmtp
from jaxmtp.data import token_files, token_scans
from jaxmtp.data.corpus import open_corpus
from jaxmtp.main import main
from tests.data_helpers import (
    create_loader,
    decode_ids,
    format_documents,
    list_sequences,
    make_token_ids,
    make_tokenizer,
    prepare_store,
    slice_sequences,
    write_llmc_shard,
    write_records,
)
from tests.helpers import assert_identical, make_run_config

IDS = make_token_ids(2400)
END_OF_TEXT = make_tokenizer().end_of_text_id
WRITERS = {
    "nanogpt.bin": lambda path: IDS.astype("<u2").tofile(path),
    "gpt2.bin": lambda path: write_llmc_shard(path, IDS),
    "llama3.bin": lambda path: write_llmc_shard(path, IDS, 20240801, 7, "<u4"),
    "int64.npy": lambda path: np.save(path, IDS),
    "big_endian.npy": lambda path: np.save(path, IDS.astype(">u4")),
    "rows.npy": lambda path: np.save(path, IDS.astype(np.int8).reshape(-1, 100)),
    "narrow_columns.npy": lambda path: np.save(path, np.asfortranarray(IDS.reshape(-1, 5))),
    "wide_columns.npy": lambda path: np.save(path, np.asfortranarray(IDS.reshape(-1, 50), ">i2")),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, tmp_path):
    monkeypatch.setattr(token_scans, "_BLOCK_TOKENS", 500)
    monkeypatch.setattr(token_files, "_BLOCK_TOKENS", 7)
    monkeypatch.chdir(tmp_path)


def open_files(overrides):
    return open_corpus(make_run_config(overrides).data, 300, make_tokenizer())


def serialize_npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def serialize_arrow(columns, open_writer=pyarrow.ipc.new_stream):
    table = pyarrow.table(columns)
    buffer = io.BytesIO()
    with open_writer(buffer, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return buffer.getvalue()


def assert_reads_ids(overrides):
    """The reference slices `IDS` in Python, and orders the sequences with grain's own shuffle."""
    loader = create_loader(overrides | {"steps": 40, "seed": 3})
    sequences = grain.MapDataset.source(slice_sequences(IDS[:2160]))
    assert list_sequences(loader.iterate_training()) == list(sequences.shuffle(3).repeat(3)[:320])
    assert list_sequences(loader.get_validation_batches()) == slice_sequences(IDS[2160:])


@pytest.mark.parametrize("name", WRITERS)
def test_loader_reads_same_batches_from_all_formats(name, tmp_path):
    WRITERS[name](tmp_path / name)
    assert_reads_ids({"data.train": name})
    counts = open_files({"data.train": name}).token_counts
    assert counts == [IDS[:2160].tolist().count(token) for token in range(len(counts))]


@pytest.mark.parametrize("pattern", ["shards", "shards/part_*", "web=shards"])
def test_loader_concatenates_shards(pattern, tmp_path):
    (tmp_path / "shards").mkdir()
    for index, ids in enumerate(np.split(IDS, [1000, 1003, 1003, 2300])):
        write_llmc_shard(tmp_path / f"shards/part_{index}.bin", ids)
    assert_reads_ids({"data.train": pattern})


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "int32", "int64"])
def test_token_dtype_selects_dtype_of_headerless_file(dtype):
    IDS.astype(dtype).tofile("a.bin")
    assert_reads_ids({"data.train": "a.bin", "data.token_dtype": dtype})


def test_loader_rows_and_first_step_select_from_global_batch():
    np.save("a.npy", IDS)
    loader = create_loader({"data.train": "a.npy"})
    expected = [batch.labels[[2, 5]] for batch in loader.iterate_training()][3:]
    assert_identical([batch.labels for batch in loader.iterate_training(3, [2, 5])], expected)


def test_loader_mixes_token_files_with_text_in_grain_order(tmp_path):
    np.save("a.npy", IDS)
    (tmp_path / "b.txt").write_text("y" * 900)
    overrides = {"data.train": "a.npy,b.txt", "data.weights": "3,1", "data.holdout": 0}
    text_ids = [*make_tokenizer().encode("y" * 900 + "\n"), END_OF_TEXT]
    sources = [
        grain.MapDataset.source(slice_sequences(ids)).shuffle(seed).repeat()
        for seed, ids in enumerate([IDS, text_ids])
    ]
    expected = list(grain.MapDataset.mix(sources, [3, 1])[:320])
    assert list_sequences(create_loader(overrides | {"steps": 40}).iterate_training()) == expected


def test_holdout_shorter_than_sequence_uses_last_sequence():
    np.save("a.npy", IDS)
    loader = create_loader({"data.train": "a.npy", "data.holdout": 0.001})
    assert list_sequences(loader.get_validation_batches()) == slice_sequences(IDS)[-1:]
    assert loader.sequence_count == len(slice_sequences(IDS)) - 1


@pytest.mark.parametrize("has_only_bos", [False, True])
def test_document_masking_splits_at_delimiters(has_only_bos):
    tokenizer = make_tokenizer(bos_token="<|bos|>")
    delimiter = tokenizer.start_id if has_only_bos else END_OF_TEXT
    np.save("a.npy", np.where(IDS == END_OF_TEXT, delimiter, IDS))
    loader = create_loader({"data.train": "a.npy", "data.document_masking": True}, tokenizer)
    for batch in loader.iterate_training():
        label_starts_document = (batch.labels if has_only_bos else batch.inputs) == delimiter
        assert label_starts_document.any()
        assert_identical(batch.loss_mask, ~label_starts_document)
        assert_identical(np.diff(batch.segment_ids) != 0, label_starts_document[:, :-1])


def test_document_masking_warns_without_delimiters(monkeypatch):
    warnings = []
    monkeypatch.setattr(token_files.logger, "warning", warnings.append)
    np.save("a.npy", IDS[IDS != END_OF_TEXT])
    open_files({"data.train": "a.npy", "data.document_masking": True})
    assert "a.npy has no end-of-text token" in warnings[0]


def test_digest_depends_on_ids_and_not_on_format(tmp_path):
    digests = set()
    for name, write_file in WRITERS.items():
        write_file(tmp_path / name)
        digests.add(open_files({"data.train": name}).digest)
    assert len(digests) == 1
    status = os.stat("int64.npy")
    np.save("int64.npy", np.append(IDS[:-1], IDS[-1] + 1))
    os.utime("int64.npy", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert open_files({"data.train": "int64.npy"}).digest not in digests


def test_scan_is_cached_and_rebuilt_if_corrupt(tmp_path, monkeypatch):
    np.save("a.npy", IDS)
    overrides = {"data.train": "a.npy", "data.cache": "cache"}
    expected = open_files(overrides)
    (cached_file,) = (path for path in (tmp_path / "cache").rglob("*") if path.is_file())
    cached_file.write_bytes(cached_file.read_bytes()[:100])
    assert open_files(overrides).digest == expected.digest
    monkeypatch.setattr(token_scans, "_scan_file", None)
    assert open_files(overrides).token_counts == expected.token_counts


HEADER = np.array([20240520, 1, 2400] + [0] * 253, "<i4").tobytes()
UINT16_IDS = IDS.astype("<u2").tobytes()
ARROW_IDS = {"input_ids": [[1, 2, 3]] * 5}
INVALID_FILES = [
    ("a.npy", serialize_npy(np.append(IDS, 262)), "token 2,400 has id 262"),
    ("a.npy", serialize_npy(np.insert(IDS, 777, -100)), "token 777 has id -100"),
    ("a.npy", serialize_npy(np.append(IDS, 2**32 + 1)), "has id 4294967297"),
    ("a.npy", serialize_npy(IDS.astype(np.float32)), "dtype is float32"),
    ("a.npy", serialize_npy(IDS > 0), "dtype is bool"),
    ("a.npy", serialize_npy(IDS.astype(object)), "pickled"),
    ("a.npy", pickle.dumps(IDS), "no valid .npy header"),
    ("a.npy", serialize_npy(IDS.reshape(2, 2, -1)), "1-D or 2-D"),
    ("a.npy", serialize_npy(IDS)[:-8], "is truncated"),
    ("a.npy", serialize_npy(IDS)[:20], "no valid .npy header"),
    ("a.npy", serialize_npy(IDS) * 2, "trailing data"),
    ("a.bin", b"", "is empty"),
    ("a.bin", UINT16_IDS[:-1], "not a multiple of 2"),
    ("a.bin", IDS.astype("<u4").tobytes(), "data.token_dtype"),
    ("a.bin", IDS.astype(">u4").tobytes(), "data.token_dtype"),
    ("a.bin", IDS.astype("<i8").tobytes(), "data.token_dtype"),
    ("a.bin", b"version https://git-lfs.github.com/spec/v1\n ", "contains text"),
    ("a.bin", serialize_npy(IDS), "Rename it to .npy"),
    ("a.bin", HEADER + UINT16_IDS[:-2], "is truncated"),
    ("a.bin", HEADER[:100], "is truncated"),
    ("a.bin", HEADER + UINT16_IDS * 2, "trailing data"),
    ("a.bin", np.int32(20240522).tobytes() + HEADER[4:] + UINT16_IDS, "magic number 20240522"),
    ("a.bin.gz", gzip.compress(UINT16_IDS), "Decompress"),
    ("a.arrow", serialize_arrow({"input_ids": [[1, 2], [3, 262]]}), "row 2: input_ids must be"),
    ("a.arrow", serialize_arrow({"input_ids": [[1, None]]}), "list of integers"),
    ("a.arrow", serialize_arrow(ARROW_IDS)[:-8], "truncated"),
    ("a.arrow", serialize_arrow(ARROW_IDS)[:-20], "truncated"),
    ("a.arrow", serialize_arrow(ARROW_IDS, pyarrow.ipc.new_file)[:-20], "truncated"),
]


@pytest.mark.parametrize("field", ["data.train", "data.validation"])
@pytest.mark.parametrize(
    ("name", "contents", "message"), INVALID_FILES, ids=[case[2] for case in INVALID_FILES]
)
def test_open_corpus_error_names_invalid_file(field, name, contents, message, tmp_path):
    np.save("valid.npy", IDS)
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(jaxmtp.UserError, match=f"/{name}.*{re.escape(message)}"):
        open_files({"data.train": "valid.npy"} | {field: name})


def test_headerless_file_requires_token_dtype_for_large_vocabulary(tmp_path):
    (tmp_path / "a.bin").write_bytes(UINT16_IDS)
    tokenizer = make_tokenizer()
    tokenizer.vocab_size = 128_256
    with pytest.raises(jaxmtp.UserError, match=r"a\.bin.*uint16 cannot hold"):
        open_corpus(make_run_config({"data.train": "a.bin"}).data, 128_256, tokenizer)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.train": "a.npy"}, r"a\.npy contains token ids, so data\.tokenizer must"),
        ({"data.train": "."}, r"token file \S*a\.npy and also \S*notes\.txt"),
        ({"data.train": "a.npy,*.npy"}, r"a\.npy is in 2 entries"),
        ({"data.train": "a.npy", "data.validation": "*.npy"}, "takes every file"),
        ({"data.train": "a.npy", "data.validation": "b.npy"}, r"data\.validation: no files"),
    ],
)
def test_open_corpus_rejects_invalid_entries(overrides, message, tmp_path):
    np.save("a.npy", IDS)
    (tmp_path / "notes.txt").write_text("text")
    with pytest.raises(jaxmtp.UserError, match=message):
        open_corpus(make_run_config(overrides).data, 300)


def test_prepare_rejects_token_file(tmp_path, capsys):
    np.save("a.npy", IDS)
    make_tokenizer().save(tmp_path)
    assert main(["prepare", "--input=a.npy", f"--tokenizer={tmp_path}", "--out=store"]) == 1
    assert "a.npy is a token file" in capsys.readouterr().err


@pytest.mark.parametrize("open_writer", [pyarrow.ipc.new_stream, pyarrow.ipc.new_file])
@pytest.mark.parametrize(
    ("column", "list_type"),
    [
        ("input_ids", pyarrow.list_(pyarrow.int32())),
        ("ids", pyarrow.large_list(pyarrow.uint16())),
        ("tokens", pyarrow.list_(pyarrow.int64(), 4)),
    ],
)
def test_arrow_rows_are_documents(open_writer, column, list_type, tmp_path):
    rows = IDS[:20].reshape(5, 4).tolist()
    columns = {"length": [4] * 5, column: pyarrow.array(rows, list_type)}
    (tmp_path / "a.arrow").write_bytes(serialize_arrow(columns, open_writer))
    assert format_documents(prepare_store("a.arrow")) == [f"⟦{decode_ids(row)}⟧" for row in rows]


def test_saved_dataset_directory_reads_only_its_data_files():
    datasets = pytest.importorskip("datasets")
    rows = [IDS[index : 2 * index].tolist() for index in range(2, 8)]
    dataset = datasets.Dataset.from_dict({"input_ids": rows})
    splits = datasets.DatasetDict(train=dataset, test=dataset)
    splits.save_to_disk("saved", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk("saved/train").map(dict)  # Writes a cache file beside the data.
    for pattern in ("saved/train", "saved/train/*"):
        assert format_documents(prepare_store(pattern)) == [f"⟦{decode_ids(r)}⟧" for r in rows]
    with pytest.raises(jaxmtp.UserError, match="several splits"):
        prepare_store("saved")


def test_perplexity_of_token_file_matches_its_text(model_with_tokenizer, tmp_path):
    tokenizer = model_with_tokenizer.tokenizer
    texts = ["the cat sat on the mat", "a dog", "birds sing at dawn in the park"]
    ids = [t for text in texts for t in (tokenizer.end_of_text_id, *tokenizer.encode(text))]
    paths = [
        write_records(tmp_path / "a.jsonl", [{"text": text} for text in texts]),
        write_llmc_shard(tmp_path / "a.bin", ids),
    ]
    for limit in (None, 2):
        expected, actual = jaxmtp.perplexity(model_with_tokenizer, paths, 8, limit=limit).values()
        assert actual == expected


@pytest.mark.slow
def test_training_on_llmc_shard_matches_npy_and_resumes(tmp_path):
    make_tokenizer().save(tmp_path / "tokenizer")
    write_llmc_shard(tmp_path / "web.bin", IDS)
    np.save("web.npy", IDS)
    overrides = {"data.tokenizer": "./tokenizer", "validate_every": 6, "model.layers": 1}

    def train(name, workdir):
        result = jaxmtp.train(make_run_config(overrides | {"data.train": name}), workdir)
        return [record["loss"] for record in result.metrics], result.validation

    expected = train("web.bin", "first")
    assert train("web.npy", "second") == expected
    shutil.rmtree("first/checkpoints/6")
    assert train("web.npy", "first") == expected
    counts = json.loads((tmp_path / "first/token_counts.json").read_text())
    assert counts == np.bincount(IDS[:2160], minlength=len(counts)).tolist()
    np.save("web.npy", IDS[::-1])
    with pytest.raises(jaxmtp.UserError, match=r"data\.train"):
        train("web.npy", "first")
    model = jaxmtp.load("first")
    report = jaxmtp.diagnose(model, "web.bin", batches=2, batch_size=2, seq_len=8, gradients=False)
    assert report["batches"] == 2
