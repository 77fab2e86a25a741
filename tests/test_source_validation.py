"""The names, held-out sequences and validation losses of each source."""

import json
import logging
import math

import numpy as np
import pytest

import jaxmtp
from jaxmtp.data.corpus import open_corpus
from jaxmtp.data.source_names import derive_names, split_entry
from tests import reference
from tests.data_helpers import (
    create_loader,
    decode_ids,
    list_sequences,
    make_token_ids,
    make_tokenizer,
    prepare_store,
    slice_sequences,
    write_records,
)
from tests.helpers import make_run_config


@pytest.fixture(autouse=True)
def source_files(tmp_path, monkeypatch):
    """Each text file has its own letter, so that a sequence shows its source."""
    monkeypatch.chdir(tmp_path)
    for letter, count in {"x": 120, "y": 60, "z": 20}.items():
        records = [{"text": f"{letter * 9}{index}"} for index in range(count)]
        write_records(tmp_path / f"{letter}.jsonl", records)
    np.save("ids.npy", make_token_ids(200))


def get_source_sequences(overrides):
    batches = create_loader({"validation_batches": 100} | overrides).get_source_batches()
    return {name: list_sequences(source_batches) for name, source_batches in batches.items()}


def read_split(token_store, split):
    return token_store.open_tokens(split).read().result().tolist()


def encode_file(path):
    tokenizer = make_tokenizer()
    texts = [json.loads(line)["text"] for line in path.read_text().splitlines()]
    return [t for text in texts for t in (*tokenizer.encode(text), tokenizer.end_of_text_id)]


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        (["a/code.jsonl.gz", "a/web/", "a/math/*.bin"], ["code", "web", "math"]),
        (["a/fineweb_val_*.bin", "gs://b/wiki-1.5"], ["fineweb_val", "wiki-1.5"]),
        (["web/val.bin", "code/val.bin", "test.bin"], ["web_val", "code_val", "test"]),
        (["a.bin", "a.npy"], ["a.bin", "a.npy"]),
        (["web=gs://b/c=d", "a/web.bin"], ["web", "a_web"]),
        (["a.bin", "a.bin"], ["a_0", "a_1"]),
    ],
)
def test_derive_names(entries, expected):
    assert derive_names(entries) == expected


def test_split_entry_keeps_existing_path_with_equals_sign(tmp_path):
    (tmp_path / "lang=en").mkdir()
    for entry in ("lang=en", "lang=en/*.parquet", "lang=*/a.parquet", "data/a=b"):
        assert split_entry(entry) == ("", entry)
    assert split_entry("en=lang=en/*.parquet") == ("en", "lang=en/*.parquet")


@pytest.mark.parametrize("weights", ["", "1,2"])
def test_held_out_sequences_of_each_training_entry(weights):
    overrides = {"data.train": "y.jsonl,rest=[xz].jsonl", "data.weights": weights}
    expected = {
        name: slice_sequences(read_split(prepare_store(pattern, holdout=0.2), "validation"))
        for name, pattern in {"y": "y.jsonl", "rest": "[xz].jsonl"}.items()
    }
    assert all(expected.values())
    assert get_source_sequences(overrides | {"data.holdout": 0.2}) == expected


def test_held_out_prompts_are_packed_within_their_entry(tmp_path):
    for letter in "pq":
        records = [{"prompt": f"{index}", "completion": letter * 3} for index in range(60)]
        write_records(tmp_path / f"{letter}.jsonl", records)
    sequences = get_source_sequences({"data.train": "p.jsonl,q.jsonl"})
    for letter in "pq":
        loader = create_loader({"data.train": f"{letter}.jsonl"})
        assert sequences[letter] == list_sequences(loader.get_validation_batches())


def test_tail_sequences_belong_to_last_entry(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 500)
    (tmp_path / "b.txt").write_text("b" * 500)
    overrides = {"data.train": "a.txt,b.txt", "data.holdout": 0.02}
    pooled = list_sequences(create_loader(overrides).get_validation_batches())
    assert pooled
    assert get_source_sequences(overrides) == {"a": [], "b": pooled}


def test_source_shorter_than_sequence_is_padded(tmp_path):
    write_records(tmp_path / "short.jsonl", [{"text": "short"}])
    overrides = {"data.train": "x.jsonl", "data.validation": "y.jsonl,short.jsonl"}
    (sequence,) = get_source_sequences(overrides)["short"]
    assert decode_ids(sequence) == "short<|endoftext|>"


def test_entries_with_one_name_are_one_source():
    overrides = {"data.train": "x.jsonl", "data.validation": "y.jsonl,z.jsonl"}
    separate = get_source_sequences(overrides)
    merged = get_source_sequences(overrides | {"data.validation": "a=y.jsonl,a=z.jsonl"})
    assert merged == {"a": separate["y"] + separate["z"]}


@pytest.mark.parametrize("train_kind", ["text", "store", "token file"])
def test_validation_accepts_text_stores_and_token_files(train_kind, tmp_path):
    np.save("x.npy", encode_file(tmp_path / "x.jsonl"))
    train_store = prepare_store("x.jsonl").directory
    train = {"text": "x.jsonl", "store": train_store, "token file": "x.npy"}[train_kind]
    held_out = prepare_store("y.jsonl", holdout=0.2)
    overrides = {"data.train": train, "data.validation": f"y={held_out.directory},z.jsonl,ids.npy"}
    expected = {
        "y": [s for n in ("train", "validation") for s in slice_sequences(read_split(held_out, n))],
        "z": slice_sequences(encode_file(tmp_path / "z.jsonl")),
        "ids": slice_sequences(np.load("ids.npy")),
    }
    assert get_source_sequences(overrides) == expected
    loader = create_loader(overrides | {"validation_batches": 100})
    pooled = [sequence for sequences in expected.values() for sequence in sequences]
    assert list_sequences(loader.get_validation_batches()) == pooled
    assert loader.sequence_count == len(slice_sequences(np.load("x.npy")))


def test_validation_store_that_is_trained_on_gives_only_its_held_out_split():
    token_store = prepare_store("x.jsonl", holdout=0.2)
    overrides = {"data.train": token_store.directory, "data.validation": token_store.directory}
    expected = slice_sequences(read_split(token_store, "validation"))
    assert list_sequences(create_loader(overrides).get_validation_batches()) == expected


def test_validation_token_file_is_excluded_from_training_and_is_in_digest():
    np.save("train.npy", make_token_ids(1601, seed=1))
    overrides = {"data.train": "*.npy", "data.validation": "ids.npy"}
    assert create_loader(overrides).sequence_count == 100
    data = make_run_config(overrides).data
    digest = open_corpus(data, 300, make_tokenizer()).digest
    np.save("ids.npy", make_token_ids(201, seed=2))
    assert open_corpus(data, 300, make_tokenizer()).digest != digest


def test_validation_store_with_other_tokenizer_is_rejected():
    other = prepare_store("y.jsonl", make_tokenizer(eos_token="<|end|>"))
    with pytest.raises(jaxmtp.UserError, match=r"data\.validation: .* another tokenizer"):
        create_loader({"data.train": "x.jsonl", "data.validation": other.directory})


@pytest.mark.slow
def test_source_losses_match_reference(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("jaxmtp"), "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, "jaxmtp")
    make_tokenizer().save(tmp_path / "tokenizer")
    overrides = {
        "data.train": "x.jsonl",
        "data.validation": f"z={prepare_store('z.jsonl').directory},ids.npy",
        "data.tokenizer": "./tokenizer",
        "validate_every": 6,
        "model.layers": 1,
    }
    result = jaxmtp.train(make_run_config(overrides), "run")
    record = json.loads((tmp_path / "run/validation.jsonl").read_text().splitlines()[-1])
    (events_file,) = (tmp_path / "run/tensorboard").iterdir()
    model = jaxmtp.load(result.workdir)
    all_losses = []
    for name, ids in {"z": encode_file(tmp_path / "z.jsonl"), "ids": np.load("ids.npy")}.items():
        rows = np.array(slice_sequences(ids))
        logits = model(rows[:, :-1])[0] @ model.readout.T
        losses = np.asarray(reference.compute_cross_entropy(logits, rows[:, 1:]))
        all_losses.append(losses)
        byte_count = len(model.tokenizer.decode(rows[:, 1:].ravel()).encode())
        bits_per_byte = losses.sum() / math.log(2) / byte_count
        assert record[f"ntp_loss/{name}"] == pytest.approx(losses.mean(), 1e-5)
        assert record[f"bits_per_byte/{name}"] == pytest.approx(bits_per_byte, 1e-5)
        assert f"ntp_loss/{name} {record[f'ntp_loss/{name}']:.3f}" in caplog.text
        assert f"validation/ntp_loss/{name}".encode() in events_file.read_bytes()
    assert record["ntp_loss"] == pytest.approx(np.concatenate(all_losses).mean(), 1e-5)
