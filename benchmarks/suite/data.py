"""Times `jaxmtp prepare` and the batch loader on a token store and on token files."""

import collections
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import tokenizers

from benchmarks.bench import BenchmarkContext, BenchmarkResult
from jaxmtp.config.schema import Config, DataConfig
from jaxmtp.data.batches import BatchLoader
from jaxmtp.data.corpus import open_corpus
from jaxmtp.data.tokenizer import Tokenizer

_SHARD_COUNT = 4


def run_benchmarks(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    megabytes = context.select_size(4, 60)
    tokenizer_directory = context.get_tokenizer_directory()
    corpus_file = context.get_corpus_file(megabytes)
    store_directory = context.scratch_directory / f"store-{context.size}"
    flags = (
        f"--input={corpus_file}",
        f"--tokenizer={tokenizer_directory}",
        f"--out={store_directory}",
        "--json",
    )
    prepare_process = context.run_cli("prepare", *flags)
    token_count = json.loads(prepare_process.output)["tokens"]

    backend = tokenizers.Tokenizer.from_file(str(tokenizer_directory / "tokenizer.json"))
    texts = [json.loads(line)["text"] for line in corpus_file.open()]

    def encode_with_tokenizers() -> None:
        """Calls the fastest tokenizers API on in-memory text, without reading the token IDs."""
        for text_batch in itertools.batched(texts, 256):
            backend.encode_batch_fast(text_batch, add_special_tokens=False)

    note = f"{token_count / prepare_process.seconds:,.0f} tokens/s"
    baselines = {"tokenizers alone": context.measure_seconds(encode_with_tokenizers)}
    yield BenchmarkResult(
        "`prepare`", f"{megabytes} MB", prepare_process.seconds, baselines, None, note
    )

    store_config = DataConfig((str(store_directory),), tokenizer=str(store_directory))
    yield _measure_loader(context, "Loader", store_config)
    shard_directory = _write_shards(context, Tokenizer.load(tokenizer_directory).vocab_size)
    for feature, pattern, masks_documents in (
        ("Loader, llm.c shards", "*.bin", False),
        ("Loader, llm.c shards, document masking", "*.bin", True),
        ("Loader, .npy shards", "*.npy", False),
    ):
        data_config = DataConfig(
            (str(shard_directory / pattern),),
            tokenizer=str(tokenizer_directory),
            document_masking=masks_documents,
        )
        yield _measure_loader(context, feature, data_config)


def _write_shards(context: BenchmarkContext, vocab_size: int) -> Path:
    """Writes the same random ids in both formats. The large size exceeds any CPU cache."""
    directory = context.scratch_directory / f"shards-{context.size}"
    directory.mkdir()
    token_count = context.select_size(2**20, 2**25)
    header = np.zeros(256, np.int32)
    header[:3] = 20240520, 1, token_count
    for index in range(_SHARD_COUNT):
        ids = np.random.default_rng(index).integers(vocab_size, size=token_count, dtype=np.uint16)
        (directory / f"{index}.bin").write_bytes(header.tobytes() + ids.tobytes())
        np.save(directory / f"{index}.npy", ids)
    return directory


def _measure_loader(context: BenchmarkContext, feature: str, data: DataConfig) -> BenchmarkResult:
    batch_size, seq_len = context.select_size((24, 300), (256, 2048))
    config = Config(steps=20, batch_size=batch_size, seq_len=seq_len, data=data)
    loader = BatchLoader(open_corpus(data, 2**20), config)
    token_count = loader.sequence_count * seq_len
    flat_tokens = np.memmap(context.scratch_directory / "flat", np.uint16, "w+", shape=token_count)
    offsets = np.random.default_rng(0).integers(
        token_count - seq_len, size=(config.steps, batch_size)
    )

    def read_memmap_batches() -> Iterator[np.ndarray]:
        for batch_offsets in offsets:
            rows = [flat_tokens[offset : offset + seq_len + 1] for offset in batch_offsets]
            yield np.stack(rows).astype(np.int32)

    def measure_batches(create_batches: Callable[[], Iterable[object]]) -> float:
        """Releases each batch before the next, as training does."""
        return context.measure_seconds(lambda: collections.deque(create_batches(), maxlen=0))

    seconds = measure_batches(loader.iterate_training)
    loaded_token_count = config.steps * config.tokens_per_step
    return BenchmarkResult(
        feature,
        f"{config.steps} × {batch_size} × {seq_len:,}",
        seconds,
        {"np.memmap": measure_batches(read_memmap_batches)},
        context.estimate_read_seconds(6 * loaded_token_count),
        f"{loaded_token_count / seconds:,.0f} tokens/s",
    )
