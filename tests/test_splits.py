"""Tests that held-out documents are excluded from the training split."""

import gzip
import itertools
import random
import re

import pytest

from jaxmtp.config.schema import DataConfig
from jaxmtp.data import examples
from jaxmtp.data.batches import BatchLoader
from jaxmtp.data.corpus import open_corpus
from tests.data_helpers import (
    decode_ids,
    format_documents,
    make_messages,
    make_tokenizer,
    prepare_store,
    write_records,
)
from tests.helpers import assert_identical, make_run_config


def get_splits(prepared):
    return [set(format_documents(prepared, split)) for split in ("train", "validation")]


def create_loader(changes):
    config = make_run_config({"batch_size": 1, "steps": 10_000} | changes)
    return BatchLoader(open_corpus(config.data, 400, make_tokenizer()), config)


def read_epoch(loader):
    return list(itertools.islice(loader.iterate_training(), loader.sequence_count))


def decode_inputs(batches):
    return " ".join(decode_ids(batch.inputs[0]) for batch in batches)


def test_split_depends_only_on_content(tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "CHUNK_CHARACTERS", 32)
    documents = [{"text": f"document {index}\n" * (1 + index % 7)} for index in range(301)]
    (corpus := tmp_path / "corpus").mkdir()
    original = write_records(corpus / "a.jsonl", documents)
    expected = get_splits(prepare_store(original, holdout=0.2))
    assert 40 <= len(expected[1]) <= 80
    assert len(expected[0] | expected[1]) == 301

    random.Random(0).shuffle(documents)
    write_records(corpus / "shuffled.jsonl", documents)
    (corpus / "link.jsonl").symlink_to(original)
    (corpus / "a.jsonl.gz").write_bytes(gzip.compress(original.read_bytes()))
    assert get_splits(prepare_store(corpus, holdout=0.2)) == expected


@pytest.mark.parametrize(
    "make_record",
    [
        lambda prompt, reply: {"prompt": prompt, "completion": reply},
        lambda prompt, reply: {"messages": make_messages(prompt, reply, reply, "end")},
        lambda prompt, reply: {
            "input_ids": make_tokenizer().encode(prompt + reply),
            "loss_mask": [0] * len(prompt) + [1] * len(reply),
        },
    ],
    ids=["completions", "chats", "ids"],
)
@pytest.mark.parametrize("holdout", [0.3, 1e-6], ids=["by hash", "by tail"])
def test_split_keeps_equal_prompts_together(make_record, holdout, tmp_path):
    records = [make_record(f"Q{index % 80}?", f"A{index}") for index in range(240)]
    path = write_records(tmp_path / "a.jsonl", records)
    loader = create_loader({"data.train": path, "data.holdout": holdout, "seq_len": 96})
    train, validation = (
        set(re.findall(r"Q\d+\?", decode_inputs(batches)))
        for batches in (read_epoch(loader), loader.get_validation_batches())
    )
    assert validation
    assert not train & validation
    assert len(train) >= 40


def test_tail_of_a_long_document_is_held_out_of_its_copy_too(tmp_path):
    for name in ("a.txt", "copy.txt"):
        (tmp_path / name).write_text("x" * 1400 + "y" * 199)
    loader = create_loader({"data.train": tmp_path, "data.holdout": 0.01})
    assert set(decode_inputs(loader.get_validation_batches())) <= set("y\n ")
    held_out_count = decode_inputs(loader.get_validation_batches()).count("y")
    assert held_out_count
    assert 2 * 150 <= decode_inputs(read_epoch(loader)).count("y") <= 2 * (199 - held_out_count)


def test_split_never_holds_out_most_of_a_small_corpus(tmp_path):
    for index in range(8):
        path = write_records(tmp_path / f"{index}.jsonl", [{"text": f"only document {index}"}])
        assert prepare_store(path, holdout=0.5).manifest.tokens["validation"] == 0


def test_validation_documents_are_removed_from_training(tmp_path, caplog):
    documents = [{"text": f"document {index}"} for index in range(10)]
    train = write_records(tmp_path / "train.jsonl", documents)
    validation = write_records(tmp_path / "validation.jsonl", documents[:3])
    prepared = prepare_store(train, validation=(str(validation),))
    trained, held_out = get_splits(prepared)
    assert (len(trained), len(held_out), prepared.manifest.duplicate_documents) == (7, 3, 3)
    assert not trained & held_out

    write_records(validation, documents)  # As in a test of memorization.
    assert len(get_splits(prepare_store(train, validation=(str(validation),)))[0]) == 10
    assert "does not measure generalization" in caplog.text


def test_validation_records_do_not_change_the_training_batches(corpus, tmp_path):
    pairs = write_records(tmp_path / "a.jsonl", [{"prompt": "Q?", "completion": "A"}] * 9)
    baseline_loader = create_loader({"data.train": corpus, "data.holdout": 0})
    loader = create_loader({"data.train": corpus, "data.validation": pairs})
    assert_identical(read_epoch(loader), read_epoch(baseline_loader))
    targets = "".join(decode_ids(b.labels[b.loss_mask]) for b in loader.get_validation_batches())
    assert targets == "A<|endoftext|>" * 9


@pytest.mark.parametrize("holdout", [0.3, 0.0001], ids=["by hash", "by tail"])
def test_bpe_learns_only_the_training_split(holdout, tmp_path):
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghij", k=8)) for _ in range(30)]
    texts = [f"{word} " * (40 if holdout < 0.1 else 3) for word in words]
    path = write_records(tmp_path / "a.jsonl", [{"text": text} for text in [*texts, "#+"]])
    corpus = open_corpus(DataConfig((str(path),), holdout=holdout, tokenizer="bpe"), 2000)
    tokenizer = corpus.tokenizer
    (prepared,) = corpus.stores
    held_out = tokenizer.decode(prepared.open_tokens("validation").read().result())
    assert bool(held_out) == (holdout == 0.3)
    for word in words:
        assert (len(tokenizer.encode(f" {word}")) == 1) == (word not in held_out)
    assert holdout == 0.3 or len(tokenizer.encode("#+")) == 2
