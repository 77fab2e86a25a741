"""Chat tokenizers, record files and store decoding that the data tests share."""

import functools
import itertools
import json
import struct

import numpy as np
import tokenizers

from jaxmtp.config.schema import DataConfig
from jaxmtp.data import store
from jaxmtp.data.batches import BatchLoader
from jaxmtp.data.corpus import open_corpus
from jaxmtp.data.tokenizer import Tokenizer
from tests.helpers import make_run_config

SPECIAL_TOKENS = ["<|bos|>", "<|start|>", "<|end|>", "<|call|>", "<|done|>"]
TOOL_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }})"
    "{% endfor %}<|end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
)


@functools.cache
def get_backend():
    """One token for each byte, and the special tokens."""
    backend = tokenizers.Tokenizer.from_str(Tokenizer.train([""], 257).definition)
    backend.add_special_tokens(SPECIAL_TOKENS)
    return backend


def make_tokenizer(template=TOOL_TEMPLATE, **settings):
    return Tokenizer(get_backend().to_str(), {"chat_template": template, **settings})


def decode_ids(ids):
    return get_backend().decode(list(map(int, ids)), skip_special_tokens=False)


def format_example(ids, is_target):
    """The text, with each run of targets in ⟦brackets⟧."""
    runs = itertools.groupby(zip(ids, is_target, strict=True), lambda pair: bool(pair[1]))
    texts = ((is_run_target, decode_ids(t for t, _ in run)) for is_run_target, run in runs)
    return "".join(f"⟦{text}⟧" if is_run_target else text for is_run_target, text in texts)


def format_documents(token_store, split="train"):
    ids, token_flags = (
        get(split).read().result()
        for get in (token_store.open_tokens, token_store.open_token_flags)
    )
    starts = np.flatnonzero(token_flags & store.STARTS_DOCUMENT)
    parts = zip(
        np.split(ids, starts), np.split(token_flags & store.IS_PROMPT == 0, starts), strict=True
    )
    return list(itertools.starmap(format_example, parts))[1:]


def make_messages(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_llmc_shard(path, ids, magic=20240520, version=1, dtype="<u2"):
    path.write_bytes(
        struct.pack("<256i", magic, version, len(ids), *[0] * 253) + np.array(ids, dtype).tobytes()
    )
    return path


def make_token_ids(count, seed=0):
    """Random bytes of `make_tokenizer`, with end-of-text after about every ninth."""
    rng = np.random.default_rng(seed)
    is_end = rng.random(count) < 0.1
    return np.where(is_end, make_tokenizer().end_of_text_id, rng.integers(1, 95, count))


def create_loader(overrides, tokenizer=None):
    config = make_run_config(overrides)
    return BatchLoader(open_corpus(config.data, 300, tokenizer or make_tokenizer()), config)


def list_sequences(batches):
    """The ids of each row that has a target, through its last target."""
    return [
        [int(inputs[0]), *labels[: np.flatnonzero(mask)[-1] + 1].tolist()]
        for batch in batches
        for inputs, labels, mask in zip(batch.inputs, batch.labels, batch.loss_mask, strict=True)
        if mask.any()
    ]


def slice_sequences(ids, length=16):
    return [list(ids[i : i + length + 1]) for i in range(0, len(ids) - length, length)]


def prepare_store(path, tokenizer=None, **settings):
    data = DataConfig(train=(str(path),), **({"holdout": 0} | settings))
    return open_corpus(data, 400, tokenizer or make_tokenizer()).stores[0]
