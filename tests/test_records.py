"""Every record format, from its file to its tokens and loss mask."""

import gzip
import json
import re
import shlex
import tracemalloc

import pyarrow.parquet
import pytest

from jaxmtp import UserError
from jaxmtp.config.schema import DataConfig
from jaxmtp.data import conversations, examples, records
from jaxmtp.data.sources import find_files
from jaxmtp.main import main
from tests.data_helpers import (
    format_documents,
    get_backend,
    make_messages,
    make_tokenizer,
    prepare_store,
    write_records,
)

USER, REPLY = make_messages("Q", "A")
CHAT = "<|start|>user:Q<|end|>\n<|start|>assistant:⟦A<|end|>⟧\n"
MASKED_CHAT = CHAT.replace("⟦", "").replace("⟧", "")
SYSTEM = "<|start|>system:S<|end|>\n"
CALL_CHAT = CHAT.replace("⟦A", '⟦f({"x": 1})') + (
    "<|start|>tool:R<|end|>\n<|start|>assistant:⟦A<|end|>⟧\n"
)
FUNCTION = {"name": "f", "arguments": '{"x":1}'}
RESULT = {"role": "tool", "content": "R"}
IDS = get_backend().encode("abcd").ids


def make_sharegpt(*pairs):
    return {"conversations": [{"from": role, "value": value} for role, value in pairs]}


def make_parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


ACCEPTED = {
    "messages": ({"messages": [USER, REPLY]}, CHAT),
    "messages as JSON text": ({"messages": json.dumps([USER, REPLY])}, CHAT),
    "capitalized keys": ({"Messages": [USER | {"role": "User"}, REPLY]}, CHAT),
    "content parts": ({"messages": make_messages(make_parts("Q"), make_parts("", "A"))}, CHAT),
    "system": ({"system": "S", "messages": [USER, REPLY]}, SYSTEM + CHAT),
    "repeated system": (
        {"system": "S", "messages": [{"role": "system", "content": "S"}, USER, REPLY]},
        SYSTEM + CHAT,
    ),
    **{
        f"{key}={value}": (
            {"messages": [USER, REPLY | {key: value}, USER, REPLY | {key: not value}]},
            MASKED_CHAT + CHAT,
        )
        for key, value in [("weight", 0), ("train", False), ("loss", False), ("masked", True)]
    },
    "null content": (
        {
            "messages": [
                USER,
                {"role": "assistant", "content": None, "tool_calls": [{"function": FUNCTION}]},
                RESULT,
                REPLY | {"tool_calls": None},
            ]
        },
        CALL_CHAT,
    ),
    "function_call": (
        {"messages": [USER, {"role": "assistant", "function_call": FUNCTION}, RESULT, REPLY]},
        CALL_CHAT,
    ),
    "sharegpt": (make_sharegpt(("system", "S"), ("human", "Q"), ("gpt", "A")), SYSTEM + CHAT),
    "sharegpt tools": (
        make_sharegpt(
            ("human", "Q"),
            ("function_call", json.dumps(FUNCTION)),
            ("observation", "R"),
            ("gpt", "A"),
        ),
        CALL_CHAT,
    ),
    "tools as JSON text": ({"tools": '[{"a": 1}]', "messages": [USER, REPLY]}, '[{"a": 1}]' + CHAT),
    "trl": ({"prompt": [USER], "completion": [REPLY]}, CHAT),
    "trl history": ({"prompt": [USER, REPLY, USER], "completion": "A"}, MASKED_CHAT + CHAT),
    "trl repeated prompt": ({"prompt": "Q", "completion": [USER, REPLY]}, CHAT),
    "messages and completion": ({"messages": [USER], "completion": "A"}, CHAT),
    "alpaca": (
        {"instruction": "Q", "input": "I", "output": "A", "system": "S"},
        SYSTEM + CHAT.replace("Q", "Q\n\nI"),
    ),
    "alpaca history": (
        {"instruction": "Q", "input": "", "output": "A", "history": [["Q", "A"]]},
        MASKED_CHAT + CHAT,
    ),
    "completion": ({"prompt": "Q", "completion": 42}, "Q⟦42<|endoftext|>⟧"),
    "completion with system": (
        {"system": "S", "prompt": "Q", "completion": "A"},
        "S\n\nQ⟦A<|endoftext|>⟧",
    ),
    "labels": ({"input_ids": IDS, "labels": [-100, -100, *IDS[2:]]}, "ab⟦cd⟧"),
    "loss_mask": ({"input_ids": IDS, "loss_mask": [False, False, True, True]}, "ab⟦cd⟧"),
    "completion_mask": ({"input_ids": IDS, "completion_mask": [0, 0, 1, 1]}, "ab⟦cd⟧"),
    "right padding": ({"input_ids": IDS, "attention_mask": [1, 1, 1, 0]}, "⟦abc⟧"),
    "left padding and two masks": (
        {
            "input_ids": IDS,
            "attention_mask": [0, 1, 1, 1],
            "completion_mask": [0, 0, 1, 1],
            "assistant_masks": [1, 1, 0, 1],
        },
        "bc⟦d⟧",
    ),
    "mask beside text": ({"text": "x", "input_ids": IDS, "loss_mask": [0, 0, 1, 1]}, "ab⟦cd⟧"),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_normalize_trains_exactly_the_reply(name, tmp_path):
    record, expected = ACCEPTED[name]
    assert format_documents(prepare_store(write_records(tmp_path / "a.jsonl", [record]))) == [
        expected
    ]


def test_normalize_reads_merged_parquet_columns(tmp_path):
    names = ["messages", "system", "weight=0", "sharegpt", "alpaca", "loss_mask", "right padding"]
    rows, expected = zip(*map(ACCEPTED.get, names), strict=True)
    rows = json.loads(json.dumps(rows).replace("true", "1").replace("false", "0"))
    columns = {key: [row.get(key) for row in rows] for key in set().union(*rows)}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert format_documents(prepare_store(tmp_path / "a.parquet")) == list(expected)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q", "completion": "bad", "label": False},
        {"messages": [USER, REPLY], "weight": 0},
        {"messages": [USER, REPLY | {"weight": 0}]},
        {"input_ids": IDS, "loss_mask": [0] * 4},
    ],
)
def test_normalize_counts_a_record_without_loss_as_empty(record, tmp_path):
    prepared = prepare_store(write_records(tmp_path / "a.jsonl", [record, {"text": "x"}]))
    assert format_documents(prepared) == ["⟦x<|endoftext|>⟧"]
    assert prepared.manifest.empty_documents == 1


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [USER, REPLY | {"weight": 0.5}]}, "message 2: `weight` must be 0 or 1"),
        ({"messages": [USER | {"weight": 1}, REPLY]}, "only the assistant's"),
        ({"messages": [USER, REPLY], "weight": 2}, "`weight` must be 0 or 1"),
        ({"messages": [USER, REPLY | {"train_detail": [{}]}]}, "train_detail"),
        ({"messages": make_messages([{"type": "image_url"}], "A")}, "'image_url'"),
        ({"messages": [USER, REPLY], "images": ["a.png"]}, "`images`"),
        ({"messages": [USER, REPLY], "loss_mask": [0, 1]}, "`loss_mask` needs input_ids"),
        ({"messages": [{"role": "system", "content": "T"}], "system": "S"}, "different system"),
        ({"messages": [USER, {"role": "assistant"}]}, "neither a content nor tool_calls"),
        ({"messages": [USER | {"meta": json.loads("[" * 99 + "]" * 99)}]}, "nested over 64"),
        ({"input_ids": IDS, "loss_mask": [0, 1]}, "loss_mask has 2 entries"),
        ({"input_ids": IDS, "loss_mask": [0, 0.5, 1, 1]}, "loss_mask must be"),
        ({"input_ids": IDS, "position_ids": [0, 1, 0, 1]}, "position_ids packs several"),
        ({"input_ids": [1, 2**70]}, "input_ids must be"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "Set data.completion_field"),
        ({"data": [{"text": "a"}]}, "wraps a list of records in 'data'"),
    ],
)
def test_normalize_rejects_invalid_or_unsupported_fields(record, message, tmp_path):
    with pytest.raises(UserError, match=f"a.jsonl, line 1.*{message}"):
        prepare_store(write_records(tmp_path / "a.jsonl", [record]))


ALPACA = {"instruction": "Q", "input": "I", "output": "A"}
ALPACA_FIELDS = {"prompt_field": "instruction", "completion_field": "output"}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "Q\n\nI\n\n"),
        (ALPACA_FIELDS, "Q\n\nI"),
        (ALPACA_FIELDS | {"prompt_template": "{prompt} [{input}] "}, "Q [I] "),
        (
            {"prompt_template": r"{input}{instruction} {{x}} \boxed{} {'a': 1}"},
            r"IQ {x} \boxed{} {'a': 1}",
        ),
    ],
)
def test_prompt_template_names_any_field(settings, expected, tmp_path):
    path = write_records(tmp_path / "a.jsonl", [ALPACA])
    prepared = prepare_store(path, make_tokenizer(None), **settings)
    assert format_documents(prepared) == [f"{expected}⟦A<|endoftext|>⟧"]


@pytest.mark.parametrize(
    ("template", "message"),
    [("{prompt}{inptu}", "no field 'inptu'"), ("{prompt}{output}", "its own completion")],
)
def test_prompt_template_rejects_a_wrong_field(template, message, tmp_path):
    with pytest.raises(UserError, match=message):
        prepare_store(write_records(tmp_path / "a.jsonl", [ALPACA]), prompt_template=template)


PAIRS = '{"prompt": "Q", "completion": "A"}\n' * 2
EQUIVALENT_FILES = {
    **dict.fromkeys(["a.jsonlines", "a.jl", "a.jsonl.1", "a.jsonl-00000-of-00002"], PAIRS),
    **dict.fromkeys(["a.jsonl.txt", "part-0000"], PAIRS),
    "indented.json": json.dumps({"prompt": "Q", "completion": "A"}, indent=1) * 2,
    "list.jsonl": json.dumps([{"prompt": "Q", "completion": "A"}] * 2),
    "case.csv": "Prompt,COMPLETION\nQ,A\nQ,A\n",
    "padded.csv": " prompt , completion \nQ,A\nQ,A\n",
    "spaced.csv": 'id, prompt, completion\n1, "Q", A\n2, Q, A\n',
    "pandas.jsonl": PAIRS.replace("{", '{"system": NaN, "weight": NaN, '),
    "title.csv": "Questions, final;\n;\nprompt;completion\nQ;A\nQ;A\n",
    "hint.csv": "sep=;\nprompt;completion\nQ;A\nQ;A\n",
    "empty_rows.csv": ",\nprompt,completion,,\n,\nQ,A,,\n\nQ,A\n,,,\n",
    "index.csv": ",prompt,completion\n0,Q,A\n1,Q,A\n",
    "concatenated.tsv": "prompt\tcompletion\nQ\tA\n" * 2,
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_read_records_accepts_format_variants(name, tmp_path):
    (tmp_path / name).write_text(EQUIVALENT_FILES[name])
    assert format_documents(prepare_store(tmp_path / name)) == ["Q⟦A<|endoftext|>⟧"] * 2


def test_read_records_finds_the_format_under_a_part_number_and_compression(tmp_path):
    (file := tmp_path / "a.csv.2.gz").write_bytes(gzip.compress(b"text\nx\n"))
    assert format_documents(prepare_store(file)) == ["⟦x<|endoftext|>⟧"]


def test_read_rows_keeps_each_kind_in_a_mixed_table(tmp_path):
    (tmp_path / "a.csv").write_text("text,prompt,completion\nplain,,\n,Q,A\n")
    expected = ["⟦plain<|endoftext|>⟧", "Q⟦A<|endoftext|>⟧"]
    assert format_documents(prepare_store(tmp_path / "a.csv")) == expected


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.csv", "text,,\nHello, world, again\n", "line 2 has more cells"),
        ("a.csv", "text,Text\nfirst,second\n", "2 columns named 'text'"),
        ("a.json", json.dumps({"data": [{"text": "a"}]}, indent=2), "wraps a list"),
        ("a.json", '[\n{"text": "a"},\n]', "line [23] is not valid JSON"),
        ("a.jsonl", '{"text": "a", "b": ' + "[" * 200_000, "line 1 is nested too deeply"),
    ],
    ids=range(5),
)
def test_read_records_rejects_an_ambiguous_file(name, contents, message, tmp_path):
    (tmp_path / name).write_text(contents)
    with pytest.raises(UserError, match=message):
        prepare_store(tmp_path / name)


def test_read_parquet_holds_one_row_group_at_a_time(tmp_path):
    rows = [f"{index:08}" * 128 for index in range(32_000)]
    options = {"row_group_size": 1000, "compression": "none", "use_dictionary": False}
    pyarrow.parquet.write_table(pyarrow.table({"text": rows}), tmp_path / "a.parquet", **options)
    (file,) = find_files(tmp_path / "a.parquet", "")
    initial_bytes = pyarrow.total_allocated_bytes()
    peak_bytes = 0
    tracemalloc.start()  # pyarrow reads a Python file into Python's own buffers.
    for _ in records.read_records(file, ["text"]):
        allocated = (
            pyarrow.total_allocated_bytes() - initial_bytes + tracemalloc.get_traced_memory()[0]
        )
        peak_bytes = max(peak_bytes, allocated)
    tracemalloc.stop()
    assert peak_bytes < file.size / 3


def test_long_completion_is_encoded_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "CHUNK_CHARACTERS", 16)
    completion = "one line\n" * 20
    chunks = list(examples.split_text(completion, "Q"))
    assert max(chunk.character_count for chunk in chunks) <= 32
    path = write_records(tmp_path / "a.jsonl", [{"prompt": "Q", "completion": completion}])
    assert format_documents(prepare_store(path)) == [f"Q⟦{completion}<|endoftext|>⟧"]


@pytest.mark.parametrize("field", ["messages", "prompt"])
def test_long_conversation_or_prompt_is_rejected_at_the_limit(field, tmp_path):
    text = "x" * (conversations.MAX_CHARACTERS + 1)
    record = {field: make_messages("Q", text) if field == "messages" else text, "completion": "A"}
    with pytest.raises(UserError, match="over 4,194,304 characters"):
        prepare_store(write_records(tmp_path / "a.jsonl", [record]))


@pytest.mark.parametrize(
    ("record", "values", "expected"),
    [
        ({"body": "x"}, {"--text_field": "body"}, "⟦x<|endoftext|>⟧"),
        ({"dialog": [USER, REPLY]}, {"--text_field": "dialog"}, CHAT),
        ({"prompt": "Q", "reply": "A"}, {"--completion_field": "reply"}, "Q⟦A<|endoftext|>⟧"),
        ({"question": "Q", "completion": "A"}, {"--prompt_field": "question"}, "Q⟦A<|endoftext|>⟧"),
    ],
)
def test_prepare_error_names_a_flag_that_fixes_it(record, values, expected, tmp_path, capsys):
    make_tokenizer().save(tmp_path)
    path = write_records(tmp_path / "a.jsonl", [record])
    command = shlex.split(f"prepare --input={path} --tokenizer={tmp_path} --out={tmp_path}/out")
    assert main(command) == 1
    (flag,) = re.findall(r"Set (\S+)", capsys.readouterr().err)
    assert main([*command, f"{flag}={values[flag]}"]) == 0
    assert format_documents(prepare_store(tmp_path / "out")) == [expected]


def test_data_config_rejects_template_variables_that_are_not_json():
    with pytest.raises(UserError, match="chat_template_kwargs must be a JSON object"):
        DataConfig(chat_template_kwargs="enable_thinking=false")
