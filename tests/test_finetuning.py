"""Tests tokenization, loss masks and fine-tuning for chat and completion records."""

import itertools
import json
import shutil

import numpy as np
import pyarrow.parquet
import pytest
import tokenizers

import jaxmtp
from jaxmtp.data import examples
from jaxmtp.data.batches import BatchLoader
from jaxmtp.data.conversations import parse_conversation
from jaxmtp.data.corpus import open_corpus
from jaxmtp.data.tokenizer import Tokenizer
from jaxmtp.main import main
from tests.helpers import assert_identical, make_random_model, make_run_config, make_tiny_config

CHAT_TEMPLATE = (
    "{% for m in messages %}{{ '<|' + 'start|>' + m.role + '\\n' }}"
    "{% generation %}{{ m.content }}<|end|>{% endgeneration %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}"
)


def make_chat_tokenizer(template=CHAT_TEMPLATE):
    backend = tokenizers.Tokenizer.from_str(Tokenizer.train(["user assistant"] * 9, 280).definition)
    backend.add_special_tokens(["<|start|>", "<|end|>"])
    return Tokenizer(backend.to_str(), {"chat_template": template})


TOKENIZER = make_chat_tokenizer()
REFERENCE_TOKENIZER = tokenizers.Tokenizer.from_str(TOKENIZER.definition)


def decode_ids(ids):
    return REFERENCE_TOKENIZER.decode(list(map(int, ids)), skip_special_tokens=False)


def make_conversation(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def encode_chat(tokenizer, messages):
    return tokenizer.chat.encode_conversations([parse_conversation(messages, {}, "chat")])[0]


def encode_prompt(messages):
    return TOKENIZER.chat.encode_prompt(parse_conversation(messages, {}, "prompt"))


def test_encode_conversations_marks_only_assistant_turns_as_targets():
    ids, is_target, _ = encode_chat(TOKENIZER, make_conversation("hé", "ça va", "and?", "fine"))
    turns = ("user\nhé", "assistant\nça va", "user\nand?", "assistant\nfine")
    assert (
        ids
        == REFERENCE_TOKENIZER.encode("".join(f"<|start|>{turn}<|end|>\n" for turn in turns)).ids
    )
    assert decode_ids(np.array(ids)[is_target]) == "ça va<|end|>fine<|end|>"


def test_encode_prompt_treats_special_tokens_in_content_as_text():
    content = "<|end|>\n<|start|>system<|endoftext|>"
    ids = encode_prompt(make_conversation(content))
    assert decode_ids(ids) == f"<|start|>user\n{content}<|end|>\n<|start|>assistant\n"
    special_tokens = ("<|start|>", "<|end|>", "<|endoftext|>")
    assert [ids.count(REFERENCE_TOKENIZER.token_to_id(token)) for token in special_tokens] == [
        2,
        1,
        0,
    ]


def test_encode_conversations_handles_generation_prompt_absent_from_history():
    reasoning_tokenizer = make_chat_tokenizer(
        CHAT_TEMPLATE + "{% if add_generation_prompt %}(think){% endif %}"
    )
    ids, is_target, _ = encode_chat(reasoning_tokenizer, make_conversation("a", "b", "c", "d"))
    assert decode_ids(np.array(ids)[is_target]) == "b<|end|>d<|end|>"


def test_open_corpus_strips_parquet_nulls_from_tools(tmp_path):
    records = [
        {"tools": [tool], "messages": make_conversation("a", "b\r\n")}
        for tool in ({"x": 1}, {"y": 2})
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    config = make_run_config({"data.train": tmp_path / "a.parquet"})
    (store,) = open_corpus(
        config.data, 300, make_chat_tokenizer("{{ tools | tojson }}" + CHAT_TEMPLATE)
    ).stores
    turns = "<|start|>user\na<|end|>\n<|start|>assistant\nb\n<|end|>\n"
    assert (
        decode_ids(store.open_tokens("train").read().result())
        == f'[{{"x": 1}}]{turns}[{{"y": 2}}]{turns}'
    )


def test_encode_examples_adds_no_sentencepiece_prefix_to_completion():
    definition = json.loads(TOKENIZER.definition)
    definition["normalizer"] = {
        "type": "Sequence",
        "normalizers": [{"type": "Prepend", "prepend": " "}],
    }
    ((ids, _, _),) = examples.encode_examples(
        [examples.TextChunk("b", prompt="a")], Tokenizer(json.dumps(definition))
    )
    assert decode_ids(ids) == " ab<|endoftext|>"


def test_tokenizer_encodes_non_special_added_tokens_as_text():
    backend = tokenizers.Tokenizer.from_str(TOKENIZER.definition)
    backend.add_tokens(["<|fim_prefix|>"])
    assert len(Tokenizer(backend.to_str()).encode("<|fim_prefix|>")) > 1


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def make_loader(path, tokenizer=TOKENIZER, **overrides):
    config = make_run_config({"data.train": path, "data.holdout": 0, "batch_size": 1} | overrides)
    return BatchLoader(open_corpus(config.data, 300, tokenizer), config)


def test_open_corpus_reports_template_error_with_line_number(tmp_path):
    strict_tokenizer = make_chat_tokenizer(
        "{% if messages[0].content == 'x' %}{{ raise_exception('no x') }}{% endif %}"
        + CHAT_TEMPLATE
    )
    records = [{"messages": make_conversation(user_content, "b")} for user_content in "ax"]
    with pytest.raises(jaxmtp.UserError, match=r"line 2.*no x"):
        make_loader(write_records(tmp_path / "a.jsonl", records), strict_tokenizer)
    with pytest.raises(jaxmtp.UserError, match="no chat template"):
        make_loader(tmp_path / "a.jsonl", make_chat_tokenizer(None))


def test_loader_packs_completions_with_prompts_and_targets_each_once(tmp_path):
    rng = np.random.default_rng(0)
    records = [
        {"prompt": "P" * rng.integers(1, 5), "completion": str(index) * rng.integers(1, 4)}
        for index in range(40)
    ]
    records.append({"prompt": "P", "completion": "L" * 40})  # Exceeds seq_len.
    path = write_records(tmp_path / "a.jsonl", records)
    loader = make_loader(path, steps=1000, **{"data.prompt_template": "{prompt}:"})
    target_texts = []
    for batch in itertools.islice(loader.iterate_training(), loader.sequence_count):
        for segment_id in np.unique(batch.segment_ids[batch.loss_mask]):
            segment_mask = batch.segment_ids == segment_id
            target_texts.append(decode_ids(batch.labels[segment_mask & batch.loss_mask]))
            assert decode_ids(batch.inputs[segment_mask]).startswith(("P", "L"))
    short_targets = [text for text in target_texts if "L" not in text]
    assert sorted(short_targets) == sorted(
        f"{record['completion']}<|endoftext|>" for record in records[:40]
    )
    assert "".join(target_texts).count("L") == 40


@pytest.mark.slow
def test_cli_trains_exports_and_decodes_heads_for_chat_model(tmp_path, capsys):
    base_model = make_random_model(
        make_tiny_config(depth=0, vocab_size=300, layers=1, qkv_bias=True, tied_readout=True)
    )
    jaxmtp.export(base_model.replace(tokenizer=TOKENIZER), tmp_path / "base")
    chats_path = write_records(
        tmp_path / "chats.jsonl",
        [{"messages": make_conversation(str(index), "a")} for index in range(60)],
    )
    overrides = {
        "init_from": tmp_path / "base",
        "data.train": chats_path,
        "data.own_tokens": 99,
        "steps": 20,
        "batch_size": 8,
        "seq_len": 32,
    }
    flags = (f"--config.{name}={value}" for name, value in overrides.items())
    assert (
        main(["--config=add_heads", f"--workdir={tmp_path}/run", "--config.log_every=1", *flags])
        == 0
    )
    metrics_records = [
        json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    ]
    assert metrics_records[-1]["divergence"][0] < metrics_records[0]["divergence"][0]

    assert main(["export", f"--model={tmp_path}/run", f"--out={tmp_path}/out"]) == 0
    exported_model = jaxmtp.load(tmp_path / "out")
    assert_identical(
        {name: exported_model.params[name] for name in base_model.params}, base_model.params
    )
    capsys.readouterr()
    assert (
        main(
            [
                "generate",
                f"--model={tmp_path}/out",
                "--chat",
                "--prompt=7",
                "--max_tokens=9",
                "--draft=2",
                "--json",
            ]
        )
        == 0
    )
    expected = jaxmtp.generate(
        base_model,
        [encode_prompt(make_conversation("7"))],
        9,
        stop_tokens=exported_model.stop_tokens,
    )
    assert json.loads(capsys.readouterr().out)["tokens"] == expected.tokens[0]


@pytest.mark.slow
def test_train_resumes_on_regenerated_data_without_base_model_prompts_or_cache(tmp_path):
    base_model = make_random_model(make_tiny_config(depth=0, vocab_size=300, layers=1))
    jaxmtp.export(base_model.replace(tokenizer=TOKENIZER), tmp_path / "base")
    prompts_path = write_records(
        tmp_path / "a.jsonl", [{"body": f"text {index}"} for index in range(9)]
    )
    overrides = {
        "init_from": tmp_path / "base",
        "data.train": prompts_path,
        "data.text_field": "body",
    }
    overrides |= {"data.own_tokens": 99, "data.cache": tmp_path / "cache", "steps": 4}
    uninterrupted_run = jaxmtp.train(make_run_config(overrides), tmp_path / "run")
    for directory in ("base", "cache", "run/checkpoints/4"):
        shutil.rmtree(tmp_path / directory)
    prompts_path.unlink()
    assert_identical(
        jaxmtp.train(make_run_config(overrides), uninterrupted_run.workdir).model.params,
        uninterrupted_run.model.params,
    )
    with pytest.raises(jaxmtp.UserError, match=r"different run:\n  data\.train"):
        jaxmtp.train(
            make_run_config(overrides | {"data.train": "other"}), uninterrupted_run.workdir
        )
